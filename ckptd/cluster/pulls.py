"""Copying a version into this node's store, from other nodes or from the object store.

Nodes that fetch one version at once form a binary tree: by `FanOut` if it has a place for them,
else in the order in which etcd heard of them. Each passes chunks on as they arrive, so the
trainer's node sends the version once.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Sequence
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
    _member: EtcdMember | None
    _uploads: Uploads | None

    def __post_init__(self) -> None:
        self.arrivals: dict[str, Arrival] = {}
        self._transfers = SingleFlight()

    async def pull(self, record: Record) -> None:
        await self._transfers.run(record.version, lambda: self._pull(record))

    async def _pull(self, record: Record) -> None:
        ledger, version = self._ledger, record.version
        copy = ledger.catalog.find(record.name, version)
        copy = copy or replace(record, source=Fate.ELSEWHERE, is_foreign=True)
        if version in ledger.catalog.mirror_bytes:  # under another name
            await ledger.publish(copy, None)
            return
        self.arrivals[version] = arrival = Arrival(ledger.disk.mirror(version))
        self._roster.changed.fire()
        try:
            size_bytes = self._holdings.catalog.mirror_bytes.get(version, record.report.bytes)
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
            if not self._roster.addresses(record.version):
                raise CkptdError(f"No node holds a mirror of {record.name} now.")
            near, far = await self._sources(record)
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
        held = (r for r in catalog.by_series[record.series] if catalog.is_mirrored(r))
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
