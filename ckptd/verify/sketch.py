"""All that later saves need to know of a save: a sample of each weight, and its counters.

It comes from a few small reads, not from the pass, so it is the same whether the save is being
judged, or is only an earlier one that has no verdict. A large model has too many samples to keep,
so of most of its matrices only the RMS is kept.
"""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptd.formats.description import Tensor
from ckptd.layouts.save import Save
from ckptd.types.text import shorten
from ckptd.verify import counters, numbers, outliers, roles, samples, structure
from ckptd.verify.counters import Optimizer

_MOST_TENSORS = 1024  # so that a sketch holds at most 1 MiB of values
_MOST_MATRICES = 100_000  # each takes about 6 bytes. A mixture of 384 experts has 70,000.
_MOST_AT_FULL_COST = 4096  # if more matrices than this have only an RMS, each gets fewer reads
_FORMAT = 1  # another choice of places needs another number


class Sampled(NamedTuple):
    """One tensor's sample."""

    values: NDArray[np.float64]
    elements: int
    is_matrix: bool


@dataclass(eq=False)
class Sketch:
    """The samples and counters of one save. It never changes once it is made.

    A tensor's key is its steady name with its shape.
    """

    tensors: dict[str, Sampled]
    rms: dict[str, float]  # of each weight matrix's sample, even if that is not in `tensors`
    step: int | None
    progress: list[int]
    optimizers: dict[str, Optimizer]
    numbers: dict[str, float]

    @cached_property
    def is_sound(self) -> bool:
        return all(value < outliers.HUGE / samples.ELEMENTS for value in self.rms.values())

    def encode(self) -> bytes:
        table = [(key, len(t.values), t.elements, t.is_matrix) for key, t in self.tensors.items()]
        fields = [_FORMAT, self.step, self.progress, self.optimizers, table, self.numbers]
        values = (t.values.astype("<f4").tobytes() for t in self.tensors.values())
        others = {key: size for key, size in self.rms.items() if key not in self.tensors}
        tail = zlib.compress(json.dumps(others).encode()) if others else b""
        return b"".join([json.dumps(fields).encode(), b"\n", *values, tail])

    @classmethod
    def decode(cls, data: bytes) -> Sketch:
        """Read an encoded sketch, or raise ValueError if it is of another format."""
        head, _, rest = data.partition(b"\n")
        format, step, progress, optimizers, table, *more = json.loads(head)
        if format != _FORMAT:
            raise ValueError(f"a sketch of format {format}")
        values = np.frombuffer(rest, "<f4", sum(row[1] for row in table)).astype(np.float64)
        at, tensors = 0, {}
        for key, count, elements, is_matrix in table:
            tensors[key] = Sampled(values[at : (at := at + count)], elements, is_matrix)
        others = json.loads(zlib.decompress(tail)) if (tail := rest[4 * at :]) else {}
        optimizers = {name: Optimizer(*fields) for name, fields in optimizers.items()}
        return cls(
            tensors, _sizes(tensors) | others, step, progress, optimizers, more[0] if more else {}
        )


def rms(values: NDArray[np.float64]) -> float:
    return float(np.sqrt(values.dot(values) / len(values)))


def candidates(save: Save) -> dict[str, Tensor]:
    """Return the model's tensors that can be sampled, by key and in the save's order."""
    tensors, steady = save.tensors, structure.steady_names(save)
    model = roles.numbers_of_a_model(tensors)
    return {
        f"{shorten(steady(t.name), 300)} {list(t.shape[:8])}": t
        for t in tensors
        if t in model and not t.part and samples.can_take(t)
    }


def _sizes(tensors: dict[str, Sampled]) -> dict[str, float]:
    return {key: rms(t.values) for key, t in tensors.items() if t.is_matrix}


def _at_most(count: int, found: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of too many, matrices come first, and a hash picks the rest."""
    if len(found) <= count:
        return found
    ranked = sorted(
        found, key=lambda k: (not roles.is_matrix(found[k]), zlib.crc32(ascii(k).encode()))
    )
    kept = set(ranked[:count])
    return {key: tensor for key, tensor in found.items() if key in kept}


def sampled(save: Save, picked: dict[str, Tensor]) -> dict[str, Sampled]:
    for tensor in picked.values():
        samples.announce(save, tensor)
    with np.errstate(over="ignore", invalid="ignore"):  # rounded as `encode` would
        return {
            key: Sampled(
                samples.take(save, t).astype(np.float32).astype(np.float64),
                t.elements,
                roles.is_matrix(t),
            )
            for key, t in picked.items()
        }


def of(save: Save) -> Sketch:
    found, steady = candidates(save), structure.steady_names(save)
    tensors = sampled(save, _at_most(_MOST_TENSORS, found))
    others = {key: t for key, t in found.items() if key not in tensors and roles.is_matrix(t)}
    others = _at_most(_MOST_MATRICES, others)
    taken = samples.take_each(save, [*others.values()], thrifty=len(others) > _MOST_AT_FULL_COST)
    sizes = _sizes(tensors)
    with np.errstate(over="ignore", invalid="ignore"):
        sizes.update(zip(others, (float(f"{rms(values):.5g}") for values in taken), strict=True))
    optimizers = {steady(name): each for name, each in counters.optimizers(save).items()}
    stated = numbers.stated(save)
    return Sketch(tensors, sizes, counters.step(save), counters.progress(save), optimizers, stated)
