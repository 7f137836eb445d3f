"""Running the checks in worker processes, so that no file can stall or bloat the daemon."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ckptd.formats.dcp_metadata import memory_for
from ckptd.store import mirrors
from ckptd.store.space import Space
from ckptd.system.priority import yield_seconds
from ckptd.system.process import Worker, WorkerDied, WorkerFailed
from ckptd.types.errors import CkptdError
from ckptd.types.report import SERVABLE
from ckptd.verify import load_test
from ckptd.verify.examine import Outcome, Request, unreadable
from ckptd.workers.pool import MOST_WORKERS, Pool
from ckptd.workers.throttle import ReadRate

# Limits that no sound file reaches. A hang is noticed long before, by its lack of progress.
_BASE_SECONDS = 600
_SLOWEST_BYTES_PER_SECOND = 32 << 10
_MEMORY_BYTES = 12 << 30
_BYTES_PER_MEMORY_BYTE = 64  # beyond that, since the save of a large job has millions of slices

log = logging.getLogger(__name__)


class Examiner:
    """Owns the load worker. Event loop only; each call to a worker blocks one of its threads."""

    def __init__(self, space: Space, patience_seconds: float, rate: ReadRate) -> None:
        self.space, self.rate = space, rate
        rate.reset()
        self.pool = Pool("ckptd.workers.jobs", patience_seconds)
        self._loader, self._loading = load_test.new_worker(), asyncio.Lock()
        self._threads = ThreadPoolExecutor(MOST_WORKERS + 1, "ckptd-examiner")

    def close(self) -> None:
        self.pool.close()
        self._loader.close()

    async def warm_up(self, *, loader: bool) -> None:
        async def start(worker: Worker) -> None:
            try:
                await asyncio.get_running_loop().run_in_executor(self._threads, worker.warm_up)
            except WorkerFailed as failure:
                log.error("A worker %s.", failure)

        async with self._loading:
            loading = asyncio.gather(*[start(self._loader)] if loader else [])
            async with self.pool.turn(()) as worker:
                await start(worker)
            await loading

    async def run(
        self,
        worker: Worker,
        size_bytes: int,
        job: str,
        *arguments: Any,
        is_awaited: bool = False,
        opens: Iterable[tuple[str, int]] = (),
    ) -> Any:
        """Run a function of `jobs` that reads so many bytes. Raises `WorkerFailed`.

        `opens` has the paths and sizes of a save's files, since its metadata may need more memory.
        """
        seconds = _BASE_SECONDS + size_bytes / _SLOWEST_BYTES_PER_SECOND
        memory_bytes = max(_MEMORY_BYTES, size_bytes // _BYTES_PER_MEMORY_BYTE, memory_for(opens))
        call = partial(worker.call, job, *arguments, seconds=seconds, memory_bytes=memory_bytes)
        if is_awaited:
            call = partial(call, yield_seconds=yield_seconds(size_bytes))
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def run_in_turn(
        self, priority: tuple[int, ...], size_bytes: int, *job: Any, **options: Any
    ) -> Any:
        """Wait for a worker, and `run` a job on it. Raises `CkptdError` if the worker fails."""
        try:
            async with self.pool.turn(priority) as worker:
                return await self.run(worker, size_bytes, *job, **options)
        except WorkerFailed as failure:
            raise CkptdError(f"The checking worker {failure}.") from None

    @contextlib.asynccontextmanager
    async def examine(
        self, worker: Worker, request: Request
    ) -> AsyncIterator[tuple[Outcome | None, Path | None]]:
        """Yield the outcome, or None if the source changed, and any staged mirror."""
        size_bytes = request.checkpoint.stamp.size_bytes
        others = self.space.link_candidates(request.checkpoint.run)
        for is_last_try in (False, True):  # a worker may be killed for reasons of its own
            async with self.space.staging(size_bytes, is_good=False) as (staging, no_room):
                try:
                    outcome, staged = await self.run(
                        worker,
                        size_bytes,
                        "examine_into",
                        request,
                        staging,
                        self.rate,
                        others,
                        is_awaited=True,
                        opens=((f.path, f.stamp.size_bytes) for f in request.checkpoint.members),
                    )
                except WorkerFailed as failure:
                    if isinstance(failure, WorkerDied) and not is_last_try:
                        continue
                    message = f"The checking worker {failure}."
                    outcome, staged = (
                        unreadable(request.checkpoint.path, size_bytes, message),
                        False,
                    )
                if outcome and no_room:
                    outcome = replace(outcome, mirror_error=no_room)
                yield outcome, staging if staged else None
                return

    async def load_test(self, outcome: Outcome, staged: Path | None) -> Outcome:
        report = outcome.report
        if report.status not in SERVABLE or not outcome.to_load:
            return outcome
        if staged is None:
            why = f"no mirror could be written ({outcome.mirror_error})"
            return replace(outcome, report=load_test.skipped(report, why))
        async with self._loading:
            run = partial(load_test.run, self._loader, outcome, staged / mirrors.FILES)
            report = await asyncio.get_running_loop().run_in_executor(self._threads, run)
        return replace(outcome, report=report)
