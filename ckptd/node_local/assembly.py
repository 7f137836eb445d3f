"""--node-local: putting the nodes' shares of a checkpoint together, and judging the whole.

`Exchange` brings word of the shares to one of their nodes, `joining` says which of them belong
together, and that node has those judged, where they lie, as one directory. A share that has gone
into a sound whole is closed, so it can never be joined to a later save's shares.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from weakref import WeakSet

from ckptd.cluster import spread_files
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.holdings import Holding
from ckptd.judge import authors, records
from ckptd.judge.judge import Judge
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.judge.verdicts import Verdicts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.node_local import evidence, examination, joining
from ckptd.node_local.examination import Examination
from ckptd.node_local.exchange import Exchange
from ckptd.node_local.gathering import Gathering
from ckptd.series import order
from ckptd.store import mirrors, share
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError, reason
from ckptd.types.report import SERVABLE, Status
from ckptd.verify.examine import Outcome
from ckptd.watch.timing import Completeness
from ckptd.workers.examiner import Examiner

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 2
_NEWS_SECONDS = 2  # for a new gatherer to hear from the other nodes
_ANSWER_SECONDS = 30  # beyond --stall-timeout, for a node to confirm its share

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Assembler:
    """Owns a gathering for each name that it falls to this node to judge. Event loop only."""

    _settings: JudgeSettings
    _cluster: Cluster
    _examiner: Examiner
    _verdicts: Verdicts
    _local_judge: Judge
    _tracker: Tracker

    def __post_init__(self) -> None:
        self._ledger = self._cluster.ledger
        self._exchange = Exchange(self._cluster, self._look)
        self._offered: WeakSet[Record] = WeakSet()
        self._gatherings: dict[str, Gathering] = {}  # by name

    def is_awaited(self) -> bool:
        shares = self._exchange.open_shares()
        return self._cluster.is_connected() and not all(map(self._cluster.whole_of, shares))

    async def run(self) -> None:
        await asyncio.gather(self._exchange.run(), self._follow_writes(), self._keep_gathering())

    async def _follow_writes(self) -> None:
        while True:
            change = self._local_judge.progressed.next
            self._note_writing()
            await change.wait()

    def _note_writing(self) -> None:
        awake = (pending.checkpoint for pending in self._tracker.writing().values())
        self._exchange.note_writing({each.name for each in awake if each.is_directory})

    async def _look(self, name: str) -> None:
        if watcher := self._local_judge.watcher_of(name):
            await watcher.look(name)
            self._note_writing()

    async def _keep_gathering(self) -> None:
        while True:
            change = self._cluster.roster.changed.next
            with contextlib.suppress(CkptdError):
                await self._offer_again()
            mine = [own for own in self._exchange.open_shares() if self._to_judge(own)]
            for name in self._gatherings.keys() - {own.name for own in mine}:
                del self._gatherings[name]
            for own in mine if self._cluster.is_connected() else ():
                try:
                    await self._attend(own)
                except (CkptdError, OSError) as error:
                    log.warning("Cannot gather the shares of %s: %s", own.name, reason(error))
                    await asyncio.sleep(_RETRY_SECONDS)
            await until_set(change, _TICK_SECONDS if mine else None)

    def _to_judge(self, own: Record) -> dict[str, Holding]:
        """Each node's newest share, if it falls to this node to judge them now."""
        cluster = self._cluster
        if self._exchange.gatherer_of(own.name, own.series) != cluster.node:
            return {}
        named = [h for h in cluster.holdings.in_series(own.series) if h.record.name == own.name]
        newest = {
            h.node: h for h in sorted(named, key=lambda h: h.record.rank) if not h.record.is_foreign
        }
        if any(h.record.source is Fate.PRESENT and not h.record.shares for h in newest.values()):
            return {}  # a node's files are bad, or whole by themselves, and have their verdict
        shares = {node: h for node, h in newest.items() if h.record.is_open_share}
        if cluster.node not in shares or shares[cluster.node].record is not own:
            return {}
        shares[cluster.node] = self._exchange.holding_of(own)
        mirrored = {h.record.version for h in shares.values() if h.size_bytes is not None}
        if any(h.record.version not in mirrored for h in shares.values()):
            return {}  # a full store is no missing file
        whole, ids = cluster.holdings.whole_of(own), {h.record.shares[0] for h in shares.values()}
        return {} if whole and ids <= set(whole.shares) else shares

    async def _attend(self, own: Record) -> None:
        if not (shares := self._to_judge(own)):
            return
        name, stall_seconds = own.name, self._settings.stall_seconds
        ruling = joining.rule(
            list(map(evidence.share_of, shares.values())), int(stall_seconds * 1e9)
        )
        together = (shares[share.node] for share in ruling.together)
        wanted = {(share.node, share.record.version): share for share in together}
        gathering = self._gatherings.get(name)
        if gathering and gathering.shares.keys() - wanted.keys():  # one has been replaced, or lost
            del self._gatherings[name]
        gathering = self._gatherings.setdefault(name, Gathering(self._cluster))
        if missing := wanted.keys() - gathering.shares.keys():
            for key in missing:
                await gathering.add(wanted[key])
            self._cluster.roster.changed.fire()  # to rule again, on what has been heard meanwhile
            return
        gathering.note(share.record.shares[0] for share in shares.values())
        if self._exchange.is_being_written(name):
            gathering.touch()
            return
        if gathering.due_at > time.monotonic():
            return
        if ruling.sure_at_ns and ruling.unconfirmed:
            quiet_seconds = time.monotonic() - gathering.changed_at
            if quiet_seconds > _TICK_SECONDS:  # all nodes hear each question
                self._exchange.ask(name, ruling.sure_at_ns)
            overdue_seconds = (self._exchange.now_ns() - ruling.sure_at_ns) / 1e9
            if min(quiet_seconds, overdue_seconds) < stall_seconds + _ANSWER_SECONDS:
                return
        await self._judge(own, shares, ruling, gathering)

    async def _judge(
        self, own: Record, shares: dict[str, Holding], ruling: joining.Ruling, gathering: Gathering
    ) -> None:
        """The verdict is on all the shares, though only those that belong together are read."""
        name, series, started = own.name, own.series, time.monotonic()
        top = self._ledger.disk.path / "staging" / "whole"
        tree = examination.tree_of(gathering, top, time.time_ns())
        checkpoint = spread_files.listed(tree, name)
        rank = order.just_after(share.record.rank for share in shares.values())
        trees = await examination.earlier_trees(self._cluster, series, rank)
        request = await self._verdicts.request(checkpoint, series, rank)
        ids = {node: share.record.shares[0] for node, share in shares.items()}
        exam = Examination(self._cluster, self._examiner, gathering, ids, tree, request)
        found = await exam.plan()
        if isinstance(found, Outcome) and found.report.status is Status.UNREADABLE:
            gathering.postpone(time.monotonic() + self._settings.scan_seconds)
            return
        first = found if isinstance(found, Outcome) else found.outcome
        lacks_files = _lacks_files(first, checkpoint)
        is_mixed = not ruling.may_join or (
            (lacks_files or first.is_open_ended) and bool(evidence.leftovers(ruling))
        )
        may_grow = (lacks_files or is_mixed) or (
            first.is_open_ended and self._has_silent_nodes(own, gathering)
        )
        if may_grow and self._puts_off(own, ruling, gathering):
            return
        async with self._examiner.space.staging(0) as (staging, no_room):
            if is_mixed:
                doubt = evidence.mixed_save(ruling, self._cluster.roster.last_addresses)
                outcome = examination.with_findings(first, [doubt], version=None)
            else:
                if not isinstance(found, Outcome):
                    found = await exam.finish(found, trees, staging, no_room)
                if _lacks_files(found, checkpoint) and self._puts_off(own, ruling, gathering):
                    return  # the last good save had more
                outcome = exam.with_nodes(found, series)
            if outcome.report.status is Status.UNREADABLE:
                gathering.postpone(time.monotonic() + self._settings.scan_seconds)
                return
            saved_at = max(share.record.report.saved_at or 0 for share in shares.values())
            record = records.record_of(
                outcome, checkpoint, rank, saved_at, source=Fate.SPREAD, is_foreign=True
            )
            record.series, record.shares = series, sorted(ids.values())
            last = max((share.record for share in shares.values()), key=lambda each: each.rank)
            authors.copy_author(last, record)
            is_staged = outcome.report.status in SERVABLE and not outcome.mirror_error
            if staged := staging if is_staged else None:
                record.pieces = [exam.piece_bytes.get(share, 0) for share in record.shares]
                record.content = await asyncio.to_thread(mirrors.read_content, staged)
                self._cluster.spread.renew(record.version)
            await self._verdicts.publish(record, outcome, staged, started=started)

    def _puts_off(self, own: Record, ruling: joining.Ruling, gathering: Gathering) -> bool:
        """A save that may yet grow has no verdict while more can come, or once it is deleted."""
        gathering.postpone(gathering.changed_at + max(self._settings.stall_seconds, _NEWS_SECONDS))
        if gathering.due_at > time.monotonic() or self._has_news(own, gathering):
            return True
        if is_deleted := any(share.deleted_ns for share in ruling.together):
            self._skip(own)
        return is_deleted

    def _has_news(self, own: Record, gathering: Gathering) -> bool:
        """While it was being examined, more may have come, or another node have taken over."""
        ids = {share.record.shares[0] for share in self._to_judge(own).values()}
        return ids != gathering.ids or self._exchange.is_being_written(own.name)

    def _skip(self, own: Record) -> None:
        """It was deleted before it was whole, which is no failure."""
        for record in self._ledger.catalog.by_name[own.name]:
            if record.is_open_share:
                self._ledger.set_assembled(record, True)
        self._verdicts.metrics.skipped(own.run)

    async def _offer_again(self) -> None:
        """A share is needed again when a node has lost its store, and the whole or a piece."""
        holdings, catalog = self._cluster.holdings, self._ledger.catalog
        others = holdings.catalog.mirrored()
        for other in [r for r in others if r.is_open_share and not share.replaces_another(r)]:
            own = catalog.latest(other.name)
            if (
                own
                and own.is_assembled
                and own.source is Fate.PRESENT
                and not ((whole := holdings.whole_of(own)) and holdings.catalog.is_mirrored(whole))
            ):
                seconds = abs((own.report.saved_at or 0) - (other.report.saved_at or 0))
                if seconds < self._settings.stall_seconds and own not in self._offered:
                    self._ledger.set_assembled(own, False, store=False)
                    await self._local_judge.rejudge(own)
                    self._offered.add(catalog.latest(other.name) or own)

    def _has_silent_nodes(self, own: Record, gathering: Gathering) -> bool:
        """Where nothing states the number of ranks, any node with its root may have more."""
        roster, nodes = self._cluster.roster, {node for node, _ in gathering.shares}
        saves = self._cluster.holdings.catalog.saves(own.series)
        before = next(
            (record for record in saves if record.is_good and record.rank < own.rank), None
        )
        is_short = before is None or len(nodes) < sum(map(bool, before.pieces or before.shares))
        return is_short and bool((roster.watchers(own.name) & roster.gatherers) - nodes)


def _lacks_files(outcome: Outcome, checkpoint: Checkpoint) -> bool:
    return (
        records.completeness_of(outcome, checkpoint, is_overwrite=False) is Completeness.INCOMPLETE
    )
