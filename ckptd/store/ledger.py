"""Keeping the catalog and the disk in step, from the event loop.

A verdict is on disk before it is announced. If the disk refuses, it is announced all the same,
without a mirror, and the write is tried again: alarms must go on when the store is full.
"""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from pathlib import Path

from ckptd.store import retention
from ckptd.store.disk import Disk
from ckptd.store.marks import Mark
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Policy
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import CkptdError, reason

LEASE_SECONDS = 600
_LEASE_SYNC_SECONDS = 10  # so that a long read does not touch the disk for each chunk
_BRIEF_LEASE_SECONDS = _RETRY_SECONDS = 3

log = logging.getLogger(__name__)


class LedgerHooks:
    """What a cluster or an object store has to say on the mirrors here. By default, nothing."""

    def series_changed(self, series: str) -> None:
        pass

    def marked(self, mark: Mark) -> None:
        pass

    def surplus(self, series: str) -> set[str]:
        """Versions that may go, though this node's own rules would keep them."""
        return set()

    def holds_on_to(self, version: str) -> bool:
        """Though this node's own rules would let it go."""
        return False

    def awaits_upload(self, version: str) -> bool:
        return False


class Ledger:
    """The only writer of the catalog, its records, the marks and the leases. Event loop only.

    It writes to the disk from other threads, one change at a time, under `_writing`.
    """

    def __init__(self, disk: Disk, policy: Policy) -> None:
        self.disk = disk
        self.catalog = disk.load()
        self.published = Broadcast()  # at each new verdict, tag or rejection
        self.policy = policy
        self.hooks = LedgerHooks()
        self._writing = asyncio.Lock()
        self._unsaved: set[Record] = set()
        self._untidy = set(self.catalog.by_series)
        self._wake = asyncio.Event()
        self._copied_at: dict[str, float] = {}
        # By version: when it was last read, and when the disk was last told so.
        self._reads = {
            v: (at := disk.time_of(v, "last-read"), at) for v in self.catalog.mirror_bytes
        }

    async def publish(self, record: Record, staged: Path | None) -> str | None:
        """Store and announce a verdict. Returns the reason if its mirror could not be kept."""
        catalog, version, failure = self.catalog, record.version, None
        async with self._writing:
            size_bytes = None
            try:
                if staged and not catalog.is_mirrored(record):
                    size_bytes = await asyncio.to_thread(self.disk.install, staged, version)
                await asyncio.to_thread(self.disk.write, record)
                if version:  # it takes the place of a verdict on a part of the file
                    await asyncio.to_thread(self.disk.erase, record.name, "")
            except OSError as error:
                log.error("Cannot store the verdict on %s: %s.", record.name, reason(error))
                failure = reason(error) if staged else None
                self._unsaved.add(record)
                if size_bytes is not None:
                    await self._remove_mirror(version)
            else:
                if size_bytes is not None:
                    catalog.mirror_bytes[version] = size_bytes
            for earlier in catalog.by_name[record.name]:
                if earlier.version in (version, ""):
                    catalog.remove(earlier)
                elif earlier.source is Fate.PRESENT and _replaces(record, earlier):
                    self.set_fate(earlier, Fate.REPLACED)
            catalog.add(record)
        self._tidy_soon(record)
        self.published.fire()
        return failure

    async def set_mark(self, mark: Mark, *, must_be_stored: bool = True) -> None:
        """Unlike a verdict, a new mark that cannot be stored is refused."""
        async with self._writing:
            if (known := self.catalog.marks.get(mark.key)) and known >= mark:
                return
            try:
                await asyncio.to_thread(self.disk.put, "marks", mark.key, mark.encode())
            except OSError as error:
                if must_be_stored:
                    raise CkptdError(f"The daemon cannot store that: {reason(error)}.") from None
            for record in self.catalog.take_mark(mark):
                self._tidy_soon(record)
            self.hooks.marked(mark)
        self.published.fire()

    def set_fate(self, record: Record, source: Fate) -> None:
        if record.source is not source:
            record.source = source
            self._amend(record)

    def set_assembled(self, share: Record, value: bool, *, store: bool = True) -> None:
        share.is_assembled = value
        if store:
            self._amend(share)

    def _amend(self, record: Record) -> None:
        self._unsaved.add(record)
        self._tidy_soon(record)

    async def condemn(self, version: str) -> None:
        """Stop serving a rotten mirror, so that it can be made again."""
        async with self._writing:
            if self.catalog.mirror_bytes.pop(version, None) is not None:
                await asyncio.to_thread(self.disk.set_aside, version)
                for record in self.catalog.by_version[version]:
                    self._tidy_soon(record)

    async def make_room(self, size_bytes: int) -> bool:
        """Remove the least valuable mirrors, if that is enough to free so much."""
        async with self._writing:
            versions = self._evictions(size_bytes)
            if sum(self.catalog.mirror_bytes[version] for version in versions) < size_bytes:
                return False
            await self._evict(versions)
        return True

    def _evictions(self, size_bytes: int) -> list[str]:
        chosen = []
        versions = retention.dispensable(self.catalog, self.policy)
        for version in sorted(versions, key=self.hooks.awaits_upload):
            if size_bytes > 0 and not self._is_leased(version):
                chosen.append(version)
                size_bytes -= self.catalog.mirror_bytes[version]
        return chosen

    async def _evict(self, versions: list[str]) -> None:
        for version in versions:
            remark = ", though its upload is still due" * self.hooks.awaits_upload(version)
            removal = await self._remove_mirror(version)
            for record in self.catalog.by_version[version]:
                log.warning("The store is full, so the mirror of %s goes%s.", record.name, remark)
                self._tidy_soon(record)
            await removal

    def lease(self, version: str) -> None:
        """Keep this version's mirror for the next ten minutes, across a restart too."""
        now, synced = time.time(), self._reads.get(version, (0, 0.0))[1]
        if now - synced > _LEASE_SYNC_SECONDS:
            synced = now
            asyncio.get_running_loop().run_in_executor(
                None, self.disk.note_time, version, "last-read"
            )
        self._reads[version] = now, synced

    def lease_briefly(self, version: str) -> None:
        """For as long as another node keeps reading it."""
        self._copied_at[version] = time.monotonic()

    def _is_leased(self, version: str) -> bool:
        if time.monotonic() < self._copied_at.get(version, -math.inf) + _BRIEF_LEASE_SECONDS:
            return True
        read, synced = self._reads.get(version, (0.0, 0.0))
        return time.time() < max(read, synced + _LEASE_SYNC_SECONDS) + LEASE_SECONDS

    def _tidy_soon(self, record: Record) -> None:
        self.hooks.series_changed(record.series)
        self.review(record.series)

    def review(self, series: str) -> None:
        self._untidy.add(series)
        self._wake.set()

    async def run(self) -> None:
        """Apply retention and save what has changed, for as long as the daemon runs."""
        while True:
            self._wake.clear()
            await self.tidy()
            await until_set(self._wake, _RETRY_SECONDS)

    async def tidy(self) -> None:
        untidy, self._untidy = self._untidy, set()
        for series in untidy:
            async with self._writing:
                await self._retain(series)
        async with self._writing:
            most_bytes, size_bytes = self.policy.most_bytes, self.catalog.total_bytes
            if most_bytes is not None and size_bytes > most_bytes:
                await self._evict(self._evictions(size_bytes - most_bytes))
        for record in list(self._unsaved):
            async with self._writing:
                self._unsaved.discard(record)
                try:
                    if record in self.catalog:
                        await asyncio.to_thread(self.disk.write, record)
                except OSError:
                    self._unsaved.add(record)
                    return

    async def _retain(self, series: str) -> None:
        catalog = self.catalog
        wanted = retention.wanted(catalog, series, self.policy).keys() - self.hooks.surplus(series)
        mirrored = {r.version for r in catalog.by_series[series] if catalog.is_mirrored(r)}
        for version in mirrored - wanted:
            sharers = {record.series for record in catalog.by_version[version]} - {series}
            if self._is_leased(version) or self.hooks.holds_on_to(version):
                self._untidy.add(series)
            elif not any(version in retention.wanted(catalog, s, self.policy) for s in sharers):
                self._untidy |= sharers
                await self._remove_mirror(version)
        spent = retention.spent_records(catalog, series)
        for record in spent:
            catalog.remove(record)
        if spent:
            self.hooks.series_changed(series)
        for record in spent:
            with contextlib.suppress(OSError):  # it is found spent again at the next start
                await asyncio.to_thread(self.disk.erase, record.name, record.version)

    async def _remove_mirror(self, version: str) -> asyncio.Future[None]:
        """Returns once the mirror is out of the way. The future ends when its space is free."""
        self.catalog.mirror_bytes.pop(version, None)
        for series in {record.series for record in self.catalog.by_version[version]}:
            self.hooks.series_changed(series)
        self._reads.pop(version, None)
        self._copied_at.pop(version, None)
        trash = await asyncio.to_thread(self.disk.withdraw, version)
        removal = asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, trash, True)
        if trash == self.disk.mirror(version):
            await removal
        return removal


def _replaces(record: Record, earlier: Record) -> bool:
    return not record.is_foreign and record.rank > earlier.rank
