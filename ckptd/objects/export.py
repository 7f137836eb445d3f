"""Writing a part of a saved object as one file."""

from collections.abc import Iterable
from typing import IO, Any

from ckptd.formats.arrays import Array, Arrays
from ckptd.objects import casting, selection, to_safetensors, to_torch
from ckptd.objects.options import Options
from ckptd.system import optional


def write(
    file: IO[bytes], root: Any, arrays: Arrays, options: Options, metadata: dict[str, str]
) -> dict[str, str]:
    """Write what `options.select` has picked. Returns what the format cannot hold, by name."""
    if options.to == "torch":
        return to_torch.write(file, root, arrays, options.dtype, lossy=options.lossy)
    lone_key = selection.last_key(options.select)
    return to_safetensors.write(
        file, root, arrays, options.dtype, metadata, lone_key, lossy=options.lossy
    )


def require_cast(arrays: Iterable[Array], dtype: str | None) -> None:
    """Raise if any of the arrays would be cast, and torch is not there to do it."""
    if any(casting.target_of(array.dtype, dtype) != array.dtype for array in arrays):
        optional.require("--dtype", "torch")
