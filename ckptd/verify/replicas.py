"""`diverged`: copies of one weight that the ranks should agree on, and do not.

It is an alarm where the save shows that they are copies: a DTensor says so, or the files are the
tensor-parallel ranks of one model. Other ranks' files may be of local SGD, so they get a note.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from ckptd.formats import arrays
from ckptd.formats.description import Tensor
from ckptd.layouts import slices
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing
from ckptd.verify import roles, samples
from ckptd.verify.single_pass import Observations

_MOST_SAMPLED = 32
_NEAR = 0.5  # unrelated weights are 1.4 times their own size apart
_ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-5}

_EACH_RANKS_OWN = re.compile(
    r"expert(?!_bias)|running_|batch_?norm|amax|_extra_state|observer|cache|queue|count|metric"
    r"|(?<![a-z])(loss|mean|var|stats?|usage|cluster_size)(?![a-z])"
)
_APART = re.compile(r"(.+)/rank_\d+")  # as `Joining` names what the ranks disagree on
_TENSOR_RANK = re.compile(r"(mp_rank_|-model_|consolidated\.|(?<![a-z])tp[-_]?(?:rank[-_]?)?)\d+")
_RANK = re.compile(r"(rank[-_=.]?)\d+")
# What tensor parallelism never cuts, which the files do not say. Other norms, such as Mamba's, may
# lie within a block, where it does.
_NEVER_CUT = re.compile(
    r"((^|[./])((input|post_attention|pre_mlp|final|q|k)_layernorm|(attention|ffn)_norm|ln_[12f]"
    r"|router|position_embeddings)|(^|/|model\.|embeddings\.)norm)[./](weight|bias)$"
    r"|\.layer_norm_(weight|bias)$|\.(linear_proj|linear_fc2|dense_4h_to_h|attention\.dense)\.bias$"
)
_HINT = (
    "Their gradients were probably not summed over the ranks, so each rank has trained its own. "
    "Mend that, and resume from the last good save. `ckptd.load` gives each rank's copy."
)

Pair = tuple[Tensor, Tensor]


def findings(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    if len(seen) < 2:
        return
    tensors = save.tensors
    wrong, odd = list[Tensor](), list[Tensor]()
    for copy in {t.name: t for t in tensors if t.part == slices.DIFFERING}.values():
        is_stated = not _path(copy).endswith(".distcp")
        (wrong if is_stated and _must_agree(copy) else odd).append(copy)
    wrong += _beside_dtensors(save, tensors)
    wrong += _between_tensor_ranks(save)
    for copy in wrong:
        name = match[1] if (match := _APART.fullmatch(copy.name)) else copy.name
        message = (
            f"The ranks' copies of '{name}' should be equal, but that in {_path(copy)} differs."
        )
        yield finding("diverged", message, hint=_HINT, file=_path(copy), tensor=name)
    if not wrong and (odd := odd or _between_other_ranks(save)):
        message = f"The ranks' copies of {listing([t.name for t in odd], 3)} differ."
        hint = "That is expected of statistics, and if the ranks train apart, as in local SGD."
        yield finding("diverged", message, hint=hint, severity=Severity.NOTE, tensor=odd[0].name)


def _path(tensor: Tensor) -> str:
    return tensor.storage.file.path if tensor.storage else ""


def _must_agree(tensor: Tensor) -> bool:
    """Whether it may be a parameter. Some optimizers keep each rank's momentum apart on purpose."""
    is_other = roles.is_optimizers(tensor) or roles.is_random_state(tensor) or tensor.is_scratch
    is_numbers = "float" in tensor.dtype and (tensor.elements > 1 or roles.is_learned(tensor))
    return is_numbers and not (is_other or _EACH_RANKS_OWN.search(tensor.name))


def _beside_dtensors(save: Save, tensors: list[Tensor]) -> Iterator[Tensor]:
    """Find plain weights that differ, among DTensors. Tensor parallelism leaves a norm plain.

    DTensors that could not be joined show that the files hold several stages or models.
    """
    apart: dict[str, list[Tensor]] = defaultdict(list)
    meshed = {_path(t) for t in tensors if t.part == "mesh"}
    for tensor in tensors if meshed else ():
        if tensor.name.endswith("_local_tensor") and not roles.is_optimizers(tensor):
            return
        if (match := _APART.fullmatch(tensor.name)) and _path(tensor) in meshed:
            apart[match[1]].append(tensor)
    for name, copies in apart.items():
        named = Tensor(name, copies[0].dtype, copies[0].shape, (), None)
        if roles.is_learned(named) and _must_agree(copies[0]):
            for first, copy in _differing(save, [copies]):
                a, b = samples.take(save, first), samples.take(save, copy)
                if _is_near(a, b) and _is_past_rounding(save, first, copy):
                    yield copy


def _between_tensor_ranks(save: Save) -> Iterator[Tensor]:
    for files in _peers(save, _TENSOR_RANK):
        # The stages of a pipeline may number their layers alike, but differ at their ends.
        if any(own.keys() != files[0].keys() for own in files):
            continue
        # A file that is cut along every first dimension, as by FSDP, has no norm of full width.
        widths = {t.shape[-1] for t in files[0].values() if len(t.shape) > 1}
        names = [name for name, t in files[0].items() if _NEVER_CUT.search(name) and _must_agree(t)]
        if any(files[0][name].shape[-1] in widths for name in names):
            for first, copy in _differing(save, ([own[name] for own in files] for name in names)):
                if _is_past_rounding(save, first, copy):
                    yield copy


def _between_other_ranks(save: Save) -> list[Tensor]:
    """Find weights that are alike on two ranks but not equal. A weight's shards are not alike."""
    found = []
    for files in _peers(save, _RANK):
        names = (n for n, t in files[0].items() if roles.is_learned(t) and _must_agree(t))
        groups = ([own[name] for own in files if name in own] for name in names)
        for first, copy in islice(_differing(save, groups), _MOST_SAMPLED):
            a, b = samples.take(save, first), samples.take(save, copy)
            if np.isfinite([a, b]).all() and _is_near(a - a.mean(), b - b.mean()):
                found.append(copy)
    return found


def _peers(save: Save, rank: re.Pattern[str]) -> Iterator[list[dict[str, Tensor]]]:
    """Group the files that differ only in this rank. Each comes as its plain tensors, by name."""
    groups: dict[str, list[tuple[str, list[Tensor]]]] = defaultdict(list)
    for steps, part in save.parts.items():
        if len(part.members) == 1 and (description := (member := part.members[0]).description):
            prefix = "/".join(steps) + "/" if save.is_joined else ""
            groups[rank.sub(r"\1*", member.path, count=1)].append((prefix, description.tensors))
    for files in groups.values():
        if len(files) > 1:
            yield [
                {t.name.removeprefix(prefix): t for t in tensors if not (t.part or t.in_optimizer)}
                for prefix, tensors in files
            ]


def _differing(save: Save, groups: Iterable[list[Tensor]]) -> Iterator[Pair]:
    """Of each group of floats of one shape, pair the first with one that is not equal to it."""
    for first, *rest in groups:
        if all(samples.can_take(t) and t.shape == first.shape for t in (first, *rest)):
            others = (t for t in rest if not slices.are_equal(save.arrays, first, t))
            yield from ((first, copy) for copy in islice(others, 1))


def _is_near(a: np.ndarray, b: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.linalg.norm(a - b) < _NEAR * np.linalg.norm(a))


def _is_past_rounding(save: Save, a: Tensor, b: Tensor) -> bool:
    """Whether they differ by more than kernels that sum in another order would explain."""
    blocks = (save.arrays.blocks(each, slices.BLOCK_ELEMENTS) for each in (a, b))
    rounding = max(_ROUNDING[a.dtype], _ROUNDING[b.dtype])
    with np.errstate(all="ignore"):
        for ours, theirs in zip(*blocks, strict=True):
            x, y = arrays.to_numbers(ours, a.dtype), arrays.to_numbers(theirs, b.dtype)
            if np.abs(x - y).max() > rounding * np.abs(x).max():
                return True
    return False
