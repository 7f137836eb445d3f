"""Outlines for `Select`. Many clients ask for the same one, so each is worked out once."""

import asyncio
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from ckptd.cluster import spread_files
from ckptd.server.reads import MirrorReads
from ckptd.store.ledger import Ledger
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_NEW_SAVES

_MOST_KEPT, _MOST_KEPT_BYTES = 64, 32 << 20


class Outliner:
    """Has a worker outline a version's selection, and caches the result. Event loop only."""

    def __init__(self, ledger: Ledger, examiner: Examiner, reads: MirrorReads) -> None:
        self._ledger, self._examiner, self._reads = ledger, examiner, reads
        # Each outline is charged a least size, so that one limit bounds their number too.
        self._kept: LRUCache[tuple[str, str], bytes] = LRUCache(
            _MOST_KEPT_BYTES, lambda outline: max(len(outline), _MOST_KEPT_BYTES // _MOST_KEPT)
        )
        self._turn = asyncio.Lock()  # clients never hold every worker

    async def __call__(self, version: str, select: str) -> bytes:
        if (version, select) in self._kept:
            return self._kept[version, select]
        return await self._reads.attempt(version, lambda mirror: self._work_out(mirror, select))

    async def _work_out(self, directory: Path, select: str) -> bytes:
        kept, catalog, version = self._kept, self._ledger.catalog, directory.name
        size_bytes = catalog.mirror_bytes.get(version, 0)
        name = next((record.name for record in catalog.by_version[version]), version)
        job: tuple[Any, ...] = "outline", directory, name, select
        if version in catalog.manifest_only:
            reach, tree = await self._ledger.others.locate_spread(version)
            job = "call", spread_files.outline, reach, tree, name, select
            size_bytes = sum(file.size_bytes for file in tree.files.values())
        run = self._examiner.run_in_turn
        async with self._turn:
            if (version, select) in kept:
                return kept[version, select]
            result: bytes | Exception = await run(AFTER_NEW_SAVES, size_bytes, *job)
            if isinstance(result, Exception):
                raise result
            if len(result) <= kept.maxsize:  # or it would raise
                kept[version, select] = result
            return result
