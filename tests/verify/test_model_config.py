"""Weights against the config beside them, as the real libraries write both."""

import json
import re

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckptd
from ckptd.verify import adapter_rules, model_rules

SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": False,
}
UP = "model.layers.1.mlp.up_proj"


def model(kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_adapter(directory, kind, **config):
    import peft  # here, or every process that collects the tests would pay for it

    adapter = peft.get_peft_config({"peft_type": kind, **config})
    peft.get_peft_model(model(), adapter).save_pretrained(directory)


def without(pattern):
    return lambda state: {key: t for key, t in state.items() if not re.search(pattern, key)}


def renamed(pattern, replacement):
    return lambda state: {re.sub(pattern, replacement, key): t for key, t in state.items()}


def quantized(dtype, **scales):
    def edit(state):
        extra = {f"{UP}.{name}": scale for name, scale in scales.items()}
        return state | {f"{UP}.weight": (state[f"{UP}.weight"] * 999).to(dtype)} | extra

    return edit


def faults(folder, edit=dict, **changes):
    """The suspect findings, once the saved weights and config are edited."""
    (weights,), config = folder.glob("*.safetensors"), min(folder.glob("*config.json"))
    save_file(edit(load_file(weights)), weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return [f"{f.code}: {f.message}" for f in ckptd.check(folder).findings if f.severity != "note"]


FP8, GPTQ = ({"quantization_config": {"quant_method": method}} for method in ("fp8", "gptq"))
WRONG = {
    "compiled": (renamed("^", "_orig_mod."), {}, "wrapper"),
    "DDP": (renamed("^", "module."), {}, "wrapper"),
    "FSDP": (renamed(r"\.mlp", "._fsdp_wrapped_module.mlp"), {}, "wrapper"),
    "head": (without("lm_head"), {}, "no output head"),
    "embeddings": (without("embed_tokens"), {}, "no token embeddings"),
    "last layer": (without(r"layers\.3"), {}, "lack model.layers.3"),
    "middle layer": (without(r"layers\.1"), {}, "lack model.layers.1"),
    "projection": (without(UP), {}, f"lack {UP}"),
    "more layers": (dict, {"num_hidden_layers": 3}, "go on to model.layers.3"),
    "absurd depth": (dict, {"num_hidden_layers": 10**11}, "lack model.layers.4"),
    "vocabulary": (dict, {"vocab_size": 99}, "vocab_size = 99"),
    "width": (dict, {"hidden_size": 64}, "hidden_size = 64"),
    "inner width": (dict, {"intermediate_size": 64}, "[48, 32]"),
    "heads": (dict, {"num_key_value_heads": 4}, "[16, 32]"),
    "fp8": (quantized(torch.float8_e4m3fn), FP8, "scales are missing"),
    "gptq": (renamed(f"{UP}.weight", f"{UP}.qweight"), GPTQ, "scales are missing"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_model_that_disagrees_with_its_config(tmp_path, case):
    edit, changes, text = WRONG[case]
    model().save_pretrained(tmp_path)
    first = faults(tmp_path, edit, **changes)[0]
    assert first.startswith("config_mismatch") and text in first


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (dict, {}),
        (without("lm_head"), {"tie_word_embeddings": True}),
        (without("lm_head"), {"architectures": ["LlamaModel"]}),
        (without(r"layers\.3"), {"auto_map": {"AutoModel": "own.Model"}}),
        (without("lm_head"), {"text_config": {"tie_word_embeddings": True}}),
        (dict, {"hidden_size": 7, "text_config": {}, "vision_config": {"hidden_size": 9}}),
        (dict, {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}),
        (quantized(torch.float8_e4m3fn, weight_scale_inv=torch.ones(1, 1)), FP8),
    ],
)
def test_a_model_that_agrees_or_is_not_understood(tmp_path, edit, changes):
    model().save_pretrained(tmp_path)
    assert faults(tmp_path, edit, **changes) == []


def test_scales_of_zero(tmp_path):
    model().save_pretrained(tmp_path)
    (fault,) = faults(tmp_path, quantized(torch.int8, weight_scale=torch.zeros(48, 1)), **FP8)
    assert fault.startswith("outlier") and "all zero" in fault


def test_a_missing_expert(tmp_path):
    model("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    assert faults(tmp_path) == []
    (fault,) = faults(tmp_path, without(r"layers\.2.*experts\.1\."))
    assert "layers.2" in fault and "lacks number 1" in fault


@pytest.mark.parametrize(
    ("edit", "changes", "text"),
    [
        (renamed(r"\.model\.model", ".model._orig_mod.model"), {}, "wrapper"),
        (renamed(r"\.weight", ".default.weight"), {}, "adapter's name"),
        (without(r"0.self_attn.v_proj.lora_B"), {}, "the other of its pair"),
        (without(r"layers\.2"), {}, "layers.2"),
        (dict, {"r": 16}, "r = 16"),
        (dict, {"use_dora": True}, "magnitude"),
    ],
)
def test_an_adapter_that_disagrees_with_its_config(tmp_path, edit, changes, text):
    save_adapter(tmp_path, "LORA", r=4)
    first = faults(tmp_path, edit, **changes)[0]
    assert first.startswith("config_mismatch") and text in first


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("LORA", {"use_dora": True, "modules_to_save": ["lm_head"], "lora_bias": False}),
        ("LORA", {"layers_to_transform": [0, 1, 3], "target_modules": ["q_proj"]}),
        ("LORA", {"rank_pattern": {"q_proj": 2}, "target_modules": "all-linear"}),
        ("LORA", {"target_modules": ["embed_tokens"], "lora_bias": False}),
        ("IA3", {}),
        ("PROMPT_TUNING", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}),
    ],
)
def test_sound_adapters(tmp_path, kind, config):
    save_adapter(tmp_path, kind, **config)
    assert faults(tmp_path) == []


KEYS = [*SIZES, "architectures", "quantization_config", "quant_method", "text_config", "r"]
KEYS += ["num_experts", "target_modules"]
NAMES = ["model.embed_tokens.weight", f"{UP}.weight", f"{UP}.lora_A.weight", f"{UP}.lora_B.weight"]
NAMES += ["model.layers.0.self_attn.k_proj.weight", "model.layers.0.mlp.experts.down_proj"]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["fp8", "XForCausalLM"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=3,
)


@given(
    st.dictionaries(st.sampled_from(KEYS), ANY_JSON),
    st.dictionaries(st.sampled_from(NAMES), st.lists(st.integers(1, 3), max_size=3), min_size=1),
)
def test_any_config_gives_sentences_and_no_error(config, sizes):
    config |= {"model_type": "llama", "peft_type": "LORA"}
    shapes = {key: tuple(shape) for key, shape in sizes.items()}
    found = [*model_rules.faults(config, shapes, dict.fromkeys(shapes, "float32"))]
    assert all(text.endswith(".") for _, text in [*found, *adapter_rules.faults(config, shapes)])
