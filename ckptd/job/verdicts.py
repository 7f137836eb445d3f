"""Following the verdicts on the saves that a job makes.

What the daemon has not judged when the command ends is checked here, without the load test.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

from ckptd.client.client import Client
from ckptd.job import links
from ckptd.job.plan import Plan
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.resume.known import UNANSWERED, Known, KnownToDaemon, KnownToStore
from ckptd.resume.sources import as_glob
from ckptd.system.directories import scanned
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.history import codes_of
from ckptd.types.report import ALARMS, LOW_SCORE, Report, Severity, Status
from ckptd.types.text import plural
from ckptd.verify.offline import Checker, Found

_POLL_SECONDS = 1
_FAST_SECONDS = 10 * _POLL_SECONDS  # between two saves
_LARGE_FOLDER = 16  # files
_WHOLE_SECONDS = 600  # twice the usual --stall-timeout
_SCORE_SECONDS = 1800  # for an evaluator to finish one more save
_SLOWEST_BYTES_PER_SECOND = 10 << 20  # at which a last verdict is still waited for

_Walked = dict[tuple[str, int], tuple[list[float], list[str]]]  # by a folder's path and ctime


@dataclass(eq=False)
class JobVerdicts:
    """Owns the verdicts on the job's saves. Its own thread and the main one poll, under a lock.

    A save is new if no file had its mtime when the command started. No clock is asked, since a
    file server's may differ, and no name, since a trainer saves to the same ones again.
    """

    _plan: Plan
    _new_client: Callable[[], Client | None]  # of the daemon, if it is there
    _checker: Checker
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._directories, self._store = self._plan.directories, self._plan.store
        self._client: Client | None = None
        self.bad: Report | None = None  # the first of the command's present run
        self.unjudged = False  # some save of that run may have no verdict
        self.searched: dict[str, Found] = {}  # once all of that run's processes had ended
        self._saves: dict[tuple[str | None, float | None], Report] = {}
        self._before_job: set[float | None] = set()
        self._before_command: set[float | None] = set()
        self._left: set[float | None] = set()  # by the last command. A rollback may move them
        self._left_behind: set[float | None] = set()  # by rollbacks
        self._present: set[float | None] = set()  # in the directory, at the last poll
        self._has_read = self._is_failing = False
        self._began_ns = 0
        self._walked: _Walked = {}
        self._stored: tuple[object, list[Report]] = None, []  # with the state of its folder
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, name="verdicts", daemon=True)

    def ignore_present(self) -> None:
        """Note what the directory holds before the job changes it. None of that is the job's."""
        self._before_job |= _mtimes(self._directories, self._walked)

    def begin(self) -> None:
        """The command is about to start."""
        mtimes, self._began_ns = _mtimes(self._directories, self._walked), time.time_ns()
        self._walked.clear()  # a command may write a file again, and leave its folder as it was
        is_first = self._thread.ident is None
        if is_first:
            self._before_job |= mtimes
        self.poll(is_before_the_job=is_first)
        with self._lock:
            self._left_behind |= self._since_bad()
            self._before_command = mtimes | self._left | {saved_at for _, saved_at in self._saves}
            self.bad, self.unjudged, self.searched = None, True, {}
        if is_first:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _daemon(self) -> Client | None:
        with self._lock:
            self._client = self._client or self._new_client()
            return self._client

    def saves(self) -> list[Report]:
        """Oldest first."""
        with self._lock:
            return sorted(self._saves.values(), key=lambda report: report.saved_at or 0)

    def may_lack_some(self) -> bool:
        """Whether saves came and went so fast that some may have fallen between two polls.

        A store drops a valid verdict once its save has neither files nor a mirror.
        """
        times = [each.saved_at or 0 for each in self.saves() if each.status is Status.VALID]
        is_fast = any(later - earlier < _FAST_SECONDS for earlier, later in pairwise(times))
        return is_fast and bool({*times} - self._present - self._left_behind)

    def last_valid(self) -> Report | None:
        """The newest valid save, other than those that a rollback leaves behind."""
        with self._lock:
            behind = self._left_behind | self._since_bad()
        valid = (each for each in reversed(self.saves()) if each.status is Status.VALID)
        return next((each for each in valid if each.saved_at not in behind), None)

    def _since_bad(self) -> set[float | None]:
        since = self.bad.saved_at if self.bad and self._plan.stop_on_bad else None
        return {at for _, at in self._saves if since and at and at >= since}

    def _keep_polling(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.poll()

    def poll(self, *, is_before_the_job: bool = False) -> None:
        try:
            reports = self._read()
        except Exception as error:  # whatever it is, training goes on
            if not (self._is_failing or self._closed.is_set()):
                self._note(f"Training goes on, but no verdicts come. {reason(error)}")
            self._is_failing = True
            return
        self._is_failing = False
        self._present = {report.saved_at for report in reports if report.source_exists}
        if not self._has_read:
            old = (r for r in reports if is_before_the_job or not r.source_exists)
            self._before_job |= {report.saved_at for report in old}
            self._has_read = True
        for report in reports:
            self._take(report)

    def _read(self) -> list[Report]:
        """A store that is full has no new verdicts, so --stop-on-bad asks the daemon first."""
        is_asked = self._plan.server or (self._plan.stop_on_bad and not self._closed.is_set())
        if client := is_asked and self._daemon():
            with contextlib.suppress(*() if self._plan.server else UNANSWERED):
                return _reports(
                    KnownToDaemon(client, directory, is_directory=True, to_resume=False)
                    for directory in self._directories
                )
        try:
            with os.scandir(self._store / "verdicts") as entries:
                files = {(entry.name, entry.inode()) for entry in entries}
            folders = (self._store / name for name in ("verdicts", "scores"))
            state = files, [folder.stat().st_mtime_ns for folder in folders if folder.exists()]
        except OSError:  # no daemon has run yet, or could
            return []
        if state != self._stored[0]:
            known = (KnownToStore(self._store, as_glob(each)) for each in self._directories)
            self._stored = state, _reports(known)
        return self._stored[1]

    def _take(self, report: Report) -> None:
        if report.saved_at in self._before_job or report.status not in (Status.VALID, *ALARMS):
            return
        with self._lock:
            known = self._saves.get(key := (report.name, report.saved_at))
            is_low = LOW_SCORE in codes_of(report)  # which may come long after rotation
            if known and (known.status is report.status or not (report.source_exists or is_low)):
                return
            self._saves[key] = report
            is_new = report.saved_at not in self._before_command and not report.rejected
            if self._plan.is_node_local:  # a whole has the time of some other node's share
                is_new &= (report.saved_at or 0) * 1e9 >= self._began_ns
            if is_new and report.status in (Status.INVALID, Status.SUSPECT):
                self.bad = min(self.bad or report, report, key=lambda each: each.saved_at or 0)
        if report.status in ALARMS:
            first = next(item for item in report.findings if item.severity is not Severity.NOTE)
            self._note(
                f"{report.name} is {report.status}: {first.code}: {first.message} {first.hint}"
            )

    def await_last(self) -> None:
        """The command has ended, so its saves are done, however they look.

        Under --stop-on-bad, a save that the daemon does not judge in time is checked here.
        """
        self.poll()
        judged = {r.saved_at for r in self.saves() if r.status is not Status.UNREADABLE}
        judged |= self._before_command
        there = filter(os.path.isdir, self._directories)
        searched = {directory: self._checker.find(directory, lambda _: None) for directory in there}
        self.searched = {} if self._plan.stop_on_bad else searched  # a leftover may still save
        found = searched.values()
        client, is_whole = self._daemon(), not any(each.failures for each in found)
        saves = [save for each in found for save in each.checkpoints]
        self._left = {save.stamp.mtime_ns / 1e9 for save in saves}
        for save in saves + self._behind([link for each in found for link in each.links]):
            if (saved_at := save.stamp.mtime_ns / 1e9) in judged:
                continue
            seconds = self._plan.grace_seconds + save.stamp.size_bytes / _SLOWEST_BYTES_PER_SECOND
            report = None
            try:
                report = client.wait(save.path, seconds) if client else None
            except NoMatch:  # the daemon does not watch it
                pass
            except CkptdError as error:
                self._note(f"The daemon's verdict on {save.path} is not waited for. {error}")
                client = None
            if report is None and self._plan.stop_on_bad:
                report = replace(self._checker.judge(save.path, listed=save).report, name=save.path)
            if report and report.status is Status.PARTIAL:
                is_whole &= not self._plan.stop_on_bad or self._await_whole(report.name, saved_at)
            elif report:
                self._take(replace(report, saved_at=saved_at))
                is_whole &= report.status is not Status.UNREADABLE
        self.unjudged = not is_whole

    def await_scores(self) -> None:
        """Wait while an evaluator with --expect has yet to see a save that could end the job.

        After a bad save, those are the ones before it: the job is about to go back to one.
        """
        client, last, give_up_at = self._daemon(), list[Report](), 0.0
        while client:
            asked = (client._backlog(directory) for directory in self._directories)
            waiting = [report for reports in asked for report in reports]
            self.poll()
            before = (self.bad.saved_at or 0) if self.bad else math.inf
            waiting = [
                report
                for report in waiting
                if report.saved_at not in self._before_command and (report.saved_at or 0) < before
            ]
            if not waiting:
                return
            if not last:
                self._note(f"Waiting for the scores of {plural(len(waiting), 'save')}.")
            if waiting != last:
                last, give_up_at = waiting, time.monotonic() + _SCORE_SECONDS
            elif time.monotonic() > give_up_at:
                self.unjudged = True
                raise CkptdError(f"No score has come for {_SCORE_SECONDS // 60} minutes.")
            time.sleep(_POLL_SECONDS / 4)

    def _await_whole(self, name: str | None, since: float) -> bool:
        """A share has no verdict until the other nodes' have come, or have been given up."""
        give_up_at = time.monotonic() + _WHOLE_SECONDS
        while not any(r.name == name and (r.saved_at or 0) >= since for r in self.saves()):
            if self.bad or time.monotonic() > give_up_at:
                return False
            time.sleep(_POLL_SECONDS)
            self.poll()
        return True

    def _behind(self, paths: Iterable[str]) -> list[Checkpoint]:
        """The new saves behind links that nothing watches, such as one that the command made."""
        plan, saves = self._plan, list[Checkpoint]()
        for link in links.leading_out(plan.directory, paths) if plan.stop_on_bad else ():
            found = () if link in plan.linked else self._checker.find(link, lambda _: None)[0]
            saves += (save for save in found if save.stamp.mtime_ns >= self._began_ns)
        return saves


def _reports(known: Iterable[Known]) -> list[Report]:
    """Give each report the time of its last writing.

    A verdict keeps its `saved_at` when the same bytes are written again, as they are by a run that
    goes to NaN twice in the same way. Shares have no one stamp, so their whole keeps it here too.
    """
    reports = ((record, each.catalog.report(record)) for each in known for record in each.paths)
    return [
        report if record.shares else replace(report, saved_at=record.stamp.mtime_ns / 1e9)
        for record, report in reports
    ]


def _mtimes(directories: Iterable[str], walked: _Walked) -> set[float | None]:
    """The mtimes of all that is in some directories, in the form of a report's `saved_at`.

    A large folder that is in `walked`, and has not changed since, is not listed again.
    """
    found, pending = set[float | None](), list(directories)
    while pending:
        with contextlib.suppress(OSError):
            status = os.stat(folder := pending.pop())
            key = folder, status.st_ctime_ns
            mtimes, below = walked.get(key) or _list(folder)
            if len(mtimes) >= _LARGE_FOLDER:
                walked[key] = mtimes, below
            found.update(mtimes, [status.st_mtime_ns / 1e9])
            pending += below
    return found


def _list(folder: str) -> tuple[list[float], list[str]]:
    """The mtimes of a folder's files, and its subdirectories."""
    mtimes, below = [], []
    with scanned(folder) as entries:
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=False):
                    below.append(os.path.join(folder, entry.name))
                else:
                    mtimes.append(entry.stat().st_mtime_ns / 1e9)
            except OSError:  # it is gone, or is a link to nothing
                continue
    return mtimes, below
