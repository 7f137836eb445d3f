"""Faults that people have reported, each with the answer that would have saved them."""

import json
import os
import shutil
import sys

import forks
import pytest
import torch
from daemons import cli
from directories import (
    adam,
    age,
    deepspeed,
    distributed,
    pretrained,
    sharded,
    trainer,
    write_json,
)
from loaders import assert_same
from old_writers import save_t7, save_tar
from saves import (
    TORCH_FORMATS,
    codes,
    cut,
    diverged,
    only,
    overwrite,
    save,
    weights,
)

import ckptd

# Other modules hold the faults that are about one format or about the watcher:
#   closed but incomplete zip, LFS pointer, text-mode transfer, Zip64: test_damage
#   zero-filled pages: test_values; CUDA tags, XLA, missing classes: test_mirrors
#   byte order, CUDA in a nested archive: test_old_formats; over 4 GiB: test_large
#   late data on Drive, a half-written file read by an uploader: test_watching

pytestmark = pytest.mark.filterwarnings("ignore")


def latest(*arguments):
    return cli("latest", *arguments).stdout.strip()


def verdicts(directory):
    reports = json.loads(cli("check", "--json", directory).stdout)
    return {
        os.path.basename(r["path"]): (
            r["status"],
            *{f["code"] for f in r["findings"] if f["severity"] != "note"},
        )
        for r in reports
    }


@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_killed_mid_save(tmp_path, format):
    save(weights(1), tmp_path / "step-1.pt", format)
    cut(save(weights(2), tmp_path / "step-2.pt", format), 0.6)
    assert verdicts(tmp_path)["step-2.pt"] == ("invalid", "truncated")
    assert latest(tmp_path) == str(tmp_path / "step-1.pt")


@pytest.mark.parametrize(("room", "code"), [(8192, "truncated"), (0, "empty")])
def test_disk_full(tmp_path, room, code):
    save(weights(), tmp_path / "step-1.pt")
    script = (
        f"import resource, torch; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}));"
        "torch.save({'w': torch.ones(9000)}, 'step-2.pt')"
    )
    trainer = forks.run([sys.executable, "-c", script], "torch", cwd=tmp_path, capture_output=True)
    assert trainer.returncode and (tmp_path / "step-2.pt").stat().st_size == room, trainer.stderr
    assert verdicts(tmp_path)["step-2.pt"] == ("invalid", code)
    assert latest(tmp_path) == str(tmp_path / "step-1.pt")


def test_nfs_shows_the_last_shard_late(serve, runs, tmp_path):
    run = serve("--poll", "--scan-interval", 0.1, "--stall-timeout", 600).run("a")
    last = age(sharded(tmp_path / "model"), 30) / "model-00003-of-00003.safetensors"
    last = last.rename(tmp_path / last.name)
    run.path.mkdir()
    (tmp_path / "model").rename(run / "model")
    run.becomes("model", "writing")
    save(weights(), run / "clock.pt")  # once this has settled, so has the directory
    run.becomes("clock.pt", "valid")
    assert run.status("model") == "writing"
    shutil.copy(last, run / "model")
    run.becomes("model", "valid")
    assert run.failures() == {}


@pytest.mark.parametrize(
    ("elements", "expected"), [(1 << 18, ("suspect", "zeroed")), (3, ("valid",))]
)
def test_zeros_written_over_the_mapped_source(tmp_path, elements, expected):
    path = save({"w": torch.randn(elements)}, tmp_path / "a.safetensors", "safetensors")
    overwrite(path, path.stat().st_size - 4 * elements, bytes(4 * elements))
    assert verdicts(tmp_path) == {"a.safetensors": expected}


def test_a_trainer_stopped_before_its_marker(serve, runs):
    run = serve("--stall-timeout", 1.5).run("a")
    run.client.wait(trainer(run / "checkpoint-10"))
    save(adam(1), pretrained(run / "checkpoint-20", 1) / "optimizer.pt")
    run.becomes("checkpoint-20", "writing")
    assert (
        only(run.becomes("checkpoint-20", "invalid"), "missing_file").file == "trainer_state.json"
    )
    assert latest(run.path) == str(run / "checkpoint-10")


def test_clean_up_ran_before_an_async_dcp_save_had_its_marker(serve, runs, tmp_path):
    run = serve("--stall-timeout", 1.5).run("a")
    run.client.wait(distributed(run / "step-1"))
    (distributed(tmp_path / "step-2", 2, 2) / ".metadata").unlink()
    cut(tmp_path / "step-2/__0_0.distcp").parent.rename(run / "step-2")
    (run / "latest").symlink_to("step-2")
    shutil.rmtree(run / "step-1")
    run.becomes("step-2", "writing")
    assert run.becomes("step-2", "invalid").findings[0].code == "missing_file"
    assert run.newest("latest").name == f"{run.name}/step-2" and len(run.ls()) == 2
    assert_same(ckptd.load(run.client.fetch(run.name, tmp_path / "got"), select="model"), weights())


def test_a_node_holds_only_its_own_deepspeed_ranks(tmp_path):
    report = ckptd.check(deepspeed(tmp_path / "global_step1", ranks=[0, 1]))
    assert report.status == "invalid" and "ranks 2, 3" in only(report, "missing_file").message


def test_stale_safetensors_beside_a_newer_bin(tmp_path):
    stem = "diffusion_pytorch_model"
    pretrained(age(pretrained(tmp_path / "a", 1, f"{stem}.safetensors"), 3600), 2, f"{stem}.bin")
    pretrained(sharded(tmp_path / "b", stem=stem), 2, f"{stem}.safetensors")
    for shard in (tmp_path / "b").glob("*-of-*"):
        shard.unlink()
    assert verdicts(tmp_path) == {"a": ("suspect", "mixed_save"), "b": ("invalid", "missing_file")}


@pytest.mark.parametrize(
    "write", [distributed, lambda path, step: trainer(path, step=step)], ids=["dcp", "trainer"]
)
def test_async_saves_keep_rewriting_the_first_state(run, write):
    run.client.wait(write(run / "step_10", step=10))
    report = run.client.wait(write(run / "step_20", step=20))
    assert (report.status, report.findings[0].code) == ("suspect", "unchanged")


def test_a_mix_of_two_steps_cannot_be_seen(tmp_path):
    save(weights(1), tmp_path / "step-1.pt")
    save(weights(1) | {"fc.bias": weights(2)["fc.bias"]}, tmp_path / "step-2.pt")
    assert verdicts(tmp_path)["step-2.pt"] == ("valid",)


@pytest.mark.parametrize("with_earlier", [False, True])
def test_zero_3_placeholder_weights(tmp_path, with_earlier):
    if with_earlier:
        pretrained(tmp_path / "step-1", file="pytorch_model.bin")
    pretrained(
        tmp_path / "step-2",
        file="pytorch_model.bin",
        state={key: torch.empty(0) for key in weights()},
    )
    assert {"suspect", "no_weights"} <= set(verdicts(tmp_path)["step-2"])


def test_fsdp_saved_a_flat_shard_as_the_embedding(tmp_path):
    pretrained(tmp_path / "step-1")
    pretrained(
        tmp_path / "step-2",
        state=weights(1) | {"fc.weight": weights(1)["fc.weight"].flatten()[:2048].clone()},
    )
    assert verdicts(tmp_path)["step-2"] == ("suspect", "structure_changed")


def test_an_empty_final_adapter(tmp_path):
    trainer(tmp_path / "checkpoint-10")
    save({}, tmp_path / "adapter_model.bin")
    write_json(tmp_path / "adapter_config.json", {"r": 8})
    assert verdicts(tmp_path) == {".": ("suspect", "no_weights"), "checkpoint-10": ("valid",)}


def test_nan_saves_rotate_the_good_one_away(run):
    run.client.wait(save(weights(), run / "step-0.pt"))
    for step in range(1, 6):
        assert codes(run.client.wait(save(diverged(step), run / f"step-{step}.pt"))) == {
            "non_finite"
        }
        (run / f"step-{step - 1}.pt").unlink()
    assert cli("latest", run.path).returncode == 1
    assert_same(torch.load(latest(run.path, "--store", run.daemon.store)), weights())


def test_old_weights_in_the_tar_format(tmp_path, checker):
    report = checker(save_tar({"w": torch.ones(3)}, tmp_path / "resnet50.pth", "cpu"))
    assert (report.status, codes(report)) == ("valid", {"no_checksum"})


def test_a_python_2_string_in_a_file_named_as_a_tar(tmp_path, checker):
    path = save({"note": "ab", **weights()}, tmp_path / "model.pth.tar", "torch-legacy")
    path.write_bytes(path.read_bytes().replace(b"X\2\0\0\0ab", b"U\2\xbeb"))
    report = checker(path)
    assert (report.status, codes(report), report.checks[-1]) == ("valid", {"no_checksum"}, "load")


def test_two_formats_under_the_name_t7(tmp_path):
    state = {"w": torch.ones(2, 3)}
    for path, format in (
        (save_t7(state, tmp_path / "a.t7", cuda=False), "torch7"),
        (save(state, tmp_path / "b.t7"), "torch-zip"),
    ):
        assert (ckptd.check(path).status, ckptd.check(path).format) == ("valid", format)
        assert_same(ckptd.load(path), state)


def test_the_wrong_latest(tmp_path):
    for step in (10000, 9000):
        os.utime(save(weights(step), tmp_path / f"step_{step}.pt"), (0, 1e9))
    assert latest(tmp_path) == str(tmp_path / "step_10000.pt")
    save(weights(), tmp_path / "step_500.pt")
    assert latest(tmp_path) == str(tmp_path / "step_500.pt")


def test_missing_rank_under_node_local(serve, runs):
    run = serve("--node-local").run("a")
    deepspeed(run / "global_step1", ranks=[0, 1])
    run.becomes("global_step1", "partial")
    assert run.failures() == {}
    with pytest.raises(ckptd.NoMatch, match="partial"):
        run.client.load(run.name)
