"""Streaming any saved object into a safetensors file."""

from typing import IO, Any

from ckptd.formats import safetensors
from ckptd.formats.arrays import Arrays
from ckptd.objects.flatten import Weight, extras, flatten, never_cast, place_of, require_no_loss
from ckptd.types.errors import NoMatch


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
    weights, spared = {}, never_cast(root) if dtype else ()
    for key, array in flat.arrays.items():
        name, weight = flat.names[key], Weight(array.dtype, array.shape, (array,))
        if what := unfit(key, weight):
            lost[name] = what
        else:
            is_packed = name in packed or name.rpartition("/")[0] in packed
            weights[key] = weight.cast(
                None if is_packed or place_of(array) in spared else dtype, name
            )
    if not lossy:
        require_no_loss(lost, "safetensors", " A torch file can.")
    write_weights(file, weights, arrays, metadata)
    return flat.left_out | lost


def unfit(key: str, weight: Weight) -> str | None:
    """Say what a weight is, if safetensors cannot hold it."""
    if not safetensors.can_hold(dtype=weight.dtype):
        return f"a {weight.dtype} tensor"
    if not safetensors.can_hold(key):
        return "a tensor whose key is not allowed"
    return None


def write_weights(
    file: IO[bytes], weights: dict[str, Weight], arrays: Arrays, metadata: dict[str, str]
) -> None:
    """Write these weights, of which none is `unfit`."""
    if not weights:
        raise NoMatch("There is no tensor here that safetensors can hold.")
    forms = {key: (weight.dtype, weight.shape) for key, weight in weights.items()}
    header, starts = safetensors.header_of(forms, metadata)
    file.write(header)
    for key in starts:
        file.writelines(weights[key].blocks(arrays))
