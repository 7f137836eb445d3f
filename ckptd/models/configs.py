"""Whether a live transformers model computes what a save's config describes."""

import inspect
import json
import re
from collections.abc import Iterator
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
_NAMES_CODE = re.compile(r"auto_map|.*_implementation.*")


def differences(saved: dict[str, Any], live: Any) -> list[str]:
    """Name each setting of a saved config that would give other outputs than the live one.

    The live config's class reads both, so that defaults and old spellings count.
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
    return list(_between(theirs, own, ""))


def _between(saved: Any, live: Any, prefix: str) -> Iterator[str]:
    """Only what the class declares counts. A user may have noted anything else in a config."""
    inits = (vars(kind).get("__init__") for kind in type(live).__mro__[:-1])
    declared = {key for init in inits if init for key in inspect.signature(init).parameters}
    theirs, ours = (json.loads(each.to_json_string(use_diff=False)) for each in (saved, live))
    rope = ours.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("rope_type") == "default":  # it needs no length
        declared.discard("max_position_embeddings")
    for key in sorted(declared & (theirs.keys() | ours.keys())):
        if _HARMLESS.fullmatch(key) or theirs.get(key) == ours.get(key):
            continue
        parts = getattr(saved, key, None), getattr(live, key, None)
        if all(hasattr(part, "to_json_string") for part in parts):
            yield from _between(*parts, f"{prefix}{key}.")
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
