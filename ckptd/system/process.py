"""A child process that runs one module's functions, under limits, at low priority.

It is started from a fresh interpreter, since gRPC does not survive a fork, and it exits when its
standard input closes, so that not even `kill -9` of the parent leaves it behind.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

import psutil

from ckptd.system import memory, priority
from ckptd.types.errors import reason
from ckptd.types.text import human_size

_LEVEL_SECONDS = 600  # for which a worker that was started again for want of CPU does not yield
_START_SECONDS = 600
_POLL_SECONDS = 0.05
_SLOW_POLL_SECONDS = 0.2  # each look takes a core from the trainer, so a long call gets fewer
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "0",  # it would forbid the restricted unpickler
}
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from {} import main; main(*sys.argv[2:])"
)


def command_for(module: str, *arguments: str | int) -> list[str]:
    """A command that calls a module's `main` with these as text, and imports from where we do."""
    path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    return [sys.executable, "-P", "-c", _BOOT.format(module), path, *map(str, arguments)]


def arguments_in(command: list[str], module: str) -> list[str]:
    """The arguments that `command_for` was given. There are none in any other command."""
    return command[5:] if command[3:4] == [_BOOT.format(module)] else []


class WorkerFailed(Exception):
    """The call gave no result. The text completes the sentence "The worker ..."."""


class WorkerDied(WorkerFailed):
    """The worker's process ended, perhaps for reasons that are not the call's."""


class WorkerHung(WorkerFailed):
    """The worker's process made no progress, and was killed."""


class Worker:
    """A child process that runs the functions of one module.

    One caller at a time may use it. After a failure, the next call starts a new process.
    """

    def __init__(self, module: str, patience_seconds: float) -> None:
        """A call fails once the process has used no CPU time and done no I/O for so long."""
        self.still_seconds = 0.0  # for how long the call under way has made no progress
        self._module = module
        self._patience_seconds = patience_seconds
        self._running: tuple[Popen[bytes], Connection] | None = None
        self._yields, self._level_until = False, -math.inf
        self.closed = False

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._discard()

    def close(self) -> None:
        """End the process for good. Any thread may call this; a call under way then fails."""
        self.closed = True
        if running := self._running:
            running[0].kill()

    def warm_up(self) -> None:
        """Start the process, unless it is running, and wait until it has imported the module."""
        if self._running and self._running[0].poll() is None:
            return
        self._discard()
        if self.closed:
            raise WorkerFailed("was shut down")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            try:
                process = Popen(
                    command_for(__name__, self._module, theirs.fileno()),
                    stdin=PIPE,
                    stdout=DEVNULL,
                    stderr=DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ENVIRONMENT,
                    process_group=0,  # Ctrl-C is for the parent to handle
                )
            except OSError as error:
                raise WorkerFailed(f"could not start ({reason(error)})") from None
            self._running = process, Connection(ours.detach())
        try:
            self._yields = False  # nobody gains if it is slow to start
            self._exchange(None, _START_SECONDS, None)
            self._yield()
        except WorkerFailed:
            self._discard()
            raise

    def call(
        self,
        function: str,
        *args: Any,
        seconds: float,
        memory_bytes: int,
        yield_seconds: float = math.inf,
    ) -> Any:
        """Run one of the module's functions, within limits of time and memory.

        A call that is starved of CPU after `yield_seconds` goes on at the parent's priority.
        Without the privilege for that, it raises `WorkerDied`, and the next process has it.
        """
        self.warm_up()
        try:
            return self._exchange((function, args), seconds, memory_bytes, yield_seconds)
        finally:
            self._yield()

    def _yield(self) -> None:
        if self._running and not self._yields and time.monotonic() > self._level_until:
            self._yields = True
            with contextlib.suppress(OSError, psutil.Error):
                priority.lower(self._running[0].pid)

    def _stop_yielding(self, pid: int) -> None:
        self._yields = False
        if not priority.restore(pid):
            self._level_until = time.monotonic() + _LEVEL_SECONDS
            raise WorkerDied("got no CPU time")

    def _exchange(
        self,
        request: Any,
        seconds: float,
        memory_bytes: int | None,
        yield_seconds: float = math.inf,
    ) -> Any:
        assert self._running
        process, connection = self._running
        deadline, yield_until = time.monotonic() + seconds, time.monotonic() + yield_seconds
        starvation = None
        try:
            if request:
                connection.send(request)
            progress, moved_at = None, time.monotonic()
            watched, pause = psutil.Process(process.pid), _POLL_SECONDS
            while not connection.poll(_POLL_SECONDS if starvation else pause):
                pause = min(1.25 * pause, _SLOW_POLL_SECONDS)
                if (now := _progress(watched)) != progress:
                    progress, moved_at = now, time.monotonic()
                self.still_seconds = time.monotonic() - moved_at
                if request and self.still_seconds > self._patience_seconds:
                    raise WorkerHung(f"made no progress for {self._patience_seconds:g} seconds")
                if self._yields and time.monotonic() > yield_until:
                    starvation = starvation or priority.StarvationWatch(process.pid)
                    if starvation.is_starved():
                        self._stop_yielding(process.pid)
                if self.closed or time.monotonic() > deadline:
                    raise WorkerFailed(f"gave no answer within {seconds:.0f} seconds")
                if memory_bytes and _private_bytes(watched) > memory_bytes:
                    raise WorkerFailed(f"needed more than {human_size(memory_bytes)} of memory")
            succeeded, value = connection.recv()
        except (EOFError, OSError, psutil.Error):
            self._discard()
            raise WorkerDied(f"died with status {process.returncode}") from None
        except BaseException:
            self._discard()
            raise
        finally:
            self.still_seconds = 0
        if not succeeded:
            raise WorkerFailed(f"raised {value}")
        return value

    def _discard(self) -> None:
        running, self._running = self._running, None
        if running:
            process, connection = running
            process.kill()
            connection.close()
            if process.stdin:
                process.stdin.close()
            with contextlib.suppress(TimeoutExpired):  # stuck on a dead file system
                process.wait(1)


def _progress(process: psutil.Process) -> tuple[Any, ...]:
    try:
        return process.cpu_times()[:2], process.io_counters()
    except (AttributeError, ValueError, psutil.AccessDenied):  # not every kernel counts I/O
        return process.cpu_times()[:2], process.num_ctx_switches()


def _private_bytes(process: psutil.Process) -> int:
    """Resident memory, less the mapped files that the kernel can drop at any time."""
    used = process.memory_info()
    return int(used.rss - getattr(used, "shared", 0))


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _yield_to_training() -> None:
    with contextlib.suppress(AttributeError, OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, the kernel should take this before the trainer


def main(module_name: str, fd: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(fd))
    try:
        with memory.never_collected():
            module = importlib.import_module(module_name)
    except Exception as error:
        connection.send((False, f"{type(error).__name__}: {error}"))
        return
    _yield_to_training()
    connection.send((True, None))
    while True:
        function, args = connection.recv()
        try:
            answer = True, getattr(module, function)(*args)
        except Exception as error:
            answer = False, f"{type(error).__name__}: {error}"
        connection.send(answer)
