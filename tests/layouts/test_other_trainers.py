"""Saves that resemble a faulty one of another layout, and faults that only the contents show."""

import argparse
import shutil

import pytest
import torch
from directories import deepspeed, distributed, pretrained, write_json
from saves import codes, only, save, weights

import ckptd
from ckptd.layouts.kinds import ranks
from ckptd.layouts.survey import Surveyor
from ckptd.tools import convert


def found(top):
    listings = (listing for _, listing in Surveyor().walk(str(top)))
    return sorted(c.name.partition("/")[2] for listing in listings for c in listing.checkpoints)


@pytest.mark.parametrize(
    ("empty", "more", "status"),
    [
        (["tp.weight", "tp.bias"], ["tp.output_mask"], "valid"),
        (["norm.bias", "_device_tracker"], [], "valid"),
        (["tp.weight"], ["other.output_mask"], "suspect"),
        (["experts.gate_up_proj"], [], "suspect"),
    ],
)
def test_empty_buffers_are_not_lost_weights(empty, more, status, tmp_path):
    state = weights() | {n: torch.empty(0) for n in empty} | {n: torch.ones(2) for n in more}
    assert ckptd.check(pretrained(tmp_path / "model", state=state)).status == status


def test_mlx_lms_adapter_config_is_not_pefts(tmp_path):
    write_json(tmp_path / "adapter_config.json", {"fine_tune_type": "lora", "num_layers": 4})
    assert found(tmp_path) == []
    files = ["0000100_adapters.safetensors", "adapters.safetensors"]
    for name in files:
        save(weights(), tmp_path / name, "safetensors")
    assert found(tmp_path) == files


def test_megatrons_marker_is_due_only_from_the_format_that_writes_it(tmp_path):
    common = {"args": argparse.Namespace(ckpt_format="fsdp_dtensor"), "iteration": 10}
    plain = distributed(tmp_path / "iter_0000010", state={"model": weights(), **common})
    assert (ckptd.check(plain).status, ckptd.check(plain).step) == ("valid", 10)
    marked = distributed(tmp_path / "iter_0000020", state=weights())
    assert only(ckptd.check(marked), "missing_file").file == "metadata.json"


def test_a_git_lfs_pointer_counts_under_a_name_that_weights_have(tmp_path):
    due = ["asr.nemo", "model.bin", "weights.pkl"]
    for name in (*due, "train.bin", "photo.png"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    (tmp_path / "notes.bin").write_text("version 2 of the notes\n")
    assert found(tmp_path) == due
    for name in due:
        assert "git lfs pull" in only(ckptd.check(tmp_path / name), "not_a_checkpoint").hint


EXPERTS = [f"layer_{layer}_expert_{n}_mp_rank_00" for layer in (0, 1) for n in range(2 + layer)]
STAGE = {"module": None, "param_shapes": [{"0.weight": (2,), "2.fc.bias": (2,)}]}


@pytest.mark.parametrize(
    ("stated", "files"),
    [
        ({"num_experts": [2, 3]}, [f"{name}_model_states.pt" for name in EXPERTS]),
        ({"num_experts": 2}, [f"expert_{n}_mp_rank_00_model_states.pt" for n in (0, 1)]),
        (STAGE, [f"layer_0{n}-model_states.pt" for n in (0, 2)]),
        (STAGE, [f"layer_0{n}-model_0{tp}-model_states.pt" for n in (0, 2) for tp in (0, 1)]),
    ],
    ids=["experts", "old_experts", "layers", "split_layers"],
)
def test_each_file_that_deepspeeds_model_states_call_for_is_required(stated, files, tmp_path):
    top = deepspeed(tmp_path / "global_step1")
    states = top / "mp_rank_00_model_states.pt"
    save(torch.load(states) | stated, states)
    for name in files:
        save(weights(rows=2), top / name)
    assert ckptd.check(top).status == "valid"
    for name in files:
        (top / name).rename(tmp_path / name)
        assert only(ckptd.check(top), "missing_file").file == name
        (tmp_path / name).rename(top / name)


def many_ranks(top, count):
    first = save({"w": torch.ones(2)}, top / "rank_0.pt", device="cuda:0")
    for rank in range(1, count):
        shutil.copy(first, top / f"rank_{rank}.pt")
    return top


def test_a_directory_of_more_files_than_stay_open_is_mirrored(tmp_path):
    convert.mirror(str(many_ranks(tmp_path / "step_1", 150)), str(mirror := tmp_path / "step_2"))
    report = ckptd.check(mirror)
    assert (report.status, report.tensors, report.devices) == ("valid", 150, ["cpu"])


def test_each_name_of_a_directory_is_looked_at_a_bounded_number_of_times(tmp_path, monkeypatch):
    looks, look = [], ranks._is_a_ranks
    monkeypatch.setattr(ranks, "_is_a_ranks", lambda *args: looks.append(1) or look(*args))
    assert not codes(ckptd.check(many_ranks(tmp_path / "step_1", 100)))
    assert 100 <= len(looks) < 1000
