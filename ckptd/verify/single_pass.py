"""Reading each byte once, on several threads, for every check and for the mirror.

A thread reads a chunk into its own buffer and, while that is in cache, does the CRC, the value
scans, the digest and the write. Those all release the GIL. The calling thread folds the results
together in file order, and only a few batches are in flight, so memory does not follow file size.
"""

from __future__ import annotations

import bisect
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from blake3 import blake3
from zlib_ng import zlib_ng

from ckptd.formats import chunks, content, dtypes, zip_read
from ckptd.formats.description import Description, Storage, Tensor
from ckptd.formats.dtypes import FloatBits
from ckptd.formats.reader import Reader
from ckptd.system.cores import usable_cores
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.report import Finding
from ckptd.verify import holes, non_finite, samples
from ckptd.verify.mirror import MirrorWriter
from ckptd.verify.non_finite import Peak, Portion, Tally

_BATCH_BYTES = 8 << 20
_MOST_THREADS = 8

_Chunk = tuple[int, int, list[Storage]]  # offset, size in bytes, and the storages in it


@dataclass
class Observations:
    """What one pass saw of one file. Its threads add to `not_blank`; the caller's does the rest."""

    crcs: dict[Storage, int] = field(default_factory=dict)
    undecodable: list[Storage] = field(default_factory=list)
    non_finite: dict[Tensor, Tally] = field(default_factory=dict)
    peaks: dict[FloatBits, dict[Storage, int]] = field(default_factory=dict)
    not_blank: set[Storage] = field(default_factory=set)  # those with a byte other than zero
    holes: list[holes.Hole] = field(default_factory=list)
    digest: bytes | None = None  # of the whole source
    below_zero: dict[Tensor, float] = field(default_factory=dict)  # a variance's lowest value
    findings: list[Finding] = field(default_factory=list)

    def peak(self, tensor: Tensor) -> float:
        """The largest magnitude in the tensor's whole storage. 0 unless it is of plain floats."""
        bits = dtypes.lookup(tensor.dtype).floats
        if not (tensor.storage and bits and tensor.dtype in samples.FLOATS):
            return 0
        return non_finite.magnitude(self.peaks.get(bits, {}).get(tensor.storage, 0), tensor.dtype)

    def reaching(self, magnitude: float) -> list[Storage]:
        """List the storages whose peak may be so high, far faster than by asking each tensor."""
        least = {dtypes.lookup(d).floats: non_finite.bits_of(magnitude, d) for d in samples.FLOATS}
        each = ((least.get(bits, 0), tops) for bits, tops in self.peaks.items())
        return [storage for low, tops in each for storage, top in tops.items() if top >= low]

    def add_peaks(self, peaks: Iterable[Peak]) -> None:
        for storage, bits, top in peaks:
            tops = self.peaks.setdefault(bits, {})
            if tops.setdefault(storage, top) < top:
                tops[storage] = top


@dataclass
class _Batch:
    crcs: list[tuple[Storage, int, int]] = field(default_factory=list)  # with the size covered
    undecodable: list[Storage] = field(default_factory=list)
    non_finite: list[tuple[Tensor, Tally]] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    below_zero: list[tuple[Tensor, float]] = field(default_factory=list)
    zero_runs: list[holes.Run] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)


def observe(
    reader: Reader,
    description: Description,
    *,
    digest: bool = False,
    mirror: MirrorWriter | None = None,
) -> Observations:
    """Read a file once, and return what was seen. It also feeds the mirror, if one is given."""
    return _Pass(reader, description, digest, mirror).run()


class _Pass:
    def __init__(
        self, reader: Reader, description: Description, digest: bool, mirror: MirrorWriter | None
    ) -> None:
        self.reader = reader
        self.description = description
        self.digest = digest
        self.mirror = mirror
        self.seen = Observations()
        self.scanner = non_finite.Scanner(description.big_endian)
        self.local = threading.local()
        present = [s for s in description.storages if s.offset is not None and s.size_bytes]
        in_order = sorted(present, key=operator.attrgetter("offset"))
        self.plain = [storage for storage in in_order if storage.packed_bytes is None]
        self.packed = [storage for storage in in_order if storage.packed_bytes is not None]

    def run(self) -> Observations:
        seen, whole = self.seen, blake3()
        finder = holes.HoleFinder(self.plain, self.reader.size_bytes)
        # With a mirror the disk sets the pace, and more threads would only take a trainer's time.
        cores = max(1, usable_cores() // 2) if self.mirror else usable_cores()
        threads = min(cores, _MOST_THREADS) if self.reader.size_bytes > _BATCH_BYTES else 1
        for batch in _in_order(self.tasks(), threads):
            for storage, crc, size in batch.crcs:
                before = seen.crcs.get(storage)
                seen.crcs[storage] = (
                    crc if before is None else zlib_ng.crc32_combine(before, crc, size)
                )
            for tensor, tally in batch.non_finite:
                if seen.non_finite.setdefault(tensor, tally) is not tally:
                    seen.non_finite[tensor].add(tally)
            seen.add_peaks(batch.peaks)
            for tensor, lowest in batch.below_zero:
                seen.below_zero[tensor] = min(seen.below_zero.get(tensor, 0), lowest)
            seen.undecodable += batch.undecodable
            finder.add(batch.zero_runs)
            whole.update(b"".join(batch.digests))
        seen.not_blank = seen.not_blank.copy()  # a set that has grown takes up to twice the room
        seen.holes = finder.finish()
        seen.digest = whole.digest() if self.digest else None
        return seen

    def tasks(self) -> Iterator[Callable[[], _Batch]]:
        batch: list[_Chunk] = []
        batch_bytes = 0
        for chunk in self.chunks():
            if chunk[2] or self.digest or self.mirror:
                batch.append(chunk)
                batch_bytes += chunk[1]
            if batch_bytes >= _BATCH_BYTES:
                yield partial(self.read_chunks, batch)
                batch, batch_bytes = [], 0
        yield partial(self.read_chunks, batch)
        yield from (partial(self.read_packed, storage) for storage in self.packed)
        yield self.read_inline

    def chunks(self) -> Iterator[_Chunk]:
        starts = [storage.offset or 0 for storage in self.plain]
        sizes = [storage.size_bytes for storage in self.plain]
        ends = list(map(operator.add, starts, sizes))
        for offset, size in chunks.cut(zip(starts, sizes, strict=True), self.reader.size_bytes):
            first, last = bisect.bisect(ends, offset), bisect.bisect_left(starts, offset + size)
            yield offset, size, self.plain[first:last]

    def read_chunks(self, todo: list[_Chunk]) -> _Batch:
        if not hasattr(self.local, "buffer"):
            self.local.buffer = memoryview(bytearray(CHUNK_BYTES))
        batch = _Batch()
        for offset, size, storages in todo:
            room = self.mirror and self.mirror.room_for(offset, size)
            data: memoryview = room or self.local.buffer[:size]
            self.reader.read_into(offset, data)
            portions = []
            for storage in storages:
                at = (storage.offset or 0) - offset
                start, end = 0 if at < 0 else at, at + storage.size_bytes
                portions.append(Portion(storage, start - at, data[start:end]))
            self.scan(portions, batch)
            if not self.description.checksummed:
                batch.zero_runs += holes.zero_runs(data, offset)
            digest = blake3(data).digest() if self.digest else None
            if digest:
                batch.digests.append(digest)
            if self.mirror:
                self.mirror.take(offset, data, digest)
        return batch

    def read_packed(self, storage: Storage) -> _Batch:
        batch = _Batch()
        try:
            for index, block in enumerate(content.blocks(self.reader, storage)):
                portion = Portion(storage, index * CHUNK_BYTES, memoryview(block))
                self.scan([portion], batch)
                if self.mirror and not storage.text_dtype:
                    self.mirror.take_inflated(storage, portion.start, portion.data)
        except zip_read.Undecodable:
            batch.undecodable.append(storage)
        return batch

    def read_inline(self) -> _Batch:
        batch = _Batch()
        for tensor in self.description.tensors:
            if tensor.storage and tensor.storage.inline:
                self.scan([Portion(tensor.storage, 0, memoryview(tensor.storage.inline))], batch)
        return batch

    def scan(self, portions: list[Portion], batch: _Batch) -> None:
        not_blank = self.seen.not_blank
        for portion in portions:
            storage, data = portion.storage, portion.data
            if storage.crc is not None:
                batch.crcs.append((storage, zlib_ng.crc32(data), len(data)))
            if storage not in not_blank and (
                data[0] or any(data[:8]) or np.frombuffer(data, np.uint8).max()
            ):
                not_blank.add(storage)
        peaks, tallies = self.scanner.scan(portions)
        batch.peaks += peaks
        batch.non_finite += tallies
        batch.below_zero += self.scanner.below_zero(portions)


def _in_order(tasks: Iterable[Callable[[], _Batch]], threads: int) -> Iterator[_Batch]:
    if threads == 1:
        yield from (task() for task in tasks)
        return
    with ThreadPoolExecutor(threads, "ckptd-pass") as pool:
        running: deque[Future[_Batch]] = deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > 3 * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
