"""What the config of a PEFT adapter implies about the names and shapes of its weights."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ckptd.types.text import listing
from ckptd.verify.model_rules import LAYER, Fault, Shapes, wrapped

_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.[^.]+)?\.weight")
_QUERY = re.compile(r".*\.(q_proj|query|c_attn|qkv_proj|query_key_value)")


def faults(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    if type(config.get("peft_type")) is not str:
        return
    if fault := wrapped(shapes):
        yield fault
    elif config["peft_type"] == "LORA":
        yield from _lora(config, shapes)


def _lora(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    factors = list(filter(None, map(_FACTOR.fullmatch, shapes)))
    if not any("lora_" in key for key in shapes):
        keys = list(shapes)
        yield keys[0], f"The config is for LoRA, but no weight is: there are {listing(keys, 3)}."
    if factors and all(match[3] for match in factors):
        yield (
            factors[0][0],
            (
                f"The weights still have the adapter's name in theirs, as {factors[0][0]} does, so "
                "PEFT will not find them. They came from state_dict(), not from save_pretrained()."
            ),
        )
        return
    modules = {match[1] for match in factors if not match[3]}
    for module in sorted(modules):
        yield from _pair(config, shapes, module)
    is_everywhere = not (config.get("layers_to_transform") or config.get("exclude_modules"))
    targets = config.get("target_modules")
    if is_everywhere and type(targets) is list and not re.search(r"\.\d", str(targets)):
        yield from _gap(modules)


def _pair(config: dict[str, Any], shapes: Shapes, module: str) -> Iterator[Fault]:
    down, up = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
    if absent := [key for key in (down, up) if key not in shapes]:
        yield absent[0], f"The weights lack {absent[0]}, though they have the other of its pair."
        return
    if config.get("use_dora") is True and not any(
        f"{module}.lora_magnitude_vector{tail}" in shapes for tail in ("", ".weight")
    ):
        yield down, f"The config has use_dora = true, but {module} has no magnitude vector."
    rank = config.get("r")
    has_one_rank = not (config.get("rank_pattern") or config.get("target_parameters"))
    if type(rank) is int and has_one_rank and shapes[down][:1] != (rank,):
        yield down, f"The config has r = {rank}, but {down} has shape {list(shapes[down])}."


def _gap(modules: set[str]) -> Iterator[Fault]:
    """Report a stack in which exactly one layer lacks its adapter.

    More gaps prove nothing, since a hybrid model has many layers without attention.
    """
    stacks: dict[str, set[int]] = defaultdict(set)
    attending = set()
    for match in filter(None, map(LAYER.fullmatch, modules)):
        stacks[match[1]].add(int(match[2]))
        if _QUERY.fullmatch(match[0]):
            attending.add(match[1])
    for stack in sorted(attending):
        held = stacks[stack]
        if len(held) > 2 and 0 in held and max(held) == len(held):
            key = f"{stack}.{min(set(range(len(held))) - held)}"
            yield key, f"The config adapts every layer, but the weights lack {key}."
