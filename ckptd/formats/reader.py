"""The read-at-offset interface through which every format sees its bytes."""

from __future__ import annotations

import bisect
import errno
import itertools
import os
import stat
from collections.abc import Callable
from typing import Protocol

from ckptd.types.stamp import Stamp

AfterRead = Callable[["FileReader", int, int], None]  # given the offset and size of each read


class SourceChanged(Exception):
    """The file changed while it was being read, so nothing learnt from it counts."""


class Reader(Protocol):
    """A source of bytes, which several threads may read at once."""

    size_bytes: int

    def read(self, offset: int, size_bytes: int) -> bytes:
        """Return the bytes in this range; fewer only where the source ends."""
        buffer = bytearray(max(0, min(size_bytes, self.size_bytes - offset)))
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from a range that lies within the source."""


class Window:
    """A range of another reader, seen as a source of its own."""

    def __init__(self, reader: Reader, offset: int, size_bytes: int) -> None:
        self._reader = reader
        self._offset = offset
        self.size_bytes = size_bytes

    def read(self, offset: int, size_bytes: int) -> bytes:
        return self._reader.read(self._offset + offset, min(size_bytes, self.size_bytes - offset))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._reader.read_into(self._offset + offset, buffer)


class Chain(Reader):
    """Bytes and readers end to end, seen as one source."""

    def __init__(self, segments: list[bytes | Reader]) -> None:
        self._segments = segments
        sizes = (
            len(segment) if isinstance(segment, bytes) else segment.size_bytes
            for segment in segments
        )
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self.size_bytes = self._starts[-1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            index = bisect.bisect(self._starts, offset) - 1
            segment, at = self._segments[index], offset - self._starts[index]
            count = min(len(buffer), self._starts[index + 1] - offset)
            if isinstance(segment, bytes):
                buffer[:count] = segment[at : at + count]
            else:
                segment.read_into(at, buffer[:count])
            buffer, offset = buffer[count:], offset + count


class FileReader:
    """Reads a local file with `pread`. A mapping would raise SIGBUS if it were truncated."""

    def __init__(self, path: str | os.PathLike[str], after_read: AfterRead | None = None) -> None:
        self._after_read = after_read
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO would block
        try:
            status = os.fstat(self.fd)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            os.set_blocking(self.fd, True)
        except OSError:
            os.close(self.fd)
            raise
        self.stamp = Stamp.of(status)
        self.size_bytes = status.st_size

    def __enter__(self) -> FileReader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.fd)

    def read(self, offset: int, size_bytes: int) -> bytes:
        wanted = min(size_bytes, self.size_bytes - offset)
        if wanted <= 0:
            return b""
        data = os.pread(self.fd, wanted, offset)
        if self._after_read:
            self._after_read(self, offset, len(data))
        if len(data) < wanted:
            rest = bytearray(wanted - len(data))
            self.read_into(offset + len(data), memoryview(rest))
            data += rest
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = os.preadv(self.fd, [buffer], offset)
            if not count:
                raise SourceChanged
            if self._after_read:
                self._after_read(self, offset, count)
            buffer, offset = buffer[count:], offset + count

    def ensure_unchanged(self) -> None:
        """Raise `SourceChanged` if the file was written since it was opened.

        Losing its name moves a file's ctime too, but leaves what was read as good as before.
        """
        status = os.fstat(self.fd)
        now = Stamp.of(status)
        if now != self.stamp and not (status.st_nlink == 0 and now.same_save(self.stamp)):
            raise SourceChanged
