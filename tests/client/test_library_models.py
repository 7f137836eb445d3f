"""`load_into` on transformers and PEFT models, and `fetch --to pretrained`."""

import copy
import json
import os

import pytest
import torch
from directories import distributed
from saves import flip, save
from servers import Relay
from tiny_models import KINDS, logits, moments, prefixed, published, randomized, tiny

import ckptd
from ckptd.models.configs import differences

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kind", KINDS)
def test_load_into_gives_the_logits_of_from_pretrained(run, caplog, kind):
    (trained := tiny(kind, 1)).save_pretrained(top := run / "step-1")
    save(moments(trained), top / "optimizer.pt")
    run.client.wait(top)
    expected = logits(type(trained).from_pretrained(top))
    for low_memory in (False, True):
        model = tiny(kind, 2)
        addresses = [p.data_ptr() for p in model.parameters()]
        run.client.load_into(torch.nn.DataParallel(model), run.name, low_memory=low_memory)
        assert torch.equal(logits(model), expected)
        assert addresses == [p.data_ptr() for p in model.parameters()]
    assert not [record for record in caplog.records if record.name == "ckptd"]


def test_live_names_still_load_and_what_is_left_alone_is_named(run, caplog):
    trained, model = tiny("fused experts", 1), tiny("fused experts", 2)
    state = prefixed("module.", trained) | {f"extra.{n}": torch.ones(1) for n in range(9)}
    del state["module.lm_head.weight"]
    run.client.wait(save(state, run / "a.pt"))
    run.client.load_into(model, run.name, strict=False)
    assert all(name in caplog.text for name in ["lm_head.weight", "extra.0", "extra.8"])
    model.lm_head = trained.lm_head
    assert torch.equal(logits(model), logits(trained))


def test_an_expert_too_few_is_refused_and_so_is_another_config(run, caplog):
    tiny("fused experts", 1, rms_norm_eps=0.5).save_pretrained(top := run / "step-1")
    run.client.wait(top)
    before = logits(model := tiny("fused experts", num_local_experts=12))
    with pytest.raises(ckptd.Mismatch, match=r"\[11, 16\] in the checkpoint"):
        run.client.load_into(model, run.name, strict=False)
    assert torch.equal(logits(model), before)
    before = logits(model := tiny("fused experts"))
    with pytest.raises(ckptd.Mismatch, match=r"rms_norm_eps is 1e-05, but 0\.5 in the checkpoint"):
        run.client.load_into(model, run.name)
    assert torch.equal(logits(model), before)
    run.client.load_into(model, run.name, strict=False)
    assert "rms_norm_eps is 1e-05, but 0.5 in the checkpoint" in caplog.text


@pytest.mark.parametrize(
    ("saved", "live", "setting"),
    [
        ({"rope_theta": 5e5}, {}, "rope_parameters.rope_theta"),  # as transformers 4 spells it
        ({"rope_theta": 1e4, "rope_scaling": None, "torch_dtype": "float16"}, {}, None),
        ({}, {"rms_norm_eps": 0.5}, "rms_norm_eps"),
        ({"sliding_window": None}, {}, "sliding_window"),
        ({"model_type": "gemma"}, {}, "model_type"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"is_causal": True}, {}, None),
        ({"max_position_embeddings": 9, "pad_token_id": 0, "attention_dropout": 0.1}, {}, None),
        ({"step": 2, "use_cache": False, "max_length": 9}, {"step": 1}, None),
        ({"model_type": "llava", "text_config": {"model_type": "mistral"}}, {}, None),
    ],
)
def test_a_config_counts_by_what_it_means(saved, live, setting):
    found = differences({"model_type": "mistral"} | saved, transformers.MistralConfig(**live))
    assert [each.split()[0] for each in found] == [setting] * bool(setting)


@pytest.mark.parametrize("kind", ["Mamba2Config", "MoshiConfig"])
def test_a_config_that_changes_as_it_is_saved_is_still_the_same(kind):
    live = getattr(transformers, kind)()
    assert differences(json.loads(live.to_json_string()), live) == []


def test_the_config_of_a_part_counts():
    saved = json.loads((live := transformers.LlavaConfig()).to_json_string())
    assert differences(saved, live) == []
    saved["text_config"]["hidden_act"], saved["image_token_index"] = "relu", 7
    found = [each.split()[0] for each in differences(saved, live)]
    assert found == ["image_token_index", "text_config.hidden_act"]


def test_a_setting_counts_in_the_models_that_compute_with_it(run):
    sizes = {"vocab_size": 8, "hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    trained, model = (
        transformers.RobertaModel(transformers.RobertaConfig(**sizes, pad_token_id=pad))
        for pad in (0, 1)  # its positions are counted from there
    )
    trained.save_pretrained(run / "step-1")
    run.client.wait(run / "step-1")
    with pytest.raises(ckptd.Mismatch, match="pad_token_id is 1, but 0"):
        run.client.load_into(model, run.name)
    saved = {"model_type": "phimoe", "router_jitter_noise": 0.5}
    assert len(differences(saved, transformers.PhimoeConfig())) == 1


def test_so_does_one_that_a_users_config_takes_from_its_keywords():
    class Own(transformers.PretrainedConfig):
        model_type = "own"

        def __init__(self, **settings):
            self.gain = settings.pop("gain", 1)
            super().__init__(**settings)

    found = differences({"model_type": "own", "gain": 2, "step": 5}, Own(step=4))
    assert found == ["gain is 1, but 2 in the checkpoint"]


def test_so_does_the_config_of_a_diffusers_model(run):
    diffusers = pytest.importorskip("diffusers")

    def unet(**settings):
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        return diffusers.UNet2DModel(block_out_channels=(32,), **blocks, **settings)

    (trained := unet(freq_shift=1)).save_pretrained(run / "step-1")
    run.client.wait(run / "step-1")
    with pytest.raises(ckptd.Mismatch, match="freq_shift is 0, but 1"):
        run.client.load_into(torch.nn.DataParallel(unet()), run.name)
    run.client.load_into(model := unet(freq_shift=1, dropout=0.1, sample_size=8), run.name)
    assert torch.equal(model.conv_in.weight, trained.conv_in.weight)


class FourBits(torch.nn.Parameter):
    """What bitsandbytes' class shows: `data` is a plain tensor, and the scales are attributes."""

    quant_state = None


def adapted(seed, kind="plain", method="LoraConfig", **settings):
    peft = pytest.importorskip("peft")
    lora = {"target_modules": ["v_proj"]} if method == "LoraConfig" else {}
    config = getattr(peft, method)(task_type="CAUSAL_LM", **lora | settings)
    return randomized(peft.get_peft_model(tiny(kind), config), seed)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"], "use_dora": True},
        {"kind": "fused experts", "target_modules": ["w1", "w3", "q_proj"]},
        {"method": "PromptTuningConfig", "num_virtual_tokens": 3},
    ],
    ids=["dora and head", "experts", "prompt"],
)
def test_load_into_updates_an_adapter(run, settings):
    (trained := adapted(1, **settings)).save_pretrained(run / "step-1")
    run.client.wait(run / "step-1")
    for low_memory in (False, True):
        run.client.load_into(model := adapted(2, **settings), run.name, low_memory=low_memory)
        assert torch.equal(logits(model), logits(trained))


def test_an_adapters_scale_follows_it_and_what_cannot_is_refused(run):
    (trained := adapted(1, lora_alpha=32)).save_pretrained(run / "step-1")
    run.client.wait(run / "step-1")
    (merged := adapted(2)).merge_adapter()
    for model, why in [
        (adapted(2, use_rslora=True), "use_rslora is False in it and True"),
        (adapted(2, r=4), r"\[8, 16\] in the checkpoint"),
        (adapted(2, target_modules=["v_proj", "q_proj"]), "lacks .*q_proj.lora_A"),
        (adapted(2, modules_to_save=["lm_head"]), "lm_head"),
        (merged, "unmerge_adapter"),
    ]:
        before = logits(model)
        with pytest.raises(ckptd.Mismatch, match=why):
            run.client.load_into(model, run.name)
        assert torch.equal(logits(model), before)
    (model := adapted(2)).get_base_model().lm_head.weight.__class__ = FourBits  # as in QLoRA
    run.client.load_into(model, run.name)
    assert torch.equal(logits(model), logits(trained))
    (model := tiny()).load_adapter(run / "step-1", adapter_name="ours")
    run.client.load_into(randomized(model.requires_grad_(False), 2), run.name)
    assert torch.equal(logits(model), logits(trained))


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        ({"method": "FourierFTConfig", "n_frequency": 8}, "random_loc_seed", 1),
        ({"method": "RandLoraConfig", "r": 4}, "randlora_alpha", 8),
        ({"r": 2}, "init_lora_weights", "pissa"),  # it has changed the base
    ],
)
def test_an_adapter_with_the_same_shapes_and_other_outputs_is_refused(run, settings, key, value):
    settings = settings | {"target_modules": ["q_proj"]}
    (trained := adapted(1, **settings, **{key: value})).save_pretrained(run / "step-1")
    run.client.wait(run / "step-1")
    with pytest.raises(ckptd.Mismatch, match=f"{key} is .*, but {value} in the checkpoint"):
        run.client.load_into(adapted(2, **settings), run.name)
    run.client.load_into(model := adapted(2, **settings, **{key: value}), run.name)
    assert torch.equal(logits(model), logits(trained))


def test_quantized_parameters_are_refused(run):
    run.client.wait(save(torch.nn.Linear(2, 2).state_dict(), run / "a.pt"))
    for kind, dtype in [(FourBits, torch.float32), (torch.nn.Parameter, torch.int8)]:
        (model := torch.nn.Linear(2, 2)).weight = kind(torch.ones(2, 2, dtype=dtype), False)
        with pytest.raises(ckptd.Mismatch, match=r"Quantized .*: weight"):
            run.client.load_into(model, run.name, strict=False)
        assert model.weight.eq(1).all()


@pytest.mark.parametrize(("way", "dtype"), [("torch", "bfloat16"), ("dcp", None)])
def test_only_weights_cross_the_wire_and_then_only_their_changes(run, tmp_path, way, dtype):
    def moved_by(step, force=False):
        state = {"model": model.state_dict(), "optimizer": moments(model), "log": "x" * step * 99}
        top = run / f"step-{step}"
        run.client.wait(distributed(top, state=state) if way == "dcp" else save(state, f"{top}.pt"))
        with Relay(run.daemon.grpc) as relay, ckptd.Client(relay.address, local=False) as client:
            client.fetch(run.name, dest, to="pretrained", base=base, dtype=dtype, force=force)
        opened = type(model).from_pretrained(dest)
        expected = copy.deepcopy(model).to(getattr(torch, dtype or "float32"))
        torch.testing.assert_close(opened.state_dict(), expected.state_dict(), rtol=0, atol=0)
        return relay.passed / size_bytes

    model, dest = tiny(hidden_size=128, intermediate_size=512, vocab_size=3000), tmp_path / "model"
    size_bytes, base = 4 * model.num_parameters(), published(model, tmp_path / "base")
    assert 1 < moved_by(1) < 1.02
    kept_bytes = (dest / ".ckptd/rest").stat().st_size
    assert kept_bytes > size_bytes * 0.99 if dtype else kept_bytes < size_bytes / 100
    for parameter in model.parameters():
        parameter.data.view(torch.int32).view(-1)[::100] += 1
    assert moved_by(2) < 0.03
    flip(max(dest.rglob("*"), key=os.path.getsize), size_bytes // 8)
    assert 0.03 < moved_by(3, force=True) < 0.3
    assert sorted(os.listdir(tmp_path)) == ["base", "model"] and ckptd.check(dest).status == "valid"


def test_a_fetch_that_is_refused_leaves_what_was_there(run, tmp_path):
    base, dest = published(tiny(), tmp_path / "base"), tmp_path / "model"
    run.client.wait(save((model := tiny(seed=1)).state_dict(), run / "step-1.pt"))
    run.client.fetch(run.name, dest, to="pretrained", base=base)
    for path, why in [(base, "the base itself"), (tmp_path, "holds other things")]:
        with pytest.raises(ckptd.CkptdError, match=why):
            run.client.fetch(run.name, path, to="pretrained", base=base)
    run.client.wait(save(tiny(vocab_size=9).state_dict(), run / "other.pt"))
    with pytest.raises(ckptd.Mismatch, match="config_mismatch"):
        run.client.fetch(f"{run.name}/other.pt", dest, to="pretrained", base=base)
    assert torch.equal(logits(type(model).from_pretrained(dest)), logits(model))
