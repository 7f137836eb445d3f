"""Verdicts come, and come to every run, however busy the daemon or the machine is."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from daemons import until
from saves import save, weights

from ckptd.system import priority, process
from ckptd.system.process import Worker, WorkerDied

JOB = """
import os, time
def spin_while_nice(above):
    while os.getpriority(os.PRIO_PROCESS, 0) > above:
        pass
    return os.getpriority(os.PRIO_PROCESS, 0)
def niceness():
    return os.getpriority(os.PRIO_PROCESS, 0)
"""
LIMITS = {"seconds": 120, "memory_bytes": 1 << 30}


@contextlib.contextmanager
def crowding(pid):
    """Four busy processes on the one core that this process may then use."""
    core = {max(os.sched_getaffinity(0))}
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(pid, core)
        for _ in range(4):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", "while 1: pass"]))
            stack.callback(hog.kill)
            os.sched_setaffinity(hog.pid, core)
        yield


@pytest.mark.parametrize("is_privileged", [True, False])
def test_a_starved_worker_stops_yielding(tmp_path, monkeypatch, is_privileged):
    if is_privileged and os.geteuid():
        pytest.skip("only root may raise a priority")
    if not is_privileged:
        monkeypatch.setattr(priority, "restore", lambda pid: False)
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "Popen", subprocess.Popen)  # a fork would not be a child
    own, others = os.nice(0), set(psutil.Process().children())
    with Worker("job", 60) as worker:
        assert worker.call("niceness", **LIMITS) > own
        (child,) = set(psutil.Process().children()) - others
        refusal = contextlib.nullcontext() if is_privileged else pytest.raises(WorkerDied)
        with crowding(child.pid), refusal:
            assert worker.call("spin_while_nice", own, **LIMITS, yield_seconds=0) == own
        assert (worker.call("niceness", **LIMITS) > own) is is_privileged


def test_runs_take_turns_though_one_has_many_series(serve, runs):
    daemon = serve("--max-read-rate", "400KB")  # ten saves a second
    for run, series in (("many", "abcdefghijkl"), ("one", "a")):
        for each in series:
            save(weights(ord(each) + len(run)), runs.parent / f"new/{run}/{each}-1.pt")
    for run in ("many", "one"):
        (runs.parent / "new" / run).rename(runs / run)
    until(lambda: len(daemon.events("verdict")) == 13)
    order = [event["name"] for event in daemon.events("verdict")]
    assert order.index("runs/one/a-1.pt") < 8


def test_readyz_does_not_wait_for_workers(serve, runs, tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    daemon = serve(ready=False, env=os.environ | {"PYTHONPATH": path})
    until(lambda: daemon.get("/readyz")[0] == 200)
    assert not daemon.events("ready")
