"""Telling a step directory from a run, by the names of the checkpoints in it."""

import re
from collections import defaultdict
from collections.abc import Collection

from ckptd.layouts import names
from ckptd.layouts.names import Certainty

DEEPEST = 4  # how far below its step directory a lone checkpoint may lie

_HOLDS_SAVES = re.compile(r"checkpoints|ckpts|saves|snapshots|lightning_logs|version_\d+", re.I)
_DAY = re.compile(r"20\d\d[-_.]\d\d[-_.]\d\d")
_OF_A_JOB = re.compile(r"\.hydra|wandb|events\.out\..*")


def is_a_run(leaf: str, held: Collection[str], entries: Collection[str] = ()) -> bool:
    """Whether a directory that is named like a step holds a series, as a sweep's job does.

    `held` are the paths of the checkpoints below it, and `entries` the names directly in it.
    """
    own_numbers, certainty = names.numbers_in(leaf), names.parse(leaf).certainty
    is_named_a_step, is_sure = certainty >= Certainty.WORDED, certainty is Certainty.SURE
    if not is_named_a_step and any(map(_OF_A_JOB.fullmatch, entries)):
        return True
    if _DAY.fullmatch(leaf) and any("/" in path for path in held):  # as Hydra's `DAY/TIME/` is
        return True
    numbered: dict[str, set[str]] = defaultdict(set)
    for path in held:
        above = ""
        for part in path.split("/"):
            if (said := names.parse(part)).is_alias and not is_sure:
                return True
            if said.is_numbered and not own_numbers & names.numbers_in(part):
                numbered[above + names.series_of(part)].add(part)
            if not is_named_a_step and (numbered or _HOLDS_SAVES.fullmatch(part)):
                return True
            above += f"{part}/"
    return any(_is_a_series(leaves, is_sure) for leaves in numbered.values())


def _is_a_series(leaves: set[str], is_in_a_step: bool) -> bool:
    """Whether names that differ in their numbers are those of several saves.

    `model_0.pt` and `model_1.pt` are two ranks, but `model_100.pt` and `model_200.pt` are steps.
    """
    said = list(map(names.parse, leaves))
    is_a_count = is_in_a_step or max(each.step or 0 for each in said) <= len(leaves)
    return len(leaves) > 1 and (not is_a_count or any(each.states_progress for each in said))


def series_by_name(name: str) -> str:
    """Guess the series of a checkpoint whose directory cannot be looked at."""
    parts = name.split("/")
    if parts[-1] == "." or names.may_be_step(parts[-1]):
        return names.series_of(name)
    for at in reversed(range(max(1, len(parts) - 1 - DEEPEST), len(parts) - 1)):
        step, below = parts[at], parts[at + 1 :]
        if names.may_be_step(step):
            is_its_own = names.numbers_in(step) & names.numbers_in(below[-1])
            is_a_part = is_its_own or not names.parse(below[-1]).is_numbered
            if is_a_part and not is_a_run(step, ["/".join(below)]):
                return names.series_of("/".join(parts[: at + 1]))
            break
    return names.series_of(name)
