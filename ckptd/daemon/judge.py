"""From a save that is due to its published verdict.

Each series has one task, which judges one save at a time, newest first.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from pathlib import Path

from ckptd.daemon import logs
from ckptd.daemon.examiner import Examiner
from ckptd.daemon.lookout import Lookout
from ckptd.daemon.settings import Settings
from ckptd.daemon.tracker import Pending, Tracker
from ckptd.layouts import names
from ckptd.layouts.order import Rank
from ckptd.server.metrics import Metrics
from ckptd.store import mirrors
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record, Source
from ckptd.types.findings import allowances_for
from ckptd.types.report import SERVABLE, Status
from ckptd.verify.examine import Outcome, Request
from ckptd.verify.worker import Worker
from ckptd.watch.timing import Look, Writer

_AFTER_A_CHANGE_SECONDS = 0.25
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 600

log = logging.getLogger(__name__)


class Judge:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        tracker: Tracker,
        metrics: Metrics,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.examiner = Examiner(ledger.disk, settings.min_free_bytes)
        self.progressed = asyncio.Event()  # set, and replaced, when any pending save may have ended
        self._settings = settings
        self._ledger = ledger
        self._tracker = tracker
        self._metrics = metrics
        self._tasks = tasks
        self._wakers: dict[str, asyncio.Event] = {}

    def consider(self, changed: set[str], run: str, lookout: Lookout) -> None:
        """Work out again what is due in these series of a run."""
        for series in changed:
            self._metrics.discovered(run)
            if series not in self._wakers:
                self._wakers[series] = asyncio.Event()
                self._tasks.create_task(self._tend(series, run, lookout))
            self._wakers[series].set()
        if changed:
            self._announce_progress()

    def _announce_progress(self) -> None:
        self.progressed.set()
        self.progressed = asyncio.Event()

    async def _tend(self, series: str, run: str, lookout: Lookout) -> None:
        tracker, wake = self._tracker, self._wakers[series]
        await lookout.surveyed.wait()
        while queue := tracker.without_dormant(tracker.queue(series, run)):
            wake.clear()
            due = [pending for pending in queue if tracker.due_at(pending) <= time.monotonic()]
            if not due:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(
                        wake.wait(), min(map(tracker.due_at, queue)) - time.monotonic()
                    )
                continue
            pending = min(due, key=_lateness)
            async with self.examiner.turn(
                (_lateness(pending), -pending.checkpoint.stamp.mtime_ns)
            ) as worker:
                if wake.is_set() and (
                    pending.fate is not Source.PRESENT or tracker.due_at(pending) > time.monotonic()
                ):
                    continue
                pending.busy = True
                try:
                    changed = await self._judge(pending, worker)
                except Exception:  # one odd save must not end the watch over all the others
                    log.exception("A bug in ckptd kept %s from a verdict.", pending.checkpoint.name)
                    changed, pending.not_before = False, time.monotonic() + _LONGEST_RETRY_SECONDS
                tracker.release(pending)
            self._retry_if_unreadable(pending)
            self._announce_progress()
            if changed:
                pending.not_before = time.monotonic() + _AFTER_A_CHANGE_SECONDS
                await lookout.look(pending.checkpoint.name)
        del self._wakers[series]

    async def _judge(self, pending: Pending, worker: Worker) -> bool:
        """Publish a verdict if the save has been quiet for long enough. True if it changed."""
        checkpoint, started = pending.checkpoint, time.monotonic()
        request = Request(
            path=Path(checkpoint.path),
            stamp=checkpoint.stamp,
            versioned=True,
            earlier=self._earlier(pending),
            allowances=allowances_for(names.run_of(checkpoint.name), self._settings.allowances),
        )
        async with self.examiner.examine(worker, request, checkpoint.stamp.size_bytes) as (
            outcome,
            staged,
        ):
            if outcome is None:
                return True
            pending.look = _look(outcome)
            superseded = pending.fate is not Source.PRESENT
            if self._tracker.due_at(pending) > time.monotonic() or (
                superseded and pending.look >= Look.DOUBTFUL and not pending.was_a_save
            ):
                return False
            outcome = await self.examiner.load_test(outcome, staged)
            await self._publish(pending, outcome, staged, started)
        return False

    def _earlier(self, pending: Pending) -> list[Path]:
        """The save just before this one if it has no verdict yet, and the last valid one."""
        assert pending.rank
        queue = self._tracker.queue(pending.series, names.run_of(pending.checkpoint.name))
        paths = [
            Path(other.checkpoint.path)
            for other in queue
            if other.rank and other.rank < pending.rank
        ][:1]
        catalog = self._ledger.catalog
        for record in catalog.by_series[pending.series]:
            older = record.rank < pending.rank or record.name == pending.checkpoint.name
            if older and record.report.status is Status.VALID:
                leaf = record.name.rpartition("/")[2]
                if catalog.is_mirrored(record):
                    return [*paths, self._ledger.disk.mirror(record.version) / mirrors.FILES / leaf]
                if record.source is Source.PRESENT:
                    return [*paths, Path(pending.checkpoint.path).with_name(leaf)]
        return paths

    async def _publish(
        self, pending: Pending, outcome: Outcome, staged: Path | None, started: float
    ) -> None:
        name, stamp = pending.checkpoint.name, pending.checkpoint.stamp
        report = replace(outcome.report, path=None, name=name, saved_at=stamp.mtime_ns / 1e9)
        catalog = self._ledger.catalog
        before = catalog.latest(name)
        repeated = (
            before is not None
            and before.source is not Source.DELETED
            and (
                before.stamp.same_save(stamp)
                or (bool(before.version) and before.version == report.version)
            )
        )
        if before and repeated:
            report = replace(report, saved_at=before.report.saved_at)
        record = Record(
            report, _rank(pending, before, repeated), stamp, outcome.tensor_names_digest
        )
        siblings = catalog.by_run[names.run_of(name)]
        is_news = not any(
            other.report.status is report.status
            and (other.stamp.same_save(stamp) or (repeated and other is before))
            for other in siblings
        )

        servable = report.status in SERVABLE
        failure = await self._ledger.publish(record, staged if servable else None)
        if pending.fate is not Source.PRESENT:
            self._ledger.mark(record, pending.fate)
        pending.result = record
        if servable and not catalog.is_mirrored(record):
            self._metrics.mirror_failed(name)
            log.error("%s has no mirror: %s.", name, failure or outcome.mirror_error)
        elif servable:
            self._metrics.mirrored(catalog.mirror_bytes[record.version])
        if is_news:
            seconds = time.monotonic() - started
            logs.verdict(catalog.report(record), seconds)
            if not pending.is_history:
                self._metrics.judged(report, seconds)

    def _retry_if_unreadable(self, pending: Pending) -> None:
        record = pending.result
        if record and record.report.status is Status.UNREADABLE and pending.fate is Source.PRESENT:
            again = self._tracker.reopen(pending.checkpoint, pending.quiet_since)
            again.writer, again.attempts = pending.writer, pending.attempts + 1
            again.is_history = pending.is_history
            pause = _FIRST_RETRY_SECONDS * 2 ** min(pending.attempts, 20)
            again.not_before = time.monotonic() + min(pause, _LONGEST_RETRY_SECONDS)


def _lateness(pending: Pending) -> int:
    """Somebody is waiting for the first kind, and nobody for the last."""
    if pending.writer is Writer.DONE and not pending.attempts:
        return 0
    return 2 if pending.is_history or pending.is_recheck else 1


def _look(outcome: Outcome) -> Look:
    report = outcome.report
    if any(item.code in ("empty", "truncated") for item in report.findings):
        return Look.INCOMPLETE
    if report.status is Status.INVALID or report.status is Status.UNSUPPORTED or outcome.blank_tail:
        return Look.DOUBTFUL
    if any(item.code == "zeroed" for item in report.findings):
        return Look.DOUBTFUL
    return Look.PROVEN if "crc" in report.checks else Look.WHOLE


def _rank(pending: Pending, before: Record | None, repeated: bool) -> Rank:
    """A save is newer than the one that it replaced, whatever its mtime says."""
    assert pending.rank
    if before is None:
        return pending.rank
    if repeated:
        return before.rank._replace(mtime_ns=before.rank.mtime_ns + 1)
    return max(pending.rank, pending.rank._replace(moment_ns=before.rank.moment_ns + 1))
