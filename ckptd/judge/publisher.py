"""Making a verdict known: in the store, the log, the metrics and the webhook."""

import logging
import time
from pathlib import Path

from ckptd.judge import messages
from ckptd.judge.webhook import Webhook
from ckptd.metrics import Metrics
from ckptd.store.catalog import Catalog
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.types.report import ALARMS, SERVABLE, Status

log = logging.getLogger(__name__)


class Publisher:
    """Stores a verdict, then reports it. Event loop only.

    A post is on disk before its verdict is, so a crash loses no alarm.
    """

    def __init__(
        self, ledger: Ledger, everywhere: Catalog, metrics: Metrics, webhook: Webhook | None
    ) -> None:
        self._ledger, self._everywhere = ledger, everywhere
        self._metrics, self._webhook = metrics, webhook
        self.skipped = metrics.skipped
        self.unmirrored: tuple[Record, str] | None = None  # and why; until a mirror is made again

    async def publish(
        self,
        record: Record,
        staged: Path | None,
        mirror_error: str | None,
        *,
        started: float,
        is_news: bool,
        counts: bool,
    ) -> None:
        """A verdict that only repeats an earlier one is not news, and history does not count."""
        catalog, report, post = self._ledger.catalog, record.report, None
        if self._webhook and is_news and counts and self._is_worth_a_post(record):
            post = await self._webhook.prepare(record)
        needs_mirror = report.status in SERVABLE or record.is_open_share
        failure = await self._ledger.publish(record, staged if needs_mirror else None)
        if needs_mirror and not catalog.is_mirrored(record):
            self._metrics.mirror_failed(record.run)
            log.error("%s has no mirror: %s.", record.name, failure or mirror_error)
            self.unmirrored = record, str(failure or mirror_error)
        elif needs_mirror:
            self.unmirrored = None
            self._metrics.mirrored(catalog.mirror_bytes[record.version])
        if self._webhook and post:
            self._webhook.send(post)
        if is_news:
            messages.verdict(catalog.report(record), seconds := time.monotonic() - started)
            if counts:
                self._metrics.judged(record.run, report, seconds)
            best = self._ledger.policy.rule_for(record.step_directory).keep_best
            if best and record.is_good and best.key not in record.scores:
                log.warning("%s holds no number at '%s', for --keep-best.", record.name, best.key)

    def _is_worth_a_post(self, record: Record) -> bool:
        """A bad save, or the good one that comes after a bad one."""
        if record.report.status is not Status.VALID:
            return record.report.status in ALARMS
        for other in self._everywhere.saves(record.series):
            if other.report.status in (Status.VALID, *ALARMS):
                return other.report.status in ALARMS and other.rank < record.rank
        return False
