"""Archives that hold torch files: Stable-Baselines3's zip and NeMo's tar."""

import gzip
import random
import tracemalloc
import zipfile
from functools import partial

import pytest
import torch
from archives import nemo, sb3, weights_in
from saves import codes, cut, diverged, flip, only, weights
from torch.testing import assert_close

import ckptd
from ckptd.formats import inflated
from ckptd.formats.reader import Chain
from ckptd.tools import convert

WRITERS = {
    "stored.zip": sb3,
    "legacy.zip": partial(sb3, format="torch-legacy"),
    "deflated.zip": partial(sb3, compression=zipfile.ZIP_DEFLATED),
    "plain.nemo": nemo,
    "legacy.nemo": partial(nemo, format="torch-legacy"),
    "gzipped.nemo": partial(nemo, compression="gz"),
}
each_archive = pytest.mark.parametrize("name", WRITERS)


@each_archive
def test_it_is_valid_and_its_mirror_is_an_archive_that_needs_no_gpu(name, tmp_path, checker):
    path, is_zip = WRITERS[name](tmp_path / name), name.endswith(".zip")
    report = checker(path)
    assert (report.status, report.tensors, report.devices) == ("valid", 3, ["cuda:0"])
    assert (report.format, report.step) == (("sb3-zip", 640) if is_zip else ("nemo", None))
    assert "load" in report.checks
    convert.mirror(str(path), str(mirror := tmp_path / f"mirror-{name}"))
    assert_close(weights_in(mirror), weights())
    assert (ckptd.check(mirror).status, ckptd.check(mirror).devices) == ("valid", ["cpu"])
    assert_close(ckptd.load(path, select="policy" if is_zip else None), weights())


@each_archive
def test_a_cut_anywhere_is_truncated(name, tmp_path):
    whole = WRITERS[name](path := tmp_path / name).read_bytes()
    end = len(whole.rstrip(b"\0")) + 600 * (name in ("plain.nemo", "legacy.nemo"))
    for size in (40, 512, 1024, 1536, 2048, *range(3000, end, 1777), end - 1):
        path.write_bytes(whole[:size])
        assert codes(ckptd.check(path)) == {"truncated"}, size


@each_archive
def test_nan_inside_is_suspect(name, tmp_path):
    report = ckptd.check(WRITERS[name](tmp_path / name, diverged()))
    assert report.status == "suspect" and only(report, "non_finite").tensor.endswith("fc.weight")


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "legacy.nemo"])
def test_a_changed_byte_is_found(name, tmp_path):
    assert "checksum_mismatch" in codes(ckptd.check(flip(WRITERS[name](tmp_path / name), 20_000)))


def test_a_damaged_header_in_a_tar_is_not_its_end(tmp_path):
    path = nemo(tmp_path / "a.nemo")
    assert codes(ckptd.check(flip(path, path.read_bytes().index(b"./tokenizer")))) == {"malformed"}


@pytest.mark.parametrize("members", [1, 2, 4])
def test_a_zip_that_an_exception_closed_early(members, tmp_path):
    assert codes(ckptd.check(sb3(tmp_path / "a.zip", members=members))) == {"missing_data"}


@pytest.mark.parametrize(
    ("member", "code"), [("model_weights/common.pt", "other_format"), ("notes", "missing_data")]
)
def test_a_nemo_without_its_one_weights_file(member, code, tmp_path):
    assert codes(ckptd.check(nemo(tmp_path / "a.nemo", weights_name=member))) == {code}


@pytest.mark.parametrize("first", ["train.py", "data"])
def test_any_other_zip_is_left_alone_even_if_cut(first, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "code.zip", "w") as archive:
        archive.writestr(first, '{"rows": 3}' * 1000)
    assert ckptd.check(path).status == ckptd.check(cut(path)).status == "unsupported"


def test_an_archive_is_served(run, tmp_path):
    for name in ("stored.zip", "gzipped.nemo"):
        WRITERS[name](tmp_path / name).rename(run / name)
        assert "load" in run.becomes(name, "valid").checks
        ref, select = f"{run.name}/{name}", "policy" if name.endswith(".zip") else None
        assert_close(weights_in(run.client.fetch(ref, tmp_path / name)), weights())
        assert_close(run.client.load(ref, select=select), weights())


def test_memory_does_not_follow_the_size_of_a_gzipped_archive(tmp_path):
    state = {"w": torch.ones(12 << 20)}
    path = nemo(tmp_path / "a.nemo", state)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    tracemalloc.start()
    try:
        convert.mirror(str(path), str(tmp_path / "mirror.nemo"))
        assert tracemalloc.get_traced_memory()[1] < state["w"].nbytes * 0.75
    finally:
        tracemalloc.stop()
    assert_close(weights_in(tmp_path / "mirror.nemo"), state)


def test_compressed_bytes_can_be_read_in_any_order(monkeypatch):
    monkeypatch.setattr(inflated, "_FIRST_SPACING_BYTES", 1)
    monkeypatch.setattr(inflated, "_MOST_PLACES", 4)
    generator = random.Random(0)
    parts = [generator.randbytes(300_000), b"", bytes(3 << 20), generator.randbytes(70_000)]
    packed = Chain([*map(gzip.compress, parts), bytes(100)])
    reader, whole = inflated.Inflated(packed, is_gzip=True), b"".join(parts)
    assert reader.size_bytes == len(whole)
    for _ in range(50):
        at, size = generator.randrange(len(whole)), generator.randrange(1 << 21)
        assert reader.read(at, size) == whole[at : at + size]
