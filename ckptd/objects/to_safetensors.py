"""Streaming any saved object into a safetensors file."""

import json
import struct
from typing import IO, Any

from ckptd.formats import dtypes, safetensors
from ckptd.formats.arrays import Arrays
from ckptd.objects.flatten import Weight, extras, flatten, require_no_loss
from ckptd.types.errors import CkptdError, NoMatch

_CODES = {name: code for code, name in safetensors.DTYPES.items()} | {"float4_e2m1fn_x2": "F4"}


def write(
    file: IO[bytes],
    root: Any,
    arrays: Arrays,
    dtype: str | None,
    metadata: dict[str, str],
    lone_key: str,
    *,
    lossy: bool,
) -> dict[str, str]:
    """Write the object's tensors under dotted keys. Returns what was left out, by name.

    That is only plain values, unless it may be lossy. Tensors that shared memory each get a copy.
    """
    flat, found = flatten(root, lone_key), list(extras(root))
    lost = {extra.name: extra.what for extra in found if not extra.is_array}
    packed = {name for extra in found if extra.is_packed for name in (extra.name, extra.owner)}
    weights = {}
    for key, array in flat.arrays.items():
        name, weight = flat.names[key], Weight(array.dtype, array.shape, (array,))
        if what := unfit(key, weight):
            lost[name] = what
        else:
            is_packed = name in packed or name.rpartition("/")[0] in packed
            weights[key] = weight.cast(None if is_packed else dtype, name)
    if not lossy:
        require_no_loss(lost, "safetensors", " A torch file can.")
    write_weights(file, weights, arrays, metadata)
    return flat.left_out | lost


def unfit(key: str, weight: Weight) -> str | None:
    """Say what a weight is, if safetensors cannot hold it."""
    if weight.dtype not in _CODES:
        return f"a {weight.dtype} tensor"
    if key == "__metadata__" or key.encode(errors="replace").decode() != key:
        return "a tensor whose key is not allowed"
    return None


def write_weights(
    file: IO[bytes], weights: dict[str, Weight], arrays: Arrays, metadata: dict[str, str]
) -> None:
    """Write these weights, of which none is `unfit`."""
    if not weights:
        raise NoMatch("There is no tensor here that safetensors can hold.")
    widths = {key: dtypes.lookup(weight.dtype).size_bytes for key, weight in weights.items()}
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
