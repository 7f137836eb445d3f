"""Several real daemons around a real etcd."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certificates
import pytest
import torch
from clusters import holds, judged, step_at
from daemons import SOAK, cli, until
from loaders import assert_same
from saves import cut, save, weights
from servers import Receiver, Relay
from services import Etcd, free_ports, program

import ckptd


def test_any_daemon_answers_for_the_whole_cluster(etcd, node, tmp_path):
    a, b = node("a", *etcd.flags, "--keep-last", 2), node("b", *etcd.flags, watch=[])
    reports = b.client.watch("runs/a")
    first = judged(a, 1)
    assert next(reports).version == b.client.ls()[0].version == first.version
    assert_same(
        torch.load(b.client.fetch("runs/a", tmp_path / "got")), torch.load(a.runs / "a/step-1.pt")
    )
    assert b.client.tag("runs/a", "prod").tags == ["prod"]
    for step in (2, 3, 4):
        judged(a, step)
        assert next(reports).step == step
    assert b.client.reject("runs/a").rejected and next(reports).step == 3
    until(lambda: step_at(a) == 3)
    assert [step_at(b, ref) for ref in ("runs/a@prod", "runs/a/step-2.pt")] == [1, 2]
    assert not list((b.store / "mirrors").iterdir())
    assert b.request("/runs/resolve/a/step-3.pt")[1] == (a.runs / "a/step-3.pt").read_bytes()

    listed = cli("nodes", "--server", f"127.0.0.1:{free_ports(1)[0]},{b.grpc}").stdout
    assert all(daemon.grpc in text for daemon in (a, b) for text in (listed, b.get("/")[1]))
    a.stop()
    until(lambda: [member.address for member in b.client.nodes()] == [b.grpc])


def test_a_client_that_cannot_reach_the_holder_goes_through_its_daemon(etcd, node):
    a, b = node("a", *etcd.flags), node("b", *etcd.flags, watch=[])
    judged(a, 1, rows=5000)
    with ckptd.Client(b.grpc, local=False) as client:
        client._connections._by_server[a.grpc] = client._connections.to(
            f"127.0.0.1:{free_ports(1)[0]}"
        )
        assert_same(client.load("runs/a"), {"step": 1, **weights(1, 5000)})
    assert b.metric("served_bytes_total") > 2_000_000


@pytest.mark.slow
def test_daemons_on_one_directory_divide_the_work_and_count_a_failure_once(etcd, node, runs):
    with Receiver() as hook:
        daemons = [node(name, *etcd.flags, "--webhook", hook.url, watch=[runs]) for name in "ab"]
        paths = [save(weights(n, 3000), runs / f"run{n}/step-1.pt") for n in range(24)]
        paths.append(cut(save(weights(), runs / "run0/step-2.pt")))
        for daemon in daemons:
            statuses = [daemon.client.wait(path).status for path in paths]
            assert statuses == ["valid"] * 24 + ["invalid"]
        counts = [daemon.metric("checkpoints_total") for daemon in daemons]
        assert sum(counts) == 25 and min(counts) > 0
        assert sum(daemon.metric("failures_total") for daemon in daemons) == 1
        until(lambda: hook.posts)
        daemons[0].kill()
        until(lambda: daemons[1].metric("store_mirrors") == 24)
        until(lambda: len(hook.posts) > 1)
    assert [post["event"] for post in hook.accepted()] == ["bad_save", "node_gone"]
    assert daemons[1].run("run0").metric("latest_checkpoint_valid") == 0


def test_replicas_are_made_and_restored(etcd, node):
    a = node("a", *etcd.flags, "--replicas", 2, "--keep-last", 1)
    judged(a, 1)
    until(lambda: a.metric("under_replicated") == 1)
    others = [node(name, *etcd.flags, "--replicas", 2, "--keep-last", 1, watch=[]) for name in "bc"]
    until(lambda: a.metric("under_replicated") == 0)
    newer = judged(a, 2)
    until(lambda: a.metric("under_replicated") == 0)
    assert sum(holds(daemon, newer) for daemon in others) == 1
    a.kill()
    shutil.rmtree(a.store.parent)
    assert [step_at(daemon) for daemon in others] == [2, 2]
    until(lambda: all(holds(daemon, newer) for daemon in others))


def test_a_holder_dies_or_lies_during_a_fetch(etcd, node, tmp_path):
    ports = free_ports(2)
    with Relay(f"127.0.0.1:{ports[0]}") as dying, Relay(f"127.0.0.1:{ports[1]}") as lying:
        a, b, c = (
            node(name, *etcd.flags, "--replicas", 3, *flags, grpc=address)
            for name, flags, address in [
                ("a", ["--advertise", dying.address], f"127.0.0.1:{ports[0]}"),
                ("b", ["--advertise", lying.address], f"127.0.0.1:{ports[1]}"),
                ("c", [], "127.0.0.1:0"),
            ]
        )
        report = judged(a, 1, rows=200_000)
        until(lambda: holds(b, report) and holds(c, report) and c.metric("under_replicated") == 0)
        lying.flip_at, start = lying.passed + (1 << 20), dying.passed
        dying.on_progress = lambda: dying.passed > start + (2 << 20) and a.kill()
        assert (
            c.client.fetch("runs/a", tmp_path / "got").read_bytes()
            == (a.runs / "a/step-1.pt").read_bytes()
        )
    assert a.process.returncode == -9 and lying.flip_at is None


@pytest.mark.slow
def test_with_8_pulling_nodes_the_origin_sends_at_most_twice_the_checkpoint(etcd, node):
    origin = node("origin", *etcd.flags)
    with ThreadPoolExecutor(8) as pool:
        pullers = list(
            pool.map(lambda n: node(str(n), *etcd.flags, "--pull", "runs/a", watch=[]), range(8))
        )
    report = judged(origin, 1, rows=60_000)
    until(lambda: all(holds(daemon, report) for daemon in pullers))
    assert origin.metric("served_bytes_total") <= 2 * report.bytes
    expected = (origin.runs / "a/step-1.pt").read_bytes()
    assert all(
        (p.store / "mirrors" / report.version / "files/step-1.pt").read_bytes() == expected
        for p in pullers
    )


def test_with_etcd_down_each_goes_on_and_after_a_wipe_they_rebuild_it(etcd, node):
    a, b = node("a", *etcd.flags), node("b", *etcd.flags, watch=[])
    judged(a, 1)
    b.client.tag("runs/a", "prod")
    b.client.reject(judged(a, 2).name)
    etcd.kill()
    until(lambda: a.metric("etcd_up") == b.metric("etcd_up") == 0)
    assert judged(a, 3).mirrored and (step_at(a), step_at(b)) == (3, 1)
    assert a.client.wait(cut(save(weights(), a.runs / "a/step-4.pt"))).status == "invalid"
    assert a.metric("latest_checkpoint_valid") == 0

    shutil.rmtree(etcd.directory)
    etcd.start()
    c = node("c", *etcd.flags, watch=[])
    for _ in range(2):
        until(
            lambda: (
                step_at(c) == 3 and step_at(c, "runs/a@prod") == 1 and len(c.client.nodes()) == 3
            )
        )
        until(lambda: [report.step for report in c.client.ls() if report.rejected] == [2])
        assert etcd.control("del", "--prefix", "/ckptd").returncode == 0
        until(
            lambda: (
                etcd.control("get", "--prefix", "--keys-only", "/ckptd").stdout.count("/ckptd")
                == 13
            )
        )


def test_a_node_that_is_cut_off_removes_nothing_that_may_have_been_tagged(etcd, node):
    with Relay(etcd.address) as relay:
        a = node("a", "--etcd", relay.address, "--keep-last", 1)
        first = judged(a, 1)
        relay.die_at = 1
        until(lambda: a.metric("etcd_up") == 0)
        for step in (2, 3):
            last = judged(a, step)
        assert holds(a, first)
        relay.die_at = None
        until(lambda: a.metric("store_mirrors") == 1)
    assert holds(a, last)


def test_a_clock_that_is_minutes_ahead_hides_no_later_save(etcd, node, tmp_path):
    ahead = save({"step": 20, **weights()}, tmp_path / "a/runs/a/step-20.pt")
    os.utime(ahead, (time.time() + 600,) * 2)
    a, b = node("a", *etcd.flags), node("b", *etcd.flags)
    until(lambda: step_at(b) == 20)
    behind = save({"step": 11, **weights()}, b.runs / "a/new.tmp")
    os.utime(behind, (time.time() - 600,) * 2)
    b.client.wait(behind.rename(b.runs / "a/step-11.pt"))
    until(lambda: step_at(a) == step_at(b) == 11)


def test_an_old_save_on_a_node_that_comes_back_is_not_the_newest(etcd, node, tmp_path):
    save({"step": 10, **weights()}, tmp_path / "a/runs/a/step-10.pt")
    judged(b := node("b", *etcd.flags), 50)
    node("a", *etcd.flags)
    until(lambda: [report.step for report in b.client.ls()] == [50, 10])


def test_tls_and_logins_with_etcd_and_between_peers(node, tmp_path):
    keys = certificates.issue(tmp_path)
    with Etcd(tmp_path / "etcd", keys=keys) as etcd:
        for words in ("user add root:s3cret", "user grant-role root root", "auth enable"):
            assert etcd.control(*words.split()).returncode == 0
        (keys / "login").write_text("root:s3cret\n")
        flags = [
            "--etcd",
            f"127.0.0.1:{free_ports(1)[0]},{etcd.address}",
            "--etcd-ca",
            keys / "ca.pem",
        ]
        flags += ["--etcd-cert", keys / "nameless.pem", "--etcd-key", keys / "nameless.key"]
        flags += [
            "--etcd-login-file",
            keys / "login",
            "--replicas",
            2,
            "--peer-ca",
            keys / "ca.pem",
        ]
        flags += ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
        flags += ["--token-file", keys / "reader"]
        client = {"tls_ca": keys / "ca.pem", "token_file": keys / "reader"}
        a, b = (node(name, *flags, client=client) for name in "ab")
        report = judged(a, 1)
        until(lambda: holds(b, report))
        assert step_at(b) == 1 and "s3cret" not in str(a.log())


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_kills_a_paused_etcd_and_partitions(tmp_path):
    program("etcd")
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    probe = [*isolated, program("ip"), "link", "add", "name", "v0", "type", "veth"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    script = Path(__file__).parents[1] / "support/partitions.py"
    subprocess.run(
        [*isolated, sys.executable, script, tmp_path, "0", "40" if SOAK else "4"], check=True
    )
