"""Picking a part of a saved object."""

import re
from collections.abc import Iterator
from typing import Any

from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Mapping
from ckptd.objects import values
from ckptd.types.errors import CkptdError, Mismatch, NoMatch
from ckptd.types.text import listing

# A dict of such a name may as well hold results, so it is a head only if it has weights.
_HEAD = re.compile(r"lm_head/|((\w*_)?head|embed_out|score|classifier|cls)(\.|/.*(weight|bias))")
_WEIGHT = re.compile(r"[^/]*(weight|bias)(_[gv]|_orig|_packed|_[ih]h\w*|\.original\d?)?")
# What a trainer keeps beside a model.
_BESIDE = re.compile(
    r"(\w*_)?(ema|swa|ref|reference|teacher|critic|reward|v|value|optim\w*|loss\w*|criteri\w+"
    r"|metrics?)[_./]|(pos|class|label|sample)_weight"
)
_PART = re.compile(r"\w*(encoder|decoder|backbone|trunk|features)")  # nobody takes it for the whole
_MODULE_VERSION = re.compile(r"(.*/)?_metadata/[^/]*/version")


def select(root: Any, key: str | None) -> Any:
    """The node that a prefix of tensor names leads to.

    Its last step may be a dotted prefix too, with or without the dot.
    """
    node, steps = root, key.removesuffix("/").split("/") if key else []
    for depth, step in enumerate(steps):
        below = tree.entries(node)
        if all(name != step for name, _ in below):
            step = step.removesuffix(".") or step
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


def left_behind(root: Any, key: str | None) -> list[str]:
    """The tensors of a model that a selection misses, though it sounds like the whole model.

    `model` does so where the keys are `model.norm.weight` and `lm_head.weight`. So does a
    prefix that has all of a language model but its head, such as `transformer`.
    """
    parent, _, last = (key or "").strip("/").rpartition("/")
    step = last.rpartition(".")[2]
    if not step or _PART.fullmatch(step):
        return []
    above, visits = last.removesuffix(step), tree.walk(select(root, parent))
    names = [name.removeprefix(above) for name, *_ in visits if name.startswith(above)]
    is_dotted = any(name.startswith(f"{step}.") for name in names)
    others = [
        name
        for name in names
        if not (f"{name}/".startswith((f"{step}.", f"{step}/")) or _BESIDE.match(name))
    ]
    heads = list(filter(_HEAD.match, others))
    weights = list(filter(_WEIGHT.fullmatch, others)) if is_dotted else []
    if step == "model":
        return list(dict.fromkeys(heads + weights))
    is_backbone = is_dotted and set(weights) <= set(heads) and not _HEAD.match(f"{step}.")
    return [name for name in heads if is_backbone and name.startswith(("lm_head.", "embed_out."))]


def require_whole(key: str | None, left: list[str], *, lossy: bool) -> None:
    """Raise if a selection has left these behind, unless that is allowed."""
    if left and not lossy:
        key = (key or "").strip("/")
        parent = re.sub(r"[./]?[^./]*$", "", key)
        whole = f"select `{parent}`" if parent else "select nothing"
        raise Mismatch(
            f"Selecting `{key}` leaves {listing(left)} behind. For the whole model, {whole}. "
            f"`{key}.` selects the backbone alone."
        )


def whole(root: Any, key: str | None, *, lossy: bool) -> Any:
    """Select, but refuse to part a model from its head."""
    node = select(root, key)
    require_whole(key, left_behind(root, key), lossy=lossy)
    return node


def walk(root: Any, key: str | None) -> Iterator[tree.Visit]:
    """Yield the nodes of the selected part, under the names that they have in the whole object.

    It passes over the version that `state_dict()` notes for each module, which no user saved.
    """
    above = (key or "").strip("/").removesuffix(".")
    for name, node, arrays, in_optimizer in tree.walk(select(root, key), is_value=values.is_value):
        if not (type(node) is int and _MODULE_VERSION.fullmatch(name)):
            yield "/".join(filter(None, (above, name))), node, arrays, in_optimizer


def last_key(key: str | None) -> str:
    """What a tensor is called if it is all that was selected."""
    return tree.unescape_key((key or "").rstrip("/").rpartition("/")[2]) or "tensor"
