"""Whether a save's counters have kept pace with its step. It is pure.

A counter that a resume did not restore starts from zero at the save that was resumed from.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptd.verify.sketch import Sketch

FEWEST_STEPS = 10  # fewer may agree by chance
_LAG = 0.05  # of a count, as a gradient scaler's skipped steps leave
_SCHEDULER = re.compile(r"sched|(?<![a-z])lr(?![a-z])", re.I)
_SAMPLER = re.compile(
    r"sampler|loader|iterator|datamodule|(?<![a-z])data(set)?(?![a-z])|consumed|seen", re.I
)
_COMES_ROUND = re.compile(
    r"best|bad|cooldown|patience|T_cur|cycle|seed|scale|rng|random|_progress/", re.I
)
_EPOCH = re.compile(r"(?<!in_)epoch[^/]*\Z", re.I)
_OWN_COUNT = re.compile(
    r"((trainer?|training|extra)_state/)?_?((n|num)_)?(updates?|update_(steps?|count))"
)


class Count(NamedTuple):
    """A counter in one save, with how far the run had come."""

    value: float
    clock: int


def owner_of(name: str) -> str:
    """The part of the state that a counter is in, such as `loops/loader` or `schedulers/0`."""
    steps = name.split("/")
    named = (n for n, step in enumerate(steps) if _SCHEDULER.search(step) or _SAMPLER.search(step))
    end = next(named, -1) + 1
    return "/".join(steps[: end + (0 < end < len(steps) - 1 and steps[end].isdecimal())])


def own_updates(sketch: Sketch) -> float | None:
    """The save's own count of updates, where its step counts something else."""
    counts = (n for name, n in sketch.numbers.items() if _OWN_COUNT.fullmatch(name))
    return next((n for n in counts if type(n) is int), None)


def updates(sketch: Sketch) -> float | None:
    """The best count of the updates that its weights have had."""
    counts = [each.steps for each in sketch.optimizers.values() if each.steps is not None]
    own = own_updates(sketch)
    return own if own is not None else max(counts, default=sketch.step)


def restarts(before: Sequence[Sketch], now: Sketch) -> Iterator[tuple[str, str, bool]]:
    """Yield a counter of each part that has started again, what shows it, and if it is level."""
    if not before:
        return
    sketches, last, owners = [*before, now], _by_owner(before[-1]), _by_owner(now)
    for owner, numbers in owners.items():
        is_scheduler = bool(_SCHEDULER.search(owner))
        if is_scheduler and numbers.keys() != last[owner].keys():
            continue  # it is of another class, as when SWA begins
        counts = {
            name: counts_of([each.numbers.get(name) for each in sketches], sketches)
            for name, value in numbers.items()
            if type(value) is int and name in last[owner] and not _COMES_ROUND.search(name)
        }
        lost = [name for name in counts if began_again(counts[name], may_fall=is_scheduler)]
        # A save at the end of an epoch may already state the next, so two saves are looked back.
        if not is_scheduler and _has_a_new_epoch(before[-2:][0], now):
            lost = list(filter(_EPOCH.search, lost))
        # A part that has only begun a new round counts that somewhere.
        if lost and not any(numbers[name] > last[owner][name] for name in counts.keys() - lost):
            *_, old, new = counts[lost[0]]
            had = f"{new.value:,}, and had {old.value:,} in the last save"
            message = f"'{lost[0]}' followed the step, and has started again: it counts {had}."
            yield lost[0], message, new.value == old.value


def _by_owner(sketch: Sketch) -> dict[str, dict[str, float]]:
    owners: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in sketch.numbers.items():
        if owner := owner_of(name):
            owners[owner][name] = value
    return owners


def _has_a_new_epoch(before: Sketch, now: Sketch) -> bool:
    return any(
        value // 1 > before.numbers.get(name, value) // 1
        for name, value in now.numbers.items()
        if _EPOCH.search(name) and not _SCHEDULER.search(name)
    )


def counts_of(values: Sequence[float | None], sketches: Sequence[Sketch]) -> list[Count]:
    """The last unbroken stretch of a counter. Saves that state no step go by their epoch."""
    has_steps = all(sketch.step is not None for sketch in sketches)
    found: list[Count] = []
    for value, sketch in zip(values, sketches, strict=True):
        clock = (sketch.step or 0) if has_steps else max(sketch.progress[:2], default=-1)
        found = [] if type(value) is not int or clock < 0 else [*found, Count(value, clock)]
    return found


def rate_of(counts: Sequence[Count]) -> float | None:
    """How fast a counter has gone, if it was in proportion to the clock in all of these saves."""
    if len(counts) == 1:
        value, clock = counts[0]
        return 1 if clock >= FEWEST_STEPS and abs(value - clock) <= 1 + _LAG * clock else None
    if not counts or counts[-1].clock <= counts[0].clock or counts[-1].value <= counts[0].value:
        return None
    rate = (counts[-1].value - counts[0].value) / (counts[-1].clock - counts[0].clock)
    return rate if all(_is_near(value, clock, rate) for value, clock in counts) else None


def began_again(counts: Sequence[Count], *, may_fall: bool) -> bool:
    """Whether the last count is that of the steps since the save before. `may_fall`: or fewer."""
    if len(counts) < 2 or (rate := rate_of(counts[:-1])) is None:
        return False
    *_, old, new = counts
    if new.clock <= old.clock or _is_near(new.value, new.clock, rate):
        return False
    if old.value < (2 if new.value < old.value else max(FEWEST_STEPS, 2 * _LAG * new.value)):
        return False  # so low a count would not be missed
    if new.value < old.value and may_fall:
        return True
    # One that has never lagged must match exactly, or it may only have come round or to its end.
    is_exact = all(_is_near(*count, rate, lag=0) for count in counts[:-1])
    lag = 0 if is_exact else _LAG
    return new.value > 0 and _is_near(new.value, new.clock - old.clock, rate, lag)


def _is_near(value: float, clock: int, rate: float, lag: float = _LAG) -> bool:
    """Counters may start at 0 or 1, and be raised before or after a save."""
    return abs(value - rate * clock) <= max(1, rate) + lag * value
