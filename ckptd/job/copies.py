"""A writable copy in the store's `gathered/`, of a spread save that cannot be put in place."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ckptd.types.errors import CkptdError, reason

_LOCK = ".lock"  # its job holds it, and its mtime is when the copy was finished


@dataclass(eq=False)
class Copies:
    """Owns the copy that the command is using. Main thread only."""

    _store: Path
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._copies = self._store / "gathered"
        self._lock: IO[bytes] | None = None

    def make(self, name: str, write: Callable[[Path], object]) -> str:
        """Make a writable copy under the save's name, from which many trainers take the step."""
        self._note(f"{name} is spread over nodes and will be saved over, so it is gathered apart.")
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
