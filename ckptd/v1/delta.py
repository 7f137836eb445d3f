"""A chunk as its difference from an earlier one of the same size. The proto defines the format.

A training step moves few elements, and those by a few units in the last place. So the gaps between
the changed words and their differences are small numbers, whose byte planes compress well.
"""

import numpy as np
import zstandard

_SAMPLE_BYTES = 32 << 10
_WORTHWHILE = 0.75  # of the plain size
_PLANES = 6  # four of a gap, two of a difference


def encode(data: bytes, base: bytes) -> bytes | None:
    """Return the difference of `data` from `base`, or None if that would save too little."""
    if len(data) != len(base) or len(data) % 2:
        return None
    for size in sorted({min(_SAMPLE_BYTES, len(data)), len(data)}):
        new, old = (np.frombuffer(block, "<u2", size // 2) for block in (data, base))
        places = np.flatnonzero(new != old)
        gaps = (np.diff(places, prepend=-1) - 1).astype("<u4")
        steps = (new[places] - old[places]).view("<i2")
        zigzag = (steps << 1) ^ (steps >> 15)
        stream, parts = zstandard.ZstdCompressor(1).compressobj(_PLANES * len(places)), []
        for plane in (*gaps.view("u1").reshape(-1, 4).T, *zigzag.view("u1").reshape(-1, 2).T):
            parts.append(stream.compress(plane.tobytes()))
            parts.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))  # a code for each plane
        if len(delta := b"".join(parts) + stream.flush()) > _WORTHWHILE * size:
            return None
    return delta


def decode(delta: bytes | memoryview, base: bytes) -> bytes:
    """Apply a difference to its base. A garbled one gives bytes that fail their digest."""
    try:
        if not 0 <= zstandard.frame_content_size(delta) <= _PLANES * len(base) // 2:
            return b""
        planes = np.frombuffer(zstandard.decompress(delta), "u1").reshape(_PLANES, -1)
        gaps = np.ascontiguousarray(planes[:4].T).view("<u4").ravel()
        zigzag = np.ascontiguousarray(planes[4:].T).view("<u2").ravel()
        words = np.frombuffer(base, "<u2").copy()
        words[np.cumsum(gaps.astype(np.int64) + 1) - 1] += (zigzag >> 1) ^ -(zigzag & 1)
    except (zstandard.ZstdError, ValueError, IndexError):
        return b""
    return words.tobytes()
