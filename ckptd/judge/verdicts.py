"""The one way to a verdict: the request for a save, and the publication of its outcome.

A save on this node and the whole of several nodes' shares both go this way.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from ckptd.judge import messages, records
from ckptd.judge.authors import Authors
from ckptd.judge.pending import Kind, Pending
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.judge.webhook import Webhook
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.metrics import Metrics
from ckptd.series.order import Rank
from ckptd.series.series import Entry, Series, has_wrong_weights
from ckptd.store.catalog import goes_back, with_low_scores
from ckptd.store.history_book import HistoryBook
from ckptd.store.ledger import Ledger
from ckptd.store.marks import FORMER_RUN, Mark
from ckptd.store.record import Fate, Record
from ckptd.types.report import ALARMS, SERVABLE, Status
from ckptd.verify.examine import Outcome, Request
from ckptd.watch.root import Root

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Verdicts:
    """Stores each verdict, then reports it. Event loop only.

    A post is on disk before its verdict is, so a crash loses no alarm.
    """

    settings: JudgeSettings
    roots: Sequence[Root]
    ledger: Ledger
    tracker: Tracker
    history: HistoryBook
    metrics: Metrics
    webhook: Webhook | None

    def __post_init__(self) -> None:
        self._everywhere = self.ledger.others.catalog
        self.authors = Authors(self.ledger)
        self.unmirrored: tuple[Record, str] | None = None  # and why; until a mirror is made again
        self.ledger.on_change = self._correct_last_good
        self.ledger.around_scoring = self._announcing
        loop = asyncio.get_running_loop()  # the tracker must first take in the whole listing
        self.tracker.on_deleted = lambda pending: loop.call_soon(self._correct_last_good, pending)
        for record in self.ledger.migrated:  # older releases named it once, and not always rightly
            if has_wrong_weights(record.report):
                self._correct_last_good(record)

    async def request(self, checkpoint: Checkpoint, series: str, rank: Rank) -> Request:
        """Ask for a save to be judged against those that came before it."""
        sketched = await self.history.sketched(series)
        by_files = {row.stamp.identity: row for row in sketched}
        by_version = {row.row.version: row for row in sketched if row.row.version}
        entries = []
        for record, entry in self._judged(series):
            if row := by_files.get(record.stamp.identity) or by_version.get(record.version):
                by_files.pop(row.stamp.identity, None)
                entries.append(entry._replace(sketch=row.sketch, judged_ns=row.judged_ns))
            else:
                entries.append(entry)
        entries += [row.as_entry() for row in by_files.values()]
        saves, save = self._series(series, entries), Entry.of(checkpoint, rank)
        if checkpoint.is_directory and not self.settings.node_local:
            checkpoint = checkpoint._replace(expected=saves.expected_parts(save))
        request = records.request_for(checkpoint, self.settings, self.ledger.policy)
        attempts = await self.authors.spans(checkpoint)
        return replace(request, earlier=saves.before(save), attempts=attempts, measured=True)

    def _judged(self, series: str) -> Iterator[tuple[Record, Entry]]:
        """Each save of a series that has a verdict, with where this node can read it."""
        here, roots = self.ledger.catalog, {root.name: root for root in self.roots}
        saves = {
            (r.name, r.save): r for r in (*self._everywhere.saves(series), *here.saves(series))
        }
        for record in saves.values():
            if record.report.status is Status.PARTIAL:
                continue
            entry, root = record.as_entry(), roots.get(record.name.partition("/")[0])
            if here.is_mirrored(record):
                entry = entry._replace(path=str(self.ledger.disk.mirror_of(record)), is_copy=True)
            elif root and record.source is Fate.PRESENT and record in here:
                entry = entry._replace(path=root.path_of(record.name))
            yield record, entry

    def _unjudged(self, series: str) -> Iterator[Entry]:
        """Of node-local saves, a node sees only its share, which tells nothing of the whole."""
        for pending in self.tracker.ranked(series):
            is_share = self.settings.node_local and pending.checkpoint.is_directory
            if pending.rank and pending.kind is Kind.NEW and not is_share:
                yield Entry.of(pending.checkpoint, pending.rank)

    def _series(self, series: str, judged: Sequence[Entry] | None = None) -> Series:
        """Leave out the saves that had gone when a job began a new run in their directory."""
        judged = [entry for _, entry in self._judged(series)] if judged is None else judged
        runs = {record.run for record in self._everywhere.by_series[series][:1]}
        tags = (tag for run in runs for r in self._everywhere.by_run[run] for tag in r.tags.items())
        began_ns = max((at_ns for tag, at_ns in tags if tag.startswith(FORMER_RUN)), default=0)
        own = (each for each in judged if not each.is_deleted or each.rank.moment_ns > began_ns)
        return Series([*own, *self._unjudged(series)])

    def _correct_last_good(self, changed: Record | Pending) -> None:
        """Correct "the last good save" from a save on that was judged, marked or deleted."""
        since, saves = changed.rank or (), None
        later = [r for r in self.ledger.catalog.saves(changed.series) if r.rank >= since]
        bad = takewhile(lambda record: record is changed or not record.is_good, reversed(later))
        for record in (record for record in bad if has_wrong_weights(record.report)):
            saves = saves or self._series(changed.series)
            report = saves.naming_last_good(record.as_entry(), record.report)
            if report != record.report:
                self.ledger.set_report(record, report)
            elif record is not changed:
                break  # those after it are right too

    async def publish(
        self,
        record: Record,
        outcome: Outcome,
        staged: Path | None,
        *,
        started: float,
        is_news: bool = True,
        counts: bool = True,
    ) -> None:
        """A verdict that repeats an earlier one is no news. A preexisting save does not count."""
        catalog, post = self.ledger.catalog, None
        await self.history.add(record, outcome.figures, outcome.sketch)
        if has_wrong_weights(record.report):
            saves = self._series(record.series)
            record.report = saves.naming_last_good(record.as_entry(), record.report)
        if self.webhook and is_news and counts and self._is_worth_a_post(record):
            post = await self.webhook.prepare(record)
        report = record.report
        needs_mirror = report.status in SERVABLE or record.is_open_share
        failure = await self.ledger.publish(record, staged if needs_mirror else None)
        if needs_mirror and not catalog.is_mirrored(record):
            self.metrics.mirror_failed(record.run)
            log.error("%s has no mirror: %s.", record.name, failure or outcome.mirror_error)
            self.unmirrored = record, str(failure or outcome.mirror_error)
        elif needs_mirror:
            self.unmirrored = None
            self.metrics.mirrored(catalog.mirror_bytes[record.version])
        if self.webhook and post:
            self.webhook.send(post)
        if is_news:
            messages.verdict(catalog.report(record), seconds := time.monotonic() - started)
            if counts:
                self.metrics.judged(record.run, report, seconds)
            best = self.ledger.policy.rule_for(record.step_directory).keep_best
            may_come = catalog.interests or record.series in catalog.scorings
            if best and record.is_good and best.key not in record.scores and not may_come:
                text = "%s holds no number at '%s', and has no such score yet, for --keep-best."
                log.warning(text, record.name, best.key)

    @contextlib.asynccontextmanager
    async def _announcing(self, scoring: Mark) -> AsyncIterator[None]:
        """Report a low score, or the good one that ends its alarm, as a verdict is reported.

        Every node hears of the score, and the one that judged the save speaks.
        """
        assert scoring.result
        record, post = self.ledger.catalog.find(scoring.name, scoring.save), None
        if record is None or record.source is Fate.ELSEWHERE or not scoring.holds:
            yield
            return
        catalog = self._everywhere
        was_low = bool(catalog.low_scored(record.series))
        low = with_low_scores(record.verdict, [scoring]) if scoring.result.shortfall else None
        if self.webhook and low:
            post = await self.webhook.prepare(replace(record, report=low))
        yield
        if low:
            messages.verdict(self.ledger.catalog.report(record), 0)
            self.metrics.fell_short(record.run)
        elif self.webhook and was_low and not catalog.low_scored(record.series):
            is_well = record.is_good and not catalog.alarms(record.run)
            post = await self.webhook.prepare(record) if is_well else None
        if self.webhook and post:
            self.webhook.send(post)

    def _is_worth_a_post(self, record: Record) -> bool:
        """A bad save is, and so is the good one that ends an alarm."""
        if record.report.status is not Status.VALID:
            return record.report.status in ALARMS
        saves = self._everywhere.saves(record.series)
        head = next((r for r in saves if r.report.status in (Status.VALID, *ALARMS)), None)
        if head is None or (head.report.status in ALARMS and head.rank >= record.rank):
            return False
        if lasting := self._everywhere.lasting_alarms(record.series):
            return all(old.rank < record.rank and goes_back(record, old) for old in lasting)
        # The end of a low score's alarm has its own post.
        return head.report.status in ALARMS and head.verdict.status in ALARMS
