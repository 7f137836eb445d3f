"""Statistics of the few tensors that a view shows, from small reads of a mirror. It blocks."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptd.formats import arrays, content, dtypes
from ckptd.server.page.tensors import Contents, Whole, is_dense
from ckptd.store import mirrors

_READS, _RUN = 16, 256  # for each tensor, and the elements in each
SAMPLED = _READS * _RUN
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall in step with no row length

Values = NDArray[np.float64]


class Stored(NamedTuple):
    """A mirror on this node."""

    directory: Path
    contents: Contents


class Statistics(NamedTuple):
    """Of the finite values. None where there are none, or nothing to compare them with."""

    rms: float | None
    least: float | None
    most: float | None
    zero_share: float
    non_finite_share: float
    update_ratio: float | None


def of(whole: Whole, mirror: Stored, before: Stored | None) -> Statistics | None:
    """None for a tensor that is no plain range of numbers. Raises OSError."""
    if (values := _sample(whole, mirror)) is None:
        return None
    old, earlier = before.contents.by_name.get(whole.name) if before else None, None
    if before and old and _layout(old) == _layout(whole):
        earlier = _sample(old, before)
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        moved = None
        if earlier is not None and len(earlier) == len(values):
            both = np.isfinite(values) & np.isfinite(earlier)
            if size := _rms(earlier[both]):
                moved = (_rms(values[both] - earlier[both]) or 0) / size
        return Statistics(
            _rms(finite),
            float(finite.min()) if len(finite) else None,
            float(finite.max()) if len(finite) else None,
            float((values == 0).mean()),
            1 - len(finite) / len(values),
            moved,
        )


def _layout(whole: Whole) -> list[object]:
    return [(piece.shape, piece.strides, piece.origin) for piece in whole.pieces]


def _rms(values: Values) -> float | None:
    return math.sqrt(values.dot(values) / len(values)) if len(values) else None


def _sample(whole: Whole, mirror: Stored) -> Values | None:
    slices = whole.pieces if whole.first.whole_shape else whole.pieces[:1]
    pieces = [piece for piece in slices if is_dense(piece)]
    pieces = pieces[:: math.ceil(len(pieces) / _READS) or 1]
    dtype, data = dtypes.lookup(whole.first.dtype), bytearray()
    for piece in pieces:
        path = mirror.directory / mirrors.FILES / mirror.contents.files[piece.file].path
        with open(path, "rb", buffering=0) as file:
            for first, count in _runs(math.prod(piece.shape), _READS // len(pieces)):
                start = (piece.offset or 0) + first * dtype.size_bytes
                size = count * dtype.size_bytes
                if len(run := os.pread(file.fileno(), size, start)) < size:
                    return None
                data += content.swapped(run, dtype.word_bytes) if piece.big_endian else run
    values: Values | None = arrays.to_numbers(bytes(data), whole.first.dtype) if data else None
    return values


def _runs(elements: int, reads: int) -> Iterator[tuple[int, int]]:
    if elements <= reads * _RUN:
        yield 0, elements
        return
    stretch = elements / reads
    for index in range(reads):
        yield int(index * stretch + (index * _GOLDEN) % 1 * (stretch - _RUN)), _RUN
