"""Computing a file's Hub digest when it is first asked for."""

import asyncio
import math
from pathlib import Path

from cachetools import LRUCache

from ckptd.server import digests
from ckptd.server.reads import MirrorReads
from ckptd.store.reading import Mirror
from ckptd.system.process import WorkerFailed
from ckptd.system.waiting import SingleFlight
from ckptd.types.errors import CkptdError
from ckptd.workers.pool import Pool

SMALL_BYTES = 4 << 20  # hashing so much takes less time than starting a worker
_PATIENCE_SECONDS = 60
_MEMORY_BYTES = 4 << 30
_MOST_REMEMBERED = 16_384


class Hashing:
    """Computes and caches the Hub digests of mirrors' files. Event loop only.

    It has workers of its own, so that no verdict waits for a digest. It keeps the latest digests in
    memory too, since a store that is full cannot keep them.
    """

    def __init__(self, reads: MirrorReads) -> None:
        self._reads = reads
        self._pool = Pool(digests.__name__, _PATIENCE_SECONDS)  # none starts until it is needed
        self._under_way = SingleFlight()
        self._remembered: LRUCache[tuple[str, int], str] = LRUCache(_MOST_REMEMBERED)

    async def known(self, mirror: Mirror, file: int) -> str | None:
        """Return the file's digest if it is in memory or in the store, and else None."""
        key = mirror.directory.name, file
        return self._remembered.get(key) or await self._reads.consult(
            key[0], lambda mirror: digests.kept(mirror, file)
        )

    async def digest(self, mirror: Mirror, file: int) -> str:
        """Return the file's digest. Callers share one computation, which goes on if they leave."""
        version = mirror.directory.name
        while (version, file) not in self._remembered:
            await self._under_way.run(f"{version}/{file}", lambda: self._work_out(mirror, file))
        return self._remembered[version, file]

    async def _work_out(self, mirror: Mirror, file: int) -> None:
        version, size_bytes = mirror.directory.name, mirror.files[file].size_bytes
        if known := await self.known(mirror, file):
            digest = known
        elif size_bytes <= SMALL_BYTES:
            digest = await self._reads.consult(version, lambda m: digests.compute(m, file))
        else:
            digest = await self._reads.attempt(
                version, lambda directory: self._in_worker(directory, file, size_bytes)
            )
        self._remembered[version, file] = digest

    async def _in_worker(self, directory: Path, file: int, size_bytes: int) -> str:
        async with self._pool.turn((size_bytes,)) as worker:  # the smallest first
            self._reads.lease(directory.name)
            try:
                result: str | Exception = await asyncio.to_thread(
                    worker.call,
                    digests.compute_in_worker.__name__,
                    directory,
                    file,
                    seconds=math.inf,
                    memory_bytes=_MEMORY_BYTES,
                )
            except WorkerFailed as failure:
                raise CkptdError(f"The daemon's worker {failure}.") from None
        if isinstance(result, Exception):
            raise result
        return result
