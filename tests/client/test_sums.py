"""Which bytes get the fast sum, and which get BLAKE3."""

import json
from types import SimpleNamespace

import pytest
import torch
from blake3 import blake3
from clusters import judged
from loaders import assert_same
from saves import save, weights
from xxhash import xxh3_128_digest

import ckptd
from ckptd.client import bulk, transfer
from ckptd.client.loading import load
from ckptd.cluster.peers import Peers
from ckptd.store import mirrors
from ckptd.system import sums


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the chunks that this process has checked with BLAKE3."""
    sizes = []
    monkeypatch.setattr(sums, "blake3", lambda data: sizes.append(len(data)) or blake3(data))
    return sizes


def publish(run):
    state = {"large": torch.randn(5 << 18), "small": torch.randn(9), "other": torch.randn(9)}
    return state, run.client.wait(save(state, run / "a.pt"))


@pytest.mark.parametrize("local", [False, True])
def test_a_daemons_own_bytes_need_no_digest(run, tmp_path, hashed, local):
    state, _ = publish(run)
    with ckptd.Client(run.daemon.grpc, local=local) as client:
        assert_same(client.load(run.name), state)
        assert_same(client.load(run.name, select="small"), state["small"])
        data = client.fetch(run.name, tmp_path / "got").read_bytes()
        chunks = client._with_version(run.name, lambda v: v.manifest.chunks, chunks=True)
    assert data == (run / "a.pt").read_bytes() and not hashed
    assert all(c.fast_sum == xxh3_128_digest(data[c.offset :][: c.size_bytes]) for c in chunks)
    assert not transfer.from_files([str(tmp_path / "got")], chunks, lambda *_: None)
    assert sum(hashed) == len(data)  # as for any copy that is not the daemon's


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("stored", [None, "", "ab", "ab" * 16])
def test_the_digest_decides_where_the_sums_are_absent_or_damaged(
    run, tmp_path, hashed, stored, local
):
    state, report = publish(run)
    path = run.daemon.store / "mirrors" / report.version / mirrors.MANIFEST
    pages = list(map(json.loads, path.read_text().splitlines()))
    count = len(pages[1].pop("xxh3"))
    pages[1] |= {} if stored is None else {"xxh3": [stored] * count}
    path.write_text("".join(json.dumps(page) + "\n" for page in pages))
    with ckptd.Client(run.daemon.grpc, local=local) as client:
        assert client.fetch(run.name, tmp_path / "got").read_bytes() == (run / "a.pt").read_bytes()
        assert sum(hashed) == report.bytes
        assert_same(client.load(run.name), state)


def test_a_bit_that_flips_on_its_way_into_a_tensor_is_read_again(run, monkeypatch, hashed):
    def flipping(self, view):
        if (count := readinto(self, view)) > 100_000 and not hashed:
            view[count - 1] ^= 1
        return count

    state, readinto = publish(run)[0], bulk._Plain.readinto
    monkeypatch.setattr(bulk._Plain, "readinto", flipping)
    monkeypatch.setattr(transfer, "_BULK_BYTES", 1)
    with ckptd.Client(run.daemon.grpc, local=False) as client:
        assert_same(client.load(run.name), state)
    assert hashed


def test_bytes_from_another_holder_and_replicas_get_the_digest(etcd, node, tmp_path, hashed):
    a, b = node("a", *etcd.flags), node("b", *etcd.flags, watch=[])
    reports = b.client.watch("runs/a")
    report = judged(a, 1, rows=5000)
    next(reports)
    assert_same(b.client.load("runs/a"), {"step": 1, **weights(1, 5000)})
    assert sum(hashed) >= sum(tensor.nbytes for tensor in weights(1, 5000).values())
    hashed.clear()
    b.client.fetch("runs/a", tmp_path / "got")
    assert sum(hashed) == report.bytes
    hashed.clear()
    with Peers(a.client._connections._credentials).open(report.version, [a.grpc], []) as version:
        transfer.from_network(version, version.manifest.chunks, lambda *_: None)
    assert sum(hashed) == report.bytes and all(c.fast_sum for c in version.manifest.chunks)


@pytest.mark.parametrize("is_integrated", [False, True])
def test_a_gpu_that_shares_the_hosts_memory_may_take_its_page_cache(monkeypatch, is_integrated):
    properties = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 20, 1 << 40))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    with pytest.raises(ckptd.CkptdError, match="This needs"):
        load.require_room({torch.device("cuda:0"): 1 << 50 if is_integrated else 2 << 20})
    load.require_room({torch.device("cuda:0"): 2 << 20 if is_integrated else 1 << 20})
