"""`convert --to pretrained`. `from_pretrained` and `save_pretrained` are the judges."""

import json
import os
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from directories import distributed, sliced, write_json
from saves import codes, save
from tiny_models import KINDS, logits, moments, prefixed, published, randomized, tiny, zero
from torch.testing import assert_close

import ckptd
from ckptd.models import directory, shards
from ckptd.objects.options import Options
from ckptd.tools import convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return published(tiny(), tmp_path_factory.mktemp("base"))


@pytest.fixture
def export(tmp_path):
    """Writes `tmp_path / "out"`, and gives the notes."""

    def export(source, base=None, **options):
        options = Options(to="pretrained", base=base and str(base), **options)
        return convert.pretrained(str(source), str(tmp_path / "out"), options, swap=False)[1]

    return export


def tensors_in(top):
    files = top.glob("*.safetensors")
    return {key: t for file in files for key, t in safetensors.torch.load_file(file).items()}


def config_in(top):
    return json.loads((top / "config.json").read_text())


def assert_opens_as(top, model, word="base"):
    opened, info = type(model).from_pretrained(top, output_loading_info=True)
    assert not any(info.values()) and torch.equal(logits(opened), logits(model))
    assert transformers.AutoTokenizer.from_pretrained(top).convert_tokens_to_ids(word) == 1


def lightning(model, top):
    state = prefixed("model.", model) | {"loss.weight": torch.ones(3)}
    return save({"state_dict": state, "optimizer_states": [moments(model)]}, top / "last.ckpt")


def wrapped(model, top):
    state = prefixed("module._orig_mod.", model)
    renamed = {k.replace(".mlp", "._checkpoint_wrapped_module.mlp"): t for k, t in state.items()}
    return save(renamed, top / "a.pt")


SAVES = {
    "state dict": lambda model, top: save(model.state_dict(), top / "a.pt", device="cuda:0"),
    "wrappers": wrapped,
    "lightning": lightning,
    "dcp": lambda model, top: distributed(
        top / "a", state={"app": {"model": model.state_dict(), "optim": moments(model)}}
    ),
    "columns": lambda model, top: sliced(top / "a", model.state_dict(), axis=-1),
    "zero-2": lambda model, top: zero(top / "global_step1", model, 2),
    "zero-3": lambda model, top: zero(top / "global_step1", model, 3),
    "base model": lambda model, top: save(model.model.state_dict(), top / "a.pt"),
}


@pytest.mark.parametrize(
    ("kind", "way"),
    [("tied", way) for way in SAVES]
    + [(kind, "lightning") for kind in KINDS if kind != "tied"]
    + [("fused experts", "zero-3")],
)
def test_it_holds_what_save_pretrained_writes(tmp_path, export, kind, way):
    source = SAVES[way](model := tiny(kind, 1), tmp_path)
    assert export(source, published(tiny(kind), tmp_path / "base")) == []
    expected = tensors_in(published(model, tmp_path / "expected"))
    assert_close(tensors_in(tmp_path / "out"), expected, rtol=0, atol=0)
    assert_opens_as(tmp_path / "out", model)
    assert codes(ckptd.check(tmp_path / "out")) == {"no_checksum"}


def test_a_saves_own_config_and_tokenizer_come_before_the_bases(tmp_path, export, base):
    top = published(model := tiny("fused experts", 1), tmp_path / "step-1", word="own")
    save(moments(model), top / "optimizer.pt")
    assert export(top, base) == []
    assert_opens_as(tmp_path / "out", model, word="own")
    assert tensors_in(tmp_path / "out").keys() == tensors_in(top).keys()
    assert (tmp_path / "out/config.json").read_bytes() == (top / "config.json").read_bytes()
    assert not (tmp_path / "out/optimizer.pt").exists()


def test_a_pickled_model_that_was_saved_wrapped_loses_its_prefix(tmp_path, export, base):
    (model := tiny("renamed head", 1)).config.save_pretrained(top := tmp_path / "step-1")
    save(prefixed("_orig_mod.", model), top / "pytorch_model.bin")
    export(top, base)
    assert_opens_as(tmp_path / "out", model)
    assert "embed_out.weight" in tensors_in(tmp_path / "out")


def test_live_names_beside_a_config_without_architectures(tmp_path, export):
    (model := tiny("fused experts", 1)).config.save_pretrained(top := tmp_path / "step-1")
    safetensors.torch.save_file(model.state_dict(), top / "model.safetensors")
    assert "no tokenizer" in export(top)[0]
    assert config_in(tmp_path / "out")["architectures"] == ["MixtralForCausalLM"]
    assert_close(tensors_in(tmp_path / "out"), tensors_in(published(model, tmp_path / "expected")))


def test_a_cast_reaches_every_shard_and_the_config(tmp_path, export, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    model, base = tiny("moved prefixes", 1), published(tiny("moved prefixes"), tmp_path / "base")
    export(save(model.state_dict(), tmp_path / "a.pt"), base, dtype="bfloat16")
    out = tmp_path / "out"
    index = json.loads((out / shards.INDEX).read_text())["weight_map"]
    assert len(set(index.values())) > 2 and index.keys() == tensors_in(out).keys()
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {torch.bfloat16}
    assert "float32" not in (out / "config.json").read_text()
    cast = type(model).from_pretrained(published(model, tmp_path / "whole"), dtype=torch.bfloat16)
    assert_opens_as(out, cast)


def test_the_config_names_the_weights_dtype_and_not_the_bases(tmp_path, export):
    base = published(tiny().bfloat16(), tmp_path / "base")
    export(save((model := tiny(seed=1)).state_dict(), tmp_path / "a.pt"), base)
    assert_opens_as(tmp_path / "out", model)


def test_of_several_models_the_trained_one_is_taken_or_the_user_chooses(tmp_path, export, base):
    one, other = tiny(seed=1), tiny(seed=2)
    twins = save({"left": one.state_dict(), "right": other.state_dict()}, tmp_path / "twins.pt")
    with pytest.raises(ckptd.CkptdError, match=r"left, right\. Choose one with --select"):
        export(twins, base)
    state = prefixed("ema.", other) | one.state_dict() | {"v_head.weight": torch.ones(1, 16)}
    took, left_out = export(save(state, tmp_path / "a.pt"), base)
    assert "not ema" in took and "v_head.weight" in left_out
    assert_opens_as(tmp_path / "out", one)
    (tmp_path / "out").rename(tmp_path / "first")
    export(twins, base, select="right")
    assert_opens_as(tmp_path / "out", other)


def test_what_does_not_fit_the_config_is_not_written(tmp_path, export, base):
    state, tied = tiny().state_dict(), published(tiny("tied"), tmp_path / "tied")
    for changed, config, why in [
        (tiny(vocab_size=70).state_dict(), base, r"\[70, 16\] in the save and \[61, 16\]"),
        (tiny(num_hidden_layers=1).state_dict(), base, "lacks model.layers.1"),
        (tiny(num_hidden_layers=3).state_dict(), base, "no place for model.layers.2"),
        (tiny(attention_bias=True).state_dict(), base, "no place for .*bias"),
        (tiny().model.state_dict(), base, "lacks lm_head.weight"),
        (state, tied, "ties lm_head.weight to .*, but they differ"),
        ({"fc.weight": torch.ones(2)}, base, "holds no weights of this model"),
        (state, None, "Give --base"),
        (state, tmp_path / "nowhere", "not a directory"),
    ]:
        with pytest.raises(ckptd.CkptdError, match=why):
            export(save(changed, tmp_path / "a.pt"), config)
        assert sorted(os.listdir(tmp_path)) == ["a.pt", "tied"]


def test_a_result_that_fails_the_check_is_not_written(tmp_path, export, base, monkeypatch):
    def check(top):
        (top / "model-00001-of-00001.safetensors").write_bytes(b"")
        return ckptd.check(top)

    source = save(tiny().state_dict(), tmp_path / "a.pt")
    monkeypatch.setattr(directory, "check", check)
    with pytest.raises(ckptd.BadCheckpoint, match="was not written"):
        export(source, base)
    found = ckptd.check(save({"w": torch.full((9, 9), torch.nan)}, tmp_path / "nan.pt"))
    mismatch = replace(found, findings=(replace(found.findings[0], code="config_mismatch"),))
    monkeypatch.setattr(directory, "check", lambda top: mismatch)
    with pytest.raises(ckptd.BadCheckpoint, match="config_mismatch"):
        export(source, base)
    assert not (tmp_path / "out").exists()


def test_a_model_with_code_of_its_own_takes_the_bases_names_and_none_of_it_runs(tmp_path, export):
    base = published(tiny(), tmp_path / "base")
    own = {"model_type": "ours", "architectures": ["Ours"], "auto_map": {"AutoConfig": "ours.C"}}
    (base / "config.json").write_text(json.dumps(own))
    (base / "ours.py").write_text("raise SystemExit('it ran')\n")
    export(source := lightning(model := tiny(seed=1), tmp_path), base)
    assert_close(tensors_in(tmp_path / "out"), model.state_dict())
    assert (tmp_path / "out/ours.py").exists()
    (tmp_path / "out").rename(tmp_path / "first")
    (base / "model.safetensors").unlink()
    with pytest.raises(ckptd.CkptdError, match="Give a --base that holds its weights"):
        export(source, base)


def test_a_pipeline_is_not_taken_for_its_text_encoder(tmp_path, export):
    tiny().save_pretrained(tmp_path / "pipeline/text_encoder")
    index = {"_class_name": "Pipeline", "text_encoder": ["transformers", "LlamaForCausalLM"]}
    (tmp_path / "pipeline/model_index.json").write_text(json.dumps(index))
    with pytest.raises(ckptd.CkptdError, match="diffusers pipeline"):
        export(tmp_path / "pipeline")


def test_an_adapter_stays_an_adapter(tmp_path, export, base):
    peft = pytest.importorskip("peft")
    model = randomized(peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"])), 1)
    model.save_pretrained(top := tmp_path / "step-1")
    save(moments(model), top / "optimizer.pt")
    with pytest.raises(ckptd.Mismatch, match="Merge its adapter"):
        export(save(model.state_dict(), tmp_path / "a.pt"), base)
    assert "an adapter" in export(top, base)[0]
    assert not (tmp_path / "out/config.json").exists()
    opened = peft.PeftModel.from_pretrained(tiny(), tmp_path / "out")
    assert torch.equal(logits(opened), logits(model))


def test_what_the_directory_would_lack_needs_lossy(tmp_path, export, base):
    state, key = tiny().state_dict(), "model.layers.0.mlp.up_proj.weight"
    (codes := state[key].mul(100).to(torch.int8)).scale = 0.01
    for name, changed in {"score.weight": torch.ones(2, 16), key: codes}.items():
        source = save(state | {name: changed}, tmp_path / "a.pt")
        with pytest.raises(ckptd.Mismatch, match=f"cannot hold {name}.*--lossy"):
            export(source, base)
        assert name in export(source, base, lossy=True)[0]
        (tmp_path / "out").rename(tmp_path / name)


def test_torchaos_weights_are_not_parted_from_their_description(tmp_path, export):
    top = published(tiny(), tmp_path / "step-1")
    scheme = {"quantization_config": {"quant_method": "torchao"}}
    write_json(top / "config.json", config_in(top) | scheme)
    with pytest.raises(ckptd.Mismatch, match="torchao"):
        export(top)


def test_a_sentence_model_keeps_its_pooling(tmp_path, export):
    top = published(tiny(), tmp_path / "step-1")
    files = {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {"cls": True}}
    for name, content in files.items():
        write_json(top / name, content)
    assert export(top) == []
    assert {name: json.loads((tmp_path / "out" / name).read_text()) for name in files} == files
