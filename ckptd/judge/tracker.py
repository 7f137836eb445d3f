"""The saves that await a verdict. Pure bookkeeping: listings and the clock are passed in.

A checkpoint's *home* is the directory whose listing shows it: a file's parent, or a directory
checkpoint itself.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakSet

from ckptd.judge import placing
from ckptd.judge.pending import Activity, Clocks, Kind, Pending
from ckptd.layouts import names, parts
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.series import order
from ckptd.series.order import Rank, Sighting
from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record
from ckptd.system import places
from ckptd.types.report import Severity, Status
from ckptd.watch.timing import Completeness, Patience, Writer


@dataclass(eq=False)
class Tracker:
    """Owns every `Pending`, and knows which verdicts are stale. Event loop only.

    A name has at most one `Pending` here. One that has ended stays with the judge while it is busy.
    """

    _catalog: Catalog
    _patience: Patience
    _set_fate: Callable[[Record, Fate], None]
    _on_skipped: Callable[[str], None]  # takes the run

    def __post_init__(self) -> None:
        self.on_deleted: Callable[[Pending], object] = lambda pending: None  # with no verdict
        self.on_changed: Callable[[Pending], object] = lambda pending: None  # takes the new state
        self.on_missed: Callable[[Pending], object] = lambda pending: None  # a save that is skipped
        self._stale: WeakSet[Record] = WeakSet()
        self._stale_homes: set[str] = set()
        self._by_name: dict[str, Pending] = {}
        self._by_home: dict[str, dict[str, Pending]] = defaultdict(dict)
        self._by_series: dict[str, dict[str, Pending]] = defaultdict(dict)

    def get(self, name: str) -> Pending | None:
        return self._by_name.get(name)

    def known_in(self, home: str) -> set[str]:
        records = self._catalog.by_home[home]
        return {record.name for record in records if not (record.is_gone or record.is_foreign)} | {
            *self._by_home.get(home, ())
        }

    def has_parts(self, step_directory: str) -> bool | None:
        last = self._catalog.last_good(names.series_of(step_directory))
        return placing.has_parts(last) if last and last.parts else None

    def update(
        self, home: str, listing: Listing, activity: Mapping[str, Activity], clocks: Clocks
    ) -> set[str]:
        """Take in a directory as it now is. Returns the series whose schedule may have changed."""
        present = {checkpoint.name: checkpoint for checkpoint in listing.checkpoints}
        by_inode = {checkpoint.stamp.inode: checkpoint for checkpoint in listing.checkpoints}
        renamed = {p.checkpoint.stamp.identity: p for p in self._by_home.get(home, {}).values()}
        touched = set()
        for checkpoint in filter(lambda checkpoint: checkpoint.is_directory, listing.checkpoints):
            touched |= self._absorb_parts(home, checkpoint)
        for name in self.known_in(home) - present.keys():
            old = self.get(name)
            is_lost = bool(old and not listing.data_set and not _was_renamed(old, by_inode))
            for series in self._drop(home, name, Fate.DELETED, is_lost):
                touched.add(series)
                self.reconsider_shape(series)
        for name, checkpoint in present.items():
            events, was = activity.get(name) or Activity(), renamed.get(checkpoint.stamp.identity)
            if pending := self._observe(checkpoint, events, clocks, was):
                touched.add(pending.series)
        return touched

    def absorb(self, home: str, only: set[str] | None = None) -> set[str]:
        """These checkpoints have turned out to be parts of a larger one."""
        absorbed = self.known_in(home) if only is None else self.known_in(home) & only
        return {s for name in absorbed for s in self._drop(home, name, Fate.ABSORBED, False)}

    def _absorb_parts(self, home: str, checkpoint: Checkpoint) -> set[str]:
        touched = self.absorb(home, {f"{home}/{file.path}" for file in checkpoint.members})
        for below in {posixpath.dirname(file.path) for file in checkpoint.members} - {""}:
            touched |= self.absorb(f"{home}/{below}")
        return touched

    def _drop(self, home: str, name: str, fate: Fate, was_a_save: bool) -> set[str]:
        records = [record for record in self._catalog.by_name[name] if record.home == home]
        touched = {record.series for record in records}
        if (old := self.get(name)) and old.home == home:
            # A directory that is being deleted changes too, but nothing in it becomes newer.
            mtime_ns = old.checkpoint.stamp.mtime_ns
            is_new = all(r.is_foreign or mtime_ns > r.stamp.mtime_ns for r in records)
            self._end(old, fate, was_a_save and is_new)
            touched.add(old.series)
        for record in records:
            # Another node's whole is not gone with this node's share, and is not this one's news.
            if not (record.pieces and record.source is Fate.ELSEWHERE):
                self._set_fate(record, fate)
        return touched

    def reconsider_shape(self, series: str) -> None:
        """Deleting or rejecting the last valid save accepts the new shape of the save after it."""
        records = self._catalog.saves(series)
        last_valid = next((r for r in records if r.report.status is Status.VALID), None)
        for record in records[:1] if last_valid and last_valid.is_disowned else ():
            doubts = {f.code for f in record.report.findings if f.severity is Severity.SUSPECT}
            if "structure_changed" in doubts and record.source is Fate.PRESENT:
                self.invalidate(record)

    def invalidate(self, record: Record) -> None:
        """Have a save judged again, at the next listing of its home."""
        self._stale.add(record)
        self._stale_homes.add(record.home)

    def is_stale(self, record: Record) -> bool:
        return record in self._stale

    def stale_homes(self) -> set[str]:
        homes, self._stale_homes = self._stale_homes, set()
        return homes

    def _observe(
        self, checkpoint: Checkpoint, events: Activity, clocks: Clocks, was: Pending | None
    ) -> Pending | None:
        """`was` is the pending save that had these same files, under any name."""
        name, stamp = checkpoint.name, checkpoint.stamp
        old, writer = self.get(name), None if checkpoint.is_directory else events.writer_now(stamp)
        if old and old.checkpoint.stamp == stamp and old.checkpoint.depth == checkpoint.depth:
            old.checkpoint = checkpoint  # what is left out may have changed
            if writer is None or old.writer in (writer, Writer.DONE):
                return None
            old.writer, old.quiet_since = writer, clocks.now  # the event came after the change
            return old

        record = self._catalog.latest(name)
        same = record is not None and record.stamp.same_save(stamp)
        if record:
            if same or record.source is Fate.PRESENT:
                self._set_fate(record, placing.fate_of(record, stamp))
            # A file that has lost what lay beside it is being deleted, and its mirror stays whole.
            is_less = same and checkpoint.depth and stamp.ctime_ns < record.stamp.ctime_ns
            is_in_place = (
                record.stamp == stamp or (is_less and not checkpoint.is_directory)
            ) and record.step_directory == checkpoint.step_directory
            if is_in_place and not (
                old or record in self._stale or record.report.status is Status.UNREADABLE
            ):
                return None
        before = old.checkpoint.stamp if old else record.stamp if record else None
        if before and before.size_bytes == stamp.size_bytes:
            for _ in range(events.closes - 1):  # whole saves that came and went between two looks
                self._on_skipped(checkpoint.run)
        if old and old.checkpoint.stamp.same_save(stamp) and not checkpoint.is_directory:
            writer = writer or old.writer
        new = self._new(checkpoint, writer or Writer.UNKNOWN, record, clocks)
        new.pause_seconds = placing.longest_pause(new, old)
        was = was or (old if old and self._is_old_and_unchanged(old, new) else None)
        if was and was.rank:
            new.is_preexisting = was.is_preexisting
            new.rank = order.at_moment_of(new.sighting.own, was.rank)
            if was.kind is Kind.REMNANT and new.kind is Kind.NEW:
                new.kind = Kind.REMNANT
        if old:
            self._end(old, Fate.REPLACED, placing.is_replaced(old, stamp))
        self.on_changed(new)
        return self._add(new)

    def _is_old_and_unchanged(self, old: Pending, new: Pending) -> bool:
        """A dormant directory that has gained or lost files, but has no new weights of its own."""
        checkpoint, stamp = new.checkpoint, old.checkpoint.stamp
        is_same = parts.was_only_added_to(checkpoint, old.parts, stamp) or (
            checkpoint.is_directory and new.sighting.own.moment_ns <= stamp.made_ns
        )
        return is_same and old not in self.queue(old.series)

    def _new(
        self, checkpoint: Checkpoint, writer: Writer, record: Record | None, clocks: Clocks
    ) -> Pending:
        stamp, catalog = checkpoint.stamp, self._catalog
        new = Pending(checkpoint, writer, clocks.now, Sighting.of(checkpoint))
        new.former, saves = catalog.judged_as(stamp), catalog.saves(new.series)
        new.is_preexisting = stamp.ctime_ns <= clocks.preexisting_until_ns
        new.kind = placing.kind_of(new, self.get(checkpoint.name), record, saves, clocks)
        new.sighting = placing.sighted(new, saves, clocks, is_new_name=record is None)
        if known := placing.known_rank(new, record, catalog.by_series[new.series]):
            new.rank = order.at_moment_of(new.sighting.own, known)
        if checkpoint.is_filling:
            new.completeness = Completeness.INCOMPLETE
        # An old file has been quiet, even if two hosts disagree. But an object's time is that at
        # which its upload began.
        if writer is Writer.UNKNOWN and (clocks.is_first or not places.is_url(checkpoint.path)):
            new.quiet_since -= max(0, clocks.wall - (stamp.ctime_ns + order.CLOCK_SKEW_NS) / 1e9)
        return new

    def _add(self, pending: Pending) -> Pending:
        name = pending.checkpoint.name
        for index in (self._by_name, self._by_home[pending.home], self._by_series[pending.series]):
            index[name] = pending
        return pending

    def _remove(self, pending: Pending) -> None:
        name = pending.checkpoint.name
        if self.get(name) is pending:
            del self._by_name[name]
            for index, key in ((self._by_home, pending.home), (self._by_series, pending.series)):
                del index[key][name]
                if not index[key]:
                    del index[key]

    def _end(self, pending: Pending, fate: Fate, was_a_save: bool) -> None:
        pending.fate = fate
        pending.was_a_save = was_a_save and pending.counts
        self._remove(pending)
        if not pending.busy:
            self.release(pending)

    def unjudged(self) -> list[Pending]:
        return list(self._by_name.values())

    def forget(self, pending: Pending) -> None:
        pending.is_forgotten = True
        self._end(pending, Fate.DELETED, was_a_save=False)

    def hurry(self, grace_seconds: float) -> None:
        """The daemon is stopping."""
        self._patience = replace(self._patience, grace_seconds=grace_seconds)

    def declare_done(self, name: str) -> Pending | None:
        """Its writer says that it has finished."""
        if pending := self.get(name):
            pending.writer, pending.not_before, pending.attempts = Writer.DONE, 0, 0
        return pending

    def begin(self, pending: Pending) -> None:
        pending.busy = True

    def set_completeness(self, pending: Pending, completeness: Completeness) -> None:
        pending.completeness = completeness

    def postpone(self, pending: Pending, until: float) -> None:
        pending.not_before = until

    def set_result(self, pending: Pending, record: Record) -> None:
        """The save may have been replaced or deleted while it was being judged."""
        self._set_fate(record, pending.fate)
        pending.result = record

    def release(self, pending: Pending) -> None:
        """The judge has let go of a save, with or without a verdict."""
        pending.busy = False
        if pending.result:
            self._remove(pending)
        elif pending.was_a_save:
            self._on_skipped(pending.checkpoint.run)
            self.on_missed(pending)
        if pending.fate is Fate.DELETED and not pending.result:
            self.on_deleted(pending)

    def retry(self, pending: Pending, not_before: float) -> None:
        again = Pending(
            pending.checkpoint, pending.writer, pending.quiet_since, pending.sighting, Kind.RECHECK
        )
        again.is_preexisting, again.attempts = pending.is_preexisting, pending.attempts + 1
        again.rank = pending.rank
        self.postpone(self._add(again), not_before)

    def due_at(self, pending: Pending) -> float:
        pause = None
        if pending.checkpoint.is_directory and pending.completeness is Completeness.INCOMPLETE:
            pause = placing.usual_pause(self._catalog.saves(pending.series))
        quiet = self._patience.quiet_seconds(pending.writer, pending.completeness, pause)
        return max(pending.quiet_since + quiet, pending.not_before)

    def restore(self, pending: Pending, rank: Rank) -> None:
        """It has turned out to be a save from before the store, whose times have been changed."""
        pending.is_preexisting, pending.rank = True, rank

    def ranked(self, series: str) -> list[Pending]:
        """The pending saves of a series, newest first."""
        saves = self._by_series.get(series, {}).values()
        if new := [pending for pending in saves if pending.rank is None]:
            # One that has had a verdict, and was only renamed, did not come with the new ones.
            fresh = (pending for pending in saves if not (pending.rank and pending.former))
            known = ((p.sighting, p.rank.moment_ns if p.rank else None) for p in fresh)
            ranks = order.place([sighting._replace(known_ns=at_ns) for sighting, at_ns in known])
            for pending in new:
                pending.rank = ranks[pending.checkpoint.name]
        return sorted(saves, key=lambda pending: pending.rank or (), reverse=True)

    def queue(self, series: str) -> list[Pending]:
        """Those that are to be judged. A preexisting one is left once a newer save is valid."""
        if not (saves := self.ranked(series)):
            return []
        records = self._catalog.saves(series)
        sound = (r.rank for r in records if r.is_good or r.report.status is Status.PARTIAL)
        best = next(sound, None)
        newest = max([*(p.rank for p in saves[:1] if p.rank), *(r.rank for r in records[:1])])

        def is_dormant(p: Pending) -> bool:
            is_old = p.is_preexisting and bool(best and p.rank and p.rank < best)
            is_rotated = p.kind is Kind.REMNANT and p.checkpoint.name != newest.name
            return (is_old or is_rotated) and p.writer is not Writer.DONE and p.kind != Kind.RECHECK

        return [pending for pending in saves if not is_dormant(pending)]

    def preexisting(self, root: str) -> list[Pending]:
        """The saves from before the store that have no verdict."""
        saves = (p for series in self._by_series for p in self.ranked(series) if p.is_preexisting)
        return [p for p in saves if p.checkpoint.name.partition("/")[0] == root]

    def awake(self) -> list[Pending]:
        return [pending for series in self._by_series for pending in self.queue(series)]

    def writing(self) -> dict[str, Pending]:
        """Those that are to be judged and have no verdict yet, by name."""
        return {p.checkpoint.name: p for p in self.awake() if p.kind is not Kind.RECHECK}

    def backlog(self, now: float) -> tuple[int, int]:
        """How many of those are due, and how many are not yet."""
        due = [self.due_at(pending) <= now for pending in self.writing().values()]
        return sum(due), len(due) - sum(due)


def _was_renamed(old: Pending, by_inode: Mapping[int, Checkpoint]) -> bool:
    """The next save of a series often gets the inode of one that has just been deleted."""
    heir = by_inode.get((stamp := old.checkpoint.stamp).inode)
    return bool(heir and (heir.series != old.series or heir.stamp.same_save(stamp)))
