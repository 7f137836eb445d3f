"""Answering a `Read` that offers bases. A delta is encoded once, however many followers ask."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from cachetools import LRUCache

from ckptd.server.reads import MirrorReads, Range
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.manifest import CHUNK_BYTES, Chunk
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import delta, wire

_MOST_BASES = 16  # the mirrors that are searched for the chunks that a client says it has
_MOST_KEPT_BYTES, _ENTRY_BYTES = 256 << 20, 600
_RANGES_AT_ONCE = 32

_Key = tuple[str, Range, bytes]  # a version, a range of it, and the digest of a base
_Found = dict[_Key, bytes]  # empty bytes where a delta would save too little


class Deltas:
    """Owns the deltas that were last sent, and those being encoded. Event loop only."""

    def __init__(self, reads: MirrorReads, ledger: Ledger) -> None:
        self._reads, self._ledger = reads, ledger
        self._kept = LRUCache[_Key, bytes](_MOST_KEPT_BYTES, lambda d: len(d) + _ENTRY_BYTES)
        self._encoding: dict[_Key, asyncio.Task[_Found]] = {}

    async def stream(
        self,
        mirror: Mirror,
        ranges: Iterator[Range],
        offers: Mapping[Range, bytes],
        read_plain: Callable[[Mirror, Range], bytes],
        *,
        packed: bool,
    ) -> AsyncIterator[bytes]:
        """Yield the `ReadResponse`s for these ranges, with a delta wherever one pays."""
        version = mirror.directory.name
        while group := list(islice(ranges, _RANGES_AT_ONCE)):
            self._reads.lease(version)
            found = await self._find(
                version, [(version, r, offers[r]) for r in group if r in offers]
            )
            deltas = {wanted: data for (_, wanted, _), data in found.items() if data}
            plain = self._reads.stream(mirror, (r for r in group if r not in deltas), read_plain)
            pack: list[bytes] = []
            for wanted in group:
                data = deltas.get(wanted)
                if pack and (not data or sum(map(len, pack)) + len(data) > CHUNK_BYTES):
                    yield pb.ReadResponse(deltas=pack).SerializeToString()
                    pack = []
                if data and packed:
                    pack.append(data)
                else:
                    yield wire.frame(data, is_delta=True) if data else await anext(plain)
            if pack:
                yield pb.ReadResponse(deltas=pack).SerializeToString()
            await anext(plain, None)

    async def _find(self, version: str, keys: list[_Key]) -> _Found:
        found = {key: self._kept[key] for key in keys if key in self._kept}
        if new := {key for key in keys if key not in found and key not in self._encoding}:
            task = asyncio.create_task(self._encode(version, sorted(new)))
            self._encoding |= dict.fromkeys(new, task)
        tasks = {self._encoding[key] for key in keys if key not in found}
        for encoded in await asyncio.shield(asyncio.gather(*tasks)):  # others may wait for them too
            found |= {key: encoded[key] for key in keys if key in encoded}
        return found

    async def _encode(self, version: str, keys: list[_Key]) -> _Found:
        """Encode and keep the deltas whose bases are here. Only checked bytes go into one."""

        def encode(mirror: Mirror, wanted: Range) -> _Found:
            return {
                key: delta.encode(mirror.read(*wanted), base) or b""
                for key in keys
                if key[1] == wanted and (base := bases.read(key[2]))
            }

        found: _Found = {}
        try:
            mirror, others = await self._reads.open(version), _candidates(self._ledger, version)
            bases = await asyncio.to_thread(_Bases, others, {base for _, _, base in keys})
            async for encoded in self._reads.stream(mirror, (key[1] for key in keys), encode):
                found |= encoded
        finally:
            for key in keys:
                del self._encoding[key]
        self._kept.update(found)
        return found


def _candidates(ledger: Ledger, version: str) -> list[Path]:
    """List the other mirrors of the version's run: its own series first, and the newest first."""
    catalog, found = ledger.catalog, []
    for record in catalog.by_version[version]:
        found += catalog.by_series[record.series] + catalog.by_run[record.run]
    versions = dict.fromkeys(r.version for r in found if catalog.is_mirrored(r))
    return [ledger.disk.mirror(v) for v in versions if v != version][:_MOST_BASES]


class _Bases:
    """Finds chunks in some mirrors by their digests, and reads them. Every method blocks."""

    def __init__(self, directories: Iterable[Path], digests: set[bytes]) -> None:
        self._places: dict[bytes, tuple[Mirror, Chunk]] = {}
        for directory in directories:
            if not (missing := digests - self._places.keys()):
                break
            with contextlib.suppress(Rotten, OSError):
                mirror = Mirror(directory, shared=True)
                found = filter(None, map(mirror.find, missing))
                self._places |= {chunk.digest: (mirror, chunk) for chunk in found}

    def read(self, digest: bytes) -> bytes | None:
        with contextlib.suppress(KeyError, Rotten, OSError):
            mirror, chunk = self._places[digest]
            return mirror.read_chunk(chunk)
        return None
