"""What the config of a PEFT adapter implies about the names and shapes of its weights.

PEFT passes over a name in the config that the base model lacks, and the base is not at hand. So a
module that is promised and absent is a fault only where something shows that the base has it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ckptd.types.text import listing
from ckptd.verify.model_rules import LAYER, Fault, Note, Shapes, projections, wrapped

_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.[^.]+)?\.weight")
_QUERY = re.compile(r".*\.(q_proj|query|c_attn|qkv_proj|query_key_value)")
# A projection, and those that no model has without it.
_IMPLIED = {
    "q_proj": {"k_proj", "v_proj"},
    "k_proj": {"q_proj", "v_proj"},
    "v_proj": {"q_proj", "k_proj"},
    "up_proj": {"gate_proj"},
    "down_proj": {"gate_proj", "up_proj"},
}
_CLASSIFYING = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


def faults(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    if type(config.get("peft_type")) is not str:
        return
    if fault := wrapped(shapes):
        yield fault
        return
    if config["peft_type"] == "LORA":
        yield from _lora(config, shapes)
    yield from _modules_to_save(config, shapes)


def _names(config: dict[str, Any], key: str) -> list[str]:
    """Return the names listed under a key. A pattern gives none, since it could run for ever."""
    names = config.get(key)
    return [name for name in names if type(name) is str] if type(names) is list else []


def _modules_to_save(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    promised, task = _names(config, "modules_to_save"), config.get("task_type")
    whole = [key for key in shapes if "lora_" not in key]
    absent = [name for name in promised if not any(f"{name}." in f"{key}." for key in whole)]
    if task in _CLASSIFYING and absent and absent == promised:
        message = f"The config is for {task}, but the weights have no head: {listing(absent, 3)}."
        yield absent[0], message
        return
    is_like_llama = any(
        re.match(r"base_model\.model\.model\.layers\.\d+\.(self_attn|mlp)", key) for key in shapes
    )
    known = {"embed_tokens", *(["lm_head"] if task == "CAUSAL_LM" else [])} if is_like_llama else ()
    for name in absent:
        message = f"The config has {name} in modules_to_save, but the weights lack it."
        if name in known:
            yield name, message
        elif task not in _CLASSIFYING:  # where PEFT itself lists each name that a head may have
            yield Note(name, f"{message} That is sound if the base has no such module.")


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
    targets = _names(config, "target_modules")
    if not (targets and modules):
        return
    yield from _untargeted(config, targets, modules)
    if not (config.get("exclude_modules") or re.search(r"(^|\.)\d", " .".join(targets))):
        yield from _targets(config, targets, shapes)
        yield from _layers(config, modules)
        yield from projections({match[0]: () for match in factors}, values_may_be_keys=True)


def _untargeted(config: dict[str, Any], targets: list[str], modules: set[str]) -> Iterator[Fault]:
    """Report weights for which PEFT would make no place, and which it would drop."""
    if config.get("target_parameters") or config.get("ensure_weight_tying"):
        return  # each adapts further modules
    # transformers may rename an expert's projections as it saves them.
    leaves = {name.rpartition(".")[2] for name in targets} | {"experts"}
    if strays := sorted(module for module in modules if leaves.isdisjoint(module.split("."))):
        message = f"The config's target_modules leave out {listing(strays, 2)}, which PEFT drops."
        yield f"{strays[0]}.lora_A.weight", message


def _targets(config: dict[str, Any], targets: list[str], shapes: Shapes) -> Iterator[Fault]:
    held = {step for key in shapes for step in key.split(".")}
    # Latent attention has a q_proj alone, which is wider than the model.
    is_latent = any(
        shape[:1] != shapes.get(key.replace("lora_B", "lora_A"), ())[1:]
        for key, shape in shapes.items()
        if key.endswith("q_proj.lora_B.weight")
    )
    proof = held - {"q_proj"} if is_latent else held
    promised = {*targets} - {*_names(config, "modules_to_save")}
    absent = sorted(name for name in promised if name.rpartition(".")[2] not in held)
    lost = [name for name in absent if proof & _IMPLIED.get(name, set())]
    message = f"The config has {listing(lost or absent, 3)} in target_modules, but no weight does."
    if lost:
        yield lost[0], message
    elif absent and not config.get("target_parameters"):
        yield Note(absent[0], f"{message} That is sound if the base has no such module.")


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


def _layers(config: dict[str, Any], modules: set[str]) -> Iterator[Fault]:
    """Compare the adapted layers with those that the config chooses, which are all by default.

    Only a single gap proves a loss, since a config may name layers beyond the last. A hybrid model
    has layers without attention, so the config must name the layer, or adapt more than attention.
    """
    chosen = config.get("layers_to_transform")
    chosen = {n for n in (chosen if type(chosen) is list else [chosen]) if type(n) is int}
    stacks: dict[str, set[int]] = defaultdict(set)
    attending, beyond = set(), set()
    for match in filter(None, map(LAYER.fullmatch, modules)):
        stacks[match[1]].add(int(match[2]))
        if _QUERY.fullmatch(match[0]):
            attending.add(match[1])
        elif not re.search("attn|attention|mixer", match[3]):
            beyond.add(match[1])
    says = f"layers {listing([str(n) for n in sorted(chosen)], 8)}" if chosen else "every layer"
    for stack, held in sorted(stacks.items()):
        if chosen and (strays := held - chosen) and not config.get("target_parameters"):
            key = f"{stack}.{min(strays)}"
            yield key, f"The config adapts {says}, so PEFT drops the weights of {key}."
        elif absent := (chosen or set(range(max(held)))) - held:
            key = f"{stack}.{min(absent)}"
            message = f"The config adapts {says}, but the weights lack {key}."
            is_gap = len(absent) == 1 and min(held) < min(absent) < max(held)
            is_gap = is_gap and stack in attending and bool(chosen or len(held) > 2)
            if is_gap and (chosen or stack in beyond):
                yield key, message
            elif is_gap or chosen:
                yield Note(key, f"{message} That is sound if the base has no target there.")
