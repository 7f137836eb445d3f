"""transformers' own conversions between the names that it saves and those of a live model.

Mixtral saves each expert apart and runs them fused; LLaVA moves whole prefixes. The library
converts a whole state dict at once. Here its rules first run on meta tensors, which gives every
name and shape before a byte is read, and then on one group at a time, such as a layer's experts.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ckptd.models.weights import unwrapped
from ckptd.objects import build
from ckptd.types.errors import Mismatch
from ckptd.types.text import listing, shorten

State = dict[str, Any]  # tensors by key


@dataclass
class Group:
    """Tensors that are joined, split or permuted together."""

    sources: list[str]
    convert: Callable[[State], State]
    results: State  # on the meta device


@dataclass
class Conversion:
    """The renamings and group conversions that turn one set of names into the other."""

    renamed: dict[str, str] = field(default_factory=dict)  # the old key, by the new
    groups: list[Group] = field(default_factory=list)

    def results(self, state: State) -> State:
        """Return what the conversion makes of these meta tensors."""
        found = {new: state[old] for new, old in self.renamed.items()}
        return found | {key: t for group in self.groups for key, t in group.results.items()}

    def add_group(
        self, state: State, sources: list[str], convert: Callable[[State], State]
    ) -> None:
        try:
            results = convert({key: state[key] for key in sources})
        except (RuntimeError, ValueError, LookupError) as error:
            why = shorten(str(error).partition("\n")[0])
            raise Mismatch(f"The library cannot convert {listing(sources, 2)}: {why}") from None
        self.groups.append(Group(sources, convert, results))


def meta(dtype: str, shape: tuple[int, ...]) -> Any:
    return torch.empty(shape, dtype=build.torch_dtype(dtype), device="meta")


def to_live(model: Any, live: Collection[str], saved: State, *, is_published: bool) -> Conversion:
    """Work out how `from_pretrained` would convert the saved keys to the live model's.

    A key that the model has no place for keeps its name.

    A few rules change a tensor and keep its name. They apply only if the save `is_published`, or
    other names in it show that it is.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _sorted_rules(get_model_conversion_mapping(model))
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix, names = model.base_model_prefix, dict.fromkeys(live, True)
    keys = sorted(saved, key=dot_natural_key)
    plain = {key: rename_source_key(unwrapped(key), [], [], prefix, names)[0] for key in keys}
    ruled = {
        key: rename_source_key(unwrapped(key), renamings, converters, prefix, names) for key in keys
    }
    is_published |= any(plain[key] not in names and ruled[key][0] in names for key in keys)

    conversion, groups = Conversion(), defaultdict[str, dict[str, str]](dict)
    for key, (new, pattern) in ruled.items():
        if new not in names or not is_published:
            new, pattern = plain[key], None
        if pattern is not None:
            groups[new][key] = pattern
        elif (other := conversion.renamed.setdefault(new, key)) != key:
            raise Mismatch(f"Both {other} and {key} would be the model's {new}.")

    def convert(name: str, patterns: dict[str, str], state: State) -> State:
        rule = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
        for key, pattern in patterns.items():
            rule.add_tensor(name, key, pattern, state.pop(key))
        results = rule.convert(name, model=model, config=model.config)
        return {key: t[0] if isinstance(t, list) else t for key, t in results.items()}

    for name, patterns in groups.items():
        conversion.add_group(saved, list(patterns), partial(convert, name, patterns))
    return conversion


def to_published(model: Any, state: State) -> Conversion:
    """Work out how `save_pretrained` would convert live keys, by `choose_rules`' rules."""
    from transformers.core_model_loading import rename_source_key, revert_weight_conversion

    rules = [rule.reverse_transform() for rule in reversed(model._weight_conversions)]
    _, converters = _sorted_rules(rules)
    groups, alone = defaultdict(list), {}
    for key in state:
        name, pattern = rename_source_key(key, [], converters)
        if pattern is None:
            alone[key] = SimpleNamespace(key=key)  # a renaming passes any object through
        else:
            groups[name].append(key)
    revert = partial(revert_weight_conversion, model)
    conversion = Conversion({new: old.key for new, old in revert(alone).items()})
    for sources in groups.values():
        conversion.add_group(state, sources, revert)
    return conversion


def choose_rules(model: Any, published: Iterable[str]) -> None:
    """Give a new model the rules for saving that it would have if loaded from these keys.

    With no keys, it saves as a new model does.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, dot_natural_key, rename_source_key

    keys = sorted(published, key=dot_natural_key)
    rules = get_model_conversion_mapping(model, add_legacy=False)
    renamings, converters = _sorted_rules(rules)
    for key in keys:
        rename_source_key(key, renamings, converters)
    model._weight_conversions = [
        rule for rule in rules if (rule.was_used() if keys else not isinstance(rule, PrefixChange))
    ]


def not_excused(
    model: Any, missing: Iterable[str], unexpected: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Drop the keys that `from_pretrained` passes over in silence, such as old buffers."""
    keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(keys)
    return sorted(keys.missing_keys), sorted(keys.unexpected_keys)


def _sorted_rules(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    return (
        [rule for rule in rules if isinstance(rule, WeightRenaming)],
        [rule for rule in rules if isinstance(rule, WeightConverter)],
    )
