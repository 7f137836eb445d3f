"""The processes that a command leaves behind, such as torchrun's workers in their own sessions."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable

import psutil

STOP_SECONDS = 30  # from SIGTERM to SIGKILL, as torchrun and Slurm give
_KILL_SECONDS = 10  # a process can take so long to give back its GPU's memory
_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36


class Family:
    """Makes this process the parent of the command's orphans. Main thread only."""

    def __init__(self, daemon_pid: Callable[[], int | None]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._daemon_pid = daemon_pid
        self._strangers = psutil.Process().children(recursive=True)  # of a shell that ran `exec`

    def reap(self, but: int | None = None) -> None:
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in (but, self._daemon_pid()):  # its owner wants the status
                    return
                os.waitpid(ended.si_pid, 0)

    def left(self) -> list[psutil.Process]:
        self.reap()
        found = []
        for child in psutil.Process().children():
            if child not in self._strangers and child.pid != self._daemon_pid():
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [child, *child.children(recursive=True)]
        return found

    def ask_to_end(self, *, signalled_group: int | None) -> None:
        """A group that has had its signal gets no second one, which could cut a last save short."""
        for process in self.left():
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(process.pid) != signalled_group:
                    _send([process], signal.SIGTERM)
        self.wait(STOP_SECONDS)

    def kill(self) -> None:
        self.wait(_KILL_SECONDS, signal.SIGKILL)

    def wait(self, seconds: float, number: int = 0) -> None:
        """Wait until none is left, for so long at most, sending them a signal if one is given."""
        deadline = time.monotonic() + seconds
        while (left := self.left()) and time.monotonic() < deadline:
            _send(left if number else [], number)
            time.sleep(_POLL_SECONDS)


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
