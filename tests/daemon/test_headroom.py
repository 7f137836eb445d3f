"""The trainer's disk or the store's is nearly full, on a tmpfs in a namespace of the test's own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from daemons import cli, until
from saves import save, weights
from servers import Receiver

from ckptd.store import attempts
from ckptd.store.disk import read_catalog
from ckptd.types.text import human_size
from ckptd.v1 import ckptd_pb2 as pb

QUICK = ["--scan-interval", 0.1]


@pytest.fixture
def small(tmp_path):
    """A 24 MiB disk: where it is for a process under `prefix`, where for the test, and `prefix`."""
    (disk := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=24m none "$0" && mkdir "$0/runs" && echo && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, disk], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("no mount namespace can be made")
        prefix = ["nsenter", "-t", holder.pid, "-U", "-m", "--preserve-credentials"]
        yield disk, Path(f"/proc/{holder.pid}/root{disk}"), prefix


def leave_free(disk, size_bytes):
    (disk / "filler").unlink(missing_ok=True)
    room = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(room.f_bavail * room.f_frsize - int(size_bytes)))


def judged(daemon, outside, leaf, step):
    save(weights(step, 2000), outside / "runs" / leaf)
    report = daemon.client.wait(f"runs/{leaf}")
    assert report.status == "valid"
    return report


def low(daemon):
    return [run.name for run in daemon.client.runs() if run.hazards]


def test_the_alarm_comes_in_time_and_only_for_a_run_that_goes_on(serve, small):
    disk, outside, prefix = small
    os.utime(save(weights(0, 4000), outside / "runs/done/step-1.pt"), (0, time.time() - 7200))
    for step in (1, 2, 3):  # it saved each minute, until a quarter of an hour ago
        path = save(weights(step, 2000), outside / f"runs/stopped/step-{step}.pt")
        os.utime(path, (0, time.time() - 1100 + 60 * step))
    with Receiver() as hook:
        flags = [*QUICK, "--webhook", hook.url, "--store", disk / "store"]
        daemon = serve(*flags, watch=[disk / "runs"], prefix=prefix)
        for leaf in ("done/step-1.pt", *(f"stopped/step-{step}.pt" for step in (1, 2, 3))):
            daemon.client.wait(f"runs/{leaf}")
        size_bytes = judged(daemon, outside, "<a>/step-1.pt", 1).bytes
        leave_free(outside, 1.8 * size_bytes)
        assert until(lambda: low(daemon)) == ["runs/<a>"]
        shown = cli("status", "--server", daemon.grpc)
        assert shown.returncode == 1 and "will not hold its next two saves" in shown.stdout
        assert "ckptd's store takes" in shown.stdout
        assert cli("status", "runs/done", "--server", daemon.grpc).returncode == 0
        assert daemon.metric("disk_low") == daemon.metric("disk_low", run="runs/<a>") == 1
        page = until(lambda: "nearly full" in (text := daemon.get("/")[1]) and text)
        assert "The disk of runs/&lt;a&gt; will not" in page and "1 of 3 runs has an alarm" in page

        leave_free(outside, 2.2 * size_bytes)
        until(lambda: len(hook.posts) == 2)
    posted = [(post["event"], post["run"]) for post in hook.accepted()]
    assert posted == [("disk_low", "runs/<a>"), ("disk_ok", "runs/<a>")]
    assert len(daemon.events("disk_low")) == 1 and daemon.metric("disk_low") == 0
    assert cli("status", "--server", daemon.grpc).returncode == 0


def test_a_store_is_nearly_full_by_the_size_of_its_saves_and_not_of_its_disk(serve, small):
    disk, outside, prefix = small
    daemon = serve("--store", disk / "store", prefix=prefix)
    size_bytes = daemon.client.wait(save(weights(1, 400), daemon.runs / "a/step-1.pt")).bytes
    leave_free(outside, size_bytes / 2)
    page = until(lambda: "The store is nearly full" in (text := daemon.get("/")[1]) and text)
    assert f"Another mirror of {human_size(size_bytes)} does not fit" in page
    leave_free(outside, 2 * size_bytes)  # under 2% of the disk
    until(lambda: 'class="trouble"' not in daemon.get("/")[1])
    assert 'class="trouble"' in page


def test_a_store_that_is_opened_again_knows_which_mirrors_are_recent(serve):
    daemon = serve("--keep-last", 6)
    saves = (save(weights(step), daemon.runs / f"a/step-{step}.pt") for step in range(6))
    versions = [daemon.client.wait(path).version for path in saves]
    assert list(read_catalog(daemon.store).catalog.mirror_bytes) == versions


@pytest.mark.slow
def test_rotation_shards_neighbours_and_a_job_that_has_ended(serve, small):
    disk, outside, prefix = small
    daemon = serve(*QUICK, "--node-local", watch=[disk / "runs"], prefix=prefix)

    def attempt(**times):
        request = pb.AttemptRequest(directory=f"{disk}/runs/a", job="j", attempt=1, **times)
        daemon.client._ask("/ckptd.v1.Admin/Attempt", request, pb.AttemptResponse)

    (outside / "runs/a").mkdir()
    attempt(began=(began := time.time() - 1))
    size_bytes = judged(daemon, outside, "a/last.pt", 1).bytes
    leave_free(outside, 1.5 * size_bytes)
    until(lambda: low(daemon))
    for step in (2, 3):  # each takes the place of the last, so room for one is enough
        time.sleep(0.5)
        judged(daemon, outside, "a/last.pt", step)
    until(lambda: not low(daemon))
    (begun := outside / "runs/a/last.pt.tmp").write_bytes(bytes(int(0.9 * size_bytes)))
    time.sleep(1)
    assert not low(daemon)
    begun.unlink()
    leave_free(outside, 0.8 * size_bytes)
    until(lambda: low(daemon))
    attempt(began=began, ended=time.time())
    until(lambda: not low(daemon))

    leave_free(outside, 6.5 * size_bytes)
    for rank in (0, 1):  # of four, so this is a share
        save(weights(rank, 2000), outside / f"runs/b/step-1/model_world_size_4_rank_{rank}.pt")
    assert daemon.client.wait("runs/b/step-1").status == "partial"
    time.sleep(1)
    assert not low(daemon)
    leave_free(outside, 3.5 * size_bytes)
    assert until(lambda: low(daemon)) == ["runs/b"]

    leave_free(outside, 9 * size_bytes)
    for step, run in enumerate("cdcd"):  # each fits alone
        judged(daemon, outside, f"{run}/step-{step}.pt", step)
    leave_free(outside, 3 * size_bytes)
    until(lambda: low(daemon) == ["runs/b", "runs/c", "runs/d"])


@pytest.mark.slow
def test_a_job_that_resumes_hours_later_has_the_alarm_before_it_saves(serve, small, tmp_path):
    disk, outside, prefix = small
    (folder := attempts.folder_of(tmp_path / "own", f"{disk}/runs")).mkdir(parents=True)

    def attempt(number, **times):
        made = attempts.Attempt(number=number, directory=f"{disk}/runs", job="j", **times)
        attempts.write(folder, made)

    then = time.time() - 7200
    attempt(1, began=then - 700, ended=then + 1)
    os.utime(save(weights(0, 4000), outside / "runs/warm-up/step-1.pt"), (0, then - 600))
    os.utime(save(weights(1, 2000), outside / "runs/main/step-1.pt"), (0, then))
    daemon = serve(*QUICK, "--store", tmp_path / "own", watch=[disk / "runs"], prefix=prefix)
    daemon.client.wait("runs/warm-up/step-1.pt")
    leave_free(outside, 1.5 * daemon.client.wait("runs/main/step-1.pt").bytes)
    time.sleep(1)
    assert not low(daemon)
    attempt(2, began=time.time())
    assert until(lambda: low(daemon)) == ["runs/main"]


@pytest.mark.slow
def test_a_statvfs_that_hangs_holds_up_nothing(serve, small):
    disk, outside, prefix = small
    hanging = (
        "import os, runpy, sys, time; real = os.statvfs; "
        "os.statvfs = lambda p: time.sleep(999) if str(p).endswith('/hung') else real(p); "
        "del sys.argv[1:4]; runpy.run_module('ckptd', run_name='__main__')"
    )
    daemon = serve(*QUICK, watch=[disk / "runs"], prefix=[*prefix, sys.executable, "-c", hanging])
    judged(daemon, outside, "hung/step-1.pt", 1)
    leave_free(outside, 1.5 * judged(daemon, outside, "a/step-1.pt", 2).bytes)
    assert until(lambda: low(daemon)) == ["runs/a"]
    judged(daemon, outside, "hung/step-2.pt", 3)
    runs = json.loads(cli("status", "--json", "--server", daemon.grpc).stdout)
    assert [[each["code"] for each in run["hazards"]] for run in runs] == [["disk_low"], []]
    daemon.stop()
