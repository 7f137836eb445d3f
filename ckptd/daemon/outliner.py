"""Outlines for `Select`. Many clients ask for the same one, so each is worked out once."""

import asyncio
from typing import Any

from cachetools import LRUCache

from ckptd.cluster import spread_files
from ckptd.cluster.cluster import Cluster
from ckptd.daemon.upkeep import Upkeep
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Rotten
from ckptd.system.process import WorkerFailed
from ckptd.types.errors import CkptdError
from ckptd.v1.status import Lost
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_NEW_SAVES

_MOST_KEPT, _MOST_KEPT_BYTES = 64, 32 << 20


class Outliner:
    """Has a worker outline a version's selection, and caches the result. Event loop only."""

    def __init__(
        self, ledger: Ledger, examiner: Examiner, upkeep: Upkeep, cluster: Cluster | None
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._examiner = examiner
        self._upkeep = upkeep
        # Each outline is charged a least size, so that one limit bounds their number too.
        self._kept: LRUCache[tuple[str, str], bytes] = LRUCache(
            _MOST_KEPT_BYTES, lambda outline: max(len(outline), _MOST_KEPT_BYTES // _MOST_KEPT)
        )
        self._turn = asyncio.Lock()  # clients never hold every worker

    async def __call__(self, version: str, select: str) -> bytes:
        if (version, select) in self._kept:
            return self._kept[version, select]
        result = await self._work_out(version, select)
        if isinstance(result, Rotten):
            await self._upkeep.mend(version, str(result))
            if version in self._ledger.catalog.mirror_bytes:
                result = await self._work_out(version, select)
        if isinstance(result, Rotten):
            raise Lost(f"The mirror of version {version[:12]} has rotted: {result}.")
        return result

    async def _work_out(self, version: str, select: str) -> bytes | Rotten:
        kept, directory = self._kept, self._ledger.disk.mirror(version)
        size_bytes = self._ledger.catalog.mirror_bytes.get(version, 0)
        name = next((record.name for record in self._ledger.catalog.by_version[version]), version)
        job: tuple[Any, ...] = "outline", directory
        if (cluster := self._cluster) and cluster.is_spread(version):
            tree = await cluster.spread.tree(version)
            job = "call", spread_files.outline, cluster.spread.reach(), tree
            size_bytes = sum(file.size_bytes for file in tree.files.values())
        async with self._turn:
            if (version, select) in kept:
                return kept[version, select]
            async with self._examiner.pool.turn(AFTER_NEW_SAVES) as worker:
                try:
                    result: bytes | Rotten | CkptdError = await self._examiner.run(
                        worker, size_bytes, *job, name, select
                    )
                except WorkerFailed as failure:
                    raise CkptdError(f"The daemon's worker {failure}.") from None
            if isinstance(result, CkptdError):
                raise result
            if isinstance(result, bytes) and len(result) <= kept.maxsize:  # or it would raise
                kept[version, select] = result
            return result
