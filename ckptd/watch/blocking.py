"""Blocking calls on a watched file system, any of which may hang for good."""

import asyncio
import contextlib
import errno
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ckptd.system.waiting import until_set

_PATIENCE_SECONDS = 1
_MOST_STUCK = 256

_T = TypeVar("_T")


class BlockingCalls(Generic[_T]):
    """One call for each directory. A slow one is left behind on its thread, and the rest go on.

    It owns `stuck`, on the event loop. `on_late` gets such a call's result, if it ever has one.
    """

    def __init__(self, on_late: Callable[[str, _T], None]) -> None:
        self.stuck: dict[str, float] = {}  # since when, by directory
        self._on_late = on_late

    async def run(self, todo: list[str], work: Callable[[str], _T]) -> dict[str, _T]:
        """`work` must not raise, and may add to `todo`. Directories that are stuck are left out."""
        results: dict[str, _T] = {}
        while todo:
            runner = _Runner(self, todo, work, results)
            while not await until_set(runner.ended, _PATIENCE_SECONDS / 2):
                if len(self.stuck) < _MOST_STUCK and runner.give_up():
                    break
        return results

    def overdue(self, seconds: float) -> dict[str, OSError]:
        """The directories that have been stuck for so long."""
        error, now = OSError(errno.ETIMEDOUT, "The file system does not answer"), time.monotonic()
        return {directory: error for directory, at in self.stuck.items() if now - at > seconds}

    def _finish_late(self, directory: str, result: _T) -> None:
        del self.stuck[directory]
        self._on_late(directory, result)


class _Runner(Generic[_T]):
    """A thread that makes the calls in turn, until they are done or it is given up."""

    def __init__(
        self,
        calls: BlockingCalls[_T],
        todo: list[str],
        work: Callable[[str], _T],
        results: dict[str, _T],
    ) -> None:
        self.ended = asyncio.Event()
        self._calls = calls
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._current: tuple[str, float] | None = None
        threading.Thread(target=self._run, args=(todo, work, results), daemon=True).start()

    def _run(self, todo: list[str], work: Callable[[str], _T], results: dict[str, _T]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while todo:
                if (directory := todo.pop()) in results or directory in self._calls.stuck:
                    continue
                self._current = directory, time.monotonic()
                result = work(directory)
                with self._lock:
                    if self._current is None:
                        self._loop.call_soon_threadsafe(self._calls._finish_late, directory, result)
                        return
                    results[directory], self._current = result, None
            self._loop.call_soon_threadsafe(self.ended.set)

    def give_up(self) -> bool:
        with self._lock:
            if self._current is None or time.monotonic() - self._current[1] < _PATIENCE_SECONDS:
                return False
            self._calls.stuck[self._current[0]], self._current = self._current[1], None
            return True
