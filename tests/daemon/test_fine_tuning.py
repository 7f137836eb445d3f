"""A real model is fine-tuned beside a daemon, while three kinds of inference node take it up."""

import contextlib
import subprocess
import sys

import pytest
import torch
from daemons import following, hub_environment, until

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(900)]

MODEL = "distilbert/distilgpt2"
NODE = """
import sys, ckptd, torch, transformers as hf
server, ref, config, out = sys.argv[1:]
model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(config)).eval()
with ckptd.Client(server, local=False) as client:
    for report in client.watch(ref):
        client.load_into(model, f"{report.name}@{report.version}")
        torch.save(model(torch.arange(8)[None]).logits, f"{out}/live-{report.step}")
        print(report.step, flush=True)
"""
STOCK = """
import sys, torch, transformers as hf
model = hf.AutoModelForCausalLM.from_pretrained("runs", revision=sys.argv[1])
torch.save(model(torch.arange(8)[None]).logits, sys.argv[2])
assert "ckptd" not in sys.modules
"""


def logits(model):
    return model.eval()(torch.arange(8)[None]).logits


@pytest.mark.slow
def test_every_node_computes_what_the_trainer_does(run, tmp_path):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    model.config.save_pretrained(tmp_path / "config")
    optimizer, dest = torch.optim.SGD(model.parameters(), 1e-3), tmp_path / "followed"
    command = [sys.executable, "-c", NODE, run.daemon.grpc, run.name, tmp_path / "config", tmp_path]
    with contextlib.ExitStack() as stack:
        stack.enter_context(following(run.daemon.grpc, run.name, dest))
        node = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(node.kill)
        for step in (1, 2, 3, 4):
            optimizer.zero_grad()
            model.train()(batch := torch.randint(1000, (2, 16)), labels=batch).loss.backward()
            optimizer.step()
            state = model.state_dict()
            if step in (2, 4):
                state["transformer.ln_f.bias"] = torch.full((768,), torch.nan)
            model.save_pretrained(run / f"step-{step}", state_dict=state)
            if run.client.wait(run / f"step-{step}").status == "suspect":
                continue
            assert node.stdout.readline() == f"{step}\n"
            assert torch.equal(torch.load(tmp_path / f"live-{step}"), expected := logits(model))
            until(lambda step=step: dest.resolve().name == f"step-{step}")
            assert torch.equal(logits(type(model).from_pretrained(dest)), expected)

        stock = [sys.executable, "-c", STOCK, run.path.name, tmp_path / "stock"]
        subprocess.run(stock, env=hub_environment(run.daemon, tmp_path), cwd=tmp_path, check=True)
        assert torch.equal(torch.load(tmp_path / "stock"), expected)
    assert sorted(path.name for path in tmp_path.glob("live-*")) == ["live-1", "live-3"]
    assert (tmp_path / "follow.log").read_text().count("is now") == 2
