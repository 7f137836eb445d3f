"""Whether a step directory of no known layout is one checkpoint, holds one, or is a run."""

import bisect
import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from ckptd.layouts import membership, names, parts, steps
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.layouts.filesystem import FileSystem

_MOST_DIRECTORIES = 10_000  # in one step
_NEIGHBOURS = 2  # steps on each side that are looked into


class StepDirectories:
    """Remembers each directory that it has looked into. Paths are absolute."""

    def __init__(
        self,
        fs: FileSystem,
        below: Callable[[str], Iterable[Listing | OSError]],
        whole: Callable[[str], Checkpoint],
    ) -> None:
        """`below` lists a tree with no regard to steps; `whole` takes it for one checkpoint."""
        self._fs, self._below, self._whole = fs, below, whole
        self.held, self._steps_in = cache(self._find_held), cache(self._find_steps)

    def is_one_checkpoint(self, path: str, is_likely: bool | None) -> bool:
        """One that has only begun, or is nearly gone, shows what it is by the steps around it."""
        if (held := self.held(path)) is None:
            return False
        if len(held) > 1 or (held and is_likely is not None):
            return len(held) > 1 or bool(is_likely)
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
        return {names.series_of(holder[file.location]) for file in together}

    def _find_held(self, path: str) -> list[Checkpoint] | None:
        """The checkpoints below a step directory, named by their paths in it. None for a run."""
        held: list[Checkpoint] = []
        leaf, entries = os.path.basename(path), []
        with contextlib.suppress(OSError):
            entries = [entry.name for entry in self._fs.entries(path)]
        for count, listing in enumerate(self._below(path)):
            if isinstance(listing, OSError) or listing.data_set or count > _MOST_DIRECTORIES:
                return None
            found = [c._replace(name=c.name.partition("/")[2] or ".") for c in listing.checkpoints]
            if steps.is_a_run(leaf, [each.name for each in found], entries):
                return None
            held += found
        return None if steps.is_a_run(leaf, [each.name for each in held]) else held

    def _find_steps(self, parent: str) -> dict[str, list[tuple[tuple[int, ...], str]]]:
        """The step directories of each series in a directory, in the order of their numbers."""
        found = defaultdict(list)
        with contextlib.suppress(OSError):
            for entry in self._fs.entries(parent):
                if entry.is_dir(follow_symlinks=False) and names.may_be_step(leaf := entry.name):
                    found[names.series_of(leaf)].append((names.progress(leaf), leaf))
        return {series: sorted(order) for series, order in found.items()}
