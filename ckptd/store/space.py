"""Whether the store has room for another mirror."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ckptd.store.ledger import Ledger
from ckptd.types.errors import reason
from ckptd.types.text import human_size

_USUAL_MIN_FREE_BYTES = 2 << 30
_LINK_CANDIDATES = 16  # mirrors of each kind that are looked into
_RECENT = 16  # mirrors


class Usage(NamedTuple):
    """The store's room at one moment."""

    mirrors: int
    mirror_bytes: int
    reserved_bytes: int
    free_bytes: int | None  # None, like the disk's size, if the disk does not answer
    disk_bytes: int | None
    most_bytes: int | None


class Space:
    """Owns the bytes that are reserved for mirrors in the making. Event loop only."""

    def __init__(self, ledger: Ledger, min_free_bytes: int | None) -> None:
        self._is_trainers_disk = False
        self._ledger = ledger
        self._min_free_bytes = min_free_bytes
        self._reserved_bytes = 0
        self._device = ledger.disk.path.stat().st_dev

    def share_with_trainer(self, device: int | None) -> None:
        """Take note that a trainer writes to this device, so that room is left for it."""
        self._is_trainers_disk |= device == self._device

    def usage(self) -> Usage:
        catalog, free, total = self._ledger.catalog, None, None
        with contextlib.suppress(OSError):
            total, _, free = shutil.disk_usage(self._ledger.disk.path)
        mirrors, cap = len(catalog.mirror_bytes), self._ledger.policy.most_bytes
        return Usage(mirrors, self._ledger.room.total_bytes, self._reserved_bytes, free, total, cap)

    def shortfall(self, size_bytes: int) -> tuple[int, str]:
        """Return how many bytes are lacking for a mirror of this size, and that in words."""
        usage = shutil.disk_usage(self._ledger.disk.path)
        floor = self._min_free_bytes
        if floor is None:
            floor = min(usage.total // 20, _USUAL_MIN_FREE_BYTES)
        if self._is_trainers_disk:
            floor += size_bytes  # the trainer's next save comes first
        words = f"the store has {human_size(usage.free)} free, and must leave {human_size(floor)}"
        return floor + size_bytes + self._reserved_bytes - usage.free, words

    def has_room(self, size_bytes: int) -> bool:
        """Whether a mirror is known to fit without removing anything."""
        with contextlib.suppress(OSError):
            is_over_cap = self._ledger.excess_bytes(self._reserved_bytes + size_bytes)
            return self.shortfall(size_bytes)[0] <= 0 and not is_over_cap
        return False

    def next_mirror_bytes(self) -> int:
        """Return the size of the largest recent mirror, as the next may be as large."""
        return max(islice(reversed(self._ledger.catalog.mirror_bytes.values()), _RECENT), default=0)

    def link_candidates(self, run: str) -> list[Path]:
        """List the mirrors that may have some of a new save's files: its run's, then the newest."""
        catalog = self._ledger.catalog
        own = [r.version for r in catalog.by_run[run] if catalog.is_mirrored(r)][:_LINK_CANDIDATES]
        latest = islice(reversed(catalog.mirror_bytes), _LINK_CANDIDATES)
        return [self._ledger.disk.mirror(v) for v in dict.fromkeys((*own, *latest))]

    async def make_way(self, size_bytes: int) -> bool:
        """Free the disk for a save that has proved good. Returns whether anything was removed."""
        with contextlib.suppress(OSError):
            lacking = self.shortfall(size_bytes)[0]
            return lacking > 0 and await self._ledger.make_room(lacking, for_good_save=True)
        return False

    @contextlib.asynccontextmanager
    async def staging(
        self, size_bytes: int, *, is_good: bool = True
    ) -> AsyncIterator[tuple[Path | None, str | None]]:
        """Yield a directory to build a mirror in, or the reason for having none.

        A save that is not known to be good pushes out no only copy. Under the cap none does yet,
        since the ledger sees to that once the verdict is in.
        """
        directory, why_not, ledger = None, None, self._ledger
        if excess := ledger.excess_bytes(self._reserved_bytes + size_bytes):
            await ledger.make_room(excess, or_less=True)  # this one save may pass the cap
        try:
            lacking, words = self.shortfall(size_bytes)
            if lacking > 0 and not await ledger.make_room(lacking, for_good_save=is_good):
                why_not = words
        except OSError as error:
            why_not = reason(error)
        if why_not:
            yield None, why_not
            return
        self._reserved_bytes += size_bytes
        try:
            try:
                directory = await asyncio.to_thread(self._ledger.disk.new_staging)
            except OSError as error:
                why_not = reason(error)
            yield directory, why_not
        finally:
            self._reserved_bytes -= size_bytes
            if directory:
                asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, directory, True)
