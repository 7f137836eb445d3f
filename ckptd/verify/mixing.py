"""`mixed_save`: a directory that was saved over, by a trainer that died before it had finished.

A file that is merely older than the others proves nothing, since it may be frozen, and a newer one
may be an export. So each rule needs a fact that parts the files, and one on each side of it that
every save has to write.
"""

import bisect
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

from ckptd.formats.description import Description
from ckptd.formats.pickles import tree
from ckptd.layouts import parts
from ckptd.layouts.save import Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Status
from ckptd.types.stamp import Span, Stamp
from ckptd.verify import comparison, roles
from ckptd.verify.earlier import TROUBLE, EarlierSaves

# A file that is this much newer than another was not just slow to arrive.
_LATE_NS, _SLOW_NS_PER_BYTE = 300 * 10**9, 100
_MOST_FILES = 16  # on each side, that are compared
# Fewer than `parts` takes for a save's own, since a `feature_scaler.pt` need not be written again.
_OF_EACH_SAVE = re.compile(
    rf"{parts.OPTIMIZER_OR_RANK}|(\A|/)((lr_)?scheduler|(grad_)?scaler)\.\w+\Z"
)
_RANDOM = re.compile(r"rng|random")  # a job on fewer ranks leaves the others' behind
_PROGRESS = re.compile(r"(.*[_/])?(state|meta(data)?|progress)\.json")


@dataclass(eq=False)
class _File:
    """A member that holds some of the training state."""

    path: str
    stamp: Stamp
    description: Description

    @cached_property
    def has_optimizer(self) -> bool:
        return any(map(roles.is_optimizers, self.description.tensors))

    @cached_property
    def has_model(self) -> bool:
        return roles.has_weights(self.description.tensors) is not False

    @property
    def is_to_resume(self) -> bool:
        return bool(_OF_EACH_SAVE.search(self.path)) or self.has_optimizer

    @property
    def keys(self) -> set[str]:
        return {key for key, _ in tree.children(self.description.root) if key}


def _files(save: Save) -> dict[str, _File]:
    """Oldest first."""
    found = (
        _File(member.path, member.file.stamp, description)
        for member, description in save.described
        if (
            _PROGRESS.fullmatch(member.path)
            if member.path.endswith(".json")
            else description.format
        )
        and (roles.has_weights(description.tensors) or not _RANDOM.search(member.path))
        and not (roles.keeps_its_own_pace(member.path) or parts.FOR_PEOPLE.search(member.path))
    )
    return {file.path: file for file in sorted(found, key=lambda file: file.stamp.mtime_ns)}


def findings(save: Save, earlier: EarlierSaves, attempts: Sequence[Span]) -> Iterator[Finding]:
    if len(save.members) > 1:
        with contextlib.suppress(*TROUBLE):  # if it was this save that changed, the caller sees it
            for path, message in _Mixing(save, earlier).signs(attempts):
                yield finding("mixed_save", message, file=path)
                return


class _Mixing:
    """Holds a save against the last sound one of its name, or else of its series."""

    def __init__(self, save: Save, earlier: EarlierSaves) -> None:
        name = save.checkpoint.name
        opened = sorted(earlier.nearest, key=lambda pair: pair[0].name != name)
        self._save, self._files = save, _files(save)
        self._before = opened[0][1] if opened else None
        self._is_overwrite = bool(opened) and opened[0][0].name == name
        self._before_ns = opened[0][0].stamp.mtime_ns if opened else 0
        self._recorded = opened[0][0].parts if opened else frozenset()
        self._valid_ns = [e.stamp.mtime_ns for e in earlier.entries if e.status is Status.VALID]

    @cached_property
    def _had(self) -> dict[str, _File]:
        return _files(self._before) if self._before else {}

    @cached_property
    def _together(self) -> set[str]:
        return parts.of_earlier(self._before.checkpoint, self._recorded) if self._before else set()

    def signs(self, attempts: Sequence[Span]) -> Iterator[tuple[str, str]]:
        """Yield each file that shows a mix, with the reason."""
        yield from self._after_the_marker()
        yield from self._by_steps()
        if self._is_overwrite:
            for old, new in self._across(self._before_ns + 1):
                if self._came_together(old, new):
                    yield old.path, f"{new.path} was saved over, but {old.path} is the earlier one."
        for attempt in attempts:
            for old, new in self._across(attempt.began_ns):
                is_a_part = self._came_together(old, new) or self._is_no_export(new, old)
                if is_a_part and new.description.tensors and attempt.holds(new.stamp):
                    yield old.path, f"{old.path} and {new.path} were written by two attempts."
        for first, second in pairwise(self._files.values()):
            if _is_late(second.stamp, first.stamp, second.stamp.size_bytes):
                for old, new in self._across(second.stamp.mtime_ns):
                    # Any other file may have been touched, or had a setting edited.
                    if self._came_together(old, new) and _are_alike(old, new):
                        late = f"{new.path} was written {_gap(old.stamp, new.stamp)} after"
                        yield old.path, f"{late} {old.path}. The save before had them together."

    def _after_the_marker(self) -> Iterator[tuple[str, str]]:
        """Find shards that are newer than their index, which a trainer writes last."""
        was = self._before.members if self._before and self._is_overwrite else {}
        times = {path: member.file.stamp.mtime_ns for path, member in was.items()}
        for marker, closed in self._save.markers:
            at = marker.file.stamp
            newer = [member.file for member in closed if member.file.stamp.mtime_ns > at.mtime_ns]
            if not 0 < len(newer) < len(closed):
                continue
            first = min(newer, key=lambda file: file.stamp.mtime_ns)
            is_rewritten = times.get(marker.path) == at.mtime_ns and any(
                times.get(file.path, file.stamp.mtime_ns) != file.stamp.mtime_ns for file in newer
            )
            if is_rewritten or _is_late(first.stamp, at, sum(f.stamp.size_bytes for f in newer)):
                late = f"{first.path} was written {_gap(at, first.stamp)} after {marker.path}"
                yield first.path, f"{late}, which is written last, while others are from before it."

    def _by_steps(self) -> Iterator[tuple[str, str]]:
        """Parts may count in their own ways, so steps that differ are not enough by themselves."""
        stating = [file for file in self._files.values() if file.description.step is not None]
        for old, new in product(stating[:_MOST_FILES], stating[-1:]):
            steps = old.description.step, new.description.step
            if steps[0] == steps[1] or self._agreed(old, new) is False:
                continue
            is_pair = any(
                a.has_optimizer and not a.has_model and b.has_model and not b.has_optimizer
                for a, b in ((old, new), (new, old))
            ) and not (old.keys & new.keys).isdisjoint(tree.STEP_KEYS)
            are_twins = old.has_optimizer and new.has_optimizer and old.keys == new.keys
            is_apart = new.stamp.is_clearly_after(old.stamp) and self._is_unusual(old, new)
            is_named_a_step = self._save.checkpoint.step is not None
            if (is_apart and (is_pair or are_twins)) or (is_pair and not is_named_a_step):
                said = f"{old.path} is from step {steps[0]:,}, but {new.path} is from step"
                yield old.path, f"{said} {steps[1]:,}."

    def _agreed(self, old: _File, new: _File) -> bool | None:
        """Whether the two stated the same step in the save before. None if that does not tell."""
        had = (self._had.get(file.path) for file in (old, new))
        steps = {file.description.step if file else None for file in had}
        return None if None in steps else len(steps) == 1

    def _across(self, at_ns: int) -> Iterator[tuple[_File, _File]]:
        """Pair the files that had to be written again since a time with those that were."""
        files = list(self._files.values())
        count = bisect.bisect_left(files, at_ns, key=lambda file: file.stamp.mtime_ns)
        olds, news = files[:count], files[count:]
        if not (olds and news):
            return
        families = {parts.family_of(file.path) for file in news}
        has_new_model = any(file.has_model for file in news)

        def has_to_move(file: _File) -> bool:
            if file.is_to_resume or roles.is_an_average(f"{file.path}/"):
                return True
            if roles.has_weights(file.description.tensors):
                is_alone = not has_new_model or parts.family_of(file.path) in families
                return is_alone or self._has_moved(file) or bool(self._agreed(file, news[-1]))
            if file.path.endswith(".json"):
                return self._is_overwrite and self._has_moved(file)
            return bool(self._agreed(file, news[-1]))

        for old, new in product([*filter(has_to_move, olds)][-_MOST_FILES:], news[:_MOST_FILES]):
            if self._is_overwrite:
                is_excused = self._is_as_before(new)  # it was touched, or a setting in it edited
            else:
                is_excused = bool(old.description.tensors) and self._is_as_before(old)  # frozen
            if self._is_unusual(old, new) and not is_excused:
                yield old, new

    def _has_moved(self, file: _File) -> bool:
        """Whether more than one save has written it."""
        is_after_a_save = any(at_ns < file.stamp.mtime_ns for at_ns in self._valid_ns)
        return file.path in self._had and (is_after_a_save or not self._is_overwrite)

    def _is_no_export(self, new: _File, old: _File) -> bool:
        is_the_model = [file for file in self._files.values() if file.has_model] == [new]
        return new.is_to_resume or _are_alike(old, new) or is_the_model

    def _came_together(self, old: _File, new: _File) -> bool:
        return {old.path, new.path} <= self._together

    def _is_unusual(self, old: _File, new: _File) -> bool:
        """Whether the two are over twice as far apart in time as in the save before."""
        if not {old.path, new.path} <= self._had.keys():
            return True
        a, b = self._had[old.path].stamp, self._had[new.path].stamp
        usual_ns = abs(a.mtime_ns - b.mtime_ns) - old.stamp.rounding_ns
        return new.stamp.mtime_ns - old.stamp.mtime_ns > 2 * usual_ns

    def _is_as_before(self, file: _File) -> bool:
        had, now = self._had.get(file.path), file.description
        if not (self._before and had and had.description.step == now.step):
            return False
        return comparison.are_same(self._before, had.description.tensors, self._save, now.tensors)


def _are_alike(first: _File, second: _File) -> bool:
    """Whether their names differ only in numbers, as those of two ranks or shards do."""
    return parts.family_of(first.path) == parts.family_of(second.path)


def _is_late(stamp: Stamp, other: Stamp, size_bytes: int) -> bool:
    return stamp.mtime_ns - other.mtime_ns > _LATE_NS + size_bytes * _SLOW_NS_PER_BYTE


def _gap(first: Stamp, second: Stamp) -> str:
    return f"{(second.mtime_ns - first.mtime_ns) / 1e9:,.0f} s"
