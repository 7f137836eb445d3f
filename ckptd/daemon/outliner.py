"""Outlines for `Select`. Many clients ask for the same one, so each is worked out once."""

import asyncio
from collections import OrderedDict
from typing import Any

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
    """Owns a cache of the outlines last asked for. Event loop only."""

    def __init__(
        self, ledger: Ledger, examiner: Examiner, upkeep: Upkeep, cluster: Cluster | None
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._examiner = examiner
        self._upkeep = upkeep
        self._kept: OrderedDict[tuple[str, str], bytes] = OrderedDict()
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
            if isinstance(result, bytes):
                kept[version, select] = result
                while len(kept) > _MOST_KEPT or sum(map(len, kept.values())) > _MOST_KEPT_BYTES:
                    kept.popitem(last=False)
            return result
