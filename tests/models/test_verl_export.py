"""`--to pretrained` of per-rank DTensors, with the config and tokenizer where verl keeps them."""

import pytest
import torch
from dtensors import actor
from tiny_models import logits, published, tiny
from torch.distributed.tensor import Shard

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_actor_is_joined_and_the_critic_passed_over(run, tmp_path):
    step, model = tmp_path / "global_step_1", tiny("fused experts", 1)
    for role, each in [("actor", model), ("critic", tiny("fused experts", 2))]:
        actor(step / role, (2,), [Shard(0)], each.state_dict())
        (published(each, step / role / "huggingface", role) / "model.safetensors").unlink()
    torch.save({"position": 1}, step / "data.pt")
    run.client.wait(step.rename(run / step.name))
    dest = run.client.fetch(run.name, tmp_path / "model", to="pretrained")
    assert torch.equal(logits(type(model).from_pretrained(dest)), logits(model))
    assert transformers.AutoTokenizer.from_pretrained(dest).convert_tokens_to_ids("actor") == 1
