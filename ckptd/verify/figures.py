"""The figures of one save that its run's history keeps.

A layer's largest value comes from the pass, which has seen every tensor. The other figures come
from samples. A sketch of a large model has the RMS of every matrix, but lacks most samples. So of
those that it lacks, the one with each layer's largest value is taken too.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from ckptd.formats import dtypes
from ckptd.formats.description import Tensor
from ckptd.layouts.save import Member, Save
from ckptd.system.birth import birth_ns
from ckptd.types.history import Figures, Layer
from ckptd.types.text import shorten
from ckptd.verify import non_finite, roles, sketch
from ckptd.verify.drift import name_in
from ckptd.verify.single_pass import Observations
from ckptd.verify.sketch import Sketch

MOST_LAYERS = 128
_BLOCK = re.compile(r".*?[./]\d+(?=[./])")


def measure(
    save: Save, seen: Mapping[Member, Observations], now: Sketch, before: Sketch | None
) -> Figures:
    tensors = sketch.candidates(save)
    groups, peaks = _groups(tensors), _peaks(save, seen, tensors)
    matrices = {key for key, tensor in tensors.items() if roles.is_matrix(tensor)}
    # Norms would drown the matrices.
    weights = {name: [k for k in keys if k in matrices] or keys for name, keys in groups.items()}
    lacking = ([key for key in keys if key not in now.tensors] for keys in weights.values())
    highest = (max(keys, key=lambda key: peaks.get(key, 0)) for keys in lacking if keys)
    samples = now.tensors | sketch.sampled(save, {key: tensors[key] for key in highest})
    squares: dict[str, float] = {}  # the mean of each weight's

    def layer(name: str) -> Layer:
        keys = weights[name]
        known = {key: samples[key] for key in keys if key in samples}
        own = {key: sketch.rms(each.values) ** 2 for key, each in known.items()}
        usual = float(np.median([own[k] for k in own if k in now.tensors] or [*own.values()]))
        squares.update({k: now.rms[k] ** 2 if k in now.rms else own.get(k, usual) for k in keys})
        zeros = _mean((float((each.values == 0).mean()), each.elements) for each in known.values())
        tops = [peaks[key] for key in groups[name] if key in peaks]
        tops += [np.abs(samples[key].values).max() for key in groups[name] if key in samples]
        largest, moved = _rounded(float(np.max(tops))), _update_ratio(now, before, keys)
        return Layer(shorten(name, 120), rms(keys), largest, round(zeros, 4), moved)

    def rms(keys: Iterable[str]) -> float | None:
        return _rounded(math.sqrt(_mean((squares[key], tensors[key].elements) for key in keys)))

    with np.errstate(all="ignore"):
        layers = list(map(layer, groups))
        every = [key for key in squares if key in matrices] or list(squares)
        return Figures(
            save_seconds=_save_seconds(save),
            weight_rms=rms(every),
            update_ratio=_update_ratio(now, before, every),
            layers=layers,
        )


def _peaks(
    save: Save, seen: Mapping[Member, Observations], tensors: dict[str, Tensor]
) -> dict[str, float]:
    """Return the largest magnitude of each tensor, in all of its slices.

    The pass sees whole storages, so a view into a larger one has none.
    """
    slices = defaultdict(list)
    for tensor in save.tensors:
        if tensor.whole_shape:
            slices[tensor.name].append(tensor)
    peaks = {}
    for key, first in tensors.items():
        dtype, tops = dtypes.lookup(first.dtype), []
        for tensor in slices.get(first.name, [first]):
            storage = tensor.storage
            is_whole = storage and storage.size_bytes * 8 <= tensor.elements * dtype.bits
            if storage and is_whole and dtype.floats and storage.file in seen:
                tops.append(seen[storage.file].peaks.get(dtype.floats, {}).get(storage, 0))
        if tops:
            peaks[key] = non_finite.magnitude(max(tops), first.dtype)
    return peaks


def _save_seconds(save: Save) -> float | None:
    """Return the time from the first file's creation to the last write, if it is known.

    It is not for a copy that kept its mtime, which is then before its creation.
    """
    files = save.checkpoint.members
    born_ns = birth_ns(min(files, key=lambda file: file.stamp.mtime_ns).location)
    written_ns = save.checkpoint.stamp.mtime_ns
    return round((written_ns - born_ns) / 1e9, 3) if born_ns and born_ns <= written_ns else None


def _groups(tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """Group the tensors into a bounded number of layers.

    A layer is one tensor if there are few, else a block, else a run of neighbouring blocks. A block
    has only weights and biases, since a buffer such as a mask may hold anything.
    """
    if len(tensors) <= MOST_LAYERS:
        return {name_in(key): [key] for key in sorted(tensors, key=_natural)}
    learned = [
        key
        for key, tensor in tensors.items()
        if roles.is_weight(tensor) or (len(tensor.shape) == 1 and roles.is_learned(tensor))
    ]
    blocks: dict[str, list[str]] = defaultdict(list)
    for key in sorted(learned or tensors, key=_natural):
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


def _update_ratio(now: Sketch, before: Sketch | None, keys: list[str]) -> float | None:
    earlier = before.tensors if before else {}
    pairs = [(earlier[k], now.tensors[k]) for k in keys if k in earlier and k in now.tensors]
    moved = _mean((sketch.rms(new.values - old.values) ** 2, old.elements) for old, new in pairs)
    size = _mean((sketch.rms(old.values) ** 2, old.elements) for old, _ in pairs)
    return _rounded(math.sqrt(moved / size)) if size else None


def _mean(weighted: Iterable[tuple[float, int]]) -> float:
    pairs = list(weighted)
    return sum(v * n for v, n in pairs) / sum(n for _, n in pairs) if pairs else math.nan


def _rounded(value: float) -> float | None:
    """Round to the five digits that a sample bears. NaN and Inf, which JSON lacks, are None."""
    return float(f"{value:.5g}") if math.isfinite(value) else None
