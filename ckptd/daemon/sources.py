"""Whether a save is still in its watched directory."""

import asyncio
import contextlib
from collections.abc import Sequence

from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.survey import Surveyor
from ckptd.store.record import Record
from ckptd.watch.root import Root

_SECONDS = 2


class Sources:
    """Looks for a save's files. Those on a file system that does not answer count as gone."""

    def __init__(self, roots: Sequence[Root], candidates: Candidates) -> None:
        self._roots, self._candidates = {root.name: root for root in roots}, candidates

    async def has(self, record: Record) -> bool:
        return await self.find(record) is not None

    async def find(self, record: Record) -> Checkpoint | None:
        if root := self._roots.get(record.name.partition("/")[0]):
            with contextlib.suppress(OSError, TimeoutError):
                async with asyncio.timeout(_SECONDS):
                    return await root.call(self._find, root, record)
        return None

    def _find(self, root: Root, record: Record) -> Checkpoint | None:
        found = Surveyor(self._candidates, root.path).listing(
            root.path_of(record.home), record.home, [record.name]
        )
        return next((c for c in found.checkpoints if c.stamp.same_save(record.stamp)), None)
