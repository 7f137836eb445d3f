"""A mirror loads without `map_location`, and gives what the source gives with it."""

import io
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from loaders import assert_mirrors, assert_same, convert
from saves import TORCH_FORMATS, Reduces, codes, record_range, rezip, save, training_state, weights

import ckptd


def mirror_of(source):
    target = source.with_name("mirror" + source.suffix)
    assert convert(str(source), str(target)).status == "valid"
    return target


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("format", TORCH_FORMATS)
@pytest.mark.parametrize("device", ["cuda:0", "mps"])
def test_training_state(tmp_path, checker, format, protocol, device):
    source = save(training_state(), tmp_path / "a.pt", format, device, protocol)
    report = checker(source)
    assert (report.status, report.format, report.devices) == ("valid", format, [device])
    assert report.step == 120 and "load" in report.checks
    assert_mirrors(mirror_of(source), source)


@pytest.mark.parametrize("device", ["cuda", "cuda:7", "mps:0", "xpu:1", "npu:0", "hpu"])
@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_plain_torch_load_opens_the_mirror_but_not_the_source(tmp_path, format, device):
    source = save(weights(), tmp_path / "a.pt", format, device)
    if not torch.accelerator.is_available():
        with pytest.raises((RuntimeError, AssertionError)):
            torch.load(source)
    assert_same(torch.load(mirror_of(source)), weights())


@pytest.mark.filterwarnings("ignore")
def test_every_dtype(tmp_path, checker):
    state = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        if str(dtype).startswith("torch.q"):
            continue  # these need a scale; test_training_state has one
        try:
            tensor = torch.full((32,), 1, dtype=torch.uint8).view(dtype)
            torch.save(tensor, buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()))
        except Exception:
            continue  # torch itself cannot save or load this one
        state[str(dtype)] = tensor
    assert len(state) >= 20
    source = save(state, tmp_path / "a.pt", device="cuda:0")
    assert checker(source).tensors == len(state)
    assert_mirrors(mirror_of(source), source)


@pytest.mark.parametrize("protocol", [1, 2, 4])
@pytest.mark.parametrize("text_first", [True, False])
def test_a_device_string_that_is_also_the_users_data_stays(tmp_path, protocol, text_first):
    device = "cuda:1"  # one object, so the pickle memoises it
    items = [("device", device), ("w", torch.ones(2)), ("b", torch.ones(3)), ("again", device)]
    source = save(
        dict(items if text_first else items[1:]), tmp_path / "a.pt", "torch-zip", device, protocol
    )
    loaded = torch.load(mirror_of(source), weights_only=False)
    assert loaded["again"] == loaded.get("device", "cuda:1") == "cuda:1"
    assert loaded["w"].device == loaded["b"].device == torch.device("cpu")


@pytest.mark.parametrize("protocol", [1, 2, 4])
@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_pickled_devices_become_the_cpu_with_no_index(tmp_path, format, protocol):
    devices = [torch.device("cuda", 3), torch.device("cuda"), torch.device("mps", 0)]
    source = save({"d": devices, "kind": "cuda"}, tmp_path / "a.pt", format, protocol=protocol)
    loaded = torch.load(mirror_of(source), weights_only=protocol == 2)
    assert loaded == {"d": [torch.device("cpu")] * 3, "kind": "cuda"}


def test_frames_stay_right_in_a_long_pickle(tmp_path):
    state = {f"layer.{i}": torch.full((1,), float(i)) for i in range(3000)}
    source = save(state, tmp_path / "a.pt", device="cuda:12", protocol=4)
    assert_same(torch.load(mirror_of(source), weights_only=False), state)


def test_xla_tensors(tmp_path, checker):
    array = np.arange(6, dtype=np.float32)
    tensor = Reduces(torch._utils._rebuild_xla_tensor, array, torch.float32, "xla:1", False)
    source = save({"w": tensor}, tmp_path / "a.pt")
    report = checker(source)
    assert (report.status, report.devices, report.tensors) == ("valid", ["xla:1"], 1)
    assert torch.equal(torch.load(mirror_of(source), weights_only=False)["w"], torch.arange(6.0))


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_gpu_inside_an_embedded_archive_is_noted(tmp_path, protocol):
    inner = save(weights(), tmp_path / "inner.pt", device="cuda:0").read_bytes()
    report = ckptd.check(save({"blob": inner}, tmp_path / "a.pt", protocol=protocol))
    assert report.status == "valid" and "cuda_in_code" in codes(report)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_a_module_whose_class_is_not_installed(tmp_path, checker, monkeypatch, format):
    package = types.ModuleType("models")
    package.Net = type("Net", (torch.nn.Linear,), {"__module__": "models"})
    monkeypatch.setitem(sys.modules, "models", package)
    model = package.Net(4, 2)
    source = save(model, tmp_path / "a.pt", format, "cuda:0")
    report = checker(source)  # its worker cannot import `models`
    assert report.status == "valid" and "needs_classes" in codes(report) and "load" in report.checks
    loaded = torch.load(mirror_of(source), weights_only=False)
    assert type(loaded) is package.Net
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("how", [{}, {"compression": zipfile.ZIP_DEFLATED}, {"zip64": True}])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_foreign_zip_gives_a_mirror_that_can_be_mapped(tmp_path, checker, how, device):
    state = weights(rows=5000)
    source = rezip(save(state, tmp_path / "a.pt", device=device), **how)
    assert checker(source).status == "valid"
    mirror = mirror_of(source)
    assert zipfile.ZipFile(mirror).testzip() is None
    with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
        assert_same(torch.load(mirror, mmap=True), state)


def test_the_mirror_is_laid_out_as_torch_would_have_written_it(tmp_path):
    state = weights() | {"none": torch.empty(0)}
    mirror = mirror_of(save(state, tmp_path / "a.pt", device="cuda:0"))
    on_cpu = save(state, tmp_path / "cpu.pt")
    start, size = record_range(on_cpu, ".data/serialization_id")  # a digest of the source's pickle
    assert mirror.read_bytes()[:start] == on_cpu.read_bytes()[:start]
    assert mirror.stat().st_size == on_cpu.stat().st_size > start + size


@pytest.mark.parametrize("format", [*TORCH_FORMATS, "safetensors"])
def test_a_cpu_file_is_mirrored_byte_for_byte(tmp_path, format):
    source = save(weights(rows=5000), tmp_path / "a.ckpt", format)
    assert mirror_of(source).read_bytes() == source.read_bytes()
