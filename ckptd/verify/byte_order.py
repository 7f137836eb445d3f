"""Telling, from its numbers, that a file which does not state its byte order is big-endian.

Trained weights keep to a narrow range of magnitudes. Read backwards, their low bits become their
exponents, and scatter over the whole range.
"""

import numpy as np

from ckptd.formats import arrays, content, dtypes
from ckptd.formats.description import Description
from ckptd.formats.reader import Reader
from ckptd.types.findings import finding
from ckptd.types.report import Finding

_SAMPLES = 1024  # from each storage
_MOST_STORAGES = 512
_FEWEST_ODD, _ODD_FRACTION = 8, 0.25
_USUAL_RANGE = 2.0**-40, 2.0**40
_USUAL_HALF_RANGE = 0, 128  # all of float16 lies within the usual range


def findings(reader: Reader, description: Description) -> list[Finding]:
    floats = [
        (s, t)
        for s in description.storages
        for t in s.tensors[:1]
        if s.offset is not None and dtypes.lookup(t.dtype).floats
    ]
    samples: dict[str, list[bytes]] = {}
    for storage, tensor in floats[:: 1 + len(floats) // _MOST_STORAGES]:
        dtype = dtypes.lookup(tensor.dtype)
        if dtype.word_bytes > 1 and storage.packed_bytes is None:
            size = min(tensor.span_elements, _SAMPLES) * dtype.size_bytes
            data = reader.read((storage.offset or 0) + tensor.offset_bytes, size)
            data = data[: len(data) - len(data) % dtype.size_bytes]  # the file may be cut
            samples.setdefault(tensor.dtype, []).append(
                bytes(content.swapped(data, dtype.word_bytes)) if description.big_endian else data
            )

    total = odd = odd_if_swapped = 0
    for name, parts in samples.items():
        data, width = b"".join(parts), dtypes.lookup(name).word_bytes
        total += len(data) // width
        odd += _count_odd(data, name)
        odd_if_swapped += _count_odd(bytes(content.swapped(data, width)), name)
    if odd < max(_FEWEST_ODD, _ODD_FRACTION * total) or odd_if_swapped > odd / 2:
        return []
    message = (
        f"{odd:,} of {total:,} sampled numbers are NaN or absurd, but only {odd_if_swapped:,} "
        "with their bytes reversed."
    )
    hint = "Convert it without --byteorder." if description.big_endian else None
    return [finding("byte_order", message, hint=hint)]


def _count_odd(data: bytes, dtype: str) -> int:
    values = arrays.to_numbers(data, dtype)
    assert values is not None
    is_half = dtype in ("float16", "complex32")
    if is_half and not np.isnan(values).any():  # one in 32 would be
        return 0
    low, high = _USUAL_HALF_RANGE if is_half else _USUAL_RANGE
    sizes = np.abs(values[~np.isinf(values)])  # masks hold infinities
    return int((~((sizes == 0) | ((sizes >= low) & (sizes <= high)))).sum())
