"""The saves and marks that a release is given to store."""

import json

import torch
from daemons import until
from directories import pretrained
from saves import cut, save

# More steps than the default --keep-last, so that taking them for one series would lose some.
STEPS = (10, 20, 30, 40, 50)

_CONFIG = """
[runs."runs/best"]
keep_last = 1
keep_best = "1:loss"

[runs."runs/later"]
keep_last = 1
"""


def state(step):
    return {"weight": torch.full((4, 4), float(step))}


def flags(top):
    (top / "ckptd.toml").write_text(_CONFIG)
    return ["--config", top / "ckptd.toml", "--grace", 25]


def write(code, daemon):
    """Fill a daemon that has `flags` and an object store. Returns its own `ls --json`."""

    def publish(value, name):
        daemon.client.wait(save(value, daemon.runs / name, device="cuda:0"))

    for step in (1, 2, 3):
        publish(state(step), f"a/step-{step}.pt")
    daemon.client.wait(cut(save(state(4), daemon.runs / "a/step-4.pt", device="cuda:0")))
    publish(state("nan"), "a/step-5.pt")
    daemon.client.wait(pretrained(daemon.runs / "b/checkpoint-5", state=state(5)))
    for step in STEPS:
        publish(state(step), f"c/step_{step}/model.pt")
        publish({"exp_avg": state(-step)["weight"]}, f"c/step_{step}/optim.pt")
        publish(state(100 + step), f"d/step_{step}/model.pt")
    for step in (1, 2):
        publish(state(200 + step) | {"loss": float(step)}, f"best/step-{step}.pt")
    until(lambda: not daemon.metric("upload_lag_seconds"))  # a rejected save is not uploaded

    daemon.client.tag("runs/a/step-1.pt", "prod")
    daemon.client.tag("runs/c/step_10/model.pt", "keep")
    for step in (10, 20):  # one tag in two series, which a later release may see as one
        daemon.client.tag(f"runs/d/step_{step}/model.pt", "eval")
    daemon.client.reject("runs/a")
    return json.loads(code.module("ckptd", "ls", "--json", "--server", daemon.grpc))
