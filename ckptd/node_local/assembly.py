"""--node-local: putting the nodes' shares of a checkpoint together, and judging the whole.

Of the nodes that hold a share, one gathers the others' and judges them as one directory. A share
that has gone into a sound whole is closed, so it can never be joined to a later save's shares.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from weakref import WeakSet

from ckptd.cluster import keys
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.copies import in_order_for
from ckptd.cluster.holdings import Holding
from ckptd.judge import past, records
from ckptd.judge.publisher import Publisher
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.layouts import names
from ckptd.layouts.survey import Surveyor
from ckptd.node_local.gathering import Gathering
from ckptd.node_local.shares import of_the_newest_save
from ckptd.store.history_book import HistoryBook
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import CkptdError, reason
from ckptd.types.report import SERVABLE, Severity, Status, status_of
from ckptd.types.text import listing
from ckptd.verify.examine import Outcome
from ckptd.verify.history import Earlier
from ckptd.watch.timing import Look
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_NEW_SAVES

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Assembler:
    """Owns a gathering for each name that it falls to this node to judge. Event loop only."""

    _settings: JudgeSettings
    _cluster: Cluster
    _examiner: Examiner
    _publisher: Publisher
    _rejudge: Callable[[Record], Awaitable[None]]
    _history: HistoryBook

    def __post_init__(self) -> None:
        self._settings, self._cluster, self._ledger = (
            self._settings,
            self._cluster,
            self._cluster.ledger,
        )
        self._offered: WeakSet[Record] = WeakSet()
        self._gatherings: dict[str, Gathering] = {}  # by name

    def open_shares(self) -> list[Record]:
        """This node's, newest first, but for those whose whole has a verdict."""
        catalog, holdings = self._ledger.catalog, self._cluster.holdings
        held = (
            record for version in catalog.mirror_bytes for record in catalog.by_version[version]
        )
        shares = [record for record in held if record.is_open_share]
        for share in shares:
            whole = holdings.whole_of(share)
            if whole and whole.report.status in SERVABLE and holdings.catalog.is_mirrored(whole):
                self._ledger.set_assembled(share, True)
        return sorted((s for s in shares if not s.is_assembled), key=lambda s: s.rank, reverse=True)

    def is_awaited(self) -> bool:
        return any(self._cluster.holdings.whole_of(share) is None for share in self.open_shares())

    async def tell_of_writes(self, tracker: Tracker, progressed: Broadcast) -> None:
        """A share that is still being written is not missing, however slow it is."""
        member, told = self._cluster.member, set[str]()
        assert member
        while True:
            change = progressed.next
            awake = (pending.checkpoint for pending in tracker.writing().values())
            now = {keys.writing(self._cluster.node, c.name) for c in awake if c.is_directory}
            for key in now ^ told:
                member.want(key, b"1" if key in now else None)
            told = now
            await change.wait()

    def _is_being_written(self, name: str) -> bool:
        member = self._cluster.member
        return bool(
            member
            and any(keys.writing(n, name) in member.entries for n in self._cluster.roster.gatherers)
        )

    async def run(self) -> None:
        while True:
            change = self._cluster.roster.changed.next
            with contextlib.suppress(CkptdError):
                await self._offer_again()
            mine = {
                share.name: shares
                for share in self.open_shares()
                if (shares := self._to_join(share))
            }
            for name in self._gatherings.keys() - mine.keys():
                await asyncio.to_thread(shutil.rmtree, self._gatherings.pop(name).directory, True)
            for name, shares in mine.items() if self._cluster.is_connected else ():
                try:
                    await self._attend(name, shares)
                except (CkptdError, OSError) as error:
                    log.warning("Cannot gather the shares of %s: %s", name, reason(error))
                    await asyncio.sleep(_RETRY_SECONDS)
            await until_set(change, _TICK_SECONDS if mine else None)

    def _to_join(self, own: Record) -> list[Holding]:
        """Each node's newest share, if it falls to this node to judge them now."""
        cluster = self._cluster
        named = [h for h in cluster.holdings.in_series(own.series) if h.record.name == own.name]
        newest = {
            h.node: h for h in sorted(named, key=lambda h: h.record.rank) if not h.record.is_foreign
        }
        if any(h.record.source is Fate.PRESENT and not h.record.shares for h in newest.values()):
            return []  # a node's files are bad, or whole by themselves, and have their verdict
        shares = of_the_newest_save(
            cluster.holdings, (h for h in newest.values() if h.record.is_open_share)
        )
        if not any(share.record is own for share in shares):
            return []
        mirrored = {h.record.version: h for h in shares if h.size_bytes is not None}
        if {h.record.version for h in shares} - mirrored.keys():  # a full store is no missing file
            return []
        whole, ids = cluster.holdings.whole_of(own), {h.record.shares[0] for h in shares}
        is_judged = (
            whole and ids <= set(whole.shares) and whole.rank >= max(h.record.rank for h in shares)
        )
        holders = {h.node for h in shares if h.size_bytes is not None}
        is_mine = in_order_for(own.series, holders)[:1] == [cluster.node]
        return shares if is_mine and not is_judged else []

    async def _attend(self, name: str, shares: list[Holding]) -> None:
        wanted = {(share.node, share.record.version): share for share in shares}
        gathering = self._gatherings.get(name)
        if gathering and gathering.shares.keys() - wanted.keys():  # one has been replaced, or lost
            await asyncio.to_thread(shutil.rmtree, self._gatherings.pop(name).directory, True)
        if name not in self._gatherings:
            directory = await asyncio.to_thread(self._ledger.disk.new_staging)
            self._gatherings[name] = Gathering(directory, self._cluster, self._examiner.space)
        gathering = self._gatherings[name]
        for key in wanted.keys() - gathering.shares.keys():
            await gathering.add(wanted[key])
        if gathering.due_at <= time.monotonic() and not self._is_being_written(name):
            await self._judge(name, gathering)

    async def _judge(self, name: str, gathering: Gathering) -> None:
        started, catalog = time.monotonic(), self._ledger.catalog
        shares = [share.record for share in gathering.shares.values()]
        checkpoint = await asyncio.to_thread(
            Surveyor().at, str(gathering.directory / "files"), copy_of=name
        )
        assert checkpoint
        rank, series = max(share.rank for share in shares), names.series_of(name)
        rank = rank._replace(mtime_ns=rank.mtime_ns + 1)
        held = (r for r in catalog.by_series[series] if r.is_good and catalog.is_mirrored(r))
        before = next((record for record in held if record.rank < rank), None)
        earlier = before and Earlier(
            str(self._ledger.disk.mirror_of(before)), before.name, before.is_disowned
        )
        request = records.request_for(
            checkpoint, [earlier] if earlier else [], self._settings, self._ledger.policy
        )
        saves = await past.before(series, rank, checkpoint.stamp, self._history, self._ledger)
        request = replace(request, past=saves, measured=True)
        async with (
            self._examiner.pool.turn(AFTER_NEW_SAVES) as worker,
            self._examiner.examine(worker, request) as (outcome, staged),
        ):
            if outcome is None or outcome.report.status is Status.UNREADABLE:
                gathering.postpone(time.monotonic() + self._settings.scan_seconds)
                return
            gathering.postpone(gathering.changed_at + self._settings.stall_seconds)
            may_grow = records.look_of(
                outcome, checkpoint, is_overwrite=False
            ) is Look.INCOMPLETE or (
                outcome.is_open_ended and not before and self._has_silent_nodes(name, gathering)
            )
            if may_grow and gathering.due_at > time.monotonic():
                return
            if may_grow and any(share.source is Fate.DELETED for share in shares):
                self._skip(name)
                return
            outcome = self._with_nodes(
                await self._examiner.load_test(outcome, staged), series, gathering
            )
            saved_at = max(share.report.saved_at or 0 for share in shares)
            ids = sorted({share.shares[0] for share in shares})
            record = records.record_of(
                outcome, checkpoint, rank, saved_at, source=Fate.SPREAD, is_foreign=True, shares=ids
            )
            await self._history.add(record, outcome.figures, outcome.sketch)
            await self._publisher.publish(
                record, staged, outcome.mirror_error, started=started, is_news=True, counts=True
            )

    def _skip(self, name: str) -> None:
        """It was deleted before it was whole, which is no failure."""
        for record in self._ledger.catalog.by_name[name]:
            if record.is_open_share:
                self._ledger.set_assembled(record, True)
        self._publisher.skipped(name)

    async def _offer_again(self) -> None:
        """A share is needed again when a node has lost its store, and the whole with it."""
        holdings, catalog = self._cluster.holdings, self._ledger.catalog
        others = (
            r
            for version in holdings.catalog.mirror_bytes
            for r in holdings.catalog.by_version[version]
        )
        for other in [
            record for record in others if record.is_open_share and not record.not_before_ns
        ]:
            own = catalog.latest(other.name)
            if (
                own
                and own.is_assembled
                and own.source is Fate.PRESENT
                and not holdings.whole_of(own)
            ):
                seconds = abs((own.report.saved_at or 0) - (other.report.saved_at or 0))
                if seconds < self._settings.stall_seconds and own not in self._offered:
                    self._ledger.set_assembled(own, False, store=False)
                    await self._rejudge(own)
                    self._offered.add(catalog.latest(other.name) or own)

    def _has_silent_nodes(self, name: str, gathering: Gathering) -> bool:
        """Where nothing states the number of ranks, any node with its root may have more."""
        root, members = name.partition("/")[0], self._cluster.roster.members
        watchers = {node for node in self._cluster.roster.gatherers if root in members[node].roots}
        return bool(watchers - {node for node, _ in gathering.shares})

    def _with_nodes(self, outcome: Outcome, series: str, gathering: Gathering) -> Outcome:
        cluster, findings = self._cluster, list(gathering.clashes)
        last_good = cluster.holdings.catalog.last_good(series)
        usual = {share.partition("/")[0] for share in last_good.shares} if last_good else set()
        absent = usual - {node for node, _ in gathering.shares}
        silent = sorted(cluster.roster.last_addresses.get(node, node) for node in absent)
        for item in outcome.report.findings:
            if item.code == "missing_file":
                remark = f" No share has come from {listing(silent)}." * bool(silent)
                hint = "No node has it. Look at that rank's log, and at its node's ckptd."
                item = replace(item, message=item.message + remark, hint=hint)
            elif item.file in gathering.files and item.severity is not Severity.NOTE:
                remark = f" The file is from {gathering.files[item.file][0]}."
                item = replace(item, message=item.message + remark)
            findings.append(item)
        return replace(
            outcome, report=replace(outcome.report, findings=findings, status=status_of(findings))
        )
