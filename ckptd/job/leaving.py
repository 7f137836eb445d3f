"""Which of a directory's files must leave it before a trainer starts.

These are the user's files, so each must pass three tests: it lies in the job's own directories, it
is a save of the run, and a trainer might take it for the newest though it must not be loaded.
"""

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ckptd.layouts import labels, names
from ckptd.layouts.candidates import is_temporary
from ckptd.layouts.opening import open_save
from ckptd.resume.candidate import Candidate, experiment_of, is_called
from ckptd.resume.choose import Choice
from ckptd.system import places
from ckptd.types.report import Status
from ckptd.verify import roles
from ckptd.verify.earlier import TROUBLE
from ckptd.verify.offline import Checker


@dataclass
class Leaving:
    """Works that out for one choice. It reads files, and changes none."""

    _choice: Choice
    _directories: Sequence[str]
    _checker: Checker
    _is_spread: bool  # a directory here may be one node's share, which looks incomplete by itself

    def __post_init__(self) -> None:
        self._best = self._choice.best
        self._chosen = [self._best, *self._choice.fellows] if self._best else []
        self._is_of_saves = cache(self._series_is_of_saves)
        own = [
            each for each in self._choice.candidates if each.holder is None and self._below(each)
        ]
        self._sources = [each for each in own if not _is_a_top(each)]
        self._tops = list(filter(_is_a_top, self._choice.candidates))

    def _below(self, save: Candidate) -> str | None:
        found = (places.below(top, save.save.name) for top in self._directories)
        return next((below for below in found if below is not None), None)

    def is_own(self, save: Candidate) -> bool:
        """Whether it lies in the job's directories, and not behind a link to someone else's."""
        return self._below(save) is not None

    def path(self, save: Candidate) -> Path:
        """Where a save is, or would be if it were restored."""
        if save.save.source:
            return Path(save.save.source.path)
        places_ = ((top, places.below(top, save.save.name)) for top in self._directories)
        return next((Path(t, b) for t, b in places_ if b is not None), Path(save.save.name))

    def step_path(self, save: Candidate) -> Path:
        """What a trainer sees in its list of saves: a step directory, where there is one."""
        path = self.path(save)
        step = path.parents[save.save.depth - 1] if save.save.depth else path
        return step if Path(self._directories[0]) in step.parents else path

    def paths_of(self, save: Candidate) -> list[Path]:
        """What is there now of a save. One at the top of a run has only some of what lies there."""
        if not _is_a_top(save):
            return [self.step_path(save)]
        listed = (each.save.source for each in self._tops if each.save.name == save.save.name)
        entries = {file.path.partition("/")[0] for each in listed if each for file in each.members}
        return [self.path(save) / entry for entry in sorted(entries)]

    @cached_property
    def saves(self) -> list[Candidate]:
        """The saves that leave, each with its objection."""
        taken, found = set(map(self.step_path, self._chosen)), []
        covered = set[str]()  # the series that have a good save at a higher step
        everything = [*self._sources, *self._chosen]
        for each in sorted(everything, key=lambda c: c.save.rank.progress, reverse=True):
            if self.step_path(each) in taken:
                covered.add(each.series)
            elif self._best and experiment_of(each) != experiment_of(self._best):
                continue
            elif each.overruled:
                if self._is_ahead_by_order(each) and self._is_of_saves(each.series):
                    found.append(each)
            elif self._may_be_taken(each, covered) and self._is_of_saves(each.series):
                if self._is_open_share(each):
                    if self._is_ahead_by_order(each):
                        found.append(each._replace(bad_fellow="its nodes do not have all of it."))
                elif _is_bad(each := self._judged(each)):
                    found.append(each)
                elif not each.objection:
                    covered.add(each.series)
        return found + list(filter(self._is_in_the_way, self._tops))

    def _is_in_the_way(self, top: Candidate) -> bool:
        """A model at the top may be the run's base, unless an attempt is known to have made it."""
        is_made = top.record is not None and top.record.report.attempt is not None
        best = self._best  # which may be an earlier one, and so be restored over it
        is_newer = best is None or (
            top.save.rank > best.save.rank and top.save.name != best.save.name
        )
        is_here = top.holder is None and self.is_own(top)
        return is_here and is_made and is_newer and (bool(top.overruled) or _is_bad(top))

    def empty_steps(self) -> list[Path]:
        """Step directories beyond the chosen one that a trainer made, and died before it filled."""
        if not (self._best and self.is_own(self._best)):
            return []
        chosen = self.step_path(self._best)
        return [
            path
            for path in sorted(chosen.parent.iterdir() if chosen.parent.is_dir() else ())
            if names.series_of(path.name) == names.series_of(chosen.name)
            and names.progress(path.name) > names.progress(chosen.name)
            and path.is_dir()
            and all(is_temporary(file) for _, _, files in os.walk(path) for file in files)
        ]

    def _series_is_of_saves(self, series: str) -> bool:
        """A base model, a teacher or a dump of samples is none, whatever its name has in it."""
        members = [each for each in self._choice.candidates if each.series == series]
        leaf = names.parse(members[0].leaf)
        if any(each.series == series for each in self._chosen):
            return True
        if labels.says_input(self._below(members[0]) or ""):
            return False
        if leaf.is_alias:
            return True
        if self._best and "*" not in names.leaf_of(series):  # a lone file beside the chosen series
            return False
        stem = names.parse(members[0].leaf.partition(".")[0]).certainty
        is_named = stem in (names.Certainty.SURE, names.Certainty.POSSIBLE)
        return is_named or any(each.bad_fellow for each in members) or self._trains(members)

    def _trains(self, members: Sequence[Candidate]) -> bool:
        """Whether some save of a series has an optimizer. Only the files' structure is read."""
        for save in (each.save.source for each in members[:3] if each.has_optimizer is None):
            with contextlib.suppress(*TROUBLE), contextlib.ExitStack() as stack:
                opened = save and stack.enter_context(open_save(save))
                if opened and roles.has_model_and_optimizer(opened.tensors):
                    return True
        return any(each.has_optimizer for each in members)

    def _is_ahead_by_order(self, save: Candidate) -> bool:
        """Going back leaves a `best` alone, since no trainer resumes from that unasked."""
        best = self._best
        if best is None:
            return save.save.status is not Status.UNREADABLE
        if is_called(save, "best") or (
            step_of(save) is not None and step_of(save) == step_of(best)
        ):
            return False
        is_further = (
            save.series == best.series and save.save.rank.progress > best.save.rank.progress
        )
        return is_further or save.save.rank > best.save.rank or is_called(save, "last", "latest")

    def _may_be_taken(self, save: Candidate, covered: Collection[str]) -> bool:
        """Whether it is newer than the chosen save, or may seem so to a trainer."""
        best = self._best
        if best is None or save.bad_fellow or is_called(save, "last", "latest"):
            return True
        if save.save.rank > best.save.rank and save.objection:
            return True
        is_numbered = "*" in names.leaf_of(save.series)
        is_main = save.series == best.series or "*" not in names.leaf_of(best.series)
        return is_numbered and is_main and save.series not in covered

    def _is_open_share(self, save: Candidate) -> bool:
        """Whether it is a share of a save that has no verdict as a whole, or lacks a node."""
        is_open = save.save.status in (None, Status.PARTIAL) or bool(save.lack)
        return self._is_spread and is_open and self.path(save).is_dir()

    def _judged(self, save: Candidate) -> Candidate:
        if save.save.report or save.objection or not save.save.source:
            return save
        report = self._checker.judge(save.where, listed=save.save.source).report
        return save._replace(save=save.save._replace(report=report))


def _is_a_top(save: Candidate) -> bool:
    return save.save.name.endswith("/.")


def _is_bad(save: Candidate) -> bool:
    if save.save.status in (Status.UNREADABLE, Status.UNSUPPORTED, Status.PARTIAL):
        return False
    is_faulty = save.save.status in (Status.INVALID, Status.SUSPECT)
    return is_faulty or save.save.is_rejected or bool(save.bad_fellow)


def step_of(save: Candidate) -> int | None:
    """The step that a save's name states, which is what a trainer goes by, or else its contents."""
    if (named := names.step_of(save.leaf)) is not None:
        return named
    label = labels.label_of(save.leaf)
    is_counted = save.step is None and label.progress and not label.is_epoch
    return label.progress[-1] if is_counted else save.step
