"""Keeping the catalog and the disk in step, from the event loop.

A verdict is on disk before it is announced. If the disk refuses, it is announced all the same,
without a mirror, and the write is tried again: alarms must go on when the store is full.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import chain
from pathlib import Path

from ckptd.store import hard_links, mirrors, retention
from ckptd.store.catalog import Catalog
from ckptd.store.disk import Disk
from ckptd.store.forgotten import Forgotten
from ckptd.store.journal import Journal, event_of
from ckptd.store.leases import Leases
from ckptd.store.marks import IMPLIED, Mark
from ckptd.store.migrate import migrate
from ckptd.store.others import Others
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Policy
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import CkptdError, reason
from ckptd.types.event import Event
from ckptd.types.report import Report

_MEND = "Delete it, and give the tag or the rejection again."
MOST_SCORINGS = 2000  # of a series
_RETRY_SECONDS = 3
_REVIEW_SECONDS = 3600  # some reasons to keep a mirror lapse with time alone

log = logging.getLogger(__name__)


class Ledger:
    """The only writer of the catalog, its records and marks, the log and what is forgotten.

    Event loop only. It writes to the disk from other threads, one change at a time, under
    `_writing`.
    """

    def __init__(
        self, disk: Disk, policy: Policy, has_source: Callable[[Record], Awaitable[bool]]
    ) -> None:
        """`has_source` looks whether a save is still in a watched directory, as it was judged."""
        self.disk, self.policy, self._has_source = disk, policy, has_source
        self.catalog, _, self.damaged_marks = disk.load()
        self.migrated = migrate(disk, self.catalog)
        self.published = Broadcast()  # at each new verdict or mark
        self.on_change: Callable[[Record], None] = lambda record: None  # judged, marked, forgotten
        self.on_spent: Callable[[Sequence[Record]], None] = lambda records: None  # about to go
        self.on_scoring: Callable[[Mark], object] = lambda mark: None  # from any node
        # It is entered before a scoring is stored, and left once that has taken effect.
        self.around_scoring: Callable[[Mark], AbstractAsyncContextManager[None]]
        self.around_scoring = lambda mark: contextlib.nullcontext()
        self.others = Others(self.catalog)  # a cluster puts itself here
        self.leases = Leases(disk, self.catalog.mirror_bytes)
        self.journal, self.forgotten = Journal(disk), Forgotten(disk)
        self.room = hard_links.Room()
        for version in self.catalog.mirror_bytes:
            self.room.add(version, hard_links.inodes_of(disk.mirror(version)))
        self._maybe_tagged = set(self.catalog.mirror_bytes if self.damaged_marks else ())
        for path in self.damaged_marks:
            log.error("%s may have been a tag, so no mirror from before now goes. %s", path, _MEND)
        self._writing = asyncio.Lock()
        self._unsaved: set[Record] = set()
        self._untidy = set(self.catalog.by_series)
        self._wake = asyncio.Event()

    async def publish(self, record: Record, staged: Path | None) -> str | None:
        """Store and announce a verdict. Returns the reason if its mirror could not be kept."""
        catalog, version, failure = self.catalog, record.version, None
        async with self._writing:
            size_bytes, inodes, is_manifest_only = None, {}, False
            try:
                if staged and not catalog.has_files(version):  # a manifest alone gives way
                    is_manifest_only = await asyncio.to_thread(mirrors.is_manifest_only, staged)
                    size_bytes = await asyncio.to_thread(self.disk.install, staged, version)
                    inodes = await asyncio.to_thread(
                        hard_links.inodes_of, self.disk.mirror(version)
                    )
                if not record.content and (inodes or catalog.is_mirrored(record)):
                    mirror = self.disk.mirror(version)
                    record.content = await asyncio.to_thread(mirrors.read_content, mirror)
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
                    catalog.add_mirror(version, size_bytes, is_manifest_only=is_manifest_only)
                    self.room.add(version, inodes)
            for earlier in catalog.by_name[record.name]:
                if earlier.version in (version, ""):
                    catalog.remove(earlier)
                elif _replaces(record, earlier):
                    self.set_fate(earlier, Fate.REPLACED)
            catalog.add(record)
        self._changed(record)
        self.published.fire()
        return failure

    async def set_mark(self, mark: Mark, *, must_be_stored: bool = True) -> None:
        """Unlike a verdict, a new mark that cannot be stored is refused."""
        async with self._writing:
            if (known := self.catalog.marks.get(mark.key)) and known >= mark:
                return
            async with self.around_scoring(mark) if mark.result else contextlib.nullcontext():
                try:
                    await asyncio.to_thread(self.disk.put, mark.folder, mark.key, mark.encode())
                except OSError as error:
                    if must_be_stored:
                        why = reason(error)
                        raise CkptdError(f"The daemon cannot store that: {why}.") from None
                for record in self.catalog.take_mark(mark):
                    self._changed(record)
                self.others.marked(mark)
            if mark.result:
                self.on_scoring(mark)
                await self._prune_scorings(mark.result.series, spare=mark)
            elif mark.by != IMPLIED and not self.journal.has(mark):
                await asyncio.to_thread(self.journal.add, event_of(mark))
        self.published.fire()

    async def _prune_scorings(self, series: str, *, spare: Mark) -> None:
        """Beyond a series' last few thousand, a scoring lasts only as long as its save's record.

        The one that has just come is spared: the node that sent it may have that record, and would
        only send it again. None goes before this node has heard which saves the others have.
        """
        try:
            self.others.require_informed()
        except CkptdError:
            return
        old = self.catalog.scorings[series][:-MOST_SCORINGS]
        await self._drop_scorings([mark for mark in old if mark != spare])

    async def forget_scorings(self, is_meant: Callable[[Mark], bool]) -> None:
        async with self._writing:
            everything = chain.from_iterable(self.catalog.scorings.values())
            await self._drop_scorings(list(filter(is_meant, everything)))

    async def _drop_scorings(self, marks: Sequence[Mark]) -> None:
        """Those of a save that has a record stay."""
        catalogs = {self.catalog, self.others.catalog}
        for mark in marks:
            records = (record for each in catalogs for record in each.by_name[mark.name])
            if not any(mark in self.catalog.scorings_on(r.rank, r.save) for r in records):
                self.catalog.drop_scoring(mark)
                self.others.unmarked(mark)
                with contextlib.suppress(OSError):  # it is dropped again after the next start
                    await asyncio.to_thread(self.disk.delete, mark.folder, mark.key)

    async def forget(
        self,
        records: Sequence[Record],
        unjudged: Collection[tuple[str, str, str]],
        event: Event,
        *,
        for_good: bool = True,
    ) -> None:
        """`unjudged` gives the home, name and identity of saves that have no record.

        Unless it is `for_good`, files that come back are judged again.
        """
        catalog = self.catalog
        async with self._writing:
            for home, name, identity in unjudged:
                self.forgotten.add(home, name, [identity])
            for record in records:
                if for_good:
                    self.forgotten.add(record.home, record.name, [record.stamp.identity])
                if for_good or not self.others.is_alone:  # they tell of it still
                    self.forgotten.add(record.home, record.name, [record.version])
            await self.forgotten.save()  # a full disk may refuse, and forgetting is its remedy
            try:
                for record in records:
                    if own := catalog.find(record.name, record.version):
                        catalog.remove(own)
                        await asyncio.to_thread(self.disk.erase, own.name, own.version)
                    if catalog.is_mirrored(record) and not catalog.by_version[record.version]:
                        await (await self._remove_mirror(record.version))
                    self._changed(record)
            except OSError as error:
                raise CkptdError(f"The daemon cannot store that: {reason(error)}.") from None
            await self.forgotten.save()
            await asyncio.to_thread(self.journal.add, event)
        self.published.fire()

    def set_fate(self, record: Record, source: Fate) -> None:
        if record.source is not source:
            record.source = source
            if source is Fate.PRESENT:  # a checkpoint of its own again
                record.of_step = ""
            self._amend(record)

    def set_report(self, record: Record, report: Report) -> None:
        record.report = report
        self._amend(record)

    def set_step(self, selection: Record, step: Record) -> None:
        selection.of_step = step.save
        self._amend(selection)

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
            if self.catalog.remove_mirror(version):
                self.room.remove(version)
                await asyncio.to_thread(self.disk.set_aside, version)
                for record in self.catalog.by_version[version]:
                    self._tidy_soon(record)

    def excess_bytes(self, more_bytes: int = 0) -> int:
        """By how much the mirrors, with so much more, would pass the cap."""
        most_bytes = self.policy.most_bytes
        return 0 if most_bytes is None else max(0, self.room.total_bytes + more_bytes - most_bytes)

    async def make_room(
        self, size_bytes: int, *, or_less: bool = False, for_good_save: bool = False
    ) -> bool:
        """Remove the least valuable mirrors, if that is enough to free so much."""
        if self.disk.is_borrowed:
            return False
        async with self._writing:
            versions = await self._evictions(size_bytes, () if for_good_save else None)
            if not or_less and self.room.freed_by(versions) < size_bytes:
                return False
            await self._evict(versions)
        return True

    async def _evictions(self, size_bytes: int, unworthy: Collection[str] | None) -> list[str]:
        """Choose what to remove. A last good mirror goes only if its source is seen to be there.

        So does any other good one, except for the sake of good saves. `unworthy` has the mirrors
        that are no reason to lose an only copy, and is None if nothing is.
        """
        catalog, chosen = self.catalog, list[str]()
        good = retention.good_versions(catalog)
        versions = retention.dispensable(catalog, self.policy, self.others.is_known_whole)
        for version in sorted(versions, key=self.others.awaits_upload):
            if self.room.freed_by(chosen) >= size_bytes:
                break
            records = catalog.by_version[version]
            may_be_lost = version not in good or (
                unworthy is not None and self.room.freed_by({*chosen, *unworthy}) < size_bytes
            )
            if last := [r for r in records if r is catalog.last_mirrored(r.series)]:
                may_go = all([await self._has_source(record) for record in last])
            else:
                saves = (catalog.step_of(record) or record for record in records)
                may_go = may_be_lost or any(
                    [await self._has_source(save) for save in saves if save.source is Fate.PRESENT]
                )
            if may_go:
                chosen.append(version)
            chosen = [each for each in chosen if not self.is_held(each)]
        return chosen

    async def _evict(self, versions: list[str]) -> None:
        for version in versions:
            if self.is_held(version):
                continue
            is_due = self.others.awaits_upload(version)
            remark = ", though its upload is still due" if is_due else ""
            removal = await self._remove_mirror(version)
            for record in self.catalog.by_version[version]:
                log.warning("The store is full, so the mirror of %s goes%s.", record.name, remark)
                self._tidy_soon(record)
            await removal

    def is_held(self, version: str) -> bool:
        return self.leases.holds(version) or self.may_be_tagged(version)

    def may_be_tagged(self, version: str) -> bool:
        """By a mark that cannot be read."""
        return version in self._maybe_tagged

    def release(self, version: str, by: str) -> None:
        self.leases.release(version, by)
        self._wake.set()

    def _changed(self, record: Record) -> None:
        self.on_change(record)
        self._tidy_soon(record)

    def _tidy_soon(self, record: Record) -> None:
        self.others.series_changed(record.series)
        self.review(record.series)

    def review(self, series: str) -> None:
        self._untidy.add(series)
        self._wake.set()

    async def run(self) -> None:
        """Apply retention and save what has changed, for as long as the daemon runs."""
        reviewed_at = time.monotonic()
        while True:
            self._wake.clear()
            if self.damaged_marks:
                await self._read_damaged_marks()
            if time.monotonic() > reviewed_at + _REVIEW_SECONDS:
                self._untidy, reviewed_at = set(self.catalog.by_series), time.monotonic()
            await self.tidy()
            await until_set(self._wake, _RETRY_SECONDS)

    async def _read_damaged_marks(self) -> None:
        for path in list(self.damaged_marks):
            with contextlib.suppress(OSError, ValueError):
                with contextlib.suppress(FileNotFoundError):
                    await self.set_mark(Mark.decode(await asyncio.to_thread(path.read_bytes)))
                self.damaged_marks.remove(path)
        if not self.damaged_marks:
            self._maybe_tagged.clear()

    async def tidy(self) -> None:
        untidy, self._untidy = self._untidy, set()
        for series in untidy:
            async with self._writing:
                await self._retain(series)
        async with self._writing:
            if self.excess_bytes() > 0:
                unworthy = self.catalog.mirror_bytes.keys() - retention.good_versions(self.catalog)
                await self._evict(await self._evictions(self.excess_bytes(), unworthy))
            await self.forgotten.save()
        await self.store_amended(lambda record: True)

    async def store_amended(self, is_wanted: Callable[[Record], bool]) -> None:
        """Write the records that have changed since they were stored."""
        for record in list(filter(is_wanted, self._unsaved)):
            async with self._writing:
                self._unsaved.discard(record)
                try:
                    if record in self.catalog:
                        await asyncio.to_thread(self.disk.write, record)
                except OSError:
                    self._unsaved.add(record)
                    return

    def wanted(self, catalog: Catalog, series: str) -> dict[str, retention.Worth]:
        """What this node's rules keep of a series, in its own catalog or in the cluster's."""
        return retention.wanted(catalog, series, self.policy, self.others.is_known_whole)

    async def _retain(self, series: str) -> None:
        catalog = self.catalog
        wanted = self.wanted(catalog, series).keys() - self.others.surplus(series)
        mirrored = {r.version for r in catalog.by_series[series] if catalog.is_mirrored(r)}
        for version in mirrored - wanted:
            sharers = {record.series for record in catalog.by_version[version]} - {series}
            if self.is_held(version) or self.others.holds_on_to(version):
                self._untidy.add(series)
            elif not any(version in self.wanted(catalog, s) for s in sharers):
                self._untidy |= sharers
                await self._remove_mirror(version)
        if spent := retention.spent_records(catalog, series):
            self.on_spent(spent)
        for record in spent:
            catalog.remove(record)
        if spent:
            self.others.series_changed(series)
        for record in spent:
            with contextlib.suppress(OSError):  # it is found spent again at the next start
                await asyncio.to_thread(self.disk.erase, record.name, record.version)

    async def _remove_mirror(self, version: str) -> asyncio.Future[None]:
        """Returns once the mirror is out of the way. The future ends when its space is free."""
        self.catalog.remove_mirror(version)
        for series in {record.series for record in self.catalog.by_version[version]}:
            self.others.series_changed(series)
        self.room.remove(version)
        self.leases.drop(version)
        trash = await asyncio.to_thread(self.disk.withdraw, version)
        removal = asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, trash, True)
        if trash == self.disk.mirror(version):
            await removal
        return removal


def _replaces(record: Record, earlier: Record) -> bool:
    is_current = earlier.source is Fate.PRESENT or earlier.is_open_share
    return is_current and not record.is_foreign and record.rank > earlier.rank
