"""Whether a save is still in its watched directory."""

import asyncio
import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.survey import Surveyor
from ckptd.store.record import Record
from ckptd.watch.root import Root

_SECONDS = 2


class Sources:
    """Owns one thread, which may hang with a file system. What does not answer is not there."""

    def __init__(self, roots: Sequence[Root], candidates: Candidates) -> None:
        self._roots, self._candidates = {root.name: root for root in roots}, candidates
        self._thread = ThreadPoolExecutor(1, "ckptd-sources")

    async def has(self, record: Record) -> bool:
        return await self.find(record) is not None

    async def find(self, record: Record) -> Checkpoint | None:
        with contextlib.suppress(OSError, TimeoutError):
            async with asyncio.timeout(_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(
                    self._thread, self._find, record
                )
        return None

    def _find(self, record: Record) -> Checkpoint | None:
        if (root := self._roots.get(record.name.partition("/")[0])) is None:
            return None
        found = Surveyor(self._candidates, root.path).listing(
            root.path_of(record.home), record.home, [record.name]
        )
        return next((c for c in found.checkpoints if c.stamp.same_save(record.stamp)), None)
