"""An update moves only what the node lacks, counted on the wire."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch
from directories import distributed
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same
from saves import FORMATS, flip, save
from servers import Relay

import ckptd
from ckptd.server import deltas
from ckptd.server.reads import MirrorReads
from ckptd.store.reading import Mirror
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import delta, wire

LAYER_BYTES = 2 << 20
KINDS = [*FORMATS, "dcp"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layers():
    return {f"layers.{n}": torch.randn(1024, 1024).bfloat16() for n in range(8)}


def nudge(state, share):
    for tensor in state.values():
        words = tensor.view(torch.int16)
        steps = (torch.rand(words.shape) < share) * (torch.randint(2, words.shape) * 2 - 1)
        words += (steps * (tensor != 0)).short()  # a zero would become a NaN


def publish(run, state, step, kind="torch-zip"):
    """The step makes the pickle longer, so every tensor moves within the file."""
    extra = {} if kind == "safetensors" else {"log": "x" * 100 * step}
    if kind == "dcp":
        path = distributed(run / f"step-{step}", state=state | extra)
    else:
        path = save(state | extra, run / f"step-{step}.pt", kind)
    report = run.client.wait(path)
    assert report.status == "valid", report.findings
    return report


def moved_by_update(run, dest, state, force=False):
    with Relay(run.daemon.grpc) as relay, ckptd.Client(relay.address, local=False) as client:
        fetched = ckptd.load(client.fetch(run.name, dest, force=force))
    assert_same({key: fetched[key] for key in state}, state)
    return relay.passed


@pytest.mark.parametrize("kind", KINDS)
def test_one_changed_layer_then_one_percent_of_all_elements(run, tmp_path, kind):
    size_bytes = publish(run, state := layers(), 1, kind).bytes
    assert moved_by_update(run, tmp_path / "got", state) > size_bytes
    state["layers.3"].normal_()
    publish(run, state, 2, kind)
    assert moved_by_update(run, tmp_path / "got", state) < LAYER_BYTES + size_bytes / 100
    nudge(state, 0.01)
    publish(run, state, 3, kind)
    assert moved_by_update(run, tmp_path / "got", state) < size_bytes / 100


def test_a_damaged_base_costs_only_its_damaged_chunk(run, tmp_path):
    publish(run, state := layers(), 1)
    flip(run.client.fetch(run.name, tmp_path / "got"), 5 << 20)
    nudge(state, 0.01)
    publish(run, state, 2)
    assert 1 << 20 < moved_by_update(run, tmp_path / "got", state, force=True) < 1.5 * (1 << 20)


@pytest.mark.parametrize("base", ["unknown to the daemon", "not a checkpoint"])
def test_a_useless_base_gives_plain_chunks(run, tmp_path, base):
    save(layers(), tmp_path / "got")
    if base == "not a checkpoint":
        (tmp_path / "got").write_text("notes")
    size_bytes = publish(run, state := layers(), 1).bytes
    assert (
        size_bytes < moved_by_update(run, tmp_path / "got", state, force=True) < 1.01 * size_bytes
    )


def test_a_delta_that_is_garbled_in_transit_is_fetched_again(run, tmp_path):
    publish(run, state := layers(), 1)
    run.client.fetch(run.name, tmp_path / "got")
    nudge(state, 0.01)
    publish(run, state, 2)
    with Relay(run.daemon.grpc, flip_at=30_000) as relay:
        ckptd.Client(relay.address, local=False).fetch(run.name, tmp_path / "got")
    assert (tmp_path / "got").read_bytes() == (run / "step-2.pt").read_bytes()
    assert relay.flip_at is None


def test_deltas_and_plain_chunks_come_mixed_from_a_mirror_that_must_be_rebuilt(run, tmp_path):
    publish(run, state := layers(), 1)
    run.client.fetch(run.name, tmp_path / "got")
    nudge(state, 0.01)
    state["layers.3"].view(torch.int16).random_(0, 0x7000)
    run.daemon.rot(publish(run, state, 2), 1 << 19)
    assert LAYER_BYTES < moved_by_update(run, tmp_path / "got", state) < 1.2 * LAYER_BYTES


def test_a_delta_is_encoded_once_even_if_its_first_follower_leaves(run, monkeypatch):
    top, state = run.daemon.store / "mirrors", layers()
    old = Mirror(top / publish(run, state, 1).version)
    nudge(state, 0.01)
    new = Mirror(top / publish(run, state, 2).version)
    large = ([c for c in m.chunks(0) if c.size_bytes == 1 << 20] for m in (new, old))
    pairs = list(zip(*large, strict=True))
    offers, encode, calls = {c[:3]: base.digest for c, base in pairs}, delta.encode, []
    monkeypatch.setattr(delta, "encode", lambda *both: calls.append(1) or encode(*both))
    monkeypatch.setattr(deltas, "_candidates", lambda *_: [old.directory])
    ledger = SimpleNamespace(
        catalog=SimpleNamespace(manifest_only=(), mirror_bytes=[new.directory.name]),
        disk=SimpleNamespace(mirror=top.joinpath),
        leases=SimpleNamespace(renew=lambda _: None),
    )
    shared = deltas.Deltas(MirrorReads(ledger, None, None), ledger)

    async def follow(packed):
        return [m async for m in shared.stream(new, iter(offers), offers, None, packed=packed)]

    async def fleet():
        first, *others = (asyncio.create_task(follow(True)) for _ in range(4))
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others), await follow(False)

    early, late = asyncio.run(fleet())
    assert len(calls) == len(pairs) > 0
    expected = [encode(new.read_chunk(c), old.read_chunk(base)) for c, base in pairs]
    assert [pb.ReadResponse.FromString(message).delta for message in late] == expected
    assert all([data for data, _ in wire.payloads(messages)] == expected for messages in early)


@given(st.integers(1, 40_000), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255))))
def test_a_delta_is_lossless(words, edits):
    data = bytearray(base := random.Random(words).randbytes(2 * words))
    for place, value in edits:
        data[int(place * (len(data) - 1))] = value
    difference = delta.encode(bytes(data), base)
    assert difference is None or delta.decode(difference, base) == data
    assert difference is not None or words < 1000
    assert delta.decode(bytes(data), base) == b""
