"""`diverged` and `reset`: a save against the way that the weights moved in earlier ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ckptd.layouts.save import Save
from ckptd.series.series import FOLLOWED, Entry, Grade
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.verify import course, sketch
from ckptd.verify.course import Course, Point
from ckptd.verify.earlier import EarlierSaves, sketch_of
from ckptd.verify.sketch import Sketch


class Drift:
    """Works out the trend of the earlier saves. There may be many, and only a few are opened."""

    def __init__(self, save: Save, earlier: EarlierSaves) -> None:
        self._save, self._earlier = save, earlier

    @cached_property
    def sketch(self) -> Sketch:
        return sketch_of(self._save)

    @property
    def previous(self) -> Sketch | None:
        """The sketch of the save before, unless that holds NaN or a rollback has undone it."""
        points = map(self._point, reversed(self._earlier.entries[-FOLLOWED:]))
        sound = (point.sketch for point in points if point and point.sketch.is_sound)
        return next((s for s in sound if course.advanced(s, self.sketch) is not False), None)

    @cached_property
    def _course(self) -> Course:
        told = [each for each in self._earlier.entries if each.grade is not Grade.BAD]
        past = [each for each in told if each.grade is not Grade.DIVERGED]
        known = [n for n, each in enumerate(past) if each.grade is not Grade.UNJUDGED]
        at = known[-FOLLOWED] if len(known) >= FOLLOWED else 0
        taken, stride = Course(), 1
        while at < len(past):
            if point := self._point(past[at]):
                # What was skipped may have grown soundly, so only neighbours can raise an alarm.
                base = taken if stride == 1 else Course(taken.points[-1:] * 2, is_wary=True)
                after = base.then(point, is_vouched_for=at in known[-FOLLOWED:])
                if stride == 1 or not after.is_wary:
                    taken = after
                elif point.sketch.is_sound and not taken.is_wary:
                    at, stride = at - stride + stride // 2, stride // 2
                    continue
            # A long backlog is crossed in halves, but no save with a verdict is skipped.
            stop = next((n for n in known if n > at), len(past) - FOLLOWED)
            stride = max(1, (stop - at) // 2) if taken.points else 1
            at += stride
        is_held = bool(told) and told[-1].grade is Grade.DIVERGED
        return replace(taken, is_wary=True) if is_held else taken

    def _point(self, entry: Entry) -> Point | None:
        found, is_good = self._earlier.sketch(entry), entry.grade is not Grade.RESET
        return Point(entry.name, found, entry.stamp, is_good, entry.judged_ns) if found else None

    def findings(self, spoilt: set[str | None]) -> Iterator[Finding]:
        """`spoilt` names the tensors that hold NaN or outliers, which explain themselves."""
        if not self._course.points:
            return
        now, tensors = self.sketch, sketch.chosen(self._save)
        growths = self._course.growths(now)
        for key, since, peers in growths:
            if (name := tensors[key].name) not in spoilt:
                message = (
                    f"Tensor '{name}' has an RMS of {now.rms[key]:.3g}. In {_label(since)} it had "
                    f"{since.sketch.rms[key]:.3g}, and the model's median matrix {peers:.3g}."
                )
                yield finding("diverged", message, tensor=name)
        if growths or not now.is_sound:
            return
        for key, message in self._course.restarts(now):
            found = finding("reset", message, tensor=tensors[key].name if key in tensors else key)
            why = self._course.why_unsure(Point("", now, self._save.checkpoint.stamp))
            yield replace(found, severity=Severity.NOTE, hint=why) if why else found


def _label(point: Point) -> str:
    """Its name, and its step too since one name may be saved over and over."""
    step = point.sketch.step
    return point.name if step is None else f"{point.name} (step {step:,})"
