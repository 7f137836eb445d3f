"""The saves that await a verdict. Pure bookkeeping: listings and the clock are passed in."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ckptd.layouts import names
from ckptd.layouts.order import Rank, rank_saves
from ckptd.layouts.survey import Checkpoint, Listing
from ckptd.store.catalog import Catalog
from ckptd.store.record import Record, Source
from ckptd.types.report import Status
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
        """chmod and utime raise the same event as a write, and often follow the close."""
        return Writer.OPEN if self.modified_since and stamp.just_written else self.writer


@dataclass(eq=False)
class Pending:
    """One state of one save. A change to its files makes a new `Pending`."""

    checkpoint: Checkpoint
    writer: Writer
    quiet_since: float
    is_history: bool = False  # it was there before this store first watched its directory
    is_recheck: bool = False  # it has a verdict, and probably the same bytes
    look: Look = Look.PROVEN  # the best case, until it has been examined
    not_before: float = -math.inf
    attempts: int = 0
    rank: Rank | None = None
    busy: bool = False
    fate: Source = Source.PRESENT
    was_a_save: bool = False  # with a fate: it was not just an earlier stage of its successor
    result: Record | None = None
    series: str = field(init=False)

    def __post_init__(self) -> None:
        self.series = names.series_of(self.checkpoint.name)


class Tracker:
    def __init__(
        self,
        catalog: Catalog,
        patience: Patience,
        mark: Callable[[Record, Source], None],
        on_skipped: Callable[[str], None],
    ) -> None:
        self._catalog = catalog
        self._patience = patience
        self._mark = mark
        self._on_skipped = on_skipped
        self._by_run: dict[str, dict[str, Pending]] = {}

    def get(self, name: str) -> Pending | None:
        return self._by_run.get(names.run_of(name), {}).get(name)

    def all(self) -> list[Pending]:
        return [pending for run in self._by_run.values() for pending in run.values()]

    def known_in(self, directory: str) -> set[str]:
        records = self._catalog.by_run[directory]
        return {r.name for r in records if r.source is not Source.DELETED} | {
            *self._by_run.get(directory, ())
        }

    def update(
        self,
        directory: str,
        listing: Listing,
        activity: Mapping[str, Activity],
        *,
        history_ends_ns: int,
        now: float,
        wall_now: float,
    ) -> set[str]:
        """Take in a directory as it now is. Returns the series whose schedule may have changed."""
        present = {checkpoint.name: checkpoint for checkpoint in listing.checkpoints}
        inodes = {checkpoint.stamp.inode for checkpoint in listing.checkpoints}
        touched = set()
        for name in self.known_in(directory) - present.keys():
            touched.add(series := names.series_of(name))
            for record in self._catalog.by_name[name]:
                self._mark(record, Source.DELETED)
            if old := self.get(name):
                renamed = old.checkpoint.stamp.inode in inodes
                self._end(old, Source.DELETED, not renamed and series not in listing.data_sets)
        for name, checkpoint in present.items():
            stamp = checkpoint.stamp
            if pending := self._observe(checkpoint, activity.get(name) or Activity(), now):
                touched.add(pending.series)
                pending.is_history = stamp.ctime_ns <= history_ends_ns
                if pending.writer is Writer.UNKNOWN:
                    credit = wall_now - stamp.ctime_ns / 1e9 - _CLOCK_SKEW_SECONDS
                    pending.quiet_since = min(pending.quiet_since, now - credit)
        return touched

    def _observe(self, checkpoint: Checkpoint, events: Activity, now: float) -> Pending | None:
        name, stamp = checkpoint.name, checkpoint.stamp
        old, writer = self.get(name), events.writer_now(stamp)
        if old and old.checkpoint.stamp == stamp:
            if writer is None or old.writer in (writer, Writer.DONE):
                return None
            old.writer, old.quiet_since = writer, now  # the event came after the change was seen
            return old

        record = self._catalog.latest(name)
        same = record is not None and record.stamp.same_save(stamp)
        if record:
            if same or record.source is Source.PRESENT:
                self._mark(record, Source.PRESENT if same else Source.REPLACED)
            if record.stamp == stamp and record.report.status is not Status.UNREADABLE and not old:
                return None
        before = old.checkpoint.stamp if old else record.stamp if record else None
        if before and before.size_bytes == stamp.size_bytes:
            for _ in range(events.closes - 1):  # whole saves that came and went between two looks
                self._on_skipped(name)
        if old:
            if old.checkpoint.stamp.same_save(stamp):
                writer = writer or old.writer
            self._end(old, Source.REPLACED, _is_replaced(old, stamp))
        return self._add(Pending(checkpoint, writer or Writer.UNKNOWN, now, is_recheck=same))

    def _add(self, pending: Pending) -> Pending:
        name = pending.checkpoint.name
        self._by_run.setdefault(names.run_of(name), {})[name] = pending
        return pending

    def _remove(self, pending: Pending) -> None:
        name = pending.checkpoint.name
        if self.get(name) is pending:
            del self._by_run[run := names.run_of(name)][name]
            if not self._by_run[run]:
                del self._by_run[run]

    def _end(self, pending: Pending, fate: Source, was_a_save: bool) -> None:
        pending.fate = fate
        pending.was_a_save = was_a_save and not (pending.is_history or pending.is_recheck)
        self._remove(pending)
        if not pending.busy:
            self.release(pending)

    def release(self, pending: Pending) -> None:
        """The judge has let go of a save, with or without a verdict."""
        pending.busy = False
        if pending.result:
            self._remove(pending)
        elif pending.was_a_save:
            self._on_skipped(pending.checkpoint.name)

    def reopen(self, checkpoint: Checkpoint, now: float) -> Pending:
        """Have a save that has a verdict looked at again."""
        return self._add(Pending(checkpoint, Writer.DONE, now, is_recheck=True))

    def due_at(self, pending: Pending) -> float:
        quiet = self._patience.quiet_seconds(pending.writer, pending.look)
        return max(pending.quiet_since + quiet, pending.not_before)

    def queue(self, series: str, run: str) -> list[Pending]:
        """The saves of a series that are to be judged, newest first."""
        saves = {n: p for n, p in self._by_run.get(run, {}).items() if p.series == series}
        ranks = rank_saves((n, p.checkpoint.stamp, p.rank) for n, p in saves.items())
        for name, rank in ranks.items():
            saves[name].rank = rank
        return [saves[rank.name] for rank in sorted(ranks.values(), reverse=True)]

    def without_dormant(self, queue: list[Pending]) -> list[Pending]:
        """History is left alone once a newer save of its series is valid."""
        records = self._catalog.by_series[queue[0].series] if queue else []
        best = next((r.rank for r in records if r.report.status is Status.VALID), None)

        def is_dormant(p: Pending) -> bool:
            asked_for = p.writer is Writer.DONE or p.is_recheck
            return p.is_history and not asked_for and bool(best and p.rank and p.rank < best)

        return [pending for pending in queue if not is_dormant(pending)]

    def awake(self) -> list[Pending]:
        every_series = {
            (p.series, run) for run, saves in self._by_run.items() for p in saves.values()
        }
        return [p for key in every_series for p in self.without_dormant(self.queue(*key))]


def _is_replaced(old: Pending, stamp: Stamp) -> bool:
    """Whether a new stamp is another save, rather than more of the same one."""
    before = old.checkpoint.stamp
    if not before.size_bytes or before.same_save(stamp):
        return False
    if before.inode != stamp.inode or stamp.size_bytes < before.size_bytes:
        return True
    return old.writer in (Writer.CLOSED, Writer.DONE) and stamp.size_bytes == before.size_bytes
