"""Checkpoints that are *spread*: no store holds more than some nodes' files of them.

A *piece* is the mirror of one node's files. The whole's own mirror has no files: only the manifest,
and a map of which node had which. A node that holds a piece keeps the whole's record too, as a
*stand-in*, and retention gives the piece whatever worth it finds for that.
"""

import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp


class Piece(NamedTuple):
    """The mirror of one node's files of a whole."""

    share: str  # the id of the share that it was made of
    version: str
    size_bytes: int

    @property
    def node(self) -> str:
        return self.share.partition("/")[0]


class Source(NamedTuple):
    """A share or a piece, and the daemons that may have it, the likeliest first."""

    version: str
    addresses: Sequence[str]


class RemoteFile(NamedTuple):
    """A file that other nodes may hold."""

    size_bytes: int
    sources: Sequence[Source]


class Tree(NamedTuple):
    """A directory that exists only as a list of files. All of them have one mtime."""

    top: str
    mtime_ns: int
    files: Mapping[str, RemoteFile]


class Reach(NamedTuple):
    """How a worker gets at the other nodes, and at this node's mirrors."""

    mirrors: Path
    tls_files: tuple[str | None, str | None, str | None]  # the CA, a certificate and its key
    metadata: tuple[tuple[str, str], ...]


def versions(name: str, shares: list[str]) -> dict[str, str]:
    """Return the version of each share's piece.

    Other shares make other pieces, so a piece is never taken for another save's.
    """
    return _versions(name, tuple(sorted(shares)))


@lru_cache(64)  # retention asks again and again
def _versions(name: str, shares: tuple[str, ...]) -> dict[str, str]:
    whole = blake3(ascii((name, shares)).encode()).digest()
    return {share: blake3(whole + share.encode()).hexdigest(20) for share in shares}


def of(whole: Record) -> list[Piece]:
    """List a whole's pieces. It has none unless it was judged where it lay."""
    named = versions(whole.name, whole.shares) if whole.pieces else {}
    sizes = zip(whole.shares, whole.pieces, strict=False)
    return [Piece(share, named[share], size_bytes) for share, size_bytes in sizes if size_bytes]


def record_of(piece: Piece, save: Record) -> Record:
    """Make a piece's record from its share or its whole. Its stamp says when it came here."""
    report = Report(
        status=Status.PARTIAL, name=save.name, version=piece.version, bytes=piece.size_bytes
    )
    stamp = Stamp(0, piece.size_bytes, now_ns := time.time_ns(), now_ns)
    return Record(
        report,
        save.rank,
        stamp,
        tensor_names_digest="",
        is_directory=True,
        source=Fate.ELSEWHERE,
        is_foreign=True,
        shares=[piece.share],
        series=save.series,
    )


def is_piece(record: Record) -> bool:
    return record.report.status is Status.PARTIAL and record.is_foreign


def is_stand_in(record: Record, catalog: Catalog) -> bool:
    is_copy = bool(record.pieces) and record.source is Fate.ELSEWHERE
    return is_copy and not catalog.is_mirrored(record)


def held(catalog: Catalog, whole: Record) -> list[Record]:
    """Return the records of those pieces of a whole that a store has."""
    here = [r for r in catalog.by_name[whole.name] if is_piece(r) and catalog.is_mirrored(r)]
    named = versions(whole.name, whole.shares).values() if here and whole.pieces else ()
    return [record for record in here if record.version in named]
