"""`convert` and `load` take what is whole of a save that can no longer be resumed from."""

import directories
import pytest
import safetensors.torch
import tiny_models
import torch
from dtensors import actor, model, save_ranks
from saves import cut, flip, record_range, save, weights
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import ckptd
from ckptd.objects.options import Options
from ckptd.tools import convert


def lose(path):
    path.unlink()


def sharded_trainer(top):
    directories.trainer(top)
    lose(top / "model.safetensors")
    return directories.sharded(top)


def by_ranks(top):
    return actor(top, (2,), [Shard(0)], weights())


def zero(top):
    directories.deepspeed(top, step=0)


# The layout, the model's key, a file that the model does not need, and one that it does.
CASES = [
    (directories.trainer, "model", "optimizer.pt", "model.safetensors"),
    (directories.trainer, "model", "rng_state.pth", "model.safetensors"),
    (sharded_trainer, "model", "scheduler.pt", "model-00002-of-00003.safetensors"),
    (sharded_trainer, "model", "trainer_state.json", "model.safetensors.index.json"),
    (by_ranks, "model", "optim_world_size_2_rank_1.pt", "model_world_size_2_rank_1.pt"),
    (
        zero,
        "mp_rank_00_model_states/module",
        "zero_pp_rank_2_mp_rank_00_optim_states.pt",
        "mp_rank_00_model_states.pt",
    ),
]


@pytest.mark.parametrize("harm", [lose, cut])
@pytest.mark.parametrize(("make", "key", "spare", "needed"), CASES)
def test_the_model_is_taken_unless_it_is_what_was_harmed(tmp_path, make, key, spare, needed, harm):
    make(top := tmp_path / "checkpoint-4")
    harm(top / spare)
    assert ckptd.check(top).status == "invalid"
    assert_close(ckptd.load(top, select=key), weights())
    with pytest.raises(ckptd.BadCheckpoint):
        ckptd.load(top)
    harm(top / needed)
    with pytest.raises(ckptd.BadCheckpoint):
        ckptd.load(top, select=key)


def test_the_only_part_that_is_left_keeps_its_name(tmp_path):
    top = directories.by_hand(tmp_path / "step_4")
    cut(top / "optim.pt")
    out = str(tmp_path / "out.safetensors")
    report, _ = convert.export(str(top), out, Options(select="model"))
    assert_close(safetensors.torch.load_file(out), weights())
    assert (report.status, report.findings[0].file) == ("invalid", "optim.pt")
    with pytest.raises(ckptd.BadCheckpoint, match="truncated"):
        ckptd.load(top, select="optim")


def test_a_flipped_bit_spoils_only_its_own_tensor(tmp_path):
    path = save(
        {"model": {"w": torch.ones(8)}, "optimizer": {"m": torch.ones(8)}}, tmp_path / "a.pt"
    )
    flip(path, record_range(path, "data/1")[0])
    assert_close(ckptd.load(path, select="model"), {"w": torch.ones(8)})
    with pytest.raises(ckptd.BadCheckpoint, match="checksum_mismatch"):
        ckptd.load(path, select="optimizer")


def test_dcp_gives_what_lay_in_the_files_that_are_left(tmp_path):
    state = {"model": {"w": torch.ones(64)}, "optimizer": {"m": torch.ones(32)}}
    top = directories.distributed(tmp_path / "step_4", state=state)
    lose(min(top.glob("*.distcp"), key=lambda path: path.stat().st_size))
    assert_close(ckptd.load(top, select="model"), state["model"])
    with pytest.raises(ckptd.BadCheckpoint, match="missing_file"):
        ckptd.load(top, select="optimizer")


def test_a_gathered_model_beside_an_optimizer_that_was_not(tmp_path):
    def files(share, rank):
        return {"last.pt": {"model": model(), "optimizer": {"m": share(torch.ones(4))}}}

    path = save_ranks(tmp_path, (2,), [Shard(0)], files) / "last.pt"
    assert_close(ckptd.load(path, select="model"), model())
    with pytest.raises(ckptd.BadCheckpoint, match="missing_data"):
        ckptd.load(path, select="optimizer")


def test_nothing_is_taken_of_a_mixed_save(tmp_path):
    top = directories.deepspeed(tmp_path / "global_step1")
    directories.deepspeed(top, ranks=[3], step=2)
    with pytest.raises(ckptd.BadCheckpoint, match="mixed_save"):
        ckptd.load(top, select="mp_rank_00_model_states/module")


def test_to_pretrained_needs_no_optimizer_unless_that_holds_the_weights(tmp_path):
    tiny = tiny_models.tiny()
    base, top = tiny_models.published(tiny, tmp_path / "base"), tmp_path / "global_step5"
    options = Options(to="pretrained", base=str(base))
    for stage in (2, 3):
        tiny_models.zero(top / str(stage), tiny, stage)
        lose(next(top.glob(f"{stage}/**/*zero_pp_rank_1_*optim_states.pt")))
    (stage_2,), (stage_3,) = ({p.parent for p in top.glob(f"{n}/**/*_states.pt")} for n in (2, 3))
    convert.pretrained(str(stage_2), str(tmp_path / "out"), options, swap=False)
    written = safetensors.torch.load_file(next((tmp_path / "out").glob("*.safetensors")))
    assert_close(written, safetensors.torch.load_file(base / "model.safetensors"))
    with pytest.raises(ckptd.BadCheckpoint, match="missing_file"):
        convert.pretrained(str(stage_3), str(tmp_path / "none"), options, swap=False)


def test_to_pretrained_takes_no_average_in_place_of_a_damaged_model(tmp_path):
    tiny = tiny_models.tiny()
    options = Options(to="pretrained", base=str(tiny_models.published(tiny, tmp_path / "base")))
    save(tiny.state_dict(), tmp_path / "step_4/ema.pt")
    cut(save(tiny.state_dict(), tmp_path / "step_4/model.pt"))
    with pytest.raises(ckptd.BadCheckpoint, match="truncated"):
        convert.pretrained(str(tmp_path / "step_4"), str(tmp_path / "out"), options, swap=False)


def test_to_pretrained_picks_no_replica_of_those_that_differ(tmp_path):
    tiny = tiny_models.tiny()
    options = Options(to="pretrained", base=str(tiny_models.published(tiny, tmp_path / "base")))

    def files(share, rank):
        state = {k: share(t + rank * ("norm" in k)) for k, t in tiny.state_dict().items()}
        return {f"rank_{rank}.pt": state}

    top = save_ranks(tmp_path / "step_4", (2,), [Replicate()], files)
    with pytest.raises(ckptd.BadCheckpoint, match="diverged"):
        convert.pretrained(str(top), str(tmp_path / "out"), options, swap=False)
