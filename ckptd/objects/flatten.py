"""A saved object as a flat table of tensors, with keys joined by dots."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptd.formats import dtypes
from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.description import Sliced, Tensor
from ckptd.formats.pickles import tensors, tree
from ckptd.objects import casting, selection, values
from ckptd.types.errors import CkptdError, Mismatch
from ckptd.types.text import listing

# Attributes that say how a library holds a tensor, and nothing of its values.
_BOOKKEEPING = re.compile(r"_is_\w+|persistent|_(fsdp|dynamo|hf)_\w+")
_EMPTY = ("None", "{}", "[]", "()")
# A quantized weight as bitsandbytes, GPTQ, AWQ, FP8, compressed-tensors and torch.ao save it.
_QUANTIZED_PART = re.compile(
    r"(?P<module>|.*?\.)(weight|scales?|input_\w*scale|(?P<sign>SCB|qweight|_packed_params\..+"
    r"|weight(_packed|_\w*scale\w*|\.(absmax|nested_\w+|quant_map|quant_state\.\w+))))"
)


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
    for name, node, _, _ in selection.walk(root, None):
        if (array := values.plain_array(node)) is not None:
            key = dotted(name) if name else lone_key
            if key in flat.arrays:
                raise CkptdError(
                    f"'{flat.names[key]}' and '{name}' would both be called '{key}'. Use --select "
                    "to take one, or --to torch."
                )
            flat.arrays[key], flat.names[key] = array, name
        elif values.is_value(node) and (text := values.show(node)) not in _EMPTY:
            flat.left_out[name] = text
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


def quantized_keys(dtypes_by_key: dict[str, str]) -> set[str]:
    """The dotted keys of quantized weights' codes and scales, where each has a key of its own."""
    parts = [match for key in dtypes_by_key if (match := _QUANTIZED_PART.fullmatch(key))]
    modules = {part["module"] for part in parts if part["sign"]}
    modules &= {
        part["module"] for part in parts if dtypes_by_key[part[0]] not in values.WIDE_FLOATS
    }
    return {part[0] for part in parts if part["module"] in modules}


def never_cast(root: Any) -> set[int]:
    """The `place_of` each array of those keys. Codes may be stored under any dtype."""
    found: dict[str, Array] = {}
    for name, node, arrays, _ in tree.walk(root, is_value=values.is_value):
        if arrays or type(node) is Sliced:
            found[dotted(name)] = node if type(node) is Sliced else arrays[0]
    keys = quantized_keys({key: array.dtype for key, array in found.items()})
    return {place_of(found[key]) for key in keys}


def place_of(array: Array) -> int:
    return id(array.storage if isinstance(array, Tensor) else array)


def require_no_loss(lost: dict[str, str], holder: str, advice: str = "") -> None:
    if lost:
        named = [f"{name or 'the selection'} ({what})" for name, what in lost.items()]
        raise Mismatch(
            f"{holder} cannot hold {listing(named, 3)}.{advice} --lossy, or lossy=True in Python, "
            "allows the loss."
        )
