"""Statistics of the few tensors that a view shows, from small reads of a mirror. It blocks."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptd.formats import arrays, content, dtypes
from ckptd.server.page.tensors import Contents, JoinedTensor, is_dense
from ckptd.store import mirrors

_READS, _RUN = 16, 256  # for each tensor, and the elements in each
SAMPLED = _READS * _RUN
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall in step with no row length

Values = NDArray[np.float64]


class LocalMirror(NamedTuple):
    """A mirror on this node."""

    directory: Path
    contents: Contents


class Statistics(NamedTuple):
    """A summary of a tensor's sampled values.

    The RMS, the extremes and the update ratio are of the finite values. They are None where there
    are none, or nothing to compare them with.
    """

    rms: float | None
    least: float | None
    most: float | None
    zero_fraction: float
    non_finite_fraction: float
    update_ratio: float | None


def of(tensor: JoinedTensor, mirror: LocalMirror, before: LocalMirror | None) -> Statistics | None:
    """Sample a tensor, and compare it with the save before. Raises OSError.

    Returns None for a tensor that is no plain range of numbers.
    """
    if (values := _sample(tensor, mirror)) is None:
        return None
    old, earlier = before.contents.by_name.get(tensor.name) if before else None, None
    if before and old and _layout(old) == _layout(tensor):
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


def _layout(tensor: JoinedTensor) -> list[object]:
    return [(entry.shape, entry.strides, entry.origin) for entry in tensor.entries]


def _rms(values: Values) -> float | None:
    return math.sqrt(values.dot(values) / len(values)) if len(values) else None


def _sample(tensor: JoinedTensor, mirror: LocalMirror) -> Values | None:
    slices = tensor.entries if tensor.first.whole_shape else tensor.entries[:1]
    entries = [entry for entry in slices if is_dense(entry)]
    entries = entries[:: math.ceil(len(entries) / _READS) or 1]
    dtype, data = dtypes.lookup(tensor.first.dtype), bytearray()
    for entry in entries:
        path = mirror.directory / mirrors.FILES / mirror.contents.files[entry.file].path
        with open(path, "rb", buffering=0) as file:
            for first, count in _runs(math.prod(entry.shape), _READS // len(entries)):
                start = (entry.offset or 0) + first * dtype.size_bytes
                size = count * dtype.size_bytes
                if len(run := os.pread(file.fileno(), size, start)) < size:
                    return None
                data += content.swapped(run, dtype.word_bytes) if entry.big_endian else run
    values: Values | None = arrays.to_numbers(bytes(data), tensor.first.dtype) if data else None
    return values


def _runs(elements: int, reads: int) -> Iterator[tuple[int, int]]:
    if elements <= reads * _RUN:
        yield 0, elements
        return
    stretch = elements / reads
    for index in range(reads):
        yield int(index * stretch + (index * _GOLDEN) % 1 * (stretch - _RUN)), _RUN
