"""Putting a tensor together from slices that different ranks saved."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, pairwise, zip_longest

from ckptd.formats import dtypes
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Refusal, Sliced, Tensor
from ckptd.formats.reader import SourceChanged

Shape = tuple[int, ...]

DIFFERING = "differing copy"  # the `part` of a copy that is not equal to the first

BLOCK_ELEMENTS = 1 << 18
_MOST_COMPARED = 256  # slices that are tested for overlap pair by pair


def add(sliced: Sliced, name: str, origin: Shape, tensor: Tensor) -> None:
    """Add a slice to a tensor, and name it.

    The first slice stands for the tensor where tensors are counted.
    """
    tensor.name, tensor.origin = name, origin
    tensor.whole_shape = sliced.shape
    tensor.part = _part_at(origin) if sliced.slices else ""
    sliced.slices.append((origin, tensor))


@lru_cache(1 << 16)
def _part_at(origin: Shape) -> str:
    return f"slice at {list(origin)}"


def are_equal(arrays: Arrays, a: Tensor, b: Tensor) -> bool:
    """Whether two copies are bit for bit the same. They are read only if no checksums tell."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.storage is b.storage is None or not a.elements or a is b:
        return True
    if not (a.storage and b.storage):
        return False
    is_alike = (a.strides, a.offset_bytes) == (b.strides, b.offset_bytes)
    if is_alike and a.storage.crc is not None and b.storage.crc is not None:
        size_bytes = a.elements * dtypes.lookup(a.dtype).size_bytes
        if (
            a.storage.crc == b.storage.crc
            or a.storage.size_bytes == b.storage.size_bytes == size_bytes
        ):
            return a.storage.crc == b.storage.crc
    if a.elements > min(a.span_elements, b.span_elements):  # an expanded view may claim any size
        a, b = (replace(t, shape=(t.span_elements,), strides=(1,)) for t in (a, b))
    try:
        return all(
            x == y for x, y in zip_longest(*(arrays.blocks(t, BLOCK_ELEMENTS) for t in (a, b)))
        )
    except (Refusal, SourceChanged):  # damage and change are both reported by others
        return True


def simplest(sliced: Sliced) -> Sliced | Tensor:
    whole = (tensor for _, tensor in sliced.slices if tensor.shape == sliced.shape)
    return next(whole, sliced)


def gap(shape: Shape, boxes: Mapping[Shape, Shape]) -> str | None:
    """Say why these slices, by origin, do not tile the shape, or return None if they do.

    The text ends a sentence about the slices.
    """
    full = [(origin, sizes) for origin, sizes in boxes.items() if 0 not in sizes]
    for origin, sizes in full:
        if any(at + size > end for at, size, end in zip(origin, sizes, shape, strict=True)):
            return f"reach outside its shape {list(shape)}"
    covered, total = sum(math.prod(sizes) for _, sizes in full), math.prod(shape)
    if covered < total:
        return f"cover {covered:,} of its {total:,} elements"
    pairs = combinations(full, 2) if len(full) <= _MOST_COMPARED and not _is_grid(full) else ()
    if covered == total and any(_overlap(*one, *other) for one, other in pairs):
        return "overlap, and so leave a gap"
    return None


def _is_grid(boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether all are cut at the same places, so that two with different origins cannot overlap."""
    axes = zip(*(zip(origin, sizes, strict=True) for origin, sizes in boxes), strict=True)
    return all(
        start + size <= following
        for spans in axes
        for (start, size), (following, _) in pairwise(sorted(set(spans)))
    )


def _overlap(*corners: Shape) -> bool:
    return all(a < b + m and b < a + n for a, n, b, m in zip(*corners, strict=True))
