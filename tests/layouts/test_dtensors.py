"""Files of DTensors, one for each rank, are read as whole tensors."""

import shutil

import directories
import pytest
import safetensors.torch
import torch
from dtensors import actor, model, save_ranks
from saves import codes, only, save
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import ckptd
from ckptd.layouts.survey import Surveyor
from ckptd.objects.options import Options
from ckptd.tools import convert

EXACT = {"rtol": 0, "atol": 0}


def plain_ranks(directory, size=2, more=lambda share, rank: {}):
    def files(share, rank):
        state = {name: share(tensor) for name, tensor in model().items()}
        return {f"rank_{rank}.pt": state | more(share, rank)}

    return save_ranks(directory, (size,), [Shard(0)], files)


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ((1,), [Shard(0)]),
        ((4,), [Shard(0)]),
        ((3,), [Shard(1)]),
        ((2,), [Replicate()]),
        ((2, 2), [Replicate(), Shard(0)]),
        ((2, 3), [Shard(1), Shard(0)]),
        ((2, 2), [Shard(0), Shard(0)]),
    ],
    ids=str,
)
def test_shares_are_joined(tmp_path, mesh, placements):
    top = actor(tmp_path / "actor", mesh, placements, model())
    assert ckptd.check(top).status == "valid"
    loaded = ckptd.load(top)
    assert_close(loaded["model"], model(), **EXACT)
    assert_close(loaded["optim"]["state"][1]["exp_avg"], model()["head.weight"] / 2, **EXACT)
    assert loaded["optim"]["state"][1]["step"] == 3
    assert loaded["optim"]["param_groups"] == [{"lr": 0.1, "params": [0, 1, 2]}]


def test_fsdp_over_tensor_parallelism_is_joined_in_its_own_order(tmp_path):
    state = {"w": torch.arange(36.0).view(12, 3)}
    top = actor(tmp_path / "actor", (3, 2), [_StridedShard(0, split_factor=2), Shard(0)], state)
    assert_close(ckptd.load(top, select="model"), state, **EXACT)


def test_shares_in_a_subfolder_are_joined_and_counted_once(tmp_path):
    step = directories.per_rank(tmp_path / "step_5", range(1))
    actor(step / "actor", (2, 2), [Replicate(), Shard(0)], model())
    out = str(tmp_path / "out.safetensors")
    report, *_ = convert.export(str(step), out, Options(select="actor/model"))
    assert_close(safetensors.torch.load_file(out), model(), **EXACT)
    assert report.tensors == 3 + 3 + 2 * 3 + 4  # rank_0.pt, the model, Adam, each rank's generator


def test_the_daemon_serves_whole_tensors(run, tmp_path):
    step = actor(tmp_path / "global_step_1/actor", (2, 2), [Replicate(), Shard(0)], model()).parent
    save({"batches": 1}, step / "data.pt")
    step.rename(run / step.name)
    assert "load" in run.becomes(step.name, "valid").checks
    assert_close(run.client.load(run.name, select="actor/model"), model(), **EXACT)
    fetched = run.client.fetch(run.name, tmp_path / "model.pt", select="actor/model")
    assert_close(torch.load(fetched), model(), **EXACT)


def test_what_the_ranks_disagree_on_is_kept_for_each(tmp_path):
    def more(share, rank):
        mesh = share(torch.ones(2)).device_mesh
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        return {"seed": torch.tensor([rank]), "rank": rank, "sum": partial, f"only{rank}": 1.5}

    loaded = ckptd.load(plain_ranks(tmp_path / "step_1", more=more))
    assert loaded["seed"] == {"rank_0": 0, "rank_1": 1} == loaded["rank"]
    assert list(loaded["sum"]) == ["rank_0", "rank_1"]
    assert loaded["only0"] == loaded["only1"] == 1.5


def test_the_mesh_shows_that_the_last_ranks_are_absent(tmp_path):
    top = plain_ranks(tmp_path / "step_1", 4)
    for rank in (2, 3):
        (top / f"rank_{rank}.pt").unlink()
    assert "rank_2.pt, rank_3.pt" in only(ckptd.check(top), "missing_file").message


def test_one_ranks_file_in_the_place_of_anothers_is_missed(tmp_path):
    top = plain_ranks(tmp_path / "step_1")
    shutil.copy(top / "rank_0.pt", top / "rank_1.pt")
    assert "missing_file" in codes(ckptd.check(top))


def test_shares_that_carry_another_ranks_mesh_are_placed_by_their_files_numbers(tmp_path):
    whole, meshes = torch.arange(6.0), []

    def files(share, rank):
        meshes.append(share(whole).device_mesh)
        stale = DTensor.from_local(whole.chunk(2)[rank].clone(), meshes[0], [Shard(0)])
        return {f"rank_{rank}.pt": {"w": stale}}

    assert_close(ckptd.load(save_ranks(tmp_path / "step_1", (2,), [Shard(0)], files))["w"], whole)


def test_configs_beside_the_shards_belong_to_them(tmp_path):
    top = actor(tmp_path / "actor", (2,), [Shard(0)], model())
    directories.write_json(directories.config(top / "huggingface") / "generation_config.json", {})
    (found,) = [c for _, listing in Surveyor().walk(str(top)) for c in listing.checkpoints]
    assert "huggingface/config.json" in [file.path for file in found.members]
    assert ckptd.check(top).status == "valid"


def test_a_lone_rank_file_in_a_subfolder_states_its_world_size(tmp_path):
    step = directories.distributed(tmp_path / "step5")
    save({"world_size": 2, "rng": torch.ones(2)}, step / "train/rank0.pt")
    assert only(ckptd.check(step), "missing_file").file == "train/rank1.pt"
