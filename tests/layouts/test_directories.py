"""Each layout is one checkpoint, checked against its own index."""

import json
import os
import pickle
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from daemons import cli, until
from directories import (
    adam,
    age,
    config,
    contents,
    deepspeed,
    distributed,
    megatron,
    per_rank,
    pretrained,
    sharded,
    trainer,
    write_json,
)
from loaders import assert_same, convert
from saves import Reduces, codes, cut, diverged, flip, only, save, weights

import ckptd
from ckptd.formats import limits
from ckptd.verify.offline import Checker

pytestmark = pytest.mark.filterwarnings("ignore")


def pipeline(directory):
    pretrained(directory / "unet", 1, "diffusion_pytorch_model.safetensors")
    sharded(directory / "text_encoder")
    write_json(directory / "scheduler/scheduler_config.json", {})
    components = {
        "unet": ["diffusers", "U"],
        "text_encoder": ["transformers", "T"],
        "scheduler": ["diffusers", "S"],
    }
    write_json(
        directory / "model_index.json",
        {"_class_name": "P", "safety_checker": [None, None], **components},
    )
    return directory


def adapter(directory):
    save(weights(), directory / "adapter_model.safetensors", "safetensors")
    write_json(directory / "adapter_config.json", {"r": 8})
    return directory


def accelerate(directory):
    save(weights(), directory / "model.safetensors", "safetensors")
    save(adam(), directory / "optimizer.bin")
    for rank in (0, 1):
        save({"torch_manual_seed": torch.get_rng_state()}, directory / f"random_states_{rank}.pkl")
    return directory


# For each format: its writer, a directory name, and files that it cannot do without.
LAYOUTS = {
    "pretrained": (
        sharded,
        "model",
        ["model-00002-of-00003.safetensors", "model.safetensors.index.json"],
    ),
    "trainer": (
        trainer,
        "checkpoint-5",
        ["trainer_state.json", "optimizer.pt", "rng_state.pth", "model.safetensors"],
    ),
    "peft": (adapter, "lora", ["adapter_config.json", "adapter_model.safetensors"]),
    "diffusers": (
        pipeline,
        "pipe",
        [
            "model_index.json",
            "unet/config.json",
            "unet/diffusion_pytorch_model.safetensors",
            "scheduler/scheduler_config.json",
            "text_encoder/model-00003-of-00003.safetensors",
        ],
    ),
    "accelerate": (accelerate, "checkpoint_1", ["random_states_0.pkl", "model.safetensors"]),
    "dcp": (distributed, "step-1", [".metadata", "__0_1.distcp"]),
    "deepspeed": (
        deepspeed,
        "global_step1",
        ["mp_rank_00_model_states.pt", "zero_pp_rank_3_mp_rank_00_optim_states.pt"],
    ),
    "megatron": (megatron, "iter_0000100", ["mp_rank_01_001/model_optim_rng.pt"]),
    "ranks": (per_rank, "step_5", ["rank_0.pt", "rank_1.pt"]),
}


@pytest.mark.parametrize("format", LAYOUTS)
def test_one_verdict_one_version_and_one_mirror(format, run, tmp_path):
    write, name, _ = LAYOUTS[format]
    source = write(run / name)
    expected = contents(source)
    for clutter in ("train.log", ".DS_Store", "events.out.tfevents.1"):
        (source / clutter).write_text("not a part of it")
    (source / "secret.txt").symlink_to(write_json(tmp_path / "outside", {}))
    report = run.becomes(name, "valid")
    assert report.format == format and "load" in report.checks
    until(lambda: [r.name for r in run.ls()] == [f"{run.name}/{name}"])
    fetched = run.client.fetch(run.name, tmp_path / name)
    assert contents(fetched) == expected
    assert (
        ckptd.check(fetched).devices in ([], ["cpu"])
        and ckptd.check(fetched).tensors == report.tensors
    )
    assert run.failures() == {}


@pytest.mark.parametrize(
    ("format", "file"),
    [(format, file) for format, (_, _, files) in LAYOUTS.items() for file in files],
)
def test_a_missing_file(format, file, tmp_path):
    write, name, _ = LAYOUTS[format]
    (write(tmp_path / name) / file).unlink()
    report = ckptd.check(tmp_path / name)
    assert (report.status, report.findings[0].code) == ("invalid", "missing_file")
    assert file.startswith(report.findings[0].file)


@pytest.mark.parametrize("format", LAYOUTS)
def test_any_member_that_is_cut(format, tmp_path):
    write, name, _ = LAYOUTS[format]
    for file in contents(source := write(tmp_path / name)):
        whole = (source / file).read_bytes()
        cut(source / file, 0.5)
        finding = ckptd.check(source).findings[0]
        assert (finding.code, finding.file) == ("truncated", file)
        (source / file).write_bytes(whole)


@pytest.mark.parametrize("format", LAYOUTS)
def test_the_order_in_which_a_copy_writes_files_does_not_matter(format, tmp_path):
    write, name, _ = LAYOUTS[format]
    files = contents(source := write(tmp_path / name))
    for order in (files, files[::-1]):
        for index, file in enumerate(order):
            os.utime(source / file, (0, 1e9 + index / 10))
        assert ckptd.check(source).status == "valid"


def test_a_sharded_mirror_loads_without_a_gpu(tmp_path):
    convert(str(sharded(tmp_path / "a", stem="pytorch_model", suffix="bin")), str(tmp_path / "b"))
    shards = sorted((tmp_path / "b").glob("*.bin"))
    assert_same(
        {key: value for shard in shards for key, value in torch.load(shard).items()}, weights()
    )


def test_an_index_with_its_shards_needs_no_config(tmp_path):
    (sharded(tmp_path / "a") / "config.json").unlink()
    assert ckptd.check(tmp_path / "a").status == "valid"


def test_an_index_with_crlf_reads_like_a_clean_one(tmp_path):
    index = sharded(tmp_path / "a") / "model.safetensors.index.json"
    index.write_bytes(index.read_bytes().replace(b"\n", b"\r\n"))
    assert convert(str(tmp_path / "a"), str(tmp_path / "b")).status == "valid"
    assert (tmp_path / "b" / index.name).read_bytes() == index.read_bytes()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-8-sig", "byte order mark"), ("utf-16", "not UTF-8")]
)
def test_json_that_the_stock_loader_cannot_read_is_malformed(tmp_path, name, encoding, cause):
    path = sharded(tmp_path / "a") / name
    path.write_bytes(path.read_text().encode(encoding))
    with pytest.raises(ValueError):
        json.loads(path.read_text("utf-8"))
    report = ckptd.check(tmp_path / "a")
    assert report.status == "invalid" and cause in only(report, "malformed").message


@pytest.mark.parametrize("escape", ["../outside.safetensors", "{}/outside.safetensors"])
def test_an_index_that_points_outside_its_directory(tmp_path, escape):
    save(weights(), tmp_path / "outside.safetensors", "safetensors")
    write_json(
        tmp_path / "a/model.safetensors.index.json",
        {"weight_map": {"fc.bias": escape.format(tmp_path)}},
    )
    report = ckptd.check(tmp_path / "a")
    assert (report.status, report.tensors) == ("invalid", 0) and "outside" in only(
        report, "malformed"
    ).message


def test_an_index_past_the_limit_is_refused_unread(tmp_path):
    os.truncate(sharded(tmp_path / "a") / "model.safetensors.index.json", limits.INDEX_BYTES + 1)
    report = ckptd.check(tmp_path / "a")
    assert (report.status, report.findings[0].code) == ("unreadable", "limit_exceeded")


def test_a_shard_from_another_save(tmp_path):
    save(
        {"other": torch.ones(2)},
        sharded(tmp_path / "a") / "model-00002-of-00003.safetensors",
        "safetensors",
    )
    report = ckptd.check(tmp_path / "a")
    assert (report.status, only(report, "mixed_save").tensor) == ("invalid", "fc.bias")


def test_only_what_the_loader_picks_is_judged(tmp_path):
    cut(save(weights(), age(pretrained(tmp_path / "a"), 3600) / "pytorch_model.bin"))
    write_json(
        tmp_path / "a/model.safetensors.index.json",
        {"weight_map": {"w": "model-00001-of-00002.safetensors"}},
    )
    report = ckptd.check(tmp_path / "a")
    assert (report.status, codes(report)) == ("valid", {"ignored_file", "no_checksum"})


def test_the_same_weights_in_two_formats_are_no_mix(tmp_path):
    pretrained(age(pretrained(tmp_path / "a"), 3600), file="pytorch_model.bin")
    assert ckptd.check(tmp_path / "a").status == "valid"


def test_a_model_that_is_only_named_like_a_trainers_checkpoint(tmp_path):
    save(adam(), pretrained(tmp_path / "checkpoint-5") / "optimizer.pt")
    assert ckptd.check(tmp_path / "checkpoint-5").status == "valid"
    assert ckptd.check(trainer(tmp_path / "b/checkpoint-5", only_model=True)).status == "valid"


def test_a_nan_in_a_directory_names_its_file_and_tensor(tmp_path):
    finding = only(
        ckptd.check(pretrained(trainer(tmp_path / "checkpoint-1"), state=diverged())), "non_finite"
    )
    assert (finding.file, finding.tensor) == ("model.safetensors", "model/fc.weight")


def test_ranks_from_different_steps(tmp_path):
    per_rank(per_rank(tmp_path / "step_5"), ranks=[1], step=4)
    earlier = deepspeed(tmp_path / "global_step1") / "zero_pp_rank_2_mp_rank_00_optim_states.pt"
    shutil.copy(earlier, deepspeed(tmp_path / "global_step2", step=2))
    shutil.copytree(
        megatron(tmp_path / "iter_0000050", 50) / "mp_rank_00_001",
        megatron(tmp_path / "iter_0000100") / "mp_rank_00_001",
        dirs_exist_ok=True,
    )
    for name in ("step_5", "global_step2", "iter_0000100"):
        report = ckptd.check(tmp_path / name)
        assert (report.status, report.findings[0].code) == ("invalid", "mixed_save")


def test_a_lost_last_rank_shows_against_the_world_size_or_the_previous_save(tmp_path):
    assert (
        "rank 3"
        in only(ckptd.check(per_rank(tmp_path / "a/step_5", world_size=4)), "missing_file").message
    )
    per_rank(tmp_path / "b/step_1", step=1)
    per_rank(tmp_path / "b/step_2", range(2), step=2)
    first, second = json.loads(cli("check", "--json", tmp_path / "b").stdout)
    assert (first["status"], second["status"], second["findings"][0]["file"]) == (
        "valid",
        "suspect",
        "rank_2.pt",
    )


def test_numbered_files_of_each_rank_are_series_of_their_own(tmp_path):
    for name in ("step1_rank0.pt", "step1_rank1.pt", "lora_rank8.pt", "lora_rank16.pt"):
        save(weights(), tmp_path / name)
    assert [r["status"] for r in json.loads(cli("check", "--json", tmp_path).stdout)] == [
        "valid"
    ] * 4


def edit_metadata(directory, edit):
    metadata = pickle.loads((directory / ".metadata").read_bytes())
    edit(metadata)
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))
    return ckptd.check(directory)


def test_dcp_slices_must_cover_their_tensor(tmp_path):
    def grow(metadata):
        metadata.state_dict_metadata["model.fc.bias"].size = torch.Size([128])

    finding = only(edit_metadata(distributed(tmp_path / "a"), grow), "missing_data")
    assert finding.tensor == "model/fc.bias" and "64 of its 128" in finding.message


def test_dcp_metadata_may_not_leave_its_directory_or_run_code(tmp_path):
    def escape(metadata):
        next(iter(metadata.storage_data.values())).relative_path = "../__0_0.distcp"

    assert (
        "outside" in only(edit_metadata(distributed(tmp_path / "a"), escape), "malformed").message
    )
    (tmp_path / "a/.metadata").write_bytes(
        pickle.dumps(Reduces(os.system, f"touch {tmp_path}/ran"))
    )
    assert (
        codes(ckptd.check(tmp_path / "a", load=True)) == {"unsafe_pickle"}
        and not (tmp_path / "ran").exists()
    )


def test_dcp_metadata_from_another_save(tmp_path):
    distributed(tmp_path / "b", state={"model": weights(rows=20), "optimizer": adam(), "step": 1})
    shutil.copy(tmp_path / "b/.metadata", distributed(tmp_path / "a"))
    report = ckptd.check(tmp_path / "a")
    assert report.status == "invalid" and "mixed_save" in codes(report)


def test_a_flipped_bit_in_a_dcp_shard(tmp_path):
    finding = only(
        ckptd.check(
            flip(
                distributed(tmp_path / "a", state={"model": {"w": torch.randn(9000)}})
                / "__0_0.distcp",
                9000,
            ).parent
        ),
        "checksum_mismatch",
    )
    assert (finding.file, finding.tensor) == ("__0_0.distcp", "model/w")


class Sampler:
    def __init__(self):
        self.seen = torch.arange(4.0)


def test_a_gpu_tensor_inside_a_dcp_object_is_moved_too(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        distributed(tmp_path / "a", state={"w": torch.ones(3), "sampler": Sampler()})
    assert convert(str(tmp_path / "a"), str(tmp_path / "b")).devices == ["cuda:0"]
    dcp.load(
        state := {"w": torch.zeros(3), "sampler": None}, checkpoint_id=tmp_path / "b", no_dist=True
    )
    assert state["sampler"].seen.tolist() == [0, 1, 2, 3] and state["w"].tolist() == [1, 1, 1]


def test_a_checkpoint_never_contains_another(run, tmp_path):
    trainer(run / "checkpoint-500")
    save(weights(), pretrained(run.path, 1) / "ema-1.pt")
    assert run.client.wait(run.path).name == f"{run.name}/."
    until(
        lambda: (
            sorted((r.name.rpartition("/")[2], r.status) for r in run.ls())
            == [(".", "valid"), ("checkpoint-500", "valid"), ("ema-1.pt", "valid")]
        )
    )
    assert contents(run.client.fetch(f"{run.name}/.", tmp_path / "top")) == [
        "config.json",
        "model.safetensors",
    ]
    paths = [report["path"] for report in json.loads(cli("check", "--json", run.path).stdout)]
    assert sorted(paths) == [f"{run.path}/{leaf}" for leaf in (".", "checkpoint-500", "ema-1.pt")]


def test_a_file_that_turns_out_to_be_a_part_is_forgotten(run):
    save(weights(), run / "best/model.safetensors", "safetensors")
    run.becomes("best/model.safetensors", "valid")
    accelerate(run / "best")
    until(
        lambda: (
            [(report.name, report.status) for report in run.ls()] == [(f"{run.name}/best", "valid")]
        )
    )
    assert run.client.wait(run / "best/optimizer.bin").name == f"{run.name}/best"


def test_a_directory_that_is_filling_is_not_served(run, tmp_path):
    (config(run / "model") / ".tmpAb12Cd").write_bytes(bytes(100))
    run.becomes("model", "writing")
    with pytest.raises(ckptd.NoMatch, match="still being written"):
        run.client.fetch(run.name, tmp_path / "got")
    assert codes(run.client.wait(run / "model")) == {"missing_file"}


def test_a_save_over_a_directory_that_stops_halfway(run, tmp_path):
    assert run.client.wait(age(sharded(run / "model", 77), 30)).status == "valid"
    save(
        {"fc.weight": weights(1)["fc.weight"]},
        run / "model/model-00001-of-00003.safetensors",
        "safetensors",
    )
    report = run.client.wait(run / "model")
    assert (report.status, report.findings[0].code) == ("suspect", "mixed_save")
    assert_same(ckptd.load(run.client.fetch(run.name, tmp_path / "got")), weights(77))
    assert run.client.wait(sharded(run / "model", 1)).status == "valid"


def test_deleting_a_directory_file_by_file_raises_nothing(run):
    for step in (1, 2):
        run.client.wait(trainer(run / f"checkpoint-{step}", step))
    for file in contents(run / "checkpoint-1"):
        (run / "checkpoint-1" / file).unlink()
        until(
            lambda: (
                not any(
                    r.source_exists and r.status == "valid"
                    for r in run.client.ls(f"{run.name}/checkpoint-1")
                )
            )
        )
    until(lambda: [report.status for report in run.ls()] == ["valid", "valid"])
    assert run.failures() == {} and run.metric("skipped_total") == 0


def test_fetch_replaces_an_earlier_fetch_but_nothing_else(run, tmp_path):
    run.client.wait(pretrained(run / "step-1"))
    run.client.fetch(run.name, tmp_path / "got")
    run.client.wait(sharded(run / "step-2", 2))
    assert contents(run.client.fetch(run.name, tmp_path / "got")) == contents(run / "step-2")
    (tmp_path / "got/notes.txt").touch()
    with pytest.raises(ckptd.CkptdError, match="holds other things"):
        run.client.fetch(run.name, tmp_path / "got")
    assert os.listdir(tmp_path) == ["got"]


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="this torch lacks it")
@pytest.mark.parametrize("distributed_writer", [False, True])
def test_dcps_safetensors_writer(tmp_path, checker, distributed_writer):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "a"), save_distributed=distributed_writer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(weights(), storage_writer=writer, no_dist=True)
    assert checker(tmp_path / "a").status == "valid"
    assert_same(ckptd.load(tmp_path / "a"), weights(), ordered=False)
    cut(next((tmp_path / "a").rglob("*.safetensors")))
    assert codes(checker(tmp_path / "a")) >= {"truncated"}


def test_an_optimizer_resumes_from_what_dcp_saved(tmp_path):
    optimizer = torch.optim.Adam([weight := torch.ones(3, requires_grad=True)], lr=0.25)
    weight.sum().backward()
    optimizer.step()
    state = {"optimizer": optimizer.state_dict(), "list": [torch.ones(1), {"a": torch.ones(1)}, 3]}
    loaded = ckptd.load(distributed(tmp_path / "a", state=state))
    assert_same(loaded["list"], state["list"])
    (other := torch.optim.Adam([weight])).load_state_dict(loaded["optimizer"])
    assert other.param_groups[0]["lr"] == 0.25


def test_a_trainer_with_a_named_adapter(tmp_path):
    (top := trainer(tmp_path / "checkpoint-4")).joinpath("config.json").unlink()
    write_json(top / "mine/adapter_config.json", {})
    (top / "model.safetensors").rename(top / "mine/adapter_model.safetensors")
    assert ckptd.check(top).status == "valid"


def test_deepspeed_ranks_that_count_their_steps_in_ints(tmp_path):
    top = deepspeed(tmp_path / "global_step5")
    for rank in range(4):
        state = {"base_optimizer_state": {"state": {0: {"step": 3 if rank else 5, **weights()}}}}
        save(
            {"optimizer_state_dict": state}, top / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )
    assert only(ckptd.check(top), "mixed_save").severity == "invalid"


@pytest.mark.parametrize("left", ["model_1.safetensors", "unet/config.json"])
def test_an_accelerate_save_that_lost_a_model(tmp_path, left):
    save({"step": 1}, (top := tmp_path / "checkpoint_0") / "random_states_0.pkl")
    if left.endswith("json"):
        write_json(top / left, {})
    else:
        save(weights(), top / left, "safetensors")
    assert "missing_file" in codes(ckptd.check(top))


def test_dcps_safetensors_writer_states_its_number_of_files(tmp_path):
    save(weights(), tmp_path / "a/shard-00001-model-00001-of-00002.safetensors", "safetensors")
    assert "00002-of-00002" in only(ckptd.check(tmp_path / "a"), "missing_file").message


def test_latest_in_a_finished_run_of_a_plain_module(tmp_path):
    last = trainer(tmp_path / "checkpoint-4")
    for name in ("model.safetensors", "training_args.bin"):
        (tmp_path / name).write_bytes((last / name).read_bytes())
    assert cli("latest", tmp_path).stdout == f"{last}\n"


def test_latest_among_files_in_step_directories(tmp_path):
    for step in (20, 100, 10):
        save(weights(step), tmp_path / f"step_{step}/model.pt")
    assert cli("latest", tmp_path).stdout == f"{tmp_path}/step_100/model.pt\n"


def test_an_index_may_name_shards_of_another_stem(tmp_path):
    model = sharded(tmp_path / "model", stem="diffusion_pytorch_model")
    index = model / "diffusion_pytorch_model.safetensors.index.json"
    index.rename(model / "model.safetensors.index.json")
    assert (ckptd.check(model).status, list(ckptd.load(model))) == ("valid", list(weights()))
    (model / "diffusion_pytorch_model-00002-of-00003.safetensors").unlink()
    assert "00002" in only(ckptd.check(model), "missing_file").file


def test_a_sweep_of_low_ranks_is_no_save_of_several_processes(tmp_path):
    found = Checker().find(str(per_rank(tmp_path / "svd", ranks=(1, 2, 4, 8))), print).checkpoints
    assert [each.is_directory for each in found] == [False] * 4


def test_ranks_that_disagree_late_in_a_run_are_told_apart(tmp_path):
    per_rank(per_rank(tmp_path / "last", step=1_234_567), ranks=[1], step=1_234_568)
    message = only(ckptd.check(tmp_path / "last"), "mixed_save").message
    assert "1,234,567" in message and "1,234,568" in message
