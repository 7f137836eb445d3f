"""Putting a tensor together from slices that different ranks saved."""

import math
from collections.abc import Mapping
from itertools import combinations, pairwise

from ckptd.formats.description import Sliced, Tensor

Shape = tuple[int, ...]

_MOST_COMPARED = 256  # slices that are tested for overlap pair by pair


def add(sliced: Sliced, name: str, origin: Shape, tensor: Tensor) -> None:
    """Add a slice to a tensor, and name it.

    The first slice stands for the tensor where tensors are counted.
    """
    tensor.name, tensor.origin = name, origin
    tensor.whole_shape = sliced.shape
    tensor.part = f"slice at {list(origin)}" if sliced.slices else ""
    sliced.slices.append((origin, tensor))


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
