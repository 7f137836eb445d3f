"""Finding lost writes in a file that has no checksums.

A file system loses whole pages, so a hole starts and ends on 4 KiB offsets of the *file*. Zeros
that training made (untouched Adam rows, fresh LoRA matrices, padding) start and end on the rows
of a *tensor*, or come in many runs. Only a run that fits the first pattern and not the second is
reported.
"""

import bisect
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckptd.formats import dtypes
from ckptd.formats.description import Storage

PAGE_BYTES = 4096
_HOLE_BYTES = 64 << 10
_HOLE_AT_END_BYTES = 256
_RUN_BYTES = 8 << 10
_SPARSE_RUNS = 4  # a storage with this many runs is sparse by nature
_PAGE_SLACK_BYTES = 16  # the values beside a hole may have zero bytes of their own
_ROW_SLACK_BYTES = 8
_SHORTEST_ROW_BYTES = 128  # with shorter rows, any offset is near the edge of one

Run = tuple[int, int]  # start and end in the file


class Hole(NamedTuple):
    """A run of zeros in the file, and the storage that it cuts."""

    start: int
    end: int
    storage: Storage


def zero_runs(data: memoryview, offset: int) -> list[Run]:
    """The runs of zeros in a chunk that fill a page of it or touch one of its ends."""
    values = np.frombuffer(data, np.uint8)
    size = len(values)
    whole = size - size % PAGE_BYTES
    pages = values[:whole].view(np.uint64).reshape(-1, PAGE_BYTES // 8)
    suspects = np.flatnonzero(pages[:, 0] == 0)
    seeds = [(0, 0), (size, size)]
    if len(suspects):
        blank = np.zeros(len(pages) + 2, np.int8)
        blank[suspects + 1] = ~pages[suspects].any(axis=1)
        edges = (np.flatnonzero(np.diff(blank)) * PAGE_BYTES).tolist()
        seeds[1:1] = zip(edges[::2], edges[1::2], strict=True)

    runs: list[Run] = []
    for start, end in seeds:
        before = bytes(data[max(0, start - PAGE_BYTES) : start])
        after = bytes(data[end : end + PAGE_BYTES])
        start -= len(before) - len(before.rstrip(b"\0"))
        end += len(after) - len(after.lstrip(b"\0"))
        if start < end:
            runs.append((offset + start, offset + end))
    return runs


class HoleFinder:
    """Joins the chunks' runs, given in file order, and keeps those that look like holes."""

    def __init__(self, storages: list[Storage], file_bytes: int) -> None:
        self._storages = storages
        self._starts = [storage.offset or 0 for storage in storages]
        self._file_bytes = file_bytes
        self._open: Run = (0, 0)
        self._run_counts: Counter[Storage] = Counter()
        self._holes: list[Hole] = []

    def add(self, runs: list[Run]) -> None:
        for start, end in runs:
            if start <= self._open[1]:
                self._open = (self._open[0], max(end, self._open[1]))
            else:
                self._close()
                self._open = (start, end)

    def finish(self) -> list[Hole]:
        self._close()
        return [hole for hole in self._holes if self._run_counts[hole.storage] < _SPARSE_RUNS]

    def _close(self) -> None:
        start, end = self._open
        at_end = end == self._file_bytes
        if end - start < (_HOLE_AT_END_BYTES if at_end else _RUN_BYTES):
            return
        first = self._storage_at(start + _PAGE_SLACK_BYTES)
        last = self._storage_at(end - 1 - _PAGE_SLACK_BYTES)
        self._run_counts.update({storage for storage in (first, last) if storage})
        if -start % PAGE_BYTES > _PAGE_SLACK_BYTES:
            return
        if not at_end and (end % PAGE_BYTES > _PAGE_SLACK_BYTES or end - start < _HOLE_BYTES):
            return
        for storage, edge in ((first, start), (last, end)):
            if storage is None or self._run_counts[storage] >= _SPARSE_RUNS:
                continue
            floats = any(dtypes.lookup(tensor.dtype).floats for tensor in storage.tensors)
            if (floats or end - start >= _HOLE_BYTES) and _cuts_a_row(storage, edge):
                self._holes.append(Hole(start, end, storage))
                return

    def _storage_at(self, offset: int) -> Storage | None:
        index = bisect.bisect(self._starts, offset) - 1
        if index >= 0 and offset < self._starts[index] + self._storages[index].size_bytes:
            return self._storages[index]
        return None


def _cuts_a_row(storage: Storage, file_offset: int) -> bool:
    """Whether the offset lies inside a tensor, and on no edge of any tensor or row."""
    distances = list(_distances_to_edges(storage, file_offset - (storage.offset or 0)))
    return bool(distances) and min(distances) >= _ROW_SLACK_BYTES


def _distances_to_edges(storage: Storage, offset: int) -> Iterator[int]:
    for tensor in storage.tensors:
        width = dtypes.lookup(tensor.dtype).size_bytes
        span, at = tensor.span_elements * width, offset - tensor.offset_bytes
        if -_ROW_SLACK_BYTES < at < span + _ROW_SLACK_BYTES:
            rows = [step * width for step in tensor.strides if step * width >= _SHORTEST_ROW_BYTES]
            for length in filter(None, (*rows, span)):
                yield min(at % length, -at % length)
