"""The worst day: each fault gives the right status, and the daemon recovers without a restart."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forks
import grpc
import pytest
import torch
from daemons import until
from directories import by_hand
from loaders import assert_same
from saves import codes, cut, save, weights

import ckptd
from ckptd.daemon.paths import Paths
from ckptd.layouts.candidates import Candidates
from ckptd.system import places
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc
from ckptd.watch.root import Root


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library = tmp_path_factory.mktemp("shim") / "faulty_disk.so"
    source = Path(__file__).parents[1] / "support/faulty_disk.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def faulty(serve, runs, shim, tmp_path):
    environment = os.environ | {"LD_PRELOAD": str(shim), "FAULTS": str(tmp_path)}
    return lambda *flags: serve(*flags, env=environment, prefix=forks.FORKED_LOAD_WORKER)


@contextlib.contextmanager
def hanging(tmp_path, name):
    os.mkfifo(path := tmp_path / f"{name}.hang")
    with open(path, "r+b", buffering=0) as fifo:
        yield
        path.unlink()
        fifo.write(bytes(60_000))


def has_open(daemon, path):
    return any(file.path == str(path) for w in daemon.workers() for file in w.open_files())


def test_an_io_error_is_unreadable_and_is_tried_again(faulty, tmp_path):
    run = faulty().run("a")
    (fault := tmp_path / "step-1.pt.eio").touch()
    report = run.client.wait(save(weights(), run / "step-1.pt"))
    assert (report.status, codes(report)) == ("unreadable", {"io_error"})
    fault.unlink()
    run.becomes("step-1.pt", "valid")
    assert run.failures() == {"io_error": 1} and run.metric("latest_checkpoint_valid") == 1


def test_reads_that_hang_hold_up_no_other_run(faulty, tmp_path):
    daemon = faulty("--read-timeout", 600)
    stuck = [daemon.run(f"stuck{n}").create() for n in range(5)]
    with hanging(tmp_path, "a.pt"):
        paths = [save(weights(), run / "a.pt") for run in stuck]
        until(lambda: all(has_open(daemon, path) for path in paths))
        assert daemon.client.wait(save(weights(), daemon.runs / "fine/b.pt")).status == "valid"
        assert daemon.get("/healthz")[0] == 200 and daemon.metric("backlog") == 5
    for run in stuck:
        run.becomes("a.pt", "valid")
    assert daemon.metric("failures_total") == 0


@pytest.mark.slow
def test_a_read_that_hangs_for_long_is_unreadable(faulty, tmp_path):
    run = faulty("--read-timeout", 1).run("a")
    with hanging(tmp_path, "a.pt"):
        assert "no progress" in run.client.wait(save(weights(), run / "a.pt")).findings[0].message
    run.becomes("a.pt", "valid")
    assert run.failures() == {"io_error": 1}


@pytest.mark.parametrize("flags", [[], ["--poll"]], ids=["events", "poll"])
def test_a_listing_that_hangs_holds_up_no_other_run(faulty, tmp_path, flags):
    daemon = faulty("--read-timeout", 1, *flags)
    stuck, fine = daemon.run("stuck"), daemon.run("fine")
    daemon.client.wait(save(weights(), stuck / "step-1.pt"))
    with hanging(tmp_path, "stuck"):
        save(weights(2), stuck / "step-2.pt")
        until(lambda: daemon.metric("scan_errors") == 1)
        save(weights(), fine / "a.pt")
        fine.becomes("a.pt", "valid")
        assert_same(daemon.client.load(stuck.name), weights())
        assert stuck.newest("step-1.pt").source_exists
    stuck.becomes("step-2.pt", "valid")
    until(lambda: daemon.metric("scan_errors") == 0)


@pytest.mark.slow
def test_a_hang_that_only_a_listing_meets_is_reported_and_members_are_served(faulty, tmp_path):
    run = faulty("--read-timeout", 1).run("a")
    run.client.wait(by_hand(run / "step_1", 1))
    with hanging(tmp_path, "no-suffix"):  # the scan does not read its first bytes
        save(weights(), run / "b/no-suffix")
        until(lambda: run.daemon.metric("scan_errors"))
    with hanging(tmp_path, "step_1"):
        assert_same(dict(run.client.load(f"{run.name}/step_*/model.pt")), weights(1))
    until(lambda: run.daemon.metric("scan_errors") == 0)


def test_a_root_that_does_not_answer_holds_up_no_other(tmp_path, monkeypatch):
    def realpath(path):
        if path.startswith(dead.path):
            released.wait()
        return real(path)

    async def ask():
        paths = Paths([dead, fine], Candidates())
        stuck = [asyncio.create_task(paths.identify(f"dead/{n}.pt", "")) for n in range(50)]
        try:
            async with asyncio.timeout(60):
                given = (tmp_path / "fine/a.pt", tmp_path / "link/a.pt")
                names = [await paths.identify("a.pt", str(path)) for path in given]
            assert not any(task.done() for task in stuck)
            return names
        finally:
            released.set()

    dead, fine = (Root(name, str(tmp_path / name)) for name in ("dead", "fine"))
    (tmp_path / "link").symlink_to(save(weights(), tmp_path / "fine/a.pt").parent)
    real, released = os.path.realpath, threading.Event()
    monkeypatch.setattr(places, "real", realpath)
    assert asyncio.run(ask()) == ["fine/a.pt"] * 2


@pytest.mark.parametrize("fate", ["changed", "deleted"])
def test_a_source_that_goes_in_mid_read(faulty, tmp_path, fate):
    run = faulty().run("a").create()
    with hanging(tmp_path, "a.pt"):
        path = save(weights(1), run / "a.pt")
        until(lambda: has_open(run.daemon, path))
        save(weights(2), path) if fate == "changed" else path.unlink()
    run.becomes("a.pt", "valid")
    assert_same(run.client.load(run.name), weights(2 if fate == "changed" else 1))
    assert run.failures() == {} and run.metric("checkpoints_total", status="valid") == 1


def test_a_checking_worker_that_is_killed_raises_no_alarm(faulty, tmp_path):
    run = faulty().run("a").create()
    with hanging(tmp_path, "a.pt"):
        path = save(weights(), run / "a.pt")
        until(lambda: has_open(run.daemon, path))
        for worker in run.daemon.workers("jobs"):
            worker.kill()
    run.becomes("a.pt", "valid")
    assert run.failures() == {}


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.slow
def test_a_load_worker_that_crashes_or_hangs_is_replaced(serve, runs, fault):
    run = serve(fresh=True).run("a")
    (worker,) = run.daemon.workers("stock_loaders")
    getattr(worker, fault)()
    report = run.client.wait(save(weights(), run / "a.pt"))
    assert report.status == "valid" and "load" in report.checks and not worker.is_running()


@pytest.mark.slow
def test_an_overflow_of_the_event_queue_loses_no_save(serve, runs):
    run = serve("--scan-interval", 3).run("a").create()
    events = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    run.daemon.process.send_signal(signal.SIGSTOP)
    for n in range(events):
        (run / f"{n % 2}.log").write_text("x")
    cut(save(weights(), run / "step-1.pt"))
    save(weights(), run / "new/step-1.pt")
    run.daemon.process.send_signal(signal.SIGCONT)
    run.becomes("new/step-1.pt", "valid")
    assert run.status("step-1.pt") in ("writing", "invalid")
    assert run.daemon.metric("watcher_events_up") == 1


def test_a_disk_that_fills_up_and_is_freed(serve, runs, tmp_path):
    (store := tmp_path / "store").mkdir()
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=6m none "$0" && exec "$@"',
        store,
    ]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made")
    run = serve(prefix=mount).run("a")
    for step in (1, 2, 3):  # only two fit, so the oldest gives way
        assert run.client.wait(save(weights(step, 4400), run / f"step-{step}.pt")).mirrored
    assert run.mirrored() == ["step-3.pt", "step-2.pt"]

    filler = Path(f"/proc/{run.daemon.process.pid}/root{store}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(8 << 20))
    report = run.client.wait(save(weights(4, 5600), run / "step-4.pt"))
    assert (report.status, report.mirrored) == ("valid", False)
    assert run.metric("mirror_failures_total") == 1
    assert run.client.wait(cut(save(weights(), run / "step-5.pt"))).status == "invalid"
    assert run.metric("latest_checkpoint_valid") == 0

    filler.unlink()
    until(lambda: "step-4.pt" in run.mirrored())
    assert_same(run.client.load(run.name), weights(4, 5600))


def test_clients_that_stall_or_vanish_hold_up_nobody(run, tmp_path):
    report = run.client.wait(save(weights(rows=60_000), run / "big.pt"))
    request = pb.ReadRequest(version=report.version, ranges=[pb.Range(size_bytes=report.bytes)])
    script = (
        "import ckptd, os, sys; from ckptd.client import writing; "
        "writing.write_at = lambda *_: os.kill(os.getpid(), 9); "
        "ckptd.Client(sys.argv[1], local=False).fetch(*sys.argv[2:])"
    )
    with grpc.insecure_channel(run.daemon.grpc, [("grpc.http2.bdp_probe", 0)]) as channel:
        stalled = [ckptd_pb2_grpc.CheckpointsStub(channel).Read(request) for _ in range(40)]
        until(lambda: run.daemon.metric("transfers") == len(stalled))
        arguments = [run.daemon.grpc, report.name, tmp_path / "half"]
        assert forks.run([sys.executable, "-c", script, *arguments]).returncode == -9
        assert run.client.wait(save(weights(), run / "small.pt")).status == "valid"
        assert run.client.fetch(report.name, tmp_path / "got").stat().st_size == report.bytes
    until(lambda: run.daemon.metric("transfers") == 0)


@pytest.mark.slow
def test_64_clients_fetch_while_verdicts_keep_coming(run, tmp_path):
    state = weights(rows=6000)
    report = run.client.wait(save(state, run / "shared.pt"))

    def fetch(n):
        with ckptd.Client(run.daemon.grpc, local=False) as client:
            return client.fetch(report.name, tmp_path / str(n))

    with ThreadPoolExecutor(64) as pool:
        fetches = [pool.submit(fetch, n) for n in range(64)]
        for step in range(5):
            assert run.client.wait(save(weights(step), run / f"step-{step}.pt")).status == "valid"
    for done in fetches:
        assert_same(torch.load(done.result()), state)


def test_a_restart_reads_no_checkpoint_again(faulty, tmp_path):
    with faulty() as daemon:
        version = daemon.client.wait(save(weights(), daemon.runs / "a/a.pt")).version
    (tmp_path / "a.pt.eio").touch()
    report = faulty().client.wait(tmp_path / "runs/a/a.pt")
    assert (report.status, report.version) == ("valid", version)
