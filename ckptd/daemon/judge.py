"""From a save that is due to its published verdict.

Each series has one task, which judges one save at a time, newest first.
"""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ckptd.daemon import logs
from ckptd.daemon.examiner import Examiner
from ckptd.daemon.lookout import Lookout
from ckptd.daemon.settings import Settings
from ckptd.daemon.tracker import Pending, Tracker
from ckptd.daemon.webhook import Webhook
from ckptd.layouts import names
from ckptd.layouts.order import Rank
from ckptd.server.metrics import Metrics
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record, Source
from ckptd.types.findings import allowances_for
from ckptd.types.pulse import Pulse, until_set
from ckptd.types.report import ALARMS, SERVABLE, Severity, Status
from ckptd.verify.examine import Outcome, Request
from ckptd.verify.history import Earlier
from ckptd.verify.worker import Worker
from ckptd.watch.timing import Look, Writer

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
        webhook: Webhook | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.progressed = Pulse()  # when any pending save may have ended
        self._examiner = examiner
        self._webhook = webhook
        self._settings = settings
        self._ledger = ledger
        self._tracker = tracker
        self._metrics = metrics
        self._tasks = tasks
        self._wakers: dict[str, asyncio.Event] = {}

    def consider(self, changed: set[str], lookout: Lookout) -> None:
        """Work out again what is due in these series."""
        for series in changed:
            if series not in self._wakers:
                self._wakers[series] = asyncio.Event()
                self._tasks.create_task(self._tend(series, lookout))
            self._wakers[series].set()
        if changed:
            self.progressed.fire()

    def hurry(self) -> None:
        """The tracker's patience has changed."""
        for wake in self._wakers.values():
            wake.set()

    async def _tend(self, series: str, lookout: Lookout) -> None:
        tracker, wake = self._tracker, self._wakers[series]
        await lookout.surveyed.wait()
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
                if pending.fate is not Source.PRESENT or tracker.due_at(pending) > time.monotonic():
                    continue
                pending.busy = True
                try:
                    changed = await self._judge(pending, worker, lookout)
                except Exception:  # one odd save must not end the watch over all the others
                    log.exception("A bug in ckptd kept %s from a verdict.", pending.checkpoint.name)
                    changed, pending.not_before = False, time.monotonic() + _LONGEST_RETRY_SECONDS
                tracker.release(pending)
            if (
                pending.result
                and pending.result.report.status is Status.UNREADABLE
                and pending.fate is Source.PRESENT
            ):
                pause = min(
                    _FIRST_RETRY_SECONDS * 2 ** min(pending.attempts, 20), _LONGEST_RETRY_SECONDS
                )
                tracker.retry(pending, time.monotonic() + pause)
            self.progressed.fire()
            if changed:
                pending.not_before = time.monotonic() + _AFTER_A_CHANGE_SECONDS
                await lookout.look(pending.checkpoint.name)
        del self._wakers[series]

    async def _judge(self, pending: Pending, worker: Worker, lookout: Lookout) -> bool:
        """Publish a verdict if the save has been quiet for long enough. True if it changed."""
        checkpoint, started = pending.checkpoint, time.monotonic()
        best = self._settings.policy.rule_for(checkpoint.name).keep_best
        self._examiner.room.trainers_devices.add(lookout.device)
        request = Request(
            score_key=best.key if best else None,
            checkpoint=checkpoint,
            versioned=True,
            earlier=self._earlier(pending, lookout),
            allowances=allowances_for(names.run_of(checkpoint.name), self._settings.allowances),
        )
        async with self._examiner.examine(worker, request) as (outcome, staged):
            if outcome is None:
                return True
            if checkpoint.is_directory:  # each file held still, but more may have come meanwhile
                await lookout.look(checkpoint.name)
            pending.look = _look(
                outcome, pending, is_overwrite=bool(self._ledger.catalog.by_name[checkpoint.name])
            )
            if self._tracker.due_at(pending) <= time.monotonic() and not _was_only_a_stage(pending):
                outcome = await self._examiner.load_test(outcome, staged)
                await self._publish(pending, outcome, staged, started)
        return False

    def _earlier(self, pending: Pending, lookout: Lookout) -> list[Earlier]:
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
                if is_mirrored or record.source is Source.PRESENT:
                    path = (
                        str(self._ledger.disk.mirror_of(record))
                        if is_mirrored
                        else lookout.root.path_of(record.name)
                    )
                    last_valid, since = (
                        [Earlier(path, is_mirrored, record.is_disowned, record.name == name)],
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
        servable = report.status in SERVABLE
        is_news = former is None or former.report.status is not report.status
        post = None
        if self._webhook and is_news and not pending.is_history and self._is_worth_a_post(record):
            post = await self._webhook.prepare(record)
        failure = await self._ledger.publish(record, staged if servable else None)
        self._ledger.mark(record, pending.fate)
        pending.result = record
        if servable and not catalog.is_mirrored(record):
            self._metrics.mirror_failed(name)
            log.error("%s has no mirror: %s.", name, failure or outcome.mirror_error)
        elif servable:
            self._metrics.mirrored(catalog.mirror_bytes[record.version])
        if self._webhook and post:
            self._webhook.send(post)
        if is_news:
            seconds = time.monotonic() - started
            logs.verdict(catalog.report(record), seconds)
            if not pending.is_history:
                self._metrics.judged(report, seconds)
            best = self._settings.policy.rule_for(name).keep_best
            if best and record.is_good and best.key not in record.scores:
                log.warning("%s holds no number at '%s', for --keep-best.", name, best.key)

    def _is_worth_a_post(self, record: Record) -> bool:
        """A bad save, or the good one that comes after a bad one."""
        if record.report.status is not Status.VALID:
            return record.report.status in ALARMS
        for other in self._ledger.catalog.by_series[record.series]:
            if (
                other.report.status is not Status.UNSUPPORTED
                and other.source is not Source.ABSORBED
            ):
                return other.report.status in ALARMS and other.rank < record.rank
        return False


def _lateness(pending: Pending) -> int:
    """Somebody is waiting for the first kind, and nobody for the last."""
    if pending.writer is Writer.DONE and not pending.attempts:
        return 0
    return 2 if pending.is_history or pending.is_recheck else 1


def _look(outcome: Outcome, pending: Pending, *, is_overwrite: bool) -> Look:
    report = outcome.report
    grave = [item for item in report.findings if item.severity is not Severity.NOTE]
    codes = {item.code for item in grave}
    if codes & {"empty", "truncated", "missing_file"} or pending.checkpoint.is_filling:
        return Look.INCOMPLETE
    if pending.checkpoint.is_directory:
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
    if pending.fate is Source.PRESENT or pending.was_a_save:
        return False
    return (
        pending.look >= Look.DOUBTFUL
        or pending.fate is Source.ABSORBED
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
