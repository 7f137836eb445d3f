"""The files under deploy/, held against the real tools that read them."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from daemons import CKPTD, until
from saves import cut, save, weights

from ckptd.cli.serve import serve

DEPLOY = Path(__file__).parents[2] / "deploy"
SETTINGS = {param.envvar: param for param in serve.params}
# After its grace time, the daemon takes up to 2 s more for its last writes.
LAST_WRITES_SECONDS = 2
USUAL_STOP_SECONDS = SETTINGS["CKPTD_GRACE"].default + LAST_WRITES_SECONDS


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, which .ci/install-tools installs")


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_compose_listens_on_loopback_and_mounts_what_exists_read_only(tmp_path):
    command = [tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    config = output(*command, env=os.environ | {"CHECKPOINTS": str(tmp_path)})
    services = json.loads(config)["services"]
    assert services.keys() == {"ckptd", "prometheus", "alertmanager", "grafana"}
    for service in services.values():
        assert service["network_mode"] == "host"
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                assert volume["read_only"] and os.path.exists(volume["source"])
    for name, port in (("prometheus", 9090), ("alertmanager", 9093)):
        assert f"--web.listen-address=127.0.0.1:{port}" in services[name]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    daemon = services["ckptd"]
    assert not daemon["environment"].keys() & {"CKPTD_INSECURE", "CKPTD_GRPC", "CKPTD_HTTP"}
    assert daemon["environment"].keys() <= SETTINGS.keys()
    assert Path(daemon["build"]["context"], daemon["build"]["dockerfile"]).is_file()
    assert int(daemon["stop_grace_period"].removesuffix("s")) > USUAL_STOP_SECONDS


def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "ckptd.service").read_text()
    assert int(re.search(r"^TimeoutStopSec=(\d+)$", unit, re.M)[1]) > USUAL_STOP_SECONDS
    (tmp_path / "ckptd.service").write_text(unit.replace("/usr/local/bin/ckptd", sys.executable))
    command = [tool("systemd-analyze"), "verify", tmp_path / "ckptd.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    # An unknown key gives only a warning.
    assert result.returncode == 0 and "ckptd.service" not in result.stderr, result.stderr


# Notes its arguments, waits for a line, saves and fails. It outlives SIGTERM.
TRAINER = """
trap '' TERM
printf '%s\\n' "$@" > arguments
read -r
cp last.pt 'my out/step-3.pt'
exit 7
"""


class SlurmJob:
    """The script under bash, with stand-ins for Slurm's commands and the trainer."""

    def __init__(self, stack, top):
        self._stack, self._top = stack, top
        self.out, self._log = top / "my out", top / "log"
        (top / "bin").mkdir()
        programs = {"srun": 'exec "$@"', "ckptd": f'exec {shlex.join(CKPTD)} "$@"'}
        programs |= {"squeue": "cat state", "scontrol": 'echo "scontrol $*" >&2'}
        self.state = top / "state"
        self.state.write_text("RUNNING None")
        for name, text in (programs | {"trainer": TRAINER}).items():
            (top / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (top / "bin" / name).chmod(0o755)
        save(weights(3), top / "last.pt")

    def start(self, *arguments):
        environment = os.environ | {
            "PATH": f"{self._top}/bin:{os.environ['PATH']}",
            "CKPTD_MIN_FREE": "0",
            "CKPTD_SETTLE": "0.5",
            "SLURM_JOB_ID": "41",
        }
        command = ["bash", DEPLOY / "train.sbatch", self.out.name, "trainer", "--fast", *arguments]
        options = {"cwd": self._top, "env": environment, "start_new_session": True}
        with self._log.open("w") as log:
            self.process = psutil.Popen(command, stdin=subprocess.PIPE, stderr=log, **options)
        self._stack.enter_context(self.process)
        self._stack.callback(self.signal_all, signal.SIGKILL)

    def signal_all(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self.process.children(recursive=True), self.process):
                process.send_signal(number)

    def log(self):
        return self._log.read_text()

    def finish(self):
        self.process.communicate(b"\n", timeout=60)
        return self.process.returncode

    def arguments(self):
        path = self._top / "arguments"
        return path.read_text().splitlines() if path.exists() else None


@pytest.fixture
def job(tmp_path):
    with contextlib.ExitStack() as stack:
        yield SlurmJob(stack, tmp_path.resolve())


def test_slurm_starts_afresh_and_mirrors_the_last_save_before_it_ends(job, tmp_path):
    job.start("--init={latest}")
    assert job.finish() == 7
    assert job.arguments() == ["--fast"]
    assert list((tmp_path / "my out.ckptd/mirrors").rglob("step-3.pt"))
    assert "1 save judged: 1 valid." in job.log()


def test_slurm_resumes_from_the_last_good_save_and_is_cancelled_cleanly(job):
    good = save(weights(1), job.out / "step-1.pt")
    cut(save(weights(2), job.out / "step-2.pt"))
    job.start("--resume", "{latest}")
    until(job.arguments)
    job.state.write_text("COMPLETING None")
    job.signal_all(signal.SIGTERM)  # as scancel does
    assert job.finish() == 128 + signal.SIGTERM
    assert job.arguments() == ["--fast", "--resume", str(good)]
    assert "1 save judged: 1 valid." in job.log() and "has died" not in job.log()
    assert "requeue" not in job.log()


def test_slurm_requeues_the_job_after_its_last_save_when_time_runs_out(job):
    job.start()
    assert until(job.arguments) == ["--fast"]
    job.process.send_signal(signal.SIGUSR1)
    assert job.finish() == 128 + signal.SIGTERM
    assert "1 save judged: 1 valid." in job.log() and job.log().endswith("scontrol requeue 41\n")


def test_slurm_does_not_train_over_saves_that_are_all_bad(job):
    cut(save(weights(), job.out / "step-1.pt"))
    job.start()
    assert job.finish() == 1
    assert job.arguments() is None
