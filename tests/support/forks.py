"""Python processes that start in milliseconds, because they are forks with their imports done.

A fresh daemon spends four seconds of CPU on imports, in itself and its workers. A fork of
`fork_server.py` spends none. It is a real process, which can be paused and killed. It differs from
a fresh one in these ways, so a test that is about any of them uses `subprocess` instead:

- Its parent is the fork server, and /proc shows the server's command line and environment.
- Its modules were imported under the server's environment, with the server's hash seed.
- It has the server's limits, umask, namespaces and signal mask.
"""

import atexit
import contextlib
import json
import os
import runpy
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

from ckptd.system import process

# A daemon's `prefix`. The daemon and its checking workers are fresh, and the load worker is a fork.
FORKED_LOAD_WORKER = (sys.executable, "-P", __file__)

_LOAD_WORKER = "ckptd.verify.stock_loaders"
_DAEMON = ("ckptd.cli", "ckptd.daemon.main", "ckptd.client.client", "ckptd.workers.jobs")
_TORCH = ("torch.distributed.checkpoint", "torch.utils.serialization")
# What each server imports. A smaller one forks faster, and the daemon must not get torch.
IMPORTS = {
    "ckptd": (*_DAEMON, "ckptd.verify.offline"),
    "torch": (_LOAD_WORKER, *_TORCH, "ckptd.verify.library", "transformers.modeling_utils"),
}
_VARIABLE = "FORK_SERVERS"  # the directory of their sockets, so that all of a test run shares them
_OPTIONS = {"stdin", "stdout", "stderr", "text", "errors", "bufsize"}  # of `Popen`
_OPTIONS |= {"cwd", "env", "pass_fds", "process_group"}
_SERVER_ENVIRONMENT = {  # what the command and its workers have set by the time of their imports
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    **process._ENVIRONMENT,
}


def start_servers():
    """Start the servers, unless an ancestor has. They end with this process."""
    if _VARIABLE in os.environ:
        return
    top = os.environ[_VARIABLE] = tempfile.mkdtemp(prefix="ckptd-forks-")
    atexit.register(shutil.rmtree, top)
    for name, modules in IMPORTS.items():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{top}/{name}")
            listener.listen(128)  # requests wait here until the imports are done
            program = Path(__file__).with_name("fork_server.py")
            server = subprocess.Popen(
                [sys.executable, program, str(listener.fileno()), *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=os.environ | _SERVER_ENVIRONMENT,
                process_group=0,  # Ctrl-C is for pytest, which then stops what it started
            )
        atexit.register(server.communicate)


def _read_at_start(environment):
    """The variables that only a fresh interpreter obeys."""
    starts = ("PYTHON", "LD_", "LC_", "LANG", "TZ")
    return {name: value for name, value in environment.items() if name.startswith(starts)}


_STARTED_WITH = _read_at_start(os.environ)


class Fork(subprocess.Popen):
    """A `Popen` of `[sys.executable, ...]`, forked by the server that `imports` names."""

    def __init__(self, command, imports="ckptd", **options):
        self._imports, self._options, self._reading = imports, options, threading.Lock()
        super().__init__(command, **options)

    def _execute_child(self, command, *arguments):
        """Replaces the one step of `Popen` that starts the process. It has made the pipes."""
        pipes = arguments[9:15]  # the reading and the writing end of stdin, stdout and stderr
        given = (pipes[0], pipes[3], pipes[5])
        descriptors = {number: number if fd == -1 else fd for number, fd in enumerate(given)}
        descriptors |= {fd: fd for fd in self._options.get("pass_fds", ())}
        request = {
            "arguments": list(map(os.fspath, command[1:])),
            "descriptors": list(descriptors),
            "cwd": os.path.abspath(self._options.get("cwd") or "."),
            "env": {k: os.fspath(v) for k, v in _variables(self._options).items()},
            "is_group_leader": self._options.get("process_group") == 0,
        }
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"{os.environ[_VARIABLE]}/{self._imports}")
            socket.send_fds(connection, [b"."], list(descriptors.values()))
            connection.sendall(json.dumps(request).encode() + b"\n")
            self._answers = connection.makefile("rb", buffering=0)
        weakref.finalize(self, self._answers.close)
        self.pid = int(self._answers.readline())
        self._close_pipe_fds(*pipes)

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            (ending := select.poll()).register(self._answers, select.POLLIN)
            if not ending.poll(None if timeout is None else max(0, 1000 * timeout)):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reading:  # several threads may wait
                if self.returncode is None:
                    self.returncode = int(self._answers.readline())
        return self.returncode


def popen(command, imports="ckptd", **options):
    """A fork if that can stand for `subprocess.Popen(command)`, and else a fresh process."""
    if (
        _VARIABLE in os.environ
        and command[0] == sys.executable
        and options.keys() <= _OPTIONS
        and _read_at_start(_variables(options)) == _STARTED_WITH
    ):
        return Fork(command, imports, **options)
    return subprocess.Popen(command, **options)


def run(command, imports="ckptd", *, input=None, capture_output=False, timeout=120, **options):
    """The same for `subprocess.run`."""
    if capture_output:
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with popen(command, imports, **options) as child:
        try:
            output = child.communicate(input, timeout)
        finally:
            child.kill()
    return subprocess.CompletedProcess(command, child.returncode, *output)


def fork_workers(*, checking=True):
    """Have this process's load workers be forks, and its checking workers too if `checking`."""

    def start(command, **options):
        if _LOAD_WORKER in command:
            return popen(command, "torch", **options)
        return (popen if checking else subprocess.Popen)(command, **options)

    process.Popen = start


def _variables(options):
    return os.environ if options.get("env") is None else options["env"]


if __name__ == "__main__":
    fork_workers(checking=False)
    sys.argv = sys.argv[sys.argv.index("-m") + 1 :]
    runpy.run_module(sys.argv[0], run_name="__main__")
