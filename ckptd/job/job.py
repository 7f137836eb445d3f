"""A job from start to end: resume, run, restart, and sum up."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptd.client.client import Client
from ckptd.job.command import Command, with_latest
from ckptd.job.daemon import OwnDaemon
from ckptd.job.family import Family
from ckptd.job.resume import Resume
from ckptd.job.signals import Signals
from ckptd.job.verdicts import JobVerdicts
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.report import Status
from ckptd.types.text import listing, plural
from ckptd.verify.offline import Checker

_BAD_SAVE, _CANNOT_EXECUTE, _NOT_FOUND = 1, 126, 127  # the last two as in a shell


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the user asked for. Paths are absolute."""

    directory: str
    store: Path
    command: Sequence[str]
    variables: Mapping[str, str]  # the command's environment, less the two that a job sets
    credentials: Mapping[str, str]  # by `Client`'s keywords
    server: str | None  # in place of a daemon of the job's own
    has_peers: bool  # its own daemon knows saves that its store does not
    restarts: int
    stop_on_bad: bool
    grace_seconds: float


@dataclass(eq=False)
class Job:
    """Takes over the process's signals and children. Main thread only.

    Once the command runs, nothing that goes wrong with ckptd ends it or changes its status.
    """

    _plan: Plan
    _daemon: OwnDaemon | None
    _checker: Checker
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        plan = self._plan
        self._signals = Signals()
        self._family = Family(self._daemon.pid if self._daemon else lambda: None)
        self._resume = Resume(plan.directory, plan.store, self._checker, self._note)
        self._remote = self._client() if plan.server else None
        self._verdicts = JobVerdicts(plan.directory, plan.store, self._remote, self._note)
        self._starts = 0

    def run(self) -> int:
        """The exit status."""
        try:
            with self._signals.interruptible():
                self._start()
            return self._run_with_restarts()
        finally:
            self._finish()

    def _server(self) -> str | None:
        return self._daemon.server() if self._daemon else self._plan.server

    def _client(self) -> Client | None:
        server = self._server()
        return Client(server, **self._plan.credentials) if server else None  # type: ignore[arg-type]

    def _start(self) -> None:
        if self._daemon:
            self._daemon.start()
            if self._daemon.http:
                self._note(
                    f"Watching {self._plan.directory}. The status page is at {self._daemon.http}, "
                    f"and clients take --server {self._server()}."
                )
        elif self._remote:
            try:  # no such save exists, and the refusal says whether one would be judged
                self._remote.wait(os.path.join(self._plan.directory, "ckptd-probe.pt"), 0)
            except CkptdError as error:
                if isinstance(error, NoMatch) and "not in a watched directory" in str(error):
                    self._note(
                        f"{self._plan.server} does not watch {self._plan.directory}, "
                        "so saves go unchecked."
                    )

    def _run_with_restarts(self) -> int:
        plan, signals, status = self._plan, self._signals, None
        while not signals.stop:
            path = None
            with signals.interruptible():
                path = self._prepare()
            signals.waiting.clear()  # a command that is starting has no handlers for them yet
            if signals.stop:
                break
            try:
                command = self._spawn(path)
            except OSError as error:
                self._note(f"Cannot run {plan.command[0]}: {reason(error)}.")
                return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
            status = self._see_through(command)
            if status == 0 or signals.stop or self._starts > plan.restarts:
                return status
            self._note(
                f"The command failed with status {status}. "
                f"This is restart {self._starts} of {plan.restarts}."
            )
        return 128 + (signals.stop or 0) if status is None else status

    def _prepare(self) -> str | None:
        self._resume.clean_up()
        asks = self._plan.server or self._plan.has_peers
        with (self._client() if asks else None) or contextlib.nullcontext() as client:
            path = self._resume.find(client)
        self._verdicts.begin()
        self._note(f"Resuming from {path}." if path else "There is no save to resume from yet.")
        return path

    def _spawn(self, path: str | None) -> Command:
        ours = {"CKPTD_SERVER": self._server(), "CKPTD_LATEST": path}
        ours |= {f"CKPTD_{key.upper()}": file for key, file in self._plan.credentials.items()}
        variables = {k: v for k, v in {**self._plan.variables, **ours}.items() if v is not None}
        command = Command(with_latest(self._plan.command, path), variables, self._signals)
        self._starts += 1
        return command

    def _must_end(self) -> bool:
        if bad := self._plan.stop_on_bad and self._verdicts.bad:
            self._note(f"Ending the command, since {bad.name} is {bad.status}.")
        return bool(bad)

    def _see_through(self, command: Command) -> int:
        """Wait for the command, for what it leaves behind, and for its last verdicts."""
        signals = self._signals
        status = command.wait(self._must_end, self._family)
        was_stopped = bool(signals.stop)
        with signals.interruptible():
            if status or command.was_ended or was_stopped:
                self._end_leftovers(command)
            if not self._family.left():  # or one may still be saving
                self._await_verdicts()
        if command.was_ended:
            return _BAD_SAVE
        if status == 0 and self._plan.stop_on_bad and self._verdicts.bad and not was_stopped:
            if self._starts <= self._plan.restarts:
                with signals.interruptible():
                    self._end_leftovers(command)
            return _BAD_SAVE
        return status

    def _end_leftovers(self, command: Command) -> None:
        """They would hold the GPUs, and go on saving beside the next run."""
        if not (left := self._family.left()):
            return
        self._note(f"Ending {plural(len(left), 'leftover')} of the command's processes.")
        is_signalled = command.was_ended or self._signals.stop
        self._family.ask_to_end(signalled_group=command.group if is_signalled else None)
        if not self._signals.stop:  # after a stop, one may be making a long last save
            self._family.kill()
        if left := self._family.left():
            self._note(f"Processes {listing([str(p.pid) for p in left])} are still running.")

    def _await_verdicts(self) -> None:
        try:
            if client := self._client():
                with client:
                    self._verdicts.await_last(client, self._checker, self._plan.grace_seconds)
        except Exception as error:  # whatever it is, the status stays the command's
            self._note(f"The last verdict is not waited for. {reason(error)}")

    def _finish(self) -> None:
        if self._daemon:
            with self._signals.interruptible():
                self._daemon.stop(self._plan.grace_seconds)
            self._daemon.kill()
        self._verdicts.close()
        with self._signals.interruptible():
            self._resume.clean_up()
            if self._starts:
                self._verdicts.poll()
                self._sum_up()
        if self._remote:
            self._remote.close()

    def _sum_up(self) -> None:
        saves = self._verdicts.saves()
        counts = Counter(report.status for report in saves)
        text = f"{plural(len(saves), 'save')} judged" if saves else "No save was judged"
        if saves:
            text += f": {', '.join(f'{count} {status}' for status, count in counts.items())}"
        if self._starts > 1:
            text += f", with {plural(self._starts - 1, 'restart')}"
        valid = [report.name for report in saves if report.status is Status.VALID]
        self._note(f"{text}. The last valid one is {valid[-1]}." if valid else f"{text}.")
        if self._daemon and self._daemon.grpc:
            for warning in list(self._daemon.warnings):
                self._note(f"The daemon warned: {warning}")
            self._note(f"The mirrors and the daemon's log are in {self._plan.store}.")
