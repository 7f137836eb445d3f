"""The gatherer's side of judging shares where they lie. `jobs` has the steps."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckptd.cluster.cluster import Cluster
from ckptd.node_local import jobs
from ckptd.node_local.gathering import Gathering
from ckptd.series.order import Rank
from ckptd.series.series import FOLLOWED
from ckptd.store.mirrors import Origin
from ckptd.store.pieces import RemoteFile, Source, Tree
from ckptd.store.reading import Rotten
from ckptd.types.errors import CkptdError
from ckptd.types.report import SERVABLE, Finding, Severity, status_of
from ckptd.types.text import listing
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.verify.examine import Outcome, Request
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_NEW_SAVES

_METADATA = re.compile(r"\.[a-z_]*metadata")  # without it, no rank's file can be described


def tree_of(gathering: Gathering, top: Path, mtime_ns: int) -> Tree:
    """List a gathering's files as a tree. The nodes' clocks differ, so all get one time."""
    files = {
        path: RemoteFile(held.size_bytes, [Source(held.share.record.version, [held.address])])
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
            if record.version in local.manifest_only:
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
        size_bytes, reach = self._request.checkpoint.stamp.size_bytes, self._cluster.reach()
        opens = ((path, file.size_bytes) for path, file in self._tree.files.items())
        return await self._examiner.run_in_turn(
            AFTER_NEW_SAVES,
            size_bytes,
            "call",
            job,
            reach,
            *arguments,
            is_awaited=True,
            opens=opens,
        )

    async def plan(self) -> jobs.Plan | Outcome:
        found: jobs.Plan | Outcome = await self._run(jobs.plan, self._tree, self._request)
        return found

    async def finish(
        self, plan: jobs.Plan, earlier: Sequence[Tree], staging: Path | None, no_room: str | None
    ) -> Outcome:
        """Have each node read its files, and judge the whole.

        If it is servable and has no `mirror_error`, `staging` then holds its manifest.
        """
        origins = [o for node in self._gathering.lists if (o := self._origin(node, plan)).files]
        results = await asyncio.gather(
            *(self._ask(origin, plan) for origin in origins),
            return_exceptions=True,  # so that no node is asked again while it is still at work
        )
        answers, summaries = [], []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            answers.append(result[0])
            summaries.append(b"".join(part.summaries for part in result))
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
            why = f"on {origin.address}, {wire.unescape(answer.mirror_error)}"
            outcome = replace(outcome, mirror_error=why)
        self.piece_bytes = {
            self._ids[o.node]: a.size_bytes for o, a in zip(origins, answers, strict=True)
        }
        return _with_load_tests(outcome, answers)

    def with_nodes(self, outcome: Outcome, series: str) -> Outcome:
        """Add to the findings which node each file is from, and which have sent nothing."""
        cluster, gathering = self._cluster, self._gathering
        last_good = cluster.holdings.catalog.last_good(series)
        usual = {share.partition("/")[0] for share in last_good.shares} if last_good else set()
        absent = usual - {node for node, _ in gathering.shares}
        silent = sorted(cluster.roster.last_addresses.get(node, node) for node in absent)
        findings = list(gathering.clashes)
        for item in outcome.report.findings:
            if item.code == "missing_file":
                remark = f" No share has come from {listing(silent)}." if silent else ""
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

    async def _ask(self, origin: Origin, plan: jobs.Plan) -> list[pb.ExamineResponse]:
        """Have a node make its piece: from its own files alone if it can, else from the whole."""
        whole, own = self._gathering.files, self._gathering.lists[origin.node]
        metadata = [p for p in plan.fingerprints if _METADATA.fullmatch(posixpath.basename(p))]
        read = {path: whole[path] for path in metadata} | {path: own[path] for path in origin.files}
        for opened in (read, whole | read):
            request = pb.ExamineRequest(
                name=wire.escape(self._request.checkpoint.name),
                shares=sorted(self._ids.values()),
                share=self._ids[origin.node],
                is_mirrored=plan.outcome.report.status in SERVABLE,
            )
            for path, held in opened.items():
                request.files.add(
                    path=wire.escape(path),
                    size_bytes=held.size_bytes,
                    version=held.share.record.version,
                    node=held.share.node,
                    fingerprint=plan.fingerprints[path] if path in read else "",
                )
            parts = self._cluster.peers.forward([origin.address], "Shares/Examine", request)
            if answers := [pb.ExamineResponse.FromString(part) async for part in parts]:
                return answers
        raise CkptdError(f"{origin.address} reads its files otherwise. Give all nodes one release.")


def _with_load_tests(outcome: Outcome, answers: Sequence[pb.ExamineResponse]) -> Outcome:
    told = (item for answer in answers for item in wire.decode_report(answer.load_test).findings)
    unique = {(item.code, item.file): item for item in told}
    findings = [*outcome.report.findings, *unique.values()]
    findings.sort(key=lambda item: item.code != "load_failed")
    is_loaded = bool(outcome.to_load) and all(answer.is_loaded for answer in answers)
    checks = [*outcome.report.checks, "load"] if is_loaded else outcome.report.checks
    return with_findings(outcome, findings, checks=checks)


def with_findings(outcome: Outcome, findings: list[Finding], **changes: Any) -> Outcome:
    report = replace(outcome.report, status=status_of(findings), findings=findings, **changes)
    return replace(outcome, report=report)
