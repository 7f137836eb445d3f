"""The alarm for saves that are overwritten or deleted, again and again, before they are checked.

One slow save changes all the time too. What tells them apart is that a file which is written once
never shrinks or gets a new inode, and that its bytes change only from zero.

A file that goes unchecked may be only a step on the way to a save. So each verdict makes up for one
such file that it may have been moved or copied from. Much smaller files in another series of its
run are scratch, such as the shares that ranks hand over. Files written at once count as one.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from ckptd.judge import fingerprints, records
from ckptd.judge.pending import Kind, Pending
from ckptd.judge.verdicts import Verdicts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.series import order
from ckptd.store.record import Fate, Record
from ckptd.types.findings import finding
from ckptd.types.report import Status
from ckptd.types.stamp import Stamp
from ckptd.verify.examine import unreadable
from ckptd.watch.timing import Writer

_CODE = "overwritten"
_TIMES = 5  # one save may go back to mend a header
_SECONDS = 15  # a burst of saves is over sooner
_AT_ONCE = 0.1  # of that time
_SAMPLE_SECONDS = 0.5  # between reads of a save that is changing
_MOST_NAMES, _MOST_LOSSES = 1024, 32
_WHOLE = (Status.VALID, Status.SUSPECT, Status.PARTIAL)
_KEEP_LONGER = (
    "None of these saves was checked or mirrored. Have the trainer keep more saves, or call `wait` "
    "before it deletes one. If they are no saves, pass over them with --exclude."
)


def is_alarm(record: Record) -> bool:
    return any(item.code == _CODE for item in record.report.findings)


@dataclass
class _Streak:
    """What has been seen of a name since its last verdict. The mappings are by file."""

    last: Pending
    stamps: dict[str, Stamp]
    inodes: set[int] = field(default_factory=set)  # all that its weights have had
    samples: dict[str, tuple[int, bytes]] = field(default_factory=dict)  # each with its extent
    sampled_at: float = field(default_factory=time.monotonic)
    times: Counter[str] = field(default_factory=Counter)
    since: float = 0  # the first overwrite
    is_attended: bool = False  # by a task, or for good by the alarm


@dataclass
class _Losses:
    """The saves of a series that were deleted since its last verdict."""

    since: float = field(default_factory=time.monotonic)
    latest: list[Pending] = field(default_factory=list)
    has_alarm: bool = False


class Overwrites:
    """Owns each name's streak, and each series' losses. Event loop only."""

    def __init__(self, verdicts: Verdicts, tasks: asyncio.TaskGroup) -> None:
        self._verdicts, self._tasks = verdicts, tasks
        self._roots = {root.name: root for root in verdicts.roots}
        self._streaks: LRUCache[str, _Streak] = LRUCache(_MOST_NAMES)
        self._losses: LRUCache[str, _Losses] = LRUCache(_MOST_NAMES)
        self._heirs: deque[Checkpoint] = deque(maxlen=_MOST_LOSSES)  # have made up for none yet
        self._seconds = min(_SECONDS, verdicts.settings.stall_seconds)

    def judged(self, save: Checkpoint) -> None:
        """End its name's streak, and that of a name under which it was only written."""
        inodes = {file.stamp.inode for file in save.members}
        for name, streak in list(self._streaks.items()):
            if name == save.name or streak.inodes & inodes:
                del self._streaks[name]
        ledger = self._verdicts.ledger
        alarms = [r for r in ledger.catalog.by_run[save.run] if r.is_foreign and is_alarm(r)]
        lost: list[Checkpoint | Record] = [record for record in alarms if not record.is_gone]
        lost += (old.checkpoint for losses in self._losses.values() for old in losses.latest)
        going_on = {old.series for old in lost if not _is_scratch(old, save)}
        ended = {save.series, *(old.series for old in lost if old.series not in going_on)}
        for series in ended:
            self._losses.pop(series, None)
        for record in alarms:
            if record.series in ended:
                ledger.set_fate(record, Fate.DELETED)
        for losses in self._losses.values():
            if source := next((old for old in losses.latest if _may_become(old, save)), None):
                losses.latest.remove(source)
                break
        else:  # its source may not have been missed yet
            self._heirs.append(save)

    def missed(self, old: Pending) -> None:
        """Take in a save that has gone with no verdict."""
        stamp = old.checkpoint.stamp
        if not (old.fate is Fate.DELETED and old.kind is Kind.NEW and stamp.size_bytes):
            return
        self._streaks.pop(old.checkpoint.name, None)  # the next file of its name overwrites none
        if any(_is_scratch(old.checkpoint, save) for save in self._newest_in(old.checkpoint.run)):
            return
        later = (save for save in self._heirs if save.stamp.mtime_ns >= stamp.mtime_ns)
        if heir := next((save for save in later if _may_become(old, save)), None):
            self._heirs.remove(heir)
            return
        newest = self._verdicts.ledger.others.catalog.saves(old.series)[:1]  # perhaps a peer's
        judged_ns = max((record.stamp.mtime_ns for record in newest), default=0)
        losses = self._losses.get(old.series) or _Losses()
        latest = [each for each in losses.latest if each.checkpoint.stamp.mtime_ns > judged_ns]
        apart_ns = min(
            (abs(stamp.mtime_ns - each.checkpoint.stamp.mtime_ns) for each in latest),
            default=math.inf,
        )
        if (
            losses.has_alarm
            or stamp.mtime_ns <= judged_ns
            or apart_ns < self._seconds * _AT_ONCE * 1e9
        ):
            return
        self._losses[old.series] = losses = losses if latest else _Losses()
        losses.latest = [*latest[-_MOST_LOSSES:], old]
        if len(losses.latest) >= _TIMES and time.monotonic() > losses.since + self._seconds:
            losses.has_alarm = True
            self._tasks.create_task(self._alarm_of_losses(old, losses))

    def _newest_in(self, run: str) -> Iterable[Record]:
        """Of each series, this node's last save that is known to be whole."""
        own = (r for r in reversed(self._verdicts.ledger.catalog.saves_in(run)) if not r.is_foreign)
        return {r.series: r for r in own if r.report.status in _WHOLE}.values()

    def changed(self, new: Pending) -> None:
        if not new.counts:
            return
        if (streak := self._streaks.get(new.checkpoint.name)) is None:
            stamps = {file.path: file.stamp for file in new.checkpoint.members}
            self._streaks[new.checkpoint.name] = _Streak(new, stamps)
        elif not streak.is_attended:
            streak.is_attended = True
            self._tasks.create_task(self._attend(streak, new))

    async def _attend(self, streak: _Streak, new: Pending) -> None:
        await self._count(streak, new)
        old, streak.last = streak.last, new
        times, seconds = max(streak.times.values(), default=0), time.monotonic() - streak.since
        is_lasting = seconds > self._seconds
        if times >= _TIMES and is_lasting and self._streaks.get(new.checkpoint.name) is streak:
            how_often = f"{times} times or more in {seconds:.0f} s"
            message = f"It was overwritten {how_often}, each time before it could be checked."
            await self._alarm(old, message)
        else:
            streak.is_attended = False

    async def _count(self, streak: _Streak, new: Pending) -> None:
        root, now = self._roots[new.checkpoint.name.partition("/")[0]], time.monotonic()
        may_sample = now > streak.sampled_at + _SAMPLE_SECONDS
        for file in fingerprints.weights_of(new.checkpoint):
            path, stamp = file.path, file.stamp
            before, streak.stamps[path] = streak.stamps.get(path), stamp
            streak.inodes.add(stamp.inode)
            if not (before and before.size_bytes) or before.mtime_ns == stamp.mtime_ns:
                continue
            is_overwritten = stamp.inode != before.inode or stamp.size_bytes < before.size_bytes
            if is_overwritten:
                streak.samples.pop(path, None)
            elif may_sample:  # with no events, each look may find it whole again
                may_sample, streak.sampled_at = False, now
                size_bytes, earlier = streak.samples.get(path, (stamp.size_bytes, b""))
                if sample := await root.call(fingerprints.sample, file, size_bytes, Files()):
                    streak.samples[path] = size_bytes, sample
                    is_overwritten = any(
                        a and a != b for a, b in zip(earlier, sample, strict=False)
                    )
            if is_overwritten:
                streak.times[path] += 1
                streak.since = streak.since or now

    async def _alarm_of_losses(self, old: Pending, losses: _Losses) -> None:
        """No file is left for this verdict to be on, so it is foreign, and no listing ends it."""
        message = (
            f"It was deleted before it could be checked, as were {len(losses.latest) - 1} or more "
            f"saves before it in {time.monotonic() - losses.since:.0f} s."
        )
        await self._alarm(old, message, _KEEP_LONGER, is_foreign=True)

    async def _alarm(
        self, old: Pending, message: str, hint: str | None = None, *, is_foreign: bool = False
    ) -> None:
        """Call a state that has passed unreadable. The present one may yet get a true verdict."""
        checkpoint, stamp = old.checkpoint, old.checkpoint.stamp
        outcome = unreadable(checkpoint.path, stamp.size_bytes, message, _CODE)
        report = replace(outcome.report, findings=[finding(_CODE, message, hint=hint)])
        outcome = replace(outcome, report=report)
        before = self._verdicts.ledger.catalog.latest(checkpoint.name)
        rank = order.replacing(old.rank or old.sighting.own, [before.rank] if before else [])
        record = records.record_of(
            outcome,
            checkpoint,
            rank,
            stamp.mtime_ns / 1e9,
            source=Fate.REPLACED,
            is_foreign=is_foreign,
        )
        await self._verdicts.publish(record, outcome, None, started=time.monotonic())


def _is_scratch(gone: Checkpoint | Record, save: Checkpoint | Record) -> bool:
    is_beside = gone.run == save.run and gone.series != save.series
    return is_beside and gone.stamp.size_bytes <= save.stamp.size_bytes / 2


def _may_become(old: Pending, save: Checkpoint) -> bool:
    """Whether a save may have been moved or copied from one that has gone, perhaps unfinished."""
    before, size_bytes = old.checkpoint, save.stamp.size_bytes
    inodes = {file.stamp.inode for file in before.members}
    is_moved = any(file.stamp.inode in inodes for file in save.members)
    if old.writer is Writer.CLOSED and not (is_moved or save.is_directory):
        return before.stamp.size_bytes == size_bytes and before.run == save.run
    return before.stamp.size_bytes <= size_bytes and (is_moved or before.run == save.run)
