"""A model's tensors by name, each with the arrays of a save that its elements come from."""

import re
from collections.abc import Iterable
from typing import Any

from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.objects import values
from ckptd.objects.flatten import Weight, dotted

_WEIGHTS = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)")
# DDP and DeepSpeed; torch.compile; Lightning; FSDP; activation checkpointing.
_WRAPPER = re.compile(
    r"(^|(?<=\.))(module|_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module)\."
)


def stored_in(root: Any) -> dict[str, Weight]:
    """Return the weights in a saved object, by dotted key.

    An optimizer's state is left out, and so is a sharded tensor's placeholder.
    """
    found = {}
    for name, node, _, in_optimizer in tree.walk(root, is_value=values.is_value):
        array = None if in_optimizer or name.endswith("_extra_state") else values.plain_array(node)
        if array is not None and not (isinstance(array, Tensor) and array.is_placeholder):
            found[dotted(name)] = Weight(array.dtype, array.shape, (array,))
    return found


def own_weights(root: Any, paths: Iterable[str]) -> Any:
    """Return the branch that `from_pretrained` would read, without a Trainer's other files."""
    branch = tree.lookup(root, "model") if has_weight_files(paths) else None
    return root if branch is None or values.plain_array(branch) is not None else branch


def has_weight_files(paths: Iterable[str]) -> bool:
    return any(map(_WEIGHTS.fullmatch, paths))


def unwrapped(key: str) -> str:
    return _WRAPPER.sub("", key)
