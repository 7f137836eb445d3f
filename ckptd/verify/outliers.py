"""Finite numbers that no training gives, and zeros where training leaves none.

The pass has the largest value of every storage. Only where that is far above a tensor's sample is
the tensor read again.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ckptd.formats import arrays, dtypes
from ckptd.formats.description import Tensor
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.types.text import listing, plural
from ckptd.verify import roles, samples
from ckptd.verify.single_pass import Observations

# Masks aside, healthy files reach 16,384. A flip of the top exponent bit turns an fp32 or bf16
# weight into about 1e37.
HUGE = 1e12
# In fp16 that flip gives only thousands, so a few values far above all others count too. T5's
# embeddings reach the hundreds, but with no gap.
_GAP = 1000
_LEAST_OUTLIER = 100
_MOST_OUTLIERS = 64
_BLOCK_ELEMENTS = 1 << 18
_SCALE = re.compile(r"(.+)\.(weight_scale(_inv|_2)?|scales|SCB|weight\.absmax)")


def findings(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    yield from _outliers(save, seen)
    yield from _zero_scales(save)


def _outliers(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    reaching = {s for each in seen.values() for s in each.reaching(_LEAST_OUTLIER)}
    large = [
        (member, tensor, peak)
        for member, description in save.described
        for tensor in description.tensors
        if tensor.storage in reaching
        and not (peak := seen[member].peak(tensor)) < _LEAST_OUTLIER
        and not tensor.in_optimizer
        and tensor not in seen[member].non_finite
    ]
    model = roles.numbers_of_a_model(save.tensors) if large else set()
    # Any number of views may share a storage, and must not multiply the reading.
    budget = 2 * sum(s.size_bytes for _, d in save.described for s in d.storages)
    for member, tensor, peak in large:
        if tensor not in model or not samples.can_take(tensor) or tensor.elements > budget:
            continue
        sample = np.abs(samples.take(save, tensor))
        if peak < min(HUGE, _GAP * float(np.median(sample))):
            continue
        budget -= tensor.elements
        if message := _explain(tensor, _largest(save, tensor)):
            yield replace(finding("outlier", message, tensor=tensor.name), file=member.path)


def _largest(save: Save, tensor: Tensor) -> NDArray[np.float64]:
    """Return a tensor's largest values by falling magnitude: one more than can be outliers."""
    top = np.empty(0)
    for block in save.arrays.blocks(tensor, _BLOCK_ELEMENTS):
        values = arrays.to_numbers(block, tensor.dtype)
        if len(top) > _MOST_OUTLIERS:
            values = values[np.abs(values) > abs(top[-1])]
        values = np.concatenate([top, values])
        top = values[np.argsort(-np.abs(values))[: _MOST_OUTLIERS + 1]]
    return top


def _explain(tensor: Tensor, top: NDArray[np.float64]) -> str | None:
    sizes, is_weight = np.abs(top), roles.is_weight(tensor)
    if not is_weight and _is_sentinel(float(top[0]), tensor.dtype):
        return None
    what = f"Tensor '{tensor.name}' holds"
    gaps = (sizes[:-1] >= _LEAST_OUTLIER) & (sizes[:-1] / _GAP >= sizes[1:]) & (sizes[1:] > 0)
    # A buffer may be anything, so it takes more than a gap.
    if roles.is_learned(tensor) or sizes[0] >= HUGE:
        for count in (np.flatnonzero(gaps) + 1)[::-1].tolist():
            if count <= tensor.elements // 8:
                return (
                    f"{what} {plural(count, 'value')} far beyond the rest: "
                    f"{listing([f'{value:.3g}' for value in top[:count]], 3)}. The other "
                    f"{tensor.elements - count:,} reach only {sizes[count]:.3g}."
                )
    if sizes[0] >= HUGE and roles.is_learned(tensor):
        return f"{what} values as large as {top[0]:.3g}, where weights stay below {HUGE:.0e}."
    return None


def _is_sentinel(value: float, dtype: str) -> bool:
    """Whether a value is one that masks hold.

    A mask holds a power of ten or the end of a type's range, rounded to its own type.
    """
    size, ends = abs(value), (65504, 2.0**31, 2.0**32, 2.0**127, 2.0**128, np.finfo(float).max)
    if not size:
        return True
    rounding = 2.0 ** (-7 if dtypes.lookup(dtype).bits == 16 else -20)
    return any(abs(size / end - 1) < rounding for end in (*ends, 10 ** round(np.log10(size), 0)))


def is_zero(save: Save, tensor: Tensor) -> bool:
    if tensor.storage is None or not 0 < tensor.elements <= tensor.span_elements:
        return False
    first = save.arrays.read(tensor, tensor.offset_bytes, dtypes.lookup(tensor.dtype).size_bytes)
    blocks = save.arrays.blocks(tensor, _BLOCK_ELEMENTS)
    return not any(first) and not any(np.frombuffer(block, np.uint8).any() for block in blocks)


def _zero_scales(save: Save) -> Iterator[Finding]:
    quantized = {
        t.name.rpartition(".")[0]: t
        for t in save.tensors
        if t.dtype not in samples.FLOATS
        and t.name.endswith((".weight", ".qweight", ".weight_packed"))
    }
    for member, description in save.described if quantized else ():
        for scale in description.tensors:
            match = _SCALE.fullmatch(scale.name)
            weight = quantized.get(match[1]) if match else None
            if weight and is_zero(save, scale) and not is_zero(save, weight):
                message = (
                    f"The quantization scales in '{scale.name}' are all zero, so the whole of "
                    f"'{weight.name}' reads as zero."
                )
                hint = "Calibration probably never ran for this layer. Quantize the model again."
                yield finding("outlier", message, hint=hint, file=member.path, tensor=scale.name)
