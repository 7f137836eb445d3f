"""The saves and marks that a release is given to store."""

import json
import shutil

import torch
from daemons import CKPTD, until
from directories import age, pretrained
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


def flags(top, is_first_release):
    """The first release took each step directory for a run, and so kept them all unasked."""
    (top / "ckptd.toml").write_text(_CONFIG)
    kept = [] if is_first_release else ["--keep-last", 5, "--remote-keep-last", 5]
    return ["--config", top / "ckptd.toml", "--grace", 25, *kept]


def write_before_the_store(runs):
    """A daemon that starts on these judges only the last."""
    for step in (1, 2, 3):
        age(save(state(400 + step), runs / f"old/step-{step}.pt"), 100 - 10 * step)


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
    if not code.is_first_release:
        _write_steps_and_orders(daemon)
    return json.loads(code.cli("ls", "--json", "--server", daemon.grpc))


def _write_steps_and_orders(daemon):
    client, runs = daemon.client, daemon.runs

    def step(name, number):
        save(state(number), runs / name / "model.pt", device="cuda:0")
        save({"exp_avg": state(-number)["weight"]}, runs / name / "optim.pt", device="cuda:0")
        assert client.wait(runs / name).status == "valid"

    for number in (1, 2):
        step(f"rolled/step_{number}", 500 + number)
        client.tag(f"runs/rolled/step_{number}/model.pt", "live")
    step("over/last", 601)
    client.tag("runs/over/last/model.pt", "first")
    step("over/last", 602)
    client.wait(save(state(700), runs / "grown/step_1/model.pt", device="cuda:0"))
    client.tag("runs/grown", "lone")
    client.wait(pretrained(runs / "grown/step_1/export", state=state(701)).parent)
    client.wait(save(state(800) | {"bias": state("nan")["weight"]}, runs / "accepted/step-1.pt"))
    client.accept("runs/accepted")
    until(lambda: not daemon.metric("upload_lag_seconds"))
    client.reject("runs/rolled/step_2")
    shutil.rmtree(runs / "rolled/step_1")
    until(lambda: not client.ls("runs/rolled/step_1")[0].source_exists)
    client.wait(cut(save(state(900), runs / "forgotten/step-1.pt")))
    client.forget("runs/forgotten")


def run_job(code, top):
    """A job in `top/out`, with the default store. It rejects step 3, and step 2 is then lost."""
    ckptd, script = " ".join(CKPTD), f"mkdir {top}/out"
    for step in (1, 2, 3):
        made = save(state(step), top / f"made/step-{step}.pt", device="cuda:0")
        script += f" && cp {made} {top}/out && {ckptd} wait {top}/out/{made.name}"
    script += f" && {ckptd} reject out/step-3.pt"
    job = ["run", top / "out", "--min-free", 0, "--", "sh", "-c", script]
    code.cli(*job, XDG_STATE_HOME=str(top / "state"))
    (top / "out/step-2.pt").unlink()


def write_shares(daemons):
    """One save, of which each of these --node-local daemons has one rank's file."""
    for rank, daemon in enumerate(daemons):
        value = state(rank) | {"world_size": len(daemons)}
        save(value, daemon.runs / f"spread/step-1/rank_{rank}.pt", device="cuda:0")
    for daemon in daemons:
        until(lambda d=daemon: d.run("spread").mirrored() == ["step-1"])
        daemon.run("spread").becomes("step-1", "valid")
