"""Sparing page faults and garbage collections, which can cost more than the work itself."""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Iterator

_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_libc = ctypes.CDLL(None)


def reuse_buffers() -> None:
    """Have glibc keep freed buffers, where it would give each MiB back to the kernel.

    Call it only in ckptd's own processes.
    """
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 2)


def prefer_huge_pages(address: int, size_bytes: int) -> None:
    """Ask for huge pages for memory that is about to be filled for the first time.

    The ragged ends count too, so that one huge page can hold the ends of two neighbours.
    """
    if size_bytes >= _HUGE_PAGE_BYTES:
        before = address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address - before), ctypes.c_size_t(before + size_bytes)
        _libc.madvise(start, length, _MADV_HUGEPAGE)


def aligned_buffer(size_bytes: int) -> memoryview:
    """Allocate a buffer that starts on a page, as `O_DIRECT` requires."""
    buffer = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # not every kernel has huge pages
        buffer.madvise(_MADV_HUGEPAGE)
    return memoryview(buffer)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, as for parsing, whose many objects all stay alive."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def never_collected() -> Iterator[None]:
    """Hide what is made within from all later collections.

    It is meant for the imports of ckptd's own processes.
    """
    with without_collection():
        yield
        gc.freeze()
