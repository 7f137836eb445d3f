"""`diverged` and `reset`: a save against the course that the earlier saves of its series took."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Save
from ckptd.layouts.survey import Surveyor
from ckptd.types.findings import finding
from ckptd.types.history import HistoryRow
from ckptd.types.report import SERVABLE, Finding, Severity, status_of
from ckptd.types.stamp import Stamp
from ckptd.verify import course, sketch
from ckptd.verify.course import Course, Point
from ckptd.verify.sketch import Sketch

TROUBLE = (OSError, SourceChanged, OtherFormat, Refusal)  # an earlier save may go at any time

_CACHED = 16
# A series is judged one save after another, and each asks for the same few before it.
_recent: dict[tuple[str, Stamp], Sketch] = {}


class Standing(Enum):
    """What is known of an earlier save."""

    UNJUDGED = auto()
    GOOD = auto()
    RESTART = auto()  # its only fault is `reset`, so the run may go on from it
    DIVERGED = auto()
    BAD = auto()

    @classmethod
    def of(cls, row: HistoryRow) -> Standing:
        if row.can_be_followed:
            return cls.GOOD if row.is_good else cls.RESTART
        return cls.DIVERGED if "diverged" in row.codes and not row.rejected else cls.BAD


@dataclass(frozen=True)
class Past:
    """An earlier save of the series: its stored sketch, or else where it can be read."""

    name: str
    standing: Standing = Standing.UNJUDGED
    path: str | None = None
    is_copy: bool = False  # all that is at the path belongs to it
    depth: int = 0  # as a `Checkpoint`'s
    sketch: bytes | None = None
    stamp: Stamp | None = None  # of the source; needed with a sketch or a mirror
    judged_ns: int | None = None

    @classmethod
    def of(cls, save: Checkpoint, standing: Standing = Standing.UNJUDGED) -> Past:
        return cls(save.name, standing, save.path, save.is_plain, save.depth)


class Drift:
    """`past` is oldest first, and may be long: only a few of its saves are opened."""

    def __init__(self, save: Save, past: Sequence[Past]) -> None:
        self._save, self._past = save, past

    @cached_property
    def sketch(self) -> Sketch:
        return _remember(self._save.checkpoint, sketch.of(self._save))

    @property
    def previous(self) -> Sketch | None:
        """Of the save before, whatever its verdict, but for NaN and what a rollback has undone."""
        points = map(self._point, reversed(self._past[-course.LENGTH :]))
        sound = (point.sketch for point in points if point and point.sketch.is_sound)
        return next((s for s in sound if course.advanced(s, self.sketch) is not False), None)

    @cached_property
    def _course(self) -> Course:
        told = [each for each in self._past if each.standing is not Standing.BAD]
        past = [each for each in told if each.standing is not Standing.DIVERGED]
        known = [n for n, each in enumerate(past) if each.standing is not Standing.UNJUDGED]
        at = known[-course.LENGTH] if len(known) >= course.LENGTH else 0
        taken, stride = Course(), 1
        while at < len(past):
            if point := self._point(past[at]):
                # What was skipped may have grown soundly, so only neighbours can raise an alarm.
                base = taken if stride == 1 else Course(taken.points[-1:] * 2, is_wary=True)
                after = base.then(point, is_vouched_for=at in known[-course.LENGTH :])
                if stride == 1 or not after.is_wary:
                    taken = after
                elif point.sketch.is_sound and not taken.is_wary:
                    at, stride = at - stride + stride // 2, stride // 2
                    continue
            # A long backlog is crossed in halves, but no save with a verdict is skipped.
            stop = next((n for n in known if n > at), len(past) - course.LENGTH)
            stride = max(1, (stop - at) // 2) if taken.points else 1
            at += stride
        is_held = bool(told) and told[-1].standing is Standing.DIVERGED
        return replace(taken, is_wary=True) if is_held else taken

    def _point(self, past: Past) -> Point | None:
        is_good = past.standing is not Standing.RESTART
        if past.sketch and past.stamp:
            with contextlib.suppress(ValueError):
                stored = Sketch.decode(past.sketch)
                return Point(past.name, stored, past.stamp, is_good, past.judged_ns)
        with contextlib.suppress(*TROUBLE):
            surveyor, copy_of = Surveyor(fs=self._save.fs), past.name if past.is_copy else None
            found = surveyor.at(past.path, copy_of=copy_of) if past.path else None
            checkpoint = found and found._replace(name=past.name, depth=past.depth)
            if checkpoint and (read := self._read(checkpoint)):
                stamp = past.stamp or checkpoint.stamp
                return Point(past.name, read, stamp, is_good, past.judged_ns)
        return None

    def _read(self, checkpoint: Checkpoint) -> Sketch | None:
        if known := _recent.get((checkpoint.name, checkpoint.stamp)):
            return known
        with open_save(checkpoint, fs=self._save.fs) as save:
            if status_of(save.all_findings()) not in SERVABLE:
                return None
            return _remember(checkpoint, sketch.of(save))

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

    @property
    def last_good(self) -> str | None:
        return next((_label(p) for p in reversed(self._course.points) if p.is_good), None)


def _label(point: Point) -> str:
    """One name may be saved over and over."""
    step = point.sketch.step
    return point.name if step is None else f"{point.name} (step {step:,})"


def _remember(checkpoint: Checkpoint, made: Sketch) -> Sketch:
    _recent[checkpoint.name, checkpoint.stamp] = made
    for key in list(_recent)[:-_CACHED]:
        _recent.pop(key, None)
    return made
