"""Copying a version into this node's store, from other nodes or from the object store."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.client import writing
from ckptd.cluster.holdings import Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.roster import Roster
from ckptd.cluster.spread import Spread
from ckptd.store import mirrors, pieces
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Rotten
from ckptd.store.record import Fate, Record
from ckptd.store.space import Space
from ckptd.system.waiting import Broadcast, SingleFlight, until_set
from ckptd.types.errors import CkptdError, Unavailable, reason
from ckptd.types.manifest import Chunk, Manifest
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

if TYPE_CHECKING:  # obstore takes a while to import
    from ckptd.cluster.uploads import Uploads

_MOST_SOURCES = 4
_PATIENCE_SECONDS = 20  # for the next chunk of an arrival

log = logging.getLogger(__name__)


class Arrival:
    """A mirror on its way into the store, whose chunks can be passed on as they come.

    Its copying thread says which chunks are here, and readers wait for them on the event loop.
    """

    def __init__(self, published_at: Path) -> None:
        self.manifest = Manifest()
        self.staging: Path | None = None
        self._published_at = published_at
        self._here: set[tuple[int, int, int]] = set()
        self._has_ended = False
        self._moved = Broadcast()
        self._loop = asyncio.get_running_loop()

    def have(self, chunk: Chunk) -> None:
        """Take note that a chunk has been written. Any thread may call it."""
        self._here.add(chunk[:3])
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._moved.fire)

    def end(self) -> None:
        self._has_ended = True
        self._moved.fire()

    async def read(self, ranges: Sequence[pb.Range]) -> AsyncIterator[bytes]:
        """Yield whole chunks as they come. A client that asks for others is told to try again."""
        for wanted in ranges:
            while (place := (wanted.file, wanted.offset, wanted.size_bytes)) not in self._here:
                if self._has_ended or not await until_set(self._moved.next, _PATIENCE_SECONDS):
                    raise Unavailable("This node is still fetching that version.")
            yield await asyncio.to_thread(self._read, *place)

    def _read(self, file: int, offset: int, size_bytes: int) -> bytes:
        for directory in filter(None, (self.staging, self._published_at)):
            path = directory / mirrors.FILES / self.manifest.files[file].path
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as opened:
                return wire.frame(os.pread(opened.fileno(), size_bytes, offset))
        raise Unavailable("This node has given up fetching that version.")


@dataclass(eq=False)
class Pulls:
    """Owns the arriving mirrors. Event loop only; a copying thread writes just its `Arrival`."""

    _ledger: Ledger
    _space: Space
    _holdings: Holdings
    _roster: Roster
    _peers: Peers
    _spread: Spread
    _uploads: Uploads | None

    def __post_init__(self) -> None:
        self.arrivals: dict[str, Arrival] = {}
        self._transfers = SingleFlight()

    async def pull(self, record: Record, above: Sequence[str] = ()) -> None:
        """Copy a version with all its files. `above` has this node's ancestors in its tree."""
        await self._transfers.run(record.version, lambda: self._pull(record, above))

    async def pull_manifest(self, whole: Record) -> None:
        """Copy the manifest and the map of a spread version."""
        version, spread = whole.version, self._spread
        if self._ledger.catalog.is_mirrored(whole):  # under another name, or broken
            spread.renew(version)
            await self._ledger.publish(self._copy_of(whole), None)
            return
        async with self._staging(self._copy_of(whole), 0) as staging:
            addresses = self._roster.addresses_of(spread.keepers(version))
            manifest = await asyncio.to_thread(self._peers.manifest, version, addresses)
            origins = await spread.map_of(version)
            await asyncio.to_thread(mirrors.seal_manifest_only, staging, manifest, origins)
            spread.renew(version)
            self._ledger.leases.renew_briefly(version)

    async def pull_piece(self, piece: Record, addresses: Sequence[str]) -> None:
        if not await self._spread.has(addresses, piece.version):  # before room is made for it
            raise CkptdError("No node that answers has it.")
        async with self._staging(piece, piece.report.bytes) as staging:
            arrival = Arrival(staging)
            await asyncio.to_thread(self._from_peers, piece, arrival, staging, [], addresses, None)
            await asyncio.to_thread(_seal, staging, arrival.manifest, piece)
            self._ledger.leases.renew_briefly(piece.version)

    @contextlib.asynccontextmanager
    async def _staging(self, record: Record, size_bytes: int) -> AsyncIterator[Path]:
        """Yield a directory to fill, and then publish the record with that as its mirror."""
        try:
            is_good = record.is_good or pieces.is_piece(record)
            async with self._space.staging(size_bytes, is_good=is_good) as (staging, why_not):
                if staging:
                    yield staging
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

    async def _pull(self, record: Record, above: Sequence[str]) -> None:
        ledger, version, copy = self._ledger, record.version, self._copy_of(record)
        if ledger.catalog.has_files(version):  # under another name
            await ledger.publish(copy, None)
            return
        self.arrivals[version] = arrival = Arrival(ledger.disk.mirror(version))
        self._roster.changed.fire()
        size_bytes = self._holdings.catalog.mirror_bytes.get(version) or record.report.bytes
        try:
            async with self._staging(copy, size_bytes) as arrival.staging:
                await self._fill(record, arrival, arrival.staging, above)
            log.info("%s@%s has been copied here.", record.name, version[:12])
        except Rotten as rot:
            assert self._uploads
            log.error("The copy of %s in the object store has rotted: %s.", record.name, rot)
            self._uploads.disown(version)
        finally:
            self.arrivals.pop(version).end()

    async def _fill(
        self, record: Record, arrival: Arrival, staging: Path, above: Sequence[str]
    ) -> None:
        """Fetch the files, from the object store if no node can send them. Raises `Rotten`."""
        try:
            (near, far), earlier = self._sources(record, above), self._earlier(record)
            await asyncio.to_thread(self._from_peers, record, arrival, staging, near, far, earlier)
        except CkptdError:
            if not self._holdings.is_uploaded(record.version):
                raise
            await asyncio.to_thread(self._from_remote, record, arrival, staging)
        if record.version in self._ledger.catalog.manifest_only:  # this copy takes over its map
            origins = await self._spread.map_of(record.version)
            await asyncio.to_thread(mirrors.write_map, staging, origins)
        await asyncio.to_thread(_seal, staging, arrival.manifest, record)

    def _sources(self, record: Record, above: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the nodes to read from at once, and those to fall back on."""
        roster, version = self._roster, record.version
        if roster.node in self._spread.keepers(version):  # it passes the files on, to itself too
            return roster.addresses_of([roster.node]), []
        if not (holders := roster.addresses(version)):
            raise CkptdError(f"No node holds a mirror of {record.name} now.")
        if above:
            return [above[0]], [*above[1:], *holders]
        return (roster.addresses(version, only_copies=True) or holders)[:_MOST_SOURCES], holders

    def _earlier(self, record: Record) -> Path | None:
        """Return the newest mirror of the series, which may have some of the same chunks."""
        catalog = self._ledger.catalog
        held = (r for r in catalog.by_series[record.series] if catalog.has_files(r.version))
        return next((self._ledger.disk.mirror_of(other) for other in held), None)

    def _from_peers(
        self,
        record: Record,
        arrival: Arrival,
        staging: Path,
        near: Sequence[str],
        far: Sequence[str],
        earlier: Path | None,
    ) -> None:
        with self._peers.open(record.version, near, far) as version:
            arrival.manifest = manifest = version.manifest
            paths = writing.earlier_paths(earlier, manifest) if earlier else ()
            top = staging / mirrors.FILES
            writing.fill(top, version, manifest.chunks, arrival.have, paths, to_sync=True)

    def _from_remote(self, record: Record, arrival: Arrival, staging: Path) -> None:
        assert self._uploads
        bucket, top = self._uploads.bucket, staging / mirrors.FILES
        arrival.manifest = manifest = bucket.manifest_of(record)
        bucket.download(record, manifest, writing.writer(top, manifest, arrival.have, to_sync=True))


def _seal(staging: Path, manifest: Manifest, record: Record) -> None:
    writing.seal(staging / mirrors.FILES, manifest)
    mirrors.seal(staging, manifest, lambda _: record.stamp.mtime_ns)
