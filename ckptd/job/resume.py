"""The save that a command resumes from, and a writable copy of it if that is a mirror."""

import contextlib
import fcntl
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from ckptd.client.client import Client
from ckptd.job.reports import source_of
from ckptd.store import disk
from ckptd.tools.latest import latest
from ckptd.types.errors import (
    AmbiguousRef,
    BadCheckpoint,
    CkptdError,
    Denied,
    Timeout,
    Unavailable,
    reason,
)
from ckptd.types.report import Report, Status
from ckptd.verify.offline import Checker
from ckptd.watch.root import Root

_LOCK = ".lock"  # its job holds it, and its mtime is when the copy was finished


@dataclass(eq=False)
class Resume:
    """Owns the copy that the command is using. Main thread only.

    Copies lie in the store, which other nodes see if they see the mirrors.
    """

    _directory: str
    _store: Path
    _checker: Checker
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._copies = self._store / "resume"
        self._lock: IO[bytes] | None = None

    def find(self, server: Client | None) -> str | None:
        """None if there is no save yet. A `server` knows more than the store does."""
        refusal = None
        try:
            path = self._latest(self._directory, str(self._store))
        except BadCheckpoint as error:
            path, refusal = None, error
        except AmbiguousRef as error:  # a glob for DIR would be a new directory, with no save yet
            raise AmbiguousRef(
                f"{error} `ckptd run` takes no glob: give it one run's directory, or pass over the "
                "other series with --exclude."
            ) from None
        if path and Path(path).resolve().is_relative_to(self._store.resolve() / "mirrors"):
            return self._copy_mirror(Path(path))
        if server and (reports := self._ask(server)):
            path = self._with_server(server, reports, path)
        if refusal and path is None:
            raise refusal
        return path

    def _latest(self, path: str, store: str | None) -> str | None:
        where = path if os.path.lexists(path) else glob.escape(path)
        return latest(where, store, self._checker, self._note)

    def _ask(self, server: Client) -> list[Report]:
        try:
            return server._list(self._directory, to_resume=True)
        except (Unavailable, Timeout, Denied) as error:
            self._note(f"The save is chosen without the daemon's mirrors and rejections. {error}")
            return []

    def _with_server(self, server: Client, reports: list[Report], path: str | None) -> str | None:
        """The same path, unless the server disowns it or has a newer save whose source is lost."""
        sources = ((report, source_of(report, self._directory)) for report in reports)
        own = next((report for report, source in sources if path and source == Path(path)), None)
        if path and (own is None or own.status is Status.WRITING):
            return path
        if own:
            fellows = [report for report in reports if _series(report) == _series(own)]
            reports = fellows if any(map(_is_good, fellows)) else reports
            if not _is_good(own):
                self._note(f"Passing over {path}, which is {_state(own)}.")
        for report in filter(_is_good, reports):
            if report is own:
                return path
            with contextlib.suppress(BadCheckpoint):
                source = source_of(report, self._directory)
                if source and self._latest(str(source), None):
                    return str(source)
            if report.mirrored:
                fetch = partial(server.fetch, f"{report.name}@{report.version}", progress=False)
                return self._copy(report.name or "", fetch)
        if own:
            raise BadCheckpoint(f"No checkpoint in {self._directory} is valid.")
        return None

    def _copy_mirror(self, mirror: Path) -> str:
        version = mirror.resolve().relative_to(self._store.resolve()).parts[1]
        records = disk.read_catalog(self._store)[0].by_version[version]
        name = max(records, key=lambda r: (r.name.endswith(mirror.name), r.is_good, r.rank)).name

        def copy(to: Path) -> None:
            if mirror.is_dir():
                shutil.copytree(mirror, to)
            else:
                shutil.copy2(mirror, to)

        return self._copy(name, copy)

    def _copy(self, name: str, write: Callable[[Path], object]) -> str:
        """It keeps the save's name, from which many trainers take the step."""
        if Root("dir", self._directory).locate(str(self._copies)):
            raise CkptdError(f"{self._copies} is inside {self._directory}. Choose another --store.")
        self._note(f"The source of {name} is gone or damaged, so its mirror is copied.")
        try:
            self._copies.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._copies, prefix=""))
            self._lock = (folder / "new").open("wb")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / _LOCK)
            (to := folder / "copy" / name).parent.mkdir(parents=True)
            write(to)
            for path in (to, *to.rglob("*")):
                path.chmod(path.stat().st_mode | 0o200)
            self._lock.write(b"whole")
            self._lock.flush()
        except OSError as error:
            raise CkptdError(f"Cannot copy {name} to {self._copies}: {reason(error)}.") from None
        return str(to)

    def clean_up(self) -> None:
        """Remove this job's copy, and those of jobs that were killed."""
        if self._lock:
            self._lock.close()
            self._lock = None
        for path in self._copies.glob(f"*/{_LOCK}"):
            with contextlib.suppress(OSError), path.open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._remove(path.parent, path.stat())

    def _remove(self, folder: Path, lock: os.stat_result) -> None:
        """Some trainers save beside what they resumed from, and those saves must not be lost."""
        files = (path for path in (folder / "copy").rglob("*") if path.is_file())
        if lock.st_size and any(path.stat().st_mtime_ns > lock.st_mtime_ns for path in files):
            (folder / _LOCK).unlink()
            self._note(f"The command wrote to {folder / 'copy'}, so that is kept.")
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _series(report: Report) -> str:
    """A report does not name its series, and a step's number may be in a directory's name."""
    return re.sub(r"\d+", "*", report.name or "")


def _is_good(report: Report) -> bool:
    return report.status is Status.VALID and not report.rejected


def _state(report: Report) -> str:
    return "rejected" if report.rejected else report.status
