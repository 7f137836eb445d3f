"""Who has a store now: a daemon, a command that carries out one order, or nobody.

Each writer holds `lock`. It takes `turn` first: a daemon only until it has the lock, and a command
until it is done. So whoever has the turn and finds the lock taken has met a daemon, and a daemon
that starts during a command waits for it, where it would otherwise be refused.

A daemon that is listening says where in `server`, and keeps that file's time fresh, since on some
file systems a lock holds only within a host.
"""

import contextlib
import fcntl
import math
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptd.system.durable import new_file
from ckptd.types.errors import CkptdError

RENEWAL_SECONDS, STALE_SECONDS = 15, 60  # of `server`
_TURN_SECONDS = 45  # less than a job waits for its daemon
_POLL_SECONDS = 0.05
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class InUse(CkptdError):
    """Another process writes to the store."""

    def __init__(self, store: Path) -> None:
        super().__init__(
            f"The store {store} is in use by another ckptd, so give this one its own --store."
        )


class Daemon(NamedTuple):
    """Where a store's daemon runs, and its gRPC address."""

    host: str
    address: str

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def server(self) -> str | None:
        """Where this host connects to it. None if it listens only on another host's loopback."""
        ip, _, port = self.address.rpartition(":")
        if ip in _LOOPBACK_OF:
            return f"{_LOOPBACK_OF[ip] if self.is_here else self.host}:{port}"
        is_loopback = ip.startswith(("127.", "[::1]", "localhost"))
        return self.address if self.is_here or not is_loopback else None


@contextlib.contextmanager
def turn(store: Path) -> Iterator[None]:
    """Wait for a command to finish. The lock alone decides if that takes too long, or fails."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(open(store / "turn", "ab"))
            give_up_at = time.monotonic() + _TURN_SECONDS
            while not _takes(file.fileno(), fcntl.LOCK_EX) and time.monotonic() < give_up_at:
                time.sleep(_POLL_SECONDS)
        yield


def announce(store: Path, address: str) -> None:
    """Say where this process listens, or that it still does. The caller holds the lock."""
    line, path = f"{socket.gethostname()} {address}\n".encode(), store / "server"
    with contextlib.suppress(OSError):
        if path.exists() and path.read_bytes() == line:
            os.utime(path)
        else:
            with new_file(store / "staging" / "server", path) as file:
                file.write(line)


def withdraw(store: Path) -> None:
    """Take back the address, since its port may go to another store's daemon."""
    with contextlib.suppress(OSError):
        (store / "server").unlink()


def daemon_of(store: Path) -> Daemon | None:
    """Return the daemon that has this store and is listening, if there is one."""
    try:
        with open(store / "turn", "rb") as own_turn, open(store / "lock", "rb") as lock:
            if not _takes(own_turn.fileno(), fcntl.LOCK_SH):
                return None
            is_locked = not _takes(lock.fileno(), fcntl.LOCK_SH)
    except OSError:
        is_locked = False
    return _announced(store, math.inf) if is_locked else daemon_elsewhere(store)


def daemon_elsewhere(store: Path) -> Daemon | None:
    """Return a daemon of another host that has lately said it has the store, whatever the lock."""
    daemon = _announced(store, STALE_SECONDS)
    return None if daemon and daemon.is_here else daemon


def _announced(store: Path, within_seconds: float) -> Daemon | None:
    with contextlib.suppress(OSError, ValueError), open(store / "server") as file:
        host, address = file.read().split()
        if time.time() - os.fstat(file.fileno()).st_mtime < within_seconds:
            return Daemon(host, address)
    return None


def _takes(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
