"""What a save's own numbers say of its training: its loss scale, its log and its variances."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile
from typing import Any

from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.verify import non_finite
from ckptd.verify.numbers import stated
from ckptd.verify.single_pass import Observations

TRAINER_STATE = "trainer_state.json"

_SCALE = re.compile(
    r"(.*/)?(((grad|loss|amp)?_?scaler|\w*precision)\w*/(.*/)?_?scale|(cur|loss)_scale)", re.I
)
_LEAST_SCALE = 1e-5  # fairseq gives up at 1e-4, and healthy runs stay near 1 or above
_EPSILON = 1e-5  # that a batch norm adds to its variance
_STRETCH = 5  # logged losses in a row
# As shares of the first loss: what it must have fallen to, how much of that fall it has lost again,
# and the usual change between entries above which the curve is too noisy to judge.
_LEARNED, _LOST, _NOISE = 0.5, 0.65, 0.1
_FEWEST_NORMS, _FEWEST_STEPS, _FEWEST_FIRST_STEPS = 3, 20, 50


def findings(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    yield from _collapsed_scale(stated(save))
    yield from _variances(seen)
    yield from _loss(log := log_of(save))
    yield from _gradients(log)


def log_of(save: Save) -> list[dict[str, Any]]:
    """The entries that the Trainer has logged, oldest first."""
    state = save.json(TRAINER_STATE) if TRAINER_STATE in save.members else None
    log = (state or {}).get("log_history")
    return [entry for entry in log if type(entry) is dict] if type(log) is list else []


def logged(log: list[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    """The steps and values of one figure."""
    rows = ((entry.get("step"), entry.get(key)) for entry in log)
    return [(s, value) for s, value in rows if type(s) is int and type(value) is float]


def loss_scales(numbers: Mapping[str, float]) -> Iterator[tuple[str, float]]:
    """They are known by name, or by a gradient scaler's count beside them."""
    for name, scale in numbers.items():
        owner, slash, leaf = name.rpartition("/")
        is_a_setting = leaf == "loss_scale" and scale <= 0 and "scaler" not in owner  # for dynamic
        is_tracked = leaf == "scale" and f"{owner}{slash}_growth_tracker" in numbers
        if is_tracked or (_SCALE.fullmatch(name) and not is_a_setting):
            yield name, scale


def _collapsed_scale(numbers: Mapping[str, float]) -> Iterator[Finding]:
    for name, scale in loss_scales(numbers):
        if not scale >= _LEAST_SCALE:
            message = f"The loss scale in '{name}' has fallen to {scale:.3g}."
            hint = (
                "Every gradient has long overflowed, so training has stopped, and cannot go on "
                "from this save. Resume from the last good one, perhaps in bfloat16."
            )
            yield finding("diverged", message, hint=hint, tensor=name)
            return


def _variances(seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    for member, each in seen.items():
        for tensor, lowest in each.below_zero.items():
            if lowest < (-_EPSILON if tensor.name.endswith(non_finite.RUNNING_VARIANCE) else 0):
                message = f"Tensor '{tensor.name}' is a variance, but holds {lowest:.3g}."
                hint = "Its square root is NaN. A conversion or an average of saves went wrong."
                yield finding("outlier", message, hint=hint, file=member.path, tensor=tensor.name)


def _loss(log: list[dict[str, Any]]) -> Iterator[Finding]:
    """Only a smooth curve that has fallen can be said to be back. A policy's loss is none."""
    rows = [(step, loss) for step, loss in logged(log, "loss") if math.isfinite(loss)]
    losses = [loss for _, loss in rows]
    if len(rows) <= 2 * _STRETCH or min(losses) < 0:
        return
    if any("reward" in key for entry in log for key in entry):
        return
    first = losses[0]
    low = min(max(losses[at : at + _STRETCH]) for at in range(len(losses) - _STRETCH))
    high = list(takewhile(lambda row: row[1] > low + _LOST * (first - low), reversed(rows)))
    if low >= _LEARNED * first or len(high) < _STRETCH:
        return
    if statistics.median(abs(b - a) for a, b in pairwise(losses[: -len(high)])) < _NOISE * first:
        message = (
            f"The logged loss fell from {first:.3g} to {low:.3g}, but since step "
            f"{high[-1][0]:,} it has been back where it began, and is now {losses[-1]:.3g}."
        )
        hint = (
            "One bad update may have undone the training. Resume from the last good save, or "
            "`ckptd accept` this one if the data has changed."
        )
        yield finding("diverged", message, hint=hint, file=TRAINER_STATE, tensor="loss")


def _gradients(log: list[dict[str, Any]]) -> Iterator[Finding]:
    """A gradient scaler skips up to some thirty steps at first, and later a few in a row."""
    rows = logged(log, "grad_norm")
    steps = [step for step, _ in takewhile(lambda row: not math.isfinite(row[1]), reversed(rows))]
    fewest = _FEWEST_FIRST_STEPS if len(steps) == len(rows) else _FEWEST_STEPS
    if len(steps) >= _FEWEST_NORMS and steps[0] - steps[-1] + 1 >= fewest:
        message = f"No gradient that was logged since step {steps[-1]:,} has been finite."
        yield finding("non_finite", message, file=TRAINER_STATE, tensor="grad_norm")
