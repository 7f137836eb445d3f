"""Following the verdicts on the saves that a job makes."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.client.client import Client
from ckptd.job.resume import as_glob
from ckptd.resume.known import Known, KnownToDaemon, KnownToStore
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.report import ALARMS, Report, Severity, Status
from ckptd.verify.offline import Checker

_POLL_SECONDS = 1
_SLOWEST_BYTES_PER_SECOND = 10 << 20  # at which a last verdict is still waited for


@dataclass(eq=False)
class JobVerdicts:
    """Owns the verdicts on the job's saves. Its own thread and the main one poll, under a lock.

    A save is new if no file had its mtime when the command started. No clock is asked, since a
    file server's may differ, and no name, since a trainer saves to the same ones again.
    """

    _directory: str
    _store: Path
    _server: Client | None  # is asked in place of the store
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        self.bad: Report | None = None  # the first of the command's present run
        self._saves: dict[tuple[str | None, float | None], Report] = {}
        self._before_job: set[float | None] = set()
        self._before_command: set[float | None] = set()
        self._has_read = self._is_failing = False
        self._stored: tuple[object, list[Report]] = None, []  # with the state of its folder
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, name="verdicts", daemon=True)

    def begin(self) -> None:
        """The command is about to start."""
        mtimes = _mtimes(self._directory)
        is_first = self._thread.ident is None
        if is_first:
            self._before_job |= mtimes
        self.poll()
        with self._lock:
            self._before_command = mtimes | {saved_at for _, saved_at in self._saves}
            self.bad = None
        if is_first:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def saves(self) -> list[Report]:
        """Oldest first."""
        with self._lock:
            return sorted(self._saves.values(), key=lambda report: report.saved_at or 0)

    def _keep_polling(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.poll()

    def poll(self) -> None:
        try:
            reports = self._read()
        except Exception as error:  # whatever it is, training goes on
            if not (self._is_failing or self._closed.is_set()):
                self._note(f"Training goes on, but no verdicts come. {reason(error)}")
            self._is_failing = True
            return
        self._is_failing = False
        if not self._has_read:
            self._before_job |= {r.saved_at for r in reports if not r.source_exists}
            self._has_read = True
        for report in reports:
            self._take(report)

    def _read(self) -> list[Report]:
        if self._server:
            return _reports(
                KnownToDaemon(self._server, self._directory, is_directory=True, to_resume=False)
            )
        try:
            with os.scandir(self._store / "verdicts") as entries:
                files = {(entry.name, entry.inode()) for entry in entries}
            state = files, (self._store / "verdicts").stat().st_mtime_ns
        except OSError:  # no daemon has run yet, or could
            return []
        if state != self._stored[0]:
            self._stored = state, _reports(KnownToStore(self._store, as_glob(self._directory)))
        return self._stored[1]

    def _take(self, report: Report) -> None:
        if report.saved_at in self._before_job or report.status not in (Status.VALID, *ALARMS):
            return
        with self._lock:
            known = self._saves.get(key := (report.name, report.saved_at))
            if known and (known.status is report.status or not report.source_exists):
                return
            self._saves[key] = report
            is_new = report.saved_at not in self._before_command and not report.rejected
            if is_new and report.status in (Status.INVALID, Status.SUSPECT):
                self.bad = self.bad or report
        if report.status in ALARMS:
            first = next(item for item in report.findings if item.severity is not Severity.NOTE)
            self._note(
                f"{report.name} is {report.status}: {first.code}: {first.message} {first.hint}"
            )

    def await_last(self, client: Client, checker: Checker, grace_seconds: float) -> None:
        """The command has ended, so its saves are done, however they look."""
        self.poll()
        judged = {report.saved_at for report in self.saves()} | self._before_command
        if not os.path.isdir(self._directory):
            return
        for save in checker.find(self._directory, lambda _: None).checkpoints:
            if (saved_at := save.stamp.mtime_ns / 1e9) not in judged:
                seconds = grace_seconds + save.stamp.size_bytes / _SLOWEST_BYTES_PER_SECOND
                try:
                    self._take(replace(client.wait(save.path, seconds), saved_at=saved_at))
                except NoMatch:  # the daemon's settings leave it out
                    continue
                except CkptdError as error:
                    self._note(f"The verdict on {save.path} is not waited for. {error}")
                    return


def _reports(known: Known) -> list[Report]:
    """Give each report the time of its last writing.

    A verdict keeps its `saved_at` when the same bytes are written again, as they are by a run that
    goes to NaN twice in the same way. Shares have no one stamp, so their whole keeps it here too.
    """
    reports = ((record, known.catalog.report(record)) for record in known.paths)
    return [
        report if record.shares else replace(report, saved_at=record.stamp.mtime_ns / 1e9)
        for record, report in reports
    ]


def _mtimes(directory: str) -> set[float | None]:
    """The mtimes of all that is in a directory, in the form of a report's `saved_at`."""
    found: set[float | None] = set()
    for folder, _, files in os.walk(directory):
        for name in (".", *files):
            with contextlib.suppress(OSError):
                found.add(os.stat(os.path.join(folder, name)).st_mtime_ns / 1e9)
    return found
