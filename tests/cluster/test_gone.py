"""Nodes that die, stop, or lose etcd, as the other nodes show them."""

import json
import subprocess
import sys
import time

import pytest
from clusters import judged
from daemons import CKPTD, cli, until
from saves import cut, save, weights
from servers import Receiver, Relay


def status(daemon, *ref):
    shown = cli("status", *ref, "--json", "--server", daemon.grpc)
    runs = {
        run["name"]: (run["status"], [each["code"] for each in run["hazards"]])
        for run in json.loads(shown.stdout)
    }
    return shown.returncode, runs


def lasting(etcd):
    keys = etcd.control("get", "--prefix", "/ckptd/v1/", "--keys-only").stdout.split()
    return [key for key in keys if "/markers/" in key or "/runs/" in key]


def kill(daemon, etcd):
    """Kill it, and end its lease at once, which spares ten seconds."""
    daemon.kill()
    key = f"/ckptd/v1/nodes/{(node := (daemon.store / 'node').read_text())}"
    lease = json.loads(etcd.control("get", key, "-w", "json").stdout)["kvs"][0]["lease"]
    assert etcd.control("lease", "revoke", f"{lease:x}").returncode == 0
    return node


def test_a_dead_node_and_its_alarms_show_until_it_is_back_or_forgotten(etcd, node):
    with Receiver() as hook:
        a, b = node("a", *etcd.flags), node("b", *etcd.flags, "--webhook", hook.url, watch=[])
        judged(a, 1)
        a.client.wait(save(weights(), a.runs / "<b>/step-1.pt"))
        a.client.wait(cut(save(weights(), a.runs / "a/step-2.pt")))
        dead = kill(a, etcd)
        until(lambda: len(b.client.nodes()) == 1)
        expected = {"runs/a": ("invalid", ["node_gone"]), "runs/<b>": ("valid", ["node_gone"])}
        assert status(b) == (1, expected)
        assert status(b, "runs/<b>") == (1, {"runs/<b>": expected["runs/<b>"]})
        shown = cli("status", "--server", b.grpc).stdout
        assert all(words in shown for words in (a.grpc, "step-1.pt", "truncated", dead))
        page = b.get("/")[1]
        assert all(words in page for words in ("A node is gone", "truncated", "runs/&lt;b&gt;"))
        assert "2 of 2 runs have an alarm" in page and b.metric("nodes_gone") == 1

        a = node("a", *etcd.flags)
        until(lambda: len(hook.posts) == 2)
        assert status(b) == (1, {"runs/a": ("invalid", []), "runs/<b>": ("valid", [])})
        assert "is a member" in cli("nodes", "--forget", dead, "--server", b.grpc).stderr
        b.stop()
    assert [post["event"] for post in hook.accepted()] == ["node_gone", "node_back"]

    kill(a, etcd)  # with no node to see it
    with Relay(etcd.address) as slow:  # so that it is asked before it has listed itself
        slow.on_progress = lambda: time.sleep(0.1)
        b = node("b", "--etcd", slow.address, watch=[])
        assert len(b.client.runs()) == 2
        slow.on_progress = lambda: None
    assert status(b) == (1, expected)
    assert [report.status for report in b.client.forget("runs/a")] == ["invalid", "valid"]
    assert status(b) == (1, {"runs/<b>": expected["runs/<b>"]})
    assert cli("nodes", "--forget", a.grpc, "--server", b.grpc).returncode == 0
    assert status(b) == (0, {}) and b.client.log()[-1].name == f"node:{dead}"
    b.stop()
    assert lasting(etcd) == []


@pytest.mark.slow
def test_replicas_a_node_with_no_run_and_one_that_is_replaced(etcd, node):
    a, b = (node(name, *etcd.flags, "--replicas", 2) for name in "ab")
    good = judged(a, 1)
    until(lambda: (b.store / "mirrors" / good.version).exists())
    a.client.wait(cut(save(weights(), a.runs / "a/step-2.pt")))
    a.kill()
    until(lambda: len(b.client.nodes()) == 1)
    (run,) = b.client.runs()
    assert (run.status, run.last_good.mirrored, run.bad[0].step) == ("invalid", True, 2)
    judged(b, 3)
    assert status(b) == (1, {"runs/a": ("valid", ["node_gone"])})

    anew = node("anew", *etcd.flags, grpc=a.grpc)  # the same machine, with a new disk
    until(lambda: status(b)[0] == 0)
    anew.stop()
    dead = kill(node("idle", *etcd.flags, watch=[]), etcd)
    until(
        lambda: status(b) == (1, {"runs/a": ("valid", []), f"node:{dead}": ("gone", ["node_gone"])})
    )
    assert "A node is gone" in until(lambda: dead in (page := b.get("/")[1]) and page)
    assert dead in cli("nodes", "--server", b.grpc).stderr
    assert all(cli(name, "--server", b.grpc).returncode == 0 for name in ("du", "ls"))


@pytest.mark.slow
def test_an_outage_of_etcd_is_no_death(etcd, node):
    nodes = [node(name, *etcd.flags) for name in "abc"]
    judged(nodes[0], 1)
    with etcd.paused():
        time.sleep(13)  # every lease runs out
        assert status(nodes[1])[0] == 0
    until(lambda: all(each.metric("etcd_up") for each in nodes))
    etcd.kill()
    nodes.pop().kill()
    etcd.start()
    until(lambda: all(each.metric("nodes_gone") == 1 for each in nodes))
    assert [len(each.events("node_gone")) for each in nodes] == [1, 1]


@pytest.mark.slow
def test_a_node_that_is_cut_off_is_gone_for_the_others_but_not_they_for_it(etcd, node):
    with Relay(etcd.address) as relay:
        a, b = node("a", "--etcd", relay.address), node("b", *etcd.flags)
        judged(a, 1)
        relay.die_at = 1
        until(lambda: status(b) == (1, {"runs/a": ("valid", ["node_gone"])}))
        assert status(a) == (0, {"runs/a": ("valid", [])})
        relay.die_at = None
        until(lambda: status(b) == (0, {"runs/a": ("valid", [])}))
        assert not a.events("node_gone")
        a.stop()


@pytest.mark.slow
def test_jobs_come_and_go_and_a_killed_one_shows_until_its_run_goes_on(etcd, node, tmp_path):
    (tmp_path / "out").mkdir()
    viewer = node("viewer", *etcd.flags, watch=[])
    script = (
        "import ckptd, os, sys, torch; path = sys.argv[1]; "
        "torch.save({'w': torch.randn(64, 64)}, path); "
        "ckptd.Client(os.environ['CKPTD_SERVER']).wait(path); "
        "sys.argv[2] == 'die' and os.kill(int(open(sys.argv[3]).read()), 9)"
    )

    def job(store, step, end):
        out, pid = tmp_path / "out", tmp_path / "pid"
        command = [*CKPTD, "run", out, "--name", "out", "--store", tmp_path / store, *etcd.flags]
        command += ["--", sys.executable, "-c", script, out / f"step-{step}.pt", end, pid]
        with subprocess.Popen(command) as process:
            pid.write_text(str(process.pid))
        return process.returncode

    assert job("first", 1, "end") == 0
    assert status(viewer) == (0, {}) and len(lasting(etcd)) == 1
    assert job("first", 2, "die") == -9
    until(lambda: status(viewer) == (1, {"out": ("valid", ["node_gone"])}))
    assert job("second", 3, "end") == 0
    assert status(viewer) == (0, {}) and len(viewer.events("node_gone")) == 1
