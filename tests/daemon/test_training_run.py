"""The main job: a real training loop beside a real daemon."""

import signal
import subprocess
import sys
from pathlib import Path

import forks
import psutil
import torch
from daemons import until
from loaders import assert_same
from saves import codes, save, weights

TRAINER = Path(__file__).parents[1] / "support/trainer.py"


def test_each_bad_save_is_caught_once_and_none_is_served(run, tmp_path):
    plan = [
        ("good", "valid", None),
        ("slow", "valid", None),
        ("rotated", "valid", None),
        ("interrupted", "invalid", "missing_data"),
        ("flipped", "invalid", "checksum_mismatch"),
        ("good", "valid", None),
        ("diverged", "suspect", "non_finite"),
        ("killed", "invalid", "truncated"),
    ]
    command = [sys.executable, TRAINER, run.path, *(how for how, _, _ in plan)]
    expected_failures, last_good = {}, None
    with forks.popen(
        command, "torch", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as trainer:
        for step, (how, status, code) in enumerate(plan, 1):
            leaf = f"step-{step}.pt"
            if step > 1:
                trainer.stdin.write(b"\n")
            trainer.stdout.readline()
            if how == "slow":
                run.becomes(leaf, "writing")
                # Another run's verdict on a cut file proves that more than `settle` has gone by.
                clock = run.daemon.new_run()
                (clock / "a.pt").write_bytes(b"PK")
                clock.becomes("a.pt", "invalid")
                assert run.status(leaf) == "writing"
                trainer.stdin.write(b"\n")
                trainer.stdout.readline()

            report = run.becomes(leaf, status)
            if code:
                assert code in codes(report)
                expected_failures[code] = 1
            else:
                last_good = torch.load(run / leaf)
            assert run.failures() == expected_failures
            assert run.metric("latest_checkpoint_valid") == (code is None)
            assert_same(torch.load(run.client.fetch(run.name, tmp_path / "got.pt")), last_good)
    assert trainer.returncode == -signal.SIGKILL
    assert [run.metric("checkpoints_total", status=s) for s in ("valid", "invalid")] == [4, 3]
    assert run.metric("skipped_total") == 0
    logged = [
        line for line in run.daemon.events("verdict") if line["name"].startswith(f"{run.name}/step")
    ]
    assert [line["status"] for line in logged] == [status for _, status, _ in plan]


def test_a_gpu_save_is_fetched_for_plain_torch_load(run, tmp_path):
    save(weights(), run / "step-1.pt", device="cuda:3")
    report = run.becomes("step-1.pt", "valid")
    assert report.devices == ["cuda:3"] and report.checks == ["structure", "crc", "values", "load"]
    assert_same(torch.load(run.client.fetch(run.name, tmp_path / "got.pt")), weights())


def test_the_daemon_leaves_the_trainer_alone(serve, runs):
    run = serve(fresh=True).run("a").create()
    path = save(weights(), run / "step-1.pt", device="cuda:0")
    before = path.stat(), run.path.stat()
    assert run.client.wait(path).status == "valid"
    for old, new in zip(before, (path.stat(), run.path.stat()), strict=True):
        assert (old.st_ctime_ns, old.st_nlink) == (new.st_ctime_ns, new.st_nlink)
    daemon = psutil.Process(run.daemon.process.pid)
    assert not any("torch" in Path(mapped.path).name for mapped in daemon.memory_maps())
    assert daemon.children() and all(child.nice() > daemon.nice() for child in daemon.children())
    until(lambda: not list((run.daemon.store / "staging").iterdir()))
