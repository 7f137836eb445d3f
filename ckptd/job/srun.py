"""Signals for the tasks that Slurm's `srun` has started.

srun answers SIGTERM, SIGHUP and SIGQUIT by killing its tasks, which leaves no time for a last
save. And if it is killed with its whole group, they go on, since they are children of Slurm's
daemons. So these signals go to srun's job step, through `scancel`, and srun ends when its tasks do.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Iterable

import psutil

_MISHANDLED = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL)
_STEP = re.compile(r"^StepId=(\S+) .*\bSrunHost:Pid=([^\s:]+):(\d+)", re.MULTILINE)
_ANSWER_SECONDS = 20  # for Slurm's controller
_KILL_SECONDS = 10
_POLL_SECONDS = 0.1


def signal_tasks(processes: Iterable[psutil.Process], number: int) -> set[psutil.Process]:
    """Signal the tasks of each srun among these processes, and return the processes to spare.

    An srun whose step Slurm does not know, or cannot signal, is not spared, so a stop still ends
    it. Nor is any spared SIGKILL, but this waits for them first, so that their tasks are gone.
    """
    sruns = {process for process in processes if number in _MISHANDLED and _is_srun(process)}
    spared = set()
    for step, srun in _steps_of(sruns) if sruns else ():
        if _signal_step(step, number):
            with contextlib.suppress(psutil.Error):
                # srun forks a helper, and a site may wrap it in a script of the same name.
                spared |= sruns & {srun, srun.parent(), *srun.children()}
    if number != signal.SIGKILL:
        return spared
    deadline = time.monotonic() + _KILL_SECONDS
    while any(map(_is_srun, spared)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return set()


def _is_srun(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.name() == "srun" and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _steps_of(sruns: Collection[psutil.Process]) -> list[tuple[str, psutil.Process]]:
    """Find the steps that these processes started. The job's other steps are not ours to end."""
    job = os.environ.get("SLURM_JOB_ID")  # outside an allocation, srun makes a job of its own
    listing = _ask("scontrol", "--oneliner", "show", "step", *([job] if job else [])) or ""
    here = socket.gethostname().partition(".")[0]
    return [
        (step, srun)
        for step, host, pid in _STEP.findall(listing)
        for srun in sruns
        if (host.partition(".")[0], int(pid)) == (here, srun.pid)
    ]


def _signal_step(step: str, number: int) -> bool:
    """Signal a step's tasks once, and say whether that worked.

    While any later job is pending, scancel 22.05 signals a step twice, and a second signal can cut
    a last save short. So scancel is made to ask each time, and only the first answer is yes.
    """
    command = ("scancel", "--interactive", f"--signal={int(number)}", step)
    return _ask(*command, answers="y\nn\n") is not None


def _ask(*command: str, answers: str = "") -> str | None:
    """Run one of Slurm's commands, and return its output, or None if it fails."""
    # A user's defaults for scancel could make it pass over the step.
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SCANCEL_")}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command,
            input=answers,
            stderr=subprocess.DEVNULL,
            env=variables,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    return None
