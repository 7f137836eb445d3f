"""Telling a step directory from a run, by the names of the checkpoints in it."""

import re
from collections import defaultdict
from collections.abc import Collection

from ckptd.layouts import names

DEEPEST = 4  # how far below its step directory a lone checkpoint may lie

_HOLDS_SAVES = re.compile(r"checkpoints|ckpts|saves|snapshots|lightning_logs|version_\d+", re.I)
_DAY = re.compile(r"20\d\d[-_.]\d\d[-_.]\d\d")
_OF_A_JOB = re.compile(r"\.hydra|wandb|events\.out\..*")


def is_a_run(leaf: str, held: Collection[str], entries: Collection[str] = ()) -> bool:
    """Whether a directory that is named like a step holds a series, as a sweep's job does.

    `held` are the paths of the checkpoints below it, and `entries` the names directly in it.
    """
    own_numbers, is_named_a_step = names.numbers_in(leaf), not _is_bare(leaf)
    if not is_named_a_step and any(map(_OF_A_JOB.fullmatch, entries)):
        return True
    if _DAY.fullmatch(leaf) and any("/" in path for path in held):  # as Hydra's `DAY/TIME/` is
        return True
    is_sure = names.is_surely_a_step(leaf)
    numbered: dict[str, set[str]] = defaultdict(set)
    for path in held:
        above = ""
        for part in path.split("/"):
            if names.is_alias(part) and not is_sure:
                return True
            if _is_numbered(part) and not own_numbers & names.numbers_in(part):
                numbered[above + names.series_of(part)].add(part)
            if not is_named_a_step and (numbered or _HOLDS_SAVES.fullmatch(part)):
                return True
            above += f"{part}/"
    return any(_is_a_series(leaves, is_sure) for leaves in numbered.values())


def _is_bare(leaf: str) -> bool:
    return leaf.isdecimal() or not names.is_step_directory(leaf)


def _is_numbered(leaf: str) -> bool:
    return names.step_of(leaf) is not None or names.states_progress(leaf) or names.may_be_step(leaf)


def _is_a_series(leaves: set[str], is_in_a_step: bool) -> bool:
    """`model_0.pt` and `model_1.pt` are two ranks, but `model_100.pt` and `model_200.pt` steps."""
    numbers = {names.step_of(leaf) or 0 for leaf in leaves}
    is_a_count = is_in_a_step or max(numbers) <= len(leaves)
    return len(leaves) > 1 and (not is_a_count or any(map(names.states_progress, leaves)))


def series_by_name(name: str) -> str:
    """The series of a checkpoint whose directory cannot be looked at."""
    parts = name.split("/")
    if parts[-1] == "." or names.may_be_step(parts[-1]):
        return names.series_of(name)
    for at in reversed(range(max(1, len(parts) - 1 - DEEPEST), len(parts) - 1)):
        step, below = parts[at], parts[at + 1 :]
        if names.may_be_step(step):
            is_its_own = names.numbers_in(step) & names.numbers_in(below[-1])
            if (is_its_own or not _is_numbered(below[-1])) and not is_a_run(
                step, ["/".join(below)]
            ):
                return names.series_of("/".join(parts[: at + 1]))
            break
    return names.series_of(name)
