"""`unchanged`: a part that trains, and has stood still while the updates went on.

Samples show where to look. A model is called still only if all of its bytes are.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ckptd.formats.description import Tensor
from ckptd.layouts.save import Save
from ckptd.series.series import Grade
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity, Status, status_of
from ckptd.verify import comparison, counters, pace, roles, sanity, sketch, structure
from ckptd.verify.earlier import TROUBLE, EarlierSaves
from ckptd.verify.sketch import Sketch

_FEWEST_AT_A_RATE = 2  # updates, where the save shows that its learning rate is not 0
# A step this high, and no small multiple of the optimizer's count, may count an agent's frames.
_MOST_ACCUMULATED, _FEWEST_FRAMES = 64, 1000
_STEADY = 0.9  # the lowest rate of updates between saves, as a share of the highest
_SLOWEST_AVERAGE = 1e-4  # of the way to the model, in each update
# An average is judged after so many updates, if this share of its values must have changed. It is
# still if so many times fewer did.
_FEWEST_AVERAGED, _LEAST_SHARE, _SHORTFALL = 50, 0.05, 3
_SPACING = {"bfloat16": 2**-7, "float16": 2**-10}  # between a float and the next, at most
_NO_TRAINING = "That is expected if no training was done in between."
_NOT_UPDATED = (
    "The learning rate may be 0, as past the end of a schedule, or the optimizer may hold other "
    "parameters than these. If they are frozen on purpose, use --allow."
)
_NOT_AVERAGED = (
    "Its updates may round to nothing, so keep it in float32. Or it is not updated at all, as when "
    "a resume has replaced it with a copy."
)
_SELDOM = re.compile(r"swa|average", re.I)  # as once in an epoch
_COUNTS = re.compile(r"(step|updates|averaged)\Z")

_Tensors = dict[tuple[str, str], Tensor]


def findings(save: Save, earlier: EarlierSaves, now: Sketch) -> Iterator[Finding]:
    """A save before that has no verdict may have been still already, so those before it count."""
    found: list[Finding] = []
    for entry, before in earlier.nearest:
        sound = [e for e in earlier.entries if e.rank < entry.rank and e.grade is not Grade.BAD]
        if not ((last := earlier.sketch(entry)) and _has_a_slow_part(last, now)):
            break
        past = filter(None, map(earlier.sketch, sound[-2:]))
        with contextlib.suppress(*TROUBLE):  # if it was this save that changed, the caller sees it
            own = list(_Stillness(before, save, [*past, last], now).findings())
            if status_of(own) is Status.SUSPECT:
                return iter(own)
            found = found or own
    return iter(found)


def _has_a_slow_part(last: Sketch, now: Sketch) -> bool:
    """Whether the samples leave room for a finding. They do if there are none."""
    models, averages = _parts(now)
    shares = (_share_moved(last, now, keys) for keys in (*models.values(), averages) if keys)
    return min(shares, default=0) * _SHORTFALL < 1


def _parts(now: Sketch) -> tuple[dict[str, list[str]], list[str]]:
    """The keys of the samples: those of each model by its branch, and those of all averages."""
    models, averages = defaultdict[str, list[str]](list), list[str]()
    for key in now.tensors:
        (averages if roles.is_an_average(key) else models[roles.branch_of(key)]).append(key)
    return models, averages


@dataclass
class _Stillness:
    """Holds a save against the one before, whose sketch is the last of `_sketches`."""

    _before: Save
    _save: Save
    _sketches: Sequence[Sketch]
    _now: Sketch

    def __post_init__(self) -> None:
        self._last = self._sketches[-1]
        self._old, self._new = _state(self._before), _state(self._save)
        # Plain SGD has no state, as any optimizer has before its first update.
        is_empty = not any(map(roles.is_optimizers, self._new.values()))
        self._is_stateless = is_empty and self._always_moved(list(self._now.tensors), least=2)
        by_step = self._is_stateless and pace.own_updates(self._now) is None
        counts = [each.step if by_step else pace.updates(each) for each in (self._last, self._now)]
        self._updates = 0 if counts[0] is None or counts[1] is None else counts[1] - counts[0]

    def findings(self) -> Iterator[Finding]:
        if not self._new or self._old.keys() != self._new.keys():
            return
        if self._is_still(list(self._new)):
            yield self._of_everything()
        elif not self._is_idle():
            yield from list(self._of_models()) or self._of_averages()

    def _is_still(self, keys: Sequence[tuple[str, str]]) -> bool:
        old, new = ([tensors[key] for key in keys] for tensors in (self._old, self._new))
        return bool(keys) and comparison.are_same(self._before, old, self._save, new)

    def _is_idle(self) -> bool:
        """Whether a scaler skipped every step, or no gradient has come, as before any reward."""
        for name, scale in sanity.loss_scales(self._now.numbers):
            if 0 < scale <= self._last.numbers.get(name, 0) * 0.5 ** max(1, self._updates):
                return True
        optimizers = () if self._is_stateless else self._now.optimizers.values()
        return bool(optimizers) and all(each.is_blank for each in optimizers)

    def _of_everything(self) -> Finding:
        steps = counters.stated_step(self._before), counters.stated_step(self._save)
        has_gone_on = steps[0] is not None and steps[1] is not None and steps[1] > steps[0]
        if pace.own_updates(self._now) is not None:
            is_stale = self._updates > 0 and not self._is_idle()
        elif roles.has_model_and_optimizer(list(self._new.values())):
            is_stale = has_gone_on and self._was_an_update_due() and not self._is_idle()
        else:
            is_stale = has_gone_on and self._is_stateless and not self._is_idle()
        if is_stale:
            went = (
                f"The step went from {steps[0]:,} to {steps[1]:,}" if has_gone_on else "It trained"
            )
            return finding("unchanged", f"{went}, but the tensors are bit for bit the same.")
        message = "The tensors are the same as in the previous save."
        return finding("unchanged", message, severity=Severity.NOTE, hint=_NO_TRAINING)

    def _was_an_update_due(self) -> bool:
        """The step may count something else, such as an agent's frames or accumulated batches."""
        step, count = self._last.step or 0, pace.updates(self._last) or 0
        if _STEADY * step <= count <= step + 1:
            return True
        counts = pace.counts_of(list(map(pace.updates, self._sketches)), self._sketches)
        pairs = [(a, b) for a, b in pairwise([pace.Count(0, 0), *counts]) if b.clock > a.clock]
        if len(pairs) > 1 and count > pairs[0][1].value:
            rates = [(b.value - a.value) / (b.clock - a.clock) for a, b in pairs]
            is_sooner = (self._now.step or 0) - step < step - pairs[-1][0].clock
            if (is_sooner and count < step) or min(rates) < _STEADY * max(rates):
                return False
        if step < _FEWEST_FRAMES or count > step:
            return True
        return count > 0 and step % count == 0 and step // count <= _MOST_ACCUMULATED

    def _always_moved(self, keys: Sequence[str], least: int) -> bool:
        pairs = list(pairwise(self._sketches))
        return len(pairs) >= least and all(_share_moved(a, b, keys) for a, b in pairs)

    def _of_models(self) -> Iterator[Finding]:
        """One model among several may be meant to rest, unless it has an optimizer that went on."""
        rates = [n for name, n in self._now.numbers.items() if name.rpartition("/")[2] == "lr"]
        if self._updates < (_FEWEST_AT_A_RATE if any(rates) else pace.FEWEST_STEPS):
            return
        sampled, _ = _parts(self._now)
        still = [b for b, keys in sampled.items() if not _share_moved(self._last, self._now, keys)]
        trained = [
            b for b, keys in sampled.items() if b not in still or self._always_moved(keys, 1)
        ]
        own = [key for key, t in self._new.items() if roles.is_trained(t)]
        is_best = bool(still) and all(roles.is_seldom_updated(branch) for branch in still)
        if self._now.optimizers and still == list(sampled) and not is_best and self._is_still(own):
            yield self._still("the model", (trained or still or [""])[0])
            return
        optimizers = ((o, self._last.optimizers.get(n, o)) for n, o in self._now.optimizers.items())
        at_work = sum((new.steps or 0) > (old.steps or 0) for new, old in optimizers)
        for branch in (b for b in still if b in trained and not roles.keeps_its_own_pace(b)):
            if self._is_still([key for key in own if roles.branch_of(key[0]) == branch]):
                found = self._still(f"'{branch}', which had been training,", branch)
                is_sure = at_work >= len(trained) and not self._may_be_a_copy(branch, sampled)
                yield found if is_sure else replace(found, severity=Severity.NOTE)

    def _may_be_a_copy(self, branch: str, sampled: dict[str, list[str]]) -> bool:
        """Whether another model's weights have its names, and no optimizer is named after it."""
        names = [{key.removeprefix(b) for key in keys} for b, keys in sampled.items()]
        has_a_twin = names.count({key.removeprefix(branch) for key in sampled[branch]}) > 1
        return has_a_twin and not any(branch in name for name in self._now.optimizers)

    def _still(self, what: str, branch: str) -> Finding:
        message = f"After {self._updates:,} more updates, {what} is bit for bit the same."
        return finding("unchanged", message, hint=_NOT_UPDATED, tensor=branch or None)

    def _of_averages(self) -> Iterator[Finding]:
        """Count the sampled values that even a slow average must have moved, in their own type."""
        now, last = self._now.tensors, self._last.tensors
        averages = [key for key in now if key in last and roles.is_an_average(key)]
        if len(averages) < 2 or (updates := self._averagings(averages[0])) < _FEWEST_AVERAGED:
            return
        if (moved := _share_moved(self._last, self._now, averages)) * _SHORTFALL >= 1:
            return
        by_shape, tensors, due = defaultdict(list), sketch.candidates(self._save), []
        for key in (key for key in now if key in last and not roles.is_an_average(key)):
            by_shape[key.rpartition(" [")[2]].append(key)
        for key in averages:
            own = now[key].values
            if alike := by_shape[key.rpartition(" [")[2]]:
                model = min(alike, key=lambda other: sketch.rms(now[other].values - own))
                pull = np.abs(now[model].values - own) * updates * _SLOWEST_AVERAGE
                spacing = np.abs(own) * _SPACING.get(tensors[key].dtype, 2**-23) + 1e-30
                due.append(
                    np.minimum(1, pull / spacing) * (now[model].values != last[model].values)
                )
            else:
                due.append(np.zeros_like(own))
        if (share := float(np.concatenate(due).mean())) >= max(_LEAST_SHARE, moved * _SHORTFALL):
            name = tensors[averages[0]].name
            message = (
                f"After {updates:,} more updates, {moved:.0%} of the values in the average "
                f"with '{name}' have changed. Even at a decay of 0.9999, {share:.0%} would have."
            )
            yield finding("unchanged", message, hint=_NOT_AVERAGED, tensor=name)

    def _averagings(self, key: str) -> float:
        """How often an average was due to be updated. Its own count shows if that is seldom."""
        names = (k for k in self._now.numbers if roles.is_an_average(k) and _COUNTS.search(k))
        if (name := next(names, None)) is None:
            return 0 if _SELDOM.search(key) else self._updates
        *_, first, last, now = 0, *(s.numbers.get(name, 0) for s in (*self._sketches, self._now))
        if now > last:
            return min(self._updates, now - last)
        return self._updates if last - first >= pace.FEWEST_STEPS else 0


def _state(save: Save) -> _Tensors:
    """Its tensors but for counters and random generators, which move on in a stale save."""
    steady = structure.steady_names(save)
    kept = (t for t in save.tensors if t.storage and not roles.is_random_state(t))
    return {(steady(t.name), t.part): t for t in kept if t.elements > 1 or roles.is_of_a_layer(t)}


def _share_moved(before: Sketch, after: Sketch, keys: Sequence[str]) -> float:
    """Of the sampled values. A tensor that one of the saves lacks has moved."""
    if any(key not in before.tensors or key not in after.tensors for key in keys):
        return 1
    pairs = (
        (before.tensors[key].values, after.tensors[key].values)
        for key in keys
        if roles.is_trained_name(key)
    )
    changes = [old != new for old, new in pairs]
    return float(np.concatenate(changes).mean()) if changes else 0
