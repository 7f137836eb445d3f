"""`zeroed`: blocks of a model's weights that are zero, though training leaves none so.

Many layers start at zero and stay so while nothing reaches them, and padding and pruning zero whole
rows. So an alarm takes a shape that none of those has, or an optimizer that has seen gradients.

The pass tells which storages are blank. Beyond that, the two end rows of some matrices are read,
and a whole matrix only if its sample is zero on one side.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckptd.formats import dtypes
from ckptd.formats.description import Storage, Tensor
from ckptd.formats.pickles import tree
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing
from ckptd.verify import counters, roles, samples
from ckptd.verify.single_pass import Observations

_MOST_PROBED = 128  # matrices whose end rows are read
_LEAST_BUDGET = 1 << 24  # elements that may be read again, however small the model
_PROBE_ELEMENTS, _BLOCK_ELEMENTS = 256, 1 << 18
_FEWEST_STEPS = 2  # a warm-up's first step has a learning rate of 0
_MANY_ROWS = 2048  # padding never doubles so many
_MOST_FUSED = 9
_WORLD_SIZES = (*range(2, 8), *range(8, 1025, 4))

_LORA_UP = re.compile(r"lora[._](B|up)(?![a-z])")
_LORA_DOWN = re.compile(r"lora[._](embedding_)?(A|down)(?![a-z])")  # its rows may pad the rank
_EXPERT = re.compile(r"expert|moe", re.I)
_TABLE = re.compile(r"(emb\w*|wte|head|classifier|(^|/)output|output_layer)\.weight")
_POSITIONS = re.compile(r"pos(?!t)|wpe")
# Several layers in one matrix, of which only one may have had a gradient.
_FUSED = re.compile(
    r"qkv|kv|query_key|c_attn|in_proj|gate_up|ada_?ln|mod(?!el|ule)|norm\w*\.lin|film", re.I
)
_QUERY = re.compile(r"(?<![a-z])(q_proj|query|qkv|to_q|wq|c_attn)(?![a-z])")
_RATE = re.compile(r"param_groups/\d+/lr$")
_UNGATHERED = (
    "Sharded weights were probably saved without being gathered. Gather them, and save again."
)


class _Cut(NamedTuple):
    """The part of a matrix that is not zero, as one of some equal parts."""

    rank: int
    ranks: int


_ALL, _NOTHING = _Cut(0, 1), _Cut(0, 0)


def findings(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    held = {storage for each in seen.values() for storage in each.not_blank}
    wide: dict[str, list[Tensor]] = defaultdict(list)  # each with its slices
    for t in save.tensors:
        if len(t.shape) > 1 and not t.in_optimizer and (t.whole_shape or not t.part):
            wide[t.name].append(t)
    # Names are slow to judge, so that is done only for those that are blank or probed.
    blank = wide.keys() - {t.name for parts in wide.values() for t in parts if t.storage in held}
    dead = {name for name in blank if _is_a_matrix(wide[name][0])}
    live = [parts for name, parts in wide.items() if name not in blank]
    probed = [
        parts
        for parts in live[:: len(live) // _MOST_PROBED | 1]
        if _is_a_matrix(parts[0]) and not _LORA_DOWN.search(parts[0].name)
    ]
    budget = max(_LEAST_BUDGET, save.checkpoint.stamp.size_bytes // 32)
    cuts = dict(_cuts(save, probed, held, budget))
    dead |= {tensor.name for tensor, cut in cuts.items() if cut == _NOTHING}
    yield from _one_ranks_rows({t: cut for t, cut in cuts.items() if t.name not in dead})
    matrices = {name: p[0] for name, p in wide.items() if _is_a_matrix(p[0])} if dead else {}
    if len(dead) < len(matrices):  # a blank file has a rule of its own
        yield from _dead_matrices(save, matrices, dead, held)


def _is_a_matrix(tensor: Tensor) -> bool:
    return roles.is_matrix(tensor) and samples.can_take(tensor) and not roles.is_optimizers(tensor)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.whole_shape or tensor.shape


def _cuts(
    save: Save, matrices: list[list[Tensor]], held: set[Storage], budget: int
) -> Iterator[tuple[Tensor, _Cut]]:
    """Say which part of each matrix is not zero. It reads about `budget` elements at most."""
    read = 0
    untied = {(parts[0].storage, parts[0].offset_bytes): parts for parts in matrices}
    for parts in untied.values():
        first, live = parts[0], [index for index, t in enumerate(parts) if t.storage in held]
        if len(parts) > 1:
            is_cut = len(live) == 1 and len({t.origin for t in parts}) == len(parts)
            yield first, _Cut(live[0], len(parts)) if is_cut else _ALL
        elif first.elements > budget // 2 or not _may_be_cut(save, first):
            yield first, _ALL
        elif (read := read + first.elements) <= budget:
            yield first, _cut(save, first)
        else:
            return


def _may_be_cut(save: Save, tensor: Tensor) -> bool:
    last = tensor.offset_bytes + (tensor.shape[0] - 1) * tensor.strides[0] * _width(tensor)
    size_bytes = min(tensor.elements // tensor.shape[0], _PROBE_ELEMENTS) * _width(tensor)
    is_by_rows = tensor.strides[0] == max(tensor.strides)
    ends = (save.arrays.read(tensor, at, size_bytes) for at in (tensor.offset_bytes, last))
    if is_by_rows and all(end.strip(b"\0") for end in ends):
        return False
    live = np.flatnonzero(sample := samples.take(save, tensor))
    return not len(live) or bool(live[-1] - live[0] < 0.7 * len(sample))


def _width(tensor: Tensor) -> int:
    return dtypes.lookup(tensor.dtype).size_bytes


def _cut(save: Save, tensor: Tensor) -> _Cut:
    """Match the rows that are not zero with one of the parts that `torch.chunk` would make."""
    rows, at = tensor.shape[0], 0
    low, high, count = rows, 0, 0
    for block in save.arrays.blocks(tensor, _BLOCK_ELEMENTS):
        words = np.frombuffer(block, f"u{_width(tensor)}")
        live = (at + np.flatnonzero(words)) // (tensor.elements // rows)  # a mask leaves some -0
        if len(live):
            count += int(np.count_nonzero(np.diff(live, prepend=high - 1)))
            low, high = min(low, int(live[0])), int(live[-1]) + 1
        at += len(words)
    if not count:
        return _NOTHING
    for ranks in _WORLD_SIZES if count >= max(2, 0.9 * (high - low)) else ():
        size = -(-rows // ranks)
        if low % size == 0 and high == min(low + size, rows):
            return _Cut(low // size, ranks)
    return _ALL


def _one_ranks_rows(cuts: dict[Tensor, _Cut]) -> Iterator[Finding]:
    """It takes two matrices. Pruning may cut some layers so by chance, but not most of them."""
    if not (counts := Counter(cut for cut in cuts.values() if cut != _ALL)):
        return
    ((cut, _),) = counts.most_common(1)
    alike = [tensor for tensor in cuts if cuts[tensor] == cut]
    telling = [tensor for tensor in alike if _is_telling(tensor, cut)]
    unpruned = [t for t in telling if _LORA_UP.search(t.name) or _TABLE.search(t.name)]
    others = [t for t in cuts if not (_EXPERT.search(t.name) or _TABLE.search(t.name))]
    is_wrong = len(unpruned) > 1 or (len(telling) > 1 and 2 * len(alike) >= len(others))
    names = [tensor.name for tensor in alike]
    message = f"Only part {cut.rank + 1} of {cut.ranks} is not zero in {listing(names, 3)}."
    found = finding("zeroed", message, hint=_UNGATHERED, tensor=names[0])
    hint = "That is expected of padding and pruning. Else one rank saved its shard as the whole."
    yield found if is_wrong else replace(found, severity=Severity.NOTE, hint=hint)


def _is_telling(tensor: Tensor, cut: _Cut) -> bool:
    """Whether no padding, and no lack of gradients, would leave just such a part."""
    name, shape = tensor.name, _shape(tensor)
    if _EXPERT.search(name) or _POSITIONS.search(name) or len(shape) == 3:
        return False
    if _TABLE.search(name) and not _LORA_UP.search(name):
        return shape[0] >= _MANY_ROWS
    return not (_FUSED.search(name) and cut.ranks <= _MOST_FUSED)


def _dead_matrices(
    save: Save, matrices: dict[str, Tensor], dead: set[str], held: set[Storage]
) -> Iterator[Finding]:
    names = [name for name in matrices if name in dead]
    updates = [o.steps for o in counters.optimizers(save).values() if o.steps is not None]
    step = min(counters.step(save) or max(updates, default=0), max(updates, default=1 << 62))
    is_trained = step >= _FEWEST_STEPS
    modules = list(_dead_modules(matrices, dead, with_adapters=is_trained))
    for module in modules:
        message = f"Every matrix of '{module}' is zero, so no gradient can reach any of them."
        hint = "It was probably never loaded, initialised or gathered. Save the whole model again."
        first = next(name for name in names if name.startswith(module))
        yield finding("zeroed", message, hint=hint, tensor=first)
    ups = [name for name in matrices if _LORA_UP.search(name)]
    if ups and dead.issuperset(ups):  # that is for `untrained` to judge
        names = [name for name in names if not _LORA_UP.search(name)]
    if modules or not (names and is_trained):
        return
    if lost := _with_gradients(save, matrices, names, held):
        message = (
            f"The optimizer has had gradients for some of {listing(lost, 3)}, but they are zero."
        )
        yield finding("zeroed", message, hint=_UNGATHERED, tensor=lost[0])
    else:
        message = f"At step {step:,}, these weights are still zero: {listing(names, 3)}."
        hint = "That is expected of a layer that starts at zero, and is frozen or never reached."
        yield finding("untrained", message, hint=hint, severity=Severity.NOTE, tensor=names[0])


def _dead_modules(
    matrices: dict[str, Tensor], dead: set[str], *, with_adapters: bool
) -> Iterator[str]:
    """Find the outermost modules that are all zero, though one of their layers feeds another.

    No initialisation zeroes two layers in a row, since neither would ever get a gradient.
    """
    below: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in matrices.items():
        for dot in re.finditer(r"[./]", name):
            below[name[: dot.start()]].append(tensor)
    outer = "\0"
    for module, layers in sorted(below.items()):
        if module.startswith((f"{outer}.", f"{outer}/")) or len(layers) < 2:
            continue
        if not all(t.name in dead and not _EXPERT.search(t.name) for t in layers):
            continue
        # An adapter that was extracted from two models is zero where they are equal.
        if not with_adapters and any("lora" in t.name for t in layers):
            continue
        shapes = set(map(_shape, layers))
        inner = {shape[0] for shape in shapes if shape[0] != shape[1]}
        if inner & {shape[1] for shape in shapes} or any(
            _QUERY.search(t.name, len(module)) for t in layers
        ):
            yield (outer := module)


def _with_gradients(
    save: Save, matrices: dict[str, Tensor], dead: list[str], held: set[Storage]
) -> list[str]:
    """Name the dead matrices of each shape that has more live moments than live weights."""
    moments = {t.name: t for t in save.tensors if t.name.endswith("exp_avg") and t.storage in held}
    # A view of a flat buffer may be zero, though its storage is not.
    own = (t for t in moments.values() if t.storage and len(t.storage.tensors) == 1)
    moving, weights = Counter(map(_shape, own)), Counter(map(_shape, matrices.values()))
    live = weights - Counter(_shape(matrices[name]) for name in dead)
    lost = [n for n in dead if live[s := _shape(matrices[n])] < moving[s] <= weights[s]]
    # A layer may be frozen by giving its group a rate of 0.
    visits = tree.walk(save.root, is_value=lambda node: type(node) in (int, float)) if lost else ()
    rates = {bool(node) for name, node, _, _ in visits if _RATE.search(name)}
    return [] if len(rates) > 1 else lost
