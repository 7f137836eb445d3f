"""`follow --to pretrained`."""

import os

import pytest
import torch
from daemons import following, until
from saves import save
from tiny_models import logits, prefixed, published, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_the_link_is_a_model_and_stays_when_a_version_makes_none(run, tmp_path):
    def publish(step):
        saved = save(prefixed("module.", model) | {"step": step}, run / f"step-{step}.pt")
        assert run.client.wait(saved).status == "valid"

    model, link = tiny(seed=1), tmp_path / "model"
    flags = ["--to", "pretrained", "--base", published(tiny(), tmp_path / "base")]
    publish(1)
    with following(run.daemon.grpc, run.name, link, *flags) as (_, log):
        first = until(lambda: link.exists() and os.readlink(link), 120)
        model.lm_head.weight.data *= 1.01
        publish(2)
        second = until(lambda: os.readlink(link) != first and os.readlink(link))
        expected = logits(model)
        model.lm_head.bias = torch.nn.Parameter(torch.ones(61))
        publish(3)
        until(lambda: "no place for lm_head.bias" in log.read_text())
    assert os.readlink(link) == second and "Trying again" not in log.read_text()
    assert torch.equal(logits(type(model).from_pretrained(link)), expected)
