"""The checking workers. One that hangs on a file system gives up its place to a new one."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator
from functools import partial

from ckptd.system.cores import usable_cores
from ckptd.system.process import Worker

MOST_WORKERS = 16  # hung ones included
_HUNG_SECONDS = 1

# A new save may still be repeated, so only one that somebody waits for goes before it.
ASKED_FOR, NEW_SAVE, OLD_SAVE = range(3)
AFTER_NEW_SAVES, AFTER_EVERY_VERDICT = (NEW_SAVE, 0), (OLD_SAVE + 1,)


class Pool:
    """Owns the checking workers, and lends each to one caller at a time. Event loop only."""

    def __init__(self, module: str, patience_seconds: float) -> None:
        self._new_worker = partial(Worker, module, patience_seconds)  # it starts on first use
        self._size = min(4, max(2, usable_cores() // 4))
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._waiting: list[tuple[tuple[int, ...], int, asyncio.Future[Worker]]] = []
        self._arrivals = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.close()

    @contextlib.asynccontextmanager
    async def turn(self, priority: tuple[int, ...]) -> AsyncIterator[Worker]:
        """Wait for a worker. The lowest priority goes first."""
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._arrivals), granted))
        self._grant()
        try:
            yield await granted
        except asyncio.CancelledError:
            if granted.done() and not granted.cancelled():
                granted.result().close()  # its call may still be under way
            raise
        finally:
            if granted.done() and not granted.cancelled():
                self._release(granted.result())

    def _release(self, worker: Worker) -> None:
        self._busy.remove(worker)
        if len(self._idle) >= self._size:
            asyncio.get_running_loop().run_in_executor(None, worker.__exit__)
        elif not worker.closed:
            self._idle.append(worker)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and len(self._busy) < MOST_WORKERS:
            if sum(worker.still_seconds < _HUNG_SECONDS for worker in self._busy) >= self._size:
                break
            if not (granted := heapq.heappop(self._waiting)[2]).done():
                self._busy.add(worker := self._idle.pop() if self._idle else self._new_worker())
                granted.set_result(worker)
        if self._timer:
            self._timer.cancel()
        if self._waiting:
            self._timer = asyncio.get_running_loop().call_later(_HUNG_SECONDS / 2, self._grant)
