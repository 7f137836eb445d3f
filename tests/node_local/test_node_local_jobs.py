"""`ckptd run --node-local` on each of several nodes."""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from daemons import until
from directories import contents, distributed, per_rank
from jobs import Job, arguments_of, plan_for
from saves import cut, diverged, save, weights

import ckptd
from ckptd.client import rank_files
from ckptd.client.client import Client
from ckptd.cluster.etcd import EtcdSettings
from ckptd.job import agreement
from ckptd.job.attempts import Attempts
from ckptd.resume.known import KnownToDaemon
from ckptd.store.set_aside import read_set_aside
from ckptd.types.errors import CkptdError
from ckptd.verify.offline import Checker


class Member:
    """A node's part of a job, beside a daemon of the test's and with no command."""

    def __init__(self, daemon, etcd):
        self.daemon, self.notes = daemon, []
        settings = EtcdSettings.load(etcd.address, "/ckptd", None, None, None, None)
        plan = plan_for(daemon.runs, daemon.store)
        self.plan = replace(plan, is_node_local=True, has_peers=True, etcd=settings)

    def resume(self, job="7", **changes):
        plan, client = replace(self.plan, job=job, **changes), self.daemon.client
        attempts = Attempts(plan, lambda: Client(self.daemon.grpc), Checker(), self.notes.append)

        def known():
            attempts.resume.agreement.await_nodes(client)
            return [KnownToDaemon(client, plan.directory, is_directory=True, to_resume=True)]

        with contextlib.closing(attempts.turns):
            return attempts.begin(attempts.next(), known).resumed_from


@pytest.fixture
def member(etcd, node):
    flags = [*etcd.flags, "--node-local", "--stall-timeout", 3]
    return lambda name, *more: Member(node(name, *flags, *more), etcd)


def spread(pair, step, tmp_path):
    whole = per_rank(tmp_path / f"whole/step-{step}", range(2), step, world_size=2)
    for rank, each in enumerate(pair):
        (share := each.daemon.runs / whole.name).mkdir()
        shutil.copyfile(whole / f"rank_{rank}.pt", share / f"rank_{rank}.pt")
        each.daemon.client.wait(share)
    for each in pair:
        until(lambda ls=each.daemon.client.ls: ls(f"runs/{whole.name}")[0].status == "valid")


def test_nodes_resume_from_one_save_each_with_its_own_share(member, tmp_path):
    pair = a, b = member("a"), member("b")
    assert a.resume() is b.resume() is None
    spread(pair, 1, tmp_path)
    share = b.daemon.runs / "step-1/rank_1.pt"
    before = share.read_bytes()
    cut(share)
    assert a.resume() == str(a.daemon.runs / "step-1")
    assert not a.notes and contents(a.daemon.runs / "step-1") == ["rank_0.pt"]
    assert b.resume() == str(share.parent)
    assert contents(share.parent) == [share.name] and share.read_bytes() == before


def test_a_node_follows_the_first_to_choose(member, tmp_path):
    pair = a, b = member("a"), member("b")
    spread(pair, 1, tmp_path)
    spread(pair, 2, tmp_path)
    assert a.resume(start="1").endswith("/step-1")
    assert b.resume().endswith("/step-1") and "Another node" in str(b.notes)
    assert [os.listdir(each.daemon.runs) for each in pair] == [["step-1"]] * 2


def test_from_goes_back_to_shares_that_have_no_mirror_left(member, tmp_path):
    pair = a, _ = member("a", "--keep-last", 1), member("b", "--keep-last", 1)
    for step in (1, 2):
        spread(pair, step, tmp_path)
    until(lambda: not a.daemon.client.ls("runs/step-1")[0].mirrored)
    for each in pair:
        assert each.resume(start="1") == str(each.daemon.runs / "step-1")


def test_shares_of_a_rejected_or_unfinished_save_are_set_aside(member, tmp_path):
    pair = a, b = member("a"), member("b")
    spread(pair, 1, tmp_path)
    spread(pair, 2, tmp_path)
    a.daemon.client.reject("runs/step-2")
    until(lambda: b.daemon.client.ls("runs/step-2")[0].rejected)
    per_rank(a.daemon.runs / "step-3", [0], world_size=2)
    for each in pair:
        assert each.resume() == str(each.daemon.runs / "step-1")
        assert os.listdir(each.daemon.runs) == ["step-1"]


@pytest.mark.parametrize("name", ["step-1", "last"])
def test_each_node_gets_the_whole_where_its_share_is_not_enough(member, tmp_path, name):
    pair = member("a"), member("b")
    whole = distributed(tmp_path / "whole")
    for each, files in zip(pair, (["__0_0.distcp", ".metadata"], ["__0_1.distcp"]), strict=True):
        (share := each.daemon.runs / name).mkdir()
        for file in files:
            shutil.copyfile(whole / file, share / file)
    for each in pair:
        until(lambda ls=each.daemon.client.ls: [r.status for r in ls()] == ["valid"])
    for job in "78":
        for each in pair:
            path = Path(each.resume(job))
            assert contents(path) == contents(whole) and ckptd.check(path).status == "valid"
            assert (path.parent == each.daemon.runs) == (name != "last")
            each.daemon.client.wait(each.daemon.runs / name)
    for each in pair:
        assert len(read_set_aside(each.daemon.store)) == (name != "last")
        assert [report.status for report in each.daemon.client.ls()] == ["valid"]


def test_a_node_does_not_choose_while_another_is_missing(member, etcd, tmp_path, monkeypatch):
    pair = a, b = member("a"), member("b")
    assert a.resume() is b.resume() is None
    spread(pair, 1, tmp_path)
    for each in pair:
        each.daemon.stop()
    monkeypatch.setattr(agreement, "NODES_SECONDS", 0.1)
    new = member("new")
    for is_fresh in (False, True):  # which holds no longer, though only etcd knows that
        with pytest.raises(CkptdError, match="Only 1 of the 2 nodes"):
            new.resume(is_fresh=is_fresh)
    assert new.resume("8", is_fresh=True) is None


@pytest.mark.slow
def test_a_share_that_is_put_back_raises_no_alarm(member, tmp_path):
    pair = a, b = member("a"), member("b")
    spread(pair, 1, tmp_path)
    cut((share := b.daemon.runs / "step-1") / "rank_1.pt")
    assert b.daemon.client.wait(share).status == "invalid"
    a.resume(), b.resume()
    assert b.daemon.client.wait(share).status == "partial"
    with pytest.raises(AssertionError):  # over twice the time for which other shares are awaited
        until(lambda: any("missing_file" in str(each.daemon.log()) for each in pair), 8)
    assert b.resume() == str(share) and a.resume().endswith("runs/step-1")


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ("rank_0.pt rank_1.pt", "rank_2.pt", True),
        ("rank_1.pt config.json", "rank_0.pt", True),
        ("rank_1.pt", "rank_0.pt config.json", False),
        ("__1_0.distcp .metadata", "__0_0.distcp", False),
        ("mp_rank_01/model_optim_rng.pt", "mp_rank_00/model_optim_rng.pt", False),
        ("model-00002-of-00002.safetensors", "model-00001-of-00002.safetensors", False),
    ],
)
def test_a_share_is_enough_only_if_its_ranks_read_nothing_else(own, others, expected):
    assert rank_files.is_enough(f"{own} {others}".split(), own.split()) is expected


TRAINS = """
say(latest and sorted(os.listdir(latest)))
hold()
if not latest:
    shutil.copytree("made", "out/step-1", copy_function=shutil.copyfile)
    hold()
"""


@pytest.mark.slow
def test_stop_on_bad_waits_for_the_verdict_on_the_last_whole(etcd, tmp_path):
    flags = [*etcd.flags, "--node-local", "--job", 7, "--stop-on-bad"]
    script = (
        'say("up"), hold(), shutil.copytree("made", "out/step-1", copy_function=shutil.copyfile)'
    )
    with contextlib.ExitStack() as stack:
        jobs = []
        for rank, model in enumerate((weights(), diverged())):
            save({"model": model, "world_size": 2}, tmp_path / f"{rank}/made/rank_{rank}.pt")
            command = arguments_of("out", script, *flags)
            jobs.append(stack.enter_context(Job(tmp_path / str(rank), command)))
        for job in jobs:
            job.says("up")
        for job in jobs:
            job.release()
        assert [job.status() for job in jobs] == [1, 1]


@pytest.mark.slow
def test_a_node_with_a_new_disk_waits_for_the_others_and_all_get_the_whole(etcd, tmp_path):
    flags = [*etcd.flags, "--node-local", "--job", 7, "--replicas", 2, "--settle", 0.2]
    with contextlib.ExitStack() as stack:

        def start(name):
            command = arguments_of("out", TRAINS, *flags)
            return stack.enter_context(Job(tmp_path / name, command))

        for rank, name in enumerate("ab"):
            per_rank(tmp_path / name / "made", [rank], world_size=2)
        jobs = [start("a"), start("b")]
        for job in jobs:
            job.says("None")
        for job in jobs:
            job.release()
        server = next(tmp_path.glob("a/out.ckptd/hosts/*/job.server")).read_text().split()[1]
        with Client(server) as client:
            until(lambda: [(r.status, r.job) for r in client.ls()] == [("valid", "7")])
        for job in jobs:
            job.release()
        assert [job.status() for job in jobs] == [0, 0]

        for name in ("out", "out.ckptd"):
            shutil.rmtree(tmp_path / "b" / name)
        first = start("b")
        until(lambda: "Waiting for the job's other nodes" in first.errors())
        for job in (first, start("a")):
            job.says("['rank_0.pt', 'rank_1.pt']")
