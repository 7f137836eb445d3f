"""Where the pieces of a spread checkpoint are, and whether they all still are.

No piece is announced, or etcd's traffic would grow with the square of the nodes. The members form
a ring for each series, and a piece belongs on its own node and on those that follow it.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.cluster.holdings import Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.roster import Roster, in_order_for
from ckptd.store import mirrors, pieces
from ckptd.store.ledger import Ledger
from ckptd.store.mirrors import Origin
from ckptd.store.pieces import Piece, RemoteFile, Source, Tree
from ckptd.store.reading import Rotten
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import Backoff, SingleFlight, until_set
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_FURTHER_NODES = 8  # are asked too, since members that have joined may have moved a piece's places
_MOST_CALLS = 32
_ANSWER_SECONDS = 10
_FRESH_SECONDS = 2  # the nodes of a job that resumes all ask at once
_AUDIT_SECONDS = 60  # a full store may have dropped a piece, which no event tells
_REPLICAS_SECONDS = 10  # for which a manifest's replica waits for those of its pieces

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Spread:
    """Owns `Holdings.broken`, and when each version was last looked for. Event loop only."""

    _ledger: Ledger
    _holdings: Holdings
    _roster: Roster
    _peers: Peers

    def __post_init__(self) -> None:
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._audits = SingleFlight()
        self._audited_at: dict[str, float] = {}
        self._doubted = set(self._ledger.catalog.manifest_only)  # each until its next audit

    def keepers(self, version: str) -> list[str]:
        """List the members that have only a version's manifest."""
        holdings = self._holdings.of(version)
        return [h.node for h in holdings if h.is_manifest_only and h.node in self._roster.members]

    def wholes(self) -> list[Record]:
        """List the spread versions that any node can serve."""
        return [record for record in self._holdings.catalog.mirrored() if record.pieces]

    def places(self, whole: Record, further: int = 0) -> dict[Piece, list[str]]:
        """Return the members that should hold each piece, and `further` more after them."""
        own, members = pieces.of(whole), self._roster.members
        ring = in_order_for(whole.series, members.keys() | {piece.node for piece in own})
        live = [node for node in ring if node in members]
        count = min(self._holdings.replicas(whole.version) + further, len(live))
        starts, passed = {}, 0
        for node in ring:
            starts[node], passed = passed, passed + (node in members)
        return {p: [live[(starts[p.node] + n) % len(live)] for n in range(count)] for p in own}

    def sources(self, whole: Record) -> dict[Piece, Source]:
        """Say where to ask for each piece: its places, then the nodes that have the manifest."""
        keepers = self.keepers(whole.version)
        return {
            piece: Source(piece.version, self._roster.addresses_of([*nodes, *keepers]))
            for piece, nodes in self.places(whole, _FURTHER_NODES).items()
        }

    async def tree(self, version: str) -> Tree:
        """List the files of a manifest-only mirror here, with their sources. Raises `Rotten`."""
        directory, records = self._ledger.disk.mirror(version), self._records(version)
        by_node: dict[str, list[Source]] = defaultdict(list)
        for record in records:
            for piece, source in self.sources(record).items():
                by_node[piece.node].append(source)
        mtime_ns = max((record.stamp.mtime_ns for record in records), default=0)
        return await asyncio.to_thread(_tree, directory, mtime_ns, by_node)

    def _records(self, version: str) -> list[Record]:
        known = (
            self._ledger.catalog.by_version[version] + self._holdings.catalog.by_version[version]
        )
        return list({(r.name, *r.shares): r for r in known if r.pieces}.values())

    async def has(self, addresses: Sequence[str], version: str) -> bool:
        request = pb.ResolveRequest(version=version, omit_chunks=True)
        for address in addresses:
            with contextlib.suppress(CkptdError, TimeoutError):
                async with self._calls, asyncio.timeout(_ANSWER_SECONDS):
                    pages = self._peers.forward([address], "Resolve", request, is_copying=True)
                    return bool([page async for page in pages])
        return False

    async def is_whole(self, version: str) -> bool:
        """Ask for each piece of a manifest here. While one is nowhere, it counts as no mirror."""
        if time.monotonic() > self._audited_at.get(version, 0) + _FRESH_SECONDS:
            await self._audits.run(version, lambda: self._audit(version))
        return version not in self._holdings.broken

    def doubt(self, version: str) -> None:
        """Ask again for the pieces of a manifest here, since a mark may have made it the best."""
        if version in self._ledger.catalog.manifest_only:
            self._doubted.add(version)
            self._audited_at.pop(version, None)

    def is_in_doubt(self, version: str) -> bool:
        is_here = version in self._ledger.catalog.manifest_only
        return is_here and (version in self._doubted or version in self._holdings.broken)

    async def _audit(self, version: str) -> None:
        records, local, is_whole = self._records(version), self._ledger.catalog, False
        for record in records:
            sources = self.sources(record).values()
            elsewhere = [s for s in sources if s.version not in local.mirror_bytes]
            is_whole = is_whole or all(
                await asyncio.gather(*(self.has(s.addresses, s.version) for s in elsewhere))
            )
        self._audited_at = {v: at for v, at in self._audited_at.items() if v in local.manifest_only}
        self._audited_at[version] = time.monotonic()
        was_in_doubt = self.is_in_doubt(version)
        self._doubted = (self._doubted & local.manifest_only) - {version}
        if version not in local.manifest_only:  # retention has removed it meanwhile
            return
        if records and is_whole == (version in self._holdings.broken):
            self._holdings.broken ^= {version}
            if not is_whole and any(record.is_good for record in records):
                log.warning(
                    "No node has one of the shares of %s, so it is not served.", records[0].name
                )
        if was_in_doubt or not is_whole:
            for series in {record.series for record in records}:
                self._ledger.others.series_changed(series)
                self._ledger.review(series)

    def renew(self, version: str) -> None:
        """Forget the last audit of a version that has just been put together, or copied."""
        self._holdings.broken.discard(version)
        self._audited_at.pop(version, None)

    async def keep_auditing(self) -> None:
        """Ask for the pieces of each manifest here when the members change, and now and then."""
        members, due_at, local = set[str](), 0.0, self._ledger.catalog
        while True:
            change = self._roster.changed.next
            is_due = members != self._roster.members.keys() or time.monotonic() > due_at
            if is_due and self._roster.is_connected():
                members = set(self._roster.members)
                for version in list(local.manifest_only):
                    await self.is_whole(version)
                is_sound = local.manifest_only.isdisjoint(self._holdings.broken)
                due_at = time.monotonic() + _AUDIT_SECONDS / (1 if is_sound else 10)
            for version in self._doubted & local.manifest_only:
                if self._roster.is_connected():
                    await self.is_whole(version)
            await until_set(change, max(_FRESH_SECONDS, due_at - time.monotonic()))

    async def until_replicated(self, whole: Record) -> None:
        """Wait until each piece is in all its places. Raises `CkptdError` if that takes long."""
        give_up_at, backoff = time.monotonic() + _REPLICAS_SECONDS, Backoff(0.1, 1)
        confirmed = set[tuple[str, str]]()

        async def confirm(node: str, version: str) -> None:
            if await self.has(self._roster.addresses_of([node]), version):
                confirmed.add((node, version))

        while True:
            due = {(n, p.version) for p, nodes in self.places(whole).items() for n in nodes}
            await asyncio.gather(*(confirm(node, version) for node, version in due - confirmed))
            if due <= confirmed:
                return
            if time.monotonic() > give_up_at:
                raise CkptdError("Its shares do not have their replicas yet.")
            await asyncio.sleep(backoff.failed())

    async def keep_stand_ins(self) -> None:
        """Give each piece here an up-to-date record of its whole, by which retention goes."""
        local = self._ledger.catalog
        while True:
            change = self._roster.changed.next
            for whole in self.wholes():
                own = local.find(whole.name, whole.version)
                is_outdated = own and own.shares != whole.shares and own.is_foreign
                if is_outdated or (own is None and pieces.held(local, whole)):
                    stand_in = replace(whole, source=Fate.ELSEWHERE, is_foreign=True)
                    await self._ledger.publish(stand_in, None)
            await change.wait()

    async def own_map(self, version: str) -> list[Origin]:
        """Read which node had which files of a version, from its mirror here."""
        if version in self._ledger.catalog.mirror_bytes:
            with contextlib.suppress(OSError, ValueError):
                return await asyncio.to_thread(mirrors.read_map, self._ledger.disk.mirror(version))
        raise NoMatch("No node knows which files each node had of that version. Use --rank.")

    async def map_of(self, version: str) -> list[Origin]:
        """Get a version's map, from another node if it is not here."""
        with contextlib.suppress(NoMatch):
            return await self.own_map(version)
        holders = [h.node for h in self._holdings.of(version) if h.size_bytes is not None]
        addresses = self._roster.addresses_of([*self.keepers(version), *holders])
        answers = self._peers.forward(addresses, "Shares/Map", pb.MapRequest(version=version))
        return [_origin(pb.MapResponse.FromString(each)) async for each in answers]


def _origin(line: pb.MapResponse) -> Origin:
    files, others = list(map(wire.unescape, line.files)), list(map(wire.unescape, line.others))
    return Origin(line.node, line.address, files, others)


def _tree(directory: Path, mtime_ns: int, by_node: dict[str, list[Source]]) -> Tree:
    try:
        origins, files = mirrors.read_map(directory), mirrors.list_files(directory)
    except (FileNotFoundError, ValueError):
        raise Rotten("its manifest or its map is damaged") from None
    sources: dict[str, list[Source]] = defaultdict(list)
    for origin in origins:
        for path in origin.files:
            sources[path] += by_node.get(origin.node, [])
    # Other nodes may have saved the same bytes since. Every chunk has its digest.
    anywhere = [source for each in by_node.values() for source in each]
    remotes = {path: RemoteFile(size, sources[path] or anywhere) for path, size in files}
    return Tree(str(directory / mirrors.FILES), mtime_ns, remotes)
