"""How far a save says that its run, and each of its optimizers, has come."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts.save import Save
from ckptd.verify import roles, samples

_MOST_COUNTERS, _MOST_MOMENTS = 2048, 16  # that are read, of one optimizer
_MOST_OPTIMIZERS = 16
_STATE = re.compile(r"(^|[/.])state[/.].*|/[^/]*$")


class Optimizer(NamedTuple):
    """What shows that an optimizer has started again."""

    steps: int | None  # the highest count among its parameters; None if it keeps none
    moments: int  # their number, which changes when layers are unfrozen
    is_blank: bool  # it has no state, or only zeros


def stated_step(save: Save) -> int | None:
    """Return the step that the save's contents state, in a number or a tensor."""
    if save.step is not None:
        return save.step
    counters = (
        t
        for t in save.tensors
        if t.name.rpartition("/")[2] in tree.STEP_KEYS and not roles.is_optimizers(t)
    )
    return next((_count(save, tensor) for tensor in counters), None)


def step(save: Save) -> int | None:
    stated = stated_step(save)
    return save.checkpoint.step if stated is None else stated


def progress(save: Save) -> list[int]:
    """Return what orders saves with no step: the stated epoch, then the numbers in the name."""
    epoch = next((node for key, node in tree.children(save.root) if key == "epoch"), None)
    return [int(epoch or 0) if is_count(epoch) else -1, *save.checkpoint.progress]


def optimizers(save: Save) -> dict[str, Optimizer]:
    """Sum up each optimizer, by the name of the branch that holds it."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in filter(roles.is_optimizers, save.tensors):
        groups[_STATE.sub("", tensor.name)].append(tensor)
    # Older releases of torch count in plain numbers, and an empty state has no tensors at all.
    plain = dict(islice(_states(save.root, ()), _MOST_OPTIMIZERS))
    found = {}
    for name in islice({**plain, **groups}, _MOST_OPTIMIZERS):
        counters = [t for t in groups[name] if t.name.endswith(("/step", ".step"))]
        moments = list(filter(roles.is_moment, groups[name]))
        counts = [_count(save, tensor) for tensor in counters[:_MOST_COUNTERS]]
        if not counters and name in plain:
            slots = islice(tree.entries(plain[name]), _MOST_COUNTERS)
            counts = [n for _, slot in slots if is_count(n := tree.lookup(slot, "step"))]
        is_empty = name in plain and not tree.entries(plain[name])
        held = list(filter(samples.can_take, moments))
        picked = held[:: len(held) // _MOST_MOMENTS | 1]  # odd, so not only `lora_A`'s
        is_zero = bool(picked) and not any(samples.take(save, tensor).any() for tensor in picked)
        steps = 0 if is_empty else max((n for n in counts if n is not None), default=None)
        found[name] = Optimizer(steps, len(moments), is_empty or is_zero)
    return found


def _states(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """The `state` of each optimizer's state dict that lies near the top, under a telling name."""
    below = {key: child for key, child in tree.children(node) if key is not None}
    if "state" in below and "param_groups" in below:
        yield "/".join(path), below["state"]
    elif len(path) < 3:
        keys = (key for key in below if "opt" in key.lower() or (path and key.isdecimal()))
        for key in islice(keys, _MOST_OPTIMIZERS):
            yield from _states(below[key], (*path, key))


def _count(save: Save, tensor: Tensor) -> int | None:
    value = save.arrays.scalar(tensor)
    return int(value) if value is not None and abs(value) < 2**63 else None
