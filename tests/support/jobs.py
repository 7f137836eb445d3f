"""`ckptd run` in a real process, around a Python script."""

import contextlib
import os
import subprocess
import sys

import psutil
from daemons import CKPTD, until

from ckptd.job.plan import Plan

# Every script can use these. `hold` returns when the test calls `release`.
PRELUDE = """
import json, os, pathlib, shutil, signal, subprocess, sys, time
latest = os.environ.get("CKPTD_LATEST")
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def hold():
    while not os.path.exists("released"):
        time.sleep(0.02)
    os.remove("released")
"""


def arguments_of(directory, script, *flags, arguments=()):
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    return list(map(str, [*CKPTD, "run", directory, *flags, "--", *command]))


class Job:
    """Runs in `top`, with its output in files there."""

    def __init__(self, top, command, label="job", env=None, **popen):
        self._top, self._out, self._err = top, top / f"{label}.out", top / f"{label}.err"
        self._family = set()
        ours = {"XDG_STATE_HOME": str(top / "state"), "CKPTD_MIN_FREE": "0"}
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | popen
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                command,
                cwd=top,
                env=os.environ | ours | (env or {}),
                stdout=out,
                stderr=err,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.family(), self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(self.lines(), self.errors())

    def family(self):
        """Every descendant that this has been asked about, dead or alive."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family |= set(self.process.children(recursive=True))
        return self._family

    def daemon(self):
        return next(
            (c for c in self.process.children() if is_alive(c) and "serve" in c.cmdline()), None
        )

    def lines(self):
        return self._out.read_text().splitlines()

    def errors(self):
        return self._err.read_text()

    def says(self, line, times=1):
        until(lambda: self.lines().count(line) >= times or self.process.poll() is not None)
        assert self.lines().count(line) >= times

    def release(self):
        (self._top / "released").touch()

    def status(self):
        status = self.process.wait(150)
        assert "Traceback" not in self.errors() and "bug in ckptd" not in self.errors()
        return status


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def plan_for(directory, store):
    """The plan of a job with no options."""
    return Plan(
        directory=str(directory),
        linked=(),
        store=store,
        usual_store=store,
        may_lose_store=False,
        command=["train", "{latest}"],
        variables={},
        credentials={},
        server=None,
        has_peers=False,
        is_node_local=False,
        job="",
        requeues=None,
        name=None,
        start=None,
        is_fresh=False,
        restarts=0,
        stop_on_bad=False,
        grace_seconds=0,
    )
