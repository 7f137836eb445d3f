"""The save that a command resumes from, and a writable copy of it if that is a mirror."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from ckptd.client.client import Client
from ckptd.resume.known import UNANSWERED, Known, KnownToDaemon, KnownToStore
from ckptd.resume.latest import find
from ckptd.types.errors import AmbiguousRef, CkptdError, reason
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
        where = as_glob(self._directory)
        known: list[Known] = [KnownToStore(self._store, where)]
        try:
            if server:
                known.append(
                    KnownToDaemon(server, self._directory, is_directory=True, to_resume=True)
                )
        except UNANSWERED as error:
            self._note(f"The save is chosen without the daemon's mirrors and rejections. {error}")
        try:
            best = find(where, known, self._checker, self._note)
        except AmbiguousRef as error:  # a glob for DIR would be a new directory, with no save yet
            raise AmbiguousRef(
                f"{error} `ckptd run` takes no glob: give it one run's directory, or pass over the "
                "other series with --exclude."
            ) from None
        if best and best.record and best.holder is not None:
            return self._copy(best.record.name, partial(known[best.holder].bring, best.record))
        return best.where if best else None

    def _copy(self, name: str, write: Callable[[Path], object]) -> str:
        """Make a writable copy under the save's name, from which many trainers take the step."""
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


def as_glob(directory: str) -> str:
    """A directory that is not there yet would be taken for a pattern."""
    return directory if os.path.lexists(directory) else glob.escape(directory)
