"""Yielding the CPU to training, but not for ever."""

import contextlib
import os
import time

import psutil

# Yields nine tenths of a contended core. At 19, verdicts beside a busy trainer would starve.
_NICENESS = 10
_YIELD_SECONDS, _YIELD_BYTES_PER_SECOND = 3, 100 << 20
_WINDOW_SECONDS = 0.5
_STARVED_FRACTION = 0.05  # of a core. Beside one busy thread a core, a worker gets twice this


def yield_seconds(size_bytes: int) -> float:
    """Return how long a job on so many bytes yields to others, even if it is starved."""
    return _YIELD_SECONDS + size_bytes / _YIELD_BYTES_PER_SECOND


def lower(pid: int) -> None:
    _set(pid, min(19, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS))


def restore(pid: int) -> bool:
    """Give a process this one's priority. Returns False if that needs a missing privilege."""
    try:
        _set(pid, os.getpriority(os.PRIO_PROCESS, 0))
    except PermissionError:
        return False
    return True


def _set(pid: int, niceness: int) -> None:
    """Set the niceness of a process and of its threads, which on Linux each have their own."""
    for thread in psutil.Process(pid).threads() if psutil.LINUX else ():
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread.id, niceness)
    os.setpriority(os.PRIO_PROCESS, pid, niceness)


class StarvationWatch:
    """Watches one process for a spell in which it was ready to run, and hardly did."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._begin()

    def _begin(self) -> None:
        self._since, self._used = time.monotonic(), sum(self._process.cpu_times()[:2])

    def is_starved(self) -> bool:
        """Whether it was ready, yet hardly ran, for the last half second. Call it often."""
        if not self._is_ready():
            self._begin()
        elif (seconds := time.monotonic() - self._since) > _WINDOW_SECONDS:
            if sum(self._process.cpu_times()[:2]) - self._used < seconds * _STARVED_FRACTION:
                return True
            self._begin()
        return False

    def _is_ready(self) -> bool:
        for thread in self._process.threads() if psutil.LINUX else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(thread.id).status() == psutil.STATUS_RUNNING:
                    return True
        return bool(self._process.status() == psutil.STATUS_RUNNING)
