"""The choice itself. It is pure, and the same for a directory, a store, a daemon and a bucket.

1. Each series offers its *head*: its newest save that is neither bad nor rejected. A save's own
   files come before a copy of them.
2. Of the heads, the newest that can be resumed from is chosen. Heads of several experiments or
   models are refused.
3. Nothing is chosen unseen: `choose` names what it needs checked, and is then asked again.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptd.layouts import names
from ckptd.series.series import Entry
from ckptd.store.record import Record
from ckptd.system import places
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError
from ckptd.types.report import Severity, Status
from ckptd.types.text import listing

_STAND_IN = re.compile(
    r"(?<![a-z])(last|latest|best|final|export(ed)?|merged|hf|ema)(?![a-z])", re.I
)
_OF_ONE_RUN = re.compile(
    r"version_\d+|lightning_logs|checkpoints?|ckpts?|weights|saves|epoch[-_=]?\d+"
)


class Candidate(NamedTuple):
    """A save's own files, or one copy of them."""

    series: str
    save: Entry  # with its verdict, if it has one that stands
    where: str  # the path, URL or name that `latest` prints
    record: Record | None = None  # the stored verdict
    holder: int | None = None  # of a copy: the index of the store, daemon or bucket that has it
    tensor_names_digest: str = ""
    has_optimizer: bool | None = None
    is_checked: bool = False
    lack: str = ""  # why a sound copy cannot be had now
    overruled: str = ""  # why a job leaves it out, whatever its verdict

    @property
    def objection(self) -> str:
        """Why it is passed over. Empty if nothing is known against it."""
        report = self.save.report
        if self.overruled:
            return self.overruled
        if self.save.is_rejected:
            return "rejected."
        if report and report.status is Status.PARTIAL:
            return "partial: it has no verdict as a whole yet."
        if report and report.status is not Status.VALID:
            first = min(report.findings, key=lambda item: item.severity is Severity.NOTE)
            return f"{report.status}: {first.message}"
        return self.lack and f"out of reach: {self.lack}"


class Choice(NamedTuple):
    """The answer, or else the candidates that must be checked before there can be one."""

    to_check: Sequence[Candidate] = ()
    best: Candidate | None = None
    passed_over: Sequence[Candidate] = ()  # those that are newer than the best, newest first
    look_alikes: Sequence[str] = ()  # series that were taken for one run
    candidates: Sequence[Candidate] = ()  # all of them, newest first


def choose(candidates: Sequence[Candidate], where: str) -> Choice:
    """Raises `AmbiguousRef` if the heads cannot stand in for each other."""
    ordered = sorted(candidates, key=lambda each: -1 if each.holder is None else each.holder)
    ordered.sort(key=lambda each: each.save.rank, reverse=True)
    by_series = {each.series: each for each in reversed(ordered) if not each.objection}
    # A model that was saved at the top of a run holds nothing to resume from, so it comes last.
    below = [head for series, head in by_series.items() if not series.endswith("/.")]
    heads = below or list(by_series.values())
    if unknown := [head for head in heads if head.has_optimizer is None and not head.is_checked]:
        return Choice(to_check=unknown)
    # A series that is left only as older copies was deleted, and is no reason to refuse.
    newest = max((head.save.rank for head in heads if head.holder is None), default=())
    current = [head for head in heads if head.holder is None or head.save.rank > newest]
    best = _resumable(heads) or _resumable(current)
    if heads and best is None:
        is_relative = not places.is_absolute(where)
        keys = (head.series for head in heads)
        globs = sorted(os.path.relpath(k) if is_relative and os.path.isabs(k) else k for k in keys)
        raise AmbiguousRef(
            f"{where} covers several series. Choose one: {listing(globs, 20)}. "
            "If they are the saves of one run, say so with --checkpoint."
        )
    if best and not best.is_checked:
        return Choice(to_check=[best])
    newer = ordered[: ordered.index(best)] if best else ordered
    passed_over = [c for c in newer if c.objection and _may_be_a_save(c) and not c.overruled]
    return Choice((), best, passed_over, _look_alikes(heads, best) if best else (), ordered)


def require_safe(choice: Choice, where: str) -> None:
    """Refuse a choice that may lose work: a job that is told of no save writes over them all."""
    for each in choice.passed_over:
        report = each.save.report
        if report and report.status is Status.UNREADABLE and not each.save.is_rejected:
            raise CkptdError(
                f"{each.where} may be the newest, but cannot be judged. "
                f"{report.findings[0].message}"
            )
    if choice.best or not choice.passed_over:
        return
    if lacks := [each.lack for each in choice.passed_over if each.lack]:
        raise CkptdError(lacks[0])
    if any(each.save.status is not Status.UNSUPPORTED for each in choice.passed_over):
        raise BadCheckpoint(f"No checkpoint in {where} is valid.")
    raise unknown_kind(choice.passed_over[0].where)


def unknown_kind(path: str) -> CkptdError:
    return CkptdError(
        f"{path} may be a checkpoint, of a kind that ckptd does not read. If it is not, pass it "
        "over with --exclude."
    )


def _may_be_a_save(candidate: Candidate) -> bool:
    """A file of an unknown kind may be one only if it is named so, and is not rejected."""
    if candidate.save.status is not Status.UNSUPPORTED:
        return True
    return names.is_like_a_save(names.leaf_of(candidate.where)) and not candidate.save.is_rejected


def _resumable(heads: Sequence[Candidate]) -> Candidate | None:
    """Choose among series. None if they are of several experiments, or of several models."""
    heads = [head for head in heads if not any(_lies_beside(head, other) for other in heads)]
    if len({experiment_of(head) for head in heads}) != 1:
        return None
    if whole := [head for head in heads if head.has_optimizer]:
        # A discriminator that is saved without its optimizer is still another model.
        is_last = all(map(_stands_in, whole))
        heads = whole + [h for h in heads if not (h.has_optimizer or is_last or _stands_in(h))]
    is_known = whole or all(head.has_optimizer is not None for head in heads)
    if is_known and len({head.tensor_names_digest for head in heads}) > 1:
        heads = [head for head in heads if not _stands_in(head)] or heads
    if len({head.tensor_names_digest for head in heads}) > 1:
        return None
    return max(heads, key=lambda head: head.save.rank)


def _look_alikes(heads: Sequence[Candidate], best: Candidate) -> list[str]:
    """The series that only their tensors' names show to be of one run, if there are several."""
    alike = (head for head in heads if head.tensor_names_digest == best.tensor_names_digest)
    leaves = sorted({names.leaf_of(head.series) for head in alike if not _stands_in(head)})
    return leaves if len(leaves) > 1 else []


def _lies_beside(head: Candidate, save: Candidate) -> bool:
    """As `vocab.pt` or `eval/predictions.pt` does, in a run whose saves can be resumed from."""
    if head.has_optimizer or is_named_a_save(head):
        return False
    run = experiment_of(save)
    return (
        bool(save.has_optimizer)
        and is_named_a_save(save)
        and experiment_of(head)[: len(run)] == run
    )


def is_named_a_save(head: Candidate) -> bool:
    leaf = names.leaf_of(head.series)
    return "*" in leaf or names.is_like_a_save(leaf) or _stands_in(head)


def _directories(head: Candidate) -> list[str]:
    return head.series.removesuffix("/.").split("/")[:-1]


def experiment_of(head: Candidate) -> tuple[str, ...]:
    """Its run, less the folders at the end that one run makes for its saves."""
    path = _directories(head)
    while path and (_OF_ONE_RUN.fullmatch(path[-1]) or _is_for_copies(path[-1])):
        path.pop()
    return tuple(path)


def _is_for_copies(folder: str) -> bool:
    return names.is_alias(folder) or _STAND_IN.fullmatch(folder) is not None


def _stands_in(head: Candidate) -> bool:
    """It is a copy or an export of some save, as `best.pt` and `final/` are."""
    leaf = names.leaf_of(head.series)
    return bool(_STAND_IN.search(leaf)) or any(map(_is_for_copies, _directories(head)[-1:]))
