"""Copying a version into this node's store, from other nodes or from the object store.

Nodes that fetch one version at once form a binary tree: by `FanOut` if it has a place for them,
else in the order in which etcd heard of them. Each passes chunks on as they arrive, so the
trainer's node sends the version once.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.client import writing
from ckptd.client.versions import Version, ask_for
from ckptd.cluster import keys
from ckptd.cluster.arrival import Arrival
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.cluster.fan_out import FanOut
from ckptd.cluster.holdings import REMOTE, Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.roster import Roster
from ckptd.cluster.spread import Spread
from ckptd.store import mirrors
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Rotten
from ckptd.store.record import Fate, Record
from ckptd.store.space import Space
from ckptd.system.waiting import SingleFlight
from ckptd.types.errors import CkptdError, reason
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

if TYPE_CHECKING:  # obstore takes a while to import
    from ckptd.cluster.uploads import Uploads

_MOST_SOURCES = 4
_PIECES_SECONDS, _POLL_SECONDS = 10, 0.1  # for which a replica waits for those of its pieces

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Pulls:
    """Owns the arriving mirrors. Event loop only; a copying thread writes just its `Arrival`."""

    _ledger: Ledger
    _space: Space
    _holdings: Holdings
    _roster: Roster
    _fan_out: FanOut
    _peers: Peers
    _spread: Spread
    _member: EtcdMember | None
    _uploads: Uploads | None

    def __post_init__(self) -> None:
        self.arrivals: dict[str, Arrival] = {}
        self._transfers = SingleFlight()

    async def pull(self, record: Record) -> None:
        """With all its files."""
        await self._transfers.run(record.version, lambda: self._pull(record))

    async def replicate(self, record: Record) -> None:
        """The manifest of a spread version comes last, so that its replica stands for them all."""
        spread, give_up_at = self._spread, time.monotonic() + _PIECES_SECONDS
        if not spread.keepers(record.version):
            await self.pull(record)
            return
        confirmed, pause = set[tuple[str, str]](), _POLL_SECONDS
        while True:
            due = {(n, p.version) for p, nodes in spread.places(record).items() for n in nodes}
            asked = list(due - confirmed)
            answers = await asyncio.gather(
                *(spread.has(spread.addresses([n]), v) for n, v in asked)
            )
            confirmed |= {place for place, is_there in zip(asked, answers, strict=True) if is_there}
            if due <= confirmed:
                break
            if time.monotonic() > give_up_at:
                raise CkptdError("Its shares do not have their replicas yet.")
            await asyncio.sleep(pause := pause * 1.5)
        await self.pull_manifest(record)

    async def pull_manifest(self, record: Record) -> None:
        """Of a spread version."""

        def copy(staging: Path, addresses: list[str], map: bytes) -> None:
            with contextlib.ExitStack() as stack:
                manifest = self.describe(record.version, addresses, [], stack).manifest
            mirrors.seal_spread(staging, manifest, map)

        async def fill(staging: Path) -> None:
            addresses = self._spread.addresses(self._spread.keepers(record.version))
            map = await self._spread.map_of(record.version)
            await asyncio.to_thread(copy, staging, addresses, map)
            self._spread.renew(record.version)

        if record.version in self._ledger.catalog.mirror_bytes:  # under another name, or broken
            self._spread.renew(record.version)
            await self._ledger.publish(self._copy_of(record), None)
        else:
            await self._stage(self._copy_of(record), 0, fill)

    async def pull_piece(self, piece: Record, addresses: Sequence[str]) -> None:
        def copy(staging: Path) -> None:
            with contextlib.ExitStack() as stack:
                found = self.describe(piece.version, [], addresses, stack)
                manifest, top = found.manifest, staging / mirrors.FILES
                writing.fill(top, found, manifest.chunks, lambda chunk: None, to_sync=True)
            writing.seal(top, manifest)
            mirrors.seal(staging, manifest, lambda _: piece.stamp.mtime_ns)

        if not await self._spread.has(addresses, piece.version):  # before room is made for it
            raise CkptdError("No node that answers has it.")
        await self._stage(
            piece, piece.report.bytes, lambda staging: asyncio.to_thread(copy, staging)
        )

    async def _stage(
        self, record: Record, size_bytes: int, fill: Callable[[Path], Awaitable[None]]
    ) -> None:
        try:
            async with self._space.staging(size_bytes) as (staging, why_not):
                if staging:
                    await fill(staging)
                    self._ledger.leases.renew_briefly(record.version)
                    why_not = await self._ledger.publish(record, staging)
        except CkptdError:
            raise
        except OSError as error:
            why_not = reason(error)
        if why_not:
            raise CkptdError(f"Cannot keep a copy of {record.name}: {why_not}.")

    def _copy_of(self, record: Record) -> Record:
        own = self._ledger.catalog.find(record.name, record.version)
        return own or replace(record, source=Fate.ELSEWHERE, is_foreign=True)

    async def _pull(self, record: Record) -> None:
        ledger, version, copy = self._ledger, record.version, self._copy_of(record)
        if ledger.catalog.mirror_bytes.get(version):  # under another name
            await ledger.publish(copy, None)
            return
        self.arrivals[version] = arrival = Arrival(ledger.disk.mirror(version))
        self._roster.changed.fire()
        try:
            size_bytes = self._holdings.catalog.mirror_bytes.get(version) or record.report.bytes
            async with self._space.staging(size_bytes) as (arrival.staging, why_not):
                if arrival.staging:
                    if not await self._fill(record, arrival, arrival.staging):
                        return
                    why_not = await ledger.publish(copy, arrival.staging)
        except CkptdError:
            raise
        except OSError as error:
            why_not = reason(error)
        finally:
            self.arrivals.pop(version).end()
            if self._member:
                self._member.want(keys.pull(self._roster.node, version), None)
        if why_not:
            raise CkptdError(f"Cannot keep a copy of {record.name}: {why_not}.")
        log.info("%s@%s has been copied here.", record.name, version[:12])

    async def _fill(self, record: Record, arrival: Arrival, staging: Path) -> bool:
        """False if its only copy has turned out to be damaged."""
        is_in_remote = any(h.node == REMOTE for h in self._holdings.of(record.version))
        try:
            if self._roster.node in self._spread.keepers(record.version):  # it passes them on
                near, far = self._spread.addresses([self._roster.node]), list[str]()
            elif self._roster.addresses(record.version):
                near, far = await self._sources(record)
            else:
                raise CkptdError(f"No node holds a mirror of {record.name} now.")
            earlier = self._earlier(record)
            await asyncio.to_thread(self._from_peers, record, arrival, staging, near, far, earlier)
        except CkptdError:
            if not (is_in_remote and self._uploads):
                raise
            try:
                await asyncio.to_thread(self._from_remote, record, arrival, staging)
            except Rotten as rot:
                log.error("The copy of %s in the object store has rotted: %s.", record.name, rot)
                self._uploads.disown(record.version)
                return False
        if self._spread.is_spread(record.version):  # this copy takes the place of one with the map
            map = await self._spread.map_of(record.version)
            await asyncio.to_thread(mirrors.write_map, staging, map)
        await asyncio.to_thread(writing.seal, staging / mirrors.FILES, arrival.manifest)
        await asyncio.to_thread(
            mirrors.seal, staging, arrival.manifest, lambda _: record.stamp.mtime_ns
        )
        return True

    async def _sources(self, record: Record) -> tuple[list[str], list[str]]:
        """Those to read from at once, and those to fall back on; the last of these hold it all."""
        roster, version, ahead = self._roster, record.version, list[str]()
        if above := self._fan_out.above(record):
            return above[:1], [*above[1:], *roster.addresses(version)]
        if member := self._member:
            member.want(keys.pull(roster.node, version), b"1")
            await member.flush()
            pulling = (keys.pull(node, version) for node in roster.members)
            queue = sorted(
                (e.created, e.key.split("/")[1]) for e in map(member.entries.get, pulling) if e
            )
            nodes = [node for _, node in queue]
            if roster.node in nodes:
                ahead = [roster.members[node].address for node in nodes[: nodes.index(roster.node)]]
        everyone, copies = roster.addresses(version), roster.addresses(version, only_copies=True)
        if copies or not ahead:
            return (copies or everyone)[:_MOST_SOURCES], everyone
        parent = (len(ahead) - 1) // 2
        return [ahead[parent]], [*reversed(ahead[:parent][-_MOST_SOURCES:]), *everyone]

    def _earlier(self, record: Record) -> Path | None:
        catalog = self._ledger.catalog
        held = (r for r in catalog.by_series[record.series] if catalog.mirror_bytes.get(r.version))
        return next((self._ledger.disk.mirror_of(other) for other in held), None)

    def _from_peers(
        self,
        record: Record,
        arrival: Arrival,
        staging: Path,
        near: list[str],
        far: list[str],
        earlier: Path | None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            version = self.describe(record.version, near, far, stack)
            arrival.manifest = manifest = version.manifest
            paths = writing.earlier_paths(earlier, manifest) if earlier else ()
            writing.fill(
                staging / mirrors.FILES, version, manifest.chunks, arrival.have, paths, to_sync=True
            )

    def describe(
        self, version: str, near: Sequence[str], far: Sequence[str], stack: contextlib.ExitStack
    ) -> Version:
        """Blocks. The stack closes the connections."""
        daemons = {
            address: stack.enter_context(contextlib.closing(self._peers.connection(address)))
            for address in dict.fromkeys([*near, *far])
        }
        failure = CkptdError("No node holds that version now.")
        for daemon in daemons.values():
            try:
                first, manifest = ask_for(daemon, pb.ResolveRequest(version=version))
            except CkptdError as error:
                failure = error
                continue
            holders = [daemons[address] for address in near] or [daemon]
            others = [other for other in daemons.values() if other not in holders]
            return Version(wire.decode_report(first.report), manifest, "", holders, others)
        raise failure

    def _from_remote(self, record: Record, arrival: Arrival, staging: Path) -> None:
        assert self._uploads
        bucket = self._uploads.bucket
        arrival.manifest = bucket.manifest_of(record)
        write = writing.writer(
            staging / mirrors.FILES, arrival.manifest, arrival.have, to_sync=True
        )
        bucket.download(record, arrival.manifest, write)
