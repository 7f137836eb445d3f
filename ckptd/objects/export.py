"""Writing a part of a saved object as one file."""

from typing import IO, Any

from ckptd.formats.arrays import Arrays
from ckptd.objects import selection, to_safetensors, to_torch


def write(
    file: IO[bytes],
    root: Any,
    arrays: Arrays,
    to: str,
    dtype: str | None,
    metadata: dict[str, str],
    select: str | None,
) -> dict[str, str]:
    """`root` is what `select` picked. Returns what the format cannot hold, by name."""
    if to == "torch":
        return to_torch.write(file, root, arrays, dtype)
    return to_safetensors.write(file, root, arrays, dtype, metadata, selection.last_key(select))
