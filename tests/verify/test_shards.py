"""Every shard is there, and replicas are equal."""

import argparse
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dtensors import model, save_ranks
from saves import codes, only, save
from torch.distributed._shard import sharded_tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import ckptd
from ckptd.objects.options import Options
from ckptd.tools import convert


def halves(directory, name, placement=None):
    """Each of two ranks saves to the file that `name` gives it, if any."""

    def files(share, rank):
        state = {key: share(tensor) for key, tensor in model().items()}
        return {name(rank): {"model": state, "step": 8}} if name(rank) else {}

    return save_ranks(directory, (2,), [placement or Shard(0)], files)


@pytest.mark.parametrize("name", ["model.pt", "epoch=0-step=0.ckpt", "checkpoint-8/model.bin"])
def test_a_lone_file_of_half_of_each_dtensor_is_not_whole(tmp_path, name):
    halves(tmp_path / "cut", lambda rank: None if rank else name)
    report = ckptd.check(tmp_path / "cut" / name)
    assert report.status == "invalid"
    assert "20 of the 35 elements" in only(report, "missing_data").message
    halves(tmp_path / "whole", lambda rank: None if rank else name, Replicate())
    assert ckptd.check(tmp_path / "whole" / name).status == "valid"


@pytest.mark.parametrize("name", ["step_8/rank_{}.pt", "step8_shard{}.pt", "m_{}.pt", "{}/m.pt"])
def test_one_ranks_file_of_a_set_is_no_alarm(tmp_path, name):
    halves(tmp_path, name.format)
    for rank in range(2):
        report = ckptd.check(tmp_path / name.format(rank))
        assert (report.status, report.checks[-1]) == ("valid", "values")


def test_ranks_files_of_any_name_are_counted_together(tmp_path):
    save({"step": 8}, tmp_path / "step_8/state.pt")
    top = halves(tmp_path / "step_8", "model.part{}.pt".format)
    assert ckptd.check(top).status == "valid"
    (top / "model.part1.pt").unlink()
    assert only(ckptd.check(top), "missing_file").severity == "invalid"


def test_a_lone_file_of_half_a_sharded_tensor_is_not_whole(tmp_path):
    def files(share, rank):
        places = [
            sharded_tensor.ShardMetadata([4 * n, 0], [4, 3], f"rank:{n}/cpu") for n in range(2)
        ]
        whole = sharded_tensor.ShardedTensorMetadata(places, torch.Size([8, 3]))
        own = [sharded_tensor.Shard(torch.ones(4, 3), places[rank])]
        make = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata
        return {name: {"w": make(own, whole)} for name in ("last.pt", f"step_1/rank{rank}.pt")}

    with warnings.catch_warnings(action="ignore"):
        save_ranks(tmp_path, (2,), [Shard(0)], files)
    assert "12 of the 24" in only(ckptd.check(tmp_path / "last.pt"), "missing_data").message
    assert ckptd.check(tmp_path / "step_1").status == "valid"


def tensor_parallel(directory, name, value, *, is_plain=False):
    """Two ranks' files of a model, in which each rank has its own `value(rank)` under one name."""

    def files(share, rank):
        state = {key: share(tensor) for key, tensor in model().items()}
        mesh, own = state["fc.weight"].device_mesh, value(rank)
        state[name] = own if is_plain else DTensor.from_local(own, mesh, [Replicate()])
        return {f"model_world_size_2_rank_{rank}.pt": state}

    return save_ranks(directory, (2,), [Shard(0)], files)


def drifting(rank):
    return torch.linspace(1, 2, 8) + rank / 100


@pytest.mark.parametrize("is_plain", [False, True])
def test_replicas_that_differ_are_suspect_and_none_is_picked(tmp_path, is_plain):
    top = tensor_parallel(tmp_path / "step_1", "q_norm.weight", drifting, is_plain=is_plain)
    report = ckptd.check(top)
    assert (report.status, only(report, "diverged").tensor) == ("suspect", "q_norm.weight")
    loaded = ckptd.load(top)
    assert list(loaded["q_norm.weight"]) == ["rank_0", "rank_1"]
    assert_close(loaded["fc.weight"], model()["fc.weight"])
    if not is_plain:
        with pytest.raises(ckptd.Mismatch, match=r"q_norm\.weight/rank_0"):
            convert.export(str(top), str(tmp_path / "out.safetensors"), Options())


def test_a_fetch_picks_no_replica(run, tmp_path):
    tensor_parallel(tmp_path / "step_1", "q_norm.weight", drifting).rename(run / "step_1")
    version = run.becomes("step_1", "suspect").version
    loaded = run.client.load(f"{run.name}@{version}", select="q_norm.weight")
    assert list(loaded) == ["rank_0", "rank_1"]


@pytest.mark.parametrize("is_plain", [False, True])
def test_equal_replicas_may_be_views_of_other_buffers(tmp_path, is_plain):
    def view(rank):
        return torch.cat([drifting(0), torch.full([2], float(rank))])[:8]

    top = tensor_parallel(tmp_path / "step_1", "norm.weight", view, is_plain=is_plain)
    assert "diverged" not in codes(ckptd.check(top))
    assert_close(ckptd.load(top)["norm.weight"], drifting(0))


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("name", ["bn.running_mean", "experts.0.weight", "rng_state", "w.exp_avg"])
def test_what_is_each_ranks_own_may_differ(tmp_path, name, is_plain):
    top = tensor_parallel(tmp_path / "step_1", name, drifting, is_plain=is_plain)
    assert ckptd.check(top).status == "valid"
    assert list(ckptd.load(top)[name]) == ["rank_0", "rank_1"]


def test_dcp_without_collectives_keeps_each_ranks_own_value(tmp_path):
    def files(share, rank):
        state = {"same": drifting(0), "own": drifting(rank)}
        dcp.save(state, checkpoint_id=tmp_path / "step_1", use_collectives=False)
        assert dist.get_rank() == rank
        return {}

    with warnings.catch_warnings(action="ignore"):
        save_ranks(tmp_path, (2,), [Shard(0)], files)
    assert ckptd.check(tmp_path / "step_1").status == "valid"
    expected = {"same": drifting(0), "own": {"rank_0": drifting(0), "rank_1": drifting(1)}}
    assert_close(ckptd.load(tmp_path / "step_1"), expected)


LAYOUTS = {
    "mp_rank_0{}/model_optim_rng.pt": "layers.0.input_layernorm.weight",
    "mp_rank_0{}_model_states.pt": "layers.0.self_attention.linear_proj.bias",
    "consolidated.0{}.pth": "layers.0.ffn_norm.weight",
    "tp_rank_0{}_pp_rank_00.pt": "model.norm.weight",
}


def cut_by_hand(top, file, norm, value, width=8):
    for rank in range(2):
        state = {
            norm: value(rank),
            "layers.0.mixer.norm.weight": drifting(rank),  # Mamba's is cut
            "layers.0.fc.weight": torch.randn(4, width),
        }
        arguments = argparse.Namespace(tensor_model_parallel_size=2)
        save({"module": state, "args": arguments}, top / file.format(rank))
    return ckptd.check(top)


@pytest.mark.parametrize(("file", "norm"), LAYOUTS.items())
def test_what_tensor_parallelism_never_cuts_is_equal(tmp_path, file, norm):
    rounded = cut_by_hand(tmp_path / "step_1", file, norm, lambda rank: drifting(rank * 1e-4))
    assert rounded.status == "valid"
    drifted = cut_by_hand(tmp_path / "step_2", file, norm, drifting)
    assert drifted.status == "suspect"
    assert only(drifted, "diverged").tensor.endswith(norm)
    assert cut_by_hand(tmp_path / "step_3", file, norm, drifting, width=16).status == "valid"


def test_plain_ranks_that_train_apart_get_a_note(tmp_path):
    for rank in range(2):
        near = {key: tensor + rank / 100 * tensor.sin() for key, tensor in model().items()}
        save(near, tmp_path / f"step_1/rank_{rank}.pt")
        save(model(rank), tmp_path / f"step_2/rank_{rank}.pt")
    assert only(ckptd.check(tmp_path / "step_1"), "diverged").severity == "note"
    assert "diverged" not in codes(ckptd.check(tmp_path / "step_2"))
