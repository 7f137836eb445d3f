"""Whether a live model computes what a save's config describes."""

import contextlib
import inspect
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from ckptd.types.text import shorten

# Settings that do not bear on the logits of a model that is not training.
_HARMLESS = re.compile(
    r"transformers_version|architectures|(torch_)?dtype|use_cache|return_dict|problem_type"
    r"|id2label|label2id|pretraining_tp|chunk_size_feed_forward|gradient_checkpointing"
    r"|output_(hidden_states|attentions|router_logits)|(apply_spec_augment|mask_(time|feature)_\w+)"
    r"|(pad|bos|eos|sep|unk|cls|decoder_start|forced_[be]os)_token_id|(begin_)?suppress_tokens"
    r"|(\w+_)?(dropout|pdrop|layerdrop|drop_path|drop_rate|loss|jitter|init|initializer)(_\w+)?"
    r"|ignore_index"
)
_NOT_HARMLESS = {"phimoe": {"router_jitter_noise"}}  # its router's threshold
_UNDECLARED = {"is_causal": True, "use_bidirectional_attention": False}  # with their defaults
# Of PEFT's methods: scales, seeds of what is not saved, and variants that keep the shapes.
_IN_AN_ADAPTER = re.compile(
    r"(randlora|paca|psoft|shadow)_alpha|random_loc_seed|use_(cayley_neumann|idwt)|num_cayley_neumann_terms"
    r"|coft|apply_GS|variant|group_size|wavelet_family|act_fn|topk"
)
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")
_NAMES_CODE = re.compile(r"auto_map|.*_implementation.*")


def differences(saved: dict[str, Any], live: Any, also: Collection[str] = ()) -> list[str]:
    """Name each setting of a saved config that would give other outputs than the live one.

    The live config's class reads both, so that defaults and old spellings count. `also` are
    settings that are harmless in other models.
    """
    if "model_type" not in saved:  # a trainer's own settings
        return []
    parts = [saved, *(part for part in saved.values() if isinstance(part, dict))]
    ours = [part for part in parts if part.get("model_type") == live.model_type]
    if not ours:
        return [f"model_type is {live.model_type}, but {saved['model_type']} in the checkpoint"]
    try:
        both = ours[0], json.loads(live.to_json_string(use_diff=False))
        theirs, own = (type(live).from_dict(as_arguments(each)) for each in both)
    except Exception as error:  # a config may be odd in any way
        return [f"{type(live).__name__} refuses it: {shorten(' '.join(str(error).split()))}"]
    return list(_between(theirs, own, "", also))


def differences_in_diffusers(saved: dict[str, Any], model: Any) -> list[str]:
    """The same for a model of diffusers, whose config is its arguments."""
    if "_class_name" not in saved:
        return []
    ours = json.loads(model.to_json_string())
    keys = saved.keys() & ours.keys() & inspect.signature(type(model)).parameters.keys()
    if re.search("UNet|Autoencoder", type(model).__name__):  # they take any size
        keys.discard("sample_size")
    keys = {key for key in keys if not _HARMLESS.fullmatch(key)}
    return [each for key in sorted(keys) for each in _values(key, saved[key], ours[key])]


def differences_in_adapter(saved: dict[str, Any], live: Any) -> list[str]:
    """The same for a PEFT config, beyond what `adapters.py` follows or refuses."""
    found: list[str] = []
    for key in sorted(saved.keys() & vars(live).keys()):
        theirs, ours = saved[key], getattr(live, key)
        if key == "init_lora_weights":
            kind = _CHANGES_THE_BASE.match(str(theirs))
            found += _values(key, theirs, ours) if kind and kind[0] not in str(ours) else ()
        elif _IN_AN_ADAPTER.fullmatch(key):
            found += _values(key, theirs, ours)
    return found


def _between(saved: Any, live: Any, prefix: str, also: Collection[str]) -> Iterator[str]:
    """Only what the class declares counts. A user may have noted anything else in a config."""
    inits = (vars(kind).get("__init__") for kind in type(live).__mro__[:-1])
    declared = {key for init in inits if init for key in inspect.signature(init).parameters}
    theirs, ours = (json.loads(each.to_json_string(use_diff=False)) for each in (saved, live))
    if not type(live).__module__.startswith("transformers."):  # it may take them from **kwargs
        base = next(
            kind for kind in type(live).__mro__ if kind.__module__.startswith("transformers.")
        )
        with contextlib.suppress(Exception):  # or it has no defaults
            declared |= vars(type(live)()).keys() - vars(base()).keys()
    for key in _UNDECLARED.keys() - declared:
        declared.add(key)
        for each in (theirs, ours):
            each[key] = _UNDECLARED[key] if each.get(key) is None else each[key]
    also = {*also, *_NOT_HARMLESS.get(live.model_type, ())}
    rope = ours.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("rope_type") == "default":  # it needs no length
        declared.discard("max_position_embeddings")
    for key in sorted(declared & (theirs.keys() | ours.keys())):
        if (_HARMLESS.fullmatch(key) and key not in also) or theirs.get(key) == ours.get(key):
            continue
        parts = getattr(saved, key, None), getattr(live, key, None)
        if all(hasattr(part, "to_json_string") for part in parts):
            yield from _between(*parts, f"{prefix}{key}.", also)
        else:
            yield from _values(prefix + key, theirs.get(key), ours.get(key))


def _values(name: str, saved: Any, live: Any) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(live, dict):
        for key in sorted(saved.keys() | live.keys()):
            if not (_HARMLESS.fullmatch(key) or (key == "type" and "rope_type" in live)):
                yield from _values(f"{name}.{key}", saved.get(key), live.get(key))
    elif saved != live:
        yield f"{name} is {shorten(str(live))}, but {shorten(str(saved))} in the checkpoint"


def as_arguments(value: Any) -> Any:
    """Copy a config's JSON for `from_dict`, without the keys that name code or a Hub's kernel."""
    if isinstance(value, list):
        return list(map(as_arguments, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # as transformers writes Infinity
        return float(value["__float__"])
    return {
        key: as_arguments(item) for key, item in value.items() if not _NAMES_CODE.fullmatch(key)
    }
