"""A stop under `srun`, with stand-ins for Slurm. `tests/deploy/test_slurm.py` has the real one."""

import os
import socket

import pytest
from daemons import CKPTD
from jobs import Job

PROGRAMS = {
    "srun": """
        trap 'echo srun got SIGTERM; exit 137' TERM
        echo $$ > pid; echo ready
        until [ -e signalled ]; do sleep 0.05; done
        exit 0  # the signal may have ended the last sleep""",
    "scontrol": """
        echo "StepId=41.0 Name=elsewhere SrunHost:Pid=another-host:$(cat pid)"
        echo "StepId=41.1 Name=another SrunHost:Pid=$HOST:1"
        echo "StepId=41.2 Name=trainer SrunHost:Pid=$HOST:$(cat pid)" """,
    "scancel": 'echo "$*" >> asked; [ "$REFUSES" = 0 ] && touch signalled',
}


@pytest.mark.parametrize(("refuses", "status"), [("0", 0), ("1", 137)])
def test_a_stop_goes_to_sruns_own_step_or_else_to_srun(run, tmp_path, refuses, status):
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOST": socket.gethostname()}
    command = [*CKPTD, "run", run.path, "--server", run.daemon.grpc, "--", "srun"]
    with Job(tmp_path, command, env=variables | {"REFUSES": refuses}) as job:
        job.says("ready")
        job.process.terminate()
        assert job.status() == status
        assert (tmp_path / "asked").read_text() == "--interactive --signal=15 41.2\n"
