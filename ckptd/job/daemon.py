"""A job's own daemon, in a child process that is started again if it dies."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd.store import holder, privacy
from ckptd.system.durable import new_file
from ckptd.types.errors import CkptdError, reason
from ckptd.types.text import masked

WRONG_SETTING = os.EX_CONFIG  # the child's exit status
_FIRST_TRIES = 3  # a killed job's daemon needs a moment to let go of the store
_LONGEST_PAUSE_SECONDS = 300
_START_SECONDS = 60  # training is not held back for longer
_LAST_WRITES_SECONDS = 10
_LOG_BYTES = 8 << 20
_WARNINGS_KEPT = 3


@dataclass(eq=False)
class OwnDaemon:
    """A thread of its own starts each process, reads its log, and writes the public fields."""

    _arguments: Sequence[str]  # of `serve`; they overrule the free ports
    _variables: Mapping[str, str]
    _store: Path
    _note: Callable[[str], None]
    _log_as_json: bool = False
    _advertise: str | None = None

    def __post_init__(self) -> None:
        self.log = self._store / "job.log"
        self.grpc: str | None = None  # the same for each process, so that clients find the next
        self.http: str | None = None
        self.warnings: deque[str] = deque(maxlen=_WARNINGS_KEPT)  # the last that are not verdicts
        self.on_listening: Callable[[str], None] = lambda http: None
        self._process: subprocess.Popen[str] | None = None
        self._refusal: str | None = None
        self._is_missed = False
        self._started, self._stopping = threading.Event(), threading.Event()
        self._lock = threading.Lock()  # no process is started once `_stopping` is set
        self._thread = threading.Thread(target=self._keep_running, name="daemon", daemon=True)

    def pid(self) -> int | None:
        with self._lock:
            return self._process.pid if self._process else None

    def start(self) -> None:
        """Raises if a setting is wrong. Any other failure is noted, and tried again."""
        self._thread.start()
        if not self._started.wait(_START_SECONDS):
            self._note(f"The daemon is not ready after {_START_SECONDS} s, and is not waited for.")
        if self._refusal:
            raise CkptdError(self._refusal)

    def server(self) -> str | None:
        """Where clients connect: to this daemon, or to that of a job which shares the store."""
        if self.grpc:
            return self._advertise or holder.Daemon(socket.gethostname(), self.grpc).server
        with contextlib.suppress(OSError, ValueError):
            host, address = (self._store / "job.server").read_text().split()
            return holder.Daemon(host, address).server
        return None

    def stop(self, grace_seconds: float) -> None:
        """Let it finish its last saves."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._stopping.set()
            if self._process and self._process.stdin:
                os.write(self._process.stdin.fileno(), b"\n")
        if self.grpc:
            self._thread.join(grace_seconds + _LAST_WRITES_SECONDS)

    def kill(self) -> None:
        with self._lock:
            self._stopping.set()
            process = self._process
        if process:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck on a dead file system
                process.wait(1)

    def _keep_running(self) -> None:
        failures = 0
        while not self._stopping.is_set():
            status, why = self._run_once()
            if status == WRONG_SETTING and not self._started.is_set():
                self._refusal = why
                break
            failures += 1
            is_starting = not self._started.is_set() and failures < _FIRST_TRIES
            if not (is_starting or self._stopping.is_set()):
                self._tell_of_failure(why)
                self._started.set()
            self._stopping.wait(0 if is_starting else min(2**failures / 2, _LONGEST_PAUSE_SECONDS))
        self._started.set()

    def _tell_of_failure(self, why: str) -> None:
        if self._is_missed:
            return
        self._is_missed = True
        if "in use by another ckptd" in why:  # as it is on all of a job's nodes but one
            self._note(
                f"Another ckptd has the store {self._store}. Until it stops, this job has no "
                "daemon of its own, and only that one's verdicts."
            )
        else:
            what = "has died" if self.grpc else "did not start"
            self._note(f"This job's daemon {what}. {why} Training goes on, and it is tried again.")

    def _run_once(self) -> tuple[int | None, str]:
        """Its exit status, and the reason."""
        free = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        same = ["--grpc", self.grpc, "--http", self.http] if self.grpc and self.http else []
        try:
            with self._lock:
                if self._stopping.is_set():
                    return None, ""
                process = self._process = spawn([*free, *self._arguments, *same], self._variables)
        except OSError as error:
            return None, f"{reason(error)}."
        why = None
        with process:
            for line in process.stderr or ():
                if event := event_in(line):
                    self._take(event)
                    plain = f"{event['time']} {event['level'].upper()} {event['message']}\n"
                    line = line if self._log_as_json else plain
                why = line[7:].strip() if line.startswith("ckptd: ") else None
                if self.grpc:
                    self._keep(line)
        return process.returncode, why or f"Its exit status is {process.returncode}."

    def _take(self, event: dict[str, Any]) -> None:
        kind = event.get("event")
        if kind == "listening":
            self.grpc, self.http = event["grpc"], event["http"]
            self.on_listening(event["http"])
            scratch, path = self._store / "job.server.new", self._store / "job.server"
            with contextlib.suppress(OSError), new_file(scratch, path) as file:
                file.write(f"{socket.gethostname()} {self.server()}\n".encode())
        elif kind == "ready":
            if self._is_missed:
                self._note("This job's daemon is running, and judges the saves that it missed.")
            self._is_missed = False
            self._started.set()
        elif not (
            kind == "verdict" or event["level"] == "info" or event["message"] in self.warnings
        ):
            self.warnings.append(event["message"])

    def _keep(self, line: str) -> None:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags, 0o666 & ~privacy.withheld(self._store))

        with (
            contextlib.suppress(OSError),
            open(self.log, "a", errors="backslashreplace", opener=opener) as file,
        ):
            file.write(masked(line))  # a library may have written it
            if file.tell() > _LOG_BYTES:
                self.log.replace(f"{self.log}.1")


def spawn(arguments: Sequence[str], variables: Mapping[str, str]) -> "subprocess.Popen[str]":
    """`serve`, with its log as JSON on a pipe. `cli/child.py` says how it is stopped."""
    command = [sys.executable, "-P", "-m", "ckptd.cli.child", "serve", *arguments]
    return subprocess.Popen(
        [*command, "--log-format", "json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        env={**variables, "PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,
    )


def event_in(line: str) -> dict[str, Any] | None:
    """A library may write to the same stream as the log."""
    with contextlib.suppress(ValueError):
        if line.startswith('{"time": '):
            return dict(json.loads(line))
    return None
