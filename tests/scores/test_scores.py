"""Scores: where they come from, and what they choose."""

import json
import math

import numpy as np
import pytest
import torch
from daemons import cli, until
from directories import distributed
from evaluators import saved, scores, trained
from saves import cut, save, weights

import ckptd
from ckptd.client.evaluation import Evaluation, _numbers_in
from ckptd.objects.options import Options
from ckptd.types.scores import Expectation


def test_a_score_outlasts_the_mirror_and_may_come_after_it(serve):
    daemon = serve("--keep-last", 1, "--keep-best", "1:val/pass@1:max")
    for step in (1, 2, 3):
        saved(daemon, step, rotate=step == 1)
    until(lambda: [(r.step, r.mirrored) for r in daemon.client.ls()] == [(3, True), (2, False)])
    done = cli("score", "runs/a/step-2.pt", "val/pass@1=0.5", "loss=2", "--server", daemon.grpc)
    assert done.returncode == 0, done.stderr
    (daemon.runs / "a/step-2.pt").unlink()
    daemon.client.score("runs/a/step-1.pt", {"val/pass@1": torch.tensor(0.25)})
    daemon.client.score("runs/a", {"val/pass@1": 0.125}, loss=1)
    daemon.stop()

    daemon = serve("--keep-last", 1, "--keep-best", "1:val/pass@1:max")
    assert scores(daemon, "val/pass@1") == {1: 0.25, 2: 0.5, 3: 0.125}
    assert daemon.client.load("runs/a@max:val/pass@1", select="step") == 2
    assert "step-2.pt" in daemon.get("/api/models/runs/a/revision/max:loss")[1]
    assert daemon.client.tag(f"{daemon.runs}/a@min:loss", "prod").step == 3
    head, _, second, *_ = cli("history", "runs/a", "--server", daemon.grpc).stdout.splitlines()
    assert (head.split()[-3:], second.split()[-2:]) == (
        ["loss", "val/pass@1", "REMARKS"],
        ["2", "0.5"],
    )

    daemon.client.forget("runs/a", force=True)
    assert not list((daemon.store / "scores").iterdir())


def test_the_best_is_a_valid_save_and_the_first_of_equals(run):
    for step, loss in enumerate((3.0, 1.0, 1.0, 2.0), 1):
        saved(run.daemon, step, run.path.name, loss=loss)
    best = f"{run.name}@min:loss"
    assert [report.step for report in run.client.ls(best)] == [2]
    watch = run.client.watch(best)
    assert next(watch).step == run.client.reject(best).step == 2
    assert next(watch).step == 3
    run.client.tag(best, "prod")
    assert [event.tag for event in run.client.log(best)] == ["prod"]
    run.client.score(f"{run.name}/step-1.pt", loss=0.5)
    assert next(watch).step == 1
    with pytest.raises(ckptd.NoMatch, match=r"has the score los\. The scores there are loss\."):
        run.client.load(f"{run.name}@min:los")


def test_a_save_that_was_only_just_written_gets_the_score_and_not_the_one_before(run):
    for step in (1, 2):
        run.client.score(save(trained(step), run / "last.pt"), accuracy=step)
    assert scores(run.daemon, ref=run.name) == {1: 1, 2: 2}


def test_scores_are_bounded_and_bad_ones_are_refused(run):
    name = saved(run.daemon, 1, run.path.name).name
    run.client.wait(cut(save(trained(2), run / "step-2.pt")))
    run.client.score(name, {f"s{n}": n for n in range(64)})
    for ref, given, words in (
        (name, {"one more": 1}, "as many scores as a save can have"),
        (name, {"x" * 101: 1}, "cannot name a score"),
        (name, {"a\nb": 1}, "cannot name a score"),
        (name, {"s1": math.nan}, "must be a finite number"),
        (name, {"s1": "good"}, "is no number"),
        (name, {}, "at least one score"),
        (f"{run.name}/step-2.pt", {"s1": 1}, "is invalid, so it can have no score"),
    ):
        with pytest.raises(ckptd.CkptdError, match=words):
            run.client.score(ref, given)
    run.client.score(name, s1=-1)
    assert run.client.history(name)[0].scores == {f"s{n}": n for n in range(64)} | {"s1": -1}


def test_scores_reach_the_other_nodes_and_the_bucket(etcd, node, tmp_path):
    remote = ("--remote", f"file://{tmp_path}/far")
    a, b = node("a", *etcd.flags, *remote), node("b", *etcd.flags)
    for step in (1, 2):
        saved(a, step)
    until(lambda: len(b.client.ls()) == 2)
    a.client.score("runs/a/step-1.pt", accuracy=0.9)
    b.client.score("runs/a/step-1.pt", loss=0.1)
    b.client.score("runs/a/step-2.pt", accuracy=0.2)
    until(lambda: len(list((tmp_path / "far/.ckptd/marks").glob("*.json"))) == 3)
    until(lambda: len(list((tmp_path / "far/.ckptd/manifests").glob("*.json"))) == 2)
    for other in (a, b, node("c", *remote, watch=[])):
        assert other.client.history("runs/a")[0].scores == {"accuracy": 0.9, "loss": 0.1}
    assert other.client.load("runs/a@max:accuracy", select="step") == 1


LIGHTNING = {"monitor": "val/loss", "current_score": torch.tensor(0.5), "best_model_score": 0.25}


def lightning(step, *kept):
    callback = LIGHTNING | {"best_k_models": {f"/out/{leaf}": 0.5 for leaf in kept}}
    return {"global_step": step, "callbacks": {"ModelCheckpoint{}": callback}}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (
            {"loss": torch.tensor(0.5), "val_acc": np.float32(0.75), "bleu": 3.0, "reward": 200}
            | {"epoch": 2.0, "lr": 0.1, "loss_scale": 8.0, "n_layers": 2, "best_loss": math.inf},
            {"loss": 0.5, "val_acc": 0.75, "bleu": 3, "reward": 200},
        ),
        ({"callbacks": {"ModelCheckpoint{}": LIGHTNING, "Timer": {}}}, {"val/loss": 0.5}),
        (lightning(4, "epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"), {"val/loss": 0.5}),
        (lightning(4, "a.pt"), {"val/loss": 0.5}),
        (lightning(6, "epoch=1-step=4.ckpt"), {}),
        (None, {}),
    ],
    ids=["top level", "lightning", "same step", "same name", "earlier step", "bare weights"],
)
def test_a_save_states_its_own_scores(run, state, expected):
    bare = weights() | {"logit_bias": torch.tensor(2.0)}
    run.client.wait(save({"model": bare, **state} if state else bare, run / "a.pt"))
    assert run.client.history(run.name)[0].scores == expected


def test_the_trainers_evaluation_counts_only_for_its_own_step(run):
    log = [{"step": 1, "loss": 3.0, "learning_rate": 0.1, "grad_norm": 1.0}]
    log += [{"step": 2, "eval_loss": 2.0, "eval_runtime": 9.0, "epoch": 0.5}]
    for step in (2, 3):
        folder = save(trained(step)["model"], run / "tmp/model.safetensors", "safetensors").parent
        (folder / "config.json").write_text("{}")
        state = {"global_step": step, "log_history": log, "best_metric": 2.0}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        run.client.wait(folder.rename(run / f"checkpoint-{step}"))
    rows = run.client.history(f"{run.name}/checkpoint-*")
    assert [row.scores for row in rows] == [{"loss": 3, "eval_loss": 2}, {"loss": 3}]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (b'loading\n{"a": 1, "b": 2.5, "c": true, "d": "3", "e": [1]}\r\n\n', {"a": 1, "b": 2.5}),
        (b'50%\r100%\r{"a": 1}', {"a": 1}),
        (b'\xef\xbb\xbf{"a": 1}\n', {"a": 1}),
        (b'{"a": 1}\ndone\n', {}),
        (b"{'a': 1}\n", {}),
        (b"\xff\xfe[1]", {}),
        (b"", {}),
    ],
)
def test_only_the_numbers_of_the_last_line_are_scores(output, expected):
    assert _numbers_in(output) == expected


def test_nan_fails_an_expectation_and_a_missing_score_fails_the_command():
    expectations = [Expectation.parse("val/loss<2"), Expectation.parse(" pass@1 >= 7e-1 ")]
    evaluation = Evaluation(command=[], options=Options(), expectations=expectations)
    assert evaluation._scored({"val/loss": 1, "pass@1": 0.7}).shortfall == ""
    kept, shortfall = evaluation._scored({"val/loss": math.nan, "pass@1": 0.69999999})
    assert kept == {"pass@1": 0.69999999}
    assert shortfall.split(", and ") == [
        "val/loss is nan, where < 2 is expected",
        "pass@1 is 0.69999999, where >= 0.7 is expected",
    ]
    with pytest.raises(ckptd.CkptdError, match="--expect needs pass@1"):
        evaluation._scored({"val/loss": 1})


def _dcp(folder):
    distributed(folder, state={"model": weights(), "val_loss": torch.tensor(0.5), "acc": 0.75})


def _with_state(folder):
    save(weights(), folder / "model.pt")
    save({"step": 1, "val_loss": 0.5, "acc": 0.75}, folder / "state.pt")
    save({"factor": 0.1, "best": 2.0, "aux_loss_coef": 0.01}, folder / "scheduler.pt")


def _ranks(folder):
    for rank in range(2):
        state = {"model": weights(rank), "world_size": 2, "val_loss": 0.5, "acc": 0.75}
        save(state | {"loss": rank / 2}, folder / f"rank_{rank}.pt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [_dcp, _with_state, _ranks])
def test_a_directory_states_its_own_scores(run, tmp_path, write):
    write(tmp_path / "step-1")
    run.client.wait((tmp_path / "step-1").rename(run / "step-1"))
    assert [row.scores for row in run.client.history(run.name)] == [{"val_loss": 0.5, "acc": 0.75}]
