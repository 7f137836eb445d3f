"""What the page shows of a save that has no mirror, from the trainer's own files."""

import asyncio
import contextlib

from cachetools import LRUCache

from ckptd.daemon.sources import Sources
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.server.page import tensors
from ckptd.server.page.source import Original
from ckptd.store.record import Record
from ckptd.system.process import WorkerFailed
from ckptd.system.waiting import SingleFlight
from ckptd.types.manifest import MirrorFile
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_EVERY_VERDICT

_KEPT = 4
_PATIENCE_SECONDS = 0.3  # after which a view comes without them, and is completed later


class Originals:
    """Lists the trainer's files in a worker, and caches the last few. Event loop only."""

    def __init__(self, sources: Sources, examiner: Examiner) -> None:
        self._sources, self._examiner = sources, examiner
        self._kept: LRUCache[str, Original] = LRUCache(_KEPT)
        self._reading, self._turn = SingleFlight(), asyncio.Lock()  # views never hold every worker

    async def of(self, record: Record) -> Original:
        """Return what is known of the save's files after a short wait. The reading goes on."""
        key = record.stamp.identity
        if key not in self._kept or self._kept[key].is_being_read:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._reading.run(key, lambda: self._read(key, record))
        return self._kept.get(key, Original(is_being_read=True))

    async def _read(self, key: str, record: Record) -> None:
        if (found := await self._sources.find(record)) is None:
            self._kept[key] = Original()
            return
        files = [MirrorFile(file.path, file.stamp.size_bytes) for file in found.members]
        self._kept[key] = Original(files, is_being_read=True)
        contents = None
        try:
            contents = await self._contents(found, files)
        finally:
            self._kept[key] = Original(files, contents)

    async def _contents(self, save: Checkpoint, files: list[MirrorFile]) -> tensors.Contents | None:
        examiner, entries = self._examiner, []
        async with self._turn, examiner.pool.turn(AFTER_EVERY_VERDICT) as worker:
            with contextlib.suppress(WorkerFailed):
                entries = await examiner.run(worker, 0, "list_tensors", save, examiner.rate)
        return await asyncio.to_thread(tensors.joined, files, entries) if entries else None
