"""The whole training state: counters that keep pace, parts that move, and numbers that are sane."""

import copy
import json
import math
import shutil
import time

import numpy as np
import pytest
import torch
from courses import state, verdicts, write
from daemons import until
from directories import trainer, write_json
from safetensors.torch import save_file
from saves import codes, save, weights
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler

import ckptd
from ckptd.tools.history import rows_in
from ckptd.verify.offline import Checker

STEPS = range(20, 121, 20)


def since_80(step):
    return step if step <= 80 else step - 80


def loop(schedule=lambda adam: lr_scheduler.StepLR(adam, 30), every=20, act=None, **parts):
    """A real run's saves. `act(step, parts)` may change or replace any part after a step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 48))
    adam = torch.optim.AdamW(model.parameters(), 1e-3)
    parts = {name: build(model) for name, build in parts.items()}
    parts |= {"model": model, "optimizer": adam, "scheduler": schedule(adam)}
    saves = []
    for step in range(1, 6 * every + 1):
        adam.zero_grad()
        (model(torch.randn(8, 48)) - 1).square().mean().backward()
        adam.step()
        parts["scheduler"].step()
        if act:
            act(step, parts)
        if step % every == 0:
            saves.append(
                copy.deepcopy({"step": step} | {k: p.state_dict() for k, p in parts.items()})
            )
    return saves


def judge(folder, saves):
    write(folder, saves)
    return verdicts(folder)


SCHEDULES = {
    "steps": lambda adam: lr_scheduler.StepLR(adam, 30, 0.5),
    "warm restarts": lambda adam: lr_scheduler.CosineAnnealingWarmRestarts(adam, 40),
    "cycles": lambda adam: lr_scheduler.CyclicLR(adam, 1e-4, 1e-3, 20, cycle_momentum=False),
    "one after another": lambda adam: lr_scheduler.SequentialLR(
        adam, [lr_scheduler.LinearLR(adam, 0.1), lr_scheduler.ExponentialLR(adam, 0.99)], [60]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_that_a_resume_left_out(tmp_path, name):
    def forget(step, parts):
        if step == 81:
            parts["scheduler"] = SCHEDULES[name](parts["optimizer"])

    assert judge(tmp_path / "kept", loop(SCHEDULES[name])) == [""] * 6
    assert judge(tmp_path / "lost", loop(SCHEDULES[name], act=forget))[3:] == ["", "reset", ""]


@pytest.mark.parametrize(
    ("counters", "is_reset"),
    [
        (lambda n: {"sampler": {"epoch": 0, "index": 8 * since_80(n)}}, True),
        (lambda n: {"consumed_samples": 512 * since_80(n)}, True),
        (lambda n: {"lr_schedulers": [{"last_epoch": since_80(n) // 4}]}, True),
        (lambda n: {"scheduler": {"last_epoch": np.int64(since_80(n))}}, True),
        (lambda n: {"lr_schedulers": [{"t": float(n)}, {"t": float(since_80(n))}]}, True),
        (lambda n: {"loader": {"at": since_80(n)}, "epoch_loop": {"batches": n}}, True),
        (lambda n: {"epoch": n // 20, "sampler": {"epoch": since_80(n) // 20}}, True),
        (lambda n: {"scheduler": {"turn": n // 80 % 2 * (n < 100)}}, False),
        (lambda n: {"epoch": n / 80, "loader": {"yielded": since_80(n)}}, False),
        (lambda n: {"loader": {"yielded": n % 82}}, False),
        (lambda n: {"scheduler": {"last_epoch": since_80(n), f"steps_{n > 80}": 9}}, False),
        (lambda n: {"sampler": {"epoch": n // 81, "index": since_80(n)}}, False),
        (lambda n: {"epoch": n // 81, "loader": {"yielded": since_80(n)}}, False),
        (lambda n: {"sampler": {"index": n % 93}}, False),
        (lambda n: {"scheduler": {"last_epoch": min(n, 80)}}, False),
        (lambda n: {"scheduler": {"last_epoch": n - 3 * (n > 80)}}, False),
        (lambda n: {"scaler": {"scale": 1.0, "_growth_tracker": (n - 1) % 80 + 1}}, False),
    ],
    ids=[
        *("a sampler", "samples", "accumulation"),
        *("NumPy", "one of two", "Lightning's loader", "a sampler's epoch", "a low count"),
        *("a fraction of an epoch", "nearly a round", "another scheduler"),
        *("its own epoch", "the run's epoch", "a round", "its end", "skipped steps", "a scaler"),
    ],
)
def test_counters_that_no_longer_follow_the_step(tmp_path, counters, is_reset):
    found = judge(tmp_path, [state(n) | counters(n) for n in STEPS])
    assert found == [""] * 4 + ["reset" * is_reset, ""]


def test_counters_may_hold_anything(tmp_path):
    odd = [math.nan, math.inf, True, -5, 2**200, 1e308, None, torch.tensor(1e308, dtype=float)]

    def holding(n, value):
        counts = dict.fromkeys(("epoch", "num_updates"), value)
        return state(n) | counts | {"sampler": {"index": value}, "scheduler": {"count": value}}

    saves = [holding(n + 1, odd[n // 2] if n % 2 else n + 1) for n in range(2 * len(odd))]
    assert judge(tmp_path, saves) == [""] * len(saves)


@pytest.mark.parametrize(("is_resumed", "status"), [(False, "valid"), (True, "suspect")])
def test_only_a_resume_can_lose_an_optimizer(run, is_resumed, status):
    def begin(attempt):
        fields = {"attempt": attempt, "began": time.time() - 0.01, "ended": None}
        run.client._tell_attempt(str(run.path), "job", 5, **fields)

    begin(1)
    for step in (20, 40):
        run.client.wait(save(state(step), run / f"step-{step}.pt"))
    if is_resumed:
        begin(2)
    report = run.client.wait(save(state(60, count=20), run / "step-60.pt"))
    assert (report.status, codes(report)) == (status, {"reset"})


@pytest.mark.parametrize(("is_resumed", "status"), [(False, "valid"), (True, "suspect")])
def test_a_scheduler_that_is_lost_after_the_first_save(run, is_resumed, status):
    """Its count is the same in both saves, as that of a warm-up that has ended is."""
    held = {"scheduler": {"last_epoch": 20}}
    run.client.wait(save(state(20) | held, run / "step-20.pt"))
    if is_resumed:
        fields = {"attempt": 1, "began": time.time() - 0.01, "ended": None}
        run.client._tell_attempt(str(run.path), "job", 5, **fields)
    report = run.client.wait(save(state(40) | held, run / "step-40.pt"))
    assert (report.status, codes(report)) == (status, {"reset"})


@pytest.mark.parametrize("ending", ["accept", "reject", "go back", "delete"])
def test_the_alarm_on_lost_weights_stays(run, ending):
    def alarms():
        return [alarm.name for alarm in run.client.runs(run.name)[0].bad]

    for step, seed in ((10, 7), (20, 7), (30, 7), (40, 8), (50, 8)):
        report = run.client.wait(save(state(step, seed), run / f"step-{step}.pt"))
    assert report.status == "valid" and alarms() == [f"{run.name}/step-40.pt"]
    if ending == "go back":
        for step in (35, 45, 55, 65):
            run.client.wait(save(state(step, 7), run / f"step-{step}.pt"))
        for step in (35, 10):  # the alarm must not return once rotation has taken step 35
            (run / f"step-{step}.pt").unlink()
        until(lambda: not run.client.ls(f"{run.name}/step-10.pt"))
    elif ending == "delete":
        shutil.rmtree(run.path)
        until(lambda: not alarms())
    else:
        getattr(run.client, ending)(f"{run.name}/step-40.pt")
    assert alarms() == []


def test_a_model_that_stands_still_past_the_end_of_its_schedule(tmp_path):
    def ending_at(end):
        return lambda adam: lr_scheduler.LambdaLR(adam, lambda n: max(0, 1 - n / end))

    assert judge(tmp_path / "a", loop(ending_at(115))) == [""] * 6
    assert judge(tmp_path / "b", loop(ending_at(80))) == [""] * 4 + ["unchanged"] * 2


def test_a_model_that_stands_still_under_an_optimizer_with_no_state(tmp_path):
    sgd = {"optimizer": {"state": {}, "param_groups": [{"lr": 0.0}]}}
    saves = [state(min(n, 80)) | sgd | {"step": n, "running_mean": torch.randn(4)} for n in STEPS]
    assert judge(tmp_path, saves) == [""] * 4 + ["unchanged"] * 2


@pytest.mark.parametrize(("halvings", "expected"), [(1, ""), (0, "unchanged")])
def test_a_step_that_a_scaler_has_skipped(tmp_path, halvings, expected):
    scales = {20: 8.0, 21: 8 / 2**halvings}
    saves = [state(20) | {"step": n, "scaler": {"scale": scale}} for n, scale in scales.items()]
    assert judge(tmp_path, saves) == ["", expected]


def test_layers_that_are_frozen_midway_are_no_fault(tmp_path):
    def freeze(step, parts):
        parts["model"][:2].requires_grad_(step < 50)

    assert judge(tmp_path, loop(act=freeze, teacher=copy.deepcopy)) == [""] * 6


@pytest.mark.parametrize(
    ("kept_as", "saved_as", "until", "expected"),
    [
        (torch.float32, torch.float32, math.inf, ""),
        (torch.float32, torch.bfloat16, math.inf, ""),
        (torch.bfloat16, torch.bfloat16, math.inf, "unchanged"),
        (torch.float32, torch.float32, 200, "unchanged"),
    ],
    ids=["healthy", "rounded when it is saved", "updates that round to nothing", "forgotten"],
)
def test_an_average_that_stands_still(tmp_path, kept_as, saved_as, until, expected):
    def update(step, parts):
        for own, live in zip(parts["ema"].parameters(), parts["model"].parameters(), strict=True):
            if step <= until:
                own.data.mul_(0.9999).add_(live.data.to(kept_as), alpha=0.0001)

    saves = loop(every=50, act=update, ema=lambda model: copy.deepcopy(model).to(kept_as))
    for each in saves:
        each["ema"] = {name: value.to(saved_as) for name, value in each["ema"].items()}
    assert judge(tmp_path, saves)[-1] == expected


def test_an_average_that_has_yet_to_begin(tmp_path):
    assert judge(tmp_path, loop(every=50, swa=torch.optim.swa_utils.AveragedModel)) == [""] * 6


@pytest.mark.parametrize(("optimizers", "expected"), [(2, "unchanged"), (1, "")])
def test_one_of_two_models_stops_though_its_optimizer_goes_on(tmp_path, optimizers, expected):
    def both(n):
        own = {"critic": state(min(n, 80), 1)["model"]}
        return (
            state(n) | own | ({"critic_optim": state(n, 1)["optimizer"]} if optimizers > 1 else {})
        )

    assert judge(tmp_path, list(map(both, STEPS))) == [""] * 4 + [expected] * 2


@pytest.mark.parametrize("own_count", [{}, {"num_updates"}])
def test_an_agent_that_is_saved_more_often_than_it_updates(tmp_path, own_count):
    def at(frames, most=math.inf):
        count = frames // 2048 * 320
        counts = dict.fromkeys(own_count, count)
        return state(min(count, most) + 1) | {"step": frames} | counts

    frames = range(3000, 9000, 1000)
    assert judge(tmp_path / "healthy", list(map(at, frames))) == [""] * 6
    stuck = judge(tmp_path / "stuck", [at(n, most=320) for n in frames])
    assert ("unchanged" in stuck) == bool(own_count)


@pytest.mark.parametrize(
    ("held", "status"),
    [
        ({"scaler": {"scale": 0.0, "growth_factor": 2.0}}, "suspect"),
        ({"MixedPrecision": {"scale": 1e-20}}, "suspect"),
        ({"optimizer": {"grad_scaler": {"scale": torch.zeros(1)}}}, "suspect"),
        ({"amp_state": {"scale": 0.0, "_growth_tracker": 0}}, "suspect"),
        ({"amp": {"loss_scaler0": {"loss_scale": 0.0}}}, "suspect"),
        ({"fp16": {"loss_scale": -1}, "target_scaler": {"scale": 1e-7}}, "valid"),
        ({"scaler": {"scale": 0.125, "growth_factor": 2.0}}, "valid"),
        ({"args": {"loss_scale": 0}, "layer": {"scale": 0.0}}, "valid"),
        ({"bn.running_var": torch.tensor([1, -1e-3])}, "suspect"),
        ({"bn.running_var": torch.tensor([1, 0, -0.0, -1e-9])}, "valid"),
        ({"opt": {"exp_avg_sq": torch.tensor([1, 2, -1e-9]).bfloat16()}}, "suspect"),
        ({"opt": {"exp_avg_sq": torch.tensor([-1.0, 1, 2])[1:]}}, "valid"),
        ({"metrics": {"confusion": torch.full((3, 3), math.nan)}}, "valid"),
        ({"per_class": torch.tensor([0.5, math.nan])}, "valid"),
        ({"obs_mean": torch.tensor([0.5, math.nan])}, "suspect"),
        ({"prompt": torch.tensor([math.nan] * 2)}, "suspect"),
    ],
)
def test_the_numbers_beside_a_model(tmp_path, held, status):
    assert ckptd.check(save({"model": weights()} | held, tmp_path / "a.pt")).status == status


FALLING = [4 * 0.9**n + 0.3 for n in range(40)]
NOISY = (torch.rand(200, generator=torch.Generator().manual_seed(0)) ** 2).tolist()


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("loss", FALLING + [4.0] * 5, {"diverged"}),
        ("loss", FALLING + [4.0] * 2, set()),
        ("loss", FALLING + [4.0] * 9 + [1.0], set()),
        ("loss", [4.0] * 50, set()),
        ("loss", [0.9, *NOISY, *[0.8] * 5], set()),
        ("grad_norm", [1.0] * 9 + [math.nan, math.inf] * 10, {"non_finite"}),
        ("grad_norm", [1.0] * 9 + [math.inf] * 4, set()),
        ("grad_norm", [math.inf] * 30, set()),
    ],
)
def test_what_a_trainer_has_logged(tmp_path, key, values, expected):
    assert grave(ckptd.check(with_log(tmp_path, key, values))) == expected


def with_log(top, key, values):
    directory = trainer(top / f"checkpoint-{len(values)}", len(values))
    log = [{"step": step, key: value} for step, value in enumerate(values, 1)]
    write_json(directory / "trainer_state.json", {"global_step": len(values), "log_history": log})
    return directory


def grave(report):
    return {item.code for item in report.findings if item.severity != "note"}


def test_a_loss_that_was_accepted_may_stay_high(run):
    assert run.client.wait(with_log(run.path, "loss", FALLING + [4.0] * 5)).status == "suspect"
    run.client.accept(f"{run.name}/checkpoint-45")
    assert run.client.wait(with_log(run.path, "loss", FALLING + [4.0] * 9)).status == "valid"


@pytest.mark.parametrize(
    ("name", "metadata", "status"),
    [
        ("style-step00000500", None, "suspect"),
        ("style_000000500", None, "suspect"),
        ("style", {"ss_steps": "500"}, "suspect"),
        ("style", {"training_info": json.dumps({"step": 500})}, "suspect"),
        ("style", {"training_info": "[", "ss_steps": "0"}, "valid"),
        ("style_r16", None, "valid"),
    ],
)
def test_a_lone_adapter_that_states_its_step(tmp_path, name, metadata, status):
    pair = {"unet.lora_down.weight": torch.randn(4, 8), "unet.lora_up.weight": torch.zeros(8, 4)}
    save_file(pair, path := tmp_path / f"{name}.safetensors", metadata)
    assert ckptd.check(path).status == status


@pytest.mark.parametrize(("gradient", "status"), [(0, "valid"), (1, "suspect")])
def test_an_adapter_is_untrained_only_once_it_has_had_a_gradient(tmp_path, gradient, status):
    model = {"q.lora_A.weight": torch.randn(4, 8), "q.lora_B.weight": torch.zeros(8, 4)}
    slot = {"step": torch.tensor(9.0), "exp_avg": torch.full((8, 4), float(gradient))}
    value = {"step": 9, "model": model, "optimizer": {"state": {0: slot}, "param_groups": [{}]}}
    assert ckptd.check(save(value, tmp_path / "a.pt")).status == status


@pytest.mark.parametrize(
    "change",
    [
        lambda model: prune.l1_unstructured(model[0], "weight", 0.2),
        lambda model: parametrizations.weight_norm(model[0]),
        lambda model: model.insert(0, nn.Identity()),
    ],
    ids=["pruning", "a parametrization", "new names"],
)
def test_a_save_that_loses_none_of_its_parameters(tmp_path, change):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 48), nn.Linear(48, 8))
    before = copy.deepcopy(model.state_dict())
    change(model)
    states = [before, model.state_dict(), before, dict(list(before.items())[:-1])]
    found = judge(tmp_path, [{"step": n, "model": each} for n, each in enumerate(states, 1)])
    assert found == ["", "", "", "structure_changed"]


@pytest.mark.parametrize(
    ("strip", "expected"),
    [
        (lambda s: {"model": s["model"]}, ""),
        (lambda s: {k: w.half() for k, w in s["ema"].items()}, ""),
        (lambda s: {"model": dict(list(s["model"].items())[1:])}, "structure_changed"),
        (lambda s: {k: s[k] for k in ("model", "ema", "optimizer")}, "structure_changed"),
        (lambda s: {"model": {}}, "structure_changed"),
    ],
    ids=["the model", "its average", "less a layer", "less a model that it trains", "nothing"],
)
def test_a_last_save_that_is_stripped_for_release(tmp_path, strip, expected):
    def full(n):
        return state(n) | {"ema": state(n - 1)["model"], "critic": weights(n)}

    write(tmp_path, [full(10), strip(full(20)) | {"step": 20}])
    assert [" ".join(row.codes) for row in rows_in(str(tmp_path), Checker(), print)] == [
        "",
        expected,
    ]
