"""SIGTERM finishes the job's last save, and SIGKILL loses nothing."""

import contextlib
import itertools
import random
import subprocess
import threading

import psutil
import pytest
import torch
from daemons import SOAK, until
from directories import trainer
from loaders import assert_same
from saves import cut, save, weights
from servers import Receiver

import ckptd


def verdicts(daemon):
    return {event["name"]: event["status"] for event in daemon.events("verdict")}


@pytest.mark.parametrize("flags", [[], ["--poll", "--scan-interval", 1000]], ids=["events", "poll"])
def test_the_last_saves_are_judged_mirrored_and_announced(serve, runs, flags):
    with Receiver() as hook:
        daemon = serve("--settle", 100, "--grace", 9, "--webhook", hook.url, *flags)
        trainer(runs / "a/checkpoint-1")
        cut(save(weights(), runs / "b/step-1.pt"))
        daemon.stop()
    assert verdicts(daemon) == {"runs/a/checkpoint-1": "valid", "runs/b/step-1.pt": "invalid"}
    assert [post["report"]["name"] for post in hook.accepted()] == ["runs/b/step-1.pt"]
    assert len(list((daemon.store / "mirrors").iterdir())) == 1


def test_a_watcher_gets_to_fetch_the_last_save(serve, runs, tmp_path):
    daemon = serve("--poll", "--scan-interval", 1000, "--grace", 20)
    daemon.client.wait(save(weights(1), runs / "a/step-1.pt"))
    next(reports := daemon.client.watch("runs/a"))
    save(weights(2), runs / "a/step-2.pt")
    daemon.process.terminate()
    assert_same(daemon.client.load(next(reports).name), weights(2))
    assert daemon.process.wait(60) == 0


def test_a_save_whose_writer_is_alive_is_not_given_up_on(serve, runs):
    run = serve().run("a").create()
    with (run / "step-1.pt").open("wb", buffering=0) as file:
        file.write(b"PK\3\4")
        run.becomes("step-1.pt", "writing")
        run.daemon.stop()
    assert "runs/a/step-1.pt" not in verdicts(run.daemon)


@pytest.mark.timeout(3600)
def test_kill_9_at_random_moments_under_a_stream_of_saves(serve, runs, tmp_path):
    chance, announced, done = random.Random(0), {}, threading.Event()

    def train():
        for step in itertools.count():
            path = save(weights(step, 500), runs / f"a/step-{step}.pt", device="cuda:0")
            if step % 7 == 3:
                cut(path)
            (runs / f"a/step-{step - 40}.pt").unlink(missing_ok=True)
            if done.wait(0.15):  # the pace of training
                return

    def assert_served(daemon, versions):
        for version in versions:
            fetched = daemon.client.fetch(f"runs/a@{version}", tmp_path / "got")
            assert_same(torch.load(fetched), weights(announced[version], 500))

    (training := threading.Thread(target=train)).start()
    try:
        for kill_number in range(200 if SOAK else 5):
            daemon = serve("--keep-last", 100_000, ready=False, fresh=True)
            workers, moment = [], chance.uniform(0, 2.5)
            if kill_number % 3 == 0:  # the others may come while it is starting
                logged = until(lambda d=daemon: [e for e in d.events("verdict") if e["mirrored"]])
                announced |= {event["version"]: event["step"] for event in logged}

            def kill(daemon=daemon, workers=workers):
                workers += daemon.workers()
                daemon.kill()

            (killer := threading.Timer(moment, kill)).start()
            with contextlib.suppress(ckptd.Unavailable):
                assert announced.keys() <= {r.version for r in daemon.client.ls() if r.mirrored}
                while True:
                    for report in daemon.client.ls():
                        if report.mirrored and report.version not in announced:
                            announced[report.version] = report.step
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        daemon.process.wait(0.05)
            killer.join()
            until(lambda workers=workers: not any(map(is_alive, workers)))
            assert len(list((daemon.store / "staging").iterdir())) < 10
    finally:
        done.set()
        training.join()
    daemon = serve("--keep-last", 100_000)
    assert announced
    assert_served(daemon, announced)
    until(lambda: not list((daemon.store / "staging").iterdir()))


def is_alive(process):
    try:
        return process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False
