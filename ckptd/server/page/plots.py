"""The geometry of a series' plots. All pure. Places are percentages, from the top left."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ckptd.server.page import words
from ckptd.server.page.saves import Save
from ckptd.types.text import human_size

_MOST_POINTS = 160  # a plot is about three times as many pixels wide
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


def _figure(name: str) -> Callable[[Save], float | None]:
    return lambda save: getattr(save.figures, name) if save.figures else None


def _size(size_bytes: float) -> str:
    return human_size(round(size_bytes)).replace(".0 ", " ")


MEASURES = (
    Measure("Weight RMS", _figure("weight_rms"), words.number),
    Measure("Update ratio", _figure("update_ratio"), words.number),
    Measure("Size", lambda s: s.report.bytes, _size, True),
    Measure("Save time", _figure("save_seconds"), words.seconds, True),
)


class Column(NamedTuple):
    """A save's place along the axis, and the strip that links to it."""

    save: Save
    x: float
    left: float
    width: float


class Tick(NamedTuple):
    at: float
    text: str


class Axis(NamedTuple):
    """What the plots of a series share."""

    title: str
    columns: list[Column]  # oldest first
    ticks: list[Tick]
    tags: list[Tick]


class Point(NamedTuple):
    column: Column
    y: float  # a save with no value lies along the top
    text: str
    is_marked: bool


class Plot(NamedTuple):
    title: str
    latest: str
    is_log: bool
    line: str  # an SVG path
    ticks: list[Tick]
    points: list[Point]


def axis(series: Sequence[Save]) -> Axis:
    """Place the saves, given oldest first, by their steps or else by their order.

    One that states no step takes that of the one before.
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

    shown = [(series[index], x(places[index])) for index in _thinned(series)]
    edges = sorted({at for _, at in shown})
    bounds = pairwise([0, *((a + b) / 2 for a, b in pairwise(edges)), 100])
    strips = {at: (round(a, 2), round(b - a, 2)) for at, (a, b) in zip(edges, bounds, strict=True)}
    columns = [Column(save, at, *strips[at]) for save, at in shown]
    ticks = [Tick(x(v), words.count(v)) for v in _round_values(low, high) if v == int(v)]
    tags = [Tick(c.x, ", ".join(c.save.tags)) for c in columns if c.save.tags]
    return Axis(title, columns, ticks, tags[-_MOST_TAG_LABELS:])


def _thinned(series: Sequence[Save]) -> list[int]:
    """Pick the saves to draw, by index, so that a long series still shows what matters.

    Each stretch gives a tagged save, and either its first bad save with the one before, or the save
    that moved most.
    """

    def movement(index: int) -> float:
        figures = series[index].figures
        return (figures and figures.update_ratio) or 0

    kept, width = {0, len(series) - 1}, math.ceil(len(series) / _MOST_POINTS)
    for start in range(0, len(series), width):
        stretch = range(start, min(start + width, len(series)))
        bad = [index for index in stretch if series[index].is_bad][:1]
        kept.update([index for index in stretch if series[index].tags][:1])
        kept.update(bad or [max(stretch, key=movement)])
        kept.update(index - 1 for index in bad if index and series[index - 1].is_good)
    return sorted(kept)


def plot(measure: Measure, along: Axis) -> Plot:
    values = [measure.of(column.save) for column in along.columns]
    known = [words.tame(value) for value in values if value is not None]
    if not known:
        return Plot(measure.title, "", False, "", [], [])
    positive = [value for value in known if value > 0]
    is_log = bool(positive) and max(positive) > _LOG_RATIO * min(positive)
    if is_log:
        low, high = math.log10(min(positive)), math.log10(max(positive))
        marks = _round_powers(low, high)
    else:
        margin = max(0, (max(known) or 1) * 0.05 - (max(known) - min(known)) / 2)  # noise is flat
        low, high = 0 if measure.is_amount else max(0, min(known) - margin), max(known) + margin
        unit = 1024 ** max(0, int(math.log(high, 1024))) if measure.show is _size else 1
        marks = [unit * mark for mark in _round_values(low / unit, high / unit)]

    def y(value: float) -> float:
        value = words.tame(value)
        level = (math.log10(value) if value > 0 else low) if is_log else value
        return round(_BOTTOM - (_BOTTOM - _TOP) * (level - low) / (high - low), 2)

    points = [
        Point(column, 0, "no value", not column.save.is_good)
        if value is None
        else Point(column, y(value), measure.show(value), _is_marked(column.save, len(values)))
        for column, value in zip(along.columns, values, strict=True)
    ]
    ticks = {measure.show(mark): y(mark) for mark in marks}
    return Plot(
        measure.title,
        points[-1].text,
        is_log,
        " ".join(_line(points)),
        [Tick(at, text) for text, at in ticks.items()],
        points,
    )


def _is_marked(save: Save, count: int) -> bool:
    return count <= _MOST_DOTS or not save.is_good or bool(save.tags)


def _line(points: Sequence[Point]) -> Iterator[str]:
    """Yield the SVG path through the points.

    It breaks where a value is missing, and where the run went back to an earlier step.
    """
    for has_value, stretch in groupby(points, lambda point: point.y > 0):
        last = math.inf
        for point in stretch if has_value else ():
            yield f"{'L' if point.column.x >= last else 'M'}{point.column.x:g} {point.y:g}"
            last = point.column.x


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
