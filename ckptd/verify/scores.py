"""The number by which `--keep-best` ranks a save."""

import math
from fnmatch import fnmatchcase
from typing import Any

from ckptd.formats.pickles import tensors, tree
from ckptd.layouts.save import Save
from ckptd.verify.sanity import TRAINER_STATE, log_of


def find(save: Save, key: str) -> float | None:
    """Return the first finite number that a key names in the save, if any.

    `key` is a name as tensors have, whose steps may be globs, or the Trainer's for a metric.
    """
    nodes = [save.root]
    for step in key.split("/"):
        nodes = [
            child
            for node in nodes
            for name, child in tree.entries(node)
            if name is not None and (name == step or fnmatchcase(name, step))
        ]
    numbers = (_number(save, node) for node in (*nodes, *_logged(save, key)))
    return next((n for n in numbers if n is not None and math.isfinite(n)), None)


def _logged(save: Save, key: str) -> list[Any]:
    """Return the Trainer's value for a key: its last evaluation, or else its state's field."""
    state = save.json(TRAINER_STATE) if TRAINER_STATE in save.members else None
    return [entry[key] for entry in (*reversed(log_of(save)), state or {}) if key in entry][:1]


def _number(save: Save, node: Any) -> float | None:
    if type(node) is float or (type(node) is int and node.bit_length() < 1000):
        return float(node)
    arrays = tensors.TensorReader().read(node, "") or tensors.from_numpy(node, "")
    return save.arrays.scalar(arrays[0]) if arrays else None
