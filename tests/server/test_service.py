"""The client and the gRPC interface."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from blake3 import blake3
from daemons import until
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same
from saves import cut, diverged, flip, save, weights
from servers import Relay

import ckptd
from ckptd.client import transfer
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc, wire

MIB = 1 << 20


@pytest.fixture
def channel(run):
    with grpc.insecure_channel(run.daemon.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture
def large(run):
    path = save(weights(rows=20_000), run / f"{run.path.name}.pt")
    assert run.client.wait(path).status == "valid"
    return path.read_bytes()


def test_the_proto_alone_is_enough_to_download_a_checkpoint(run, channel):
    state = weights(rows=5000)
    run.client.wait(save({"model": state}, run / "a.pt", device="cuda:1"))
    stub = ckptd_pb2_grpc.CheckpointsStub(channel)
    manifest = pb.ResolveResponse()
    for page in stub.Resolve(pb.ResolveRequest(ref=run.name)):
        manifest.MergeFrom(page)
    (file,) = manifest.files
    request = pb.ReadRequest(
        version=manifest.report.version, ranges=[pb.Range(size_bytes=file.size_bytes)]
    )
    data = b"".join(response.data for response in stub.Read(request))
    assert len(data) == file.size_bytes == sum(chunk.size_bytes for chunk in manifest.chunks)
    assert all(
        blake3(data[c.offset :][: c.size_bytes]).digest() == c.blake3 for c in manifest.chunks
    )
    tensor = manifest.tensors[0]
    assert (tensor.name, tensor.device, tensor.shape) == ("model/fc.weight", "cuda:1", [5000, 128])
    assert data[tensor.offset :].startswith(state["fc.weight"].numpy().tobytes())


def test_an_unchanged_tensor_keeps_its_chunk_digests(run, channel):
    stub, frozen, digests = ckptd_pb2_grpc.CheckpointsStub(channel), torch.randn(3 * MIB // 4), []
    for size in (10, 100_000):
        run.client.wait(save({"head": torch.randn(size), "frozen": frozen}, run / "a.pt"))
        digests.append(
            {c.blake3 for p in stub.Resolve(pb.ResolveRequest(ref=run.name)) for c in p.chunks}
        )
    assert len(digests[0] & digests[1]) == 3


def test_a_manifest_of_many_tensors_comes_in_pages(run, channel):
    one = torch.ones(1)
    run.client.wait(save({f"{'k' * 500}{i}": one for i in range(10_000)}, run / "a.pt"))
    pages = list(ckptd_pb2_grpc.CheckpointsStub(channel).Resolve(pb.ResolveRequest(ref=run.name)))
    assert sum(len(page.tensors) for page in pages) == 10_000
    assert sum(page.ByteSize() for page in pages) > 4 * MIB


def test_bad_reads_are_refused(run, channel):
    report = run.client.wait(save(weights(), run / "a.pt"))
    for version, wanted, code in [
        ("../verdicts", pb.Range(), grpc.StatusCode.NOT_FOUND),
        (report.version, pb.Range(file=1), grpc.StatusCode.OUT_OF_RANGE),
        (report.version, pb.Range(offset=1, size_bytes=report.bytes), grpc.StatusCode.OUT_OF_RANGE),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            list(
                ckptd_pb2_grpc.CheckpointsStub(channel).Read(
                    pb.ReadRequest(version=version, ranges=[wanted])
                )
            )
        assert failure.value.code() == code
    until(lambda: run.daemon.metric("grpc_requests_total", method="Read", code="OUT_OF_RANGE") >= 2)


def test_health_reflection_and_probes(run, channel):
    for service in ("", "ckptd.v1.Checkpoints"):
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert answer.status == answer.SERVING
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="ckptd.v1.Checkpoints")
    (answer,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        iter([request])
    )
    assert b"ResolveRequest" in answer.file_descriptor_response.file_descriptor_proto[0]
    assert run.daemon.get("/healthz")[0] == run.daemon.get("/readyz")[0] == 200


@given(st.text(st.sampled_from("\\xud5c80fe\udc80\udcff\ud800é\n")))
def test_any_name_survives_the_wire(name):
    assert wire.unescape(wire.escape(name).encode().decode()) == name


def test_refs(run, tmp_path):
    def step_of(ref):
        return torch.load(run.client.fetch(f"{run.name}{ref}", tmp_path / "got"))["step"]

    def judged(leaf, step, state=None):
        return run.client.wait(save({"step": step, **(state or weights())}, run / leaf))

    first = judged("last.pt", 1)
    judged("step-2.pt", 2)
    judged("last.pt", 3)
    suspect = judged("step-4.pt", 4, diverged())
    assert [step_of(ref) for ref in ("", "/", "/step-*.pt", "/last.pt")] == [3, 3, 2, 3]
    assert step_of(f"/last.pt@{first.version[:8]}") == 1 and step_of(f"@{suspect.version}") == 4
    with pytest.raises(ckptd.NoMatch, match=rf"suspect \(non_finite\).*@{suspect.version[:12]}"):
        step_of("/step-4.pt")
    with pytest.raises(ckptd.NoMatch):
        step_of(f"@{run.client.wait(flip(run / 'step-2.pt', 5000)).version}")

    judged("D_5.pt", 5, {"other": torch.ones(1)})
    with pytest.raises(ckptd.AmbiguousRef, match=r"D_\*\.pt.*step-\*\.pt"):
        step_of("")
    assert step_of("/D_*.pt") == 5


def test_wait_gives_a_cut_file_no_more_time(run, monkeypatch):
    with (run / "a.pt").open("wb", buffering=0) as still_open:
        still_open.write(b"PK\3\4")
        monkeypatch.chdir(run.path)
        assert run.client.wait("a.pt").status == "invalid"
    with pytest.raises(ckptd.NoMatch, match="does not exist"):
        run.client.wait(f"{run.name}/never.pt")
    assert run.failures() == {"truncated": 1}


def test_the_local_store_is_used_unless_that_is_turned_off(run, large, tmp_path):
    for local in (True, False):
        with Relay(run.daemon.grpc) as relay, ckptd.Client(relay.address, local=local) as client:
            assert client.fetch(run.name, tmp_path / f"{local}.pt").read_bytes() == large
            assert (relay.passed < MIB) == local


def test_a_wrong_byte_in_transit_is_fetched_again(run, large, tmp_path):
    with (
        Relay(run.daemon.grpc, flip_at=3 * MIB) as relay,
        ckptd.Client(relay.address, local=False) as client,
    ):
        assert client.fetch(run.name, tmp_path / "got").read_bytes() == large
        assert relay.flip_at is None and relay.passed > len(large) + MIB // 2


def test_an_interrupted_fetch_resumes(run, large, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_PATIENCE_SECONDS", 0)
    (target := tmp_path / "out/got").parent.mkdir()
    target.write_text("earlier")
    with (
        Relay(run.daemon.grpc, die_at=8 * MIB) as relay,
        ckptd.Client(relay.address, local=False) as client,
    ):
        with pytest.raises(ckptd.Unavailable):
            client.fetch(run.name, target, force=True)
        assert target.read_text() == "earlier"
    with Relay(run.daemon.grpc) as relay, ckptd.Client(relay.address, local=False) as client:
        assert client.fetch(run.name, target, force=True).read_bytes() == large
        assert relay.passed < len(large) - MIB // 2
    assert os.listdir(target.parent) == ["got"]


@pytest.mark.parametrize("local", [True, False])
def test_a_rotten_mirror_never_reaches_the_target(run, large, tmp_path, local):
    (mirror,) = (run.daemon.store / "mirrors" / run.ls()[0].version / "files").iterdir()
    mirror.chmod(0o644)
    flip(mirror, 2 * MIB)
    (run / f"{run.path.name}.pt").unlink()
    with (
        ckptd.Client(run.daemon.grpc, local=local) as client,
        pytest.raises(ckptd.CkptdError, match="has rotted"),
    ):
        client.fetch(run.name, tmp_path / "got")
    assert os.listdir(tmp_path) == []


def test_a_scrub_names_a_rotten_file_whose_name_is_not_text(run):
    run.daemon.rot(run.client.wait(save(weights() | {run.name: 1}, run / "\udcff.pt")))
    ((report, problem),) = run.client.scrub(run.name)
    assert report.mirrored and r"\xff.pt" in problem


def test_fetches_to_one_target_take_turns(run, large, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        fetched = list(pool.map(lambda _: run.client.fetch(run.name, tmp_path / "got"), range(8)))
    assert fetched[0].read_bytes() == large and os.listdir(tmp_path) == ["got"]


def test_fetch_into_a_directory(run, tmp_path):
    run.client.wait(save(weights(), run / "a.pt"))
    assert run.client.fetch(run.name, tmp_path) == tmp_path / "a.pt"
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ckptd.CkptdError, match="holds other things"):
        run.client.fetch(run.name, tmp_path)
    assert_same(torch.load(tmp_path / "a.pt"), weights())


def test_watch_gives_only_newer_valid_versions_and_outlasts_a_restart(serve, runs):
    daemon, steps = serve(), []
    with ckptd.Client(daemon.grpc) as client:
        follower = threading.Thread(
            target=lambda: steps.extend(r.step for r in client.watch("runs/a"))
        )
        daemon.client.wait(save(weights(), runs / "a/step-1.pt"))
        follower.start()
        until(lambda: steps == [1])
        daemon.client.wait(cut(save(weights(), runs / "a/step-2.pt")))
        daemon.client.wait(save(weights(), runs / "a/step-3.pt"))
        until(lambda: steps == [1, 3])
        daemon.kill()
        serve(grpc=daemon.grpc).client.wait(save(weights(), runs / "a/step-4.pt"))
        until(lambda: steps == [1, 3, 4])
    follower.join()


def test_a_server_that_is_down():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with ckptd.Client(f"127.0.0.1:{unused.getsockname()[1]}") as client:
            for call in (client.ls, lambda: client.wait("a"), lambda: next(client.watch("a"))):
                with pytest.raises(ckptd.Unavailable, match="Cannot reach ckptd"):
                    call()


def test_a_large_read_goes_by_sendfile_and_falls_back_to_grpc(serve, runs, tmp_path):
    daemon = serve()
    daemon.client.wait(path := save(weights(rows=80_000), runs / "a.pt"))
    assert daemon.client.fetch("runs", tmp_path / "a").read_bytes() == path.read_bytes()
    assert daemon.metric("grpc_requests_total", method="Read") in (None, 1)

    (connection,) = daemon.client._connections.in_turn()
    with Relay(daemon.http, flip_at=MIB, die_at=9 * MIB) as relay:
        connection.offer_bulk = lambda *_: None
        connection.bulk_port = int(relay.address.split(":")[1])
        assert daemon.client.fetch("runs", tmp_path / "b").read_bytes() == path.read_bytes()
    assert relay.flip_at is None and connection.bulk_port == 0
