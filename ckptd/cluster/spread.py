"""Where the pieces of a spread checkpoint are, and whether they all still are.

No piece is announced, or etcd's traffic would grow with the square of the nodes. The members form
a ring for each series, and a piece belongs on its own node and on those that follow it.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd.cluster.holdings import REMOTE, Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.piece_reader import PieceReader, Reach, Remote, Source, SpreadMirror, Tree
from ckptd.cluster.roster import Roster, in_order_for
from ckptd.cluster.settings import ClusterSettings
from ckptd.store import mirrors, pieces
from ckptd.store.ledger import Ledger
from ckptd.store.pieces import Piece
from ckptd.store.reading import Rotten
from ckptd.store.record import Record
from ckptd.system.waiting import SingleFlight
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.v1 import ckptd_pb2 as pb

_FURTHER_NODES = 8  # are asked too, since members that have joined may have moved a piece's places
_MOST_CALLS = 32
_ANSWER_SECONDS = 10
_FRESH_SECONDS = 2  # the nodes of a job that resumes all ask at once

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Spread:
    """Owns `Holdings.broken`, and when each version was last looked for. Event loop only."""

    _settings: ClusterSettings
    _ledger: Ledger
    _holdings: Holdings
    _roster: Roster
    _peers: Peers
    _on_change: Callable[[str], None]

    def __post_init__(self) -> None:
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._audits = SingleFlight()
        self._audited_at: dict[str, float] = {}

    def is_spread(self, version: str) -> bool:
        """Whether this node has its manifest, and none of its files."""
        return self._ledger.catalog.mirror_bytes.get(version) == 0

    def keepers(self, version: str) -> list[str]:
        """The members that have only its manifest."""
        holdings = self._holdings.of(version)
        return [h.node for h in holdings if h.size_bytes == 0 and h.node in self._roster.members]

    def addresses(self, nodes: Iterable[str]) -> list[str]:
        members = self._roster.members
        return [members[node].address for node in dict.fromkeys(nodes) if node in members]

    def replicas(self, whole: Record) -> int:
        asked = (h.replicas for h in self._holdings.of(whole.version) if h.node != REMOTE)
        return max([self._settings.replicas, *asked])

    def places(self, whole: Record, further: int = 0) -> dict[Piece, list[str]]:
        """The members that should hold each piece, and so many after them."""
        own, members = pieces.of(whole), self._roster.members
        ring = in_order_for(whole.series, members.keys() | {piece.node for piece in own})
        live = [node for node in ring if node in members]
        count, starts, passed = min(self.replicas(whole) + further, len(live)), {}, 0
        for node in ring:
            starts[node], passed = passed, passed + (node in members)
        return {p: [live[(starts[p.node] + n) % len(live)] for n in range(count)] for p in own}

    def sources(self, whole: Record) -> dict[Piece, Source]:
        """Where to ask for each piece: its places, then the nodes that have the manifest."""
        keepers = self.keepers(whole.version)
        return {
            piece: Source(piece.version, self.addresses([*nodes, *keepers]))
            for piece, nodes in self.places(whole, _FURTHER_NODES).items()
        }

    def reach(self) -> Reach:
        metadata = self._peers.copying().metadata
        return Reach(self._ledger.disk.path / "mirrors", self._settings.tls_files, metadata)

    async def tree(self, version: str) -> Tree:
        """Of a spread mirror that is here. Raises `Rotten`."""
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

    async def mirror(self, version: str) -> SpreadMirror:
        """Raises `Rotten`."""
        files, disk = (await self.tree(version)).files, self._ledger.disk
        reader = PieceReader(disk.path / "mirrors", self._peers.copying())
        return await asyncio.to_thread(
            SpreadMirror, disk.mirror(version), reader, lambda path: files[path].sources
        )

    async def ask(self, addresses: Sequence[str], method: str, content: Any) -> bytes:
        """A call of the `Shares` service, to the first of them that answers."""
        request = pb.SharesRequest(json=json.dumps(content).encode())
        answers = self._peers.forward(addresses, f"/ckptd.v1.Shares/{method}", request)
        return b"".join([pb.SharesResponse.FromString(each).part async for each in answers])

    async def has(self, addresses: Sequence[str], version: str) -> bool:
        request = pb.ResolveRequest(version=version, omit_chunks=True)
        for address in addresses:
            with contextlib.suppress(CkptdError, TimeoutError):
                async with self._calls, asyncio.timeout(_ANSWER_SECONDS):
                    pages = self._peers.forward([address], "Resolve", request, is_copying=True)
                    return bool([page async for page in pages])
        return False

    async def is_whole(self, version: str) -> bool:
        """Ask for each piece of a spread mirror. While one is nowhere, it counts as no mirror."""
        if time.monotonic() > self._audited_at.get(version, 0) + _FRESH_SECONDS:
            await self._audits.run(version, lambda: self._audit(version))
        return version not in self._holdings.broken

    async def _audit(self, version: str) -> None:
        records, is_whole = self._records(version), False
        for record in records:
            sources = self.sources(record).values()
            elsewhere = [s for s in sources if s.version not in self._ledger.catalog.mirror_bytes]
            is_whole = is_whole or all(
                await asyncio.gather(*(self.has(s.addresses, s.version) for s in elsewhere))
            )
        self._audited_at = {v: at for v, at in self._audited_at.items() if self.is_spread(v)}
        self._audited_at[version] = time.monotonic()
        if records and is_whole == (version in self._holdings.broken):
            self._holdings.broken ^= {version}
            if not is_whole:
                log.warning(
                    "No node has one of the shares of %s, so it is not served.", records[0].name
                )
            for series in {record.series for record in records}:
                self._on_change(series)

    def renew(self, version: str) -> None:
        """It has just been put together, or copied."""
        self._holdings.broken.discard(version)
        self._audited_at.pop(version, None)

    async def own_map(self, version: str) -> bytes:
        if version in self._ledger.catalog.mirror_bytes:
            with contextlib.suppress(OSError):
                path = self._ledger.disk.mirror(version) / mirrors.MAP
                return await asyncio.to_thread(path.read_bytes)
        raise NoMatch("No node knows which files each node had of that version. Use --rank.")

    async def map_of(self, version: str) -> bytes:
        with contextlib.suppress(NoMatch):
            return await self.own_map(version)
        holders = [h.node for h in self._holdings.of(version) if h.size_bytes is not None]
        return await self.ask(self.addresses([*self.keepers(version), *holders]), "Map", version)


def _tree(directory: Path, mtime_ns: int, by_node: dict[str, list[Source]]) -> Tree:
    try:
        origins, files = pieces.read_map(directory), mirrors.list_files(directory)
    except (FileNotFoundError, ValueError):
        raise Rotten("its manifest or its map is damaged") from None
    sources: dict[str, list[Source]] = defaultdict(list)
    for origin in origins:
        for path in origin.files:
            sources[path] += by_node.get(origin.node, [])
    # Other nodes may have saved the same bytes since. Every chunk has its digest.
    anywhere = [source for each in by_node.values() for source in each]
    remotes = {path: Remote(size_bytes, sources[path] or anywhere) for path, size_bytes in files}
    return Tree(str(directory / mirrors.FILES), mtime_ns, remotes)
