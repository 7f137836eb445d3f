"""The numbers that a save states of its own training: its counters, rates and loss scale."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call
from ckptd.formats.pickles.tensors import from_numpy
from ckptd.layouts.save import Save, join_name
from ckptd.verify import roles, structure

_MOST_NUMBERS, _MOST_PARTS = 256, 64
_MOST_NODES, _MOST_CHILDREN, _DEEPEST = 4096, 96, 8
_WANTED = re.compile(
    r"sched|sampler|loader|iterator|data|consumed|seen|epoch|update|averaged|ema|scale|growth|step"
    r"|(\A|/)lr\Z",
    re.I,
)
_SETTINGS = re.compile(r"args?|hyper_parameters|hparams|(\w+_)?(config|cfg|args)|params|callbacks")
_ARRAYS = ("torch._", "torch.nn", "numpy")  # what these build is not searched


def stated(save: Save) -> dict[str, float]:
    """Each by its steady name, nearest to the top first. A count is an int."""
    steady = structure.steady_names(save)
    apart = [("updates", d.updates) for _, d in save.described if d.updates is not None]
    found = islice((*apart, *_plain(save), *_in_tensors(save)), _MOST_NUMBERS)
    return {
        steady(name[-200:]): int(n) if n % 1 == 0 and abs(n) < 2**63 else n for name, n in found
    }


def _plain(save: Save) -> Iterator[tuple[str, float]]:
    parts = islice(save.parts.items(), _MOST_PARTS)
    roots = [(join_name(steps), part.root) for steps, part in parts] or [("", save.root)]
    pending: deque[tuple[str, Any, int]] = deque((name, root, 0) for name, root in roots)
    for _ in range(_MOST_NODES):
        if not pending:
            return
        name, node, depth = pending.popleft()
        if type(node) is Call and node.path.startswith(_ARRAYS):
            node = next(map(save.arrays.scalar, from_numpy(node, name)), None)
        if type(node) is float or (type(node) is int and node.bit_length() < 63):
            if _WANTED.search(name):
                yield name, node
        elif depth < _DEEPEST:
            below = list(islice(tree.children(node), _MOST_CHILDREN))
            is_optimizer = any(key == "param_groups" for key, _ in below)
            for key, child in below:
                is_setting = key and _SETTINGS.fullmatch(key)
                if not (is_setting or (is_optimizer and key == "state")):
                    pending.append(("/".join(filter(None, (name, key))), child, depth + 1))


def _in_tensors(save: Save) -> Iterator[tuple[str, float]]:
    scalars = (t for t in save.tensors if t.elements == 1 and not t.in_optimizer)
    wanted = (t for t in scalars if _WANTED.search(t.name) and not roles.is_of_a_layer(t))
    for tensor in islice(wanted, _MOST_PARTS):
        if (value := save.arrays.scalar(tensor)) is not None:
            yield tensor.name, value
