"""`--to pretrained --merge`, held to PEFT's own merge."""

import json
import os

import pytest
import torch
from daemons import cli
from tiny_models import logits, published, randomized, tiny

from ckptd.client.following import fit
from ckptd.objects.options import Options
from ckptd.tools import convert
from ckptd.types.errors import CkptdError, Mismatch

pytestmark = pytest.mark.filterwarnings("ignore")


def gpt2():
    import transformers

    config = transformers.GPT2Config(vocab_size=61, n_embd=16, n_layer=2, n_head=2)
    return randomized(transformers.GPT2LMHeadModel(config), 0)


def tuned(model, **settings):
    import peft

    usual = {"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    return randomized(peft.get_peft_model(model, peft.LoraConfig(**usual | settings)), 1)


def merge(tmp_path, base="base", **options):
    options = Options(to="pretrained", merge=True, base=str(tmp_path / base), **options)
    return convert.pretrained(str(tmp_path / "lora"), str(tmp_path / "out"), options, swap=False)[1]


def reopened(directory):
    import transformers

    (name,) = json.loads((directory / "config.json").read_text())["architectures"]
    model, loading = getattr(transformers, name).from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(loading.values())
    return model


_ATTENTION = ["q_proj", "v_proj"]
_PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}}
CASES = {
    "patterns": ("plain", _PATTERNS | {"use_rslora": True}),
    "dora": ("plain", {"use_dora": True}),
    "no task": ("renamed head", {"task_type": None, "bias": "all"}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "embeddings": ("plain", {"target_modules": ["embed_tokens", "lm_head", *_ATTENTION]}),
    "tied": ("tied", {}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens", *_ATTENTION]}),
    "tied head saved": ("tied", {"modules_to_save": ["lm_head", "norm"]}),
    "tied and saved": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "some tokens": ("tied", {"trainable_token_indices": [3, 4]}),
    "experts": (
        "fused experts",
        {"target_modules": _ATTENTION, "target_parameters": ["down_proj"]},
    ),
    "multimodal": ("moved prefixes", {"target_modules": _ATTENTION}),
    "more layers": ("plain", {"layer_replication": [[0, 2], [1, 2]]}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c == "patterns" else pytest.mark.slow) for c in CASES]
)
def test_the_logits_are_those_of_pefts_merge(tmp_path, case):
    kind, settings = CASES[case]
    model = gpt2() if kind == "gpt2" else tiny(kind)
    model.save_pretrained(tmp_path / "base", max_shard_size="8KB")
    files, before = {p: p.read_bytes() for p in (tmp_path / "base").iterdir()}, logits(model)
    (adapter := tuned(model, **settings)).save_pretrained(tmp_path / "lora")
    notes = merge(tmp_path)
    got = logits(reopened(tmp_path / "out"))
    assert torch.equal(got, logits(adapter.merge_and_unload())) and not torch.allclose(got, before)
    assert all(path.read_bytes() == data for path, data in files.items())
    assert any("is tied" in note for note in notes) == (case == "tied embedding")
    if case not in ("tied head saved", "more layers"):
        assert fit.misfit(tmp_path / "out", [tmp_path / "base"]) is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "tied"])
def test_added_tokens_come_with_their_tokenizer(tmp_path, kind):
    model = type(tiny()).from_pretrained(published(tiny(kind), tmp_path / "base"))
    model.resize_token_embeddings(70)
    published(adapter := tuned(model), tmp_path / "lora", "new")
    merge(tmp_path)
    assert torch.equal(logits(reopened(tmp_path / "out")), logits(adapter.merge_and_unload()))
    assert '"new"' in (tmp_path / "out/tokenizer.json").read_text()


@pytest.mark.slow
def test_a_classifier_gets_its_head(tmp_path):
    import transformers

    base = published(tiny(), tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    (adapter := tuned(model, task_type="SEQ_CLS")).save_pretrained(tmp_path / "lora")
    merge(tmp_path)
    assert torch.equal(logits(reopened(tmp_path / "out")), logits(adapter.merge_and_unload()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "asked"), [("bfloat16", None), ("float32", "bfloat16"), ("bfloat16", "float32")]
)
def test_it_merges_in_the_wider_dtype(tmp_path, own, asked):
    base = published(tiny().to(getattr(torch, own)), tmp_path / "base")
    model = type(tiny()).from_pretrained(base, dtype="float32" if asked else own)
    (adapter := tuned(model)).save_pretrained(tmp_path / "lora")
    merge(tmp_path, dtype=asked)
    got, dtype = reopened(tmp_path / "out").state_dict(), getattr(torch, asked or own)
    for key, tensor in adapter.merge_and_unload().state_dict().items():
        assert got[key].dtype == dtype and torch.equal(got[key], tensor.to(dtype))


def test_what_makes_no_model_is_refused(tmp_path):
    import peft

    tuned(tiny(), target_modules=_ATTENTION).save_pretrained(tmp_path / "lora")
    bases = {"size mismatch": {"hidden_size": 8}, "unexpected": {"num_hidden_layers": 1}}
    for why, change in (bases | {"missing": {"num_hidden_layers": 3}}).items():
        tiny(**change).save_pretrained(tmp_path / why)
        with pytest.raises(Mismatch, match=f"PEFT says.*{why}"):
            merge(tmp_path, why)
    tiny().model.save_pretrained(tmp_path / "headless")
    with pytest.raises(Mismatch, match="cannot be merged"):
        merge(tmp_path, "headless")
    tiny().config.save_pretrained(tmp_path / "bare")
    with pytest.raises(CkptdError, match="Cannot load --base"):
        merge(tmp_path, "bare")
    tiny().save_pretrained(tmp_path / "base")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny(), prompt).save_pretrained(tmp_path / "lora")
    with pytest.raises(Mismatch, match="learns a prompt"):
        merge(tmp_path)
    os.rename(tmp_path / "lora", tmp_path / "prompt")
    tiny().save_pretrained(tmp_path / "lora")
    with pytest.raises(Mismatch, match="needs an adapter"):
        merge(tmp_path)
    with pytest.raises(CkptdError, match="--base DIR"):
        Options(to="pretrained", merge=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["fetch"], ["follow", "--once"]])
def test_it_merges_what_comes_over_the_network(run, tmp_path, command):
    base, out = published(tiny(), tmp_path / "base"), tmp_path / "out"
    flags = ["--server", run.daemon.grpc, "--no-local", "--to", "pretrained", "--base", base]
    for step in (1, 2):
        adapter = tuned(tiny(), lora_alpha=step)
        adapter.save_pretrained(run / f"step-{step}")
        name = run.client.wait(run / f"step-{step}").name
        result = cli(*command, name, out, *flags, "--merge")
        assert (result.returncode, result.stderr.count("%")) == (0, 0), result.stderr
        assert torch.equal(logits(reopened(out)), logits(adapter.merge_and_unload()))


@pytest.mark.slow
def test_the_client_merges(run, tmp_path):
    base = published(tiny(), tmp_path / "base")
    (adapter := tuned(tiny())).save_pretrained(run / "step-1")
    name = run.client.wait(run / "step-1").name
    out = run.client.fetch(name, tmp_path / "out", to="pretrained", base=base, merge=True)
    assert torch.equal(logits(reopened(out)), logits(adapter.merge_and_unload()))
