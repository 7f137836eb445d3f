"""Writing a CPU plan to a file while the pass reads the source."""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from ckptd.formats import chunks, content
from ckptd.formats.description import Copy, Description, Storage
from ckptd.system import page_cache
from ckptd.system.durable import write_at
from ckptd.types.manifest import Chunk, Manifest, MirrorFile, TensorEntry

_FLUSH_BYTES = 16 << 20
_CACHED_BYTES = 128 << 20


class MirrorWriter:
    """A failed write is raised only by `finish`, so that the pass ends and the verdict comes."""

    def __init__(self, path: Path, description: Description) -> None:
        self._error: OSError | None = None
        self._description = description
        self._digests: dict[chunks.Range, bytes] = {}  # of mirror ranges that the pass has hashed
        literals: list[tuple[int, bytes]] = []
        self._copies: list[tuple[Copy, int]] = []  # each with its offset in the mirror
        self._size_bytes = 0
        for piece in description.plan():
            if isinstance(piece, Copy):
                if piece.size_bytes:
                    self._copies.append((piece, self._size_bytes))
                self._size_bytes += piece.size_bytes
            else:
                literals.append((self._size_bytes, piece))
                self._size_bytes += len(piece)
        self._copies.sort()
        self._starts = [copy.offset for copy, _ in self._copies]
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self._flushed = self._forgotten = 0
        self._flushing = threading.Lock()
        page_cache.reserve(self._fd, self._size_bytes)
        with contextlib.suppress(AttributeError, OSError):  # only headers are read back
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)
        for offset, literal in literals:
            self._write(offset, literal, is_in_order=False)

    def __enter__(self) -> MirrorWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._size_bytes > _CACHED_BYTES:
            page_cache.forget(self._fd, 0, 0)
        os.close(self._fd)

    def take(self, offset: int, data: memoryview, digest: bytes | None) -> None:
        """Write whatever the plan wants from this chunk of the source. Any thread may call it."""
        end = offset + len(data)
        first = max(0, bisect.bisect(self._starts, offset) - 1)
        for copy, target in self._copies[first : bisect.bisect_left(self._starts, end)]:
            low, high = max(offset, copy.offset), min(end, copy.offset + copy.size_bytes)
            if low < high and not copy.deflated:
                piece = content.swapped(data[low - offset : high - offset], copy.swap_bytes)
                self._write(target + low - copy.offset, piece)
                if digest and high - low == len(data) and copy.swap_bytes == 1:
                    self._digests[target + low - copy.offset, len(data)] = digest

    def take_inflated(self, storage: Storage, start: int, data: memoryview) -> None:
        if (target := self._target(storage)) is not None:
            self._write(target + start, content.swapped(data, self._copy_of(storage)[0].swap_bytes))

    def finish(self) -> None:
        """Sync the file, or raise the first failure."""
        if self._error:
            raise self._error
        os.fsync(self._fd)

    def add_to(self, manifest: Manifest, path: str) -> None:
        """Only the chunks that differ from the source's, such as headers, are read back."""
        index = len(manifest.files)
        manifest.files.append(MirrorFile(path, self._size_bytes))
        placed = ((self._target(s), s.size_bytes) for s in self._description.storages)
        ranges = sorted((offset, size) for offset, size in placed if offset is not None)
        for offset, size in chunks.cut(ranges, self._size_bytes):
            digest = self._digests.get((offset, size)) or self._read_digest(offset, size)
            manifest.chunks.append(Chunk(index, offset, size, digest))
        manifest.tensors += self._tensors(index)

    def _read_digest(self, offset: int, size_bytes: int) -> bytes:
        return blake3(os.pread(self._fd, size_bytes, offset)).digest()

    def _tensors(self, file: int) -> Iterator[TensorEntry]:
        big_endian = self._description.big_endian
        for t in self._description.tensors:
            start = self._target(t.storage) if t.storage else None
            offset = None if start is None or not t.elements else start + t.offset_bytes
            form = t.name, t.part, t.dtype, t.shape, t.strides, t.device or ""
            yield TensorEntry(*form, file, offset, big_endian, t.whole_shape, t.origin)

    def _target(self, storage: Storage) -> int | None:
        if storage.offset is None or not storage.size_bytes or storage.text_dtype:
            return None
        copy, target = self._copy_of(storage)
        if storage.packed_bytes is not None and not copy.deflated:  # it is copied as it is
            return None
        return target + storage.offset - copy.offset

    def _copy_of(self, storage: Storage) -> tuple[Copy, int]:
        return self._copies[bisect.bisect(self._starts, storage.offset or 0) - 1]

    def _write(self, offset: int, data: bytes | memoryview, *, is_in_order: bool = True) -> None:
        if self._error is None:
            try:
                write_at(self._fd, offset, data)
                if is_in_order:
                    self._write_behind(offset)
            except OSError as error:
                self._error = error

    def _write_behind(self, reached: int) -> None:
        """The disk works during the pass, and only the last pages stay in the cache."""
        if reached < self._flushed + 2 * _FLUSH_BYTES or not self._flushing.acquire(blocking=False):
            return
        try:
            page_cache.start_writeback(self._fd, self._flushed, _FLUSH_BYTES)
            self._flushed += _FLUSH_BYTES
            if self._flushed > self._forgotten + _CACHED_BYTES:
                page_cache.await_writeback(self._fd, self._forgotten, _FLUSH_BYTES)
                page_cache.forget(self._fd, self._forgotten, _FLUSH_BYTES)
                self._forgotten += _FLUSH_BYTES
        finally:
            self._flushing.release()
