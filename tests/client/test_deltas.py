"""An update moves only what the node lacks, counted on the wire."""

import random

import pytest
import torch
from directories import distributed
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same
from saves import FORMATS, flip, save
from servers import Relay

import ckptd
from ckptd.v1 import delta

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


@given(st.integers(1, 40_000), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255))))
def test_a_delta_is_lossless(words, edits):
    data = bytearray(base := random.Random(words).randbytes(2 * words))
    for place, value in edits:
        data[int(place * (len(data) - 1))] = value
    difference = delta.encode(bytes(data), base)
    assert difference is None or delta.decode(difference, base) == data
    assert difference is not None or words < 1000
    assert delta.decode(bytes(data), base) == b""
