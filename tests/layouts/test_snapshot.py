"""torchsnapshot's directories."""

import json
import shutil

import pytest
import torch
from archives import SLAB, snapshot
from directories import contents
from saves import codes, cut, diverged, only, weights
from torch.testing import assert_close

import ckptd
from ckptd.tools import convert, salvage


def test_it_is_one_checkpoint_with_the_ranks_values_put_together(tmp_path, checker):
    report = checker(top := snapshot(tmp_path / "snap"))
    assert (report.status, report.format, report.step) == ("valid", "torchsnapshot", 7)
    loaded = ckptd.load(top)
    assert_close(loaded["model"], weights())
    assert_close(loaded["table"], torch.arange(10.0).view(5, 2))
    assert loaded["progress"] == {"step": 7, 0: ["of 0"], "a/b": 1}
    assert loaded["rank_1"] == {"progress": {"step": 7, 0: ["of 1"]}}


def test_the_mirror_has_the_metadata_but_no_slab_of_an_earlier_save(tmp_path):
    expected = contents(top := snapshot(tmp_path / "snap"))
    shutil.copy(top / SLAB, top / SLAB.replace("abc", "def"))
    assert "ignored_file" in codes(convert.mirror(str(top), str(mirror := tmp_path / "mirror")))
    assert contents(mirror) == expected
    assert torch.load(mirror / "0/progress/a%2Fb") == 1


@pytest.mark.parametrize("file", [SLAB, "0/progress/a%2Fb", ".snapshot_metadata"])
def test_a_file_that_is_cut_or_lost(file, tmp_path):
    cut((top := snapshot(tmp_path / "snap")) / file)
    assert only(ckptd.check(top), "truncated").file == file
    (top / file).unlink()
    assert only(ckptd.check(top), "missing_file").file == file


@pytest.mark.parametrize("leaf", ["snap", "step-7"])
def test_payloads_that_are_both_replicated_and_sharded_belong_to_it(leaf, tmp_path):
    top, location = snapshot(tmp_path / leaf), "replicated_sharded/model/secret_0_0"
    (top / location).parent.mkdir(parents=True)
    (top / SLAB).rename(top / location)
    (top / "batched").rmdir()
    (path := top / ".snapshot_metadata").write_text(path.read_text().replace(SLAB, location))
    assert convert.mirror(str(top), str(tmp_path / "mirror")).status == "valid"
    assert contents(tmp_path / "mirror") == contents(top)


def test_nan_in_a_slab_is_suspect(tmp_path):
    report = ckptd.check(snapshot(tmp_path / "snap", diverged()))
    assert report.status == "suspect" and only(report, "non_finite").tensor == "model/fc.weight"


def test_what_comes_before_a_cut_can_be_salvaged(tmp_path):
    cut((top := snapshot(tmp_path / "snap")) / SLAB, 0.96)
    result = salvage.salvage(str(top), str(tmp_path / "rest.pt"))
    assert "model/fc.weight" in result.kept and "model/head.weight" in result.lost


@pytest.mark.parametrize(
    "change", [{"location": "../outside"}, {"byte_range": [0, 8]}, {"shape": "wide"}], ids=str
)
def test_an_entry_that_cannot_be_right(change, tmp_path):
    path = snapshot(tmp_path / "snap") / ".snapshot_metadata"
    metadata = json.loads(path.read_text())
    metadata["manifest"]["0/model/fc.bias"] |= change
    path.write_text(json.dumps(metadata))
    assert "malformed" in codes(ckptd.check(path.parent))
