"""A version that has come to this host, and the user's commands that are run for it."""

import contextlib
import logging
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ckptd.types.errors import CkptdError

LONGEST_SECONDS = 1800  # a large model takes minutes

log = logging.getLogger(__name__)


class LocalVersion(NamedTuple):
    """A version that lies in a follower's directory."""

    name: str
    path: Path  # HOME/VERSION/LEAF: of this version alone, unlike the link

    @property
    def version(self) -> str:
        return self.path.parent.name

    def __str__(self) -> str:
        return f"{self.name}@{self.version[:12]}"


Command = Callable[[LocalVersion], None]  # raises CkptdError


def command(flag: str, text: str) -> Command:
    """Return a function that runs the user's shell command for a version.

    Names reach the shell as variables, never as a part of the command.
    """

    def run(copy: LocalVersion) -> None:
        variables = {
            "CKPTD_PATH": str(copy.path),
            "CKPTD_NAME": copy.name,
            "CKPTD_VERSION": copy.version,
        }
        environment = os.environ | variables
        with contextlib.ExitStack() as stack:
            with signals_deferred():  # or a stop could come before there is a process to end
                process = subprocess.Popen(
                    text, shell=True, env=environment, stdin=subprocess.DEVNULL, process_group=0
                )
                stack.callback(_end, process)
            try:
                process.wait(LONGEST_SECONDS)
            except subprocess.TimeoutExpired:
                raise CkptdError(
                    f"The {flag} command took over {LONGEST_SECONDS // 60} minutes on {copy}."
                ) from None
        if status := process.returncode:
            raise CkptdError(f"The {flag} command ended with status {status} on {copy}.")

    return run


def _end(process: subprocess.Popen[bytes]) -> None:
    """Kill the command's process group if it still runs. It must not outlive `follow`."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back the signals that stop the process until the block has ended."""

    def note(number: int, _: object) -> None:
        if not arrived:
            log.info("Stopping when this step has ended.")
        arrived.append(number)

    arrived: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    heeded = [n for n in stops if signal.getsignal(n) is not signal.SIG_IGN]  # as under nohup
    handlers = {number: signal.signal(number, note) for number in heeded}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)
