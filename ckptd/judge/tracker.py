"""The saves that await a verdict. Pure bookkeeping: listings and the clock are passed in.

A checkpoint's *home* is the directory whose listing shows it: a file's parent, or a directory
checkpoint itself.
"""

from __future__ import annotations

import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from ckptd.layouts import names
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.order import Rank, rank_saves
from ckptd.layouts.survey import Listing
from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record
from ckptd.types.report import Severity, Status
from ckptd.types.stamp import Stamp
from ckptd.watch.events import Hint
from ckptd.watch.timing import Look, Patience, Writer

# A file this much older than the clock has been quiet for the excess, even if two hosts disagree.
_CLOCK_SKEW_SECONDS = 600


@dataclass
class Activity:
    """The events on one file since its directory was last listed."""

    writer: Writer | None = None
    modified_since: bool = False
    closes: int = 0

    def add(self, hint: Hint) -> None:
        if hint is Hint.MODIFIED:
            self.modified_since = True
        else:
            self.writer = {Hint.CREATED: Writer.APPEARED, Hint.CLOSED: Writer.CLOSED}.get(hint)
            self.modified_since = False
            self.closes += hint is Hint.CLOSED

    def writer_now(self, stamp: Stamp) -> Writer | None:
        """Setting the mtime raises the same event as a write, and often follows the close."""
        return Writer.OPEN if self.modified_since and stamp.just_written else self.writer


@dataclass(eq=False)
class Pending:
    """One state of one save. A change to its files makes a new one. Only `Tracker` writes it."""

    checkpoint: Checkpoint
    writer: Writer
    quiet_since: float
    is_preexisting: bool = False  # it was there before this store first watched its directory
    is_recheck: bool = False  # it has a verdict, and probably the same bytes
    former: Record | None = None  # a verdict on these same files, perhaps under another name
    look: Look = Look.PROVEN  # the best case, until it has been examined
    not_before: float = -math.inf
    attempts: int = 0
    rank: Rank | None = None
    least_moment_ns: int = 0
    moment_ns: int | None = None  # in place of its mtime
    busy: bool = False
    fate: Fate = Fate.PRESENT
    was_a_save: bool = False  # with a fate: it was not just an earlier stage of its successor
    result: Record | None = None
    series: str = field(init=False)
    home: str = field(init=False)

    def __post_init__(self) -> None:
        self.series = names.series_of(self.checkpoint.name)
        self.home = names.home_of(self.checkpoint.name, self.checkpoint.is_directory)


@dataclass(frozen=True)
class Clocks:
    """The times at which a listing is taken in."""

    now: float  # monotonic
    wall: float
    history_ends_ns: int
    inherits: bool = False  # the store knows this root's name from another directory
    moment_ns: int | None = None  # in a cluster, for a save that is seen as it is made
    skew_ns: int = 0  # of this host's clock against the cluster's


@dataclass(eq=False)
class Tracker:
    """Owns every `Pending`, and knows which verdicts are stale. Event loop only.

    A name has at most one `Pending` here. One that has ended stays with the judge while it is busy.
    """

    _catalog: Catalog
    _patience: Patience
    _set_fate: Callable[[Record, Fate], None]
    _on_skipped: Callable[[str], None]

    def __post_init__(self) -> None:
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

    def update(
        self, home: str, listing: Listing, activity: Mapping[str, Activity], clocks: Clocks
    ) -> set[str]:
        """Take in a directory as it now is. Returns the series whose schedule may have changed."""
        present = {checkpoint.name: checkpoint for checkpoint in listing.checkpoints}
        inodes = {checkpoint.stamp.inode for checkpoint in listing.checkpoints}
        formers = {
            name: self._catalog.judged_as(checkpoint.stamp) for name, checkpoint in present.items()
        }
        touched = set()
        for checkpoint in filter(lambda checkpoint: checkpoint.is_directory, listing.checkpoints):
            touched |= self._absorb_parts(home, checkpoint)
        for name in self.known_in(home) - present.keys():
            touched.add(series := names.series_of(name))
            old = self.get(name)
            is_lost = bool(
                old and old.checkpoint.stamp.inode not in inodes and series not in listing.data_sets
            )
            self._drop(home, name, Fate.DELETED, is_lost)
            self.reconsider_shape(series)
        for name, checkpoint in present.items():
            if pending := self._observe(checkpoint, activity.get(name) or Activity(), clocks):
                pending.former = formers[name]
                touched.add(pending.series)
        return touched

    def absorb(self, home: str, only: set[str] | None = None) -> set[str]:
        """These checkpoints have turned out to be parts of a larger one."""
        absorbed = self.known_in(home) if only is None else self.known_in(home) & only
        for name in absorbed:
            self._drop(home, name, Fate.ABSORBED, was_a_save=False)
        return set(map(names.series_of, absorbed))

    def _absorb_parts(self, home: str, checkpoint: Checkpoint) -> set[str]:
        touched = self.absorb(home, {f"{home}/{file.path}" for file in checkpoint.members})
        for below in {posixpath.dirname(file.path) for file in checkpoint.members} - {""}:
            touched |= self.absorb(f"{home}/{below}")
        return touched

    def _drop(self, home: str, name: str, fate: Fate, was_a_save: bool) -> None:
        records = [record for record in self._catalog.by_name[name] if record.home == home]
        if (old := self.get(name)) and old.home == home:
            # A directory that is being deleted changes too, but nothing in it becomes newer.
            mtime_ns = old.checkpoint.stamp.mtime_ns
            is_new = all(r.is_foreign or mtime_ns > r.stamp.mtime_ns for r in records)
            self._end(old, fate, was_a_save and is_new)
        for record in records:
            self._set_fate(record, fate)

    def reconsider_shape(self, series: str) -> None:
        """Deleting or rejecting the last valid save accepts the new shape of the save after it."""
        records = self._catalog.by_series[series]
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

    def _observe(self, checkpoint: Checkpoint, events: Activity, clocks: Clocks) -> Pending | None:
        name, stamp = checkpoint.name, checkpoint.stamp
        old, writer = self.get(name), None if checkpoint.is_directory else events.writer_now(stamp)
        if old and old.checkpoint.stamp == stamp:
            if writer is None or old.writer in (writer, Writer.DONE):
                return None
            old.writer, old.quiet_since = writer, clocks.now  # the event came after the change
            return old

        record = self._catalog.latest(name)
        same = record is not None and record.stamp.same_save(stamp)
        if record:
            if same or record.source is Fate.PRESENT:
                self._set_fate(record, Fate.PRESENT if same else Fate.REPLACED)
            if record.stamp == stamp and not (
                old or record in self._stale or record.report.status is Status.UNREADABLE
            ):
                return None
        before = old.checkpoint.stamp if old else record.stamp if record else None
        if before and before.size_bytes == stamp.size_bytes:
            for _ in range(events.closes - 1):  # whole saves that came and went between two looks
                self._on_skipped(name)
        if old:
            if old.checkpoint.stamp.same_save(stamp) and not checkpoint.is_directory:
                writer = writer or old.writer
            self._end(old, Fate.REPLACED, _is_replaced(old, stamp))
        return self._add(self._new(checkpoint, writer or Writer.UNKNOWN, same, clocks))

    def _new(
        self, checkpoint: Checkpoint, writer: Writer, is_recheck: bool, clocks: Clocks
    ) -> Pending:
        stamp = checkpoint.stamp
        pending = Pending(
            checkpoint, writer, clocks.now, stamp.ctime_ns <= clocks.history_ends_ns, is_recheck
        )
        if checkpoint.is_filling:
            pending.look = Look.INCOMPLETE
        if writer is Writer.UNKNOWN:
            pending.quiet_since -= max(0, clocks.wall - stamp.ctime_ns / 1e9 - _CLOCK_SKEW_SECONDS)
        if clocks.moment_ns or clocks.skew_ns:
            pending.moment_ns = clocks.moment_ns or stamp.mtime_ns - clocks.skew_ns
        # Neither a clock that ran ahead nor another directory's saves may hide what is saved now.
        for record in self._catalog.by_series[pending.series]:
            is_ahead = record.rank.moment_ns / 1e9 > clocks.wall and not (
                pending.is_preexisting or is_recheck
            )
            if (is_ahead and record.stamp.ctime_ns <= stamp.mtime_ns) or (
                clocks.inherits and record.is_gone
            ):
                pending.least_moment_ns = max(pending.least_moment_ns, record.rank.moment_ns + 1)
        return pending

    def _add(self, pending: Pending) -> Pending:
        name = pending.checkpoint.name
        self._by_name[name] = self._by_home[pending.home][name] = self._by_series[pending.series][
            name
        ] = pending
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
        pending.was_a_save = was_a_save and not (pending.is_preexisting or pending.is_recheck)
        self._remove(pending)
        if not pending.busy:
            self.release(pending)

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

    def set_look(self, pending: Pending, look: Look) -> None:
        pending.look = look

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
            self._on_skipped(pending.checkpoint.name)

    def retry(self, pending: Pending, not_before: float) -> None:
        again = Pending(pending.checkpoint, pending.writer, pending.quiet_since, is_recheck=True)
        again.is_preexisting, again.attempts = pending.is_preexisting, pending.attempts + 1
        self.postpone(self._add(again), not_before)

    def due_at(self, pending: Pending) -> float:
        quiet = self._patience.quiet_seconds(pending.writer, pending.look)
        return max(pending.quiet_since + quiet, pending.not_before)

    def ranked(self, series: str) -> list[Pending]:
        """The pending saves of a series, newest first."""
        saves = self._by_series.get(series, {})
        ranks = rank_saves((name, p.checkpoint.stamp, p.rank) for name, p in saves.items())
        for name, rank in ranks.items():
            ranks[name] = saves[name].rank = rank._replace(
                moment_ns=max(saves[name].moment_ns or rank.moment_ns, saves[name].least_moment_ns)
            )
        return [saves[rank.name] for rank in sorted(ranks.values(), reverse=True)]

    def queue(self, series: str) -> list[Pending]:
        """Those that are to be judged. History is left alone once a newer save is valid."""
        records = self._catalog.by_series[series]
        best = next(
            (r.rank for r in records if r.is_good or r.report.status is Status.PARTIAL), None
        )

        def is_dormant(p: Pending) -> bool:
            asked_for = p.writer is Writer.DONE or p.is_recheck
            return p.is_preexisting and not asked_for and bool(best and p.rank and p.rank < best)

        return [pending for pending in self.ranked(series) if not is_dormant(pending)]

    def awake(self) -> list[Pending]:
        return [pending for series in self._by_series for pending in self.queue(series)]

    def writing(self) -> dict[str, Pending]:
        """Those that are to be judged and have no verdict yet, by name."""
        return {p.checkpoint.name: p for p in self.awake() if not p.is_recheck}

    def backlog(self, now: float) -> tuple[int, int]:
        """How many of those are due, and how many are not yet."""
        due = [self.due_at(pending) <= now for pending in self.writing().values()]
        return sum(due), len(due) - sum(due)


def _is_replaced(old: Pending, stamp: Stamp) -> bool:
    """Whether a new stamp is another save, rather than more of the same one."""
    before = old.checkpoint.stamp
    if not before.size_bytes or before.same_save(stamp) or old.checkpoint.is_directory:
        return False
    if before.inode != stamp.inode or stamp.size_bytes < before.size_bytes:
        return True
    return old.writer in (Writer.CLOSED, Writer.DONE) and stamp.size_bytes == before.size_bytes
