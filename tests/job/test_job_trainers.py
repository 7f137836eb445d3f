"""Real trainers under `ckptd run`: killed in the middle of a save, or stopped for NaN."""

import os
import re
import sys
from pathlib import Path

import pytest
import real_trainers
from daemons import CKPTD, cli
from jobs import Job

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "launcher", "resumes_from"),
    [
        ("lightning", [], r"(last|epoch=0-step=2)\.ckpt"),
        ("transformers", [], "checkpoint-2"),
        ("dcp", TORCHRUN, "step-2"),
    ],
)
def test_a_trainer_that_is_killed_in_mid_save_resumes(tmp_path, library, launcher, resumes_from):
    pytest.importorskip("torch" if library == "dcp" else library)
    trainer = [sys.executable, *launcher, real_trainers.__file__, library, "out", "4", "3"]
    command = [*CKPTD, "run", "out", "--restarts", "1", "--", *trainer, "{latest}"]
    variables = {"RENDEZVOUS": f"{tmp_path}/x", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with Job(tmp_path, command, env=variables) as job:
        assert job.process.wait(170) == 0
        assert re.findall(r"^saved (\d)", "\n".join(job.lines()), re.M) == list("1234")
        assert re.search(rf"ckptd: Resuming from \S+/out/{resumes_from}\.\n", job.errors())
        assert re.search(
            r"1 invalid.* 1 restart\. The last valid one is out/\S*(4|last)", job.errors()
        )


@pytest.mark.slow
def test_olmo_core_goes_back_from_nan_and_saves_that_step_again(tmp_path):
    """It loads the newest step in its folder, and refuses to save over one."""
    python = os.environ.get("OLMO_PYTHON") or pytest.skip("needs OLMO_PYTHON, with ai2-olmo-core")
    trainer = [python, Path(real_trainers.__file__).with_name("olmo_trainer.py"), "out"]
    command = [*CKPTD, "run", "out", "--restarts", "1", "--stop-on-bad", "--", *trainer]
    with Job(tmp_path, command) as job:
        assert job.process.wait(170) == 0
        starts = [line for line in job.lines() if line.startswith("starts at")]
        assert starts == ["starts at 0", "starts at 10"]
        assert list(tmp_path.glob("out.ckptd/set-aside/**/step20"))
        assert cli("check", tmp_path / "out/step20").returncode == 0
