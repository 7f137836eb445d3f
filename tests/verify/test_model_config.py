"""Weights against the config beside them, as the real libraries write both."""

import json
import re

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckptd
from ckptd.types.findings import Allowance
from ckptd.verify import adapter_rules, library, model_rules, quantization, token_rules
from ckptd.verify.model_config import Model
from ckptd.verify.offline import Checker

SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": False,
}
LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
UP = "model.layers.1.mlp.up_proj"


def model(kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_adapter(directory, kind, base="llama", **config):
    import peft  # here, or every process that collects the tests would pay for it

    adapter = peft.get_peft_config({"peft_type": kind, **config})
    peft.get_peft_model(model(base, pad_token_id=0), adapter).save_pretrained(directory)


def without(pattern):
    return lambda state: {key: t for key, t in state.items() if not re.search(pattern, key)}


def renamed(pattern, replacement):
    return lambda state: {re.sub(pattern, replacement, key): t for key, t in state.items()}


def quantized(dtype, **scales):
    def edit(state):
        extra = {f"{UP}.{name}": scale for name, scale in scales.items()}
        return state | {f"{UP}.weight": (state[f"{UP}.weight"] * 999).to(dtype)} | extra

    return edit


def added(key, like):
    return lambda state: state | {key: state[like].clone()}


def faults(folder, edit=dict, check=ckptd.check, severity="suspect", **changes):
    """The findings of one severity, once the saved weights and config are edited."""
    (weights,), config = folder.glob("*.safetensors"), min(folder.glob("*config.json"))
    save_file(edit(load_file(weights)), weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    found = check(folder).findings
    assert {f.severity for f in found} <= {"suspect", "note"}
    return [
        f"{f.code}: {f.message}"
        for f in found
        if f.severity == severity and f.code != "no_checksum"
    ]


FP8, GPTQ = ({"quantization_config": {"quant_method": method}} for method in ("fp8", "gptq"))
SCALED = quantized(torch.float8_e4m3fn, weight_scale_inv=torch.ones(1, 1))
TIED = {"tie_word_embeddings": True}
WRONG = {
    "compiled": (renamed("^", "_orig_mod."), {}, "wrapper"),
    "DDP": (renamed("^", "module."), {}, "wrapper"),
    "FSDP": (renamed(r"\.mlp", "._fsdp_wrapped_module.mlp"), {}, "wrapper"),
    "PEFT": (renamed("^", "base_model.model."), {}, "Almost none"),
    "Lightning": (renamed("^", "model."), {}, "Almost none"),
    "other names": (
        renamed(r"^model.(.*)(self_attn|mlp|\b\w+layernorm)", r"\1attention.\2"),
        {},
        "Almost none",
    ),
    "trained head": (dict, TIED, "their values differ"),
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
    "merged": (dict, GPTQ, "but no weight is"),
    "unannounced": (SCALED, {}, "no quantization_config"),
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
        (SCALED, FP8),
        (SCALED, {"quantization": {"bits": 8}}),
        (dict, {"quantization_config": {"quant_method": "compressed-tensors", "format": "dense"}}),
        (added("lm_head.weight", "model.embed_tokens.weight"), TIED),
        (
            lambda state: state | {"lm_head.weight": state["model.embed_tokens.weight"].bfloat16()},
            TIED,
        ),
        (dict, TIED | {"is_encoder_decoder": True}),
        (renamed("^", "policy."), {"architectures": ["PolicyForCausalLM"]}),
        (renamed("^model.", ""), {}),
        (without(r"3.self_attn.[kv]_proj"), {}),
    ],
)
def test_a_model_that_agrees_or_is_not_understood(tmp_path, edit, changes):
    model().save_pretrained(tmp_path)
    assert faults(tmp_path, edit, **changes) == []


def test_layers_that_differ_in_width(tmp_path, checker):
    wide = {"per_layer_config": {"3": {"head_dim": 16}}, "tie_word_embeddings": True}
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    model("gemma4_unified_text", layer_types=kinds, **wide).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    assert {len(t) for key, t in weights.items() if "k_proj" in key} == {16, 32}
    assert faults(tmp_path) == faults(tmp_path, check=checker) == []


@pytest.mark.parametrize("lost", [r"layers.3", r"layers.0", r"1.linear_attn", r"3.self_attn"])
def test_a_hybrid_model_that_lost_a_layer(tmp_path, lost):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    sizes |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    model("qwen3_next", **sizes).save_pretrained(tmp_path)
    assert faults(tmp_path) == []
    (fault,) = faults(tmp_path, without(lost))
    assert f"model.layers.{re.search('[0-9]', lost)[0]}" in fault


@pytest.mark.parametrize(
    ("edit", "changes", "text"),
    [
        (without("^model.norm"), {}, "random: model.norm.weight"),
        (without("o_proj"), {}, "4 weights cannot be loaded"),
        (dict, {"num_attention_heads": 2}, "has shape [32, 16], not [32, 32]"),
        (added(f"{UP}.bias", "model.norm.weight"), {}, f"no place for {UP}.bias"),
        (lambda state: without("^model.norm")(SCALED(state)), FP8, "random: model.norm.weight"),
    ],
)
def test_the_library_finds_what_the_tables_miss(tmp_path, checker, edit, changes, text):
    model().save_pretrained(tmp_path)
    assert faults(tmp_path, edit, **changes) == []
    assert text in faults(tmp_path, check=checker)[0]


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (renamed("^model.", ""), {}),
        (without("lm_head"), TIED),
        (added("v_head.weight", "model.norm.weight"), {}),
        (dict, {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}),
        (dict, {"_attn_implementation": "someone/kernel"}),
        (SCALED, FP8),
        (without("^model.norm"), {"architectures": ["OurOwnForCausalLM"]}),
        (without("^model.norm"), {"transformers_version": "99.0.0"}),
    ],
)
def test_the_library_passes_what_it_loads_or_does_not_know(tmp_path, checker, edit, changes):
    model().save_pretrained(tmp_path)
    assert faults(tmp_path, edit, checker, **changes) == []
    assert "load_skipped" not in str(faults(tmp_path, check=checker, severity="note"))


def test_the_library_overrules_the_tables(tmp_path, checker):
    """The tables cannot know that Llama ignores `num_layers`, and has 32 layers by default."""
    config = transformers.AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 32})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    del stated["num_hidden_layers"]
    (tmp_path / "config.json").write_text(json.dumps(stated))
    assert "num_layers = 2" in faults(tmp_path, num_layers=2)[0]
    assert faults(tmp_path, check=checker) == []


def test_a_model_that_cannot_be_built_is_left_to_the_tables(tmp_path, checker):
    model().save_pretrained(tmp_path)
    (fault,) = faults(tmp_path, without("lm_head"), checker, hidden_act="unheard_of")
    (note,) = faults(tmp_path, check=checker, severity="note")
    assert "no output head" in fault and note.startswith("load_skipped") and "unheard_of" in note


def test_a_trunk_that_is_published_alone(tmp_path, checker):
    config = transformers.BertConfig(**SIZES)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path / "bert")
    assert faults(tmp_path / "bert", check=checker) == []
    assert faults(tmp_path / "bert", check=checker, architectures=["BertForMaskedLM"]) == []
    (fault,) = faults(tmp_path / "bert", check=checker, architectures=["BertForMultipleChoice"])
    assert "classifier.weight" in fault
    model().model.save_pretrained(tmp_path / "llama")
    assert faults(tmp_path / "llama", check=checker, architectures=["LlamaForCausalLM"])
    (tmp_path / "llama/modules.json").write_text("[]")
    assert faults(tmp_path / "llama") == faults(tmp_path / "llama", check=checker) == []


def test_a_trainer_may_have_changed_its_model(tmp_path, checker):
    model().save_pretrained(tmp_path)
    pruned = renamed(f"{UP}.weight", f"{UP}.weight_orig")
    assert f"random: {UP}.weight" in faults(tmp_path, pruned, checker)[0]
    adam = torch.optim.Adam([weight := torch.ones(4, requires_grad=True)])
    weight.sum().backward()
    adam.step()
    torch.save(adam.state_dict(), tmp_path / "optimizer.pt")
    assert faults(tmp_path, check=checker) == []
    assert "model.norm" in faults(tmp_path, without("^model.norm"), checker)[0]


@pytest.mark.slow
def test_an_allow_rule_covers_what_the_library_finds(tmp_path):
    model().save_pretrained(tmp_path)
    with Checker(load=True, allowances=[Allowance("config_mismatch")]) as checker:
        check = lambda path: checker.judge(str(path)).report  # noqa: E731
        assert faults(tmp_path, without("^model.norm"), check) == []
        assert "model.norm" in faults(tmp_path, check=check, severity="note")[0]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore")
def test_every_architecture_at_its_stock_size(monkeypatch):
    import architectures  # here, or each run of the tests would pay for it

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    classes, judged, alarms = architectures.classes(), 0, {}
    for name, kind in classes.items():
        if saved := architectures.stock(name, kind):
            config, shapes = saved[0], {key: tuple(t.shape) for key, t in saved[1].items()}
            found = list(model_rules.faults(config, shapes, shapes))
            if judgement := library.judge(Model(config, shapes, False, False)):
                judged, found = judged + 1, found + judgement.faults
            if found:
                alarms[name] = found[0]
    assert alarms == {} and judged > 0.85 * len(classes)


def save_tokenizer(folder, *new, **special):
    words = {f"w{n}": n for n in range(SIZES["vocab_size"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.add_tokens(list(new))
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("new", "special", "severity", "text"),
    [
        ((), {"eos_token": "w2", "pad_token": "w0"}, None, ""),
        ((), {"eos_token": "w2", "pad_token": "<pad>"}, "suspect", "<pad> the id 100"),
        (["<image>"], {"eos_token": "w2"}, "note", "<image> the id 100"),
        ((), {"eos_token": "w3"}, "note", "stops only at [2]"),
    ],
)
def test_special_tokens(tmp_path, new, special, severity, text):
    model().save_pretrained(tmp_path)
    save_tokenizer(tmp_path, *new, **special)
    found = [f for f in ckptd.check(tmp_path).findings if f.code != "no_checksum"]
    assert [f.severity for f in found] == ([severity] if severity else [])
    assert all(f.code == "config_mismatch" and text in f.message for f in found)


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
        (without("v_proj"), {}, "v_proj in target_modules"),
        (dict, {"target_modules": ["q_proj"]}, "which PEFT drops"),
        (dict, {"layers_to_transform": [0, 1]}, "drops the weights of"),
        (without(r"layers\.[13]"), {"layers_to_transform": [0, 1, 2]}, "lack"),
        (dict, {"modules_to_save": ["lm_head"], "task_type": "CAUSAL_LM"}, "lm_head in modules"),
        (dict, {"modules_to_save": ["classifier", "score"], "task_type": "SEQ_CLS"}, "classifier"),
        (dict, {"r": 16}, "r = 16"),
        (dict, {"use_dora": True}, "magnitude"),
    ],
)
def test_an_adapter_that_disagrees_with_its_config(tmp_path, edit, changes, text):
    save_adapter(tmp_path, "LORA", r=4)
    first = faults(tmp_path, edit, **changes)[0]
    assert first.startswith("config_mismatch") and text in first


@pytest.mark.parametrize(
    ("targets", "severity"), [(["q_proj", "up_proj"], "suspect"), (["q_proj", "v_proj"], "note")]
)
def test_an_adapter_may_lack_a_layer_only_as_a_hybrids_does(tmp_path, targets, severity):
    save_adapter(tmp_path, "LORA", r=4, target_modules=targets)
    (fault,) = faults(tmp_path, without(r"layers\.2"), severity=severity)
    assert fault.startswith("config_mismatch") and "layers.2" in fault


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("LORA", {"use_dora": True, "modules_to_save": ["lm_head"], "lora_bias": False}),
        ("LORA", {"layers_to_transform": [0, 1, 3], "target_modules": ["q_proj"]}),
        ("LORA", {"rank_pattern": {"q_proj": 2}, "target_modules": "all-linear"}),
        ("LORA", {"target_modules": ["embed_tokens"], "lora_bias": False}),
        (
            "LORA",
            {"target_modules": ["q_proj", "up_proj", "c_attn"], "layers_to_transform": [2, 3, 4]},
        ),
        ("LORA", {"modules_to_save": ["embed_tokens", "wte", "norm"], "task_type": "CAUSAL_LM"}),
        *(("LORA", {"base": base, "target_modules": LINEAR}) for base in ("phi3", "arcee")),
        ("IA3", {}),
        ("PROMPT_TUNING", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}),
    ],
)
def test_sound_adapters(tmp_path, kind, config):
    save_adapter(tmp_path, kind, **config)
    assert faults(tmp_path) == []


KEYS = [*SIZES, "architectures", "quantization_config", "quant_method", "text_config", "r"]
KEYS += ["num_experts", "target_modules", "modules_to_save", "layers_to_transform", "layer_types"]
KEYS += ["added_tokens", "added_tokens_decoder", "eos_token", "eos_token_id", "task_type", "0"]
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
    found = [
        *model_rules.faults(config, shapes, shapes),
        *adapter_rules.faults(config, shapes),
        *quantization.faults(config, shapes, dict.fromkeys(shapes, "int8")),
        *token_rules.faults(config, dict.fromkeys(token_rules.FILES, config), shapes),
    ]
    assert all(text.endswith(".") for _, text in found)
