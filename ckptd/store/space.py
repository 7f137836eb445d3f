"""Whether the store has room for another mirror."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from ckptd.store.ledger import Ledger
from ckptd.types.errors import reason
from ckptd.types.text import human_size

_USUAL_MIN_FREE_BYTES = 2 << 30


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
        """A trainer writes to this device."""
        self._is_trainers_disk |= device == self._device

    def usage(self) -> Usage:
        catalog, free, total = self._ledger.catalog, None, None
        with contextlib.suppress(OSError):
            total, _, free = shutil.disk_usage(self._ledger.disk.path)
        mirrors, cap = len(catalog.mirror_bytes), self._ledger.policy.most_bytes
        return Usage(mirrors, catalog.total_bytes, self._reserved_bytes, free, total, cap)

    def shortfall(self, size_bytes: int) -> tuple[int, str]:
        """How many bytes are lacking for a mirror of this size, and that in words."""
        usage = shutil.disk_usage(self._ledger.disk.path)
        floor = self._min_free_bytes
        if floor is None:
            floor = min(usage.total // 20, _USUAL_MIN_FREE_BYTES)
        if self._is_trainers_disk:
            floor += size_bytes  # the trainer's next save comes first
        words = f"the store has {human_size(usage.free)} free, and must leave {human_size(floor)}"
        return floor + size_bytes + self._reserved_bytes - usage.free, words

    @contextlib.asynccontextmanager
    async def staging(self, size_bytes: int) -> AsyncIterator[tuple[Path | None, str | None]]:
        """A directory to build a mirror in, or the reason for having none."""
        directory, why_not = None, None
        try:
            lacking, words = self.shortfall(size_bytes)
            if lacking > 0 and not await self._ledger.make_room(lacking):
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
