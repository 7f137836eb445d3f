"""Streaming any saved object into a safetensors file."""

import json
import struct
from typing import IO, Any

from ckptd.formats import dtypes, safetensors
from ckptd.formats.arrays import Arrays
from ckptd.objects.flatten import Weight, flatten
from ckptd.types.errors import CkptdError, NoMatch

_CODES = {name: code for code, name in safetensors.DTYPES.items()} | {"float4_e2m1fn_x2": "F4"}


def write(
    file: IO[bytes],
    root: Any,
    arrays: Arrays,
    dtype: str | None,
    metadata: dict[str, str],
    lone_key: str,
) -> dict[str, str]:
    """Write the object's tensors under dotted keys. Returns what was left out, by name.

    Tensors that shared memory each get a copy.
    """
    flat = flatten(root, lone_key)
    weights = {
        key: Weight(array.dtype, array.shape, (array,)).cast(dtype, flat.names[key])
        for key, array in flat.arrays.items()
    }
    left_out = write_weights(file, weights, arrays, metadata)
    return flat.left_out | {flat.names[key]: what for key, what in left_out.items()}


def write_weights(
    file: IO[bytes], weights: dict[str, Weight], arrays: Arrays, metadata: dict[str, str]
) -> dict[str, str]:
    """Write these weights. Returns what was left out, by key."""
    left_out, widths = {}, {}
    for key, weight in weights.items():
        if weight.dtype not in _CODES:
            left_out[key] = f"a {weight.dtype} tensor"
        elif key == "__metadata__" or key.encode(errors="replace").decode() != key:
            left_out[key] = "a tensor whose key is not allowed"
        else:
            widths[key] = dtypes.lookup(weight.dtype).size_bytes
    if not widths:
        raise NoMatch("There is no tensor here that safetensors can hold.")
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    in_order, at = sorted(widths, key=lambda key: -widths[key]), 0  # so that each is aligned
    for key in in_order:
        weight = weights[key]
        shape, end = list(weight.shape), at + weight.size_bytes
        if weight.dtype == "float4_e2m1fn_x2":
            shape[-1:] = [2 * size for size in shape[-1:] or [1]]
        header[key] = {"dtype": _CODES[weight.dtype], "shape": shape, "data_offsets": [at, end]}
        at = end
    raw = json.dumps(header, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    if len(raw) > safetensors.LARGEST_HEADER_BYTES:
        raise CkptdError("These tensors are too many for a safetensors header. Use --select.")
    file.write(struct.pack("<Q", len(raw)) + raw)
    for key in in_order:
        file.writelines(weights[key].blocks(arrays))
    return left_out
