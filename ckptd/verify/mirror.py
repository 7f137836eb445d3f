"""Writing a CPU plan to a file while the pass reads the source."""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from ckptd.formats import chunks, content
from ckptd.formats.description import Copy, Description, Storage
from ckptd.system import page_cache, sums
from ckptd.system.large_writes import CACHED_BYTES, CachedWriter, DirectWriter, Known
from ckptd.types.manifest import Chunk, Manifest, MirrorFile, TensorEntry


class MirrorWriter:
    """Writes one file of a mirror from the chunks that the pass hands it.

    A failed write is raised only by `finish`, so that the pass ends and the verdict comes.
    """

    def __init__(self, path: Path, description: Description) -> None:
        self._error: OSError | None = None
        self._description = description
        # The digest and the fast sum of each range of the mirror that the pass has hashed.
        self._hashed: dict[chunks.Range, tuple[bytes, bytes]] = {}
        literals: list[tuple[int, bytes]] = []
        self._copies: list[tuple[Copy, int]] = []  # each with its offset in the mirror
        self._size_bytes = 0
        for segment in description.plan():
            if isinstance(segment, Copy):
                if segment.size_bytes:
                    self._copies.append((segment, self._size_bytes))
                self._size_bytes += segment.size_bytes
            elif segment:
                literals.append((self._size_bytes, segment))
                self._size_bytes += len(segment)
        self._copies.sort()
        self._starts = [copy.offset for copy, _ in self._copies]
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        page_cache.reserve(self._fd, self._size_bytes)
        with contextlib.suppress(AttributeError, OSError):  # only headers are read back
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)
        self._writer: CachedWriter | DirectWriter | None = None
        try:
            self._writer = self._choose_writer(literals)
        except OSError as error:
            self._error = error

    def _choose_writer(self, literals: Known) -> CachedWriter | DirectWriter:
        targets = [target for _, target in self._copies]
        is_in_order = targets == sorted(targets) and not any(c.deflated for c, _ in self._copies)
        if self._size_bytes > CACHED_BYTES and is_in_order:
            with contextlib.suppress(AttributeError, OSError):
                return DirectWriter(self._fd, literals, self._size_bytes)
        return CachedWriter(self._fd, literals)

    def __enter__(self) -> MirrorWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()
        self._writer, self._hashed = None, {}  # `tensors` needs neither
        if self._size_bytes > CACHED_BYTES:
            page_cache.forget(self._fd, 0, 0)
        os.close(self._fd)

    def room_for(self, offset: int, size_bytes: int) -> memoryview | None:
        """Return a buffer to read this chunk of the source into, which spares `take` a copy."""
        copies = self._copies_in(offset, offset + size_bytes)
        if self._error or not isinstance(self._writer, DirectWriter) or len(copies) != 1:
            return None
        copy, target = copies[0]
        if copy.swap_bytes == 1 and 0 <= offset - copy.offset <= copy.size_bytes - size_bytes:
            return self._writer.room(target + offset - copy.offset, size_bytes)
        return None

    def _copies_in(self, start: int, end: int) -> list[tuple[Copy, int]]:
        first = max(0, bisect.bisect(self._starts, start) - 1)
        return self._copies[first : bisect.bisect_left(self._starts, end)]

    def take(self, offset: int, data: memoryview, digest: bytes | None) -> None:
        """Write whatever the plan wants from this chunk of the source. Any thread may call it."""
        end = offset + len(data)
        for copy, target in self._copies_in(offset, end):
            low, high = max(offset, copy.offset), min(end, copy.offset + copy.size_bytes)
            if low < high and not copy.deflated:
                segment = content.swapped(data[low - offset : high - offset], copy.swap_bytes)
                if digest and high - low == len(data) and copy.swap_bytes == 1:
                    self._hashed[target + low - copy.offset, len(data)] = (
                        digest,
                        sums.fast_sum(data),
                    )
                self._write(target + low - copy.offset, segment)  # the writer may then reuse `data`

    def take_inflated(self, storage: Storage, start: int, data: memoryview) -> None:
        if (target := self._target(storage)) is not None:
            self._write(target + start, content.swapped(data, self._copy_of(storage)[0].swap_bytes))

    def finish(self) -> None:
        """Sync the file, or raise the first failure."""
        if self._error:
            raise self._error
        assert self._writer
        self._writer.finish()
        os.fsync(self._fd)

    def add_to(self, manifest: Manifest, path: str) -> None:
        """Add the file and its chunks to a manifest.

        Only the chunks that differ from the source's, such as headers, are read back.
        """
        index = len(manifest.files)
        manifest.files.append(MirrorFile(path, self._size_bytes))
        placed = ((self._target(s), s.size_bytes) for s in self._description.storages)
        ranges = sorted((offset, size) for offset, size in placed if offset is not None)
        for offset, size in chunks.cut(ranges, self._size_bytes):
            hashes = self._hashed.get((offset, size)) or self._read_back(offset, size)
            manifest.chunks.append(Chunk(index, offset, size, *hashes))

    def _read_back(self, offset: int, size_bytes: int) -> tuple[bytes, bytes]:
        data = os.pread(self._fd, size_bytes, offset)
        return blake3(data).digest(), sums.fast_sum(data)

    def tensors(self, file: int) -> Iterator[TensorEntry]:
        big_endian = self._description.big_endian
        for t in self._description.tensors:
            start = self._target(t.storage) if t.storage else None
            offset = None if start is None or not t.elements else start + t.offset_bytes
            yield t.entry(file, offset, big_endian)

    def _target(self, storage: Storage) -> int | None:
        if storage.offset is None or not storage.size_bytes or storage.text_dtype:
            return None
        copy, target = self._copy_of(storage)
        if storage.packed_bytes is not None and not copy.deflated:  # it is copied as it is
            return None
        return target + storage.offset - copy.offset

    def _copy_of(self, storage: Storage) -> tuple[Copy, int]:
        return self._copies[bisect.bisect(self._starts, storage.offset or 0) - 1]

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        if self._writer and self._error is None:
            try:
                self._writer.write(offset, data)
            except OSError as error:
                self._error = error
