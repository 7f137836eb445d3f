"""Trainers that use `ckptd.save`, and exit, fork or are killed."""

import os
import random
import signal
import subprocess
import sys
import time

import forks
import psutil
import pytest
import torch
from daemons import until
from jobs import Job, arguments_of

TRAINER = """
import itertools, os, sys, torch, ckptd
os.setsid()
if not os.fork():  # as a loader's worker
    os.close(1), os.read(0, 1), os._exit(0)
state = {"step": 0, "w": [torch.zeros(200_000) for _ in range(8)]}
for step in itertools.count(1):
    state["step"] = step
    for tensor in state["w"]:
        tensor.fill_(step)
    ckptd.save(state, f"step-{step}.pt")
    ckptd.save(state, "last.pt")
    os.write(1, b"%d\\n" % step)
"""


def start(script, top, **options):
    (top / "train.py").write_text(script)
    (top / "out").mkdir(exist_ok=True)
    command = [sys.executable, top / "train.py"]
    return forks.popen(command, "torch", cwd=top / "out", text=True, **options)


def helpers_of(pid):
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if (p.info["cmdline"] or [""])[-1] == str(pid) and p.pid != pid]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
)
def test_each_save_that_returned_is_whole_and_of_one_step(tmp_path, seed):
    chance, out = random.Random(seed), tmp_path / "out"
    trainer = start(TRAINER, tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    returned = [trainer.stdout.readline() for _ in range(chance.randint(1, 8))]
    (helper,) = helpers_of(trainer.pid)
    assert "torch" not in str(helper.memory_maps()) and helper.ppid() != trainer.pid
    time.sleep(chance.random() / 50)  # the moment of the kill
    (os.killpg if seed % 2 else os.kill)(trainer.pid, signal.SIGKILL)
    last = int([*returned, *trainer.stdout][-1])
    until(lambda: not helpers_of(trainer.pid))
    trainer.stdin.close()
    steps = {}
    for path in out.iterdir():
        state = torch.load(path)
        assert torch.cat(state["w"]).unique().tolist() == [state["step"]]
        steps[path.name] = state["step"]
    assert steps.pop("last.pt") >= last and steps.pop(f"step-{last + 1}.pt", last + 1) == last + 1
    assert steps == {f"step-{step}.pt": step for step in range(1, last + 1)}


FAILS = """
import multiprocessing, os, torch, ckptd
def train():
    ckptd.save({}, "good.pt")
    os.mkdir(".blocked")
    ckptd.save({"w": torch.zeros(30_000_000)}, "a.pt")
    os.rename(".blocked", "a.pt")
"""


@pytest.mark.parametrize(
    "ending",
    [
        "train()",
        "p = multiprocessing.get_context('fork').Process(target=train)\n"
        "p.start(), p.join(), exit(p.exitcode)",
    ],
    ids=["the main process", "a child of multiprocessing"],
)
def test_a_failure_that_nobody_asked_for_fails_the_process(tmp_path, ending):
    (script := tmp_path / "train.py").write_text(FAILS + ending)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "a.pt: Is a directory" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "good.pt", "train.py"]


def test_a_job_waits_for_the_save_of_a_trainer_that_was_killed(tmp_path):
    script = """
if latest:
    sys.exit(say(os.path.basename(latest)))
import psutil, torch, ckptd
os.mkdir("out")
ckptd.save({"fc.weight": torch.ones(9)}, "out/step-1.pt").result()
(helper,) = (p for p in psutil.Process().parent().children() if p.cmdline()[-1] == str(os.getpid()))
helper.suspend()
ckptd.save({"fc.weight": torch.ones(9) * 2}, "out/step-2.pt")
say(helper.pid)
os.killpg(0, signal.SIGKILL)
"""
    with Job(tmp_path, arguments_of("out", script, "--restarts", 1)) as job:
        helper = psutil.Process(int(until(job.lines)[0]))
        with pytest.raises(AssertionError):
            until(lambda: "restart" in job.errors(), 1)
        helper.resume()
        assert job.status() == 0 and job.lines()[1:] == ["step-2.pt"]


AT_THE_END = """
import atexit, os, socket, time, torch, ckptd
socket.setdefaulttimeout(0.01)
os.environ["CKPTD_SAVE_MEMORY"] = "1MB"
def later(_):
    time.sleep(0.2)
    ckptd.save(torch.zeros(1_000_000), "callback.pt")
atexit.register(ckptd.save, {}, "exit.pt")
atexit.register(ckptd.save, {}, "x" * 300)
ckptd.save({}, "a.pt").add_done_callback(later)
ckptd.save({}, "b.pt")
"""


def test_callbacks_and_exit_handlers_save_and_their_failures_count(tmp_path):
    command = [sys.executable, "-c", AT_THE_END]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=50)
    assert done.returncode == 1 and done.stderr.endswith("x: File name too long.\n")
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt", "callback.pt", "exit.pt"]
