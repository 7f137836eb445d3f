"""Real transformers models of a few kilobytes, and the ways in which trainers save them."""

import math

import pytest
import torch
from saves import save

TOKENS = torch.arange(3, 11)[None]
_TEXT = {
    "vocab_size": 61,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_VISION = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
_VISION |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
KINDS = {
    "plain": ("LlamaForCausalLM", _TEXT),
    "tied": ("LlamaForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "renamed head": ("GPTNeoXForCausalLM", _TEXT),
    "fused experts": ("MixtralForCausalLM", _TEXT | {"num_local_experts": 11}),  # 10 sorts before 2
    "moved prefixes": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _VISION | {"num_attention_heads": 2},
        },
    ),
}


def tiny(kind="plain", seed=0, **changes):
    name, config = KINDS[kind]
    model_class = getattr(pytest.importorskip("transformers"), name)
    return randomized(model_class(model_class.config_class(**config | changes)), seed)


def randomized(model, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def published(model, directory, word="base"):
    """With a tokenizer in which `word` is token 1."""
    import tokenizers
    import transformers

    model.save_pretrained(directory)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, word: 1}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(directory)
    return directory


def prefixed(prefix, model):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def moments(model):
    state = {key: {"exp_avg": torch.rand_like(p) + 1} for key, p in model.named_parameters()}
    return {"state": state, "param_groups": [{"lr": 0.1}]}


def zero(directory, model, stage, ranks=3):
    """As DeepSpeed 0.20 saves it, with one parameter frozen and the rest in two subgroups."""
    (frozen, weight), *trained = model.named_parameters()
    names = {id(p): name for name, p in model.named_parameters()}
    aliases = model.named_parameters(remove_duplicate=False)
    common = {
        "param_shapes": [{name: p.shape for name, p in trained}],
        "frozen_param_shapes": {frozen: weight.shape},
        "shared_params": {name: names[id(p)] for name, p in aliases if names[id(p)] != name},
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": stage}},
    }

    def share(parameter, rank):
        each = math.ceil(parameter.numel() / ranks)
        flat = torch.cat([parameter.detach().flatten(), torch.zeros(each * ranks)])
        return flat[rank * each :][:each].clone()

    for rank in range(ranks):
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        flats = [
            torch.cat([share(p, rank) for _, p in part]) for part in (trained[:4], trained[4:])
        ]
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        state = {"partition_count": ranks, "zero_stage": stage, key: flats}
        save({"optimizer_state_dict": state}, directory / f"{stem}_optim_states.pt")
        if stage == 3:
            own = {
                "module": {name: torch.empty(0) for name in model.state_dict()},
                "frozen_param_fragments": {frozen: share(weight, rank)},
            }
            save(common | own, directory / f"{stem}_model_states.pt")
    if stage < 3:
        save(common | {"module": model.state_dict()}, directory / "mp_rank_00_model_states.pt")
    return directory
