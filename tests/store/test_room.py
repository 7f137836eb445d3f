"""The store's cap, its shared files, `du` and `forget`."""

import asyncio
import contextlib
import errno
import json
import shutil
import subprocess

import grpc
import pytest
from daemons import cli, until
from directories import age
from loaders import assert_same
from saves import cut, diverged, save, weights

import ckptd
from ckptd.series.order import Rank
from ckptd.store.disk import Disk
from ckptd.store.forgotten import Forgotten
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.store.retention import Policy
from ckptd.types.event import Event
from ckptd.types.stamp import Stamp
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc


def judged(run, step, leaf="step-{}.pt"):
    state = {"model": weights(step), "step": step, "run": run.name}
    return run.client.wait(save(state, run / leaf.format(step)))


def test_under_the_cap_finished_runs_give_way_and_only_copies_stay(serve, runs):
    for trial in range(4):
        age(save(weights(trial), runs / f"sweep/{trial}x/last.pt"), 86400 * (9 - trial))
    daemon = serve("--max-store-size", "170KB")  # four saves
    sweep, live = daemon.run("sweep"), daemon.run("live")
    until(lambda: len(sweep.mirrored()) == 4)
    (sweep / "0x/last.pt").unlink()
    until(lambda: not sweep.newest("0x").source_exists)
    for step, left in [(1, ["3x", "2x", "0x"]), (2, ["3x", "0x"]), (3, ["0x"]), (4, ["0x"])]:
        judged(live, step)
        assert sweep.mirrored() == [f"{trial}/last.pt" for trial in left]
        live.client.load(live.name)  # a reader that has finished holds nothing back
        assert daemon.metric("store_bytes") <= 170_000
    assert_same(dict(daemon.client.load("runs/sweep/1x")), weights(1))

    with grpc.insecure_channel(daemon.grpc) as channel:  # one that does not say so does
        for step in range(5, 10):
            request = pb.ResolveRequest(ref=judged(live, step).name)
            list(ckptd_pb2_grpc.CheckpointsStub(channel).Resolve(request))
    assert len(live.mirrored()) == 5 and daemon.metric("store_over_cap_bytes") > 0
    kept = {m.name: m.reasons for run in daemon.client.runs() for m in run.mirrors}
    assert "only copy" in kept["runs/sweep/0x/last.pt"]
    assert kept["runs/live/step-5.pt"] == ["being read"]


@pytest.mark.parametrize("limit", ["cap", pytest.param("disk", marks=pytest.mark.slow)])
def test_only_a_good_save_pushes_out_an_only_copy(serve, runs, tmp_path, limit):
    flags, prefix = ["--max-store-size", "2.5MB"], []
    if limit == "disk":
        (store := tmp_path / "store").mkdir()
        mount = f'mount -t tmpfs -o size=3m none {store} && exec "$@"'
        flags, prefix = [], ["unshare", "-rm", "sh", "-c", mount, "-"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode:
            pytest.skip("no file system can be mounted here")
    run = serve(*flags, prefix=prefix).run("a")

    def status_of(step, damage=lambda path: path, **more):
        path = damage(save(weights(step, rows=2000) | more, run / "new.tmp"))
        report = run.client.wait(path := path.rename(run / f"step-{step}.pt"))
        path.unlink()
        until(lambda: not run.newest(path.name).source_exists)
        return report.status

    assert status_of(1) == status_of(2) == "valid"
    assert status_of(3, lambda path: cut(path, 0.99)) == "invalid"
    assert status_of(4, **{"fc.bias": weights(rows=2000)["fc.bias"] * float("nan")}) == "suspect"
    until(lambda: run.mirrored() == ["step-2.pt", "step-1.pt"])
    assert status_of(5) == "valid"
    until(lambda: run.mirrored() == ["step-5.pt", "step-2.pt"])


def test_identical_files_are_stored_once_unless_one_has_rotted(run):
    first = judged(run, 1)
    for name in ("best.pt", "last.pt"):
        run.client.wait(shutil.copy(run / "step-1.pt", run / name))
    (row,) = json.loads(cli("du", run.name, "--json", "--server", run.daemon.grpc).stdout)
    assert [(m["bytes"], m["own_bytes"]) for m in row["mirrors"]] == [(row["bytes"], 0)] * 3
    assert run.daemon.rot(first).stat().st_nlink == 3
    copy = run.client.wait(shutil.copy(run / "step-1.pt", run / "final.pt"))
    mirror = run.daemon.store / "mirrors" / copy.version / "files/final.pt"
    assert mirror.stat().st_nlink == 1 and mirror.read_bytes() == (run / "final.pt").read_bytes()
    assert all(report.mirrored for report, _ in run.client.scrub(run.name))
    assert not any(problem for _, problem in run.client.scrub(run.name))


def test_ls_by_run_and_of_what_needs_attention(run):
    run.client.wait(save(diverged(), run / "a/step-1.pt"))
    judged(run, 2, "a/step-{}.pt"), judged(run, 1, "b/step-{}.pt")
    run.client.wait(save({"model": diverged()}, run / "b/step-2.pt"))

    def ls(*flags):
        return cli("ls", run.name, *flags, "--server", run.daemon.grpc).stdout

    rows = [line.split()[:4] for line in ls("--runs").splitlines()[1:]]
    assert rows == [
        [f"{run.name}/a", "valid", "2", "step-2.pt"],
        [f"{run.name}/b", "suspect", "2", "step-1.pt"],
    ]
    assert [row["name"] for row in json.loads(ls("--bad", "--json"))] == [f"{run.name}/b/step-2.pt"]


def test_what_is_forgotten_stays_so_until_it_is_saved_again(serve, runs):
    age(save({"model": weights()}, runs / "a/step-0.pt"), 60)
    save({"model": weights(1)}, runs / "a/step-1.pt")
    with serve() as daemon:
        run, server = daemon.run("a"), ["--server", daemon.grpc]
        run.client.tag(judged(run, 2).name, "prod")
        bad = run.client.wait(save({"model": diverged()}, run / "step-3.pt"))
        assert run.client.forget(f"{run.name}@{bad.version}") == [bad]
        assert run.metric("alarm") == 0
        with pytest.raises(ckptd.CkptdError, match="tagged prod"):
            run.client.forget(run.name)
        asked = cli("forget", run.name, "--force", *server, input="n\n")
        assert asked.returncode == 1 and "step-2.pt" in asked.stdout and run.mirrored()
        assert cli("forget", run.name, "--force", "--yes", *server).returncode == 0
        assert run.ls() == [] and not list(daemon.store.glob("mirrors/*"))
        assert run.metric("alarm") is run.metric("checkpoints_total") is None
    assert len(list((runs / "a").iterdir())) == 4

    daemon = serve("--forget-after", 0.4)
    run, gone, tagged = (daemon.run(name) for name in ("a", "gone", "tagged"))
    assert run.ls() == [] and daemon.metric("backlog") == daemon.metric("writing") == 0
    run.client.wait(save({"model": weights(5)}, run / "step-1.pt"))
    (run / "step-1.pt").unlink()
    run.client.tag(judged(tagged, 1).name, "prod")
    judged(gone, 1)
    for each in (tagged, gone):
        shutil.rmtree(each.path)
    until(lambda: gone.ls() == [] and daemon.client.log("runs/gone"))
    assert run.mirrored() == tagged.mirrored() == ["step-1.pt"]
    assert [event.by for event in daemon.client.log("runs/gone")] == ["--forget-after"]


def test_a_run_stays_forgotten_when_its_mount_goes_and_returns(serve, runs, tmp_path):
    for name in ("a", "kept"):
        (runs / name).mkdir()
    with serve() as daemon:
        run, kept = daemon.run("a"), daemon.run("kept")
        judged(run, 1), judged(kept, 1)
        run.client.forget(run.name)
        away = runs.rename(tmp_path / "away")
        until(lambda: not kept.newest("step-1.pt").source_exists)
    shutil.copytree(away, runs)  # with other inodes, as FUSE and SMB give
    daemon = serve()
    assert daemon.run("a").ls() == [] and daemon.run("kept").ls()
    assert judged(daemon.run("a"), 1).status == "valid"


def test_forgetting_works_on_a_disk_that_is_full(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def forget(disk):
        ledger = Ledger(disk, Policy(), None)
        await ledger.publish(record, None)
        with monkeypatch.context() as full:
            full.setattr(disk, "put", refuse)
            await ledger.forget([record], (), Event(at=1, action="forget", name=record.name))
        assert record not in ledger.catalog and not list(tmp_path.glob("verdicts/*"))
        await ledger.tidy()

    report = ckptd.Report(status=ckptd.Status.VALID, version="1")
    record = Record(report, Rank(1, (), 1, "a/1.pt"), Stamp(1, 1, 1, 1), "", False)
    with contextlib.closing(Disk(tmp_path)) as disk:
        asyncio.run(forget(disk))
        assert Forgotten(disk).has("a", record.name, record.stamp.identity)


def test_forget_refuses_a_prefix_of_several_versions(run):
    seen, steps = set(), iter(range(17))
    while (digit := judged(run, next(steps)).version[0]) not in seen:
        seen.add(digit)
    with pytest.raises(ckptd.AmbiguousRef):
        run.client.forget(f"{run.name}@{digit}")
