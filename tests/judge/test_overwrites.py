"""A save that never holds still for long enough to be checked."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from daemons import Daemon, until
from saves import cut, overwrite, save, weights

SOON = ("--scan-interval", 0.1, "--stall-timeout", 1)
POLLING = (*SOON, "--poll", "--settle", 60)


@pytest.fixture(scope="module")
def polling(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("polling"), *POLLING) as daemon:
        yield daemon


def keep_saving(run, write):
    """Returns the alarm."""
    steps = iter(range(10**6))

    def saved_and_flagged():
        write(next(steps))
        return next((report for report in run.ls() if report.status == "unreadable"), None)

    return until(saved_and_flagged)


@pytest.mark.parametrize("how", ["in place", "growing", "renamed", "directory"])
def test_a_save_that_is_overwritten_before_each_check_is_an_alarm(polling, tmp_path, how):
    run, leaf = polling.run(how), "last" if how == "directory" else "last.pt"
    save(weights(), run / ("last/optimizer.pt" if how == "directory" else leaf))

    def write(step):
        state = weights(step) | {"losses": [0.5] * (50 * step * (how == "growing"))}
        new = save(state, tmp_path / "new")
        if how in ("in place", "growing"):  # no look finds it shorter than it was
            overwrite(run / leaf, 0, new.read_bytes())
        else:
            new.rename(run / ("last/model.pt" if how == "directory" else leaf))

    (cause,) = keep_saving(run, write).findings
    assert cause.code == "overwritten" and run.metric("alarm", status="unreadable") == 1
    assert run.client.wait(run / leaf).status == "valid"
    assert run.metric("alarm") == 0 and [report.status for report in run.ls()] == ["valid"]


def test_so_is_one_whose_check_takes_too_long(serve, runs):
    run = serve(*SOON, "--max-read-rate", "100KB").run("a")
    alarm = keep_saving(run, lambda step: save(weights(step, rows=400), run / "last.pt"))
    assert [item.code for item in alarm.findings] == ["overwritten"]


def test_a_name_that_each_save_is_renamed_from_is_none(polling):
    run = polling.run("staged")
    for step in range(1, 13):
        new = save(weights(step), run / "new.pt")
        until(lambda: any(report.name.endswith("/new.pt") for report in run.ls()))
        assert run.client.wait(new.rename(run / f"step-{step}.pt")).status == "valid"
    assert run.metric("alarm") == 0 and {report.status for report in run.ls()} == {"valid"}


def test_a_slow_save_is_none(polling, tmp_path):
    run, data = polling.run("slow"), save(weights(), tmp_path / "whole").read_bytes()
    run.path.mkdir(parents=True)
    for leaf in ("appended.pt", "sized.pt"):
        (run / leaf).touch()
    os.truncate(run / "sized.pt", len(data))
    for offset in range(0, len(data), 800):
        for leaf in ("appended.pt", "sized.pt"):
            overwrite(run / leaf, offset, data[offset : offset + 800])
        time.sleep(0.1)
    assert {report.status for report in run.ls()} == {"writing"}


def pass_by(run, step, leaf="step-{}.pt"):
    """Make a save, and return its path once the daemon has seen it."""
    path = save(weights(step), run / leaf.format(step))
    until(lambda: any(f"-{step}." in f"{report.name.replace('/', '.')}." for report in run.ls()))
    return path


@pytest.mark.parametrize("leaf", ["step-{}.pt", "step-{}/model.pt"])
def test_saves_that_are_deleted_before_each_check_are_an_alarm(polling, leaf):
    run = polling.run("deleted" + "_directories" * ("/" in leaf))
    assert run.client.wait(pass_by(run, 9999, leaf)).status == "valid"

    def write(step):
        path = pass_by(run, step, leaf)
        shutil.rmtree(path.parent) if "/" in leaf else path.unlink()

    (cause,) = keep_saving(run, write).findings
    assert "deleted before it could be checked" in cause.message and "keep more" in cause.hint
    last = pass_by(run, 10000, leaf)
    assert run.metric("alarm", status="unreadable") == 1
    assert run.client.wait(last).status == "valid" and run.metric("alarm") == 0


def test_so_are_those_that_each_get_the_inode_of_the_one_before(polling):
    path = pass_by(run := polling.run("inode"), 9999)

    def write(step):
        nonlocal path
        data = save(weights(step), run / "next.tmp").read_bytes()
        overwrite(path := path.rename(run / f"step-{step}.pt"), 0, data)
        time.sleep(0.15)

    assert "deleted before" in keep_saving(run, write).findings[0].message


@pytest.mark.parametrize("how", ["rotated", "copied", "moved"])
def test_rotation_and_files_on_the_way_to_a_save_are_none(polling, how):
    run = polling.run(how)
    for step in range(1, 9):
        path = pass_by(run, step, "staged/step-{}.pt" if how == "moved" else "step-{}.pt")
        if how == "copied":
            run.client.wait(shutil.copy(path, run / "last.pt"))
        elif how == "moved":
            run.client.wait(path.rename(run / "last.pt"))
        elif step % 4 == 0:
            run.client.wait(path)
        path.unlink(missing_ok=True)
        time.sleep(0.15)
    assert polling.metric("skipped_total", run=run.name + "/staged" * (how == "moved")) >= 5
    assert not any(
        run.name in line["message"] for line in polling.log() if line["level"] == "error"
    )


def burst(run, tmp_path):
    """Have six ranks hand over a file each, and delete those once the daemon has seen them."""
    skipped, folder = run.metric("skipped_total") or 0, Path(tempfile.mkdtemp(dir=tmp_path))
    made = [save(weights(), folder / str(rank)) for rank in range(6)]
    shares = [run / f"predictions-{rank}.pt" for rank in range(6)]
    now_ns = time.time_ns()
    for rank, path in enumerate(made):  # a millisecond apart, however busy the machine is
        os.utime(path, ns=(now_ns - rank * 10**6,) * 2)
        os.link(path, shares[rank])  # so that no inode is used twice
    until(lambda: sum(report.status == "writing" for report in run.ls()) == 6)
    for path in shares:
        path.unlink()
    (run / f"{folder.name}.log").touch()  # or two scans may find it the same, and list nothing
    until(lambda: (run.metric("skipped_total") or 0) >= skipped + 6)
    time.sleep(0.1)
    return run.metric("alarm")


def test_nor_are_the_scratch_files_of_a_run_whose_saves_are_checked(serve, runs, tmp_path):
    run = serve(*POLLING).run("a")
    run.path.mkdir()
    assert not any(burst(run, tmp_path) for _ in range(2))
    assert run.client.wait(save(weights(rows=400), run / "step-1.pt")).status == "valid"
    cut_short = cut(save(weights(2, rows=400), run / "step-2.pt"), 0.01)
    assert run.client.wait(cut_short).status == "invalid"
    cut_short.unlink()
    run.daemon.stop()
    run = serve(*POLLING).run("a")
    assert not any(burst(run, tmp_path) for _ in range(8))


def test_a_runs_first_save_ends_the_alarm_on_its_scratch_after_a_restart_too(serve, runs, tmp_path):
    run = serve(*POLLING).run("a")
    run.path.mkdir()
    (run / "data.pth").write_text("import os\n" * 20_000)  # it is large, but no save
    assert run.client.wait(run / "data.pth").status == "unsupported"
    until(lambda: burst(run, tmp_path))
    run.daemon.stop()
    run = serve(*POLLING).run("a")
    run.client.wait(save(weights(), run / "small.pt"))
    assert run.metric("alarm") == 1
    run.client.wait(save(weights(rows=400), run / "last.pt"))
    assert run.metric("alarm") == 0
