"""Whether a save is still in its watched directory."""

import asyncio
import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptd.layouts.candidates import Candidates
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
        with contextlib.suppress(OSError, TimeoutError):
            async with asyncio.timeout(_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(
                    self._thread, self._has, record
                )
        return False

    def _has(self, record: Record) -> bool:
        if (root := self._roots.get(record.name.partition("/")[0])) is None:
            return False
        found = Surveyor(self._candidates, root.path).listing(
            root.path_of(record.home), record.home, [record.name]
        )
        return any(checkpoint.stamp.same_save(record.stamp) for checkpoint in found.checkpoints)
