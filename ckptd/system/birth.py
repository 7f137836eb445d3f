"""When a file was created, which Linux tells only through statx(2), and Python not at all."""

import ctypes
import os
import struct

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX_BYTES, _BTIME_OFFSET = 256, 80

_statx = getattr(ctypes.CDLL(None), "statx", None)


def birth_ns(path: str) -> int | None:
    """Return when a file was created, or None if it is gone or that is not recorded."""
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if _statx is None or _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer):
        return None
    (mask,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else None
