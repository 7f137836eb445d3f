"""Two ways to write a large file from several threads, and leave the page cache to others."""

from __future__ import annotations

import bisect
import errno
import fcntl
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptd.system import memory, page_cache
from ckptd.system.durable import write_at

CACHED_BYTES = 128 << 20  # a smaller file stays in the cache
_FLUSH_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20  # a multiple of a huge page, and of any disk's sector
_WRITES_AT_ONCE = 3

Known = Sequence[tuple[int, bytes]]  # the parts of a file that are at hand, by rising offset


class CachedWriter:
    """Writes through the page cache, in any order.

    It has the disk work meanwhile, and leaves only the last pages cached.
    """

    def __init__(self, fd: int, known: Known) -> None:
        self._fd = fd
        self._flushed = self._forgotten = 0
        self._flushing = threading.Lock()
        for offset, data in known:
            write_at(fd, offset, data)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        write_at(self._fd, offset, data)
        if offset < self._flushed + 2 * _FLUSH_BYTES or not self._flushing.acquire(blocking=False):
            return
        try:
            page_cache.start_writeback(self._fd, self._flushed, _FLUSH_BYTES)
            self._flushed += _FLUSH_BYTES
            if self._flushed > self._forgotten + CACHED_BYTES:
                page_cache.await_writeback(self._fd, self._forgotten, _FLUSH_BYTES)
                page_cache.forget(self._fd, self._forgotten, _FLUSH_BYTES)
                self._forgotten += _FLUSH_BYTES
        finally:
            self._flushing.release()

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass


@dataclass
class _Block:
    buffer: memoryview
    missing_bytes: int


class DirectWriter:
    """Gathers whole blocks and writes them with `O_DIRECT`, at a fraction of the CPU time.

    Each byte must come exactly once, and roughly in order, since a block is held until it is whole.
    It owns those blocks, under `_lock`, and the threads that wait for the disk. The descriptor is
    its alone until `finish`.
    """

    def __init__(self, fd: int, known: Known, size_bytes: int) -> None:
        """Raises `OSError` if the file system cannot write directly."""
        self._fd, self._known, self._size_bytes = fd, known, size_bytes
        self._flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        fcntl.fcntl(fd, fcntl.F_SETFL, self._flags | os.O_DIRECT)
        self._blocks: dict[int, _Block] = {}  # by offset
        self._unbegun = set(range(0, size_bytes, _BLOCK_BYTES))
        self._spare: list[memoryview] = []
        self._last = memoryview(b"")  # if it is short, it may not end on a sector
        self._error: OSError | None = None
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(_WRITES_AT_ONCE)
        self._threads = ThreadPoolExecutor(_WRITES_AT_ONCE, "ckptd-direct")

    def room(self, offset: int, size_bytes: int) -> memoryview | None:
        """Return the buffer that these bytes will lie in, if they fall within one block.

        Bytes that are read straight into it need no copying by `write`.
        """
        if (at := offset % _BLOCK_BYTES) + size_bytes > _BLOCK_BYTES:
            return None
        return self._buffer(offset - at)[at : at + size_bytes]

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if self._error:
            raise self._error
        view = memoryview(data)
        while view:
            at = offset % _BLOCK_BYTES
            part, start = view[: _BLOCK_BYTES - at], offset - at
            buffer = self._buffer(start)
            if part.obj is not buffer.obj:  # or it was read into its `room`
                buffer[at : at + len(part)] = part
            self._count(start, len(part))
            view, offset = view[len(part) :], offset + len(part)

    def finish(self) -> None:
        """Write all that is left, and wait for it. The file is not yet synced."""
        for start in sorted(self._unbegun):  # these hold only what was known
            self._begin(start)
            self._count(start, 0)
        self.close()
        if self._error:
            raise self._error
        if self._blocks:
            raise OSError(errno.EIO, "A part of the file was never written")
        write_at(self._fd, self._size_bytes - len(self._last), self._last)

    def close(self) -> None:
        self._threads.shutdown()
        fcntl.fcntl(self._fd, fcntl.F_SETFL, self._flags)

    def _buffer(self, start: int) -> memoryview:
        with self._lock:
            return (self._blocks.get(start) or self._begin(start)).buffer

    def _begin(self, start: int) -> _Block:
        self._unbegun.remove(start)
        end = min(start + _BLOCK_BYTES, self._size_bytes)
        buffer = self._spare.pop() if self._spare else memory.aligned_buffer(_BLOCK_BYTES)
        block = self._blocks[start] = _Block(buffer[: end - start], end - start)
        first, last = (
            bisect.bisect(self._known, at, key=lambda part: part[0]) for at in (start, end)
        )
        for offset, data in self._known[max(0, first - 1) : last]:
            low, high = max(start, offset), min(end, offset + len(data))
            if low < high:
                buffer[low - start : high - start] = data[low - offset : high - offset]
                block.missing_bytes -= high - low
        return block

    def _count(self, start: int, size_bytes: int) -> None:
        with self._lock:
            block = self._blocks[start]
            block.missing_bytes -= size_bytes
            if block.missing_bytes:
                return
            del self._blocks[start]
        if len(block.buffer) < _BLOCK_BYTES:
            self._last = block.buffer
        else:
            self._turns.acquire()
            self._threads.submit(self._flush, start, block.buffer)

    def _flush(self, start: int, buffer: memoryview) -> None:
        try:
            write_at(self._fd, start, buffer)
        except OSError as error:
            self._error = self._error or error
        finally:
            self._spare.append(buffer)
            self._turns.release()
