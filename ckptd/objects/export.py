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
    """Write a selected object in a format. Returns what that cannot hold, by name.

    `root` is what `select` picked.
    """
    if to == "torch":
        return to_torch.write(file, root, arrays, dtype)
    return to_safetensors.write(file, root, arrays, dtype, metadata, selection.last_key(select))
