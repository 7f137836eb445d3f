"""Hints on large files, to write them fast and keep them from crowding the page cache."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable


def reserve(fd: int, size_bytes: int) -> None:
    """Set aside disk space for a large file if that can be done. Writes then cost less."""
    if size_bytes >= 1 << 20 and (function := _system_call("fallocate")):
        function(fd, 0, 0, size_bytes)


def forget(fd: int, offset: int, size_bytes: int) -> None:
    """Let the kernel drop these pages before it drops a trainer's. A size of 0 means the rest."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(fd, offset, size_bytes, os.POSIX_FADV_DONTNEED)


def await_writeback(fd: int, offset: int, size_bytes: int) -> None:
    """Wait until this range is on the disk, and raise if writing it failed.

    The kernel reports a failed write only once, so a later fsync would not.
    """
    if (function := _system_call("sync_file_range")) and function(fd, offset, size_bytes, 7):
        import ctypes

        if (number := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise OSError(number, os.strerror(number))


def start_writeback(fd: int, offset: int, size_bytes: int) -> None:
    """Have the disk work while the rest is still being written, so that the fsync is short."""
    if size_bytes >= 1 << 16 and (function := _system_call("sync_file_range")):
        function(fd, offset, size_bytes, 2)  # SYNC_FILE_RANGE_WRITE


@functools.cache
def _system_call(name: str) -> Callable[[int, int, int, int], int] | None:
    import ctypes

    small, large = ctypes.c_int, ctypes.c_int64
    if function := getattr(ctypes.CDLL(None, use_errno=True), name, None):
        function.argtypes = (
            (small, small, large, large) if name == "fallocate" else (small, large, large, small)
        )
    return function
