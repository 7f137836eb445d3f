"""The heat map of layers against saves. All pure. A cell is one unit wide and high."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ckptd.server.page import words
from ckptd.server.page.saves import Save
from ckptd.types.history import Layer

WIDTH = 48  # saves
MEASURES = {"update_ratio": "Update ratio", "rms": "RMS", "largest": "Largest value"}
LEVELS = 9  # page.css has a colour for each
_BEFORE = 32  # of those columns lie before the save that is looked for
_MOST_LAYERS = 160  # a save has at most 128, and a series may change its model
_MOST_MOVERS = 3
_LEAST_DECADES = 1.5  # so that a steady run looks steady
_MOST_DECADES = 4  # so that one huge value does not flatten the rest


class HeatMap(NamedTuple):
    prefix: str  # that every layer's name starts with
    layers: list[str]
    saves: Sequence[Save]
    cells: dict[int, str]  # an SVG path for each level
    broken: list[tuple[int, range]]  # a column, and rows of it that hold NaN or Inf
    lowest: str
    highest: str


class Onset(NamedTuple):
    """Where a series' trouble shows first."""

    first_bad: Save
    broken: list[str]  # its layers that hold NaN or Inf
    layers: int
    save: Save  # the one in which these moved most
    movers: list[Layer]


def onset(pair: Sequence[Save], layers: Sequence[list[Layer]]) -> Onset | None:
    """Find where a series' trouble shows first, from its first bad and last good saves.

    NaN soon spreads, so if the bad save has any, the movers are taken from the good one.
    """
    if not layers[0]:
        return None
    broken = [layer.name for layer in layers[0] if is_broken(layer)]
    told = 1 if broken else 0
    movers = most_moved([layer for layer in layers[told] if layer.update_ratio])[:_MOST_MOVERS]
    return Onset(pair[0], broken, len(layers[0]), pair[told], movers) if broken or movers else None


def window_end(series: Sequence[Save], wanted: Save | None, asked: int) -> int:
    """Return the index past the last column. By default, the wanted save is in view."""
    end = asked or len(series)
    if wanted and not asked:
        at = next(index for index, save in enumerate(series) if save is wanted)
        end = at + WIDTH - _BEFORE
    return min(len(series), max(WIDTH, end))


def is_broken(layer: Layer) -> bool:
    return layer.rms is None or layer.largest is None


def heat_map(saves: Sequence[Save], layers: Sequence[list[Layer]], measure: str) -> HeatMap | None:
    names = list(dict.fromkeys(layer.name for each in reversed(layers) for layer in each))
    rows = {name: row for row, name in enumerate(names[:_MOST_LAYERS])}
    if not rows:
        return None
    values = (getattr(layer, measure) for each in layers for layer in each)
    logs = sorted(math.log10(words.tame(value)) for value in values if value) or [0]
    usual = logs[len(logs) // 2]
    low = max(logs[0], usual - _MOST_DECADES / 2)
    high = max(min(logs[-1], low + _MOST_DECADES), low + _LEAST_DECADES)
    cells: dict[int, list[str]] = defaultdict(list)
    broken: list[tuple[int, range]] = []
    for column, each in enumerate(layers):
        for layer in (layer for layer in each if layer.name in rows):
            row = start = rows[layer.name]
            if is_broken(layer):
                if broken and (broken[-1][0], broken[-1][1].stop) == (column, row):
                    start = broken.pop()[1].start
                broken.append((column, range(start, row + 1)))
            elif (value := getattr(layer, measure)) is not None:
                fraction = (math.log10(value) - low) / (high - low) if value else 0
                level = min(LEVELS - 1, max(0, int(fraction * LEVELS)))
                cells[level].append(f"M{column} {row}h1v1h-1z")
    prefix = words.common_branch(list(rows))
    return HeatMap(
        prefix,
        [name.removeprefix(prefix) for name in rows],
        saves,
        {level: "".join(path) for level, path in cells.items()},
        broken,
        words.number(10**low),
        words.number(10**high) + ("+" if logs[-1] > high else ""),
    )


def most_moved(layers: Sequence[Layer]) -> list[Layer]:
    """Sort layers by falling update ratio, with those that hold NaN or Inf first."""
    return sorted(layers, key=lambda layer: (not is_broken(layer), -(layer.update_ratio or 0)))
