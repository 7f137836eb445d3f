"""A directory of which a trainer rewrote only some files, and the healthy ones that look so."""

import os
import shutil
import tempfile
import time
import zlib
from pathlib import Path

import courses
import pytest
import torch
from daemons import cli
from directories import age
from loaders import assert_same
from saves import codes, save, weights

import ckptd
from ckptd.store import attempts
from ckptd.store.attempts import Attempt
from ckptd.verify.offline import Checker

HOUR = 3600


def state(step, seed=0):
    """Each test has its own, since equal files in a daemon's mirrors are links with one mtime."""
    return courses.state(step, seed + zlib.crc32(os.getenv("PYTEST_CURRENT_TEST", "").encode()))


def model(step, seed=0):
    return state(step, seed)["model"]


def optimizer(step):
    return state(step)["optimizer"]


# What a trainer writes at a step, in its order.
LAYOUTS = {
    "ranks": lambda n: {f"rank_{rank}.pt": model(n, rank) for rank in range(3)},
    "model first": lambda n: {"model.pt": model(n), "optimizer.pt": optimizer(n)},
    "optimizer first": lambda n: {"optimizer.pt": optimizer(n), "model.pt": model(n)},
    "two networks": lambda n: {"bert_base.pt": state(n), "critic.pt": state(n, 1)},
    "an average": lambda n: {"model.pt": state(n), "ema.pt": model(n, 1)},
    "a scheduler": lambda n: {"model.pt": state(n), "scheduler.pt": {"last_epoch": n}},
}


def write(directory, files, hours_ago=0.0):
    """An old file is moved into place, so that a daemon never sees it with another time."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as aside:
        where = Path(aside) if hours_ago else directory
        paths = [age(save(value, where / name), hours_ago * HOUR) for name, value in files.items()]
        for path in paths:
            shutil.move(path, directory / path.name)
    return directory


def all_but_last(files):
    return dict(list(files.items())[:-1])


def verdicts(directory):
    checker = Checker()
    judged = checker.judge_all(checker.find(str(directory), print).checkpoints, print)
    return [
        "mixed" if "mixed_save" in codes(outcome.report) else outcome.report.status
        for _, outcome in judged
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_earlier_save_is_served_until_all_files_have_been_saved_over(run, tmp_path, layout):
    files, last = LAYOUTS[layout], run / "last"
    assert run.client.wait(write(last, files(100), hours_ago=0.01)).status == "valid"
    report = run.client.wait(write(last, all_but_last(files(200))))
    assert (report.status, "mixed_save" in codes(report)) == ("suspect", True)
    got = run.client.fetch(run.name, tmp_path / "got")
    for name, value in files(100).items():
        assert_same(torch.load(got / name), value)
    assert run.client.wait(write(last, files(200))).status == "valid"


@pytest.mark.parametrize(
    "change",
    [
        lambda last: os.utime(last / "model.pt"),
        lambda last: save(optimizer(100) | {"param_groups": [{"lr": 0.1}]}, last / "optimizer.pt"),
        lambda last: save(weights(), last / "model_fp16.pt"),
        lambda last: write(last, LAYOUTS["model first"](200)),
    ],
    ids=["a touch", "an edit of the learning rate", "an export", "a save that skips the frozen"],
)
def test_other_changes_to_some_files_are_no_mix(run, change):
    files = LAYOUTS["model first"](100) | {"vae.pt": weights(), "teacher.pt": state(50)}
    files |= {"feature_scaler.pt": {"mean": torch.ones(4)}, "rng_1.pt": {"step": 100}}
    assert run.client.wait(write(run / "last", files, hours_ago=1)).status == "valid"
    change(run / "last")
    assert run.client.wait(run / "last").status == "valid"


def test_an_export_need_not_be_made_again_though_its_name_is_near_an_optimizers(run):
    files, last = LAYOUTS["model first"], run / "last"
    write(last, files(100), hours_ago=1)
    assert run.client.wait(write(last, {"model_optimized.pt": weights()}, 0.9)).status == "valid"
    assert run.client.wait(write(last, files(200))).status == "valid"


def test_a_part_that_is_saved_again_unchanged_hides_no_mix(run):
    frozen, files, last = {"vae.pt": model(1, 5)}, LAYOUTS["model first"], run / "last"
    for step, hours_ago in ((100, 2), (200, 1)):
        assert run.client.wait(write(last, frozen | files(step), hours_ago)).status == "valid"
    assert "mixed_save" in codes(run.client.wait(write(last, frozen | all_but_last(files(300)))))


def test_a_bare_network_has_to_be_saved_once_it_has_been_seen_to_move(run):
    for step, hours_ago in ((100, 0.02), (200, 0.01)):
        files = {"generator.pt": model(step), "discriminator.pt": model(step, 1)}
        assert run.client.wait(write(run / "last", files, hours_ago)).status == "valid"
    write(run / "last", {"generator.pt": model(300)})
    assert "mixed_save" in codes(run.client.wait(run / "last"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_times_alone_tell_only_of_ranks(tmp_path, layout):
    """Another file may have been touched or edited."""
    files = LAYOUTS[layout]
    write(tmp_path / "step-100", files(100), hours_ago=3)
    write(tmp_path / "step-200", files(200), hours_ago=2)
    assert verdicts(tmp_path) == ["valid", "valid"]
    write(tmp_path / "step-200", all_but_last(files(200)))
    assert verdicts(tmp_path) == ["valid", "mixed" if layout == "ranks" else "valid"]


def test_files_that_are_always_late_frozen_or_exported_are_no_mix(tmp_path):
    frozen = write(tmp_path / "base", {"part_0.pt": model(1)}, hours_ago=4) / "part_0.pt"
    for step, hours_ago in ((100, 4), (200, 3), (300, 2)):
        directory = tmp_path / f"out/step-{step}"
        write(directory, {"part_1.pt": model(step, 1)}, hours_ago)
        shutil.copy2(frozen, directory)
        write(directory, {"optimizer.pt": optimizer(step)}, hours_ago - 0.5)
        write(directory, {"half.pt": weights(step)}, hours_ago - (step > 100))
    assert verdicts(tmp_path / "out") == ["valid"] * 3


@pytest.mark.parametrize(
    ("name", "other", "hours_ago", "status"),
    [
        ("optim.pt", {"step": 100, "optimizer": optimizer(100)}, 1, "suspect"),
        ("optim.pt", {"step": 100, "optimizer": optimizer(100)}, 0, "suspect"),
        ("optim.pt", {"step": 200, "optimizer": optimizer(50)}, 1, "valid"),
        ("optim.pt", {"num_updates": 50, "optimizer": optimizer(50)}, 0, "valid"),
        ("sampler.pt", {"step": 7, "order": torch.arange(9)}, 0, "valid"),
        ("vae.pt", {"step": 90_000, "model": weights()}, 1, "valid"),
    ],
)
def test_only_a_model_and_its_optimizer_must_state_one_step(
    tmp_path, name, other, hours_ago, status
):
    write(tmp_path / "last", {name: other}, hours_ago)
    write(tmp_path / "last", {"model.pt": {"step": 200, "model": model(200)}})
    assert ckptd.check(tmp_path / "last").status == status


@pytest.mark.parametrize(("name", "status"), [("critic.pt", "suspect"), ("best.pt", "valid")])
def test_two_files_of_one_shape_must_state_one_step(tmp_path, name, status):
    write(tmp_path / "step-2", {name: state(100)}, hours_ago=1)
    write(tmp_path / "step-2", {"actor.pt": state(200, 1)})
    assert ckptd.check(tmp_path / "step-2").status == status


@pytest.mark.parametrize(
    ("second", "ended", "is_mixed"),
    [("rank_1.pt", None, True), ("export.pt", None, False), ("rank_1.pt", 1, False)],
    ids=["a rank", "an export", "a touch after the job"],
)
def test_files_of_two_attempts_are_no_save(run, tmp_path, second, ended, is_mixed):
    began = time.time() - 10
    write(step := run / "step-1", {"rank_0.pt": model(1)}, hours_ago=20 / HOUR)
    ended = ended and began + ended
    run.client._tell_attempt(str(run.path), "job", 5, attempt=2, began=began, ended=ended)
    write(step, {second: model(1, 1)})
    assert ("mixed_save" in codes(run.client.wait(step))) == is_mixed

    shutil.copytree(run.path, out := tmp_path / "out")
    (folder := attempts.folder_of(store := tmp_path / "store", str(out))).mkdir(parents=True)
    attempts.write(folder, Attempt(number=2, directory=str(out), began=began, ended=ended))
    assert ("two attempts" in cli("latest", out, "--store", store).stderr) == is_mixed
