"""What counts as a save, which files are one save, and which are two runs. No daemon is needed."""

import contextlib
import os
import pickle
import re
import shlex
import subprocess
import sys
import time

import pytest
import torch
from courses import state
from saves import cut, save

import ckptd
from ckptd import AmbiguousRef, BadCheckpoint
from ckptd.resume.choose import UnreadSaves
from ckptd.resume.latest import decide
from ckptd.verify.offline import Checker

HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(200)
PICKLE = pickle.dumps({"a": [1.0] * 20})


def contents(kinds, step):
    value = state(step or 1, scale=float("nan") if "nan" in kinds else 1) | {"step": step}
    for model in {"critic", "value"} & kinds:
        value["model"] = {f"{model}.{key}": tensor for key, tensor in value["model"].items()}
    other = {
        "weights": {"model": value["model"]},
        "optimizer": value["optimizer"],
        "statistics": {"mean": torch.rand(3), "std": torch.rand(3)},
        "table": {"theta": torch.rand(8, 8)},
    }
    return next((other[kind] for kind in other if kind in kinds), value)


def make(top, saves, gap_seconds=600):
    """Write `PATH:KIND,KIND` for each word, in turn. Those joined by `+` are written together."""
    words, now = saves.split(), time.time()
    for index, word in enumerate(words):
        for path, _, kinds in (file.partition(":") for file in word.split("+")):
            stated = re.search(r"at(\d+)", kinds)
            step = int(stated[1]) if stated else 10 * (index + 1)
            save(contents(set(kinds.split(",")), step), top / path)
            if "cut" in kinds:
                cut(top / path)
            os.utime(top / path, (now - gap_seconds * (len(words) - index),) * 2)


def answer(top):
    try:
        path = ckptd.latest(top)
    except (AmbiguousRef, BadCheckpoint) as error:
        return type(error)
    return path and os.path.relpath(path, top)


WHAT_COUNTS = {
    "data_stats.pt:statistics": None,
    "moments.pt:statistics": None,
    "train.pt:table": None,
    "vocab.pt:cut": None,
    "splats.pt:table": "splats.pt",
    "test_run.pt:weights": "test_run.pt",
    "data_stats.pt:statistics gpt.pt:weights": "gpt.pt",
    "step_1.pt:weights data_stats.pt:statistics": "step_1.pt",
    "step_1.pt preds_epoch1.pt:table": "step_1.pt",
    "data_stats.pt:statistics step_1.pt:nan": BadCheckpoint,
    "teacher.pt:weights step_1.pt:cut": BadCheckpoint,
    "step_1.pt:nan final.pt:weights": BadCheckpoint,
    "best.pt:weights last.pt:nan": BadCheckpoint,
    "best.pt last.pt:nan": "best.pt",
    "best.pt:weights last.pt:weights,nan": "best.pt",
    "step_1.pt step_2.pt:weights": "step_1.pt",
    "step_1.pt step_2.pt:nan step_3.pt:weights": "step_1.pt",
    "step_1.pt:nan step_2.pt:weights": BadCheckpoint,
    "step_1.pt:weights step_2.pt:weights step_3.pt": "step_3.pt",
    "step_1.pt:weights step_2.pt:weights step_3.pt:nan": BadCheckpoint,
    "step_0.pt:weights step_1.pt:nan": "step_0.pt",
    "model_1.pt:weights ema_1.pt:weights": "model_1.pt",
}
ONE_SAVE = {
    "G_1.pt+D_1.pt:critic G_2.pt+D_2.pt:critic": "G_2.pt",
    "G_1.pt+D_1.pt:critic G_2.pt+D_2.pt:critic,nan": "G_1.pt",
    "G_1.pt+D_1.pt:critic G_2.pt:cut+D_2.pt:critic": "G_1.pt",
    "G_1.pt+D_1.pt:critic D_2.pt:critic": "G_1.pt",
    "G_1.pt+D_1.pt:critic G_2.pt+D_2.pt:cut G_3.pt:cut+D_3.pt:critic": "G_1.pt",
    "G_1.pt G_2.pt+D_2.pt:critic": "G_2.pt",
    "G_1.pt+D_1.pt:cut": BadCheckpoint,
    "G_1.pt D_1.pt:critic G_2.pt D_2.pt:critic": "G_2.pt",
    "G_1.pt+D_1.pt:critic G_3.pt+D_3.pt:critic G_2.pt+D_2.pt:critic": "G_2.pt",
    "G_1.pt+D_1.pt:critic D_2.pt:critic G_2.pt": "G_1.pt",
    "netG_epoch_1.pth:weights+netD_epoch_1.pth:critic,weights": "netG_epoch_1.pth",
    "model_1.pt:weights+optim_1.pt:optimizer model_2.pt:weights": "model_1.pt",
    "model_1.pt:weights+optim_1.pt:optimizer model_2.pt:weights model_3.pt:weights": "model_1.pt",
    "actor_1.pt+critic_1.pt:critic+value_1.pt:value actor_2.pt+critic_2.pt:critic": "actor_1.pt",
    "rank0_step1.pt+rank1_step1.pt rank0_step2.pt": "rank0_step1.pt",
    "1_G_A.pt+1_G_B.pt+1_D_A.pt:critic+1_D_B.pt:critic 2_G_A.pt+2_D_A.pt:critic": "1_G_A.pt",
    "G_1.pt+D_1.pt:critic+G_latest.pt+D_latest.pt:critic": "G_1.pt",
    "G_1.pt+D_1.pt:critic G_latest.pt+D_latest.pt:critic": AmbiguousRef,
    "old_G_1.pt+old_D_1.pt:critic new_G_2.pt+new_D_2.pt:critic": "new_G_2.pt",
    "a_G_1.pt+a_D_1.pt:critic b_G_1.pt+b_D_1.pt:critic": AmbiguousRef,
    "step_1.pt+ema_1.pt:weights step_2.pt": "step_2.pt",
    "step_1.pt+preds_1.pt:table step_2.pt": "step_2.pt",
    "s_1.pt+policy_1.pt:weights s_2.pt s_3.pt+policy_3.pt:weights s_4.pt": "s_4.pt",
    "s_1.pt s_2.pt+policy_2.pt:weights s_3.pt": AmbiguousRef,  # or a fellow that is saved last
    "ckpt_1.pt+weights_1.pt:weights ckpt_2.pt": "ckpt_2.pt",
    "vit_1.pt vit_2.pt cnn_1.pt:critic cnn_2.pt:critic": AmbiguousRef,
}
TWO_RUNS = {
    "base_step1.pt ablation_step1.pt": AmbiguousRef,
    "base_step1.pt+ablation_step1.pt base_step2.pt+ablation_step2.pt": AmbiguousRef,
    "base_500.pt ablation_100.pt": AmbiguousRef,
    "base_1.pt base_2.pt ablation_1.pt:nan": AmbiguousRef,
    "base_1.pt base_2.pt ablation_1.pt:cut": AmbiguousRef,
    "step1.pt step2.pt ablation_step1.pt": AmbiguousRef,
    "lr0.1_step1.pt lr0.3_step1.pt": AmbiguousRef,
    "step1_p0.1.pt step2_p0.1.pt step1_p0.3.pt step2_p0.3.pt": AmbiguousRef,
    "seed0_step1.pt seed1_step1.pt": AmbiguousRef,
    "fold0.pt fold1.pt": AmbiguousRef,
    "base_last.pt ablation_last.pt": AmbiguousRef,
    "old_1.pt old_2.pt new_3.pt": "new_3.pt",
    "old_1.pt old_2.pt:nan new_2.pt": "new_2.pt",
    "old_1.pt old_2.pt new_3.pt:cut": "old_2.pt",
    "old_1.pt+old_last.pt new_2.pt new_last.pt": "new_last.pt",
    "e1_loss0.5.pt e2_loss0.4.pt e2_loss0.3.pt": "e2_loss0.3.pt",
    "step1_acc0.9.pt step2_acc0.9.pt step1_acc0.8.pt step2_acc0.8.pt": "step2_acc0.8.pt",
    "step1_kid0.31.pt step2_kid0.25.pt step2_kid0.27.pt": "step2_kid0.27.pt",
    "step1_lr0.1.pt step2_lr0.05.pt step3_lr0.01.pt": "step3_lr0.01.pt",
    "epoch=1-step=10.ckpt epoch=1-step=10-v1.ckpt": "epoch=1-step=10-v1.ckpt",
    "epoch=1-val_loss=0.3.ckpt+epoch=1.ckpt epoch=2.ckpt": "epoch=2.ckpt",
    "gpt_1.pt+gpt_best_1.pt+gpt_ema_1.pt gpt_last.pt": "gpt_last.pt",
    "best_fid.pt best_kid.pt last.pt": "last.pt",
    "epoch_1.pt step_1.pt interrupted_1.pt": "interrupted_1.pt",
    "gpt_10.pt signal_15.pt gpt_20.pt": "gpt_20.pt",
}


@pytest.mark.parametrize(("saves", "chosen"), (WHAT_COUNTS | ONE_SAVE | TWO_RUNS).items())
def test_the_choice(tmp_path_factory, saves, chosen):
    make(top := tmp_path_factory.mktemp("run-of-mine"), saves)  # `tmp_path` is named like a step
    assert answer(top) == chosen


@pytest.mark.parametrize("prefixes", [("base", "new"), ("lr0.1", "lr0.3"), ("a[1]", "b c")])
def test_each_command_of_a_refusal_chooses_one_experiment(tmp_path, prefixes):
    for prefix in prefixes:
        for step in (1, 2):
            save(state(step), tmp_path / f"{prefix}_step{step}.pt")
    with pytest.raises(AmbiguousRef) as refusal:
        ckptd.latest(tmp_path)
    globs = [shlex.split(text)[2] for text in re.findall("`(.*?)`", str(refusal.value))]
    assert [ckptd.latest(glob) for glob in globs] == [f"{tmp_path}/{p}_step2.pt" for p in prefixes]


@pytest.mark.parametrize("gap_seconds", [600, 0.01])
def test_all_files_of_an_incomplete_step_are_passed_over(tmp_path, gap_seconds):
    saves = "G_1.pt+D_1.pt:critic G_2.pt+D_2.pt:cut D_3.pt:critic"
    make(tmp_path, saves, gap_seconds)
    choice = decide(str(tmp_path), [], Checker(), print)
    assert [each.leaf for each in (choice.best, *choice.fellows)] == ["G_1.pt", "D_1.pt"]
    assert all(each.objection and each in choice.candidates for each in choice.passed_over)
    assert {each.leaf: each.bad_fellow for each in choice.passed_over} == {
        "D_3.pt": "it has no G_*.pt.",
        "G_2.pt": "D_2.pt is passed over.",
        "D_2.pt": "",
    }


@pytest.mark.parametrize(
    ("older", "newest", "reads"),
    [
        (":weights", ":weights", 1),
        (":weights", "", 1),
        ("", ":weights", 2),
        (":weights", ":nan", 2),
    ],
)
def test_few_saves_are_read(tmp_path, older, newest, reads):
    make(tmp_path, " ".join(f"step_{n}.pt{older if n < 12 else newest}" for n in range(1, 13)))
    read = []

    class Counting(Checker):
        def examine(self, path, **options):
            read.append(path)
            return super().examine(path, **options)

    with contextlib.suppress(BadCheckpoint):
        decide(str(tmp_path), [], Counting(), print)
    assert len(read) == reads


@pytest.mark.parametrize(
    ("saves", "gap_seconds", "chosen"),
    [
        ("last.pt:at50 step_1.pt step_2.pt", 0.01, "last.pt"),
        ("last.pt:at50 step_1.pt step_2.pt step_3.pt", 0.6, "last.pt"),
        ("last.pt:weights step_1.pt:weights step_2.pt:weights", 0.01, "last.pt"),
        ("epoch_1.pt:at10 epoch_2.pt:at20 last.pt:at10", 0.01, "epoch_2.pt"),
        ("last.pt:at50 step_1.pt step_2.pt", 600, "step_2.pt"),  # a rollback, and no copy
    ],
)
def test_in_a_copy_of_a_run_the_steps_decide(tmp_path, saves, gap_seconds, chosen):
    make(tmp_path, saves, gap_seconds)
    assert answer(tmp_path) == chosen


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("path", "data"),
    [
        ("01.keras", b"PK\x03\x04"),
        ("a.weights.h5", HDF5),
        ("epoch-03.hdf5", HDF5),
        ("mnist.h5", HDF5 + b"keras_version"),
        ("checkpoint.pkl", PICKLE),
        ("agent.pt", PICKLE),
        ("logs/train_state.msgpack", b"\x82\xa4step\x01\xa6params"),
        ("checkpoint_100", b"\x82\xa4step\x01\xa6params"),
        ("100/default/_METADATA", b"{}"),
        ("checkpoint_000001/data.pkl", PICKLE),
        ("checkpoints/5.npz", b"PK\x03\x04\0"),
        ("ckpt-1.data-00000-of-00001", bytes(9)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_save_of_another_kind_is_not_none_yet(tmp_path, path, data):
    put(tmp_path / "out" / path, data)
    (tmp_path / "job").mkdir()
    (tmp_path / "job/scratch").symlink_to(tmp_path / "out")
    for where in ("out", "o*", "job"):
        with pytest.raises(UnreadSaves, match="may be a checkpoint") as refusal:
            ckptd.latest(tmp_path / where)
    glob = shlex.split(str(refusal.value).rpartition("--exclude")[2].removesuffix("."))
    assert ckptd.latest(tmp_path / "out", exclude=glob) is None


@pytest.mark.parametrize("folder", ["high_temp", ".checkpoints"])
def test_a_save_in_a_folder_that_is_skipped_is_not_none_yet(tmp_path, folder):
    path = save(state(1), tmp_path / folder / "step_1.pt")
    with pytest.raises(UnreadSaves, match=f"--include {folder}"):
        ckptd.latest(tmp_path)
    assert ckptd.latest(tmp_path, include=folder) == str(path)
    assert ckptd.latest(tmp_path, exclude=folder) is None


def test_data_tokenizers_logs_and_unfinished_files_are_none_yet(tmp_path):
    binary = (
        "train.bin val.h5 features.hdf5 meta.pkl scaler.joblib tokenizer.model tokenizer.pkl "
        "model_config.pkl episode_12.hdf5 timestep_001.npz data/state_1.npy preds_epoch3.npy "
        "events.out.tfevents.1700.host.1 wandb/run-1/files/model.pkl samples/step_100.png "
        "step_100/metrics.pkl code.zip core .git/objects/pack/model checkpoint.pkl.tmp"
    )
    for path in binary.split():
        put(tmp_path / path, HDF5)
    for path in ("latest", "checkpoint", "train.log", "model.json", "checkpoints/README"):
        put(tmp_path / path, b"Some text.\n")
    for path in ("step_1.tmp/model.pt", "checkpoint_tmp/model.pt", ".ipynb_checkpoints/a.pt"):
        save(state(1), tmp_path / path)
    assert ckptd.latest(tmp_path) is None


def test_python_takes_the_commands_settings(tmp_path, monkeypatch, caplog):
    make(tmp_path / "out", "step_1.pt step_2.pt:cut step_3.pt")
    assert ckptd.latest(tmp_path / "out") == f"{tmp_path}/out/step_3.pt"
    (config := tmp_path / "ckptd.toml").write_text('exclude = ["step_3.pt"]')
    monkeypatch.setenv("CKPTD_CONFIG", str(config))
    assert ckptd.latest(tmp_path / "out") == f"{tmp_path}/out/step_1.pt"
    assert "Passing over" in caplog.text
    config.write_text("exclude = [")
    with pytest.raises(ckptd.CkptdError, match="not valid TOML"):
        ckptd.latest(tmp_path / "out")


def test_latest_is_imported_only_when_it_is_used():
    script = "import ckptd, sys; assert not {'click', 'ckptd.resume'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
