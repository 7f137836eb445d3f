"""Each node has only its own ranks' files."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint.format_utils as stock
from daemons import until
from directories import contents, deepspeed, per_rank, pretrained
from real_trainers import train
from saves import cut, diverged, flip, save

import ckptd

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def pair(etcd, node):
    return [node(name, *etcd.flags, "--node-local", "--stall-timeout", 6) for name in "ab"]


def spread(pair, leaf, write, tmp_path, nodes=(0, 1), run="a"):
    """Ranks 0 and 1 are the first node's, and the others the second's."""
    shutil.rmtree(whole := tmp_path / "whole" / leaf, ignore_errors=True)
    for file in contents(write(whole)):
        index = int(any(f"rank_{rank}" in file for rank in (2, 3)))
        if index in nodes:
            (target := pair[index].runs / run / leaf / file).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(whole / file, target)
    return whole


def total(pair, metric, **labels):
    return sum(daemon.metric(metric, **labels) or 0 for daemon in pair)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_real_dcp_job_loses_a_node_and_resumes(etcd, node, tmp_path):
    flags = [*etcd.flags, "--node-local", "--replicas", 2]
    ranks, third = [node(f"rank{n}", *flags) for n in (0, 1)], node("third", *flags, watch=[])
    for step in train("dcp", tmp_path / "rankRANK/runs/a", tmp_path, last=3):
        assert third.run("a").becomes(f"step-{step}", "valid").step == step
    assert contents(ranks[1].runs / "a/step-3") == ["__1_0.distcp"]
    stock.dcp_to_torch_save(third.client.fetch("runs/a", tmp_path / "got"), tmp_path / "got.pt")
    assert torch.equal(
        torch.load(tmp_path / "got.pt")["model"]["weight"], torch.load(tmp_path / "weight-3")
    )
    assert (
        total(ranks, "failures_total") == 0
        and total(ranks, "checkpoints_total", status="valid") == 3
    )

    until(lambda: third.metric("under_replicated") == 0)
    lost = next(daemon for daemon in ranks if daemon.metric("checkpoints_total", status="valid"))
    lost.kill()
    shutil.rmtree(lost.store.parent)
    fetched = third.client.fetch("runs/a", tmp_path / "again")
    assert list(train("dcp", tmp_path / "elsewhere", tmp_path, last=4, resume=fetched)) == [4]


@pytest.mark.parametrize(
    "write",
    [
        deepspeed,
        lambda top: per_rank(top, range(4), world_size=4),
        lambda top: per_rank(top, range(4)),
    ],
    ids=["deepspeed", "ranks", "ranks with no world size"],
)
@pytest.mark.slow
def test_the_whole_is_served_only_when_every_share_is_there(etcd, node, run, tmp_path, write):
    pair = [node(name, *etcd.flags, "--node-local") for name in "ab"]
    whole = spread(pair, "step-1", write, tmp_path, nodes=[0])
    pair[1].run("a").becomes("step-1", "partial")
    with pytest.raises(ckptd.NoMatch):
        pair[1].client.load("runs/a")
    shutil.copytree(
        whole,
        pair[1].runs / "a/step-1",
        ignore=lambda _, files: contents(pair[0].runs / "a/step-1"),
    )
    report = pair[1].run("a").becomes("step-1", "valid")
    assert report.version == run.client.wait(shutil.copytree(whole, run / "step-1")).version
    assert contents(pair[0].client.fetch("runs/a", tmp_path / "got")) == contents(whole)
    assert all(
        d.client.wait("runs/a/step-1").status == "valid" and len(d.client.ls()) == 1 for d in pair
    )
    until(lambda: total(pair, "store_mirrors") == 3)  # two pieces and the manifest


def test_a_share_that_never_comes_names_its_rank_and_node_and_a_late_one_mends_it(pair, tmp_path):
    run = pair[0].run("a")
    spread(pair, "step-1", deepspeed, tmp_path)
    run.becomes("step-1", "valid")
    spread(pair, "step-2", lambda top: deepspeed(top, step=2), tmp_path, nodes=[0])
    finding = run.becomes("step-2", "invalid").findings[0]
    assert (
        finding.code == "missing_file"
        and "ranks 2, 3" in finding.message
        and pair[1].grpc in finding.message
    )
    until(lambda: [daemon.metric("latest_checkpoint_valid") for daemon in pair] == [0, 0])
    assert total(pair, "failures_total") == 1
    spread(pair, "step-2", lambda top: deepspeed(top, step=2), tmp_path, nodes=[1])
    run.becomes("step-2", "valid")
    until(lambda: [daemon.metric("latest_checkpoint_valid") for daemon in pair] == [1, 1])


def test_one_ranks_fault_is_counted_once(pair, tmp_path):
    faults = [
        (lambda path: flip(path, 5000), "invalid", "checksum_mismatch"),
        (cut, "invalid", "truncated"),
        (lambda path: save({"optimizer_state_dict": diverged()}, path), "suspect", "non_finite"),
    ]
    for count, (damage, status, code) in enumerate(faults, 1):

        def write(top, damage=damage):
            damage(deepspeed(top) / "zero_pp_rank_3_mp_rank_00_optim_states.pt")
            return top

        run = pair[0].run(code)
        spread(pair, "step-1", write, tmp_path, run=code)
        until(lambda run=run, status=status: status in [report.status for report in run.ls()])
        spread(pair, "step-2", lambda top, n=count: deepspeed(top, step=1 + n), tmp_path, run=code)
        run.becomes("step-2", "valid")
        assert total(pair, "failures_total", run=run.name, reason=code) == 1
        assert total(pair, "failures_total") == count


@pytest.mark.parametrize("leaf", [pytest.param("step-1", marks=pytest.mark.slow), "last"])
def test_shares_of_two_saves_to_one_name_are_never_joined(pair, tmp_path, leaf):
    def write(seed):
        def ranks(top):
            for rank in range(4):
                save({"w": torch.full((9,), seed), "world_size": 4}, top / f"rank_{rank}.pt")
            return top

        return ranks

    def seeds():
        return {part["w"][0].item() for part in pair[0].client.load("runs/a").values()}

    run = pair[0].run("a")
    spread(pair, leaf, write(1.0), tmp_path)
    run.becomes(leaf, "valid")
    for index in (0, 1):  # each of these saves reaches only one node
        spread(pair, leaf, write(2.0 + index), tmp_path, nodes=[index])
        until(lambda index=index: total(pair, "failures_total") == index + 1)
        assert seeds() == {1}
    spread(pair, leaf, write(4.0), tmp_path)
    run.becomes(leaf, "valid")
    assert seeds() == {4} and total(pair, "checkpoints_total", status="valid") == 2


@pytest.mark.slow
def test_shares_wait_for_etcd_and_are_offered_again_when_a_store_is_lost(etcd, node, tmp_path):
    flags = [*etcd.flags, "--node-local", "--keep-last", 1]
    pair = [node(name, *flags) for name in "ab"]
    etcd.kill()
    for step in range(1, 5):
        spread(pair, f"step-{step}", lambda top, step=step: deepspeed(top, step=step), tmp_path)
        until(lambda step=step: total(pair, "checkpoints_total", status="partial") == 2 * step)
    etcd.start()
    until(lambda: total(pair, "checkpoints_total", status="valid") == 4)
    until(lambda: total(pair, "store_mirrors") == 3)  # two pieces and the manifest

    index = next(n for n in (0, 1) if pair[n].metric("store_mirrors") == 2)
    pair[index].stop()
    shutil.rmtree(pair[index].store)
    pair[index] = node("ab"[index], *flags)
    until(
        lambda: total(pair, "store_mirrors") == 3 and pair[index].run("a").mirrored() == ["step-4"]
    )
    assert len(pair[0].client.load("runs/a")) == 5
    assert total(pair, "failures_total") == 0


def test_a_share_that_is_deleted_before_the_rest_comes_is_skipped(pair, tmp_path):
    for name in "ab":
        spread(pair, "step-1", deepspeed, tmp_path, nodes=[0], run=name)
    for name in "ab":
        pair[0].run(name).becomes("step-1", "partial")
    (pair[0].runs / "a/step-1").rename(tmp_path / "trash")
    slow = pair[0].runs / "b/step-1"  # it is listed when some of its files have gone
    (slow / contents(slow)[0]).unlink()
    pair[0].run("b").becomes("step-1", "writing")
    shutil.rmtree(slow)
    until(lambda: all(total(pair, "skipped_total", run=f"runs/{name}") == 1 for name in "ab"))
    assert total(pair, "failures_total") == 0


@pytest.mark.slow
def test_a_share_that_found_no_room_is_mirrored_and_joined_once_there_is_some(etcd, node, tmp_path):
    flags = [*etcd.flags, "--node-local"]
    pair = [node("a", *flags), node("b", *flags, "--min-free", 1 << 60)]
    spread(pair, "step-1", deepspeed, tmp_path)
    until(lambda: pair[1].events("verdict") and pair[1].metric("mirror_failures_total"))
    pair[1].stop()
    pair[1] = node("b", *flags)
    pair[0].run("a").becomes("step-1", "valid")
    assert total(pair, "failures_total") == 0


@pytest.mark.slow
def test_a_slow_rank_is_not_a_missing_one(etcd, node, tmp_path):
    flags = [*etcd.flags, "--node-local", "--stall-timeout"]
    pair = [node("a", *flags, 0.5), node("b", *flags, 300)]
    (slow := pair[1].runs / "a/step-1").mkdir(parents=True)
    (slow / "zero_pp_rank_2_mp_rank_00_optim_states.pt").write_bytes(b"PK\3\4")
    until(lambda: "/writing/" in etcd.control("get", "--prefix", "/ckptd").stdout)
    spread(pair, "step-1", deepspeed, tmp_path, nodes=[0])
    for step in range(2, 6):  # each takes `settle`, so they outlast the first node's patience
        pretrained(pair[0].runs / f"b/step-{step}", step)
        pair[0].run("b").becomes(f"step-{step}", "valid")
    spread(pair, "step-1", deepspeed, tmp_path, nodes=[1])
    pair[0].run("a").becomes("step-1", "valid")
    assert total(pair, "failures_total") == 0


def test_a_share_from_before_a_restart_is_a_mixed_save_until_it_is_saved_again(etcd, node):
    def write(rank, attempt):
        value = {"w": torch.full((9,), attempt), "world_size": 2}
        return save(value, pair[rank].runs / f"a/step-1/rank_{rank}.pt")

    pair = [node(name, *etcd.flags, "--node-local", "--stall-timeout", 2) for name in "ab"]
    os.utime(write(0, 1.0), (86400, 86400))
    write(1, 2.0)
    found = until(
        lambda: [f for r in pair[1].client.ls() for f in r.findings if f.code == "mixed_save"]
    )
    assert f"rank_0.pt on {pair[0].grpc} at 1970-01-02 00:00:00 UTC" in found[0].message
    assert f"rank_1.pt on {pair[1].grpc}" in found[0].message
    with pytest.raises(ckptd.CkptdError):
        pair[0].client.load("runs/a")
    write(0, 3.0), write(1, 3.0)
    pair[0].run("a").becomes("step-1", "valid")
    assert {part["w"][0].item() for part in pair[0].client.load("runs/a").values()} == {3}
