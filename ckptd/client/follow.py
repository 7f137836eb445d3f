"""Keeping a symlink at the newest valid version of a ref.

The versions live in a hidden directory beside the link, each under its own digits. The one that the
link had before is kept too, for whoever is still reading it.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ckptd.client import fetch
from ckptd.client.client import Client
from ckptd.client.reloads import Reload, Update
from ckptd.system.durable import move_into_place, sync_directory
from ckptd.types.errors import CkptdError, Unavailable
from ckptd.types.report import Report

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30

log = logging.getLogger(__name__)


class Follower:
    """Owns the link and its versions, by a file lock. Its watching thread only sets `_newest`."""

    def __init__(self, client: Client, ref: str, dest: str, reloads: Sequence[Reload]) -> None:
        self._client, self._ref, self._reloads = client, ref, reloads
        self._link = Path(os.path.abspath(dest))
        self._home = self._link.with_name(f".{self._link.name}.ckptd")
        self._taken = self._home / "taken"  # links to the last version that every reload took
        self._news = threading.Event()
        self._newest: Report | CkptdError | None = None
        self._due: list[Reload] = []
        self._due_for: Report | None = None

    def run(self) -> Iterator[Path]:
        """Yields each version's path once the link has it and everyone has been told."""
        with self._ownership():
            threading.Thread(target=self._watch, daemon=True).start()
            pause = None
            while True:
                if self._news.wait(pause):
                    pause = None
                self._news.clear()
                if isinstance(report := self._newest, CkptdError):
                    raise report
                assert report
                try:
                    with fetch.as_plain_error(str(self._link)):
                        path = self._take(report)
                except CkptdError as error:
                    pause = (
                        min(2 * pause, _LONGEST_RETRY_SECONDS) if pause else _FIRST_RETRY_SECONDS
                    )
                    log.warning("%s Trying again in %g s.", error, pause)
                else:
                    pause = None
                    yield path

    @contextlib.contextmanager
    def _ownership(self) -> Iterator[None]:
        link = self._link
        with contextlib.ExitStack() as stack:
            with fetch.as_plain_error(str(link)):
                is_empty = link.is_dir() and not link.is_symlink() and not os.listdir(link)
                if os.path.lexists(link) and not link.is_symlink() and not is_empty:
                    raise CkptdError(f"{link} is in the way. `follow` makes a symlink there.")
                if is_empty:
                    link.rmdir()
                self._home.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(self._home / "lock", "a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CkptdError(f"Another `follow` is keeping {link}.") from None
            except OSError:  # some network file systems have no locks
                pass
            yield

    def _watch(self) -> None:
        has_complained = False
        while True:
            try:
                for report in self._client.watch(self._ref):
                    self._newest = report
                    self._news.set()
                return
            except Unavailable as error:
                if not has_complained:
                    log.warning("%s Waiting for it.", error)
                has_complained = True
                time.sleep(_FIRST_RETRY_SECONDS)
            except CkptdError as error:
                self._newest = error
                self._news.set()
                return

    def _take(self, report: Report) -> Path:
        leaf = (report.name or "").removesuffix("/.").rpartition("/")[2]
        if leaf in ("", ".", "..") or not (report.version or "").isalnum():
            raise CkptdError(f"The daemon announced the impossible name {report.name}.")
        path = self._home / (report.version or "") / leaf
        if report is not self._due_for:
            current = _target_of(self._link)
            self._clear_all_but(path, current)
            earlier = path if path.exists() else current
            get = partial(fetch.fetch, dest=str(path), progress=False, sync=True, earlier=earlier)
            self._client._with_version(f"{report.name}@{report.version}", get, chunks=True)
            sync_directory(self._home)
            self._point(self._link, path)
            log.info("%s is now %s@%s.", self._link, report.name, (report.version or "")[:12])
            self._due_for = report
            self._due = [] if _target_of(self._taken) == current == path else list(self._reloads)
        while self._due:
            previous = _target_of(self._taken)
            self._due[0](Update(report, path, previous if previous and previous.exists() else None))
            del self._due[0]
        self._point(self._taken, path)
        return path

    def _point(self, link: Path, path: Path) -> None:
        (new := self._home / "new").unlink(missing_ok=True)
        new.symlink_to(os.path.relpath(path, link.parent))
        move_into_place(new, link)

    def _clear_all_but(self, *paths: Path | None) -> None:
        kept = {path.parent for path in (*paths, _target_of(self._taken)) if path}
        for directory in self._home.iterdir():
            if directory not in kept and directory.is_dir() and not directory.is_symlink():
                shutil.rmtree(directory, ignore_errors=True)


def _target_of(link: Path) -> Path | None:
    return Path(os.path.normpath(link.parent / os.readlink(link))) if link.is_symlink() else None
