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

from ckptd.formats import arrays, dtypes
from ckptd.formats.description import Storage, Tensor
from ckptd.formats.pickles import tree
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing
from ckptd.verify import counters, roles, samples
from ckptd.verify.single_pass import Observations

_MOST_PROBED, _MOST_READ = 128, 8  # matrices whose end rows are read, and that are read whole
_PROBE_ELEMENTS, _BLOCK_ELEMENTS = 256, 1 << 18
_FEWEST_STEPS = 2  # a warm-up's first step has a learning rate of 0
_MANY_ROWS = 2048  # padding never doubles so many
_WORLD_SIZES = (*range(2, 8), *range(8, 1025, 4))

_LORA_UP = re.compile(r"lora[._](B|up)(?![a-z])")
_LORA_DOWN = re.compile(r"lora[._](embedding_)?(A|down)(?![a-z])")  # its rows may pad the rank
_EXPERT = re.compile(r"expert|moe", re.I)
_TABLE = re.compile(r"emb|wte|head|output|classifier|vocab")
_POSITIONS = re.compile(r"pos|wpe")
# Several layers in one matrix, of which only one may have had a gradient.
_FUSED = re.compile(r"qkv|kv|query_key|c_attn|in_proj|gate_up|ada_?ln|mod|norm\w*\.lin|film", re.I)
_QUERY = re.compile(r"(?<![a-z])(q_proj|query|qkv|to_q|wq|c_attn)(?![a-z])")
_RATE = re.compile(r"param_groups/\d+/lr$")
_UNGATHERED = (
    "Sharded weights were probably saved without being gathered. Gather them, and save again."
)


class _Cut(NamedTuple):
    """A matrix that holds only one rank's part."""

    tensor: Tensor
    rank: int
    ranks: int


def findings(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    tensors = save.tensors
    held = {storage for each in seen.values() for storage in each.not_blank}
    matrices: dict[str, list[Tensor]] = defaultdict(list)  # each with its slices
    for t in tensors:
        may_be = len(t.shape) > 1 and not t.in_optimizer and (t.whole_shape or not t.part)
        if may_be and roles.is_matrix(t) and samples.can_take(t) and not roles.is_optimizers(t):
            matrices[t.name].append(t)
    dead = {name for name, parts in matrices.items() if all(t.storage not in held for t in parts)}
    if len(dead) == len(matrices):
        return  # that is a blank file, or no model
    cuts = list(_cuts(save, [parts for name, parts in matrices.items() if name not in dead], held))
    dead |= {cut.tensor.name for cut in cuts if not cut.ranks}
    yield from _one_ranks_rows([cut for cut in cuts if cut.ranks])
    if dead:
        whole = {name: parts[0] for name, parts in matrices.items()}
        yield from _dead_matrices(save, whole, dead, held)


def _cuts(save: Save, matrices: list[list[Tensor]], held: set[Storage]) -> Iterator[_Cut]:
    """Find the matrices that hold one rank's part, or nothing at all, which gives `ranks` of 0."""
    plain = []
    for first, *rest in matrices:
        live = [index for index, t in enumerate((first, *rest)) if t.storage in held]
        if _LORA_DOWN.search(first.name):
            continue
        if not rest:
            plain.append(first)
        elif len(live) == 1 and len({t.origin for t in (first, *rest)}) > len(rest):
            yield _Cut(first, live[0], 1 + len(rest))
    read = 0
    for tensor in plain[:: len(plain) // _MOST_PROBED | 1]:
        if read < _MOST_READ and _may_be_cut(save, tensor):
            read += tensor.elements > _BLOCK_ELEMENTS
            if cut := _cut(tensor, _live_rows(save, tensor)):
                yield cut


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


def _live_rows(save: Save, tensor: Tensor) -> np.ndarray:
    """The indices of the rows that are not all zero."""
    live, at = np.zeros(tensor.shape[0], bool), 0
    for block in save.arrays.blocks(tensor, _BLOCK_ELEMENTS):
        values = arrays.to_numbers(block, tensor.dtype)
        live[(at + np.flatnonzero(values)) // (tensor.elements // len(live))] = True
        at += len(values)
    return np.flatnonzero(live)


def _cut(tensor: Tensor, live: np.ndarray) -> _Cut | None:
    """Match the live rows with one of the parts that `torch.chunk` would make."""
    if not len(live):
        return _Cut(tensor, 0, 0)
    rows, low, high = tensor.shape[0], int(live[0]), int(live[-1]) + 1
    for ranks in _WORLD_SIZES if len(live) >= max(2, 0.9 * (high - low)) else ():
        size = -(-rows // ranks)
        if low % size == 0 and high == min(low + size, rows):
            return _Cut(tensor, low // size, ranks)
    return None


def _one_ranks_rows(cuts: list[_Cut]) -> Iterator[Finding]:
    def weight(cut: _Cut) -> int:
        """How much it proves. One small matrix may be padded or pruned just so by chance."""
        name, shape = cut.tensor.name, cut.tensor.whole_shape or cut.tensor.shape
        is_fused = _FUSED.search(name.replace("model", "").replace("module", ""))
        if _EXPERT.search(name) or _POSITIONS.search(name.replace("post", "")) or len(shape) == 3:
            return 0
        if _TABLE.search(".".join(name.split(".")[-3:])) and not _LORA_UP.search(name):
            return int(shape[0] >= _MANY_ROWS)
        return 0 if is_fused and cut.ranks <= 9 else 1

    if not cuts:
        return
    proof: Counter[tuple[int, int]] = Counter()
    for cut in cuts:
        proof[cut.rank, cut.ranks] += weight(cut)
    (rank, ranks), count = proof.most_common(1)[0]
    names = [cut.tensor.name for cut in cuts if cut[1:] == (rank, ranks)]
    message = f"Only part {rank + 1} of {ranks} is not zero in {listing(names, 3)}."
    found = finding("zeroed", message, hint=_UNGATHERED, tensor=names[0])
    hint = "That is expected of padding. Else one rank saved its own shard as the whole."
    yield found if count > 1 else replace(found, severity=Severity.NOTE, hint=hint)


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
        shapes = {t.whole_shape or t.shape for t in layers}
        inner = {shape[0] for shape in shapes if shape[0] != shape[1]}
        if inner & {shape[1] for shape in shapes} or any(
            _QUERY.search(t.name, len(module)) for t in layers
        ):
            yield (outer := module)


def _with_gradients(
    save: Save, matrices: dict[str, Tensor], dead: list[str], held: set[Storage]
) -> list[str]:
    """Name the dead matrices of each shape that has more live moments than live weights."""

    def shape(tensor: Tensor) -> tuple[int, ...]:
        return tensor.whole_shape or tensor.shape

    moments = {t.name: t for t in save.tensors if t.name.endswith("exp_avg") and t.storage in held}
    # A view of a flat buffer may be zero, though its storage is not.
    own = (t for t in moments.values() if t.storage and len(t.storage.tensors) == 1)
    moving, weights = Counter(map(shape, own)), Counter(map(shape, matrices.values()))
    live = weights - Counter(shape(matrices[name]) for name in dead)
    lost = [n for n in dead if live[s := shape(matrices[n])] < moving[s] <= weights[s]]
    # A layer may be frozen by giving its group a rate of 0.
    visits = tree.walk(save.root, is_value=lambda node: type(node) in (int, float)) if lost else ()
    rates = {bool(node) for name, node, _, _ in visits if _RATE.search(name)}
    return [] if len(rates) > 1 else lost
