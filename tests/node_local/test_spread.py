"""Shares are judged, served, copied and uploaded where they lie."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certificates
import pytest
import torch
from archives import SLAB, snapshot
from daemons import cli, until
from directories import contents, deepspeed, distributed, megatron, per_rank, sliced
from loaders import assert_same
from saves import flip, save, weights

from ckptd.store import pieces
from ckptd.store.disk import read_catalog
from ckptd.v1 import ckptd_pb2 as pb

pytestmark = pytest.mark.filterwarnings("ignore")


def scatter(whole, daemons, name):
    """Deal the files out in turn, so that no node has them all."""
    for number, file in enumerate(contents(whole)):
        target = daemons[number % len(daemons)].runs / name / file
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(whole / file, target)


def verdict(daemon, name):
    def judged():
        reports = daemon.client.ls(f"runs/{name}")
        return next((r for r in reports if r.status not in ("partial", "writing")), None)

    return until(judged, 120)


def files_of(directory):
    return {file: (directory / file).read_bytes() for file in contents(directory)}


def stored_bytes(daemon):
    while True:
        with contextlib.suppress(FileNotFoundError):  # retention may be at work
            files = [p.stat() for p in daemon.store.glob("mirrors/*/files/**/*") if p.is_file()]
            return sum({status.st_ino: status.st_size for status in files}.values())


def ranks_of(state_of):
    def write(top):
        for rank in range(2):
            save({**state_of(rank), "world_size": 2}, top / f"rank_{rank}.pt")
        return top

    return write


def flipped(top):
    flip(max(distributed(top).glob("*.distcp"), key=os.path.getsize), 2000)
    return top


def masked(value):
    return ranks_of(lambda rank: {**weights(rank), "mask": torch.full((9,), value)})


QUICK = {
    "megatron/iter_0000100": (megatron, "valid"),
    "dcp/step-1": (distributed, "valid"),
    "mask/step-1": (masked(0.0), "valid"),
    "mask/step-2": (masked(-torch.inf), "suspect"),  # only the save before shows that
}
MORE = {
    "deepspeed/step-1": (deepspeed, "valid"),
    "ranks/step-5": (lambda top: per_rank(top, world_size=3), "valid"),
    "sliced/step-1": (lambda top: sliced(top, weights(), 0), "valid"),
    "flipped/step-1": (flipped, "invalid"),
    "shape/step-1": (ranks_of(lambda rank: {"model": weights(rank)}), "valid"),
    "shape/step-2": (ranks_of(lambda rank: {"model": {"other": torch.ones(9)}}), "suspect"),
}


@pytest.mark.parametrize(
    "saves", [QUICK, pytest.param(MORE, marks=pytest.mark.slow)], ids=["quick", "more"]
)
def test_the_verdict_and_the_mirror_are_those_of_one_disk(etcd, node, run, tmp_path, saves):
    pair = [node(name, *etcd.flags, "--node-local") for name in "ab"]
    for name, (write, status) in saves.items():
        scatter(whole := write(tmp_path / "whole" / name), pair, name)
        alone = run.client.wait(shutil.copytree(whole, run / name, copy_function=shutil.copyfile))
        # The node that did not judge it is told of only the first few findings.
        spread = max((verdict(each, name) for each in pair), key=lambda r: len(r.findings))
        assert alone.status == status
        for field in ("status", "version", "format", "bytes", "tensors", "devices", "checks"):
            assert getattr(spread, field) == getattr(alone, field), (name, field)
        assert [(f.code, f.file, f.tensor, f.offset) for f in spread.findings] == [
            (f.code, f.file, f.tensor, f.offset) for f in alone.findings
        ]
        for client in (d.client for d in pair if status == "valid"):
            until(lambda client=client, name=name: client.ls(f"runs/{name}")[0].mirrored)
            assert files_of(client.fetch(spread.name, tmp_path / "got" / name)) == files_of(
                run.client.fetch(alone.name, tmp_path / "wanted" / name)
            )
            if "megatron" not in name:  # its arguments are an object, with no equality
                assert_same(client.load(spread.name), run.client.load(alone.name))
    assert not any(problem for each in pair for _, problem in each.client.scrub())
    until(lambda: all(d.client.ls(spread.name)[0].status == status for d in pair))
    for daemon in pair:  # each accounts for its own files, and frees them when told to
        assert all(each.bytes for each in daemon.client.runs() if each.last_good)
        before = stored_bytes(daemon)
        daemon.client.forget(spread.name)
        until(lambda d=daemon, before=before: stored_bytes(d) < before)  # with its first copy
    announced = etcd.control("get", "--prefix", "/ckptd/v1/saves/").stdout  # by one node each
    assert announced.count('"status":"valid"') == sum(s == "valid" for _, s in saves.values())


@pytest.mark.slow
def test_shares_are_uploaded_by_their_nodes_and_fetched_one_by_one(etcd, node, tmp_path):
    flags = [*etcd.flags, "--remote", url := f"file://{tmp_path}/bucket"]
    pair = [node(name, *flags, "--node-local", "--keep-last", 1) for name in "ab"]
    puller = node("puller", *etcd.flags, "--pull", "runs/a", watch=[])
    for step in (1, 2):
        scatter(whole := deepspeed(tmp_path / f"step-{step}", step=step), pair, f"a/step-{step}")
        report = verdict(pair[0], f"a/step-{step}")
        until(lambda report=report: report.version in cli("latest", f"{url}/runs/a").stdout)
    assert cli("check", f"{url}/runs/a/step-2").returncode == 0
    assert all(any("A share of" in line["message"] for line in d.log()) for d in pair)
    until(lambda: sum(map(stored_bytes, pair)) == report.bytes)
    until(lambda: files_of(puller.store / "mirrors" / report.version / "files") == files_of(whole))

    for daemon in pair:
        assert cli("latest", "runs/a", "--server", daemon.grpc).stdout == "runs/a/step-2\n"
        done = cli("fetch", "runs/a", got := tmp_path / "got", "--share", "--server", daemon.grpc)
        assert files_of(got) == files_of(daemon.runs / "a/step-2"), done.stderr
    assert "--rank" in cli("fetch", "runs/a", got, "--share", "--server", puller.grpc).stderr
    for daemon in pair:
        file = "mp_rank_00_model_states.pt"
        assert daemon.request(f"/runs/a/resolve/main/{file}")[1] == (whole / file).read_bytes()
    assert cli("fetch", "runs/a", got, "--share", "--server", pair[0].grpc).returncode == 0
    assert files_of(got) == files_of(pair[0].runs / "a/step-2")


@pytest.mark.slow
def test_a_save_that_has_lost_a_share_is_passed_over_by_every_node(etcd, node, tmp_path):
    flags = [*etcd.flags, "--node-local", "--stall-timeout", 5]
    nodes = [node(name, *flags) for name in "abc"]
    scatter(per_rank(tmp_path / "1", range(2), step=1, world_size=2), nodes[:2], "a/step-1")
    assert verdict(nodes[0], "a/step-1").status == "valid"
    keeper = next(d for d in nodes if d.metric("checkpoints_total", status="valid"))
    scatter(per_rank(tmp_path / "2", range(3), step=2, world_size=3), nodes, "a/step-2")
    assert verdict(keeper, "a/step-2").status == "valid"
    nodes[2].kill()
    for daemon in nodes[:2]:
        assert cli("latest", "runs/a", "--server", daemon.grpc).stdout == "runs/a/step-1\n"
    nodes[2] = node("c", *flags)
    for daemon in nodes:
        until(lambda d=daemon: "step-2" in cli("latest", "runs/a", "--server", d.grpc).stdout)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_four_rank_job_is_killed_loses_a_disk_and_resumes_bit_for_bit(etcd, node, tmp_path):
    def torchrun(out, last, fatal=0, resume=""):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [Path(__file__).with_name("four_ranks.py"), tmp_path / out, last, fatal, resume]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.run(list(map(str, command)), env=environment, capture_output=True)

    assert (done := torchrun("unbroken/rankRANK", last=3)).returncode == 0, done.stderr
    whole_bytes = sum(p.stat().st_size for p in tmp_path.glob("unbroken/*/step-2/*"))
    flags = [*etcd.flags, "--node-local", "--replicas", 2, "--keep-last", 1]
    flags += ["--max-store-size", whole_bytes * 9 // 10]
    nodes = [node(f"rank{rank}", *flags) for rank in range(4)]
    assert f"-{signal.SIGKILL}".encode() in torchrun("rankRANK/runs/a", last=3, fatal=3).stderr
    assert verdict(nodes[0], "a/step-2").status == "valid"
    until(lambda: all(d.run("a").status("step-2") == "valid" for d in nodes))
    until(lambda: not any(daemon.metric("under_replicated") for daemon in nodes), 120)
    until(lambda: all(stored_bytes(daemon) < whole_bytes for daemon in nodes))

    lost = next(n for n, d in enumerate(nodes) if d.metric("checkpoints_total", status="valid"))
    nodes[lost].kill()
    shutil.rmtree(tmp_path / f"rank{lost}")
    nodes[lost] = node(f"rank{lost}", *flags)
    for rank, daemon in enumerate(nodes):
        name = cli("latest", "runs/a", "--server", daemon.grpc).stdout.strip()
        assert name == "runs/a/step-2"
        which = ["--rank", rank] if rank == lost else ["--share"]
        done = cli("fetch", name, got := tmp_path / f"got{rank}", *which, "--server", daemon.grpc)
        assert done.returncode == 0 and contents(got) == [f"rank_{rank}.pt"], done.stderr
    done = torchrun("rankRANK/runs/a", last=3, resume=tmp_path / "gotRANK")
    assert done.returncode == 0, done.stderr

    until(lambda: "step-3" in cli("latest", "runs/a", "--server", nodes[lost].grpc).stdout, 240)
    resumed = nodes[lost].client.fetch("runs/a", tmp_path / "resumed")
    for rank, file in enumerate(contents(resumed)):
        unbroken = torch.load(tmp_path / f"unbroken/rank{rank}/step-3" / file)
        assert_same(torch.load(resumed / file), unbroken)
    assert rank == 3
    until(lambda: all(stored_bytes(daemon) < whole_bytes for daemon in nodes))


@pytest.mark.slow
def test_workers_read_other_nodes_with_mutual_tls_and_a_token(etcd, node, tmp_path):
    keys = certificates.issue(tmp_path)
    flags = [*etcd.flags, "--node-local", "--token-file", keys / "reader"]
    flags += ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    flags += ["--tls-client-ca", keys / "ca.pem"]
    client = {"tls_ca": keys / "ca.pem", "token_file": keys / "reader"}
    client |= {"client_cert": keys / "server.pem", "client_key": keys / "server.key"}
    pair = [node(name, *flags, client=client) for name in "ab"]
    scatter(per_rank(tmp_path / "whole", world_size=3), pair, "a/step-5")
    assert verdict(pair[0], "a/step-5").status == "valid"
    assert_same(pair[0].client.load("runs/a", select="rank_1/model"), weights(6))


def test_a_reader_on_each_node_holds_no_old_save_back(etcd, node):
    """A node is asked for a save before its replica of the manifest has come."""
    flags = [*etcd.flags, "--node-local", "--keep-last", 1, "--replicas", 2]
    pair = [node(name, *flags) for name in "ab"]

    def read(daemon, step):
        wanted = f"runs/a/step-{step}"
        next(report for report in daemon.client.watch("runs/a") if report.name == wanted)
        daemon.client.fetch(wanted, daemon.store.with_name("model"))

    with ThreadPoolExecutor(2) as readers:
        for step in (1, 2):
            reads = [readers.submit(read, daemon, step) for daemon in pair]
            for rank, daemon in enumerate(pair):
                state = {**weights(2 * step + rank), "world_size": 2}
                save(state, daemon.runs / f"a/step-{step}/rank_{rank}.pt")
            for each in reads:
                each.result(120)
    for daemon in pair:
        until(lambda d=daemon: {m.name for m in d.client.runs()[0].mirrors} == {"runs/a/step-2"})


@pytest.mark.slow
def test_a_best_save_whose_shares_were_not_kept_is_refused_with_that_cause(etcd, node, tmp_path):
    pair = [node(name, *etcd.flags, "--node-local", "--keep-last", 1) for name in "ab"]
    for step in (1, 2):
        whole = per_rank(tmp_path / str(step), range(2), step=step, world_size=2)
        scatter(whole, pair, f"a/step-{step}")
        assert verdict(pair[0], f"a/step-{step}").status == "valid"
    until(lambda: not pair[0].client.ls("runs/a/step-1")[0].mirrored, 30)
    pair[0].client.score("runs/a/step-1", accuracy=1)
    done = cli("fetch", "runs/a@max:accuracy", tmp_path / "got", "--server", pair[0].grpc)
    assert done.returncode == 2 and "the stores have not kept them" in done.stderr


@pytest.mark.slow
def test_a_payload_named_like_a_key_is_kept_on_a_node_with_no_metadata(etcd, node, tmp_path):
    first, second = (node(name, *etcd.flags, "--node-local") for name in "ab")
    whole, old, new = snapshot(tmp_path / "whole"), "0/progress/a%2Fb", "1/progress/secret"
    (whole / new).parent.mkdir(parents=True, exist_ok=True)
    (whole / old).rename(whole / new)
    metadata = whole / ".snapshot_metadata"
    metadata.write_text(
        metadata.read_text().replace(f'"location": "{old}"', f'"location": "{new}"')
    )
    for file in contents(whole):
        target = (second if file in (SLAB, new) else first).runs / "a/step-7" / file
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(whole / file, target)
    assert verdict(first, "a/step-7").status == "valid"
    got = first.client.fetch("runs/a/step-7", tmp_path / "got")
    assert contents(got) == contents(whole) and torch.load(got / new) == 1


class Scored:
    """Two nodes that keep the last save and the best, for --keep-best or for a follower."""

    def __init__(self, etcd, node, tmp_path, keeps):
        self.flags, self.top = [*etcd.flags, "--node-local", "--keep-last", 1], tmp_path
        self.flags += ["--keep-best", "1:accuracy:max"] if keeps == "rule" else []
        self.names = {node(name, *self.flags): name for name in "ab"}
        self.save(1)
        by_verdicts = sorted(
            self.names, key=lambda d: d.metric("checkpoints_total", status="valid")
        )
        self.other, self.keeper = by_verdicts
        if keeps == "follower":
            self.keeper.client.score("runs/a/step-1", accuracy=0)
            self.watches = [each.client.watch("runs/a@max:accuracy") for each in self.names]
            assert [next(watch).step for watch in self.watches] == [1, 1]

    def save(self, step, accuracy=None):
        whole = per_rank(self.top / str(step), range(2), step=step, world_size=2)
        scatter(whole, list(self.names), f"a/step-{step}")
        assert all(verdict(each, f"a/step-{step}").status == "valid" for each in self.names)
        if accuracy:
            self.keeper.client.score(f"runs/a/step-{step}", accuracy=accuracy)

    def piece(self, daemon, step):
        catalog = read_catalog(daemon.store).catalog
        records = filter(catalog.is_mirrored, catalog.by_name[f"runs/a/step-{step}"])
        return next((record.version for record in records if pieces.is_piece(record)), None)

    def lease(self, daemon, version):
        daemon.client._ask("Resolve", pb.ResolveRequest(version=version), pb.ResolveResponse)

    def assert_kept(self, step, *, beyond):
        """Once a later save has been through retention on both nodes."""
        self.save(beyond + 1)
        until(lambda: not any(self.piece(daemon, beyond) for daemon in self.names), 30)
        got = self.other.client.fetch(f"runs/a/step-{step}", self.top / "got")
        assert files_of(got) == files_of(self.top / str(step))


@pytest.mark.slow
@pytest.mark.parametrize("keeps", ["rule", "follower"])
def test_a_best_save_of_which_one_piece_is_left_pushes_out_none(etcd, node, tmp_path, keeps):
    run = Scored(etcd, node, tmp_path, keeps)
    run.lease(run.keeper, run.piece(run.keeper, 1))
    run.save(2, accuracy=0.5)
    run.save(3)
    until(lambda: not run.piece(run.other, 1), 30)
    run.keeper.client.score("runs/a/step-1", accuracy=0.9)
    run.assert_kept(2, beyond=3)


@pytest.mark.slow
def test_a_piece_that_went_unnoticed_is_looked_for_when_its_save_is_scored(etcd, node, tmp_path):
    run = Scored(etcd, node, tmp_path, "rule")
    run.lease(run.keeper, run.keeper.client.ls("runs/a/step-1")[0].version)
    run.save(2, accuracy=0.5)
    run.save(3)
    shutil.rmtree(run.other.store / "mirrors" / run.piece(run.other, 1))
    run.keeper.client.score("runs/a/step-1", accuracy=0.9)
    run.assert_kept(2, beyond=3)


@pytest.mark.slow
@pytest.mark.parametrize("down", ["keeper", "other"])
def test_a_node_that_is_down_costs_the_best_whole_save_nothing(etcd, node, tmp_path, down):
    run = Scored(etcd, node, tmp_path, "rule")
    gone, left = (run.keeper, run.other) if down == "keeper" else (run.other, run.keeper)
    run.lease(left, run.piece(left, 1))
    run.save(2, accuracy=0.5)
    run.save(3)
    until(lambda: not run.piece(gone, 1), 30)
    left.client.score("runs/a/step-1", accuracy=0.9)
    gone.stop()
    until(lambda: not left.client.ls("runs/a/step-2")[0].mirrored, 30)
    (listed,) = left.client.runs()
    assert {"--keep-best" in m.reasons for m in listed.mirrors if m.name.endswith("-2")} == {True}
    name = run.names[gone]
    run.names = {node(name, *run.flags) if d is gone else d: n for d, n in run.names.items()}
    run.other = left
    until(lambda: left.client.ls("runs/a/step-2")[0].mirrored, 30)
    run.assert_kept(2, beyond=3)
