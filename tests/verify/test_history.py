"""A save against the earlier ones of its series, and `latest`."""

import json
import os
import shutil

import pytest
import torch
from daemons import cli, until
from directories import adam, age, pretrained, trainer
from saves import codes, cut, diverged, save, weights

import ckptd


def verdicts(directory, *flags):
    reports = json.loads(cli("check", "--json", directory, *flags).stdout)
    return [
        (report["status"], {f["code"] for f in report["findings"]} - {"no_checksum"})
        for report in reports
    ]


def without(state, key):
    return {name: tensor for name, tensor in state.items() if name != key}


CHANGES = {
    "lost": (lambda s: without(s, "fc.bias"), "suspect"),
    "emptied": (lambda s: s | {"fc.weight": torch.empty(0)}, "suspect"),
    "on the meta device": (lambda s: s | {"fc.weight": s["fc.weight"].to("meta")}, "suspect"),
    "flattened": (lambda s: s | {"fc.weight": s["fc.weight"].flatten()[:100]}, "suspect"),
    "added": (lambda s: s | {"extra.weight": torch.ones(2)}, "valid"),
    "reshaped": (lambda s: s | {"fc.weight": torch.ones(70, 128)}, "valid"),
    "retyped": (lambda s: {key: tensor.half() for key, tensor in s.items()}, "valid"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_structure(tmp_path, change):
    edit, status = CHANGES[change]
    save({"model": weights(1)}, tmp_path / "step-1.pt")
    for step in (2, 3):
        save({"model": edit(weights(step))}, tmp_path / f"step-{step}.pt")
    first, second, third = verdicts(tmp_path)
    assert (first, second[0], third[0]) == (
        ("valid", set()),
        status,
        status,
    ) and "structure_changed" in second[1]
    newest = "step-3.pt" if status == "valid" else "step-1.pt"
    assert cli("latest", tmp_path).stdout == f"{tmp_path / newest}\n"
    assert verdicts(tmp_path, "--allow", "structure_changed")[1][0] == "valid"


def test_what_is_not_the_model_may_come_and_go(tmp_path):
    save(
        {"model": weights(1), "optimizer": adam(), "losses": [torch.ones(2)] * 3}, tmp_path / "1.pt"
    )
    save(
        {"model": {f"_orig_mod.module.{key}": t for key, t in weights(2).items()}, "losses": []},
        tmp_path / "2.pt",
    )
    assert [status for status, _ in verdicts(tmp_path)] == ["valid", "valid"]


def test_deleting_the_earlier_save_accepts_the_new_shape(run):
    run.client.wait(save(weights(1), run / "step-1.pt"))
    assert (
        run.client.wait(save(without(weights(2), "fc.bias"), run / "step-2.pt")).status == "suspect"
    )
    (run / "step-1.pt").unlink()
    run.becomes("step-2.pt", "valid")
    assert run.client.wait(save(without(weights(3), "fc.bias"), run / "step-3.pt")).findings == []


@pytest.mark.parametrize("format", ["torch-zip", "torch-legacy"])
@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"step": 20}, ("suspect", {"unchanged"})),
        ({"step": torch.tensor(20), "optimizer": adam(step=20)}, ("suspect", {"unchanged"})),
        ({}, ("valid", {"unchanged"})),
        ({"step": 20, "optimizer": adam(1)}, ("valid", set())),
    ],
    ids=["step advanced", "counters are tensors", "same step", "frozen model"],
)
def test_unchanged(tmp_path, format, second, expected):
    first = {
        "model": weights(),
        "optimizer": adam(),
        "step": torch.tensor(10) if torch.is_tensor(second.get("step")) else 10,
    }
    save(first, tmp_path / "step_10.pt", format)
    save(first | second, tmp_path / "step_20.pt", format)
    assert verdicts(tmp_path)[1] == expected


def test_unchanged_weights_with_no_optimizer_are_only_a_note(tmp_path):
    for step in (1, 2):
        save({"model": weights(), "step": step}, tmp_path / f"{step}.pt")
    assert verdicts(tmp_path)[1] == ("valid", {"unchanged"})


def latest(*arguments, **options):
    result = cli("latest", *arguments, **options)
    return result.returncode, result.stdout.strip()


def test_latest_exit_statuses(tmp_path):
    assert latest(tmp_path / "out") == latest(tmp_path) == (3, "")
    cut(save(weights(), tmp_path / "out/step-2.pt"))
    assert latest(tmp_path / "out") == (1, "")
    age(save(weights(), tmp_path / "out/step-1.pt"), 60)
    assert (
        latest("out", cwd=tmp_path) == latest("out/step-*.pt", cwd=tmp_path) == (0, "out/step-1.pt")
    )
    (tmp_path / "out/step-3.pt").write_bytes(
        save({}, tmp_path / "head", "torch-legacy").read_bytes()[:21]
        + b"\x80\x04\x8e"
        + (1 << 30).to_bytes(8, "little")
    )
    os.truncate(tmp_path / "out/step-3.pt", 1 << 31)  # a pickle past the limit
    assert latest(tmp_path / "out") == (2, "")


def test_latest_with_several_series(tmp_path):
    save(weights(1), tmp_path / "step-1.pt")
    age(save(weights(2), tmp_path / "last.pt"), -60)
    assert latest(tmp_path) == (0, str(tmp_path / "last.pt"))
    save({"other": torch.ones(2)}, tmp_path / "D_7.pt")
    result = cli("latest", tmp_path)
    assert result.returncode == 2 and "D_*.pt" in result.stderr


def test_latest_prefers_what_can_be_resumed_to_the_final_model(tmp_path):
    age(trainer(tmp_path / "checkpoint-5"), 60)
    (tmp_path / "last").symlink_to("checkpoint-5")
    assert latest(pretrained(tmp_path)) == (0, str(tmp_path / "checkpoint-5"))
    assert latest(tmp_path / "checkpoint-5") == (0, str(tmp_path / "checkpoint-5"))


def test_latest_gives_a_mirror_when_the_source_is_gone_or_spoilt(run):
    store = ["--store", run.daemon.store]
    run.client.wait(trainer(run / "a/checkpoint-1"))
    assert latest(run / "a", *store) == (0, str(run / "a/checkpoint-1"))
    shutil.rmtree(run / "a")
    assert ckptd.check(latest(run / "a", *store)[1]).step == 1
    run.client.wait(save(weights(5), run / "b/last.pt"))
    cut(save(weights(6), run / "b/last.pt"))
    assert torch.equal(torch.load(latest(run / "b", *store)[1])["fc.bias"], weights(5)["fc.bias"])


def test_a_clock_that_ran_ahead_hides_no_later_save(run):
    age(save(weights(1), run / "a.tmp"), -3600).rename(run / "step-1.pt")
    run.client.wait(run / "step-1.pt")
    assert codes(run.client.wait(save(diverged(), run / "step-2.pt"))) == {"non_finite"}
    assert run.metric("latest_checkpoint_valid") == 0


def test_a_loss_of_nan_in_the_name_is_the_same_series(run):
    run.client.wait(save(diverged(), run / "epoch=1-loss=nan.ckpt"))
    run.client.wait(save(weights(), run / "epoch=1-loss=0.41.ckpt"))
    assert run.metric("latest_checkpoint_valid") == 1


def test_rotation_by_renaming_counts_each_save_once(run):
    for step in range(5):
        for index in reversed(range(min(step, 2))):
            (run / f"ck{index}.pt").rename(run / f"ck{index + 1}.pt")
        save({"step": step, **weights(step)}, run / "ck0.pt")
        for index in range(min(step, 2) + 1):
            run.client.wait(run / f"ck{index}.pt")
    assert run.metric("checkpoints_total", status="valid") == 5
    until(lambda: sorted(report.step for report in run.ls() if report.mirrored) == [2, 3, 4])


def test_another_directory_under_a_name_that_the_store_knows(serve, runs, tmp_path):
    with serve() as daemon:
        daemon.client.wait(save({"step": 111}, runs / "a/step-111.pt"))
    age(save({"step": 4}, tmp_path / "other/runs/a/step-4.pt"), 86400)
    refused = cli("serve", tmp_path / "other/runs", "--store", daemon.store)
    assert refused.returncode == 2 and f"belongs to {runs}." in refused.stderr
    run = serve(watch=[f"runs={tmp_path}/other/runs"]).run("a")
    run.becomes("step-4.pt", "valid")
    assert torch.load(run.client.fetch(run.name, tmp_path / "got")) == {"step": 4}
    assert any("two projects" in line["message"] for line in run.daemon.log())


def test_a_mirror_has_the_tensor_names_of_its_source(run):
    for step in (1, 2):
        save(weights(step), run / f"checkpoint-{step}/pytorch_model.bin")
        save({"moment": torch.rand(9)}, run / f"checkpoint-{step}/optimizer.pt")
        assert run.client.wait(run / f"checkpoint-{step}").findings == []
    assert torch.equal(run.client.load(run.name, select="model/fc.bias"), weights(2)["fc.bias"])
