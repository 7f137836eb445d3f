"""Fitting a save's weights to the model that a config describes, under their published names.

The model is built on the meta device, so it costs no memory. Only classes that come with
transformers are used: code that a config names never runs.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ckptd.formats.arrays import BLOCK_BYTES, Arrays
from ckptd.models import configs, conversions, locating
from ckptd.models.conversions import Group, State
from ckptd.objects import build
from ckptd.objects.flatten import Weight
from ckptd.types.errors import CkptdError, Mismatch
from ckptd.types.text import listing, shorten

# What a model may be for, if its config does not say.
_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")


@dataclass
class Fit:
    """A whole model's weights under their published names, and what was left out."""

    architecture: str = ""
    weights: dict[str, Weight] = field(default_factory=dict)
    tied: list[tuple[str, Weight, Weight]] = field(default_factory=list)  # which must be equal
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def classes_for(config: dict[str, Any]) -> list[Any]:
    """Return the classes that a config may be for; none if transformers does not know it."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        return []
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS] + ["MODEL_MAPPING_NAMES"]
    names = config.get("architectures") or [getattr(modeling_auto, t).get(kind) for t in tables]
    found = (getattr(transformers, str(n).removeprefix("FSDP"), None) for n in dict.fromkeys(names))
    return [c for c in found if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)]


def fit(
    config: dict[str, Any],
    stored: dict[str, Weight],
    base_names: Collection[str],
    *,
    is_published: bool,
    dtype: str | None,
) -> Fit | None:
    """Name the stored weights as the config's model publishes them, or raise `Mismatch`.

    Returns None if transformers has no such model, or cannot build one that is published already.

    `base_names` are the keys of the model that training began with, if they are known.
    """
    fits, failures = [], []
    for kind in classes_for(config):
        try:
            model = _built(kind, config)
        except Exception as error:  # a config may be odd in any way, or need another library
            if is_published:
                return None
            why = shorten(" ".join(str(error).split()))
            raise CkptdError(f"transformers cannot build this {kind.__name__}: {why}") from None
        try:
            fits.append(_MetaModel(model, base_names).fit(stored, is_published, dtype))
        except Mismatch as error:
            failures.append(error)
    # Without this, a causal model that lacks its head would pass for the base model.
    if failures and not any(each.left_out == [] and _has_head(each) for each in fits):
        raise failures[0]
    return min(fits, key=lambda each: len(each.left_out), default=None)


def _built(kind: Any, config: dict[str, Any]) -> Any:
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
        configs.as_arguments(config)
    )
    with torch.device("meta"):
        return kind._from_config(parsed, attn_implementation="eager", dtype=None)


def _has_head(each: Fit) -> bool:
    return each.architecture not in modeling_auto.MODEL_MAPPING_NAMES.values()


class _MetaModel:
    """A model on the meta device, and its keys both live and as they are published."""

    def __init__(self, model: Any, base_names: Collection[str]) -> None:
        self._model, self._name = model, type(model).__name__
        conversions.choose_rules(self._model, base_names)
        self._live: State = self._model.state_dict(keep_vars=True)
        published = conversions.to_published(self._model, self._live).results(self._live)
        self._published = {*published, *base_names}

    def fit(self, stored: dict[str, Weight], is_published: bool, dtype: str | None) -> Fit:
        found = locating.find(
            stored, {*self._live, *self._published}, self._model.base_model_prefix
        )
        result = Fit(self._name, notes=found.notes)
        weights = self._once_each(found.weights, result)
        only_live = weights.keys() & self._live.keys() - self._published
        has_old_names = bool(weights.keys() & self._published - self._live.keys())
        is_reverted = has_old_names or (is_published and not only_live)
        due = [k for k in weights if k in (only_live if is_reverted else self._live)]
        result.weights = self._reverted({key: weights.pop(key) for key in due}) | weights
        self._require_whole(result, keep_strays=is_published)
        if dtype:
            wide = self._model._get_dtype_plan(build.torch_dtype(dtype))  # such as a router's bias
            result.weights = {
                key: weight.cast("float32" if any(re.search(p, key) for p in wide) else dtype, key)
                for key, weight in result.weights.items()
            }
        return result

    def _once_each(self, weights: dict[str, Weight], result: Fit) -> dict[str, Weight]:
        """Keep one name of each tied weight: the one that the others are tied to."""
        for alias, name in self._model.all_tied_weights_keys.items():
            if alias in weights and name in weights:
                result.tied.append((f"{alias} to {name}", weights.pop(alias), weights[name]))
            elif alias in weights and not weights.keys() & self._published - self._live.keys():
                weights[name] = weights.pop(alias)
        return weights

    def _reverted(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        conversion = conversions.to_published(self._model, _on_meta(weights))
        reverted = {new: weights[old] for new, old in conversion.renamed.items()}
        converter = _Converter(weights)
        for group in conversion.groups:
            sources = tuple(array for key in group.sources for array in weights[key].sources)
            for key, tensor in group.results.items():
                dtype = str(tensor.dtype).removeprefix("torch.")
                compute = partial(converter.blocks, group, key)
                reverted[key] = Weight(dtype, tuple(tensor.shape), sources, compute)
                sources = ()  # one result answers for them all
        return reverted

    def _require_whole(self, result: Fit, *, keep_strays: bool) -> None:
        """Raise `Mismatch` unless the weights make the whole model, and leave out strays.

        `from_pretrained` would fill a gap with random numbers, and only print a warning.
        """
        saved, live = _on_meta(result.weights), self._live
        given = conversions.to_live(self._model, live, saved, is_published=True).results(saved)
        names = defaultdict(list)
        for key, tensor in live.items():
            names[id(tensor)].append(key)
        absent = [keys[0] for keys in names.values() if not given.keys() & keys]
        missing, strays = conversions.not_excused(self._model, absent, given.keys() - live.keys())
        problems = [
            f"{key} is {list(tensor.shape)} in the save and {list(live[key].shape)} by the config"
            for key, tensor in given.items()
            if key in live and tensor.shape != live[key].shape
        ]
        problems = [listing(problems, 2)] if problems else []
        if missing:
            problems.append(f"the save lacks {listing(missing, 3)}")
        strays = [] if keep_strays else strays  # engines use some, such as layers that draft
        modules, patterns = {_first(k) for k in live}, {_numberless(k) for k in self._published}
        if inner := [
            key for key in strays if _numberless(key) in patterns or _first(key) in modules
        ]:
            problems.append(f"the config has no place for {listing(inner, 3)}")
        if problems:
            advice = " Merge its adapter first." if any(".lora_" in key for key in strays) else ""
            raise Mismatch(
                f"config_mismatch: The weights do not make a {self._name}: "
                f"{'; '.join(problems)}.{advice}"
            )
        result.left_out = [key for key in strays if key in result.weights]
        for key in result.left_out:
            del result.weights[key]


class _Converter:
    """Converts a group of weights when a result is needed, and holds the other results.

    One thread uses it.
    """

    def __init__(self, weights: dict[str, Weight]) -> None:
        self._weights = weights
        self._results: State = {}

    def blocks(self, group: Group, key: str, arrays: Arrays) -> Iterator[bytes]:
        if key not in self._results:
            self._results.clear()
            self._results = group.convert(
                {k: _read(self._weights[k], arrays) for k in group.sources}
            )
        return blocks_of(self._results.pop(key))


def blocks_of(tensor: Any) -> Iterator[bytes]:
    data = tensor.contiguous().reshape(-1).view(torch.uint8)
    return (block.numpy().tobytes() for block in data.split(BLOCK_BYTES))


def _read(weight: Weight, arrays: Arrays) -> Any:
    buffer = build.from_blocks(weight.size_bytes, weight.blocks(arrays))
    return buffer.view(build.torch_dtype(weight.dtype)).reshape(weight.shape)


def _on_meta(weights: dict[str, Weight]) -> State:
    return {key: conversions.meta(weight.dtype, weight.shape) for key, weight in weights.items()}


def _first(key: str) -> str:
    return key.partition(".")[0]


def _numberless(key: str) -> str:
    return re.sub(r"\.\d+\.", "..", key)
