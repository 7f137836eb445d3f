"""`diverged` and `reset`: a save against the way that the weights moved in earlier ones.

A trend is the last few saves that were in range. A diverged save never joins it, so the verdict
holds until the weights come back. A reset does, so the run can go on from there. So does any save
that is known to be valid, which is how accepting one works.

The healthy figures beside the thresholds are from ten public series of about 190 saves, and from
small runs with AdamW, SGD and RMSprop. That is not many, so the margins are wide.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from ckptd.layouts.save import Save
from ckptd.series.series import FOLLOWED, Entry, Grade
from ckptd.types.findings import finding
from ckptd.types.report import UNRELATED, Finding, Severity
from ckptd.types.stamp import Span, Stamp
from ckptd.verify import pace, sketch
from ckptd.verify.earlier import EarlierSaves, sketch_of
from ckptd.verify.sanity import TRAINER_STATE
from ckptd.verify.sketch import Sketch, rms

# A healthy RMS grows at most 3.8 times, or 5.5 when saves are skipped. Broken runs gave over
# 300. A matrix that starts near zero, such as `lora_B` or a value head, grows without bound as a
# ratio, so it must be as far above the median matrix too. Such matrices have passed 10 times that.
_GROWTH = 20
# A lower multiple of the median will do for one that last grew by less than `_SETTLED`.
_ABOVE_PEERS, _SETTLED = 5, 1.5
# If the step has more than quadrupled, the last save may be little more than an initialisation.
_EARLY, _EARLY_LEEWAY = 4, 10
# An nn.Embedding's. One that starts at 1e-4 soundly grows thousands of times.
_LARGEST_INITIAL_RMS = 1
# Cosines between saves. The public series have 0.87 or more, and random weights 0, within 0.06 for
# a sample. A healthy run at a very high rate has 0 to 0.3 throughout, so it takes a fall.
_RELATED, _UNRELATED = 0.8, 0.2
# A rate that has just warmed up also scrambles the weights, but they grow with it.
_MOST_GROWTH_IN_A_RESET = 2
_MOST_LONGER_INTERVAL = 10
_FEWEST_FOR_A_COSINE = 32
_COPY_GAP_NS, _COPY_NS_PER_BYTE = 100_000_000, 10  # 100 MB/s


class Point(NamedTuple):
    """One save of a trend."""

    name: str
    sketch: Sketch
    stamp: Stamp
    is_good: bool = True  # false for a reset that nobody has accepted
    judged_ns: int | None = None


class Growth(NamedTuple):
    """A matrix that is out of range."""

    key: str
    since: Point
    peers: float


class Restart(NamedTuple):
    """How a save fails to follow from the last. The key is a matrix's, or an optimizer's."""

    key: str
    message: str
    is_level: bool = False  # its count is the last save's, as if it had only stopped


@dataclass(frozen=True)
class Trend:
    """The last few saves that were in range, oldest first. It is pure."""

    points: tuple[Point, ...] = ()
    floor: int = 0  # the points before this one no longer set the range
    is_wary: bool = False  # the last save diverged, or some are skipped, so nothing is excused

    def then(self, point: Point, *, is_vouched_for: bool) -> Trend:
        if is_vouched_for:
            is_beyond = bool(replace(self, is_wary=True).growths(point.sketch))
        elif not point.sketch.is_sound:
            return self
        elif is_beyond := bool(self.growths(point.sketch)):
            return replace(self, is_wary=True)
        else:
            point = point._replace(is_good=not self.restarts(point.sketch))
        points = (*self.points, point)
        dropped = max(0, len(points) - FOLLOWED)
        floor = len(self.points) if is_beyond or not point.is_good else self.floor
        return Trend(points[dropped:], max(0, floor - dropped))

    def growths(self, now: Sketch) -> list[Growth]:
        """Against several saves, so that creeping shows, but not those from the run's start."""
        if not self.points:
            return []
        points, last = self.points[self.floor :], self.points[-1].sketch
        is_early = last.step is not None and (now.step or 0) > _EARLY * last.step
        leeway = _EARLY_LEEWAY if is_early and not self.is_wary else 1
        is_initial = is_early or (last.step is None and 0 in last.progress[:2])  # as epoch 0 may be
        ordinary = _LARGEST_INITIAL_RMS if is_initial and not self.is_wary else 0
        found: dict[str, Growth] = {}
        for point in reversed(points[1:] or points):
            before = point.sketch.rms
            sizes = [size for size in before.values() if size > 0]
            if not sizes or 2 * (point.sketch.step or 0) < (last.step or 0):
                continue
            peers = statistics.median_high(sizes)
            for key in (k for k, size in now.rms.items() if size > peers and k in before):
                least = peers * (_ABOVE_PEERS if self._is_settled(key) else _GROWTH)
                if now.rms[key] > max(ordinary, leeway * max(_GROWTH * before[key], least)):
                    found.setdefault(key, Growth(key, point, peers))
        if found and any(self._new_weights(now)):
            return []
        return sorted(found.values(), key=lambda growth: -now.rms[growth.key])

    def _is_settled(self, key: str) -> bool:
        """It has been training, and has found its size."""
        sizes = [point.sketch.rms.get(key, 0) for point in self.points[-2:]]
        return self.is_wary or (sizes[0] != sizes[-1] and sizes[-1] < _SETTLED * sizes[0])

    def restarts(self, now: Sketch) -> list[Restart]:
        found = [*self._new_weights(now), *self._new_optimizers(now), *self._new_counters(now)]
        # Where the weights have stood still, so may any count.
        return [
            r for r in found if not r.is_level or _cosines(self.leading_to(now)[-1].sketch, now)
        ]

    def leading_to(self, now: Sketch) -> list[Point]:
        """Without those that a rollback has left behind."""
        kept: list[Point] = []
        for point in (*self.points, Point("", now, Stamp(0, 0, 0, 0))):
            while kept and advanced(kept[-1].sketch, point.sketch) is False:
                kept.pop()
            kept.append(point)
        return kept[:-1]

    def why_unsure(self, now: Point, attempts: Sequence[Span]) -> str | None:
        """What keeps a restart from being more than a note."""
        *_, last = points = self.leading_to(now.sketch)
        if advanced(last.sketch, now.sketch) is None:
            return "Nothing in the save or its name shows that the step advanced."
        if any(each.holds(last.stamp) and each.holds(now.stamp) for each in attempts[-1:]):
            return "One command made both saves, so no resume came between them."
        if last.judged_ns is not None and last.judged_ns <= now.stamp.mtime_ns:
            return None
        stamps = [point.stamp for point in (*points, now)]
        is_in_order = all(a.ctime_ns <= b.ctime_ns for a, b in pairwise(stamps))
        had_time = all(
            b.mtime_ns - a.mtime_ns > _COPY_GAP_NS + b.size_bytes * _COPY_NS_PER_BYTE
            for a, b in pairwise(stamps[-3:])
        )
        if is_in_order and had_time:
            return None
        return "By their times, these saves were copied here, and may be of different runs."

    def _new_weights(self, now: Sketch) -> Iterator[Restart]:
        sketches = [point.sketch for point in self.leading_to(now)][-3:]
        if len(sketches) < 2 or not (cosines := _cosines(last := sketches[-1], now)):
            return
        if statistics.median_low(cosines.values()) >= _UNRELATED:
            return
        cosines = _less_the_copies(cosines, now)
        if (closeness := statistics.median_low(cosines.values())) >= _UNRELATED:
            return
        earlier = [_cosines(a, b) for a, b in pairwise(sketches)]
        # A matrix that was frozen says nothing of how fast it moves.
        usual = [statistics.median_low(each.values()) for each in earlier if each]
        if not usual or min(usual) < _RELATED or _is_a_leap(sketches[-2], last, now):
            return
        if (
            statistics.median_high(now.rms[k] / last.rms[k] for k in cosines)
            > _MOST_GROWTH_IN_A_RESET
        ):
            return
        keys = [key for key, cosine in cosines.items() if abs(cosine) < _UNRELATED] or [*cosines]
        matrices = sum(each.is_matrix for each in now.tensors.values())
        yield Restart(
            keys[0],
            f"{len(keys):,} of {matrices:,} {UNRELATED} to the last save's, "
            f"such as '{name_in(keys[0])}'. The median cosine is {closeness:.2f}, and between "
            f"the saves before it was {usual[-1]:.2f}.",
        )

    def _new_optimizers(self, now: Sketch) -> Iterator[Restart]:
        sketches = [point.sketch for point in self.leading_to(now)][-2:]
        for name, new in now.optimizers.items():
            seen = [sketch.optimizers[name] for sketch in sketches if name in sketch.optimizers]
            if not sketches or len(seen) < len(sketches) or (old := seen[-1]).is_blank:
                continue
            if len(seen) > 1 and old.steps and old.steps <= (seen[0].steps or 0):
                continue  # this run builds a new optimizer again and again
            if new.moments not in (0, old.moments):
                continue  # other parameters train now, as after unfreezing
            label = f"The optimizer in '{name}'" if name else "The optimizer"
            if new.is_blank:
                yield Restart(name, f"{label} had a state in the last save, and now has none.")
            elif old.steps and new.steps is not None:
                values = [each.steps for each in (*seen, new)]
                counts = pace.counts_of(values, [*sketches, now])
                if new.steps < old.steps or pace.began_again(counts, may_fall=True):
                    had = f"{new.steps:,} steps, and had {old.steps:,} in the last save"
                    message = f"{label} has started again: it counts {had}."
                    yield Restart(name, message, new.steps == old.steps)

    def _new_counters(self, now: Sketch) -> Iterator[Restart]:
        """A phase that trains other parameters has a new schedule too."""
        before = [point.sketch for point in self.leading_to(now)][-3:]
        sizes = ([each.moments for each in s.optimizers.values()] for s in (*before[-1:], now))
        if len(set(map(tuple, sizes))) == 1:
            yield from starmap(Restart, pace.restarts(before, now))


def name_in(key: str) -> str:
    return key.rpartition(" [")[0]


def advanced(before: Sketch, after: Sketch) -> bool | None:
    """None if nothing tells."""
    if before.step is not None and after.step is not None:
        return after.step > before.step
    if before.progress != after.progress:
        return after.progress > before.progress
    pairs = (
        (o.steps, after.optimizers.get(name, o).steps) for name, o in before.optimizers.items()
    )
    return any(old and new and new > old for old, new in pairs) or None


def _is_a_leap(first: Sketch, second: Sketch, third: Sketch) -> bool:
    """Saves at steps 1 and 2 are close however fast the weights move."""
    if first.step is None or second.step is None or third.step is None:
        return False
    return third.step - second.step > _MOST_LONGER_INTERVAL * (second.step - first.step)


def _cosines(before: Sketch, after: Sketch) -> dict[str, float]:
    """Of the matrices that changed, over the places that pruning has left in both."""
    found = {}
    for key in (k for k in after.tensors if k in after.rms and k in before.tensors):
        old, new = before.tensors[key].values, after.tensors[key].values
        both = (old != 0) & (new != 0) & np.isfinite(old) & np.isfinite(new)
        if both.sum() >= _FEWEST_FOR_A_COSINE and not np.array_equal(old, new):
            old, new = old[both], new[both]
            found[key] = float(old.dot(new)) / len(old) / rms(old) / rms(new)
    return found


def _less_the_copies(cosines: dict[str, float], now: Sketch) -> dict[str, float]:
    """Leave out each matrix that has only caught up with another, as a target network's does."""
    kept = [now.tensors[key] for key, cosine in cosines.items() if cosine >= _RELATED]

    def is_a_copy(key: str) -> bool:
        own = now.tensors[key]
        alike = (other.values for other in kept if other.elements == own.elements)
        return any(rms(values - own.values) < now.rms[key] / 2 for values in alike)

    return {key: c for key, c in cosines.items() if c >= _RELATED or not is_a_copy(key)}


class Drift:
    """Works out the trend of the earlier saves. There may be many, and only a few are opened."""

    def __init__(self, save: Save, earlier: EarlierSaves, attempts: Sequence[Span] = ()) -> None:
        self._save, self._earlier, self._attempts = save, earlier, attempts

    @cached_property
    def sketch(self) -> Sketch:
        return sketch_of(self._save)

    @property
    def previous(self) -> Sketch | None:
        """The sketch of the save before, unless that holds NaN or a rollback has undone it."""
        points = map(self._point, reversed(self._earlier.entries[-FOLLOWED:]))
        sound = (point.sketch for point in points if point and point.sketch.is_sound)
        return next((s for s in sound if advanced(s, self.sketch) is not False), None)

    @cached_property
    def _trend(self) -> Trend:
        told = [each for each in self._earlier.entries if each.grade is not Grade.BAD]
        past = [each for each in told if each.grade is not Grade.DIVERGED]
        known = [n for n, each in enumerate(past) if each.grade is not Grade.UNJUDGED]
        at = known[-FOLLOWED] if len(known) >= FOLLOWED else 0
        taken, stride = Trend(), 1
        while at < len(past):
            if point := self._point(past[at]):
                # What was skipped may have grown soundly, so only neighbours can raise an alarm.
                base = taken if stride == 1 else Trend(taken.points[-1:] * 2, is_wary=True)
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
        if not self._trend.points:
            return
        now, tensors = self.sketch, sketch.candidates(self._save)
        growths = self._trend.growths(now)
        for key, since, peers in growths:
            if (name := tensors[key].name) not in spoilt:
                message = (
                    f"Tensor '{name}' has an RMS of {now.rms[key]:.3g}. In {_label(since)} it had "
                    f"{since.sketch.rms[key]:.3g}, and the model's median matrix {peers:.3g}."
                )
                yield finding("diverged", message, tensor=name)
        if growths or not now.is_sound:
            return
        for key, message, is_level in self._trend.restarts(now):
            found = finding("reset", message, tensor=tensors[key].name if key in tensors else key)
            point = Point("", now, self._save.checkpoint.stamp)
            why = self._trend.why_unsure(point, self._attempts)
            # The Trainer neither stops nor renews a count, and a later attempt has resumed.
            is_shown = TRAINER_STATE in self._save.members or any(
                each.holds(point.stamp) for each in self._attempts[-1:]
            )
            if is_level and not is_shown:
                why = why or "That is expected if it has ended, or is built anew for each save."
            yield replace(found, severity=Severity.NOTE, hint=why) if why else found


def _label(point: Point) -> str:
    """Its name, and its step too since one name may be saved over and over."""
    step = point.sketch.step
    return point.name if step is None else f"{point.name} (step {step:,})"
