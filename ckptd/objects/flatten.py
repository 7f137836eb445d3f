"""A saved object as a flat table of tensors, with keys joined by dots."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptd.formats import dtypes
from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tensors, tree
from ckptd.objects import casting, values
from ckptd.types.errors import CkptdError, Mismatch
from ckptd.types.text import listing

# Attributes that say how a library holds a tensor, and nothing of its values.
_BOOKKEEPING = re.compile(r"_is_\w+|persistent|_(fsdp|dynamo|hf)_\w+")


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


def dotted(name: str) -> str:
    return ".".join(map(tree.unescape_key, name.split("/")))


def flatten(root: Any, lone_key: str = "tensor") -> Flat:
    flat = Flat()
    for name, node, _, _ in tree.walk(root, is_value=values.is_value):
        if (array := values.plain_array(node)) is not None:
            key = dotted(name) if name else lone_key
            if key in flat.arrays:
                raise CkptdError(
                    f"'{flat.names[key]}' and '{name}' would both be called '{key}'. Use --select "
                    "to take one, or --to torch."
                )
            flat.arrays[key], flat.names[key] = array, name
        elif (
            values.is_value(node)
            and node is not None
            and values.show(node) not in ("{}", "[]", "()")
        ):
            flat.left_out[name] = values.show(node)
    return flat


class Extra(NamedTuple):
    """A tensor that is more than one plain array, or an attribute of one."""

    name: str
    what: str
    owner: str  # the tensor's name
    is_packed: bool  # the tensor means nothing without it
    is_array: bool = False  # so `flatten` gives it a key


def extras(root: Any, *, with_optimizer: bool = True) -> Iterator[Extra]:
    """Yield what a table of plain arrays would lose of the tensors, or would part from them."""
    for name, node, arrays, in_optimizer in tree.walk(root, is_value=values.is_value):
        if in_optimizer and not with_optimizer:
            continue
        if values.is_wrapper(node):
            yield Extra(name, f"a {values.tensor_class(node).name}", name, True)
        elif arrays and values.plain_array(node) is None:
            yield Extra(name, f"a {values.composite_kind(node)} tensor", name, True)
        elif any(len(t.shape) > 1 and "float" in t.dtype for t in tensors.from_numpy(node, "")):
            yield Extra(name, "a NumPy matrix", name, False)
        for key, value in values.fields(values.attributes(node)):
            if value is not None and isinstance(key, str) and not _BOOKKEEPING.fullmatch(key):
                yield Extra(
                    name=f"{name}/{tree.escape_key(key)}".removeprefix("/"),
                    what="an attribute of a tensor",
                    owner=name,
                    is_packed=values.is_packed(node),
                    is_array=values.plain_array(value) is not None,
                )


def require_no_loss(lost: dict[str, str], holder: str, advice: str = "") -> None:
    if lost:
        named = [f"{name or 'the selection'} ({what})" for name, what in lost.items()]
        raise Mismatch(
            f"{holder} cannot hold {listing(named, 3)}.{advice} --lossy, or lossy=True in Python, "
            "allows the loss."
        )
