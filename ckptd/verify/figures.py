"""The figures of one save that its run's history keeps."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from ckptd.formats import dtypes
from ckptd.layouts.save import Member, Save
from ckptd.system.birth import birth_ns
from ckptd.types.history import Figures, Layer
from ckptd.types.text import shorten
from ckptd.verify import sketch
from ckptd.verify.drift import name_in
from ckptd.verify.single_pass import Observations
from ckptd.verify.sketch import Sketch

MOST_LAYERS = 128
_BLOCK = re.compile(r".*?[./]\d+(?=[./])")


def measure(
    save: Save, seen: Mapping[Member, Observations], now: Sketch, before: Sketch | None
) -> Figures:
    peaks = {}
    for key, tensor in sketch.chosen(save).items():
        assert tensor.storage
        # The pass sees whole storages. Of a view into a larger one, there is only the sample.
        is_whole = (
            tensor.storage.size_bytes * 8 <= tensor.elements * dtypes.lookup(tensor.dtype).bits
        )
        observed = seen.get(tensor.storage.file) if is_whole else None
        peaks[key] = observed.peak(tensor) if observed else np.abs(now.tensors[key].values).max()

    def layer(name: str, keys: list[str]) -> Layer:
        zeros = _mean(
            (float((now.tensors[k].values == 0).mean()), now.tensors[k].elements) for k in keys
        )
        largest = float(np.max([peaks[key] for key in keys]))
        rms, moved = _rms(now, keys), _update_ratio(now, before, keys)
        return Layer(shorten(name, 120), rms, _rounded(largest), round(zeros, 4), moved)

    weights = list(now.rms or now.tensors)
    with np.errstate(all="ignore"):
        return Figures(
            save_seconds=_save_seconds(save),
            weight_rms=_rms(now, weights),
            update_ratio=_update_ratio(now, before, weights),
            layers=[layer(name, keys) for name, keys in _groups(now).items()],
        )


def _save_seconds(save: Save) -> float | None:
    """Return the time from the first file's creation to the last write, if it is known.

    It is not for a copy that kept its mtime, which is then before its creation.
    """
    files = save.checkpoint.members
    born_ns = birth_ns(min(files, key=lambda file: file.stamp.mtime_ns).location)
    written_ns = save.checkpoint.stamp.mtime_ns
    return round((written_ns - born_ns) / 1e9, 3) if born_ns and born_ns <= written_ns else None


def _groups(now: Sketch) -> dict[str, list[str]]:
    """Group the tensors into a bounded number of layers.

    A layer is one tensor if there are few, else a block, else a run of neighbouring blocks.
    """
    if len(now.tensors) <= MOST_LAYERS:
        return {name_in(key): [key] for key in sorted(now.tensors, key=_natural)}
    blocks: dict[str, list[str]] = defaultdict(list)
    for key in sorted(now.rms or now.tensors, key=_natural):  # norms would drown the matrices
        blocks[match[0] if (match := _BLOCK.match(key)) else name_in(key)].append(key)
    names, width = list(blocks), math.ceil(len(blocks) / MOST_LAYERS)
    runs = (names[at : at + width] for at in range(0, len(names), width))
    groups = {}
    for first, *rest in runs:
        label = f"{first} and {len(rest)} more" if rest else first
        groups[label] = [key for name in (first, *rest) for key in blocks[name]]
    return groups


def _natural(key: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", key)]


def _rms(now: Sketch, keys: list[str]) -> float | None:
    squares = ((sketch.rms(now.tensors[k].values) ** 2, now.tensors[k].elements) for k in keys)
    return _rounded(math.sqrt(_mean(squares)))


def _update_ratio(now: Sketch, before: Sketch | None, keys: list[str]) -> float | None:
    pairs = [(before.tensors[k], now.tensors[k]) for k in keys if before and k in before.tensors]
    moved = _mean((sketch.rms(new.values - old.values) ** 2, old.elements) for old, new in pairs)
    size = _mean((sketch.rms(old.values) ** 2, old.elements) for old, _ in pairs)
    return _rounded(math.sqrt(moved / size)) if size else None


def _mean(weighted: Iterable[tuple[float, int]]) -> float:
    pairs = list(weighted)
    return sum(v * n for v, n in pairs) / sum(n for _, n in pairs) if pairs else math.nan


def _rounded(value: float) -> float | None:
    """Round to the five digits that a sample bears. NaN and Inf, which JSON lacks, are None."""
    return float(f"{value:.5g}") if math.isfinite(value) else None
