"""What is kept, and what outlasts a crash."""

import os
import shutil

import grpc
import pytest
import torch
from daemons import cli, until
from loaders import assert_same
from saves import codes, cut, diverged, save, weights

import ckptd
from ckptd.v1.ckptd_pb2 import ResolveRequest
from ckptd.v1.ckptd_pb2_grpc import CheckpointsStub


def test_keep_last_counts_valid_saves_in_each_series(serve, runs):
    run = serve("--keep-last", 2).run("a")
    run.client.wait(save(weights(), run / "best.pt"))
    for step in range(1, 5):
        run.client.wait(save(weights(step), run / f"step-{step}.pt"))
    until(lambda: run.mirrored() == ["step-4.pt", "step-3.pt", "best.pt"])
    until(lambda: len(list((run.daemon.store / "mirrors").iterdir())) == 3)


def test_the_last_good_save_outlives_its_source_and_any_number_of_bad_ones(serve, runs, tmp_path):
    run = serve("--keep-last", 1).run("a")
    run.client.wait(save(weights(), run / "step-0.pt"))
    for step in range(1, 6):
        assert run.client.wait(save(diverged(step), run / f"step-{step}.pt")).status == "suspect"
        (run / f"step-{step - 1}.pt").unlink()
    until(lambda: run.mirrored() == ["step-5.pt", "step-0.pt"])
    run.daemon.kill()

    run = serve("--keep-last", 1).run("a")
    assert run.metric("latest_checkpoint_valid") == 0 and run.metric("checkpoints_total") == 0
    assert run.metric("last_valid_timestamp_seconds") == run.newest("step-0.pt").saved_at
    assert_same(torch.load(run.client.fetch(run.name, tmp_path / "got")), weights())


def test_a_version_that_was_just_read_is_kept_across_a_restart(serve, runs):
    run = serve("--keep-last", 1).run("a")
    run.client.wait(save(weights(), run / "step-1.pt"))
    with grpc.insecure_channel(run.daemon.grpc) as channel:  # it does not say when it is done
        list(CheckpointsStub(channel).Resolve(ResolveRequest(ref=run.name)))
    run.daemon.stop()
    run = serve("--keep-last", 1).run("a")
    for step in (2, 3):
        run.client.wait(save(weights(step), run / f"step-{step}.pt"))
    until(lambda: run.mirrored() == ["step-3.pt", "step-1.pt"])


def test_a_mirror_that_is_gone_is_made_again_on_demand(run, tmp_path):
    reports = [run.client.wait(save(weights(n), run / f"step-{n}.pt")) for n in range(100, 104)]
    until(lambda: "step-100.pt" not in run.mirrored())
    shutil.rmtree(run.daemon.store / "mirrors" / reports[-1].version)
    for step in (100, 103):
        fetched = run.client.fetch(f"{run.name}/step-{step}.pt", tmp_path / "got")
        assert_same(torch.load(fetched), weights(step))
    assert run.metric("checkpoints_total", status="valid") == 4


def test_two_runs_can_share_a_mirror(run, tmp_path):
    versions = {run.client.wait(save(weights(77), run / f"{d}/0.pt")).version for d in "ab"}
    for step in range(1, 5):
        run.client.wait(save(weights(step), run / f"a/{step}.pt"))
    (run / "b/0.pt").unlink()
    until(lambda: "a/1.pt" not in run.mirrored())
    assert len(versions) == 1
    assert_same(torch.load(run.client.fetch(f"{run.name}/b", tmp_path / "got")), weights(77))


def test_a_mirror_is_a_plain_read_only_file(run):
    report = run.client.wait(save(weights(), run / "a.pt", device="cuda:0"))
    mirror = run.daemon.store / "mirrors" / report.version / "files/a.pt"
    assert_same(torch.load(mirror), weights())
    assert not mirror.stat().st_mode & 0o222


@pytest.mark.parametrize(
    ("flags", "options"),
    [(["--min-free", "1000TB"], {}), ([], {"prefix": ["prlimit", "--fsize=200000"]})],
    ids=["min-free", "write fails"],
)
def test_verdicts_go_on_when_the_store_is_full(serve, runs, tmp_path, flags, options):
    with serve() as roomy:
        roomy.client.wait(save(weights(), runs / "a/step-1.pt"))
    run = serve(*flags, **options).run("a")
    report = run.client.wait(save(weights(rows=2000), run / "step-2.pt"))
    assert (report.status, report.mirrored) == ("valid", False) and "load_skipped" in codes(report)
    assert run.metric("mirror_failures_total") == 1
    assert run.client.wait(cut(save(weights(), run / "step-3.pt"))).status == "invalid"
    assert_same(torch.load(run.client.fetch(run.name, tmp_path / "got")), weights())
    with pytest.raises(ckptd.CkptdError, match="has no mirror"):
        run.client.fetch("runs/a/step-2.pt", tmp_path / "got")


def test_a_damaged_verdict_file_costs_neither_the_daemon_nor_the_mirror(serve, runs):
    with serve() as daemon:
        report = daemon.client.wait(save(weights(), runs / "a/step-1.pt"))
    (verdict,) = (daemon.store / "verdicts").iterdir()
    verdict.write_text('{"report": 1}')
    (runs / "a/step-1.pt").unlink()
    assert any("damaged verdict" in line["message"] for line in serve().log())
    assert (daemon.store / "mirrors" / report.version / "files/step-1.pt").exists()


def refusal(runs, store):
    result = cli("serve", runs, "--store", store, "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    return result.stderr


def test_a_store_has_one_owner(run):
    assert "in use by another ckptd" in refusal(run.daemon.runs, run.daemon.store)


def test_a_store_is_refused_inside_a_watched_directory(runs, tmp_path):
    (tmp_path / "link").symlink_to(runs)
    assert "inside the watched directory" in refusal(runs, tmp_path / "link/store")
    assert os.listdir(runs) == []


@pytest.mark.parametrize(
    ("file", "why"), [("format", "has format '99'"), ("staging/mine", "not a ckptd store")]
)
def test_a_directory_that_is_not_this_kind_of_store_is_left_alone(runs, tmp_path, file, why):
    (path := tmp_path / "store" / file).parent.mkdir(parents=True)
    path.write_text("99\n")
    assert why in refusal(runs, tmp_path / "store")
    assert path.read_text() == "99\n"


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root needs setpriv")
def test_an_unreadable_save_is_counted_once_and_tried_again(serve, runs):
    no_override = (
        ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    )
    run = serve(prefix=no_override).run("a")
    (path := save(weights(), run / "a.tmp")).chmod(0)
    path = path.rename(run / "step-1.pt")
    assert codes(run.becomes("step-1.pt", "unreadable")) == {"io_error"}
    assert run.client.wait(path).status == "unreadable"
    assert run.metric("latest_checkpoint_valid") == 0
    path.chmod(0o600)
    run.becomes("step-1.pt", "valid")
    assert run.failures() == {"io_error": 1} and len(run.ls()) == 1
