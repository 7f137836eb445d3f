"""The weights of a DeepSpeed ZeRO-3 save, which holds no whole parameter.

Each parameter is flattened, padded and cut evenly among the ranks. A rank's parts of the trained
ones lie one after another in its optimizer's float32 copy; those of the frozen ones are in its
model states. Stages 1 and 2 need none of this: their model states hold an ordinary state dict.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptd.formats import dtypes
from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call, Mapping
from ckptd.formats.pickles.tensors import is_count
from ckptd.objects import values
from ckptd.objects.flatten import Weight
from ckptd.types.errors import CkptdError

_STATES = re.compile(r"(bf16_)?zero_pp_rank_(?P<dp>\d+)_mp_rank_0+_(?P<kind>model|optim)_states")
_PART = re.compile(r"_model_states\.frozen_param_fragments\.|zero_pp_rank_[1-9]")
_DEEPEST = 3  # as in actor/global_step5/, or Lightning's checkpoint/


def whole(root: Any, stored: dict[str, Weight]) -> dict[str, Weight]:
    """Replace the ranks' parts among the stored weights with whole parameters.

    These are named as if they lay in rank 0's `module`.
    """
    return {key: w for key, w in stored.items() if not _PART.search(key)} | _joined(root, "")


def _joined(root: Any, prefix: str) -> dict[str, Weight]:
    files: dict[str, dict[int, Any]] = {"model": {}, "optim": {}}
    found: dict[str, Weight] = {}
    for key, node in tree.entries(root):
        if match := _STATES.fullmatch(key or ""):
            files[match["kind"]][int(match["dp"])] = node
        elif type(node) is Mapping and prefix.count(".") < _DEEPEST:
            found |= _joined(node, f"{prefix}{key}.")
    models, optimizers = ([nodes[rank] for rank in sorted(nodes)] for nodes in files.values())
    if models:
        weights = _frozen(models) | _trained(models[0], optimizers)
        for name, other in tree.entries(tree.lookup(models[0], "shared_params")):
            if isinstance(other, str) and other in weights:
                weights[tree.unescape_key(name or "")] = weights[other]
        place = f"{prefix}zero_pp_rank_0_mp_rank_00_model_states.module."
        found |= {place + name: weight for name, weight in weights.items()}
    return found


def _trained(model: Any, optimizers: list[Any]) -> dict[str, Weight]:
    groups = (tree.lookup(each, "optimizer_state_dict", "fp32_flat_groups") for each in optimizers)
    ranks = [[_flat(node) for _, node in tree.entries(group)] for group in groups]
    if not ranks:
        return {}
    weights, at = {}, 0
    for _, group in tree.entries(tree.lookup(model, "param_shapes")):
        for name, shape in _shapes(group):
            per_rank = -(-math.prod(shape) // len(ranks))
            parts = [part for flats in ranks for part in _run(flats, at, per_rank)]
            weights[name] = _of_parts(name, shape, parts)
            at += per_rank
    if wrong := {sum(flat.elements for flat in flats) for flats in ranks} - {at}:
        raise _not_understood(
            f"a rank holds {min(wrong):,} elements, and param_shapes gives {at:,}"
        )
    return weights


def _frozen(models: list[Any]) -> dict[str, Weight]:
    ranks = [dict(tree.entries(tree.lookup(each, "frozen_param_fragments"))) for each in models]
    return {
        name: _of_parts(name, shape, [_flat(rank.get(tree.escape_key(name))) for rank in ranks])
        for name, shape in _shapes(tree.lookup(models[0], "frozen_param_shapes"))
    }


def _shapes(table: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    for key, node in tree.entries(table):
        sizes = node.args[0] if type(node) is Call and node.args else node
        if type(sizes) not in (tuple, list) or not all(map(is_count, sizes)):
            raise _not_understood(f"{key} has no shape")
        yield tree.unescape_key(key or ""), tuple(sizes)


def _flat(node: Any) -> Tensor:
    if not isinstance(tensor := values.plain_array(node), Tensor) or len(tensor.shape) != 1:
        raise _not_understood("a rank's part is missing, or is not a flat tensor")
    return tensor


def _run(flats: list[Tensor], start: int, count: int) -> Iterator[Tensor]:
    """Views of a run of elements, taking the flat tensors as one."""
    for flat in flats:
        if (low := max(start, 0)) < (high := min(start + count, flat.elements)):
            skipped_bytes = low * flat.strides[0] * dtypes.lookup(flat.dtype).size_bytes
            yield replace(flat, shape=(high - low,), offset_bytes=flat.offset_bytes + skipped_bytes)
        start -= flat.elements


def _of_parts(name: str, shape: tuple[int, ...], parts: list[Tensor]) -> Weight:
    unpadded = tuple(_run(parts, 0, math.prod(shape)))
    kinds = {part.dtype for part in unpadded}
    if sum(part.elements for part in unpadded) != math.prod(shape) or len(kinds) > 1:
        raise _not_understood(f"the ranks' parts do not make up {name}")
    return Weight(min(kinds, default="float32"), shape, unpadded)


def _not_understood(why: str) -> CkptdError:
    return CkptdError(f"The ZeRO-3 shards cannot be joined: {why}.")
