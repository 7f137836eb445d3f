"""The quick ways through a DCP save give what the general ones give."""

import contextlib
import gc
import io
import os
import pickle
import random
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException, load
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

import ckptd
from ckptd.cluster.spread_files import RemoteReader, SpreadFiles
from ckptd.formats import dcp_likeness, dcp_metadata, dcp_shard, limits
from ckptd.formats.description import Refusal, Tensor
from ckptd.formats.pickles import dcp_slices
from ckptd.formats.reader import Chain
from ckptd.layouts import slices
from ckptd.layouts.opening import open_save
from ckptd.layouts.survey import Surveyor
from ckptd.store.pieces import RemoteFile, Source, Tree
from ckptd.system import memory
from ckptd.types.report import Report
from ckptd.verify import load_test
from ckptd.verify.examine import Outcome, Request, examine
from ckptd.verify.offline import Checker, placed

Size = torch.Size


def metadata_of(places, shapes):
    """`places` has a key, an origin, a shape and a `_StorageInfo` for each slice."""
    properties = dcp.TensorProperties(torch.float32)
    table = {k: dcp.TensorStorageMetadata(properties, Size(s), []) for k, s in shapes.items()}
    for key, origin, shape, _ in places:
        table[key].chunks.append(dcp.ChunkStorageMetadata(Size(origin), Size(shape)))
    indices = {dcp.MetadataIndex(key, origin, 0): place for key, origin, _, place in places}
    return dcp.Metadata(table, storage_data=indices)


def varied(ranks):
    places, shapes = [], {"scalar": (), "größe": (9,), "x" * 300: (9, 9), "deep": (9,) * 5}
    for rank in range(ranks):
        for key, shape in shapes.items():
            origin = tuple(rank**power for power in range(1, len(shape) + 1))
            place = _StorageInfo(sys.intern(f"__{rank}_0.distcp"), rank**5, 1 << rank % 40)
            place.transform_descriptors = ["stream.zstd/1"] if rank % 7 == 3 else None
            if shape or not rank:  # a rank's keys are its own strings, as after a gather
                places.append(("".join(list(key)), origin, shape, place))
    return metadata_of(places, shapes)


def read(data):
    try:
        found = dcp_metadata.describe(Chain([data]), ".metadata").root
    except Refusal as refusal:
        return refusal.finding.code
    return found.entries, [found.item(row) for row in found.rows]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_slices_are_read_as_pickle_reads_them(protocol):
    saved = varied(300)  # several frames, and several batches
    table, places = saved.state_dict_metadata, saved.storage_data
    table["shared"] = dcp.TensorStorageMetadata(*vars(table["deep"]).values())
    table["shared"].chunks = list(table["deep"].chunks)
    places[dcp.MetadataIndex("shared", [0] * 5)] = list(places.values())[50]
    entries, items = read(pickle.dumps(saved, protocol))
    assert {key: entry.chunks for key, entry in entries.items()} == {
        key: [(c.offsets, c.sizes) for c in value.chunks] for key, value in table.items()
    }
    assert items == [
        (i.fqn, i.offset, p.relative_path, p.offset, p.length, bool(p.transform_descriptors))
        for i, p in places.items()
    ]


def test_slices_take_none_of_the_room_for_objects(monkeypatch):
    places = [("w", (n,), (1,), _StorageInfo("__0_0.distcp", n, 1)) for n in range(3000)]
    monkeypatch.setattr(limits, "OBJECT_BYTES", 1 << 20)
    assert len(read(pickle.dumps(metadata_of(places, {"w": (3000,)})))[1]) == 3000


def test_damaged_metadata_is_refused_with_the_shortcut_as_without(monkeypatch):
    data, dice = pickle.dumps(varied(4)), random.Random(0)
    damaged = [data[:at] for at in range(1, len(data), 97)]
    for at in dice.sample(range(len(data)), 200):
        damaged.append(data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :])
    quick = list(map(read, damaged))
    monkeypatch.setattr(dcp_slices._Form, "learn", lambda *_: None)
    for found, general in zip(quick, map(read, damaged), strict=True):
        assert found == general or (isinstance(found, str) and isinstance(general, str))


def test_metadata_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(varied(1)))
    os.truncate(tmp_path / ".metadata", limits.DCP_METADATA_BYTES + 1)
    assert [item.code for item in ckptd.check(tmp_path).findings] == ["limit_exceeded"]


def write(directory, sizes):
    shard, places, at = io.BytesIO(), [], 0
    for size in sizes:
        start = shard.tell()
        torch.save(torch.randn(size), shard)
        place = _StorageInfo("__0_0.distcp", start, shard.tell() - start)
        places.append(("w", (at,), (size,), place))
        at += size
    (directory / "__0_0.distcp").write_bytes(shard.getvalue())
    (directory / ".metadata").write_bytes(pickle.dumps(metadata_of(places, {"w": (at,)})))
    return shard.getvalue()


def judge(directory):
    report = Checker().judge(str(directory), versioned=True).report
    return report.status, report.version, report.findings


@pytest.mark.parametrize("sizes", [[16] * 1500, [16, 5000, 2000] * 50])
def test_like_slices_are_parsed_once_and_keep_the_version(tmp_path, monkeypatch, sizes):
    write(tmp_path, sizes)
    parsed, parse = [], dcp_shard._describe_item
    monkeypatch.setattr(dcp_shard, "_describe_item", lambda *a: parsed.append(a) or parse(*a))
    quick = judge(tmp_path)
    assert quick[0] == "valid" and len(parsed) == len(set(sizes))
    monkeypatch.setattr(dcp_likeness.Likenesses, "learn", lambda *_: None)
    assert judge(tmp_path) == quick


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_a_flipped_bit_in_a_like_slice_is_found_as_in_any_other(tmp_path, monkeypatch, stride):
    data = write(tmp_path, [4, 4])
    for at in range(len(data) // 2, len(data), stride):
        flipped = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        (tmp_path / "__0_0.distcp").write_bytes(flipped)
        quick = judge(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(dcp_likeness.Likenesses, "learn", lambda *_: None)
            assert judge(tmp_path) == quick, at


def odd_save(directory, dice):
    """Write tensors that are cut unevenly among ranks, and return them whole."""
    forms = [torch.clone, lambda t: t, lambda t: t.t().contiguous().t(), torch.nn.Parameter]
    kinds = [torch.float32, torch.int32, torch.bfloat16, torch.float16, torch.bool, torch.complex64]
    shards, table, places, state = [io.BytesIO() for _ in range(5)], {}, {}, {}
    for key in "abcd":
        whole = state[key] = torch.randn(dice.choice([3, 10, 600]), 2).to(dice.choice(kinds))
        form, chunks, at = dice.choice(forms[: 3 + whole.is_floating_point()]), [], 0
        for rank, (part, shard) in enumerate(zip(whole.tensor_split(5), shards, strict=True)):
            start = shard.tell()
            torch.save(form(part), shard)
            chunks.append(dcp.ChunkStorageMetadata(Size([at, 0]), part.shape))
            place = _StorageInfo(f"__{rank}_0.distcp", start, shard.tell() - start)
            places[dcp.MetadataIndex(key, [at, 0], rank)], at = place, at + len(part)
        properties = dcp.TensorProperties(whole.dtype)
        table[key] = dcp.TensorStorageMetadata(properties, whole.shape, chunks)
    for rank, shard in enumerate(shards):
        (directory / f"__{rank}_0.distcp").write_bytes(shard.getvalue())
    (directory / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(table, None, places)))
    return state


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_an_odd_save_is_valid_and_damage_that_changes_a_load_is_found(tmp_path, monkeypatch, seeds):
    def loads():
        loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        with contextlib.suppress(CheckpointException):
            load(loaded, checkpoint_id=tmp_path, no_dist=True)
            return all(torch.equal(loaded[key], state[key]) for key in state)

    def status():
        quick = judge(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(dcp_likeness.Likenesses, "learn", lambda *_: None)
            assert judge(tmp_path) == quick, seed
        return quick[0]

    for seed in range(seeds):
        torch.manual_seed(seed)
        state = odd_save(tmp_path, dice := random.Random(seed))
        assert loads() and status() == "valid", seed
        data = (shard := tmp_path / f"__{dice.randrange(5)}_0.distcp").read_bytes()
        for size in (1, 64, 512):
            at = dice.randrange(len(data) - size)
            for filling in (bytes(size), dice.randbytes(size)):
                shard.write_bytes(data[:at] + filling + data[at + size :])
                assert status() == "invalid" or loads(), (seed, at, size)


def test_the_slices_on_another_node_are_described_in_one_call(tmp_path):
    write(tmp_path, [16, 20_000, 40_000] * 20)
    calls = []

    class Node(RemoteReader):
        def read_all(self, sources, ranges):
            calls.append(ranges[0][0])
            return b"".join((tmp_path / path).read_bytes()[at:][:n] for path, at, n in ranges)

    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    tree = Tree("/far/step-1", 0, {n: RemoteFile(s, [Source("v", [])]) for n, s in sizes.items()})
    fs = SpreadFiles(Node(tmp_path, None), [tree])
    with open_save(fs.checkpoint(tree, "step-1"), fs=fs) as save:
        assert len(save.tensors) == 60 and not save.all_findings()
    assert calls.count("__0_0.distcp") == 1


def test_a_comparison_leaves_neither_slices_nor_the_memo_for_the_collector(tmp_path):
    def alive():
        return sum(type(each) in (Tensor, dcp_slices._Known) for each in gc.get_objects())

    for name, size in ("step-1", 4), ("step-2", 8):
        (tmp_path / name).mkdir()
        write(tmp_path / name, [size] * 200)
    first, second = (Surveyor().at(str(tmp_path / name)) for name in ("step-1", "step-2"))
    with memory.without_collection():
        before = alive()
        report = examine(Request(checkpoint=second, earlier=[placed([first])[0][1]])).report
        assert "structure_changed" in [item.code for item in report.findings]
        assert alive() - before < 10


def test_a_tensor_whose_size_is_lost_is_not_taken_for_an_object(tmp_path):
    write(tmp_path, [4, 4])
    data = (tmp_path / ".metadata").read_bytes()
    assert read(data.replace(b"\4size", b"\4sire")) == "malformed"


@pytest.mark.parametrize("rows", [2, 300])
def test_slices_that_overlap_by_as_much_as_they_leave_out_do_not_tile(rows):
    dice, bricks = random.Random(rows), {}
    for row in range(rows):
        cut = dice.randrange(2, 9)
        bricks |= {(row, 0): (1, cut), (row, cut): (1, 10 - cut)}
    assert slices.gap((rows, 10), bricks) is None
    bricks[row, cut - 1] = bricks.pop((row, cut))
    assert slices.gap((rows, 10), bricks) == "overlap, and so leave a gap"


class Scripted(torch.nn.Module):
    @torch.jit.export
    def __getstate__(self) -> bool:
        return self.training

    @torch.jit.export
    def __setstate__(self, training: bool) -> None:
        assert training, "its code has run"
        self.training = training


@pytest.mark.filterwarnings("ignore")
def test_the_load_test_fails_the_items_that_torch_refuses_and_runs_none(tmp_path):
    def loaded(data, origin=None):
        (tmp_path / "__0_0.distcp").write_bytes(data)
        places = {dcp.MetadataIndex("a", origin): _StorageInfo("__0_0.distcp", 0, len(data))}
        (path := tmp_path / ".metadata").write_bytes(pickle.dumps(dcp.Metadata({}, None, places)))
        return worker.call("load", "dcp", str(path), seconds=60, memory_bytes=8 << 30)

    with mock.patch("sys.byteorder", "big"):
        torch.save(torch.ones(4), big := io.BytesIO())
    torch.save(torch.ones(4), plain := io.BytesIO())
    torch.jit.save(torch.jit.script(Scripted().eval()), script := io.BytesIO())
    with load_test.new_worker() as worker:
        assert loaded(script.getvalue()) is None
        assert loaded(b"PK starts this text") is None
        assert loaded(plain.getvalue(), [0]) is loaded(big.getvalue(), [0]) is None
        assert loaded(plain.getvalue().replace(b"PK\6\6,", b"PK\6\6("), [0])[0] == "load_failed"


def test_the_load_test_is_given_room_for_the_slices_of_a_large_job(tmp_path):
    (tmp_path / ".metadata").touch()
    os.truncate(tmp_path / ".metadata", 50_000_000 * 130)
    worker = mock.Mock(**{"call.return_value": None})
    load_test.run(worker, Outcome(Report(status="valid"), to_load=[("dcp", ".metadata")]), tmp_path)
    assert worker.call.call_args.kwargs["memory_bytes"] > 50_000_000 * 2048
