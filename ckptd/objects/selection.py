"""Picking a part of a saved object."""

from collections.abc import Iterator
from typing import Any

from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Mapping
from ckptd.objects import values
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.text import listing


def select(root: Any, key: str | None) -> Any:
    """The node that a prefix of tensor names leads to. Its last step may be a dotted prefix too."""
    node, steps = root, key.removesuffix("/").split("/") if key else []
    for depth, step in enumerate(steps):
        below = tree.entries(node)
        exact = [child for name, child in below if name == step]
        dotted = [(name, child) for name, child in below if name and name.startswith(f"{step}.")]
        if len(exact) > 1:
            raise CkptdError(
                f"Several keys are spelt '{step}', so '{key}' cannot choose between them."
            )
        if exact:
            node = exact[0]
        elif dotted:
            pairs = ((tree.unescape_key(name[len(step) + 1 :]), child) for name, child in dotted)
            node = Mapping.of(pairs)
        elif step or depth:  # else it is the slash that starts a JSON Pointer
            where = f"'{'/'.join(steps[:depth])}'" if depth else "The top"
            keys = listing([name or "" for name, _ in below], 12) or "nothing"
            raise NoMatch(f"There is no '{key}' in the checkpoint. {where} holds {keys}.")
    return node


def walk(root: Any, key: str | None) -> Iterator[tree.Visit]:
    """Yield every node of the selected part, under the name that it has in the whole object."""
    above = (key or "").strip("/")
    for name, node, arrays, in_optimizer in tree.walk(select(root, key), is_value=values.is_value):
        yield "/".join(filter(None, (above, name))), node, arrays, in_optimizer


def last_key(key: str | None) -> str:
    """What a tensor is called if it is all that was selected."""
    return tree.unescape_key((key or "").rstrip("/").rpartition("/")[2]) or "tensor"
