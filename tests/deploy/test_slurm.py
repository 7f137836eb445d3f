"""`deploy/train.sbatch` and `ckptd run` under a real Slurm. The longest tests come first."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from daemons import until
from slurm import PROGRAMS, SCRIPT, Slurm

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

TRAINER = [sys.executable, str(Path(__file__).parents[1] / "support/slurm_trainer.py"), "out"]
STOPPED = ["saved 1", "SIGTERM", "saved 2"]
RESUMED_ON_N2 = ["from 1 on n2", "saved 2"]


@pytest.fixture
def slurm(tmp_path):
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs root, and Slurm, which `.ci/install-tools --slurm` installs")
    with Slurm(tmp_path) as slurm:
        slurm.start()
        yield slurm


def told(slurm, rank=0):
    path = slurm.work / f"rank-{rank}"
    return path.read_text().splitlines() if path.exists() else []


def await_save(slurm, step, ranks=1):
    until(lambda: all(f"saved {step}" in told(slurm, rank) for rank in range(ranks)), 120)


def train(slurm, *options, nodes=1, **variables):
    """Submit the script, and wait for the trainer's first save."""
    where = f"--nodelist=n[1-{nodes}]"
    job = slurm.submit(
        "--time=60", where, *options, SCRIPT, "out", *TRAINER, "{latest}", **variables
    )
    await_save(slurm, 1, ranks=nodes)
    return job


def finish(slurm, job):
    (slurm.work / "finish").touch()
    assert slurm.settled(job) == "COMPLETED"


def set_aside(slurm):
    return sorted(path.stem for path in slurm.work.glob("out.ckptd/set-aside/**/*.safetensors"))


def test_a_job_is_requeued_at_its_time_limit_and_completes_only_when_it_has_finished(slurm):
    job = train(slurm, nodes=2, CKPTD_RESTARTS="3")
    after = slurm.submit(f"--dependency=afterok:{job}", "--wrap=true")
    slurm.update(job, "TimeLimit=2")
    assert slurm.settled(job) == "PENDING"
    assert told(slurm)[1:] == told(slurm, 1)[1:] == STOPPED
    assert "2 saves judged: 2 valid." in slurm.output(job)
    slurm.update(job, "TimeLimit=60")
    slurm.hurry(job)
    await_save(slurm, 3)
    assert slurm.field(after, "State") == "PENDING"
    finish(slurm, job)
    assert told(slurm)[4:] == ["from 2 on n1", "saved 3"]
    assert slurm.settled(after) == "COMPLETED"


def test_a_trainer_that_runs_into_the_limit_is_requeued_too(slurm):
    job = train(slurm, FAULTS="deaf")
    slurm.update(job, "EndTime=now+2")
    until(lambda: slurm.field(job, "RestartCnt") == "1", 120)
    (slurm.work / "quit").touch()
    assert slurm.settled(job) == "PENDING"
    slurm.update(job, "TimeLimit=60")
    slurm.hurry(job)
    finish(slurm, job)
    assert told(slurm)[-2:] == ["from 1 on n1", "saved 2"]


def test_a_job_that_was_stopped_is_not_requeued_at_the_limit(slurm):
    job = train(slurm, FAULTS="deaf")
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    until(lambda: "SIGTERM" in told(slurm))
    slurm.update(job, "EndTime=now+2")
    until(lambda: told(slurm).count("SIGTERM") > 1, 120)
    (slurm.work / "quit").touch()
    assert slurm.settled(job) == "TIMEOUT"


def test_a_trainer_that_ignores_a_stop_is_gone_before_the_restart(slurm):
    job = train(slurm, nodes=2, FAULTS="nan deaf", CKPTD_RESTARTS="1", CKPTD_STOP_ON_BAD="1")
    (slurm.work / "diverge").touch()
    until(lambda: "from 1 on n1" in told(slurm), 120)
    finish(slurm, job)
    assert told(slurm, 1) == ["from 0 on n2", "saved 1", "saved 2", "SIGTERM", *RESUMED_ON_N2]


def test_a_job_whose_node_is_lost_resumes_on_another(slurm):
    job = train(slurm)
    slurm.lose("n1")
    assert slurm.settled(job) == "PENDING"
    slurm.update(job, "ReqNodeList=n2")
    slurm.hurry(job)
    finish(slurm, job)
    assert told(slurm) == ["from 0 on n1", "saved 1", *RESUMED_ON_N2]


def test_a_job_that_is_requeued_to_another_node_resumes_from_its_last_save(slurm):
    job = train(slurm)
    slurm.run("scontrol", "requeue", job)
    assert slurm.settled(job) == "PENDING"
    slurm.update(job, "ReqNodeList=n2")
    slurm.hurry(job)
    finish(slurm, job)
    assert told(slurm) == ["from 0 on n1", *STOPPED, "from 2 on n2", "saved 3"]


def test_after_nan_the_trainer_ends_in_its_own_time_and_the_job_goes_back(slurm):
    job = train(slurm, nodes=2, FAULTS="nan", CKPTD_RESTARTS="1", CKPTD_STOP_ON_BAD="1")
    (slurm.work / "diverge").touch()
    until(lambda: "from 1 on n1" in told(slurm), 120)
    finish(slurm, job)
    assert told(slurm, 1)[1:] == ["saved 1", "saved 2", "SIGTERM", "saved 3", *RESUMED_ON_N2]
    assert set_aside(slurm) == ["step-2", "step-3"]


@pytest.mark.parametrize(
    ("flags", "state"),
    [([], "CANCELLED"), (["--batch"], "FAILED"), (["--batch", "--signal=TERM"], "FAILED")],
    ids=["plain", "batch", "batch-term"],
)
def test_scancel_leaves_time_for_a_last_save(slurm, flags, state):
    job = train(slurm, nodes=2, CKPTD_RESTARTS="3")
    slurm.submit("--hold", "--wrap=true")  # with this in the queue, scancel repeats a step's signal
    slurm.run("scancel", *flags, job)
    assert slurm.settled(job) == state
    assert told(slurm)[1:] == told(slurm, 1)[1:] == STOPPED
    assert "2 saves judged: 2 valid." in slurm.output(job)


def test_a_job_that_is_cancelled_during_its_last_save_is_not_requeued(slurm):
    job = train(slurm, FAULTS="deaf")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    until(lambda: "SIGTERM" in told(slurm))
    slurm.run("scancel", job)
    until(lambda: told(slurm).count("SIGTERM") == 2)
    (slurm.work / "quit").touch()
    assert slurm.settled(job) == "CANCELLED"


def test_a_job_that_has_used_up_its_requeues_fails(slurm):
    job = train(slurm, MAX_REQUEUES="0")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.settled(job) == "FAILED"
    assert told(slurm)[1:] == STOPPED and "MAX_REQUEUES is 0" in slurm.output(job)


def test_a_task_of_an_array_stops_and_requeues_only_itself(slurm):
    script = slurm.work / "array.sh"
    script.write_text(
        '#!/bin/sh\n[ "$SLURM_ARRAY_TASK_ID" = 1 ] && exec srun sleep 300\nexec bash "$@"\n'
    )
    job = train(slurm, "--array=1-2", script)
    slurm.run("scancel", "--batch", "--signal=USR1", f"{job}_2")
    assert slurm.settled(f"{job}_2") == "PENDING"
    assert told(slurm)[1:] == STOPPED
    assert slurm.field(f"{job}_1", "State") == "RUNNING"


def test_an_srun_inside_a_script_is_stopped_gently_and_other_steps_are_left_alone(slurm):
    script = slurm.work / "own.sh"
    script.write_text(
        "#!/bin/bash\n"
        """srun --overlap bash -c 'trap "touch disturbed" TERM; touch up; sleep 300' &\n"""
        """exec ckptd run out -- bash -c 'srun --overlap "$@"; echo done' bash "$@"\n"""
    )
    job = slurm.submit(script, *TRAINER)
    await_save(slurm, 1)
    until((slurm.work / "up").exists)
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    until(lambda: "SIGTERM" in told(slurm))
    assert not (slurm.work / "disturbed").exists()
    assert slurm.settled(job) == "FAILED"
    assert told(slurm)[1:] == STOPPED


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_second_submission_is_refused(slurm, node):
    job = train(slurm)
    second = slurm.submit(f"--nodelist={node}", SCRIPT, "out", *TRAINER, "{latest}")
    assert slurm.settled(second) == "FAILED"
    assert "ExitCode=2:0" in slurm.run("scontrol", "show", "job", second)
    assert f"Job {job} on n1 is using" in slurm.output(second)
    finish(slurm, job)
    assert told(slurm) == ["from 0 on n1", "saved 1"]
