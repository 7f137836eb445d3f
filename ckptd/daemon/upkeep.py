"""Keeping the mirrors sound: scrubbing them, and making again those that are rotten or missing."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ckptd.daemon.queries import Queries
from ckptd.judge.judge import Judge
from ckptd.metrics import Metrics
from ckptd.store import mirrors, refs, retention
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import Backoff, SingleFlight
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.report import Report
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_EVERY_VERDICT

_LONGEST_RETRY_SECONDS = 600

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Upkeep:
    """Runs one scrub at a time, and one repair for each version. Event loop only."""

    _ledger: Ledger
    _examiner: Examiner
    _judge: Judge
    _queries: Queries
    _metrics: Metrics

    def __post_init__(self) -> None:
        self._catalog = self._ledger.catalog
        self._mending = SingleFlight()
        self._scrubbing = asyncio.Lock()  # so that scrubs never hold every worker

    async def mend(self, version: str, problem: str) -> None:
        """Withdraw a rotten mirror, and make it again. Readers that meet it share one repair."""
        if self._ledger.disk.is_read_only:
            raise CkptdError(f"The mirror has rotted, and only a daemon can rebuild it: {problem}.")
        await self._mending.run(version, lambda: self._mend(version, problem))

    async def _mend(self, version: str, problem: str) -> None:
        records = self._catalog.by_version[version]
        if not records or version not in self._catalog.mirror_bytes:
            return
        self._metrics.rotten.inc()
        log.error("The mirror of %s has rotted: %s.", records[0].name, problem)
        await self._ledger.condemn(version)
        for record in records:
            await self._remake(record)
            if self._catalog.is_mirrored(record):
                log.info("The mirror of %s has been rebuilt.", record.name)
                return
        if self._queries.catalog.is_mirrored(records[0]):
            with contextlib.suppress(CkptdError):
                await self._ledger.others.bring(records[0])
        if self._catalog.is_mirrored(records[0]):
            return
        log.error(
            "The mirror of %s cannot be rebuilt, and is not served. What is left of it is in %s.",
            records[0].name,
            self._ledger.disk.path / "rotten" / version,
        )

    async def _remake(self, record: Record) -> None:
        try:
            await self._judge.rejudge(record)
        except CkptdError as error:
            log.warning("%s", error)

    async def scrub(self, ref: str) -> AsyncIterator[tuple[Report, str]]:
        records = refs.matching(self._catalog, await self._queries.unalias(ref))[0]
        if ref and not records:
            raise NoMatch(f"No checkpoint on this node matches {ref}.")
        for record in {record.version: record for record in reversed(records)}.values():
            if self._catalog.is_mirrored(record):
                problem = await self._scrub(record.version)
                yield self._catalog.report(record), problem

    async def _scrub(self, version: str) -> str:
        disk, size_bytes = self._ledger.disk, self._catalog.mirror_bytes.get(version, 0)
        async with self._scrubbing:
            job = "scrub", disk.mirror(version)
            problem = await self._examiner.run_in_turn(AFTER_EVERY_VERDICT, size_bytes, *job)
        if version not in self._catalog.mirror_bytes:  # retention has removed it meanwhile
            return ""
        self._metrics.scrubbed.inc()
        if problem:
            await self.mend(version, problem)
        await asyncio.to_thread(disk.note_time, version, "scrubbed")
        return str(problem)

    async def keep_scrubbing(self, interval_seconds: float) -> None:
        def checked_at(version: str) -> float:
            events = ("scrubbed", mirrors.MANIFEST)
            return max(self._ledger.disk.time_of(version, event) for event in events)

        while interval_seconds:
            await asyncio.sleep(min(interval_seconds / 2, 3600))
            for version in list(self._catalog.mirror_bytes):
                if await asyncio.to_thread(checked_at, version) + interval_seconds < time.time():
                    try:
                        await self._scrub(version)
                    except CkptdError as error:
                        log.warning("Cannot scrub %s. %s", version[:12], error)

    async def keep_mirroring(self, interval_seconds: float) -> None:
        """Give the saves that matter most the mirror that a full or failing store denied them."""
        backoff = Backoff(2 * interval_seconds, _LONGEST_RETRY_SECONDS)
        while True:
            started = time.thread_time()
            heads = (r for series in self._catalog.by_series for r in self._newest(series))
            own = (self._catalog.find(r.name, r.version) for r in heads if self._lacks_mirror(r))
            due = [record for record in own if record and record.source is Fate.PRESENT]
            cost = time.thread_time() - started
            for record in due:
                await self._remake(record)
            (backoff.failed if any(map(self._lacks_mirror, due)) else backoff.reset)()
            pause = backoff.seconds or interval_seconds
            await asyncio.sleep(max(pause, 1000 * cost))  # at most 0.1% of a core

    def _newest(self, series: str) -> list[Record]:
        """Return the saves of a series that must have a mirror.

        In a cluster, the mirrors of the recent ones may have gone with another node.
        A finished series that has given way under the cap gets its mirror back only on demand.
        Until a share has one, its whole has no verdict.
        """
        policy = self._ledger.policy
        if policy.most_bytes and retention.has_finished(self._queries.catalog.saves(series)):
            return []
        is_one_enough = self._ledger.others.is_alone or policy.most_bytes is not None
        count = 1 if is_one_enough else policy.rule_of(self._queries.catalog, series).keep_last
        good = [record for record in self._queries.catalog.saves(series) if record.is_good]
        return good[:count] + retention.awaited_shares(self._catalog.by_series[series])

    def _lacks_mirror(self, record: Record) -> bool:
        """Whether a save has no mirror, and there is room for one now."""
        has_room = self._examiner.space.has_room
        return not self._queries.catalog.is_mirrored(record) and has_room(record.stamp.size_bytes)
