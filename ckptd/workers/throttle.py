"""How a worker reads the trainer's files: no faster than it may, and leaving no pages behind."""

import fcntl
import os
import resource
import struct
import threading
import time
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckptd.formats.reader import FileReader
from ckptd.system import page_cache

_LARGE_BYTES = 64 << 20
_STRETCH_BYTES = 16 << 20
_NAP_SECONDS = 0.2
_TIME = struct.Struct("d")


class ReadRate(NamedTuple):
    """The workers share one rate, through a file that holds the time when it is next free."""

    path: Path
    bytes_per_second: int | None

    def reset(self) -> None:
        if self.bytes_per_second:
            self.path.write_bytes(_TIME.pack(0))

    def spend(self, size_bytes: int) -> None:
        if not self.bytes_per_second:
            return
        with self.path.open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            (free_at,) = _TIME.unpack(file.read(_TIME.size))
            free_at = (
                max(free_at, time.monotonic() - _NAP_SECONDS) + size_bytes / self.bytes_per_second
            )
            os.pwrite(file.fileno(), _TIME.pack(free_at), 0)
            fcntl.flock(file, fcntl.LOCK_UN)
            while (left := free_at - time.monotonic()) > 0:
                time.sleep(min(left, _NAP_SECONDS))
                os.pread(file.fileno(), 1, 0)  # a worker that does no I/O is taken to hang


class Throttle:
    """Called after each read of one check, from any of its threads."""

    def __init__(self, rate: ReadRate) -> None:
        self._rate = rate
        self._was_cold: WeakKeyDictionary[FileReader, bool] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def __call__(self, reader: FileReader, offset: int, size_bytes: int) -> None:
        self._rate.spend(size_bytes)
        if reader.size_bytes >= _LARGE_BYTES:
            with self._lock:
                if reader not in self._was_cold:
                    self._was_cold[reader] = _is_cold(reader)
            crosses = (offset + size_bytes) // _STRETCH_BYTES > offset // _STRETCH_BYTES
            if self._was_cold[reader] and crosses:
                start = max(0, offset - 8 * _STRETCH_BYTES)
                page_cache.forget(reader.fd, start, max(1, offset - start))


def _is_cold(reader: FileReader) -> bool:
    """A file that the trainer has just written is in the cache anyway, and is left there."""
    try:
        blocks_read = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        os.pread(reader.fd, 1, reader.size_bytes * 3 // 7)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > blocks_read
    except (AttributeError, OSError):
        return False
