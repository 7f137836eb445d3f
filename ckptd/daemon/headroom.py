"""The alarm for a disk that will not hold a run's next two saves.

A series' next save is taken to be as large as its last, as far as that lies on this node. Series
that are being saved side by side on one file system need their room together. A store on that disk
adds nothing: it makes a mirror only if that leaves room for another save.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckptd.judge.verdicts import Verdicts
from ckptd.layouts.candidates import is_temporary
from ckptd.layouts.names import may_be_step
from ckptd.store import attempts, retention
from ckptd.store.record import Fate, Record
from ckptd.types import links
from ckptd.types.report import ALARMS, Status
from ckptd.types.run import DISK_LOW, Hazard
from ckptd.types.text import human_size, printable
from ckptd.watch.blocking import BlockingCalls

_LOOK_SECONDS = 2
_ONE_SAVE_SECONDS = 60  # within which a trainer writes all the series of one step
_SAVES_COUNTED = 3
_OVERDUE_SECONDS, _OVERDUE_PAUSES = 600, 3  # a series that has not saved for both is over
_HINT = "Free some of that disk, or have the trainer keep fewer saves."
_STORE_HINT = "ckptd's store takes {} of it: see `ckptd du`, or move it with --store."

log = logging.getLogger(__name__)


class _Disk(NamedTuple):
    device: int
    free_bytes: int
    begun_bytes: int  # of a save that is being written in the directory, under any name


class _Series(NamedTuple):
    """A series that is still being saved."""

    head: Record
    directory: str
    first_at: float
    last_at: float
    size_bytes: int
    written_bytes: int  # of its next save, as far as that is being tracked
    rotates: bool  # it drops a save for each new one, so it needs room for one more at a time
    is_quiet: bool  # for longer than its pace suggests

    def needs(self, disk: _Disk | None) -> int:
        """Return the bytes that its next two saves have yet to take."""
        begun_bytes = max(self.written_bytes, disk.begun_bytes if disk else 0)
        return (1 if self.rotates else 2) * self.size_bytes - min(begun_bytes, self.size_bytes)

    def runs_beside(self, other: "_Series") -> bool:
        gap = max(self.first_at, other.first_at) - min(self.last_at, other.last_at)
        return gap <= (_ONE_SAVE_SECONDS if self.head.run == other.head.run else 0)


@dataclass(eq=False)
class Headroom:
    """Owns each run's alarm for its disk. Event loop only."""

    _verdicts: Verdicts

    def __post_init__(self) -> None:
        self.hazards: dict[str, Hazard] = {}  # by run
        self._ledger = self._verdicts.ledger
        self._store_device = self._ledger.disk.path.stat().st_dev
        self._roots = {root.name: root for root in self._verdicts.roots if not root.is_prefix}
        self._calls = BlockingCalls[_Disk | None](self._take_late)
        self._late: dict[str, _Disk | None] = {}  # by directory
        self._doubted: set[str] = set()  # the runs that lacked room at the last look
        self._kept: dict[str, dict[str, int]] = {}  # by series: the saves on disk after each
        self._verdicts.metrics.low_on_disk = self.hazards.keys()

    def _take_late(self, directory: str, disk: _Disk | None) -> None:
        self._late[directory] = disk

    async def run(self) -> None:
        while self._roots:
            started = time.thread_time()
            under_way = list(self._under_way())
            cost = time.thread_time() - started
            await self._look([each for each in under_way if not await self._has_ended(each)])
            pause = min(_LOOK_SECONDS, self._verdicts.settings.scan_seconds)
            await asyncio.sleep(max(pause, 200 * cost))  # at most 0.5% of a core

    def _under_way(self) -> Iterator[_Series]:
        catalog, kept_before, self._kept = self._ledger.catalog, self._kept, {}
        written: dict[str, int] = defaultdict(int)
        for pending in self._verdicts.tracker.writing().values():
            if not pending.is_preexisting:
                written[pending.series] += pending.checkpoint.stamp.size_bytes
        here = {s: list(filter(_takes_room_here, catalog.saves(s))) for s in catalog.by_series}
        here = {series: saves for series, saves in here.items() if saves}
        newest: dict[str, int] = defaultdict(int)  # by root
        for series, saves in here.items():
            top = series.partition("/")[0]
            newest[top] = max(newest[top], saves[0].stamp.mtime_ns)
        for series, saves in here.items():
            head, top = saves[0], series.partition("/")[0]
            times = sorted(record.stamp.mtime_ns / 1e9 for record in saves)
            is_quiet = retention.has_finished(saves) or _is_overdue(times)
            # A job that was queued for hours, or is slow to save, goes on from its last save.
            is_last = newest[top] / 1e9 - times[-1] <= _ONE_SAVE_SECONDS
            may_go_on = is_last and head.report.job is not None and head.source is Fate.PRESENT
            if not (root := self._roots.get(top)) or (is_quiet and not may_go_on):
                continue
            whole = next((r for r in saves if r.report.status not in ALARMS), head)
            size_bytes = max(head.stamp.size_bytes, whole.stamp.size_bytes)  # a bad one may be cut
            kept = self._kept[series] = dict(kept_before.get(series, {}))
            present = sum(record.source is Fate.PRESENT for record in saves)
            if not written[series]:
                kept[head.stamp.identity] = min(present, kept.get(head.stamp.identity, present))
            for identity in list(kept)[:-_SAVES_COUNTED]:
                del kept[identity]
            counts = list(kept.values())
            rotates = len(counts) == _SAVES_COUNTED and counts == sorted(counts, reverse=True)
            path = root.path_of(head.name)
            directory = root.path if head.name == root.name else os.path.dirname(path)
            sizes = size_bytes, written[series]
            yield _Series(head, directory, times[0], times[-1], *sizes, rotates, is_quiet)

    async def _has_ended(self, series: _Series) -> bool:
        """Whether the job that wrote the series is known to be over."""
        at_ns = series.head.stamp.mtime_ns
        if series.is_quiet:  # only a job's own daemon can tell one that runs from a killed one
            own = attempts.authors_since(self._ledger.disk.path, series.directory, at_ns)
            last = await asyncio.to_thread(lambda: next(own, None))
            return last is None or last.ended is not None
        is_a_jobs = series.head.report.job is not None
        return is_a_jobs and await self._verdicts.authors.have_ended(series.directory, at_ns)

    async def _look(self, under_way: list[_Series]) -> None:
        ample_bytes = sum(each.needs(None) for each in under_way)
        last_at = {s.directory: s.last_at for s in sorted(under_way, key=lambda s: s.last_at)}
        answers = await self._calls.run(
            list(last_at), lambda directory: _measure(directory, ample_bytes, last_at[directory])
        )
        disks, self._late = self._late | answers, {}
        by_device: dict[int, list[_Series]] = defaultdict(list)
        for each in under_way:
            if disk := disks.get(each.directory):
                by_device[disk.device].append(each)
        short: dict[str, tuple[_Series, _Disk, int]] = {}
        for sharing in by_device.values():
            most_bytes = sum(each.needs(None) for each in sharing)
            for each in sharing:
                if (disk := disks[each.directory]) and disk.free_bytes < most_bytes:
                    beside = filter(each.runs_beside, sharing)
                    needed = sum(other.needs(disks[other.directory]) for other in beside)
                    if disk.free_bytes < needed:
                        short[each.head.run] = each, disk, needed
        heads = {each.head.run: each.head for each in under_way}
        unknown = {each.head.run for each in under_way if each.directory not in disks}
        for run in self.hazards.keys() - short.keys() - unknown:
            since = self.hazards.pop(run).since
            if run in heads:
                text = f"The disk of {run} has room for its next two saves again."
                log.info("%s", text)
                await self._post("disk_ok", run, str(since), text)
        # It takes two looks, since a trainer deletes an old save only after the new one is written.
        for run in short.keys() & self._doubted:
            await self._raise(run, *short[run])
        self._doubted = set(short) | (self._doubted & unknown)

    async def _raise(self, run: str, series: _Series, disk: _Disk, needed_bytes: int) -> None:
        message = printable(
            f"The disk of {run} will not hold its next two saves: {series.directory} has "
            f"{human_size(disk.free_bytes)} free, and the saves there need "
            f"{human_size(needed_bytes)}."
        )
        hint, stored_bytes = _HINT, self._ledger.room.total_bytes
        if stored_bytes and disk.device == self._store_device:
            hint += " " + _STORE_HINT.format(human_size(stored_bytes))
        if known := self.hazards.get(run):
            self.hazards[run] = replace(known, message=message, hint=hint)
            return
        self.hazards[run] = Hazard(code=DISK_LOW, message=message, hint=hint, since=time.time())
        log.error("%s %s", message, hint, extra={"fields": {"event": DISK_LOW, "run": run}})
        await self._post(DISK_LOW, run, str(self.hazards[run].since), f"{message} {hint}")

    async def _post(self, event: str, run: str, identity: str, text: str) -> None:
        if webhook := self._verdicts.webhook:
            link = links.view("", run=run)
            await webhook.tell(event, f"{run} {identity}", text, link=link, run=run)


def _is_overdue(times: list[float]) -> bool:
    """Whether a series with a known pace has stopped. This tells it sooner than retention does."""
    pauses = [later - earlier for earlier, later in pairwise(times)]
    patience = max(_OVERDUE_SECONDS, _OVERDUE_PAUSES * max(pauses, default=0))
    return len(pauses) > 1 and time.time() > times[-1] + patience


def _takes_room_here(record: Record) -> bool:
    is_own = not record.is_foreign and record.source not in (Fate.SPREAD, Fate.ELSEWHERE)
    return is_own and record.report.status is not Status.UNSUPPORTED


def _measure(directory: str, ample_bytes: int, last_at: float) -> _Disk | None:
    """Return None if the directory has gone, or its file system states no size, as FUSE may."""
    try:
        room = os.statvfs(directory)
        free_bytes = room.f_bavail * room.f_frsize
        begun_bytes = _begun(directory, last_at) if free_bytes < ample_bytes else 0
        disk = _Disk(os.stat(directory).st_dev, free_bytes, begun_bytes)
    except OSError:
        return None
    return disk if room.f_blocks else None


def _begun(directory: str, last_at: float) -> int:
    """Count what has been written of a save since the last, unless its writer has given up.

    The tracker does not know of one that has a temporary name.
    """
    files: list[os.stat_result] = []
    with contextlib.suppress(OSError):  # it has just been renamed
        for top in Path(directory).iterdir():
            if (is_temporary(top.name) or may_be_step(top.name)) and top.lstat().st_mtime > last_at:
                files += (path.lstat() for path in (top, *top.rglob("*")))
    files = [file for file in files if file.st_mtime > last_at]
    is_going_on = any(time.time() - file.st_mtime < _ONE_SAVE_SECONDS for file in files)
    return sum(file.st_blocks * 512 for file in files) if is_going_on else 0
