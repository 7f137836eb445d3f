"""A save that may be resumed from, and what its name says of it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptd.layouts import labels, names
from ckptd.series.series import Entry
from ckptd.store.record import Record
from ckptd.types.report import Severity, Status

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
    has_weights: bool | None = None  # None if its tensors' names do not tell
    # `choose` sets these two, and only where nothing else is known against the save.
    is_model_only: bool = False  # it has no optimizer, though the run's other saves have
    bad_fellow: str = ""  # what is wrong with another file of its step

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
        if self.is_model_only:
            return "a model alone, without the optimizer that the run's other saves have."
        if self.bad_fellow:
            return f"a part of an incomplete step: {self.bad_fellow}"
        return self.lack and f"out of reach: {self.lack}"

    @property
    def leaf(self) -> str:
        """The name that it has in its series: its step directory's, if it lies in one."""
        return names.leaf_of(self.save.name.rsplit("/", self.save.depth)[0])

    @property
    def folder(self) -> str:
        """The directory of its series, as a glob."""
        return self.series.rpartition("/")[0]

    @property
    def step(self) -> int | None:
        """As its contents state it, or else its name. None until it has a verdict."""
        return self.save.report.step if self.save.report else None


def heads_of(ordered: Sequence[Candidate]) -> dict[str, Candidate]:
    """The newest save of each series that nothing is known against. They come newest first."""
    return {each.series: each for each in reversed(ordered) if not each.objection}


def is_named_a_save(head: Candidate) -> bool:
    leaf = names.leaf_of(head.series)
    return "*" in leaf or names.is_like_a_save(leaf) or stands_in(head)


def is_no_save(candidate: Candidate) -> bool:
    """Whether it is a file of statistics, data or the like, whatever else its directory holds.

    Where neither its name nor its tensors say so, it may be a save: a trainer that is given a
    wrong file fails, but one that is told of no save writes over it.
    """
    leaf = names.leaf_of(candidate.save.name)
    if candidate.has_optimizer or candidate.has_weights:
        return False
    if names.is_like_a_save(leaf) or stands_in(candidate):
        return False
    if labels.says_data(leaf):
        return candidate.step is None
    is_named = "*" in names.leaf_of(candidate.series) or labels.says_state(leaf)
    return candidate.has_weights is False and candidate.step is None and not is_named


def experiment_of(head: Candidate) -> tuple[str, ...]:
    """Its run, less the folders at the end that one run makes for its saves."""
    path = _directories(head)
    while path and (_OF_ONE_RUN.fullmatch(path[-1]) or _is_for_copies(path[-1])):
        path.pop()
    return tuple(path)


def lies_in_run_of(other: Candidate, save: Candidate) -> bool:
    run = experiment_of(save)
    return experiment_of(other)[: len(run)] == run


def stands_in(head: Candidate) -> bool:
    """It is a copy or an export of some save, as `best.pt` and `final/` are."""
    leaf = names.leaf_of(head.series)
    return bool(_STAND_IN.search(leaf)) or any(map(_is_for_copies, _directories(head)[-1:]))


def is_called(candidate: Candidate, *words: str) -> bool:
    return not set(words).isdisjoint(labels.words_of(candidate.leaf))


def _directories(head: Candidate) -> list[str]:
    return head.series.removesuffix("/.").split("/")[:-1]


def _is_for_copies(folder: str) -> bool:
    return names.is_alias(folder) or _STAND_IN.fullmatch(folder) is not None
