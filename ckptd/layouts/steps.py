"""Whether a directory that is named like a step is one checkpoint, holds one, or is a run."""

import bisect
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache

from ckptd.layouts import membership, names, parts
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.layouts.filesystem import FileSystem
from ckptd.layouts.names import Certainty

DEEPEST = 4  # how far below its step directory a lone checkpoint may lie

_HOLDS_SAVES = re.compile(rf"{names.SAVES}|lightning_logs|version_\d+", re.I)
_DAY = re.compile(r"20\d\d[-_.]\d\d[-_.]\d\d")
_OF_A_JOB = re.compile(r"\.hydra|wandb|events\.out\..*")
_MOST_DIRECTORIES = 10_000  # in one step
_NEIGHBOURS = 2  # steps on each side that are looked into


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


class StepDirectories:
    """Looks into step directories of no known layout, and remembers each. Paths are absolute."""

    def __init__(
        self,
        fs: FileSystem,
        names_in: Callable[[str], list[str]],
        below: Callable[[str], Iterable[Listing | OSError]],
        whole: Callable[[str], Checkpoint],
        has_more: Callable[[str], bool],
    ) -> None:
        """`below` lists a tree with no regard to steps; `whole` takes it for one checkpoint.

        `has_more` says whether a step's only checkpoint lacks something that was saved there.
        """
        self._fs, self._names_in, self._below, self._whole = fs, names_in, below, whole
        self._has_more = cache(has_more)
        self.held, self._steps_in = cache(self._find_held), cache(self._find_steps)

    def is_one_checkpoint(self, path: str, is_likely: bool | None) -> bool:
        """Whether all that lies in a step directory makes one checkpoint.

        One that has only begun, or is nearly gone, shows what it is by the steps around it.
        """
        if (held := self.held(path)) is None:
            return False
        if len(held) > 1 or (held and (is_likely or self._has_more(path))):
            return True
        if held and is_likely is not None:
            return False
        parent, leaf = os.path.split(path)
        order = self._steps_in(parent).get(names.series_of(leaf), [])
        at = bisect.bisect_left(order, (names.progress(leaf), leaf))
        own = {names.series_of(checkpoint.name) for checkpoint in held}

        def fuller(others: list[tuple[tuple[int, ...], str]]) -> list[str]:
            paths = (f"{parent}/{other}" for _, other in others[-_NEIGHBOURS:])
            return [p for p in paths if len(theirs := self._parts_in(p)) > 1 and own <= theirs]

        if is_likely or fuller(order[:at]):
            return bool(held or self._whole(path).members)
        later = map(self._whole, fuller(order[at + 1 :]) if held else ())
        return any(parts.is_remnant(self._whole(path), *parts.and_size(each)) for each in later)

    def _parts_in(self, path: str) -> set[str]:
        """The checkpoints that were written together in a step, with `*` for their numbers."""
        held = self.held(path) or []
        if len(held) == 1 and held[0].name == ".":  # it has a layout, which its files make up
            paths = (file.path for file in parts.written_together(held[0]))
            return set(map(names.series_of, filter(membership.looks_like_weights, paths)))
        holder = {file.location: each.name for each in held for file in each.members}
        files = [file for each in held for file in each.members]
        together = parts.written_together(Checkpoint.of_directory("", path, files, []))
        found = {names.series_of(holder[file.location]) for file in together}
        return found | {"."} if len(held) == 1 and self._has_more(path) else found

    def _find_held(self, path: str) -> list[Checkpoint] | None:
        """The checkpoints below a step directory, named by their paths in it. None for a run."""
        held: list[Checkpoint] = []
        leaf, entries = os.path.basename(path), []
        with contextlib.suppress(OSError):
            entries = self._names_in(path)
        for count, listing in enumerate(self._below(path)):
            if isinstance(listing, OSError) or listing.data_set or count > _MOST_DIRECTORIES:
                return None
            found = [c._replace(name=c.name.partition("/")[2] or ".") for c in listing.checkpoints]
            if is_a_run(leaf, [each.name for each in found], entries):
                return None
            held += found
        return None if is_a_run(leaf, [each.name for each in held]) else held

    def _find_steps(self, parent: str) -> dict[str, list[tuple[tuple[int, ...], str]]]:
        """The step directories of each series in a directory, in the order of their numbers."""
        found = defaultdict(list)
        with contextlib.suppress(OSError):
            for entry in self._fs.entries(parent):
                if entry.is_dir(follow_symlinks=False) and names.may_be_step(leaf := entry.name):
                    found[names.series_of(leaf)].append((names.progress(leaf), leaf))
        return {series: sorted(order) for series, order in found.items()}
