"""Putting a tensor together from slices that different ranks saved."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import starmap, zip_longest
from random import Random

from ckptd.formats import dtypes
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Refusal, Sliced, Tensor
from ckptd.formats.reader import SourceChanged

Shape = tuple[int, ...]

DIFFERING = "differing copy"  # the `part` of a copy that is not equal to the first

BLOCK_ELEMENTS = 1 << 18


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
    if covered == total and not _tiles(shape, full):
        return "overlap, and so leave a gap"
    return None


def _tiles(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether each element is in exactly one box, without comparing the boxes pair by pair.

    Every cut is moved to a random place on its axis. The volumes of a tiling still add up to the
    whole's. Those of any other boxes do so only by a chance of about 2**-60.
    """
    moved: dict[tuple[int, int], int] = defaultdict(partial(Random(0).getrandbits, 64))

    def volume(origin: Shape, sizes: Shape) -> int:
        spans = enumerate(zip(origin, sizes, strict=True))
        return math.prod(moved[axis, at + size] - moved[axis, at] for axis, (at, size) in spans)

    return sum(starmap(volume, boxes)) == volume((0,) * len(shape), shape)
