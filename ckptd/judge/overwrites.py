"""The alarm for a save that is overwritten, again and again, before it can be checked.

One slow save changes all the time too. What tells them apart is that a file which is written once
never shrinks or gets a new inode, and that its bytes change only from zero.
"""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

from cachetools import LRUCache

from ckptd.judge import fingerprints, records
from ckptd.judge.pending import Pending
from ckptd.judge.verdicts import Verdicts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.series import order
from ckptd.store.record import Fate, Record
from ckptd.types.stamp import Stamp
from ckptd.verify.examine import unreadable

_CODE = "overwritten"
_TIMES = 5  # one save may go back to mend a header
_SECONDS = 15  # a burst of saves is over sooner
_SAMPLE_SECONDS = 0.5  # between reads of a save that is changing
_MOST_NAMES = 1024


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


class Overwrites:
    """Owns each name's streak. Event loop only."""

    def __init__(self, verdicts: Verdicts, tasks: asyncio.TaskGroup) -> None:
        self._verdicts, self._tasks = verdicts, tasks
        self._roots = {root.name: root for root in verdicts.roots}
        self._streaks: LRUCache[str, _Streak] = LRUCache(_MOST_NAMES)

    def judged(self, save: Checkpoint) -> None:
        """End its name's streak, and that of a name under which it was only written."""
        inodes = {file.stamp.inode for file in save.members}
        for name, streak in list(self._streaks.items()):
            if name == save.name or streak.inodes & inodes:
                del self._streaks[name]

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
        is_lasting = seconds > min(_SECONDS, self._verdicts.settings.stall_seconds)
        if times >= _TIMES and is_lasting and self._streaks.get(new.checkpoint.name) is streak:
            await self._alarm(old, f"{times} times or more in {seconds:.0f} s")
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

    async def _alarm(self, old: Pending, how_often: str) -> None:
        """Call a state that has passed unreadable. The present one may yet get a true verdict."""
        checkpoint, stamp = old.checkpoint, old.checkpoint.stamp
        message = f"It was overwritten {how_often}, each time before it could be checked."
        outcome = unreadable(checkpoint.path, stamp.size_bytes, message, _CODE)
        before = self._verdicts.ledger.catalog.latest(checkpoint.name)
        rank = order.replacing(old.rank or old.sighting.own, [before.rank] if before else [])
        saved_at = stamp.mtime_ns / 1e9
        record = records.record_of(outcome, checkpoint, rank, saved_at, source=Fate.REPLACED)
        await self._verdicts.publish(record, outcome, None, started=time.monotonic())
