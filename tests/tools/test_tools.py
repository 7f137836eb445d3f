"""inspect, diff, convert, salvage and load."""

import argparse
import json
import os
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from daemons import cli
from directories import distributed, sharded, trainer
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same, load
from old_writers import save_t7, save_tar
from saves import (
    FORMATS,
    TORCH_FORMATS,
    Reduces,
    cut,
    flip,
    overwrite,
    record_range,
    rezip,
    save,
    training_state,
    weights,
)

import ckptd
from ckptd.formats import arrays
from ckptd.objects import casting
from ckptd.objects.options import Options
from ckptd.tools.convert import export
from ckptd.tools.diff import diff
from ckptd.tools.inspection import inspect
from ckptd.tools.salvage import salvage

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(source, target, to=None, select=None, dtype=None):
    export(str(source), str(target), Options(to=to, select=select, dtype=dtype))
    assert ckptd.check(target).status == "valid"
    return safetensors.torch.load_file(target) if target.suffix == ".safetensors" else load(target)


def gan():
    tied = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    return {
        "nets": {"G": weights(1), "D": {"a/b": tied, "tied": tied[1:]}},
        "steps": [torch.arange(3)],
        "epoch": 7,
        "tag": "v1",
    }


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_load_gives_what_torch_does(tmp_path, format, protocol):
    state = training_state() | {
        "set": {1, 2},
        "bytes": b"\xff",
        "numpy": [np.arange(6).reshape(2, 3).T, np.float32(2)],
    }
    state |= {
        "lazy": torch.tensor([1 + 2j]).conj(),
        "keys": {(1, "a"): torch.float16},
        "size": torch.Size([2]),
    }
    del state["nested"]
    arguments = state.pop("args")
    loaded = ckptd.load(
        save(state | {"args": arguments}, tmp_path / "a.pt", format, "cuda:0", protocol)
    )
    inert = loaded.pop("args")
    assert (inert.class_name, inert.lr, dict(inert)) == ("argparse.Namespace", 0.1, vars(arguments))
    assert_same(loaded, state)


def test_load_runs_no_code_and_refuses_damage(tmp_path):
    marker = tmp_path / "ran"
    with pytest.raises(ckptd.BadCheckpoint, match="unsafe_pickle"):
        ckptd.load(save(Reduces(os.system, f"touch {marker}"), tmp_path / "a.pt"))
    assert isinstance(
        ckptd.load(save(Reduces(save, {}, str(marker)), tmp_path / "a.pt")), ckptd.Inert
    )
    assert not marker.exists()
    with pytest.raises(ckptd.BadCheckpoint, match="checksum_mismatch"):
        ckptd.load(flip(save(weights(), tmp_path / "a.pt"), 5000))
    with pytest.raises(ckptd.CkptdError, match="cuda:99"):
        ckptd.load(tmp_path / "a.pt", device="cuda:99")


def test_load_selects_at_any_depth_and_moves_to_a_device(tmp_path):
    path = save(gan(), tmp_path / "a.pt", device="cuda:0")
    assert_same(ckptd.load(path, select="nets/G"), weights(1))
    assert_same(ckptd.load(path, select="/nets/D/a~1b"), gan()["nets"]["D"]["a/b"])
    assert list(ckptd.load(path, select="nets/G/fc")) == ["weight", "bias"]
    assert ckptd.load(path, select="steps/0", device="meta").is_meta
    with pytest.raises(ckptd.NoMatch, match="'nets' holds G, D"):
        ckptd.load(path, select="nets/E")


def test_a_whole_module_is_named_like_its_state_dict(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    path = save(model, tmp_path / "a.pt", device="cuda:0")
    assert torch.equal(ckptd.load(path)["0"].weight, model[0].weight)
    assert_same(
        exported(path, tmp_path / "b.safetensors"),
        {k: v.clone() for k, v in model.state_dict().items()},
        ordered=False,
    )
    exported(path, tmp_path / "b.pt", dtype="float16")
    assert torch.equal(
        torch.load(tmp_path / "b.pt", weights_only=False)[0].weight, model[0].weight.half()
    )


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_to_torch_keeps_everything(tmp_path, format, protocol):
    state = training_state()
    source = save(state, tmp_path / "a.pt", format, "cuda:0", protocol)
    assert_same(
        exported(source, tmp_path / "b.pt", "torch"), load(save(state, tmp_path / "cpu.pt"))
    )
    export(str(source), str(tmp_path / "c.pt"), Options(select="model"))
    assert_same(torch.load(tmp_path / "c.pt", weights_only=True, mmap=True), state["model"])


def test_to_safetensors_flattens_and_lists_what_it_leaves_out(tmp_path):
    source = save(gan() | {"sparse": torch.eye(2).to_sparse()}, tmp_path / "a.pt", device="cuda:0")
    result = cli("convert", "--to", "safetensors", "--lossy", source, tmp_path / "b")
    assert all(
        line in result.stderr for line in ("epoch: 7", "tag: 'v1'", "sparse: a sparse tensor")
    )
    flat = safetensors.torch.load((tmp_path / "b").read_bytes())
    assert sorted(flat) == sorted(
        [*(f"nets.G.{key}" for key in weights()), "nets.D.a/b", "nets.D.tied", "steps.0"]
    )
    assert torch.equal(flat["nets.D.tied"], gan()["nets"]["D"]["tied"])


def test_the_versions_of_modules_are_not_listed_as_left_out(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    source = save({"model": model.state_dict(), "version": 3}, tmp_path / "a.pt")
    listed = cli("convert", source, tmp_path / "b.safetensors").stderr.splitlines()[1:]
    assert listed == ["  version: 3"]
    assert cli("convert", source, tmp_path / "c.safetensors", "--select", "model").stderr == ""


@pytest.mark.parametrize(
    "state",
    [{"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, {1: torch.ones(1), "1": torch.zeros(1)}],
)
def test_keys_that_collide_are_an_error(tmp_path, state):
    (tmp_path / "b.safetensors").write_text("earlier")
    result = cli("convert", save(state, tmp_path / "a.pt"), tmp_path / "b.safetensors")
    assert result.returncode == 2 and "would both be called" in result.stderr
    assert (tmp_path / "b.safetensors").read_text() == "earlier" and len(os.listdir(tmp_path)) == 2


@given(st.lists(st.integers(0, 6), max_size=4), st.data())
def test_any_view_is_streamed_in_order(tmp_path, monkeypatch, shape, data):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 16)
    strides = [data.draw(st.integers(0, 30)) for _ in shape]
    view = torch.arange(700.0).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    assert torch.equal(
        exported(save({"v": view}, tmp_path / "a.pt"), tmp_path / "b.safetensors")["v"], view
    )


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_dtype_casts_floats_only_and_refuses_to_overflow(tmp_path, suffix):
    hidden = torch.tensor([1.0, -torch.inf, 1e30])[:2]  # what no tensor covers does not count
    state = {"w": weights()["fc.weight"].t(), "ids": torch.tensor([1 << 40]), "mask": hidden}
    cast = exported(save(state, tmp_path / "a.pt"), tmp_path / f"b{suffix}", dtype="float16")
    assert all(
        torch.equal(cast[key], t.half() if t.is_floating_point() else t) for key, t in state.items()
    )
    assert (cast["w"].dtype, cast["ids"].dtype) == (torch.float16, torch.int64)
    for dtype, value in (("fp16", 7e4), ("float8_e4m3fn", 500.0)):
        source = save({"big": torch.tensor([value])}, tmp_path / "a.pt")
        with pytest.raises(ckptd.CkptdError, match="'big'") as raised:
            exported(source, tmp_path / f"c{suffix}", dtype=casting.named(dtype))
        assert raised.type is not ckptd.BadCheckpoint and not (tmp_path / f"c{suffix}").exists()


@pytest.mark.parametrize(
    ("write", "select"), [(sharded, None), (distributed, "model"), (trainer, "model")]
)
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_directory_becomes_one_file(tmp_path, write, select, suffix):
    source = write(tmp_path / "checkpoint-1")
    assert_same(exported(source, tmp_path / f"b{suffix}", select=select), weights(), ordered=False)
    with pytest.raises(ckptd.CkptdError, match="part of the source"):
        exported(source, next(source.iterdir()), "torch")


def test_inspect(tmp_path):
    path = save(gan() | {"args": argparse.Namespace(lr=0.5)}, tmp_path / "a.pt", device="cuda:1")
    result = json.loads(cli("inspect", "--json", path).stdout)
    entries = {entry["name"]: entry for entry in result["entries"]}
    assert entries["nets/D/tied"] == {
        "name": "nets/D/tied",
        "kind": "tensor",
        "dtype": "float32",
        "shape": [3, 3],
        "device": "cuda:1",
        "bytes": 36,
        "shares_storage_with": "nets/D/a~1b",
    }
    assert (entries["args"]["class"], entries["args/lr"]["value"], entries["epoch"]["value"]) == (
        "argparse.Namespace",
        0.5,
        7,
    )
    assert result["bytes_by_device"] == {"cuda:1": 4 * (64 * 128 + 64 + 8 * 64 + 12) + 24}
    text = cli("inspect", path).stdout
    assert "\n  G/\n    fc.weight" in text and "float32  [64, 128]  cuda:1  32.0 KiB" in text


def test_inspect_passes_over_the_versions_of_modules(tmp_path):
    state = torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict()
    path = str(save({"model": state, "version": 1}, tmp_path / "a.pt"))
    for select, more in ((None, ["version"]), ("model", [])):
        names = [entry["name"] for entry in inspect(path, select).entries]
        assert names == ["model/0.weight", "model/0.bias", *more]


def test_inspect_shows_a_scalar_exactly_or_not_at_all(tmp_path):
    numbers = [2**62 + 1, -3, 0.5, 1j]
    path = save(list(map(torch.tensor, numbers)), tmp_path / "a.pt")
    shown = [entry.get("value") for entry in inspect(str(path), None).entries]
    assert shown == [*numbers[:3], None]


@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_inspect_shows_the_opcodes_around_a_pickle_fault(tmp_path, format):
    path = save(weights(), tmp_path / "a.pt", format)
    overwrite(path, at := path.read_bytes().index(b"ctorch._utils"), b"\xff")
    result = cli("inspect", path)
    assert result.returncode == 1 and "'fc.weight'" in result.stdout
    assert result.stdout.splitlines()[-1].split()[:3] == [">", str(at), "0xff"]


def test_diff(tmp_path):
    before = {
        "same": torch.ones(3),
        "gone": torch.ones(1),
        "moved": torch.tensor([3.0, 4.0]),
        "grown": torch.ones(2),
        "half": torch.ones(2),
    }
    after = before | {
        "new": torch.ones(1),
        "moved": torch.tensor([3.0, 4.5]),
        "grown": torch.ones(3),
        "half": torch.ones(2).bfloat16(),
    }
    del after["gone"]
    paths = (
        save({"m": before, "step": 1}, tmp_path / "a.pt", "torch-legacy"),
        save({"m": after, "step": 2}, tmp_path / "b.pt"),
    )
    result = json.loads(cli("diff", "--json", *paths).stdout)
    changes = {change["name"]: change for change in result["changes"]}
    assert {name: change["change"] for name, change in changes.items()} == {
        "m/gone": "removed",
        "m/new": "added",
        "m/moved": "changed",
        "m/grown": "reshaped",
        "m/half": "retyped",
        "step": "value",
    }
    assert [
        changes["m/moved"][key]
        for key in ("elements_changed", "max_abs_difference", "relative_difference")
    ] == [1, 0.5, 0.1]
    assert (
        result["unchanged"] == 1
        and "1 of 2 elements differ, by at most 0.5" in cli("diff", *paths).stdout
    )
    assert (
        diff(str(sharded(tmp_path / "dir")), str(save(weights(), tmp_path / "c.pt")), None).changes
        == []
    )


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_numbers_are_read_as_torch_reads_them(name):
    raw = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(
        arrays.to_numbers(raw.numpy().tobytes(), name), raw.view(getattr(torch, name)).double()
    )


def layers():
    return {
        f"w{i}": torch.rand(40_000, generator=torch.Generator().manual_seed(i)) + 1
        for i in range(5)
    }


WRITERS = {
    format: lambda state, path, format=format: save(state, path, format) for format in FORMATS
} | {"tar": save_tar, "t7": save_t7}


@pytest.mark.parametrize("format", WRITERS)
def test_salvage_of_a_cut_file(tmp_path, format):
    source = cut(WRITERS[format](layers(), tmp_path / "a.ckpt"), 0.5)
    result = cli("salvage", source, tmp_path / "b.pt")
    kept = torch.load(tmp_path / "b.pt")
    assert len(kept) == 2 and all(
        torch.equal(tensor, layers()[key]) for key, tensor in kept.items()
    )
    lost = sorted(layers().keys() - kept.keys())
    assert result.returncode == 0 and all(
        key in result.stdout for key in lost[: 1 if format == "t7" else 3]
    )


def test_salvage_of_a_zip_with_a_flipped_bit_a_lost_record_and_a_wiped_header(tmp_path):
    source = rezip(
        save({"model": layers(), "list": [torch.ones(9)], "step": 3}, tmp_path / "a.pt"),
        lambda n, d: None if n == "data/5" else d,
    )
    first = record_range(source, "data/0")[0]
    with zipfile.ZipFile(source) as archive:
        third = next(i.header_offset for i in archive.infolist() if i.filename.endswith("data/2"))
    overwrite(flip(source, first + 9), third, bytes(8))
    result = salvage(str(source), str(tmp_path / "b.pt"))
    assert sorted(result.lost) == ["list/0", "model/w0", "model/w2"]
    assert_same(
        torch.load(tmp_path / "b.pt"),
        {"model": {k: layers()[k] for k in ("w1", "w3", "w4")}, "list": [None], "step": 3},
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("length", [128 << 10, None], ids=["a hole", "never filled"])
def test_salvage_never_passes_on_zeros_as_weights(tmp_path, format, length):
    source = save(layers(), tmp_path / "a.pt", format)
    overwrite(source, 256 << 10, bytes(length or source.stat().st_size - (256 << 10)))
    salvage(str(source), str(tmp_path / "b.pt"))
    kept = torch.load(tmp_path / "b.pt")
    assert len(kept) == (3 if length else 1) and all(
        torch.equal(t, layers()[key]) for key, t in kept.items()
    )


def test_salvage_keeps_the_views_that_lie_before_a_cut(tmp_path):
    flat = torch.rand(90_000)
    source = cut(save({"a": flat[:30_000], "b": flat[30_000:]}, tmp_path / "a.pt"), 0.5)
    assert salvage(str(source), str(tmp_path / "b.pt")).unverified == ["a"]
    assert_same(torch.load(tmp_path / "b.pt"), {"a": flat[:30_000].clone()})


def test_salvage_calls_lost_what_the_new_file_cannot_hold(tmp_path):
    source = save({"a": torch.ones(3), "b": torch.eye(3).to_sparse(), "step": 1}, tmp_path / "a.pt")
    with pytest.raises(ckptd.Mismatch, match="--lossy"):
        salvage(str(source), str(written := tmp_path / "b.safetensors"))
    result = salvage(str(source), str(written), lossy=True)
    assert result.kept == list(safetensors.torch.load_file(written)) == ["a"]
    assert list(result.lost) == ["b"] and "sparse" in result.lost["b"]


def test_salvage_of_a_directory(tmp_path):
    (sharded(tmp_path / "a") / "model-00002-of-00003.safetensors").unlink()
    assert list(salvage(str(tmp_path / "a"), str(tmp_path / "b.safetensors")).lost) == ["fc.bias"]
    cut(distributed(tmp_path / "c", state=layers()) / "__0_0.distcp", 0.9)
    assert len(salvage(str(tmp_path / "c"), str(tmp_path / "d.pt")).lost) == 1
    assert all(
        torch.equal(tensor, layers()[key]) for key, tensor in torch.load(tmp_path / "d.pt").items()
    )


def test_salvage_of_nothing_writes_nothing(tmp_path):
    result = cli("salvage", cut(save(weights(), tmp_path / "a.pt"), 0.005), tmp_path / "b.pt")
    assert (
        result.returncode == 1 and "No tensor" in result.stderr and os.listdir(tmp_path) == ["a.pt"]
    )


def test_diff_sees_a_quantized_tensors_scale(tmp_path):
    for n in (1, 2):
        tensor = torch.quantize_per_tensor(n * torch.ones(3), n / 8, 0, torch.qint8)
        save({"q": tensor}, tmp_path / f"{n}.pt")
    assert "(0.125, 0) -> (0.25, 0)" in cli("diff", tmp_path / "1.pt", tmp_path / "2.pt").stdout


def test_salvage_does_not_call_a_cut_zip_closed(tmp_path):
    source = save(layers(), tmp_path / "a.pt")
    with zipfile.ZipFile(source) as archive:
        third = next(i.header_offset for i in archive.infolist() if i.filename.endswith("data/2"))
    source.write_bytes(source.read_bytes()[:third])
    printed = cli("salvage", source, tmp_path / "b.pt").stdout
    assert "w2" in printed and "closed properly" not in printed
