"""Which of several series' newest saves a job should resume from, where that can be known."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptd.layouts import names
from ckptd.layouts.order import Rank

_STAND_IN = re.compile(
    r"(?<![a-z])(last|latest|best|final|export(ed)?|merged|hf|ema)(?![a-z])", re.I
)
_OF_ONE_RUN = re.compile(
    r"version_\d+|lightning_logs|checkpoints?|ckpts?|weights|saves|epoch[-_=]?\d+"
)


class Head(NamedTuple):
    """The newest valid save of one series."""

    rank: Rank
    path: str
    series: str
    tensor_names_digest: str
    has_optimizer: bool


def resumable(heads: Sequence[Head]) -> Head | None:
    """None if they are of several experiments, or of several models of one."""
    heads = [head for head in heads if not any(_lies_beside(head, other) for other in heads)]
    if len({_experiment(head) for head in heads}) != 1:
        return None
    if whole := [head for head in heads if head.has_optimizer]:
        # A discriminator that is saved without its optimizer is still another model.
        is_last = all(map(_stands_in, whole))
        heads = whole + [h for h in heads if not (h.has_optimizer or is_last or _stands_in(h))]
    if len({head.tensor_names_digest for head in heads}) > 1:
        heads = [head for head in heads if not _stands_in(head)] or heads
    if len({head.tensor_names_digest for head in heads}) > 1:
        return None
    return max(heads, key=lambda head: head.rank)


def look_alikes(heads: Sequence[Head], best: Head) -> list[str]:
    """The series that only their tensors' names show to be of one run, if there are several."""
    alike = (head for head in heads if head.tensor_names_digest == best.tensor_names_digest)
    leaves = sorted({names.leaf_of(head.series) for head in alike if not _stands_in(head)})
    return leaves if len(leaves) > 1 else []


def _lies_beside(head: Head, save: Head) -> bool:
    """As `vocab.pt` or `eval/predictions.pt` does, in a run whose saves can be resumed from."""
    if head.has_optimizer or _is_named_a_save(head):
        return False
    run = _experiment(save)
    return save.has_optimizer and _is_named_a_save(save) and _experiment(head)[: len(run)] == run


def _is_named_a_save(head: Head) -> bool:
    leaf = names.leaf_of(head.series)
    return "*" in leaf or names.is_like_a_save(leaf) or _stands_in(head)


def _directories(head: Head) -> list[str]:
    return head.series.removesuffix("/.").split("/")[:-1]


def _experiment(head: Head) -> tuple[str, ...]:
    """Its run, less the folders at the end that one run makes for its saves."""
    path = _directories(head)
    while path and (_OF_ONE_RUN.fullmatch(path[-1]) or _is_for_copies(path[-1])):
        path.pop()
    return tuple(path)


def _is_for_copies(folder: str) -> bool:
    return names.is_alias(folder) or _STAND_IN.fullmatch(folder) is not None


def _stands_in(head: Head) -> bool:
    """It is a copy or an export of some save, as `best.pt` and `final/` are."""
    leaf = names.leaf_of(head.series)
    return bool(_STAND_IN.search(leaf)) or any(map(_is_for_copies, _directories(head)[-1:]))
