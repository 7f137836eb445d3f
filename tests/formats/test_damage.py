"""Each kind of damage gets its finding, with the place."""

import gzip
import io
import json
import os
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from saves import (
    FORMATS,
    TORCH_FORMATS,
    Reduces,
    codes,
    cut,
    flip,
    only,
    overwrite,
    record_range,
    rezip,
    save,
    weights,
)

import ckptd
from ckptd.formats import limits, zip_read
from ckptd.formats.reader import FileReader


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_file_says_how_much_is_there_and_was_due(tmp_path, format):
    path = save(weights(), tmp_path / "a.pt", format)
    whole = path.stat().st_size
    report = ckptd.check(cut(path))
    finding = only(report, "truncated")
    assert (report.status, report.format) == ("invalid", format)
    assert (finding.file, finding.offset, finding.tensor) == ("a.pt", report.bytes, "fc.weight")
    assert f"{report.bytes:,}" in finding.message
    assert format == "torch-zip" or f"{whole:,}" in finding.message


@pytest.mark.parametrize("content", [b"", bytes(3), bytes(3 << 20)], ids=len)
def test_empty(tmp_path, content):
    (tmp_path / "a.pt").write_bytes(content)
    report = ckptd.check(tmp_path / "a.pt")
    assert (report.status, codes(report)) == ("invalid", {"empty"})


def test_a_flipped_bit_names_every_tensor_of_the_storage(tmp_path):
    tied = torch.randn(100)
    path = save(
        {"model": {"a": torch.ones(3), "embed": tied, "head/out": tied[:50]}}, tmp_path / "a.pt"
    )
    start, _ = record_range(path, "data/1")
    finding = only(ckptd.check(flip(path, start + 40)), "checksum_mismatch")
    assert (finding.tensor, finding.offset) == ("model/embed", start)
    assert "model/head~1out" in finding.message


def test_a_closed_zip_with_records_missing(tmp_path):
    path = save({name: torch.randn(9) for name in "abcd"}, tmp_path / "a.pt")
    report = ckptd.check(
        rezip(path, lambda name, data: None if name in ("data/2", "data/3") else data)
    )
    assert report.status == "invalid"
    assert [(f.code, f.tensor) for f in report.findings] == [
        ("missing_data", "c"),
        ("missing_data", "d"),
    ]


def test_a_short_record(tmp_path):
    path = rezip(
        save(weights(), tmp_path / "a.pt"), lambda n, data: data[:-4] if n == "data/1" else data
    )
    assert only(ckptd.check(path), "missing_data").tensor == "fc.bias"


def test_skip_data(tmp_path):
    with torch.serialization.skip_data():
        torch.save(weights(), tmp_path / "a.pt")
    assert codes(ckptd.check(tmp_path / "a.pt")) == {"missing_data"}


@pytest.mark.parametrize(
    ("format", "code"), [("torch-zip", "missing_data"), ("torch-legacy", "truncated")]
)
def test_a_save_that_raised(tmp_path, format, code):
    with pytest.raises(Exception, match=r"pickle|local"):
        save({"w": torch.ones(3), "f": lambda: 0}, tmp_path / "a.pt", format)
    assert codes(ckptd.check(tmp_path / "a.pt")) == {code}


def test_a_tensor_whose_storage_was_freed(tmp_path):
    tensor = torch.randn(100)
    tensor.untyped_storage().resize_(0)
    assert only(ckptd.check(save({"w": tensor}, tmp_path / "a.pt")), "missing_data").tensor == "w"


def test_a_broken_pickle_names_the_opcode_and_its_offset(tmp_path):
    path = rezip(
        save(weights(), tmp_path / "a.pt"),
        lambda n, d: d[:2] + b"R" + d[3:] if n == "data.pkl" else d,
    )
    finding = only(ckptd.check(path), "malformed")
    assert "REDUCE" in finding.message and finding.offset == record_range(path, "data.pkl")[0] + 2


@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_converted_line_endings(tmp_path, format):
    path = save(weights(), tmp_path / "a.pt", format)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    report = ckptd.check(path)
    assert report.status == "invalid" and "binary mode" in report.findings[0].hint


def test_a_zip64_cut_before_its_end_records(tmp_path):
    path = rezip(save(weights(), tmp_path / "a.pt"), zip64=True)
    path.write_bytes(path.read_bytes()[:-22])
    assert codes(ckptd.check(path)) == {"truncated"}


@pytest.mark.parametrize("length", [1, 22, 77, 0xFFFF])
def test_a_zip_comment_is_no_damage(tmp_path, length):
    data = save(weights(), path := tmp_path / "a.pt").read_bytes()
    path.write_bytes(data[:-2] + struct.pack("<H", length) + b"x" * length)
    assert ckptd.check(path).status == "valid"


def test_a_zips_directory_is_found_without_reading_its_tensors(tmp_path):
    sizes = []
    path = save({"weight": torch.ones(1 << 18)}, tmp_path / "a.pt")
    with FileReader(path, lambda _reader, _offset, size: sizes.append(size)) as reader:
        assert zip_read.read_directory(reader)
    assert sum(sizes) < 2000


def test_a_cut_zip_is_not_mistaken_for_one_stored_inside_it(tmp_path):
    inner = save(weights(), tmp_path / "inner.pt").read_bytes()
    path = save({"blob": torch.frombuffer(bytearray(inner), dtype=torch.uint8)}, tmp_path / "a.pt")
    path.write_bytes(path.read_bytes()[: sum(record_range(path, "data/0"))])
    assert codes(ckptd.check(path)) == {"truncated"}


def entry(start, end, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "data_bytes"),
    [
        ({"a": entry(0, 4), "b": entry(8, 12)}, 12),
        ({"a": entry(0, 4), "b": entry(0, 4)}, 4),
        ({"a": entry(0, 4)}, 8),
        ({"a": entry(0, 4, shape=[2])}, 4),
        ({"a": entry(0, 4, "F33")}, 4),
        ({"a": entry(4, 0)}, 4),
        ({"a": [1]}, 0),
        ({"__metadata__": {"step": 1}}, 0),
    ],
    ids=["gap", "overlap", "trailing", "shape", "dtype", "backwards", "entry", "metadata"],
)
def test_a_bad_safetensors_header(tmp_path, header, data_bytes):
    raw = json.dumps(header).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(raw)) + raw + b"\1" * data_bytes)
    assert codes(ckptd.check(tmp_path / "a.safetensors")) == {"malformed"}


def wrapped(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("model.pt", b"weights")
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("model.pt"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Quota exceeded</html>", "Get the real file"),
        (b"404: Not Found", "Get the real file"),
        (gzip.compress(b"weights", mtime=0), "Unpack"),
        (wrapped("zip"), "Unpack"),
        (wrapped("tar"), "Unpack"),
    ],
    ids=["lfs", "page", "error", "gzip", "zip", "tar"],
)
def test_something_else_under_a_checkpoints_name(tmp_path, content, advice):
    (tmp_path / "model.pth").write_bytes(content)
    assert advice in only(ckptd.check(tmp_path / "model.pth"), "not_a_checkpoint").hint


def test_other_formats_are_no_alarm(tmp_path):
    (tmp_path / "a.pt").write_bytes(b"GGUF\3\0\0\0" + bytes(range(200)))
    (tmp_path / "site.pth").write_text("import os; os.environ\n/opt/lib\n")
    np.arange(5000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    np.savez(tmp_path / "arrays.npz", a=np.ones(3))
    assert {ckptd.check(path).status for path in tmp_path.iterdir()} == {"unsupported"}


def test_content_decides_the_format(tmp_path, checker):
    report = checker(save(weights(), tmp_path / "a.safetensors", "torch-zip"))
    assert (report.status, report.format) == ("valid", "torch-zip")
    assert "extension_mismatch" in codes(report) and "load" in report.checks


def test_what_cannot_be_read_is_not_called_corrupt(tmp_path):
    os.mkfifo(tmp_path / "pipe.pt")
    for name in ("missing.pt", "pipe.pt"):
        report = ckptd.check(tmp_path / name)
        assert (report.status, codes(report)) == ("unreadable", {"io_error"})


def test_nesting_past_the_limit_is_refused(tmp_path):
    deep = b"\x80\x02" + b"]" * (limits.NESTING + 9) + b"a" * (limits.NESTING + 8) + b"."
    path = rezip(
        save({}, tmp_path / "a.pt"), lambda name, data: deep if name == "data.pkl" else data
    )
    report = ckptd.check(path)
    assert (report.status, codes(report)) == ("unreadable", {"limit_exceeded"})


def test_a_length_of_terabytes_allocates_nothing(tmp_path):
    path = save({"step": 1}, tmp_path / "a.pt", "torch-legacy")
    overwrite(path, path.read_bytes().index(b"X\4\0\0\0step"), b"\x8e" + struct.pack("<Q", 1 << 42))
    assert codes(ckptd.check(path)) == {"truncated"}


def test_the_real_loader_has_the_last_word(tmp_path, checker):
    integers_with_gradients = Reduces(torch._utils._rebuild_parameter, torch.arange(3), True, {})
    path = save({"w": integers_with_gradients}, tmp_path / "a.pt")
    assert ckptd.check(path).status == "valid"
    report = checker(path)
    assert report.status == "invalid" and "floating point" in only(report, "load_failed").message


def test_a_record_that_the_directory_calls_a_folder(tmp_path):
    path = save(weights(), tmp_path / "a.pt")
    attributes = path.read_bytes().rindex(b"archive/data/0") - 8
    assert codes(ckptd.check(flip(path, attributes, 0x10))) == {"malformed"}
