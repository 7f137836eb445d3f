"""A saved object as a flat table of tensors, with keys joined by dots."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ckptd.formats import dtypes
from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.objects import casting, values
from ckptd.types.errors import CkptdError


@dataclass(frozen=True, eq=False)
class Weight:
    """One tensor of a model, and the saved arrays that it is made from.

    Its elements are those of its sources, one after another, unless `compute` gives them.
    """

    dtype: str
    shape: tuple[int, ...]
    sources: tuple[Array, ...]
    compute: Callable[[Arrays], Iterator[bytes]] | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * dtypes.lookup(self.dtype).size_bytes

    @property
    def tensors(self) -> list[Tensor]:
        """Every stored tensor that has to be read."""
        return [tensor for array in self.sources for tensor in tensors_of(array)]

    def blocks(self, arrays: Arrays) -> Iterator[bytes]:
        if self.compute:
            return self.compute(arrays)
        return (block for array in self.sources for block in arrays.blocks(array))

    def cast(self, dtype: str | None, name: str) -> "Weight":
        if (target := casting.target_of(self.dtype, dtype)) == self.dtype:
            return self
        return replace(
            self,
            dtype=target,
            compute=lambda arrays: casting.cast(self.blocks(arrays), self.dtype, target, name),
        )


def tensors_of(array: Array) -> list[Tensor]:
    return [array] if isinstance(array, Tensor) else [tensor for _, tensor in array.slices]


@dataclass
class Flat:
    """An object's arrays by dotted key, as a state dict has them."""

    arrays: dict[str, Array] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # what each key was called
    left_out: dict[str, str] = field(default_factory=dict)  # what it was, by name


def flatten(root: Any, lone_key: str = "tensor") -> Flat:
    flat = Flat()
    for name, node, arrays, _ in tree.walk(root, is_value=values.is_value):
        if (array := values.plain_array(node)) is not None:
            key = ".".join(map(tree.unescape_key, name.split("/"))) if name else lone_key
            if key in flat.arrays:
                raise CkptdError(
                    f"'{flat.names[key]}' and '{name}' would both be called '{key}'. Use --select "
                    "to take one, or --to torch."
                )
            flat.arrays[key], flat.names[key] = array, name
        elif arrays:
            flat.left_out[name] = f"a {values.composite_kind(node)} tensor"
        elif (
            values.is_value(node)
            and node is not None
            and values.show(node) not in ("{}", "[]", "()")
        ):
            flat.left_out[name] = values.show(node)
    return flat
