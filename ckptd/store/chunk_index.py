"""A manifest's files and chunks in memory, so that no request has to parse the manifest again."""

from __future__ import annotations

import bisect
import os
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptd.store import mirrors
from ckptd.system.sums import FAST_SUM_BYTES
from ckptd.types.manifest import Chunk, Manifest

_DIGEST_BYTES = 32
_NO_SUM = bytes(FAST_SUM_BYTES)
_CHUNK_COST_BYTES, _FILE_COST_BYTES = 60, 400  # what each takes in memory
_MOST_KEPT, _MOST_KEPT_BYTES = 1024, 128 << 20  # enough for 2 TB of large tensors


class _Table(NamedTuple):
    """The chunks of all files, in order."""

    firsts: list[int]  # for each file, the number of its first chunk; then their count
    offsets: array[int]
    digests: bytes
    fast_sums: bytes  # zeros where a chunk has none


class ChunkIndex:
    """The files and chunks of one mirror, as its manifest lists them.

    Any thread may use it. The chunks are read on first use, once, under `_lock`. Every method
    raises OSError, or ValueError if the manifest is damaged.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        head = next(mirrors.read_manifest(directory), Manifest())
        if not head.files:
            raise ValueError("it is empty")
        self.files, self.is_directory = head.files, head.is_directory
        self.numbers = {file.path: number for number, file in enumerate(self.files)}
        self._lock = threading.Lock()
        self._table: _Table | None = None
        self._by_digest: array[int] | None = None
        self._file_digests: dict[int, str] = {}

    @property
    def cost_bytes(self) -> int:
        chunks = len(self._table.offsets) if self._table else 0
        return len(self.files) * _FILE_COST_BYTES + chunks * _CHUNK_COST_BYTES

    def table(self) -> _Table:
        if self._table is None:
            with self._lock:
                self._table = self._table or self._read_table()
        return self._table

    def _read_table(self) -> _Table:
        rows = [(array("Q", [0]), bytearray(), bytearray()) for _ in self.files]
        for page in mirrors.read_manifest(self._directory):
            if page.tensors:
                break
            for chunk in page.chunks:
                if chunk.file not in range(len(rows)) or chunk.offset != rows[chunk.file][0][-1]:
                    raise ValueError("its chunks do not tile its files")
                if len(chunk.digest) != _DIGEST_BYTES or chunk.size_bytes < 0:
                    raise ValueError("a chunk is malformed")
                rows[chunk.file][0].append(chunk.offset + chunk.size_bytes)
                rows[chunk.file][1].extend(chunk.digest)
                has_sum = len(chunk.fast_sum) == FAST_SUM_BYTES
                rows[chunk.file][2].extend(chunk.fast_sum if has_sum else _NO_SUM)
        if [cuts[-1] for cuts, _, _ in rows] != [file.size_bytes for file in self.files]:
            raise ValueError("it is incomplete")
        firsts, offsets = [0], array("Q")
        for cuts, _, _ in rows:
            offsets.extend(cuts[:-1])
            firsts.append(len(offsets))
        return _Table(firsts, offsets, b"".join(r[1] for r in rows), b"".join(r[2] for r in rows))

    def chunks(self, file: int, start: int, end: int | None) -> Iterator[Chunk]:
        """Return the chunks that overlap a range of a file."""
        table, size_bytes = self.table(), self.files[file].size_bytes
        if start >= size_bytes:
            return iter(())
        within = table.firsts[file], table.firsts[file + 1]
        first = bisect.bisect(table.offsets, start, *within) - 1
        last = bisect.bisect_left(table.offsets, size_bytes if end is None else end, *within)
        return (self._chunk(table, file, n) for n in range(first, last))

    def _chunk(self, table: _Table, file: int, n: int) -> Chunk:
        is_last = n + 1 == table.firsts[file + 1]
        end = self.files[file].size_bytes if is_last else table.offsets[n + 1]
        start, fast_sum = (
            table.offsets[n],
            table.fast_sums[n * FAST_SUM_BYTES : (n + 1) * FAST_SUM_BYTES],
        )
        fast_sum = b"" if fast_sum == _NO_SUM else fast_sum
        return Chunk(file, start, end - start, _digest(table, n), fast_sum)

    def find(self, digest: bytes) -> Chunk | None:
        table = self.table()

        def key(n: int) -> bytes:
            return _digest(table, n)

        with self._lock:
            if self._by_digest is None:
                self._by_digest = array("I", sorted(range(len(table.offsets)), key=key))
            order = self._by_digest
        at = bisect.bisect_left(order, digest, key=key)
        if at == len(order) or key(order[at]) != digest:
            return None
        return self._chunk(table, bisect.bisect(table.firsts, order[at]) - 1, order[at])

    def file_digest(self, file: int) -> str:
        """Return the BLAKE3 of the digests of a file's chunks."""
        if file not in self._file_digests:
            firsts, _, digests, _ = self.table()
            own = digests[firsts[file] * _DIGEST_BYTES : firsts[file + 1] * _DIGEST_BYTES]
            self._file_digests[file] = blake3(own).hexdigest()
        return self._file_digests[file]


def _digest(table: _Table, n: int) -> bytes:
    return table.digests[n * _DIGEST_BYTES : (n + 1) * _DIGEST_BYTES]


class RecentIndexes:
    """A cache of the indexes that were last used. Any thread may call it.

    An index grows when its chunks are first read, so all are weighed afresh whenever one is added.
    That rules out cachetools, which weighs a value only as it is stored.
    """

    def __init__(self, most_bytes: int = _MOST_KEPT_BYTES) -> None:
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._kept: OrderedDict[Path, tuple[tuple[int, ...], ChunkIndex]] = OrderedDict()

    def of(self, directory: Path) -> ChunkIndex:
        """Return a mirror's index. A manifest that has changed in any way is read again."""
        status = os.stat(directory / mirrors.MANIFEST)
        identity = status.st_ino, status.st_size, status.st_ctime_ns
        with self._lock:
            if (known := self._kept.get(directory)) and known[0] == identity:
                self._kept.move_to_end(directory)
                return known[1]
            others = list(self._kept)
        index = ChunkIndex(directory)
        gone = [other for other in others if not os.path.exists(other)]
        with self._lock:
            for other in gone:
                self._kept.pop(other, None)
            if (known := self._kept.pop(directory, None)) and known[0] == identity:
                index = known[1]  # of a fleet that asks at once, one thread reads the chunks
            cost_bytes = sum(kept.cost_bytes for _, kept in self._kept.values())
            while self._kept and (cost_bytes > self._most_bytes or len(self._kept) >= _MOST_KEPT):
                cost_bytes -= self._kept.popitem(last=False)[1][1].cost_bytes
            self._kept[directory] = identity, index
        return index
