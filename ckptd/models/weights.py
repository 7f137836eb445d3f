"""A model's tensors by name, each with the arrays of a save that its elements come from."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckptd.formats import dtypes
from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.objects import casting, values

_WEIGHTS = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)")
# DDP and DeepSpeed; torch.compile; Lightning; FSDP; activation checkpointing.
_WRAPPER = re.compile(
    r"(^|(?<=\.))(module|_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module)\."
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


def stored_in(root: Any) -> dict[str, Weight]:
    """Return the weights in a saved object, by dotted key.

    An optimizer's state is left out, and so is a sharded tensor's placeholder.
    """
    found = {}
    for name, node, _, in_optimizer in tree.walk(root, is_value=values.is_value):
        array = None if in_optimizer or name.endswith("_extra_state") else values.plain_array(node)
        if array is not None and not (isinstance(array, Tensor) and array.is_placeholder):
            key = ".".join(map(tree.unescape_key, name.split("/")))
            found[key] = Weight(array.dtype, array.shape, (array,))
    return found


def own_weights(root: Any, paths: Iterable[str]) -> Any:
    """Return the branch that `from_pretrained` would read, without a Trainer's other files."""
    branch = tree.lookup(root, "model") if has_weight_files(paths) else None
    return root if branch is None or values.plain_array(branch) is not None else branch


def has_weight_files(paths: Iterable[str]) -> bool:
    return any(map(_WEIGHTS.fullmatch, paths))


def unwrapped(key: str) -> str:
    return _WRAPPER.sub("", key)
