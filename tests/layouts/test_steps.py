"""Step directories, data sets and `latest`, with no daemon."""

import json
import os
import shutil
import time

import pytest
import torch
from daemons import cli
from directories import adam, age, by_hand, pretrained, trainer
from saves import codes, cut, save, weights

import ckptd
from ckptd.layouts import steps
from ckptd.layouts.candidates import Candidates
from ckptd.resume.latest import latest
from ckptd.verify.offline import Checker

NESTED = ("actor/model.pt", "actor/optim.pt", "critic/model.pt", ".metadata.json", "data.pt")


def reports(top, **globs):
    checker = Checker(candidates=Candidates(**globs))
    judged = checker.judge_all(checker.find(str(top), print).checkpoints, print)
    return {os.path.relpath(save.path, top): outcome.report for save, outcome in judged}


def statuses(top, **globs):
    return {name: report.status for name, report in reports(top, **globs).items()}


def newest(top, **globs):
    path = latest(str(top), None, Checker(candidates=Candidates(**globs)), print)
    return path and os.path.relpath(path, top)


@pytest.mark.parametrize(
    "name",
    [
        "step_{}",
        "global_step_{}",
        "{}000",
        "epoch={}",
        "snapshot_{}",
        "{}00_steps",
        "2026-03-0{}_10-00-00",
        "checkpoint_2026-03-0{}",
    ],
)
@pytest.mark.parametrize("written", range(1, len(NESTED)))
def test_a_step_is_missing_a_file_wherever_its_writer_died(tmp_path, name, written):
    first, second = name.format(1), name.format(2)
    by_hand(tmp_path / first, 1, NESTED)
    by_hand(tmp_path / second, 2, NESTED[:written])
    found = reports(tmp_path)
    assert {n: (r.status, r.format) for n, r in found.items()} == {
        first: ("valid", "directory"),
        second: ("invalid", "directory"),
    }
    assert {item.file for item in found[second].findings} == set(NESTED[written:])
    assert newest(tmp_path) == first


def test_logs_temporary_files_and_late_exports_are_no_parts(tmp_path):
    first = by_hand(tmp_path / "step_1", 1)
    for clutter in ("train.log", "model.pt.tmp", ".DS_Store", "README.md", "notes.txt~"):
        (first / clutter).write_text("text")
    age(first, 3000)
    age(pretrained(first / "export"), 1000)
    by_hand(tmp_path / "step_2", 2)
    assert statuses(tmp_path) == {"step_1": "valid", "step_2": "valid"}


def test_parts_may_have_their_step_in_their_names(tmp_path):
    for step in (1, 2):
        by_hand(tmp_path / f"step_{step}", step, [f"model_{step}.pt", f"optim_{step}.pt"])
    by_hand(tmp_path / "step_3", 3, ["model_3.pt"])
    assert list(statuses(tmp_path).values()) == ["valid", "valid", "invalid"]


def test_parts_may_have_other_numbers_that_change_and_pictures_are_none(tmp_path):
    for epoch in (1, 2, 3):
        step = by_hand(
            tmp_path / f"epoch_{epoch}", epoch, [f"model_{epoch}70.pt", f"optim_{epoch}70.pt"]
        )
        for count in range(4 - epoch):
            (step / f"sample_{epoch}{count}.png").write_bytes(b"picture")
    assert set(statuses(tmp_path).values()) == {"valid"} and newest(tmp_path) == "epoch_3"


def test_an_optimizer_is_a_part_however_long_it_takes_to_come(tmp_path):
    age(by_hand(tmp_path / "step_1", 1), 1000)
    age(tmp_path / "step_1/model.pt", 500)
    by_hand(tmp_path / "step_2", 2, ["model.pt"])
    assert newest(tmp_path) == "step_1"


def test_last_and_best_directories_are_checkpoints_too(tmp_path):
    for count, name in enumerate(("step_1", "best", "last")):
        age(by_hand(tmp_path / name, count), 600 - 60 * count)
    save(weights(), tmp_path / "step_1/final/model.pt")
    assert statuses(tmp_path).keys() == {"step_1", "best", "last"}
    shutil.rmtree(tmp_path / "step_1/final")
    assert newest(tmp_path) == "last"


def test_a_run_that_goes_on_with_fewer_parts_is_valid_by_its_third_save(tmp_path):
    by_hand(tmp_path / "step_1", 1, ["model.pt", "optim.pt", "ema.pt"])
    for step in (2, 3, 4, 5):
        by_hand(tmp_path / f"step_{step}", step)
    assert list(statuses(tmp_path).values()) == ["valid", "invalid", "invalid", "valid", "valid"]
    assert newest(tmp_path) == "step_5"


def test_the_lost_rank_whose_number_is_that_of_the_step_before(tmp_path):
    by_hand(tmp_path / "step_1", 1, ["a/model.pt", "b/state_0.pt", "b/state_1.pt"])
    by_hand(tmp_path / "step_2", 2, ["a/model.pt", "b/state_0.pt"])
    assert codes(reports(tmp_path)["step_2"]) == {"missing_file"}


def test_lone_checkpoints_keep_their_names_and_are_one_series(tmp_path):
    save(weights(1), tmp_path / "step-1/lit/model.pth")
    save({"fc.weight": weights(2)["fc.weight"]}, tmp_path / "step-2/lit/model.pth")
    assert statuses(tmp_path) == {
        "step-1/lit/model.pth": "valid",
        "step-2/lit/model.pth": "suspect",
    }
    assert newest(tmp_path) == "step-1/lit/model.pth"


def test_what_rotation_leaves_of_a_step_is_no_checkpoint(tmp_path):
    for step in (1, 2, 3):
        by_hand(tmp_path / f"step_{step}", step, ["data.pt"])
    by_hand(tmp_path / "step_4", 4, NESTED)
    assert statuses(tmp_path) == {"step_4": "valid"}
    cut(tmp_path / "step_4/critic/model.pt")
    with pytest.raises(ckptd.BadCheckpoint):
        newest(tmp_path)


@pytest.mark.parametrize(
    ("leaf", "held", "is_a_run"),
    [
        ("0", ["checkpoints/epoch=0-step=10.ckpt"], True),
        ("0", ["model.pt", "ckpt_100.pt"], True),
        ("1234567", ["last.pt", "best.pt"], True),
        ("2026-03-01", ["step_5/model.pt"], True),
        ("lr3_epoch_50", ["model_100.pt", "model_200.pt"], True),
        ("2026-03-01", ["10-00-00/model.pt"], True),
        ("step_10", ["model.pt", "best.pt", "model_8.pt", "model_16.pt"], False),
        ("100", ["model.pt", "optim_100.pt"], False),
        ("step_10", ["model_0.pt", "model_1.pt"], False),
        ("step_10", ["0/model.pt", "1/model.pt"], False),
        ("step_10", ["engine/global_step10", "data.pt"], False),
    ],
)
def test_a_numbered_directory_that_holds_a_series_is_a_run(leaf, held, is_a_run):
    assert steps.is_a_run(leaf, held) is is_a_run


def test_declared_directories_are_one_series(tmp_path):
    age(by_hand(tmp_path / "monday", 1), 60)
    by_hand(tmp_path / "friday", 2, ["model.pt"])
    for glob in ("*day", "*"):
        assert statuses(tmp_path, checkpoint=(glob,)) == {"monday": "valid", "friday": "invalid"}
        assert newest(tmp_path, checkpoint=(glob,)) == "monday"


def test_a_required_file_is_a_part_whatever_its_name_and_may_be_set_by_run(tmp_path):
    step = by_hand(tmp_path / "a/step_1", 1)
    by_hand(tmp_path / "b/step_1", 1)
    (config := tmp_path / "ckptd.toml").write_text('[runs."a"]\nrequire = [".finis"]\n')
    found = json.loads(cli("check", tmp_path, "--config", config, "--json").stdout)
    assert [report["status"] for report in found] == ["invalid", "valid"]
    assert ".finis" in found[0]["findings"][0]["message"]
    (step / ".finis").touch()
    assert newest(tmp_path / "a", require=(".finis",)) == "step_1"


def whole(step):
    return {"state_dict": weights(step), "optimizer": adam(step), "global_step": step}


RESUMES = {
    "best": ({"last.ckpt": whole(2), "best-epoch=2.ckpt": weights(2)}, "last.ckpt"),
    "folder of the best": ({"best/epoch=1.ckpt": whole(1), "last.ckpt": whole(2)}, "last.ckpt"),
    "last alone is whole": ({"last.ckpt": whole(2), "epoch=2.ckpt": weights(2)}, "last.ckpt"),
    "versions": (
        {f"lightning_logs/version_{n}/checkpoints/step={n}.ckpt": whole(n) for n in (0, 1)},
        "lightning_logs/version_1/checkpoints/step=1.ckpt",
    ),
    "final": ({"step-1/a.pth": whole(1), "final/a.pth": weights(2)}, "step-1/a.pth"),
    "other files": (
        {"ckpt_1.pt": whole(1), "vocab.pt": {"a": 1}, "eval/boxes.pth": [torch.ones(4)]},
        "ckpt_1.pt",
    ),
    "a file of another experiment": ({"a/step-1.pt": whole(1), "b/net.pt": weights(2)}, None),
    "two models with fixed names": ({"G.pt": whole(1), "D.pt": {"d.weight": torch.ones(2)}}, None),
    "two experiments": ({"a/step-1.pt": whole(1), "b/step-1.pt": whole(2)}, None),
    "two models": ({"G_1.pt": whole(1), "D_1.pt": {"d.weight": torch.ones(2)}}, None),
    "an optimizer alone": ({"last_model.pt": weights(1), "last_optim.pt": adam(1)}, None),
    "a sweep": ({"0/last.ckpt": whole(1), "1/last.ckpt": whole(2)}, None),
}


@pytest.mark.parametrize("case", RESUMES)
def test_latest_picks_the_newest_save_that_can_be_resumed_from(tmp_path, case):
    saves, expected = RESUMES[case]
    for count, (name, state) in enumerate(saves.items()):
        age(save(state, tmp_path / name), 600 - 60 * count)
    if expected:
        assert newest(tmp_path) == expected
    else:
        with pytest.raises(ckptd.AmbiguousRef):
            newest(tmp_path)


def test_latest_says_when_it_takes_two_series_for_one_run(tmp_path, capsys):
    age(save(whole(1), tmp_path / "base_1.pt"), 120)
    age(save(whole(1), tmp_path / "last.pt"), 90)
    assert (newest(tmp_path), capsys.readouterr().out) == ("last.pt", "")
    save(whole(2), tmp_path / "renamed_2.pt")
    assert newest(tmp_path) == "renamed_2.pt"
    assert "base_*.pt, renamed_*.pt for one run" in capsys.readouterr().out
    assert os.path.basename(latest(f"{tmp_path}/base_*", None, Checker(), print)) == "base_1.pt"


def test_latest_prefers_a_trainers_step_to_its_final_export(tmp_path):
    age(trainer(tmp_path / "checkpoint-5"), 60)
    pretrained(tmp_path / "final", 6)
    assert newest(tmp_path) == "checkpoint-5"


def test_latest_says_none_yet_only_where_nothing_may_be_a_checkpoint(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "code.tar.gz").write_bytes(b"\x1f\x8b")
    assert newest(job) is None
    (job / "step-5.tar.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    with pytest.raises(ckptd.CkptdError, match=r"step-5\.tar\.zst may be a checkpoint"):
        newest(job)
    (job / "checkpoints").symlink_to(tmp_path / "scratch")
    save(weights(), tmp_path / "scratch/step-1.pt")
    (tmp_path / "scratch/loop").symlink_to(job)
    assert newest(job) == "checkpoints/step-1.pt"


def test_latest_does_not_take_a_place_that_it_cannot_reach_for_an_empty_one(tmp_path):
    (tmp_path / "failing").symlink_to("failing")  # an error that root gets too
    (tmp_path / "out").symlink_to("unmounted")
    for where in ("failing/gpt", "failing/gpt/*.pt", "out/", "out/gpt"):
        with pytest.raises(ckptd.CkptdError, match=r"Cannot search|its target is not there"):
            newest(f"{tmp_path}/{where}")
    with pytest.raises(ckptd.CkptdError, match="is empty"):
        newest("")
    assert newest(tmp_path / "new/gpt") is None


def test_neither_a_readme_nor_a_time_to_come_makes_an_old_save_the_newest(tmp_path):
    age(by_hand(tmp_path / "step_1", 1), -86400)
    age(by_hand(tmp_path / "step_2", 2), 20)
    age(by_hand(tmp_path / "step_3", 3), 10)
    (tmp_path / "step_2/README.md").write_text("The baseline.")
    (tmp_path / "step_2/scores.json").write_text("{}")
    assert newest(tmp_path) == "step_3"


def test_unrelated_models_and_a_renamed_branch_are_no_change_of_structure(tmp_path):
    save(weights(), tmp_path / "a/model_1.pt")
    save({"conv.weight": torch.rand(4, 3), "conv.bias": torch.rand(4)}, tmp_path / "a/model_2.pt")
    save({"epoch": 1, "model": None, "ema": weights(1)}, tmp_path / "b/epoch1.pt")
    save({"epoch": -1, "model": weights(2), "ema": None}, tmp_path / "b/epoch2.pt")
    assert set(statuses(tmp_path).values()) == {"valid"}


def copies(source, paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)


@pytest.mark.parametrize(
    "pattern",
    ["sample_{n}.pt", "{n:x}f.pt", "class_{group}/{n}.pt", "{group}/x/{n}.pt", "{group}/{n}.pt"],
)
def test_a_data_set_is_skipped_with_one_note_and_a_run_in_it_is_not(tmp_path, pattern):
    sample = save({"image": torch.rand(4), "label": 1}, tmp_path / "sample.pt")
    top = tmp_path / "runs/data"
    copies(sample, (top / pattern.format(n=n, group=n // 3) for n in range(90)))
    save(weights(), top / "probe/a.pt")
    notes = []
    found = Checker().find(str(tmp_path / "runs"), notes.append).checkpoints
    assert [each.path for each in found] == [str(top / "probe/a.pt")]
    assert len(notes) == 1 and "data set" in notes[0]
    forced = Checker(candidates=Candidates(include=("data",))).find(str(top), print)
    assert sum(len(each.members) for each in forced.checkpoints) == 91


def test_a_run_is_never_a_data_set(tmp_path):
    copies(save(weights(rows=1), tmp_path / "x"), (tmp_path / f"a/{n}.pt" for n in range(1100)))
    assert newest(tmp_path / "a") == "1099.pt"
    table = save(torch.rand(4), tmp_path / "x")  # it says nothing of a model, but comes slowly
    copies(table, paths := [tmp_path / f"b/q_{n}.pt" for n in range(100)])
    for count, path in enumerate(reversed(paths)):
        os.utime(path, (time.time() - 60 * count,) * 2)
    assert newest(tmp_path / "b") == "q_99.pt"
    copies(table, (tmp_path / f"c/{step}.pt" for step in range(0, 5000, 100)))
    assert newest(tmp_path / "c") == "4900.pt"


def test_a_run_that_is_called_like_a_temporary_copy_is_not_skipped_in_silence(tmp_path):
    for folder in ("high_temp", "step_50_tmp", "last-tmp", "a.tmp", ".b_tmp", "junk_tmp", "run"):
        save(weights(), tmp_path / folder / "a.pt")
    notes = []
    checker = Checker(candidates=Candidates(exclude=("junk_*",)))
    found = checker.find(str(tmp_path), notes.append).checkpoints
    assert [each.path for each in found] == [str(tmp_path / "run/a.pt")]
    assert len(notes) == 1 and f"{tmp_path}/high_temp," in notes[0]
    assert "high_temp/a.pt" in statuses(tmp_path, include=("high_temp",))
