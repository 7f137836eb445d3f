"""Hints on large files, to write them fast and keep them from crowding the page cache."""

import contextlib
import ctypes
import errno
import os
from ctypes import c_int64

_libc = ctypes.CDLL(None, use_errno=True)
_fallocate, _sync_file_range = (getattr(_libc, n, None) for n in ("fallocate", "sync_file_range"))


def reserve(fd: int, size_bytes: int) -> None:
    """Set aside disk space for a large file if that can be done. Writes then cost less."""
    if size_bytes >= 1 << 20 and _fallocate:
        _fallocate(fd, 0, c_int64(0), c_int64(size_bytes))


def forget(fd: int, offset: int, size_bytes: int) -> None:
    """Let the kernel drop these pages before it drops a trainer's. A size of 0 means the rest."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(fd, offset, size_bytes, os.POSIX_FADV_DONTNEED)


def await_writeback(fd: int, offset: int, size_bytes: int) -> None:
    """Wait until this range is on the disk, and raise if writing it failed.

    The kernel reports a failed write only once, so a later fsync would not.
    """
    has_failed = _sync_file_range and _sync_file_range(fd, c_int64(offset), c_int64(size_bytes), 7)
    if has_failed and (number := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
        raise OSError(number, os.strerror(number))


def start_writeback(fd: int, offset: int, size_bytes: int) -> None:
    """Have the disk work while the rest is still being written, so that the fsync is short."""
    if size_bytes >= 1 << 16 and _sync_file_range:
        _sync_file_range(fd, c_int64(offset), c_int64(size_bytes), 2)  # SYNC_FILE_RANGE_WRITE
