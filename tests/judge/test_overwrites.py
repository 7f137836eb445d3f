"""A save that never holds still for long enough to be checked."""

import os
import time

import pytest
from daemons import Daemon, until
from saves import overwrite, save, weights

SOON = ("--scan-interval", 0.1, "--stall-timeout", 1)


@pytest.fixture(scope="module")
def polling(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("polling"), *SOON, "--poll", "--settle", 60) as daemon:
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
