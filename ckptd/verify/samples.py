"""A tensor's values at fixed places, which are the same for any dtype and any strides."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptd.formats import arrays, dtypes
from ckptd.formats.description import Tensor, contiguous_strides
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.save import Save

FLOATS = ("float16", "bfloat16", "float32", "float64")
ELEMENTS = 256

_RUN_ELEMENTS = 16  # of a large tensor, where each place costs a read
_THRIFTY_RUN_ELEMENTS = 64
_LARGE_ELEMENTS = 1 << 14
_BATCH = 128  # tensors, whose places an object's reader can hold at once
_NEAR_ELEMENTS = 1024  # places this close share a read
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall in step with no row length

_Runs = tuple[NDArray[Any], NDArray[Any], list[int]]


def _runs(tensor: Tensor, run: int) -> _Runs:
    """The places in rising order, the number of each, and the bounds of the reads among them."""
    offsets = _places(tensor.elements, run)
    if tensor.strides != contiguous_strides(tensor.shape):
        rest, offsets = offsets, np.zeros_like(offsets)
        for size, stride in zip(tensor.shape[::-1], tensor.strides[::-1], strict=True):
            if size > 1:
                rest, index = np.divmod(rest, size)
                offsets += index * stride
    order = np.argsort(offsets)
    offsets = offsets[order]
    cuts = [0, *(np.flatnonzero(np.diff(offsets) > _NEAR_ELEMENTS) + 1).tolist(), len(offsets)]
    return offsets, order, cuts


def announce(save: Save, tensor: Tensor, run: int = _RUN_ELEMENTS) -> None:
    """Say what `take` will read, so that another node is asked once for many tensors."""

    def ranges(start: int) -> Iterator[tuple[int, int]]:
        (offsets, _, cuts), width = _runs(tensor, run), dtypes.lookup(tensor.dtype).size_bytes
        for low, high in pairwise(cuts):
            first, last = int(offsets[low]), int(offsets[high - 1])
            yield start + first * width, (last - first + 1) * width

    if (storage := tensor.storage) and storage.file and storage.offset:
        save.expect(storage.file.file, ranges(storage.offset + tensor.offset_bytes))


def take(save: Save, tensor: Tensor) -> NDArray[np.float64]:
    """Return the tensor's values at its fixed places. `can_take` must hold for it."""
    return _read(save, tensor, _expect(save, tensor, _RUN_ELEMENTS))


def take_each(
    save: Save, tensors: Sequence[Tensor], *, thrifty: bool
) -> Iterator[NDArray[np.float64]]:
    """As `take`, asking ahead. If `thrifty`, a large tensor's places lie in 4 runs, not 16."""
    run = _THRIFTY_RUN_ELEMENTS if thrifty else _RUN_ELEMENTS
    for at in range(0, len(tensors), _BATCH):
        for tensor in (batch := tensors[at : at + _BATCH]):
            announce(save, tensor, run)
        expected = [(tensor, _expect(save, tensor, run)) for tensor in batch]
        yield from (_read(save, tensor, runs) for tensor, runs in expected)


def _expect(save: Save, tensor: Tensor, run: int) -> _Runs:
    offsets, _, cuts = runs = _runs(tensor, run)
    width = dtypes.lookup(tensor.dtype).size_bytes
    places = (tensor.offset_bytes + int(offsets[low]) * width for low in cuts[:-1])
    save.arrays.expect(tensor, ((at, run * width) for at in places if len(cuts) > 2))
    return runs


def _read(save: Save, tensor: Tensor, runs: _Runs) -> NDArray[np.float64]:
    (offsets, order, cuts), width = runs, dtypes.lookup(tensor.dtype).size_bytes
    words = np.empty(len(offsets), f"<u{width}")
    for low, high in pairwise(cuts):
        first = int(offsets[low])
        size_bytes = (int(offsets[high - 1]) - first + 1) * width
        data = save.arrays.read(tensor, tensor.offset_bytes + first * width, size_bytes)
        if len(data) < size_bytes:
            raise SourceChanged
        words[order[low:high]] = np.frombuffer(data, words.dtype)[offsets[low:high] - first]
    values: NDArray[np.float64] = arrays.to_numbers(words.tobytes(), tensor.dtype)
    return values


def can_take(tensor: Tensor) -> bool:
    """Whether a tensor holds floats that can be sampled.

    An expanded view may claim any number of elements, and is no weight.
    """
    is_held = tensor.storage is not None and tensor.dtype in FLOATS
    return is_held and 0 < tensor.elements <= tensor.span_elements


@lru_cache(256)
def _places(elements: int, run: int) -> NDArray[Any]:
    if elements <= ELEMENTS:
        return np.arange(elements)
    run = run if elements > _LARGE_ELEMENTS else 1
    index = np.arange(ELEMENTS // run)
    stretch = elements / len(index)
    starts = (index * stretch + (index * _GOLDEN + 0.5) % 1 * (stretch - run)).astype(np.int64)
    return np.ravel(starts[:, None] + np.arange(run))
