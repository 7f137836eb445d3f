"""The trainer's side: a bad save is made again, and a daemon that is down stops nothing."""

import pickle
import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from real_trainers import tiny_gpt
from saves import cut, diverged, save, weights

import ckptd
from ckptd.types.findings import CODES, finding
from ckptd.types.report import status_of

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_bad_save_is_made_again(run):
    attempts = []

    def write():
        attempts.append(save(weights(), run / "a.pt"))
        if len(attempts) == 1:
            cut(run / "a.pt")

    assert ckptd.Guard(run.daemon.grpc).save(write, run / "a.pt").status == "valid"
    assert len(attempts) == 2


@pytest.mark.parametrize(("state", "writes"), [(diverged(), 1), (None, 3)], ids=["NaN", "cut"])
def test_retries_are_bounded_and_stopping_is_a_choice(run, state, writes):
    attempts = []

    def write():
        attempts.append(path := save(state or weights(), run / "a.pt"))
        return state or cut(path)

    assert ckptd.Guard(run.daemon.grpc).save(write, run / "a.pt").status != "valid"
    assert len(attempts) == writes
    with pytest.raises(ckptd.BadCheckpoint, match=r"non_finite|truncated"):
        ckptd.Guard(run.daemon.grpc, on_bad="stop").save(write, run / "a.pt")


@pytest.fixture
def writes_after(tmp_path, monkeypatch):
    """How often a guard saves, if each verdict has these findings."""

    def count(*findings):
        report = ckptd.Report(status=status_of(findings), name="a.pt", findings=list(findings))
        monkeypatch.setattr(ckptd.Client, "wait", lambda *_: report)
        attempts = []
        assert ckptd.Guard().save(lambda: attempts.append(1), tmp_path) is report
        return len(attempts)

    return count


def test_it_saves_again_for_just_the_codes_that_the_docs_list(writes_after):
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text()
    helped, unhelped = (
        set(re.findall(r"`(\w+)`", re.search(rf"^\| {row} \|.*", page, re.MULTILINE)[0]))
        for row in ("may help", "would write the same fault")
    )
    assert unhelped >= {"diverged", "reset", "outlier", "untrained", "config_mismatch"}
    assert helped ^ unhelped == {c for c in CODES if CODES[c].severity in ("invalid", "suspect")}
    writes = {code: writes_after(finding(code, "A fault.")) for code in CODES}
    assert writes == {code: 3 if code in helped else 1 for code in CODES}


def test_one_curable_fault_is_enough_and_a_note_is_none(writes_after):
    grown, zeroed = finding("diverged", "It grew."), finding("zeroed", "It has a hole.")
    assert writes_after(grown, zeroed) == 3
    assert writes_after(grown, replace(zeroed, severity=ckptd.Severity.NOTE)) == 1


@pytest.mark.parametrize(("like", "writes"), [("truncated", 3), ("diverged", 1)])
def test_an_unknown_code_is_retried_if_it_proves_damage(writes_after, like, writes):
    assert writes_after(replace(finding(like, "A fault."), code="new")) == writes


def test_a_daemon_that_is_down_costs_one_warning(tmp_path, caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        guard = ckptd.Guard(f"127.0.0.1:{unused.getsockname()[1]}", on_bad="stop")
        for _ in range(3):
            assert guard.save(lambda: save(weights(), tmp_path / "a.pt"), tmp_path / "a.pt") is None
    assert len(caplog.records) == 1 and "unchecked" in caplog.text


def test_a_guard_can_be_pickled_and_outlasts_a_change_of_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "token").write_text("s3cret\n")
    guard = pickle.loads(pickle.dumps(ckptd.Guard(run.daemon.grpc, token_file="token")))
    monkeypatch.chdir("/")
    assert guard.save(lambda: save(weights(), run / "a.pt"), run / "a.pt").status == "valid"


def statuses(run):
    events = run.daemon.events("verdict")
    return [(e["step"], e["status"]) for e in events if e["name"].startswith(f"{run.name}/c")]


@pytest.mark.parametrize("on_bad", ["retry", "stop"])
def test_the_transformers_callback(run, on_bad):
    transformers = pytest.importorskip("transformers")
    from ckptd.transformers import CkptdCallback

    to_damage = {2, 4}

    class Damage(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step in to_damage:
                to_damage.remove(state.global_step)
                cut(run / f"checkpoint-{state.global_step}/optimizer.pt")

    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    trainer = transformers.Trainer(
        tiny_gpt(),
        transformers.TrainingArguments(str(run.path), max_steps=4, save_steps=2, **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))],
        callbacks=[Damage(), CkptdCallback(run.daemon.grpc, on_bad=on_bad)],
    )
    if on_bad == "stop":
        with pytest.raises(ckptd.BadCheckpoint):
            trainer.train()
        assert statuses(run) == [(2, "invalid")]
    else:
        trainer.train()
        assert statuses(run) == [(2, "invalid"), (3, "valid"), (4, "invalid"), (4, "valid")]


def test_the_lightning_callback(run):
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    from ckptd.lightning import CkptdCallback

    saves = []

    class Damage(lightning.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saves.append(save(checkpoint, run / "new.tmp"))
            (cut(saves[0]) if len(saves) == 1 else saves[0]).rename(path)

    rotation = lightning.callbacks.ModelCheckpoint(run.path, "c-{step}", every_n_train_steps=1)
    lightning.Trainer(
        max_steps=2,
        accelerator="cpu",
        callbacks=[rotation, CkptdCallback(run.daemon.grpc)],
        plugins=[Damage()],
        logger=False,
        enable_progress_bar=False,
    ).fit(BoringModel())
    assert statuses(run) == [(1, "invalid"), (1, "valid"), (2, "valid")]
