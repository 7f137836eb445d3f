"""torch 0.1's tar, big-endian files, TorchScript and Lua Torch7."""

import enum
import io
import zipfile

import pytest
import safetensors.torch
import torch
from daemons import cli
from loaders import assert_same, assert_same_in_lua, convert
from old_writers import lua, save_big_endian, save_t7, save_tar
from saves import codes, cut, only, rezip, save, weights

import ckptd

pytestmark = pytest.mark.filterwarnings("ignore")


def imagenet():
    state = weights()
    return {
        "epoch": 90,
        "arch": "resnet18",
        "state_dict": state | {"view": state["fc.weight"][2:5].t()},
        "best_prec1": 69.7,
    }


def test_a_cuda_tar_gets_a_mirror_that_todays_torch_loads(tmp_path, checker):
    source = save_tar(imagenet(), tmp_path / "model_best.pth.tar")
    assert_same(torch.load(source, "cpu", weights_only=False), imagenet())  # the writer is right
    report = checker(source)
    assert (report.status, report.format, report.devices) == ("valid", "torch-tar", ["cuda:0"])
    assert codes(report) == {"no_checksum"} and "load" in report.checks
    convert(str(source), str(tmp_path / "mirror"))
    assert b"cuda" not in (tmp_path / "mirror").read_bytes()
    assert_same(torch.load(tmp_path / "mirror", weights_only=False), imagenet())
    assert_same(ckptd.load(source), imagenet())


def test_a_cut_tar_names_the_storage_and_the_bytes_missing(tmp_path):
    whole = (source := save_tar(imagenet(), tmp_path / "a.pth.tar")).stat().st_size
    finding = only(ckptd.check(cut(source, 0.5)), "truncated")
    assert finding.tensor == "state_dict/fc.weight" and "storage" in finding.message
    assert f"lacks {whole - whole // 2:,}" in finding.message


@pytest.mark.parametrize(
    "write", [save_tar, save_t7, lambda *a: save_t7(*a, ascii=True)], ids=["tar", "t7", "ascii"]
)
def test_every_cut_is_truncated(tmp_path, write):
    whole = write(
        {"a": torch.ones(3), "name": "x", "b": [torch.ones(2, 2)]}, tmp_path / "a.t7"
    ).read_bytes()
    for size in range(1, len(whole), 1 + len(whole) // 1500):
        (tmp_path / "a.t7").write_bytes(whole[:size])
        assert codes(ckptd.check(tmp_path / "a.t7")) == {"truncated"}, size


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_an_undeclared_big_endian_file_is_suspect_and_can_be_repaired(tmp_path, dtype):
    state = {key: value.to(dtype) for key, value in weights().items()} | {"count": torch.arange(5)}
    source = save_big_endian(state, tmp_path / "a.pt")
    report = ckptd.check(source)
    assert (report.status, codes(report)) == ("suspect", {"byte_order"})
    with pytest.raises(ckptd.BadCheckpoint, match="--byteorder big"):
        ckptd.load(source)
    for more in ([], ["--to", "torch"]):
        assert (
            cli("convert", "--byteorder", "big", *more, source, tmp_path / "b.pt").returncode == 0
        )
        assert_same(torch.load(tmp_path / "b.pt"), state)
        assert ckptd.check(tmp_path / "b.pt").findings == []


def test_a_declared_big_endian_file_just_works(tmp_path):
    source = save_big_endian(weights(), tmp_path / "a.pt", declared=True)
    assert convert(str(source), str(tmp_path / "mirror")).findings == []
    for loaded in (torch.load(tmp_path / "mirror"), ckptd.load(source)):
        assert_same(loaded, weights())


def test_a_little_endian_file_is_never_swapped(tmp_path):
    old = rezip(
        save(weights(), tmp_path / "old.pt"),
        lambda name, data: None if name == "byteorder" else data,
    )
    assert ckptd.check(old).findings == []
    for source in (
        old,
        save(weights(), tmp_path / "new.pt"),
        save(weights(), tmp_path / "l.pt", "torch-legacy"),
    ):
        assert cli("convert", "--byteorder", "big", source, tmp_path / "b.pt").returncode != 0
    assert not (tmp_path / "b.pt").exists()


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 2)
        self.register_buffer("count", torch.tensor(7))
        self.sizes = [1, 2]

    def forward(self, x):
        return self.fc(x) + self.count


def on_cuda(path):
    """What the same archive looks like when it is saved from a GPU."""
    return rezip(
        path,
        lambda n, d: d.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0") if n.endswith(".pkl") else d,
    )


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_torchscript_under_any_name(tmp_path, checker, how):
    model, x = Scripted().eval(), torch.randn(3, 4)
    module = torch.jit.trace(model, x) if how == "trace" else torch.jit.script(model)
    torch.jit.save(torch.jit.freeze(module) if how == "freeze" else module, tmp_path / "policy.dat")
    report = checker(source := on_cuda(tmp_path / "policy.dat"))
    assert (report.status, report.format, report.devices) == ("valid", "torchscript", ["cuda:0"])
    assert report.findings == [] and report.tensors == 3 and "load" in report.checks
    convert(str(source), str(tmp_path / "mirror"))
    assert torch.equal(torch.jit.load(tmp_path / "mirror")(x), model(x))
    assert codes(ckptd.check(cut(source))) == {"truncated"}


def test_torchscript_variables_keep_their_dtypes(tmp_path):
    torch.jit.save(torch.jit.script(model := Scripted()), tmp_path / "a.pt")
    loaded = ckptd.load(tmp_path / "a.pt")
    assert (loaded.count.dtype, loaded.count.shape, loaded.sizes) == (torch.int64, (), [1, 2])
    for name, load in (("b.pt", torch.load), ("b.safetensors", safetensors.torch.load_file)):
        to = "torch" if name == "b.pt" else "safetensors"
        assert cli("convert", "--to", to, tmp_path / "a.pt", tmp_path / name).returncode == 0
        state = load(tmp_path / name)
        assert state["count"].dtype == torch.int64 and Scripted().load_state_dict(state)
        assert torch.equal(state["fc.weight"], model.fc.weight)


class RunsWhenLoaded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.ones(2)

    @torch.jit.export
    def __getstate__(self):
        return (self.w, self.training)

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.w, self.training = state
        raise RuntimeError("the archive's code ran")

    def forward(self, x):
        return x.to(torch.device("cuda:0"))


def test_torchscript_code_is_searched_but_never_run(tmp_path, checker):
    torch.jit.save(torch.jit.script(RunsWhenLoaded()), tmp_path / "a.pt")
    with pytest.raises(Exception, match="code ran"):
        torch.jit.load(tmp_path / "a.pt")
    report = checker(tmp_path / "a.pt")
    assert (report.status, codes(report), report.checks[-1]) == ("valid", {"cuda_in_code"}, "load")
    assert torch.equal(ckptd.load(tmp_path / "a.pt")["0"], torch.ones(2))


def test_a_gpu_inside_an_embedded_torchscript_archive_is_noted(tmp_path):
    torch.jit.save(torch.jit.script(Scripted()), tmp_path / "inner.pt")
    blob = on_cuda(tmp_path / "inner.pt").read_bytes()
    assert zipfile.is_zipfile(io.BytesIO(blob))
    report = ckptd.check(save({"module": blob}, tmp_path / "a.pt"))
    assert report.status == "valid" and "cuda_in_code" in codes(report)


def lua_model():
    flat = torch.randn(20, generator=torch.Generator().manual_seed(0))
    linear = lua(
        "nn.Linear", weight=flat[:12].view(3, 4), bias=flat[12:15], _type="torch.CudaTensor"
    )
    linear.fields |= {
        "gradWeight": torch.full((3, 4), torch.nan),
        "output": torch.ones(1),
        "train": False,
    }
    conv = lua(
        "cudnn.SpatialConvolution",
        weight=torch.ones(2, 2).double(),
        mask=torch.tensor([10, 13, 32], dtype=torch.uint8),
    )
    model = lua("nn.Sequential", modules=[linear, conv, linear], note="two\nlines", lr=0.5)
    conv.fields["parent"] = model
    return model, flat


@pytest.mark.parametrize(
    "style", [{}, {"ascii": True}, {"long": "i"}], ids=["binary", "ascii", "32-bit"]
)
def test_a_cuda_torch7_model(tmp_path, style):
    model, flat = lua_model()
    source = save_t7(model, tmp_path / "model.net", **style)
    report = convert(str(source), str(tmp_path / "mirror"))
    assert (report.status, report.format, report.devices) == ("valid", "torch7", ["cuda"])
    assert "cudnn.SpatialConvolution" in only(report, "cuda_in_code").message
    model.fields["modules"][0].fields["_type"] = "torch.FloatTensor"
    assert (tmp_path / "mirror").read_bytes() == save_t7(
        model, tmp_path / "cpu.t7", cuda=False, **style
    ).read_bytes()

    loaded = ckptd.load(source)
    linear, conv, again = loaded.modules
    assert (
        again is linear
        and conv.parent is loaded
        and (loaded.class_name, loaded.note) == ("nn.Sequential", "two\nlines")
    )
    assert torch.equal(linear.weight, flat[:12].view(3, 4)) and conv.mask.tolist() == [10, 13, 32]
    assert linear.bias.untyped_storage().data_ptr() == linear.weight.untyped_storage().data_ptr()

    for name, load in (("w.pt", torch.load), ("w.safetensors", safetensors.torch.load_file)):
        result = cli(
            "convert", "--to", "torch" if name == "w.pt" else "safetensors", source, tmp_path / name
        )
        assert (
            torch.equal(load(tmp_path / name)["modules.0.bias"], flat[12:15])
            and "lr: 0.5" in result.stderr
        )


def test_an_independent_reader_agrees_on_a_torch7_mirror(tmp_path):
    source = save_t7(lua_model()[0], tmp_path / "a.t7")
    convert(str(source), str(tmp_path / "mirror"))
    assert_same_in_lua(tmp_path / "mirror", source)


@pytest.mark.parametrize("ascii", [False, True])
def test_a_nan_in_torch7_weights(tmp_path, ascii):
    weight = torch.rand(200_000)  # as text, this spans several blocks
    weight[-2] = torch.nan
    path = save_t7(
        lua("nn.Linear", weight=weight, output=torch.ones(1)), tmp_path / "a.t7", ascii=ascii
    )
    assert (ckptd.check(path).status, ckptd.check(path).findings[0].tensor) == ("suspect", "weight")
    assert torch.equal(ckptd.load(path).weight[:-2], weight[:-2])


def test_a_torch7_graph_deeper_than_pythons_stack(tmp_path):
    link = b"\3\0\0\0%b\1\0\0\0\2\0\0\0\1\0\0\0n"
    (tmp_path / "a.t7").write_bytes(
        b"".join(link % (i + 1).to_bytes(4, "little") for i in range(5000)) + bytes(4)
    )
    assert ckptd.check(tmp_path / "a.t7").status == "valid"
    assert "n" in ckptd.load(tmp_path / "a.t7")["n"]["n"]


def test_numbers_that_only_start_like_torch7_are_no_alarm(tmp_path):
    (tmp_path / "labels.txt").write_text("3\n1\n4\n1\n5\n9\n")
    (tmp_path / "train.bin").write_bytes(
        torch.tensor([3, 1, 2, 2, 9, 7], dtype=torch.int32).numpy().tobytes()
    )
    assert {ckptd.check(path).status for path in tmp_path.iterdir()} == {"unsupported"}


class Colour(enum.Enum):
    RED = 1


class Holder(torch.nn.Module):
    def __init__(self, held):
        super().__init__()
        self.fc, self.held = torch.nn.Linear(2, 2), held

    def forward(self, x):
        return self.fc(x)


@pytest.mark.parametrize(
    "held",
    [
        Colour.RED,
        torch.ones(3).to(torch.float8_e4m3fn),
        torch.ones(3, dtype=torch.uint16),
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        torch.empty(3, device="meta"),
    ],
    ids=["enum", "float8", "uint16", "coo", "csr", "meta"],
)
def test_odd_things_in_torchscript(tmp_path, checker, held):
    torch.jit.script(Holder(held)).save(path := tmp_path / "a.pt")
    assert checker(path).status == "valid"
    loaded = ckptd.load(path)["held"]
    if isinstance(held, torch.Tensor):
        assert_same(loaded, held)
