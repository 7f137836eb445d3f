"""Streaming any saved object into a safetensors file."""

import json
import struct
from typing import IO, Any

from ckptd.formats import dtypes, safetensors
from ckptd.formats.arrays import Arrays
from ckptd.objects import casting
from ckptd.objects.flatten import flatten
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
    for key, array in list(flat.arrays.items()):
        is_text = key.encode(errors="replace").decode() == key
        if array.dtype not in _CODES or key == "__metadata__" or not is_text:
            flat.left_out[flat.names[key]] = (
                f"a {array.dtype} tensor"
                if array.dtype not in _CODES
                else "a tensor whose key is not allowed"
            )
            del flat.arrays[key]
    if not flat.arrays:
        raise NoMatch("There is no tensor here that safetensors can hold.")

    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    targets = {key: casting.target_of(array.dtype, dtype) for key, array in flat.arrays.items()}
    widths = {key: dtypes.lookup(target).size_bytes for key, target in targets.items()}
    in_order, at = sorted(flat.arrays, key=lambda key: -widths[key]), 0  # so that each is aligned
    for key in in_order:
        array = flat.arrays[key]
        shape, end = list(array.shape), at + array.elements * widths[key]
        if array.dtype == "float4_e2m1fn_x2":
            shape[-1:] = [2 * size for size in shape[-1:] or [1]]
        header[key] = {"dtype": _CODES[targets[key]], "shape": shape, "data_offsets": [at, end]}
        at = end
    raw = json.dumps(header, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    if len(raw) > safetensors.LARGEST_HEADER_BYTES:
        raise CkptdError("These tensors are too many for a safetensors header. Use --select.")
    file.write(struct.pack("<Q", len(raw)) + raw)
    for key in in_order:
        array, target = flat.arrays[key], targets[key]
        file.writelines(casting.cast(arrays.blocks(array), array.dtype, target, flat.names[key]))
    return flat.left_out
