"""The warning for a `--select model` that leaves the head behind.

Where `model.` is a prefix of keys, the head's key does not have it.
"""

import re
from collections.abc import Callable
from typing import Any

from ckptd.formats.pickles import tree
from ckptd.types.text import listing

_HEAD = re.compile(r"(\w*head|embed_out|score|classifier|cls)[./]")


def notes(select: str | None, node_at: Callable[[str], Any]) -> list[str]:
    """Return the warning, if it applies. `node_at` gives what another selection would pick."""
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
