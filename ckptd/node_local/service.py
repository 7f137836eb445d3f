"""What the other nodes ask of this one about its shares: the calls of `ckptd.v1.Shares`."""

import asyncio
import json
import logging
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from ckptd.cluster.cluster import Cluster
from ckptd.node_local import jobs
from ckptd.server.calls import Context, in_parts, text
from ckptd.store import mirrors, pieces
from ckptd.store.pieces import RemoteFile, Source, Tree
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.report import Report, Status
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import BadRequest
from ckptd.verify.examine import Outcome
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import NEW_SAVE

_VERSION = re.compile(r"[0-9a-f]{40}")
_NEWS_SECONDS = 5  # for word of a verdict to come through etcd

log = logging.getLogger(__name__)


@dataclass(eq=False)
class SharesService:
    """Answers for this node's shares and pieces, and keeps no state. Event loop only."""

    _cluster: Cluster
    _examiner: Examiner

    async def Examine(
        self, request: pb.ExamineRequest, context: Context
    ) -> AsyncIterator[pb.ExamineResponse]:
        """Make the pass over this node's files, keep them as its piece, and load-test that."""
        cluster, examiner, name = self._cluster, self._examiner, text(request.name)
        ledger, space, tree = cluster.ledger, examiner.space, self._tree_of(request)
        known = (h.record for h in cluster.holdings.named(name))
        share = next((r for r in known if r.is_open_share and r.shares == [request.share]), None)
        version = pieces.versions(name, list(request.shares)).get(request.share)
        if not (share and version and cluster.node in cluster.roster.gatherers):
            raise NoMatch(f"This node no longer knows that share of {name}.")
        fingerprints = {text(f.path): f.fingerprint for f in request.files if f.fingerprint}
        size_bytes = sum(tree.files[path].size_bytes for path in fingerprints)
        others = [ledger.disk.mirror(share.version), *space.link_candidates(share.run)]
        async with space.staging(size_bytes if request.is_mirrored else 0) as (staging, no_room):
            into = staging if request.is_mirrored else None
            job = "call", jobs.make_piece, cluster.reach(), tree, name, fingerprints, into, others
            opens = ((path, file.size_bytes) for path, file in tree.files.items())
            made = await examiner.run_in_turn(
                (NEW_SAVE,), size_bytes, *job, is_awaited=True, opens=opens
            )
            if made is None:
                return
            staged, error = staging if made.is_staged else None, no_room or made.mirror_error
            blank = Outcome(Report(status=Status.VALID), mirror_error=error, to_load=made.to_load)
            loaded = (await examiner.load_test(blank, staged)).report
            piece = pieces.record_of(pieces.Piece(request.share, version, size_bytes), share)
            if staged:
                await self._make_way(piece, staged)
                ledger.leases.renew_briefly(version)
                error = await ledger.publish(piece, staged)
        yield pb.ExamineResponse(
            size_bytes=ledger.catalog.mirror_bytes.get(version, 0),
            mirror_error=wire.escape(error or ""),
            load_test=wire.encode_report(loaded),
            is_loaded="load" in loaded.checks or not made.to_load,
        )
        for part in in_parts(json.dumps(made.files).encode()):
            yield pb.ExamineResponse(summaries=part)

    def _tree_of(self, request: pb.ExamineRequest) -> Tree:
        files = {}
        for file in request.files:
            path, addresses = text(file.path), self._cluster.roster.addresses_of([file.node])
            if not _VERSION.fullmatch(file.version) or {"", ".", ".."} & set(path.split("/")):
                raise BadRequest("The request names a file that no share can have.")
            files[path] = RemoteFile(file.size_bytes, [Source(file.version, addresses)])
        return Tree(str(self._cluster.ledger.disk.path / "staging/whole"), time.time_ns(), files)

    async def _make_way(self, piece: Record, staged: Path) -> None:
        """Withdraw the piece of an earlier try that gave no verdict, if it has other files."""
        ledger = self._cluster.ledger
        if not ledger.catalog.is_mirrored(piece):
            return
        old = await asyncio.to_thread(mirrors.read_content, ledger.disk.mirror(piece.version))
        if old != await asyncio.to_thread(mirrors.read_content, staged):
            wholes = (h.record for h in self._cluster.holdings.named(piece.name))
            if any(each.version == piece.version for whole in wholes for each in pieces.of(whole)):
                raise CkptdError(f"That share of {piece.name} is part of a whole already.")
            await ledger.condemn(piece.version)

    async def Upload(self, request: pb.UploadRequest, context: Context) -> pb.UploadResponse:
        """Send a piece to the object store, if this node knows it to be of a valid save."""
        ledger, uploads, name = self._cluster.ledger, self._cluster.uploads, text(request.name)
        local, url, paths = ledger.catalog, text(request.remote), set(map(text, request.paths))
        await ledger.published.until(lambda: local.find(name, request.version), _NEWS_SECONDS)
        whole = local.find(name, request.version)
        held = [r.version for r in pieces.held(local, whole)] if whole and whole.is_good else []
        if not (whole and request.piece in held and uploads and url == uploads.bucket.url):
            raise NoMatch("This node has no such share, or has another object store.")
        try:
            mirror = await asyncio.to_thread(Mirror, ledger.disk.mirror(request.piece))
            await asyncio.to_thread(uploads.bucket.upload_files, whole, mirror, paths)
        except (Rotten, OSError) as error:
            raise NoMatch(f"This node cannot send its share: {reason(error)}.") from None
        log.info("A share of %s@%s is in %s.", name, whole.version[:12], url)
        return pb.UploadResponse()

    async def Map(self, request: pb.MapRequest, context: Context) -> AsyncIterator[pb.MapResponse]:
        for node, address, files, others in await self._cluster.spread.own_map(request.version):
            own, shadowed = map(wire.escape, files), map(wire.escape, others)
            yield pb.MapResponse(node=node, address=address, files=own, others=shadowed)
