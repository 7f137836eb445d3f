"""Writing a part of a saved object as one file."""

import re
from collections.abc import Callable, Iterable
from typing import IO, Any

from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.pickles import tree
from ckptd.objects import casting, selection, to_safetensors, to_torch
from ckptd.objects.options import Options
from ckptd.system import optional
from ckptd.types.text import listing

_HEAD = re.compile(r"(\w*head|embed_out|score|classifier|cls)[./]")


def write(
    file: IO[bytes], root: Any, arrays: Arrays, options: Options, metadata: dict[str, str]
) -> dict[str, str]:
    """Write what `options.select` has picked. Returns what the format cannot hold, by name."""
    if options.to == "torch":
        return to_torch.write(file, root, arrays, options.dtype)
    lone_key = selection.last_key(options.select)
    return to_safetensors.write(file, root, arrays, options.dtype, metadata, lone_key)


def require_cast(arrays: Iterable[Array], dtype: str | None) -> None:
    """Raise if any of the arrays would be cast, and torch is not there to do it."""
    if any(casting.target_of(array.dtype, dtype) != array.dtype for array in arrays):
        optional.require("--dtype", "torch")


def selection_notes(select: str | None, node_at: Callable[[str], Any]) -> list[str]:
    """Warn of a `--select model` that leaves the head behind, whose key lacks that prefix.

    `node_at` gives what another selection would pick.
    """
    parent, _, step = (select or "").strip("/").rpartition("/")
    if not step:
        return []
    names = [name for name, *_ in tree.walk(node_at(parent))]
    is_a_prefix = any(name.startswith(f"{step}.") for name in names)
    others = [name for name in names if not f"{name}/".startswith((f"{step}.", f"{step}/"))]
    left = list(filter(_HEAD.match, others)) if is_a_prefix or step == "model" else []
    if is_a_prefix and step == "model":
        left += [name for name in others if "/" not in name and not _HEAD.match(name)]
    if not left:
        return []
    whole = f"--select {parent}" if parent else "no --select"
    return [f"--select {select} leaves {listing(left)} behind. For the whole model, use {whole}."]
