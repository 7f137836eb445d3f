"""Real files, each with its right verdict. REFERENCE_CORPUS names the folder with index.json."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from daemons import cli
from loaders import assert_mirrors, assert_same, assert_same_in_lua, convert, load
from saves import codes, only

import ckptd
from ckptd.objects.options import Options
from ckptd.tools.convert import export
from ckptd.tools.diff import diff
from ckptd.tools.inspection import inspect

CORPUS = Path(os.environ.get("REFERENCE_CORPUS", "/nonexistent"))
if CORPUS.name == "public":
    CORPUS = CORPUS.parent
if not (CORPUS / "index.json").exists():
    pytest.skip("REFERENCE_CORPUS does not name the reference corpus", allow_module_level=True)

ENTRIES = {entry["path"]: entry for entry in json.loads((CORPUS / "index.json").read_text())}
VALID = [path for path, entry in ENTRIES.items() if entry["status"] == ["valid"]]
if not hasattr(torch, "float4_e2m1fn_x2"):  # the stock loader, which is the judge, cannot load it
    VALID = [path for path in VALID if "fp4" not in path]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("path", ENTRIES)
def test_verdict(path, checker):
    entry, report = ENTRIES[path], checker(CORPUS / path)
    assert report.status in entry["status"], report.findings
    assert "code" not in entry or entry["code"] in codes(report)
    assert report.devices == entry.get("devices", report.devices)
    assert "load" in report.checks or report.status != "valid" or report.format == "torch7"


@pytest.mark.parametrize("path", VALID)
def test_mirror(path, tmp_path):
    source, mirror = CORPUS / path, tmp_path / "mirror"
    format = convert(str(source), str(mirror)).format
    assert ckptd.check(mirror).devices in (["cpu"], [])
    if source.is_dir():  # these were all saved on the CPU
        needed = {file.name for file in source.iterdir()} - {
            f.file for f in ckptd.check(source).findings if f.code == "ignored_file"
        }
        assert {f.name: f.read_bytes() for f in mirror.iterdir()} == {
            name: (source / name).read_bytes() for name in needed
        }
    elif format == "torch7":
        assert_same_in_lua(mirror, source)
    elif format == "torchscript":
        assert_same(
            dict(torch.jit.load(mirror).state_dict()),
            dict(torch.jit.load(source, "cpu").state_dict()),
        )
    else:
        assert_mirrors(mirror, source)


@pytest.mark.slow
@pytest.mark.parametrize("path", VALID)
def test_the_tools_read_it(path, tmp_path):
    source, copy = str(CORPUS / path), str(tmp_path / "copy.pt")
    ckptd.load(source)
    names = [entry["name"] for entry in inspect(source, None).entries if entry["kind"] == "tensor"]
    assert len(names) == ckptd.check(source).tensors
    export(source, copy, Options(to="torch"))
    if (format := ckptd.check(source).format) in ("torch7", "torchscript"):
        assert ckptd.check(copy).tensors == len(names)
    else:
        assert not [
            change for change in diff(source, copy, None).changes if change["change"] != "value"
        ]
    if format in ("torch-zip", "safetensors") and "big_endian" not in path:
        assert_same(
            load(Path(copy)), load(Path(source), source=True), ordered=format != "safetensors"
        )


@pytest.mark.parametrize(
    ("path", "twin"),
    [
        ("made/s390x/zip.pt", "made/s390x/legacy.pt"),
        ("public/big_endian/lstm_f32_be_no_bom.pt", "public/big_endian/lstm_f32_le_bom.pt"),
        ("public/big_endian/cfloat_be_bom.pt", "public/big_endian/cfloat_le_bom.pt"),
    ],
)
def test_a_big_endian_file_is_repaired(path, twin, tmp_path):
    assert cli("convert", "--byteorder", "big", CORPUS / path, tmp_path / "a.pt").returncode == 0
    assert ckptd.check(tmp_path / "a.pt").status == "valid"
    assert_same(torch.load(tmp_path / "a.pt"), torch.load(CORPUS / twin))


def test_a_big_endian_torchscript_archive_is_explained_and_repaired(tmp_path):
    source = CORPUS / "made/s390x/script.pt"
    finding = ckptd.check(source).findings[0]
    assert "BINUNICODE" in finding.message and source.read_bytes()[finding.offset :][:1] == b"X"
    assert cli("convert", "--byteorder", "big", source, tmp_path / "a.pt").returncode == 0
    expected = torch.arange(12.0).reshape(3, 4).sum(1) / 8 + torch.tensor([0.5, -1.25, 2])
    assert torch.equal(torch.jit.load(tmp_path / "a.pt")(torch.ones(4)), expected)


def test_a_tch_rs_var_store_is_told_its_extension(tmp_path):
    source = CORPUS / "public/script/tchrs_border_model.pt"
    assert ".ot" in only(ckptd.check(source), "extension_mismatch").hint
    assert ckptd.check(shutil.copy(source, tmp_path / "model.ot")).findings == []
    expected = dict(torch.jit.load(source).named_parameters())
    assert all(torch.equal(tensor, expected[key]) for key, tensor in ckptd.load(source).items())


@pytest.mark.slow
@pytest.mark.parametrize("path", VALID)
def test_a_client_loads_what_load_does(path, run, tmp_path):
    source = CORPUS / path
    copy = (shutil.copytree if source.is_dir() else shutil.copy)(source, run / source.name)
    assert run.client.wait(copy).status == "valid"
    if source.suffix == ".t7":  # its mirror's `_type` strings name CPU classes
        source = run.client.fetch(run.name, tmp_path / "mirror")
    for local in (True, False):
        with ckptd.Client(run.daemon.grpc, local=local) as client:
            assert_same(client.load(run.name), ckptd.load(source))
