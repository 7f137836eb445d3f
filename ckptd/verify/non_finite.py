"""Finding NaN, Inf and the largest value in raw bytes, through integer views.

Two integer maxima give a block's largest magnitude, and so tell whether it holds NaN or Inf. Only
then are they located and matched against the tensors, since a storage may hold garbage where no
tensor looks.
"""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptd.formats import dtypes
from ckptd.formats.description import Storage, Tensor
from ckptd.formats.dtypes import FloatBits

RUNNING_VARIANCE = "running_var"

_VARIANCES = (RUNNING_VARIANCE, "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "square_avg")
_CODES = {"bfloat16": "<f", "float16": "<e", "float32": "<f", "float64": "<d"}
_REMEMBERED_STORAGES = 64  # more than the pass has under way at once
_LAYOUTS = {dtype: struct.Struct(code) for dtype, code in _CODES.items()}


@dataclass(slots=True)
class Portion:
    """Some of a storage's bytes, in memory. It starts on an element."""

    storage: Storage
    start: int  # within the storage
    data: memoryview


@dataclass
class Tally:
    """The NaN and Inf in one tensor. The pass's calling thread adds them up."""

    nans: int
    infinities: int
    first_byte: int  # within the storage
    has_positive: bool  # masks hold only -inf

    def add(self, later: Tally) -> None:
        self.nans += later.nans
        self.infinities += later.infinities
        self.has_positive |= later.has_positive


# The bits of a storage's largest magnitude, when it is read as one type of float.
Peak = tuple[Storage, FloatBits, int]


class _Spans(NamedTuple):
    """The tensors that read a storage as one type of float, and the bytes that each spans."""

    tensors: list[Tensor]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Scanner:
    """Finds the peaks, NaN and Inf for one pass, on any thread.

    It caches what it learns of a storage's views, since a flat buffer has thousands.
    """

    def __init__(self, big_endian: bool) -> None:
        self._big_endian = big_endian
        self._float_types = functools.cache(_float_types)
        self._spans = functools.lru_cache(_REMEMBERED_STORAGES)(_spans)

    def scan(self, portions: list[Portion]) -> tuple[list[Peak], list[tuple[Tensor, Tally]]]:
        peaks: list[Peak] = []
        tallies: list[tuple[Tensor, Tally]] = []
        by_dtype: dict[str, list[Portion]] = defaultdict(list)
        for portion in portions:
            if len(tensors := portion.storage.tensors) == 1:
                by_dtype[tensors[0].dtype].append(portion)
            else:
                for dtype in self._float_types(portion.storage):
                    by_dtype[dtype].append(portion)
        for dtype, alike in by_dtype.items():
            if not (bits := dtypes.lookup(dtype).floats):
                continue
            width = bits.width_bytes
            if not (alike := [portion for portion in alike if len(portion.data) >= width]):
                continue
            trimmed = [p.data[:-odd] if (odd := len(p.data) % width) else p.data for p in alike]
            # Testing many small storages as one block saves a numpy call for each.
            joined = trimmed[0] if len(trimmed) == 1 else b"".join(trimmed)
            words = _words(joined, bits, self._big_endian)
            if bits.infinity is None:
                has_any = any((words == pattern).any() for pattern in bits.nans)
            else:
                tops = _tops(words, [len(data) // width for data in trimmed])
                peaks += [(p.storage, bits, top) for p, top in zip(alike, tops, strict=True)]
                has_any = max(tops) >= bits.infinity
            if has_any:
                for portion, data in zip(alike, trimmed, strict=True):
                    tallies += self._locate(portion, _words(data, bits, self._big_endian), bits)
        return peaks, tallies

    def below_zero(self, portions: list[Portion]) -> Iterator[tuple[Tensor, float]]:
        """Yield the lowest value of each variance that has a storage to itself, and one below 0."""
        for portion in portions:
            tensors = portion.storage.tensors
            if tensors and (tensor := tensors[0]).name.endswith(_VARIANCES):
                bits = dtypes.lookup(tensor.dtype).floats
                if not (bits and tensor.dtype in _CODES and tensor.elements):
                    continue
                if tensor.elements * bits.width_bytes == portion.storage.size_bytes:
                    top = int(_words(portion.data, bits, self._big_endian).max())
                    if (size := top - (1 << 8 * bits.width_bytes - 1)) > 0:
                        yield tensor, -magnitude(size, tensor.dtype)

    def _locate(
        self, portion: Portion, words: NDArray[Any], bits: FloatBits
    ) -> Iterator[tuple[Tensor, Tally]]:
        if bits.infinity is None:
            where = np.flatnonzero(np.isin(words, bits.nans))
            is_nan = np.ones(len(where), bool)
        else:
            word = words.dtype.type
            magnitude = words & word((1 << (8 * bits.width_bytes - 1)) - 1)
            where = np.flatnonzero(magnitude >= word(bits.infinity))
            is_nan = magnitude[where] > word(bits.infinity)
        if not len(where):
            return
        offsets = portion.start + where * bits.width_bytes
        spans = self._spans(portion.storage, bits)
        lows, highs = offsets.searchsorted(spans.starts), offsets.searchsorted(spans.ends)
        for index in np.flatnonzero(lows < highs):
            tensor, low, high = spans.tensors[index], lows[index], highs[index]
            width = dtypes.lookup(tensor.dtype).size_bytes
            inside = _covers(tensor, (offsets[low:high] - tensor.offset_bytes) // width)
            if total := int(inside.sum()):
                nans = int((is_nan[low:high] & inside).sum())
                has_positive = bool((words[where[low:high][inside]] == bits.infinity).any())
                first_byte = int(offsets[low + inside.argmax()])
                yield tensor, Tally(nans, total - nans, first_byte, has_positive)


def _float_types(storage: Storage) -> list[str]:
    """One dtype for each way in which its tensors read floats."""
    return list({dtypes.lookup(t.dtype).floats: t.dtype for t in storage.tensors}.values())


def _spans(storage: Storage, bits: FloatBits) -> _Spans:
    tensors = [t for t in storage.tensors if t.elements and dtypes.lookup(t.dtype).floats == bits]
    starts = np.array([t.offset_bytes for t in tensors], np.int64)
    sizes = [t.span_elements * dtypes.lookup(t.dtype).size_bytes for t in tensors]
    return _Spans(tensors, starts, starts + np.array(sizes, np.int64))


def magnitude(top: int, dtype: str) -> float:
    """The number that a peak's bits stand for."""
    layout = _LAYOUTS[dtype]
    top <<= 16 * (dtype == "bfloat16")
    return float(layout.unpack(top.to_bytes(layout.size, "little"))[0])


def bits_of(number: float, dtype: str) -> int:
    return int.from_bytes(_LAYOUTS[dtype].pack(number), "little") >> 16 * (dtype == "bfloat16")


def _words(data: bytes | memoryview, bits: FloatBits, big_endian: bool) -> NDArray[Any]:
    return np.frombuffer(data, f"{'>' if big_endian else '<'}u{bits.width_bytes}")


def _tops(words: NDArray[Any], lengths: list[int]) -> list[int]:
    """The largest magnitude in each of these stretches, none of which is empty."""
    unsigned = (1 << (8 * words.itemsize - 1)) - 1
    if len(lengths) == 1:  # a negative number is the largest as unsigned, a positive one as signed
        signed = words.view(words.dtype.str.replace("u", "i"))
        return [max(int(signed.max()), int(words.max()) & unsigned)]
    starts = np.cumsum([0, *lengths[:-1]])
    return list(np.maximum.reduceat(words & words.dtype.type(unsigned), starts).tolist())


def _covers(tensor: Tensor, positions: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of these element positions, all within the tensor's span, the tensor reads."""
    axes = sorted((s, n) for s, n in zip(tensor.strides, tensor.shape, strict=True) if s and n > 1)
    reach = 1
    while axes and axes[0][0] <= reach:  # these axes leave no gaps between them
        stride, size = axes.pop(0)
        reach += stride * (size - 1)
    for stride, size in reversed(axes):
        positions = positions - np.minimum(positions // stride, size - 1) * stride
    return np.asarray(positions < reach)
