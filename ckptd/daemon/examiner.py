"""Running the checks in worker processes, so that no file can stall or bloat the daemon."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import logging
import os
import shutil
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptd.store import mirrors
from ckptd.store.disk import Disk
from ckptd.types.errors import reason
from ckptd.types.report import SERVABLE
from ckptd.types.text import human_size
from ckptd.verify import load_test
from ckptd.verify.examine import Outcome, Request, unreadable
from ckptd.verify.worker import Worker, WorkerFailed

_BASE_SECONDS = 600
_SLOWEST_BYTES_PER_SECOND = 2 << 20
_MEMORY_BYTES = 12 << 30
_USUAL_MIN_FREE_BYTES = 2 << 30

log = logging.getLogger(__name__)


class Examiner:
    def __init__(self, disk: Disk, min_free_bytes: int | None) -> None:
        self._disk = disk
        self._min_free_bytes = min_free_bytes
        self._reserved_bytes = 0
        count = min(4, max(2, (os.cpu_count() or 1) // 4))
        self._workers = [Worker(mirrors.__name__) for _ in range(count)]  # each starts on first use
        self._idle = list(self._workers)
        self._waiting: list[tuple[tuple[int, ...], int, asyncio.Future[Worker]]] = []
        self._arrivals = itertools.count()
        self._loader, self._loading = load_test.new_worker(), asyncio.Lock()
        self._threads = ThreadPoolExecutor(count + 1, "ckptd-examiner")

    def close(self) -> None:
        for worker in (*self._workers, self._loader):
            worker.close()

    async def warm_up(self) -> None:
        async def start(worker: Worker) -> None:
            try:
                await asyncio.get_running_loop().run_in_executor(self._threads, worker.warm_up)
            except WorkerFailed as failure:
                log.error("A worker %s.", failure)

        async with self._loading:
            loader = asyncio.create_task(start(self._loader))
            async with self.turn(()) as worker:
                await start(worker)
            await loader

    @contextlib.asynccontextmanager
    async def turn(self, priority: tuple[int, ...]) -> AsyncIterator[Worker]:
        """Wait for a worker. The lowest priority goes first."""
        if self._idle:
            worker = self._idle.pop()
        else:
            granted = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (priority, next(self._arrivals), granted))
            worker = await granted
        try:
            yield worker
        finally:
            while self._waiting and self._waiting[0][2].done():
                heapq.heappop(self._waiting)
            if self._waiting:
                heapq.heappop(self._waiting)[2].set_result(worker)
            else:
                self._idle.append(worker)

    @contextlib.asynccontextmanager
    async def examine(
        self, worker: Worker, request: Request
    ) -> AsyncIterator[tuple[Outcome | None, Path | None]]:
        """Yield the outcome, or None if the source changed, and any staged mirror."""
        loop = asyncio.get_running_loop()
        size_bytes = request.checkpoint.stamp.size_bytes
        self._reserved_bytes += size_bytes
        staging, no_room = await asyncio.to_thread(
            self._make_room, request.checkpoint.path, size_bytes
        )
        try:
            try:
                call = partial(_call, worker, request, staging, size_bytes)
                outcome, staged = await loop.run_in_executor(self._threads, call)
            finally:
                self._reserved_bytes -= size_bytes
            if outcome and no_room:
                outcome = replace(outcome, mirror_error=no_room)
            yield outcome, staging if staged else None
        finally:
            if staging:
                loop.run_in_executor(None, shutil.rmtree, staging, True)

    async def load_test(self, outcome: Outcome, staged: Path | None) -> Outcome:
        report = outcome.report
        if report.status not in SERVABLE or not outcome.to_load:
            return outcome
        if staged is None:
            why = f"no mirror could be written ({outcome.mirror_error})"
            return replace(outcome, report=load_test.skipped(report, why))
        async with self._loading:
            run = partial(load_test.run, self._loader, outcome, staged / mirrors.FILES)
            return replace(
                outcome, report=await asyncio.get_running_loop().run_in_executor(self._threads, run)
            )

    def _make_room(self, source: str, size_bytes: int) -> tuple[Path | None, str | None]:
        """A staging directory, or the reason for having none."""
        try:
            usage = shutil.disk_usage(self._disk.path)
            floor = self._min_free_bytes
            if floor is None:
                floor = min(usage.total // 20, _USUAL_MIN_FREE_BYTES)
            with contextlib.suppress(OSError):
                if os.stat(source).st_dev == self._disk.path.stat().st_dev:
                    floor += size_bytes  # the trainer's next save comes first
            if usage.free - self._reserved_bytes < floor:
                return (
                    None,
                    f"the store has {human_size(usage.free)} free, "
                    f"and must leave {human_size(floor)}",
                )
            return self._disk.new_staging(), None
        except OSError as error:
            return None, reason(error)


def _call(
    worker: Worker, request: Request, staging: Path | None, size_bytes: int
) -> tuple[Outcome | None, bool]:
    seconds = _BASE_SECONDS + size_bytes / _SLOWEST_BYTES_PER_SECOND
    try:
        result: tuple[Outcome | None, bool] = worker.call(
            "examine_into", request, staging, seconds=seconds, memory_bytes=_MEMORY_BYTES
        )
    except WorkerFailed as failure:
        return unreadable(
            request.checkpoint.path, size_bytes, f"The checking worker {failure}."
        ), False
    return result
