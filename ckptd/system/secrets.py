"""Reading tokens and keys, at first and at each renewal. No error shows what a file holds."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from ckptd.types.errors import CkptdError, reason
from ckptd.types.text import masked

if TYPE_CHECKING:
    import ssl

_LARGEST_BYTES = 1 << 20
_TOKEN = re.compile(rb"[!-~]{1,4096}")
_WEBHOOK = re.compile(r"(\0--webhook[\0=])([^\0]*)")  # all of Slack's URL is a secret

FilePath = str | os.PathLike[str]
_T = TypeVar("_T")
log = logging.getLogger(__name__)


def read(path: FilePath, what: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_LARGEST_BYTES)
    except (OSError, ValueError) as error:
        # The path is left out where it leads nowhere, as it may be the secret itself.
        where = f" {path}" if os.path.lexists(path) else ""
        raise CkptdError(f"Cannot read the {what} file{where}: {reason(error)}.") from None


def read_token(path: FilePath) -> str:
    token = read(path, "token").removeprefix(b"\xef\xbb\xbf").strip()
    if not _TOKEN.fullmatch(token):
        raise CkptdError(f"{path} must hold one token, of printable ASCII with no spaces.")
    return token.decode()


def mask_own_arguments() -> None:
    """Overwrite the secrets in this process's command line, which `ps` shows to every user.

    `sys.argv` is a copy, and keeps them.
    """

    def stars(secret: str) -> str:
        return "*" * len(secret)

    with contextlib.suppress(OSError, IndexError):
        line = Path("/proc/self/cmdline").read_bytes().decode("latin-1")
        hidden = "\0".join(masked(word, stars) for word in line.split("\0"))
        hidden = _WEBHOOK.sub(lambda found: found[1] + stars(found[2]), hidden)
        if hidden != line:
            start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45])
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), hidden.encode("latin-1"), start)


def tls_context(
    cert: FilePath | None, key: FilePath | None, ca: FilePath | None, *, for_client: bool = False
) -> "ssl.SSLContext":
    """Build a TLS context, which proves that the files are whole and that the key fits."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if for_client else ssl.PROTOCOL_TLS_SERVER)
    try:
        if cert and key:
            context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), password="")
    except OSError:
        raise CkptdError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key."
        ) from None
    try:
        if ca:
            context.load_verify_locations(os.path.expanduser(ca))
    except OSError:
        raise CkptdError(f"{ca} holds no PEM certificate.") from None
    return context


class Renewable(Generic[_T]):
    """Holds a value that is made from files, and makes it again when they change.

    Any thread may read `value`, and call `renew`, which works under `_lock`. Links are followed
    anew each time, since Kubernetes renews a secret by swapping one. A pipe is read only once.
    """

    def __init__(self, what: str, paths: Iterable[FilePath | None], make: Callable[[], _T]) -> None:
        self._what, self._make, self._lock = what, make, threading.Lock()
        self._paths = [os.path.expanduser(path) for path in paths if path]
        if not all(map(os.path.isfile, self._paths)):
            self._paths = []
        self._made_from = self._last_seen = self._refused = self._state()
        self.value = make()

    def _state(self) -> list[tuple[int, ...]]:
        def of(path: str) -> tuple[int, ...]:
            try:
                status = os.stat(path)
            except OSError:
                return ()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

        return [of(path) for path in self._paths]

    def renew(self, *, once_settled: bool = False) -> _T:
        """Return the value, made again if its files have changed. It blocks.

        With `once_settled`, a change counts once two calls in a row have seen it.
        """
        with self._lock:
            before, self._last_seen = self._last_seen, (state := self._state())
            if state == self._made_from or (once_settled and state != before):
                return self.value
            try:
                value = self._make()
            except CkptdError as error:
                if state != self._refused:
                    log.warning("The earlier %s stays in use. %s", self._what, error)
                self._refused = state
                return self.value
            if state == self._state():  # or it may be made of two renewals
                if value != self.value:
                    log.info("Read the renewed %s.", self._what)
                self.value, self._made_from = value, state
            return self.value
