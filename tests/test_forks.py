"""A fork of `support/forks.py` does what a fresh interpreter does."""

import os
import signal
import subprocess
import sys

import forks
import pytest


@pytest.mark.parametrize(
    "script",
    [
        "print(__name__, sys.argv, os.getcwd(), os.environ['WORD'], input(), repr(sys.path[0]))",
        "print(os.environ.get('CUDA_VISIBLE_DEVICES'), sorted(os.listdir('/proc/self/fd')))",
        "atexit.register(print, 'last'); threading.Timer(0.05, print, ['late']).start()",
        "print('said', file=sys.stderr); sys.exit(3)",
        "sys.exit('why')",
        "1 / 0",
        "os.kill(os.getpid(), 9)",
    ],
)
def test_output_and_status_are_the_same(tmp_path, script):
    command = [sys.executable, "-c", f"import atexit, os, sys, threading; {script}", "a\udcff"]
    options = {"cwd": tmp_path, "env": os.environ | {"WORD": "w"}, "input": b"in\n"}
    forked, fresh = (
        (done.returncode, done.stdout, done.stderr.splitlines()[-1:])
        for run in (forks.run, subprocess.run)
        for done in [run(command, capture_output=True, **options)]
    )
    assert forked == fresh


def test_a_fork_is_awaited_and_signalled():
    with forks.popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        assert isinstance(child, forks.Fork) and child.poll() is None
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.01)
        child.terminate()
        assert child.wait() == -signal.SIGTERM


@pytest.mark.parametrize("options", [{"env": {"PYTHONOPTIMIZE": "1"}}, {"umask": 0o77}])
def test_what_a_fork_would_not_obey_gets_a_fresh_process(options):
    with forks.popen([sys.executable, "-c", ""], **options) as child:
        assert not isinstance(child, forks.Fork)
