"""From a save that is due to its published verdict.

Each series has one task, which judges one save at a time, newest first.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ckptd.cluster.claims import Claims
from ckptd.cluster.cluster import Cluster
from ckptd.daemon.settings import Settings
from ckptd.judge.publisher import Publisher
from ckptd.judge.tracker import Pending, Tracker
from ckptd.judge.watcher import RootWatcher
from ckptd.layouts import names
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.order import Rank
from ckptd.metrics import Metrics
from ckptd.node_local.shares import describe_share
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.system.process import Worker
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.findings import allowances_for
from ckptd.types.report import Severity, Status
from ckptd.verify.examine import Outcome, Request
from ckptd.verify.history import Earlier
from ckptd.watch.timing import Look, Writer
from ckptd.workers.examiner import Examiner

_AFTER_A_CHANGE_SECONDS = 0.25
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 600
_UNJUDGED_COMPARED = 3

log = logging.getLogger(__name__)


class Judge:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        tracker: Tracker,
        metrics: Metrics,
        examiner: Examiner,
        publisher: Publisher,
        cluster: Cluster | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.progressed = Broadcast()  # when any pending save may have ended
        self._examiner = examiner
        self._publisher = publisher
        self._cluster = cluster
        self._turns = Claims(cluster, ledger) if cluster and cluster.member else None
        self._settings = settings
        self._ledger = ledger
        self._tracker = tracker
        self._metrics = metrics
        self._tasks = tasks
        self._wakers: dict[str, asyncio.Event] = {}

    def consider(self, changed: set[str], watcher: RootWatcher) -> None:
        """Work out again what is due in these series."""
        for series in changed:
            if series not in self._wakers:
                self._wakers[series] = asyncio.Event()
                self._tasks.create_task(self._tend(series, watcher))
            self._wakers[series].set()
        if changed:
            self.progressed.fire()

    def hurry(self) -> None:
        """The tracker's patience has changed."""
        for wake in self._wakers.values():
            wake.set()

    async def _tend(self, series: str, watcher: RootWatcher) -> None:
        tracker, wake = self._tracker, self._wakers[series]
        await watcher.surveyed.wait()
        while queue := tracker.queue(series):
            wake.clear()
            self._metrics.discovered(names.run_of(queue[0].checkpoint.name))
            due = [pending for pending in queue if tracker.due_at(pending) <= time.monotonic()]
            if not due:
                await until_set(wake, min(map(tracker.due_at, queue)) - time.monotonic())
                continue
            pending = min(due, key=_lateness)
            async with self._examiner.pool.turn(
                (_lateness(pending), -pending.checkpoint.stamp.mtime_ns)
            ) as worker:
                if pending.fate is not Fate.PRESENT or tracker.due_at(pending) > time.monotonic():
                    continue
                pending.busy = True
                try:
                    changed = False
                    async with self._turn(pending) as is_mine:
                        if is_mine:
                            changed = await self._judge(pending, worker, watcher)
                except Exception:  # one odd save must not end the watch over all the others
                    log.exception("A bug in ckptd kept %s from a verdict.", pending.checkpoint.name)
                    changed, pending.not_before = False, time.monotonic() + _LONGEST_RETRY_SECONDS
                tracker.release(pending)
            if (
                pending.result
                and pending.result.report.status is Status.UNREADABLE
                and pending.fate is Fate.PRESENT
            ):
                pause = min(
                    _FIRST_RETRY_SECONDS * 2 ** min(pending.attempts, 20), _LONGEST_RETRY_SECONDS
                )
                tracker.retry(pending, time.monotonic() + pause)
            self.progressed.fire()
            if changed:
                pending.not_before = time.monotonic() + _AFTER_A_CHANGE_SECONDS
                await watcher.look(pending.checkpoint.name)
        del self._wakers[series]

    def _turn(self, pending: Pending) -> AbstractAsyncContextManager[bool]:
        return self._turns.take(pending) if self._turns else nullcontext(True)

    async def _judge(self, pending: Pending, worker: Worker, watcher: RootWatcher) -> bool:
        """Publish a verdict if the save has been quiet for long enough. True if it changed."""
        checkpoint, started = pending.checkpoint, time.monotonic()
        best = self._settings.policy.rule_for(checkpoint.name).keep_best
        self._examiner.space.trainers_devices.add(watcher.device)
        request = Request(
            score_key=best.key if best else None,
            checkpoint=checkpoint,
            versioned=True,
            may_be_share=self._settings.node_local,
            earlier=self._earlier(pending, watcher),
            allowances=allowances_for(names.run_of(checkpoint.name), self._settings.allowances),
        )
        async with self._examiner.examine(worker, request) as (outcome, staged):
            if outcome is None:
                return True
            if checkpoint.is_directory:  # each file held still, but more may have come meanwhile
                try:
                    async with asyncio.timeout(self._settings.read_seconds):
                        await watcher.look(checkpoint.name)
                except TimeoutError:  # its listing hangs, and others need the worker
                    return True
            pending.look = look_of(
                outcome,
                checkpoint,
                is_overwrite=bool(self._ledger.catalog.by_name[checkpoint.name]),
            )
            if self._tracker.due_at(pending) <= time.monotonic() and not _was_only_a_stage(pending):
                outcome = await self._examiner.load_test(outcome, staged)
                await self._publish(pending, outcome, staged, started)
        return False

    def _earlier(self, pending: Pending, watcher: RootWatcher) -> list[Earlier]:
        """The last valid save, and the few after it that have no verdict yet."""
        assert pending.rank
        name, stamp = pending.checkpoint.name, pending.checkpoint.stamp
        last_valid, since = [], None
        for record in self._ledger.catalog.by_series[pending.series]:
            is_older = record.rank < pending.rank or record.name == name
            if (
                is_older
                and record.report.status is Status.VALID
                and not record.stamp.same_save(stamp)
            ):
                is_mirrored = self._ledger.catalog.is_mirrored(record)
                if is_mirrored or record.source is Fate.PRESENT:
                    path = (
                        str(self._ledger.disk.mirror_of(record))
                        if is_mirrored
                        else watcher.root.path_of(record.name)
                    )
                    last_valid, since = (
                        [
                            Earlier(
                                path,
                                record.name if is_mirrored else None,
                                record.is_disowned,
                                record.name == name,
                            )
                        ],
                        record.rank,
                    )
                    break
        unjudged = (
            Earlier(other.checkpoint.path)
            for other in self._tracker.ranked(pending.series)
            if other.rank
            and other.rank < pending.rank
            and (since is None or other.rank > since)
            and not other.is_recheck
        )
        return [*islice(unjudged, _UNJUDGED_COMPARED), *last_valid]

    async def _publish(
        self, pending: Pending, outcome: Outcome, staged: Path | None, started: float
    ) -> None:
        name, stamp, catalog = (
            pending.checkpoint.name,
            pending.checkpoint.stamp,
            self._ledger.catalog,
        )
        report = replace(outcome.report, path=None, name=name, saved_at=stamp.mtime_ns / 1e9)
        before = catalog.latest(name)
        has_same_bytes = (
            before and not before.is_gone and before.version and before.version == report.version
        )
        is_repeat = bool(before and (has_same_bytes or before.stamp.same_save(stamp)))
        if before and is_repeat:
            report = replace(report, saved_at=before.report.saved_at)
        former = before if is_repeat else pending.former
        rank = _rank(pending, before, is_repeat)
        record = Record(
            report, rank, stamp, outcome.tensor_names_digest, pending.checkpoint.is_directory
        )

        record.scores = (before.scores if before and is_repeat else {}) | outcome.scores
        if report.status is Status.PARTIAL:
            node = self._cluster.node if self._cluster else ""
            describe_share(record, pending.checkpoint, before, node)
        await self._publisher.publish(
            record,
            staged,
            outcome.mirror_error,
            started=started,
            is_news=former is None or former.report.status is not report.status,
            counts=not pending.is_preexisting,
        )
        self._ledger.set_fate(record, pending.fate)
        pending.result = record


def _lateness(pending: Pending) -> int:
    """Somebody is waiting for the first kind, and nobody for the last."""
    if pending.writer is Writer.DONE and not pending.attempts:
        return 0
    return 2 if pending.is_preexisting or pending.is_recheck else 1


def look_of(outcome: Outcome, checkpoint: Checkpoint, *, is_overwrite: bool) -> Look:
    report = outcome.report
    grave = [item for item in report.findings if item.severity is not Severity.NOTE]
    codes = {item.code for item in grave}
    if codes & {"empty", "truncated", "missing_file"} or checkpoint.is_filling:
        return Look.INCOMPLETE
    if checkpoint.is_directory:
        lacks_files = any(
            item.code == "structure_changed" and item.tensor is None for item in grave
        )
        if lacks_files or (is_overwrite and "mixed_save" in codes):
            return Look.INCOMPLETE
    if (
        report.status in (Status.INVALID, Status.UNSUPPORTED)
        or outcome.blank_tail
        or "zeroed" in codes
    ):
        return Look.DOUBTFUL
    return Look.PROVEN if "crc" in report.checks else Look.WHOLE


def _was_only_a_stage(pending: Pending) -> bool:
    """Whether it has since become something else, of which it was no more than the beginning."""
    if pending.fate is Fate.PRESENT or pending.was_a_save:
        return False
    return (
        pending.look >= Look.DOUBTFUL
        or pending.fate is Fate.ABSORBED
        or pending.checkpoint.is_directory
    )


def _rank(pending: Pending, before: Record | None, is_repeat: bool) -> Rank:
    """A save is newer than the one that it replaced, whatever its mtime says."""
    assert pending.rank
    if before is None:
        return pending.rank
    if is_repeat:
        return before.rank._replace(mtime_ns=before.rank.mtime_ns + 1)
    return max(pending.rank, pending.rank._replace(moment_ns=before.rank.moment_ns + 1))
