"""Which versions a running engine can take."""

import pytest
import torch
from directories import write_json
from language_models import HEAD, llama
from safetensors.torch import save_file

from ckptd.client.following import fit


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (
            {"words": 40},
            f"{HEAD} has gone from [64, 64] to [40, 64]; "
            "vocab_size in config.json has gone from 64 to 40",
        ),
        ({"without": [HEAD]}, f"it lacks {HEAD}"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps in config.json has gone from 1e-05 to 0.1"),
        (
            {"rope_scaling": {"factor": 2}},
            "rope_scaling.factor in config.json has gone from null to 2",
        ),
        ({"template": "{{ 1 }}"}, "the chat template has changed"),
        ({"transformers_version": "9", "use_cache": False, "dtype": "bfloat16"}, None),
        ({"attention_dropout": 0.1, "rope_scaling": None, "pad_token_id": 0}, None),
    ],
)
def test_only_a_change_that_an_engine_would_miss_needs_a_restart(tmp_path, change, why):
    assert fit.misfit(llama(tmp_path / "new", 2, **change), [llama(tmp_path / "old", 1)]) == why


def test_a_tied_head_may_be_left_out_but_no_other_tensor_added(tmp_path):
    old = llama(tmp_path / "old", 1, tie_word_embeddings=True)
    new = llama(tmp_path / "new", 2, tie_word_embeddings=True, without=[HEAD])
    assert fit.misfit(new, [old]) is None
    save_file({"extra": torch.ones(1)}, new / "more.safetensors")
    assert fit.misfit(new, [old]) == "it adds extra"
    write_json(new / "model.safetensors.index.json", {"weight_map": {"a": "model.safetensors"}})
    assert fit.misfit(new, [old]) is None


def test_a_template_counts_wherever_it_is_kept_and_a_save_may_have_none(tmp_path):
    root, bare, new = (llama(tmp_path / name, 1) for name in ("root", "bare", "new"))
    for directory in (root, bare):
        (directory / "chat_template.jinja").unlink()
    write_json(root / "tokenizer_config.json", {"chat_template": "{{ messages }}"})
    assert fit.misfit(bare, [root]) is None and fit.misfit(new, [bare, root]) is None
    assert fit.misfit(new, [bare]) == "the chat template has changed"
    write_json(bare / "tokenizer_config.json", {})
    assert fit.misfit(bare, [root]) == "the chat template has changed"


def test_the_tokenizer_and_the_stop_tokens_count(tmp_path):
    old, new = llama(tmp_path / "old", 1), llama(tmp_path / "new", 2)
    write_json(old / "generation_config.json", {"eos_token_id": 2})
    write_json(new / "generation_config.json", {"eos_token_id": [2]})
    write_json(old / "tokenizer.json", {"model": {"vocab": {"a": 0}}})
    write_json(new / "tokenizer.json", {"model": {"vocab": {"a": 0}}, "padding": {"pad_id": 0}})
    assert fit.misfit(new, [old]) is None
    write_json(new / "generation_config.json", {"eos_token_id": [2, 3]})
    assert "eos_token_id in generation_config.json" in fit.misfit(new, [old])
    write_json(new / "tokenizer.json", {"model": {"vocab": {"b": 0}}})
    assert fit.misfit(new, [old]).endswith("; tokenizer.json differs in model.vocab")


def test_each_key_that_differs_is_named(tmp_path):
    old = llama(tmp_path / "old", 1)
    new = llama(tmp_path / "new", 2, template="", rms_norm_eps=0.1, rope_theta=5)
    write_json(old / "tokenizer.json", {"model": {"vocab": {"a": 0}, "merges": []}})
    parts = {"added_tokens": [{"id": 1}], "normalizer": {"type": "NFC"}, "pre_tokenizer": None}
    write_json(new / "tokenizer.json", {"model": {"vocab": {"a": 0}, "merges": ["a a"]}} | parts)
    assert fit.misfit(new, [old]) == (
        "the chat template has changed; config.json differs in rms_norm_eps, rope_theta; "
        "tokenizer.json differs in added_tokens, model.merges, normalizer.type"
    )


@pytest.mark.parametrize("text", ["[]", "{", '{"a":' * 2000 + "1" + "}" * 2000], ids=len)
def test_a_directory_with_an_odd_config_is_no_model(tmp_path, text):
    (llama(tmp_path, 1) / "config.json").write_text(text)
    assert not fit.is_model(tmp_path)
