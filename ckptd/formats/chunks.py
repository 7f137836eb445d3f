"""Where a file is cut into chunks.

A storage of some size has chunks of its own, so an unchanged tensor has the same digests in every
version. Small storages share chunks with the headers between them, which keeps the list short.

Versions are digests of these chunks, so changing the cuts changes every version.
"""

from collections.abc import Iterable, Iterator

from ckptd.types.manifest import CHUNK_BYTES

OWN_CHUNK_BYTES = 16 << 10

Range = tuple[int, int]  # offset, size in bytes


def cut(storages: Iterable[Range], total_bytes: int) -> Iterator[Range]:
    """Tile a file, given its storages in order. A small storage never straddles a cut."""
    at = 0
    for offset, size in storages:
        if size >= OWN_CHUNK_BYTES or offset + size - at > CHUNK_BYTES:
            yield from _evenly(at, offset)
            at = offset
        if size >= OWN_CHUNK_BYTES:
            yield from _evenly(at, at + size)
            at += size
    yield from _evenly(at, total_bytes)


def _evenly(start: int, end: int) -> Iterator[Range]:
    return ((at, min(CHUNK_BYTES, end - at)) for at in range(start, end, CHUNK_BYTES))
