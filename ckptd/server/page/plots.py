"""The geometry of a series' plots. All pure. Places are percentages, from the top left."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ckptd.server.page import words
from ckptd.server.page.saves import Save
from ckptd.types.text import human_size

_MOST_STRIPS = 160  # a plot is about three times as many pixels wide
_MOST_DOTS = 60  # of good saves, beyond which the line is enough
_LOG_RATIO = 20  # values that differ by more than this get a log scale
_TOP, _BOTTOM = 8, 92
_MOST_TAG_LABELS = 4


class Measure(NamedTuple):
    """What one plot shows."""

    title: str
    of: Callable[[Save], float | None]
    show: Callable[[float], str]
    is_amount: bool = False  # its scale starts at 0
    is_sampled: bool = False
    is_score: bool = False  # it may be below 0, small changes count, and many saves have none


def _figure(name: str) -> Callable[[Save], float | None]:
    return lambda save: getattr(save.figures, name) if save.figures else None


def _size(size_bytes: float) -> str:
    return human_size(round(size_bytes)).replace(".0 ", " ")


MEASURES = (
    Measure("Weight RMS", _figure("weight_rms"), words.number, is_sampled=True),
    Measure("Update ratio", _figure("update_ratio"), words.number, is_sampled=True),
    Measure("Size", lambda s: s.report.bytes, _size, True),
    Measure("Save time", _figure("save_seconds"), words.seconds, True),
)


def of_score(name: str) -> Measure:
    return Measure(name, lambda save: save.scores.get(name), "{:g}".format, is_score=True)


class Column(NamedTuple):
    """The strip of a plot that stands for a save, and for its neighbours in a long series."""

    at: int  # the save's index
    save: Save
    left: float
    width: float


class Tick(NamedTuple):
    at: float
    text: str


class Axis(NamedTuple):
    """What the plots of a series share."""

    title: str
    series: Sequence[Save]  # oldest first
    places: list[float]  # of each
    columns: list[Column]
    ticks: list[Tick]
    tags: list[Tick]


class Point(NamedTuple):
    save: Save
    x: float
    y: float  # a save with no value lies along the top
    text: str


class Plot(NamedTuple):
    measure: Measure
    latest: str
    is_log: bool
    line: str  # an SVG path through every save
    ticks: list[Tick]
    points: list[Point]  # one for each save
    marks: list[Point]


def axis(series: Sequence[Save], notable: Iterable[int] = ()) -> Axis:
    """Place the saves, given oldest first, by their steps or else by their order.

    One that states no step takes that of the one before. Each notable index gets a strip.
    """
    steps = [save.report.step for save in series]
    known = [step for step in steps if step is not None and abs(step) < 2**63]
    title, places = "save", [float(n) for n in range(1, len(series) + 1)]
    if 2 * len(known) > len(series) and (len(set(known)) > 1 or len(series) == 1):
        title, places, last = "step", [], known[0]
        for step in steps:
            last = step if step is not None and abs(step) < 2**63 else last
            places.append(last)
    low, high = min(places), max(places)

    def x(place: float) -> float:
        return round(2 + 96 * (place - low) / (high - low), 2) if high > low else 50

    xs, shown = list(map(x, places)), sorted({*_thinned(series), *notable})
    edges = sorted({xs[index] for index in shown})
    bounds = pairwise([0, *((a + b) / 2 for a, b in pairwise(edges)), 100])
    strips = {at: (round(a, 2), round(b - a, 2)) for at, (a, b) in zip(edges, bounds, strict=True)}
    columns = [Column(index, series[index], *strips[xs[index]]) for index in shown]
    ticks = [Tick(x(v), words.count(v)) for v in _round_values(low, high) if v == int(v)]
    tags = [Tick(xs[c.at], ", ".join(c.save.tags)) for c in columns if c.save.tags]
    return Axis(title, series, xs, columns, ticks, tags[-_MOST_TAG_LABELS:])


def _thinned(series: Sequence[Save]) -> list[int]:
    """Pick the saves that get a strip, by index, so that a long series still has what matters.

    Each stretch gives a tagged save and a scored one. It also gives its first bad save with the one
    before, or else the save in which the weights sped up most.
    """
    moves = [(save.figures and save.figures.update_ratio) or 0 for save in series]
    kept, width = {0, len(series) - 1}, math.ceil(len(series) / _MOST_STRIPS)
    for start in range(0, len(series), width):
        stretch = range(start, min(start + width, len(series)))
        bad = [index for index in stretch if series[index].is_bad][:1]
        picked = bad or [max(stretch, key=lambda index: moves[index] - moves[max(0, index - 1)])]
        kept.update(picked, [index for index in stretch if series[index].tags][:1])
        kept.update(index - 1 for index in bad if index and series[index - 1].is_good)
        kept.add(max([*picked, *stretch], key=lambda index: len(series[index].scores)))
    return sorted(kept)


def plot(measure: Measure, along: Axis) -> Plot:
    values = list(map(measure.of, along.series))
    known = [_tame(value) for value in values if value is not None]
    if not known:
        return Plot(measure, "", False, "", [], [], [])
    least, most = min(known), max(known)
    positive = [value for value in known if value > 0]
    is_log = bool(positive) and most > _LOG_RATIO * min(positive)
    if is_log := is_log and (least > 0 or not measure.is_score):
        low, high = math.log10(min(positive)), math.log10(most)
        levels = _round_powers(low, high)
    else:
        noise = (max(most, -least) or 1) * (0.001 if measure.is_score else 0.05)  # it looks flat
        margin = max(0, noise - (most - least) / 2)
        low, high = least - margin, most + margin
        low = 0 if measure.is_amount or low < 0 <= least else low
        unit = 1024 ** max(0, int(math.log(high, 1024))) if measure.show is _size else 1
        levels = [unit * level for level in _round_values(low / unit, high / unit)]

    def y(value: float) -> float:
        value = _tame(value)
        level = (math.log10(value) if value > 0 else low) if is_log else value
        return round(_BOTTOM - (_BOTTOM - _TOP) * (level - low) / (high - low), 2)

    points = [
        Point(save, x, 0, "no value")
        if value is None
        else Point(save, x, y(value), measure.show(value))
        for save, x, value in zip(along.series, along.places, values, strict=True)
    ]
    drawn = [point for point in points if point.y] if measure.is_score else points
    marks = [point for point in drawn if point.y or not point.save.is_good]
    if len(known) > _MOST_DOTS or len(marks) > _MOST_STRIPS:
        shown = (points[column.at] for column in along.columns)
        marks = [p for p in shown if p.save.tags or not p.save.is_good]
        marks = [p for p in marks if p.y or not (measure.is_score or p.save.is_good)]
    ticks = {measure.show(level): y(level) for level in levels}
    return Plot(
        measure,
        drawn[-1].text,
        is_log,
        " ".join(_line(drawn)),
        [Tick(at, text) for text, at in ticks.items()],
        points,
        marks,
    )


def _tame(value: float) -> float:
    return math.copysign(words.tame(abs(value)), value)


def _line(points: Sequence[Point]) -> Iterator[str]:
    """Yield the SVG path through the points.

    It breaks where a value is missing, and where the run went back to an earlier step.
    """
    for has_value, stretch in groupby(points, lambda point: point.y > 0):
        last = math.inf
        for point in stretch if has_value else ():
            yield f"{'L' if point.x >= last else 'M'}{point.x:g} {point.y:g}"
            last = point.x


def _round_values(low: float, high: float) -> list[float]:
    """Return two to five ticks that are multiples of 1, 2 or 5 times a power of ten."""
    if high <= low:
        return [low]
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 5)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _round_powers(low: float, high: float) -> list[float]:
    """Return the ticks of a log scale, whose ends are given as exponents of ten."""
    powers = range(math.floor(low), math.floor(high) + 1, math.ceil((high - low) / 4))
    marks = [n * 10.0**power for power in powers for n in ((1, 3) if high - low < 2.5 else (1,))]
    return [mark for mark in marks if low <= math.log10(mark) <= high]
