"""Reading a published mirror. Every method blocks."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from ckptd.store import mirrors
from ckptd.store.chunk_index import ChunkIndex, RecentIndexes
from ckptd.system import page_cache
from ckptd.types.errors import reason
from ckptd.types.manifest import Chunk, Manifest

_BEHIND_BYTES = 8 << 20  # the kernel drops only whole folios
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EIO)
_recent = RecentIndexes()


class Rotten(Exception):
    """The mirror is no longer what was published. Other failures to read it are an OSError."""


@contextlib.contextmanager
def _damage_is_rot() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Rotten(f"its manifest is damaged ({error})") from None
    except OSError as error:
        if error.errno not in _SIGNS_OF_DAMAGE:
            raise
        raise Rotten(f"it cannot be read ({reason(error)})") from None


class Mirror:
    """Reads a mirror's files, and checks them by its manifest. For one thread at a time."""

    def __init__(self, directory: Path, *, shared: bool = False) -> None:
        """Open a mirror. A `shared` one takes its manifest from memory, if that was lately read."""
        self.directory = directory
        self._open: tuple[int, int] | None = None  # a file's index and its descriptor
        self._last: tuple[Chunk, bytes] | None = None  # many small reads may fall in one chunk
        with _damage_is_rot():
            self._index = _recent.of(directory) if shared else ChunkIndex(directory)
        self.files, self.is_directory = self._index.files, self._index.is_directory

    def close(self) -> None:
        opened, self._open = getattr(self, "_open", None), None
        if opened:
            os.close(opened[1])

    __del__ = close  # a cancelled call cannot close it while its thread may still be reading

    def pages(self) -> Iterator[Manifest]:
        with _damage_is_rot():
            yield from mirrors.read_manifest(self.directory)

    def with_table(self) -> Mirror:
        """Find out now whether the list of chunks is sound."""
        with _damage_is_rot():
            self._index.table()
        return self

    def number_of(self, path: str) -> int | None:
        return self._index.numbers.get(path)

    def chunks(self, file: int, start: int = 0, end: int | None = None) -> Iterator[Chunk]:
        """Return the chunks that overlap a range of a file."""
        with _damage_is_rot():
            return self._index.chunks(file, start, end)

    def find(self, digest: bytes) -> Chunk | None:
        with _damage_is_rot():
            return self._index.find(digest)

    def file_digest(self, file: int) -> str:
        with _damage_is_rot():
            return self._index.file_digest(file)

    def descriptor(self, file: int) -> int:
        """Open a file, following no link. The descriptor is good until another is asked for."""
        if self._open is None or self._open[0] != file:
            self.close()
            top = Path(os.path.realpath(self.directory.parent), self.directory.name, mirrors.FILES)
            path = top / self.files[file].path
            if os.path.realpath(path) != str(path) or not path.is_relative_to(top):
                raise Rotten(f"{self.files[file].path} leads out of it")
            with _damage_is_rot():
                self._open = file, os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            if os.fstat(self._open[1]).st_size != self.files[file].size_bytes:
                self.close()
                raise Rotten(f"{self.files[file].path} has the wrong size")
        assert self._open
        return self._open[1]

    def read_unchecked(self, file: int, offset: int, size_bytes: int) -> bytes:
        with _damage_is_rot():
            data = os.pread(self.descriptor(file), size_bytes, offset)
        if len(data) < size_bytes:
            raise Rotten(f"{self.files[file].path} has been cut short")
        return data

    def read_chunk(self, chunk: Chunk) -> bytes:
        data = self.read_unchecked(chunk.file, chunk.offset, chunk.size_bytes)
        if blake3(data).digest() != chunk.digest:
            path = self.files[chunk.file].path
            raise Rotten(f"the bytes of {path} at offset {chunk.offset:,} have changed")
        return data

    def read(self, file: int, offset: int, size_bytes: int) -> bytes:
        end = offset + size_bytes
        return b"".join(
            self._recall(chunk)[max(0, offset - chunk.offset) : end - chunk.offset]
            for chunk in self.chunks(file, offset, end)
        )

    def _recall(self, chunk: Chunk) -> bytes:
        if self._last is None or self._last[0] != chunk:
            self._last = chunk, self.read_chunk(chunk)
        return self._last[1]

    def verify(self) -> None:
        for _ in self.pages():
            pass
        for file in () if mirrors.is_manifest_only(self.directory) else range(len(self.files)):
            page_cache.forget(self.descriptor(file), 0, 0)  # the disk's bytes, not the cache's
            for chunk in self.chunks(file):
                self.read_chunk(chunk)
                page_cache.forget(
                    self.descriptor(file),
                    max(0, chunk.offset - _BEHIND_BYTES),
                    min(chunk.offset + 1, _BEHIND_BYTES),
                )
