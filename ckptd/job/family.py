"""The processes that a command leaves behind, such as torchrun's workers in their own sessions."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from ckptd.job import srun
from ckptd.system.process import arguments_in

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
        """The helpers of `ckptd.save` are not among them: those end by themselves."""
        return [each for each in self._all() if _trainer_of(each) is None]

    def await_saves(self) -> None:
        """Wait for the last saves of each trainer that has ended."""
        while any(_has_ended(_trainer_of(each)) for each in self._all()):
            time.sleep(_POLL_SECONDS)

    def _all(self) -> list[psutil.Process]:
        self.reap()
        found = []
        for child in psutil.Process().children():
            if child not in self._strangers and child.pid != self._daemon_pid():
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [child, *child.children(recursive=True)]
        return found

    def ask_to_end(self, *, signalled_group: int | None) -> None:
        """A group that has had its signal gets no second one, which could cut a last save short."""
        _send([each for each in self.left() if _group_of(each) != signalled_group], signal.SIGTERM)
        self.wait(STOP_SECONDS)

    def kill(self) -> None:
        self.wait(_KILL_SECONDS, signal.SIGKILL)

    def wait(self, seconds: float, number: int = 0) -> None:
        """Wait until none is left, for so long at most, sending them a signal if one is given."""
        deadline = time.monotonic() + seconds
        while (left := self.left()) and time.monotonic() < deadline:
            _send(left if number else [], number)
            time.sleep(_POLL_SECONDS)


def _trainer_of(process: psutil.Process) -> int | None:
    """The id of the process that a helper of `ckptd.save` writes for. None for any other."""
    with contextlib.suppress(psutil.Error, ValueError):
        _, trainer = arguments_in(process.cmdline(), "ckptd.saving.helper")
        return int(trainer)
    return None


def _has_ended(pid: int | None) -> bool:
    try:
        return pid is not None and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def signal_group(group: int, number: int) -> None:
    """Signal a group of this process's descendants. An srun's tasks get the signal in its place."""
    members = [p for p in psutil.Process().children(recursive=True) if _group_of(p) == group]
    if spared := srun.signal_tasks(members, number):
        _send_each({*members} - spared, number)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def _group_of(process: psutil.Process) -> int:
    """Its process group, or 0 if it is gone."""
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(process.pid)
    return 0


def _send(processes: Collection[psutil.Process], number: int) -> None:
    spared = srun.signal_tasks(processes, number)
    _send_each((process for process in processes if process not in spared), number)


def _send_each(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
