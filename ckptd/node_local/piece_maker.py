"""A node's part in judging a whole: the pass over its own files, their piece and its load test."""

from __future__ import annotations

import asyncio
import json
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.cluster.cluster import Cluster
from ckptd.cluster.piece_reader import Remote, Source, Tree
from ckptd.node_local import jobs
from ckptd.store import mirrors, pieces
from ckptd.store.record import Record
from ckptd.system.process import WorkerFailed
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.report import Report, Status
from ckptd.v1.status import BadRequest
from ckptd.verify.examine import Outcome
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import NEW_SAVE

_VERSION = re.compile(r"[0-9a-f]{40}")


class Order(NamedTuple):
    """What a gatherer asks of one node. It names no address, so only members are ever called."""

    name: str
    shares: list[str]  # of the whole
    share: str
    files: dict[str, tuple[int, str, str]]  # to open: the size, and a share's version and node
    fingerprints: dict[str, str]  # of those to read
    is_mirrored: bool

    @classmethod
    def parse(cls, content: Any) -> Order:
        order = cls(*content)
        for path, (_, version, _) in order.files.items():
            if not _VERSION.fullmatch(version) or {"", ".", ".."} & set(path.split("/")):
                raise BadRequest("The order names a file that no share can have.")
        return order


class Answer(NamedTuple):
    """It travels as a line of JSON, followed by the files' summaries."""

    size_bytes: int  # of the piece; 0 if there is none
    mirror_error: str | None
    findings: list[dict[str, Any]]  # of the load test
    is_loaded: bool  # that test has run to its end, or had nothing to load


@dataclass(eq=False)
class PieceMaker:
    """Keeps no state. Event loop only."""

    _cluster: Cluster
    _examiner: Examiner

    async def __call__(self, content: Any) -> bytes:
        """Empty if the order must name more of the checkpoint's files."""
        order, cluster, examiner = Order.parse(content), self._cluster, self._examiner
        ledger, space = cluster.ledger, examiner.space
        known = (h.record for h in cluster.holdings.named(order.name))
        share = next((r for r in known if r.is_open_share and r.shares == [order.share]), None)
        if share is None:
            raise NoMatch(f"This node no longer knows that share of {order.name}.")
        remotes = {
            path: Remote(size_bytes, [Source(version, cluster.spread.addresses([node]))])
            for path, (size_bytes, version, node) in order.files.items()
        }
        tree = Tree(str(ledger.disk.path / "staging" / "whole"), time.time_ns(), remotes)
        size_bytes = sum(remotes[path].size_bytes for path in order.fingerprints)
        others = [ledger.disk.mirror(share.version), *space.twins_for(share.run)]
        async with space.staging(size_bytes * order.is_mirrored) as (staging, no_room):
            into = staging if order.is_mirrored else None
            arguments = cluster.spread.reach(), tree, order.name, order.fingerprints, into, others
            try:
                async with examiner.pool.turn((NEW_SAVE,)) as worker:
                    made: jobs.Made | None = await examiner.run(
                        worker, size_bytes, "call", jobs.make_piece, *arguments, is_awaited=True
                    )
            except WorkerFailed as failure:
                raise CkptdError(f"The checking worker {failure}.") from None
            if made is None:
                return b""
            staged, error = staging if made.is_staged else None, no_room or made.mirror_error
            blank = Outcome(Report(status=Status.VALID), mirror_error=error, to_load=made.to_load)
            loaded = (await examiner.load_test(blank, staged)).report
            version = pieces.versions(order.name, order.shares)[order.share]
            piece = pieces.record_of(pieces.Piece(order.share, version, size_bytes), share)
            if staged:
                await self._make_way(piece, staged)
                ledger.leases.renew_briefly(piece.version)
                error = await ledger.publish(piece, staged)
        answer = Answer(
            ledger.catalog.mirror_bytes.get(piece.version, 0),
            error,
            list(map(asdict, loaded.findings)),
            "load" in loaded.checks or not made.to_load,
        )
        return json.dumps(answer).encode() + b"\n" + json.dumps(made.files).encode()

    async def _make_way(self, piece: Record, staged: Path) -> None:
        """An earlier try, which gave no verdict, may have taken other files from this node."""
        ledger = self._cluster.ledger
        if not ledger.catalog.is_mirrored(piece):
            return
        old = await asyncio.to_thread(mirrors.read_content, ledger.disk.mirror(piece.version))
        if old != await asyncio.to_thread(mirrors.read_content, staged):
            wholes = (h.record for h in self._cluster.holdings.named(piece.name))
            if any(each.version == piece.version for whole in wholes for each in pieces.of(whole)):
                raise CkptdError(f"That share of {piece.name} is part of a whole already.")
            await ledger.condemn(piece.version)
