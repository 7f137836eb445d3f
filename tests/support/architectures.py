"""A small model of each architecture that the installed transformers can build."""

import contextlib
import json
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

_HEADS = ("", "_FOR_CAUSAL_LM", "_FOR_MASKED_LM", "_FOR_SEQ_TO_SEQ_CAUSAL_LM")
_HEADS += ("_FOR_IMAGE_TEXT_TO_TEXT", "_FOR_SEQUENCE_CLASSIFICATION")
_MOST_PARAMETERS = 70_000_000
# Each differs from the others, so that a check which mixes two of them up is found out.
_BULK = {
    r"(.*_)?vocab(_size)?(_per_layer_input)?": 320,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_size_mlp)|d_ff|n_inner|dff": 160,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok|n_group|topk_group": 1,
    r".*lora_rank": 32,
}
_HIDDEN = r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|hidden_dim"
_WIDTHS = _BULK | {
    _HIDDEN: 96,
    r".*(attention_heads|key_value_heads)|num_heads|n_heads?": 2,
    r"head_dim|d_kv": 48,
    r"max_position_embeddings|n_positions": 128,
}
# For those whose heads must keep their size, or divide the width.
_ROUND = _BULK | {_HIDDEN: 128, r".*(attention_heads|key_value_heads)": 2, "num_heads": 4}
_UNSET = {"head_dim": 48, "num_key_value_heads": 2, "vocab_size": 320, "prediction_length": 4}
_DEPTHS = {r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth": 3}


def classes():
    """The name of each class, with its model type."""
    found = {}
    for head in _HEADS:
        for kind, names in getattr(modeling_auto, f"MODEL{head}_MAPPING_NAMES").items():
            found.setdefault(names if isinstance(names, str) else names[0], kind)
    return found


def save_small(name, kind, folder):
    """False if no small one can be built and saved, as when it needs another library."""
    if "timm" in kind or "edgetam" in kind:  # their configs are downloaded
        return False
    for limits in (
        _WIDTHS | _DEPTHS,
        _WIDTHS,
        _ROUND | _DEPTHS,
        _ROUND,
        _BULK | _DEPTHS,
        _DEPTHS,
        {},
    ):
        with contextlib.suppress(Exception):
            config, build = transformers.AutoConfig.for_model(kind), getattr(transformers, name)
            if not isinstance(config, build.config_class):
                config = build.config_class()
            _shrink(config, limits)
            with torch.device("meta"):
                if build(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            build(config).save_pretrained(folder)
            return True
    return False


def _shrink(config, limits):
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, limits)
        elif value is None and key in _UNSET:
            setattr(config, key, _UNSET[key])
        elif type(value) is int and key.endswith("_token_id"):
            setattr(config, key, min(value, 2))
        elif type(value) is int:
            most = next((n for keys, n in limits.items() if re.fullmatch(keys, key)), value)
            setattr(config, key, min(value, most))
    for key, value in list(vars(config).items()):
        if type(value) is list and len(value) == layers and "layer" in key:
            setattr(config, key, value[: config.num_hidden_layers])


def stock(name, kind):
    """The default config at its full size, and the meta tensors that would be saved with it.

    None if it cannot be built.
    """
    from transformers.core_model_loading import revert_weight_conversion

    if "timm" in kind or "edgetam" in kind:
        return None
    with contextlib.suppress(Exception), torch.device("meta"):
        build = getattr(transformers, name)
        model = build._from_config(build.config_class(), attn_implementation="eager")
        state = {
            k: t for k, t in model.state_dict().items() if k not in model.all_tied_weights_keys
        }
        config = json.loads(model.config.to_json_string()) | {"architectures": [name]}
        return config, revert_weight_conversion(model, state)
    return None
