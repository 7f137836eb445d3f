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
_SAMPLER = re.compile(r"sampler|loader|(?<![a-z])data(set|module)?(?![a-z])|consumed|seen", re.I)
_COMES_ROUND = re.compile(r"best|bad|cooldown|patience|T_cur|cycle|seed|scale|rng|random", re.I)
_OWN_COUNT = re.compile(
    r"((trainer?|training|extra)_state/)?_?((n|num)_)?(updates?|update_(steps?|count))"
)


class Count(NamedTuple):
    """A counter in one save, with how far the run had come."""

    value: float
    clock: int


def owner_of(name: str) -> str:
    """The part of the state that a counter is in, such as `scheduler` or `loops/data_loader`."""
    steps = name.split("/")
    named = (n for n, step in enumerate(steps) if _SCHEDULER.search(step) or _SAMPLER.search(step))
    return "/".join(steps[: next(named, -1) + 1])


def own_updates(sketch: Sketch) -> float | None:
    """The save's own count of updates, where its step counts something else."""
    return next((n for name, n in sketch.numbers.items() if _OWN_COUNT.fullmatch(name)), None)


def updates(sketch: Sketch) -> float | None:
    """The best count of the updates that its weights have had."""
    counts = [each.steps for each in sketch.optimizers.values() if each.steps is not None]
    own = own_updates(sketch)
    return own if own is not None else max(counts, default=sketch.step)


def restarts(before: Sequence[Sketch], now: Sketch) -> Iterator[tuple[str, str]]:
    """Yield a counter of each part that has started again, and what shows it."""
    if not before:
        return
    owners: dict[str, list[str]] = defaultdict(list)
    for name, value in now.numbers.items():
        if type(value) is int and name in before[-1].numbers and (owner := owner_of(name)):
            owners[owner].append(name)
    for owner, names in owners.items():
        is_scheduler = bool(_SCHEDULER.search(owner))
        counts = {
            name: counts_of([s.numbers.get(name) for s in (*before, now)], [*before, now])
            for name in names
        }
        lost = [
            name
            for name in names
            if not _COMES_ROUND.search(name) and began_again(counts[name], may_fall=is_scheduler)
        ]
        # A part that has only begun a new round counts that somewhere: a sampler may in the epoch.
        others = names if is_scheduler else [*names, *filter(_is_an_epoch, now.numbers)]
        has_gone_on = any(
            int(now.numbers[name]) > int(before[-1].numbers.get(name, now.numbers[name]))
            for name in others
            if name not in lost and not _COMES_ROUND.search(name) and type(now.numbers[name]) is int
        )
        if lost and not has_gone_on:
            *_, old, new = counts[lost[0]]
            had = f"{new.value:,}, and had {old.value:,} in the last save"
            yield lost[0], f"'{lost[0]}' followed the step, and has started again: it counts {had}."


def _is_an_epoch(name: str) -> bool:
    return "epoch" in name.lower() and not _SCHEDULER.search(name)


def counts_of(values: Sequence[float | None], sketches: Sequence[Sketch]) -> list[Count]:
    """The last unbroken stretch of a counter. Saves that state no step go by their epoch."""
    has_steps = all(sketch.step is not None for sketch in sketches)
    found: list[Count] = []
    for value, sketch in zip(values, sketches, strict=True):
        clock = (sketch.step or 0) if has_steps else max(sketch.progress[:2], default=-1)
        found = [] if value is None or clock < 0 else [*found, Count(value, clock)]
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
    if new.clock <= old.clock or new.value == old.value or _is_near(new.value, new.clock, rate):
        return False
    if new.value < old.value and may_fall:
        return True
    return new.value > 0 and _is_near(new.value, new.clock - old.clock, rate)


def _is_near(value: float, clock: int, rate: float) -> bool:
    """Counters may start at 0 or 1, and be raised before or after a save."""
    return abs(value - rate * clock) <= max(1, rate) + _LAG * value
