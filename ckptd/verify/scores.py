"""The losses and metrics that a save states itself."""

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from ckptd.formats.pickles import tensors, tree
from ckptd.layouts.save import Save
from ckptd.types.scores import MOST_SCORES, is_name
from ckptd.verify.sanity import TRAINER_STATE, log_of

_MOST_ENTRIES = 1000  # at the top of a save. One with more is a bare state dict
_METRIC = re.compile(r"loss(?!.?scal)|acc(?!um)|score|reward|metric|error|return", re.I)
_PLAIN_METRIC = re.compile(
    r"(\w+_)?(loss|acc|accuracy|score|reward|metric|error|return|ppl|perplexity|bleu|f1|auc|wer|fid)\d*",
    re.I,
)
# Counters, clocks and settings, by the last word of their names.
_NO_METRIC = re.compile(
    r"(.*[\W_])?((step|epoch|iter|iteration|update|token|sample|second|episode)s?|lr|rate|time"
    r"|runtime|timestamp|version|seed|scale|flos|norm|decay|momentum|seen|size|dropout|eps|epsilon"
    r"|alpha|beta|gamma|tau|temperature)",
    re.I,
)


def stated(save: Save, key: str | None) -> dict[str, float]:
    """`key` is that of --keep-best, which may name a number anywhere in the save."""
    pairs = (*_at_key(save, key), *_monitored(save), *_of_trainer(save), *_at_top(save))
    pairs += tuple(_of_files(save))
    found: dict[str, float] = {}
    for name, node in pairs:
        is_wanted = name not in found and (name == key or is_name(name))
        if is_wanted and (number := _number(save, node)) is not None and math.isfinite(number):
            found[str(name)] = number
    return dict(islice(found.items(), MOST_SCORES))


def _at_key(save: Save, key: str | None) -> list[tuple[str, Any]]:
    """A key is a name as tensors have, whose steps may be globs, or the Trainer's for a metric."""
    if key is None:
        return []
    logged = (entry[key] for entry in (*reversed(log_of(save)), _state(save)) if key in entry)
    return [(key, node) for node in (*_below(save.root, key), *islice(logged, 1))]


def _below(top: Any, key: str) -> list[Any]:
    nodes = [top]
    for step in key.split("/"):
        nodes = [
            child
            for node in nodes
            for name, child in tree.entries(node)
            if name is not None and (name == step or fnmatchcase(name, step))
        ]
    return nodes


def _monitored(save: Save) -> Iterator[tuple[str, Any]]:
    """What each of Lightning's checkpoint callbacks watches, under the name that it was logged."""
    callbacks = dict(tree.entries(save.root, _MOST_ENTRIES)).get("callbacks")
    for _, callback in tree.entries(callbacks, _MOST_ENTRIES):
        state = dict(tree.entries(callback))
        if isinstance(name := state.get("monitor"), str) and not _NO_METRIC.fullmatch(name):
            kept = [path for path, _ in tree.entries(state.get("best_k_models")) if path]
            if not kept or _is_saved_with(save, tree.unescape_key(kept[-1]).rpartition("/")[2]):
                yield str(name), state.get("current_score")


def _is_saved_with(save: Save, leaf: str) -> bool:
    """A callback's `current_score` is of the last file that it kept. Later saves only repeat it."""
    if leaf in save.checkpoint.name.split("/"):
        return True
    top = dict(tree.entries(save.root))
    for word, key in (("step", "global_step"), ("epoch", "epoch")):
        if (found := re.search(rf"(?<![a-z]){word}[=_-]?(\d{{1,18}})", leaf)) and key in top:
            return bool(top[key] == int(found[1]))
    return False


def _state(save: Save) -> dict[str, Any]:
    return (save.json(TRAINER_STATE) if TRAINER_STATE in save.members else None) or {}


def _of_trainer(save: Save) -> Iterator[tuple[str, Any]]:
    """The last training loss, and what was logged at this very step.

    An evaluation at an earlier step was of other weights.
    """
    step = _state(save).get("global_step")
    for entry in reversed(log_of(save)):
        if step is None or entry.get("step", step) == step:
            yield from (pair for pair in entry.items() if _is_metric(*pair))
        elif "loss" in entry:
            yield "loss", entry["loss"]
            return


def _at_top(save: Save) -> Iterator[tuple[str, Any]]:
    """Beside bare weights, a tensor of one element is a weight too."""
    entries = [(name, node) for name, node in tree.entries(save.root, _MOST_ENTRIES) if name]
    is_bare = not any("/" in tensor.name for tensor in islice(save.tensors, _MOST_ENTRIES))
    for name, node in entries if len(entries) < _MOST_ENTRIES else ():
        is_weight = type(node) not in (int, float) and ("." in name or is_bare)
        if _is_metric(name, node) and not is_weight:
            yield name, node


def _of_files(save: Save) -> Iterator[tuple[str, Any]]:
    """The metrics at the top of a directory's files, where all that state one agree.

    A scheduler's or a scaler's file is full of other numbers, so the name must say what it is.
    """
    found: dict[str, set[float | None]] = {}
    for part in save.parts.values():
        files = (each.description.root for each in part.members if each.description)
        for root in (part.root, *files):
            for name, node in tree.entries(root, _MOST_ENTRIES):
                if name and _PLAIN_METRIC.fullmatch(name) and _is_metric(name, node):
                    found.setdefault(name, set()).add(_number(save, node))
    return ((name, values.pop()) for name, values in found.items() if len(values) == 1)


def _is_metric(name: str, node: Any) -> bool:
    """A whole number is more often a size or a count, so its name must say that it is not."""
    if _NO_METRIC.fullmatch(name):
        return name.lower().endswith(("error_rate", "win_rate", "success_rate", "pass_rate"))
    return type(node) is not int or _METRIC.search(name) is not None


def _number(save: Save, node: Any) -> float | None:
    if type(node) is float or (type(node) is int and node.bit_length() < 1000):
        return float(node)
    arrays = tensors.TensorReader().read(node, "") or tensors.from_numpy(node, "")
    return save.arrays.scalar(arrays[0]) if arrays else None
