"""The gatherer's side of judging shares where they lie. `jobs` has the steps."""

from __future__ import annotations

import asyncio
import contextlib
import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckptd.cluster.cluster import Cluster
from ckptd.cluster.piece_reader import Remote, Source, Tree
from ckptd.node_local import jobs
from ckptd.node_local.gathering import Gathering
from ckptd.node_local.piece_maker import Answer, Order, PieceMaker
from ckptd.series.order import Rank
from ckptd.series.series import FOLLOWED
from ckptd.store.pieces import Origin
from ckptd.store.reading import Rotten
from ckptd.system.process import WorkerFailed
from ckptd.types.errors import CkptdError
from ckptd.types.report import SERVABLE, Finding, Severity, status_of
from ckptd.types.text import listing
from ckptd.verify.examine import Outcome, Request
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_NEW_SAVES

_METADATA = re.compile(r"\.[a-z_]*metadata")  # without it, no rank's file can be described


def tree_of(gathering: Gathering, top: Path, mtime_ns: int) -> Tree:
    """The nodes' clocks say nothing, so the files have one time."""
    files = {
        path: Remote(held.size_bytes, [Source(held.share.record.version, [held.address])])
        for path, held in gathering.files.items()
    }
    return Tree(str(top), mtime_ns, files)


async def earlier_trees(cluster: Cluster, series: str, rank: Rank) -> list[Tree]:
    """Make the last good saves readable from this node, and list the files of the spread ones."""
    local, everywhere = cluster.ledger.catalog, cluster.holdings.catalog
    good = [r for r in everywhere.by_series[series] if r.is_good and r.rank < rank]
    good = [record for record in good if everywhere.is_mirrored(record)]
    if good and not local.is_mirrored(good[0]) and cluster.spread.keepers(good[0].version):
        with contextlib.suppress(CkptdError):  # another node gathered it
            await cluster.pulls.pull_manifest(good[0])
    held, trees = list(filter(local.is_mirrored, good)), []
    for record in held[:FOLLOWED]:
        with contextlib.suppress(Rotten):
            if cluster.is_spread(record.version):
                trees.append(await cluster.spread.tree(record.version))
    return trees


@dataclass(eq=False)
class Examination:
    """Of one state of a gathering. Event loop only. Any step may raise `CkptdError`."""

    _cluster: Cluster
    _examiner: Examiner
    _gathering: Gathering
    _ids: dict[str, str]  # of each node's share
    _tree: Tree
    _request: Request

    def __post_init__(self) -> None:
        self.piece_bytes: dict[str, int] = {}  # by share

    async def _run(self, job: Any, *arguments: Any) -> Any:
        size_bytes, reach = self._request.checkpoint.stamp.size_bytes, self._cluster.spread.reach()
        try:
            async with self._examiner.pool.turn(AFTER_NEW_SAVES) as worker:
                return await self._examiner.run(
                    worker, size_bytes, "call", job, reach, *arguments, is_awaited=True
                )
        except WorkerFailed as failure:
            raise CkptdError(f"The checking worker {failure}.") from None

    async def plan(self) -> jobs.Plan | Outcome:
        found: jobs.Plan | Outcome = await self._run(jobs.plan, self._tree, self._request)
        return found

    async def finish(
        self, plan: jobs.Plan, earlier: Sequence[Tree], staging: Path | None, no_room: str | None
    ) -> Outcome:
        """If it is servable and has no `mirror_error`, `staging` holds its spread mirror."""
        origins = [o for node in self._gathering.lists if (o := self._origin(node, plan)).files]
        results = await asyncio.gather(
            *(self._ask(origin, plan) for origin in origins),
            return_exceptions=True,  # so that no node is asked again while it is still at work
        )
        answers, summaries = [], []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            head, _, rest = result.partition(b"\n")
            answers.append(Answer(*json.loads(head)))
            summaries.append(rest)
        lacking = [(o, a) for o, a in zip(origins, answers, strict=True) if not a.size_bytes]
        into = None if lacking else staging
        trees = [self._tree, *earlier]
        outcome: Outcome = await self._run(
            jobs.conclude, trees, self._request, summaries, origins, into
        )
        if outcome.report.status not in SERVABLE:
            return outcome
        outcome = replace(outcome, mirror_error=outcome.mirror_error or no_room)
        if lacking:
            origin, answer = lacking[0]
            outcome = replace(outcome, mirror_error=f"on {origin.address}, {answer.mirror_error}")
        self.piece_bytes = {
            self._ids[o.node]: a.size_bytes for o, a in zip(origins, answers, strict=True)
        }
        return _with_load_tests(outcome, answers)

    def with_nodes(self, outcome: Outcome, series: str) -> Outcome:
        """Its findings say which node each file is from, and which have sent nothing."""
        cluster, gathering = self._cluster, self._gathering
        last_good = cluster.holdings.catalog.last_good(series)
        usual = {share.partition("/")[0] for share in last_good.shares} if last_good else set()
        absent = usual - {node for node, _ in gathering.shares}
        silent = sorted(cluster.roster.last_addresses.get(node, node) for node in absent)
        findings = list(gathering.clashes)
        for item in outcome.report.findings:
            if item.code == "missing_file":
                remark = f" No share has come from {listing(silent)}." * bool(silent)
                hint = "No node has it. Look at that rank's log, and at its node's ckptd."
                item = replace(item, message=item.message + remark, hint=hint)
            elif item.file in gathering.files and item.severity is not Severity.NOTE:
                remark = f" The file is from {gathering.files[item.file].address}."
                item = replace(item, message=item.message + remark)
            findings.append(item)
        return with_findings(outcome, findings)

    def _origin(self, node: str, plan: jobs.Plan) -> Origin:
        own, whole = self._gathering.lists[node], self._gathering.files
        paths = [path for path in own if path in plan.fingerprints]
        same = {path for path in paths if own[path].digest == whole[path].digest}
        address = self._cluster.roster.last_addresses[node]
        return Origin(node, address, sorted(same), sorted(set(paths) - same))

    async def _ask(self, origin: Origin, plan: jobs.Plan) -> bytes:
        """Have a node make its piece: from its own files alone if it can, else from the whole."""
        cluster, whole = self._cluster, self._gathering.files
        metadata = [p for p in plan.fingerprints if _METADATA.fullmatch(posixpath.basename(p))]
        for opened in ([*metadata, *origin.files], whole):
            order = self._order(origin, plan, opened, [*metadata, *origin.files])
            if origin.node == cluster.node:
                data = await PieceMaker(cluster, self._examiner)(order)
            else:
                data = await cluster.spread.ask([origin.address], "Examine", order)
            if data:
                return data
        raise CkptdError(f"{origin.address} reads its files otherwise. Give all nodes one release.")

    def _order(
        self, origin: Origin, plan: jobs.Plan, opened: Iterable[str], read: list[str]
    ) -> Order:
        own = {path: self._gathering.lists[origin.node][path] for path in origin.files}
        held = {path: own.get(path) or self._gathering.files[path] for path in opened}
        return Order(
            self._request.checkpoint.name,
            sorted(self._ids.values()),
            self._ids[origin.node],
            {p: (h.size_bytes, h.share.record.version, h.share.node) for p, h in held.items()},
            {path: plan.fingerprints[path] for path in read},
            plan.outcome.report.status in SERVABLE,
        )


def _with_load_tests(outcome: Outcome, answers: Sequence[Answer]) -> Outcome:
    told = (Finding(**item) for answer in answers for item in answer.findings)
    unique = {(f.code, f.file): replace(f, severity=Severity(f.severity)) for f in told}
    findings = [*outcome.report.findings, *unique.values()]
    findings.sort(key=lambda item: item.code != "load_failed")
    is_loaded = bool(outcome.to_load) and all(answer.is_loaded for answer in answers)
    checks = outcome.report.checks + ["load"] * is_loaded
    return with_findings(outcome, findings, checks=checks)


def with_findings(outcome: Outcome, findings: list[Finding], **changes: Any) -> Outcome:
    report = replace(outcome.report, status=status_of(findings), findings=findings, **changes)
    return replace(outcome, report=report)
