"""--node-local: putting the nodes' shares of a checkpoint together, and judging the whole.

Of the nodes that hold a share, one gathers the others' and judges them as one directory. A share
that has gone into a sound whole is closed, so it can never be joined to a later save's shares.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakSet

from blake3 import blake3

from ckptd.client import writing
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.copies import in_order_for
from ckptd.cluster.holdings import Holding
from ckptd.daemon.settings import Settings
from ckptd.judge.judge import look_of
from ckptd.judge.publisher import Publisher
from ckptd.judge.tracker import Tracker
from ckptd.layouts import membership, names
from ckptd.layouts.survey import Surveyor
from ckptd.node_local.shares import of_the_newest_save
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import CkptdError, reason
from ckptd.types.findings import allowances_for, finding
from ckptd.types.report import SERVABLE, Finding, Severity, Status, status_of
from ckptd.types.text import listing
from ckptd.verify.examine import Outcome, Request
from ckptd.verify.history import Earlier
from ckptd.watch.timing import Look
from ckptd.workers.examiner import Examiner

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass
class _Gathering:
    directory: Path
    shares: dict[tuple[str, str], Holding] = field(default_factory=dict)  # by node and version
    files: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # the address, and digests
    clashes: list[Finding] = field(default_factory=list)
    due_at: float = 0
    changed_at: float = 0


def _writing_key(node: str, name: str) -> str:
    return f"writing/{node}/{blake3(os.fsencode(name)).hexdigest(12)}"


class Assembler:
    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        examiner: Examiner,
        publisher: Publisher,
        mirror_now: Callable[[Record], Awaitable[None]],
    ) -> None:
        self._settings, self._cluster, self._ledger = settings, cluster, cluster.ledger
        self._examiner, self._publisher = examiner, publisher
        self._mirror_now = mirror_now
        self._offered: WeakSet[Record] = WeakSet()
        self._gatherings: dict[str, _Gathering] = {}  # by name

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
                share.is_assembled = True
                self._ledger.amend(share)
        return sorted((s for s in shares if not s.is_assembled), key=lambda s: s.rank, reverse=True)

    def is_awaited(self) -> bool:
        return any(self._cluster.holdings.whole_of(share) is None for share in self.open_shares())

    async def tell_of_writes(self, tracker: Tracker, progressed: Broadcast) -> None:
        """A share that is still being written is not missing, however slow it is."""
        member, told = self._cluster.member, set[str]()
        assert member
        while True:
            change = progressed.next
            awake = (p.checkpoint for p in tracker.awake() if not p.is_recheck)
            keys = {_writing_key(self._cluster.node, c.name) for c in awake if c.is_directory}
            for key in keys ^ told:
                member.want(key, b"1" if key in keys else None)
            told = keys
            await change.wait()

    def _is_being_written(self, name: str) -> bool:
        member = self._cluster.member
        return bool(
            member and any(_writing_key(n, name) in member.entries for n in self._cluster.gatherers)
        )

    async def run(self) -> None:
        while True:
            change = self._cluster.changed.next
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
            self._gatherings[name] = _Gathering(
                await asyncio.to_thread(self._ledger.disk.new_staging)
            )
        gathering = self._gatherings[name]
        for key in wanted.keys() - gathering.shares.keys():
            if wanted[key].size_bytes is not None:
                await self._gather(gathering, wanted[key])
            gathering.shares[key] = wanted[key]
            gathering.due_at = gathering.changed_at = time.monotonic()
        if gathering.due_at <= time.monotonic() and not self._is_being_written(name):
            await self._judge(name, gathering)

    async def _gather(self, gathering: _Gathering, share: Holding) -> None:
        version, members = share.record.version, self._cluster.members
        if share.node not in members:
            raise CkptdError("one of its nodes has left.")
        address = members[share.node].address
        async with self._examiner.space.staging(share.size_bytes or 0) as (scratch, why_not):
            if scratch is None:
                raise CkptdError(f"{why_not}.")
            files = await asyncio.to_thread(
                self._copy, version, address, scratch, gathering.directory
            )
        for path, digests in files.items():
            first, same = gathering.files.setdefault(path, (address, digests))
            if same != digests and membership.looks_like_weights(path) and "args" not in path:
                message = f"{first} and {address} each have a {path}, and they differ."
                clash = finding("mixed_save", message, severity=Severity.INVALID)
                gathering.clashes.append(replace(clash, file=path))

    def _copy(self, version: str, address: str, scratch: Path, top: Path) -> dict[str, bytes]:
        with contextlib.ExitStack() as stack:
            found = self._cluster.pulls.describe(version, [address], [], stack)
            found.local_path = str(self._ledger.disk.mirror(version) / "files")
            writing.fill(scratch, found, found.manifest.chunks, lambda chunk: None)
        digests: dict[int, bytes] = defaultdict(bytes)
        for chunk in found.manifest.chunks:
            digests[chunk.file] = blake3(digests[chunk.file] + chunk.digest).digest()
        for file in found.manifest.files:
            if not (target := top / "files" / file.path).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                os.rename(scratch / file.path, target)
                os.utime(target, (0, top.stat().st_mtime))  # the nodes' clocks say nothing
        return {file.path: digests[index] for index, file in enumerate(found.manifest.files)}

    async def _judge(self, name: str, gathering: _Gathering) -> None:
        started, catalog = time.monotonic(), self._ledger.catalog
        shares = [share.record for share in gathering.shares.values()]
        checkpoint = await asyncio.to_thread(
            Surveyor().at, str(gathering.directory / "files"), copy_of=name
        )
        assert checkpoint
        rank, series = max(share.rank for share in shares), names.series_of(name)
        rank = rank._replace(mtime_ns=rank.mtime_ns + 1)
        before = next(
            (
                r
                for r in catalog.by_series[series]
                if r.is_good and catalog.is_mirrored(r) and r.rank < rank
            ),
            None,
        )
        best = self._ledger.policy.rule_for(name).keep_best
        request = Request(
            checkpoint=checkpoint,
            versioned=True,
            score_key=best.key if best else None,
            earlier=[
                Earlier(str(self._ledger.disk.mirror_of(before)), before.name, before.is_disowned)
            ]
            if before
            else [],
            allowances=allowances_for(names.run_of(name), self._settings.allowances),
        )
        async with (
            self._examiner.pool.turn((1, 0)) as worker,
            self._examiner.examine(worker, request) as (outcome, staged),
        ):
            if outcome is None or outcome.report.status is Status.UNREADABLE:
                gathering.due_at = time.monotonic() + self._settings.scan_seconds
                return
            gathering.due_at = gathering.changed_at + self._settings.stall_seconds
            may_grow = look_of(outcome, checkpoint, is_overwrite=False) is Look.INCOMPLETE or (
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
            record = Record(
                replace(outcome.report, path=None, name=name, saved_at=saved_at),
                rank,
                checkpoint.stamp,
                outcome.tensor_names_digest,
                is_directory=True,
                source=Fate.SPREAD,
                scores=outcome.scores,
                is_foreign=True,
                shares=sorted({share.shares[0] for share in shares}),
            )
            await self._publisher.publish(
                record, staged, outcome.mirror_error, started=started, is_news=True, counts=True
            )

    def _skip(self, name: str) -> None:
        """It was deleted before it was whole, which is no failure."""
        for record in self._ledger.catalog.by_name[name]:
            if record.is_open_share:
                record.is_assembled = True
                self._ledger.amend(record)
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
                    own.is_assembled = False
                    await self._mirror_now(own)
                    self._offered.add(catalog.latest(other.name) or own)

    def _has_silent_nodes(self, name: str, gathering: _Gathering) -> bool:
        """Where nothing states the number of ranks, any node with its root may have more."""
        root, members = name.partition("/")[0], self._cluster.members
        watchers = {node for node in self._cluster.gatherers if root in members[node].roots}
        return bool(watchers - {node for node, _ in gathering.shares})

    def _with_nodes(self, outcome: Outcome, series: str, gathering: _Gathering) -> Outcome:
        cluster, findings = self._cluster, list(gathering.clashes)
        last_good = cluster.holdings.catalog.last_good(series)
        usual = {share.partition("/")[0] for share in last_good.shares} if last_good else set()
        absent = usual - {node for node, _ in gathering.shares}
        silent = sorted(cluster.last_addresses.get(node, node) for node in absent)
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
