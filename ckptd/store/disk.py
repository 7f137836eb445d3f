"""The store's directory. Every method blocks; docs/store.md describes the layout.

Invariants, which fix the order of writes:

1. Whatever is outside `staging/` is whole: it is synced there first, then renamed.
2. A mirror is in place before its verdict is, so a crash leaves at worst a mirror that no verdict
   names. That mirror, and everything in `staging/`, is removed at the next start.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from blake3 import blake3

from ckptd.store import holder, mirrors, privacy
from ckptd.store.catalog import Catalog
from ckptd.store.marks import Mark
from ckptd.store.record import Record
from ckptd.system.durable import move_into_place, new_file, sync_directory
from ckptd.types.errors import CkptdError, reason

FORMAT, MIGRATING = "2", "1-2"
_ROTTEN_KEPT = 2

_T = TypeVar("_T")
log = logging.getLogger(__name__)


class Disk:
    """Holds the store's lock, and no other state, so any thread may call it."""

    FOLDERS = ("staging", "verdicts", "mirrors", "marks")
    is_borrowed = False  # by a command, in place of a daemon: see `borrowed.py`
    is_read_only = False

    def __init__(self, path: Path) -> None:
        """Become the store's one owner, creating it if need be."""
        self.path = path
        self._lock = -1
        try:
            self._open()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise CkptdError(f"Cannot open the store {path}: {reason(error)}.") from None
            raise

    def _open(self) -> None:
        if self.path.is_file():
            raise CkptdError(f"The store {self.path} is a file. Give a directory with --store.")
        is_new = not (self.path / "format").exists()
        if is_new and any((self.path / folder).exists() for folder in self.FOLDERS):
            raise CkptdError(
                f"{self.path} holds other things and is not a ckptd store. Choose another --store."
            )
        is_empty = not any(self.path.glob("*"))
        privacy.make_private(self.path)
        if is_empty:  # or git would miss the user's own files
            hide_from_git(self.path)
        with holder.turn(self.path):
            self._take_lock()
            holder.withdraw(self.path)
        if is_new:
            self.set_format(FORMAT)
            sync_directory(self.path.parent)
        format_of(self.path)
        shutil.rmtree(self.path / "staging", ignore_errors=True)
        for folder in self.FOLDERS:
            (self.path / folder).mkdir(exist_ok=True)
        privacy.make_private(self.path)  # now for what is in it, if it could not be closed
        sync_directory(self.path)

    def _take_lock(self) -> None:
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise holder.InUse(self.path) from None

    def set_format(self, name: str) -> None:
        _write(self.path / "format.new", self.path / "format", f"{name}\n".encode())

    def close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def load(self) -> Contents:
        contents = read_catalog(self.path)
        for directory in contents.unnamed:
            shutil.rmtree(directory, ignore_errors=True)
        return contents

    def write(self, record: Record) -> None:
        self.put("verdicts", f"{record.name}\0{record.version}", record.encode())

    def erase(self, name: str, version: str) -> None:
        self.delete("verdicts", f"{name}\0{version}")

    def put(self, folder: str, key: str, data: bytes) -> None:
        """Keep a small JSON file, durably."""
        path = self._path_of(folder, key)
        if not path.parent.exists():
            path.parent.mkdir(exist_ok=True)
            sync_directory(self.path)
        _write(self._scratch(), path, data)

    def get(self, folder: str, key: str) -> bytes:
        return self._path_of(folder, key).read_bytes()

    def delete(self, folder: str, key: str) -> None:
        self._path_of(folder, key).unlink(missing_ok=True)

    def _path_of(self, folder: str, key: str) -> Path:
        return self.path / folder / f"{blake3(os.fsencode(key)).hexdigest(16)}.json"

    def _scratch(self) -> Path:
        return self.path / "staging" / uuid.uuid4().hex

    def new_staging(self) -> Path:
        directory = self._scratch()
        (directory / mirrors.FILES).mkdir(parents=True)
        return directory

    def mirror(self, version: str) -> Path:
        return self.path / "mirrors" / version

    def mirror_of(self, record: Record) -> Path:
        return mirror_path(self.path, record)

    def install(self, staged: Path, version: str) -> int:
        """Move a staged mirror into place, and return its size in bytes."""
        if self.mirror(version).exists():  # one that was found damaged, or is spread
            shutil.rmtree(self.withdraw(version), ignore_errors=True)
        size_bytes = mirrors.size_of(staged)
        move_into_place(staged, self.mirror(version))
        self.drop_rotten(version)
        return size_bytes

    def withdraw(self, version: str) -> Path:
        """Take a mirror out in one step. The caller removes the directory that is returned."""
        trash = self._scratch()
        try:
            os.rename(self.mirror(version), trash)
        except OSError:  # even a rename can need space; a part of a mirror is never served
            return self.mirror(version)
        return trash

    def set_aside(self, version: str) -> None:
        """Keep a rotten mirror for `salvage`, until it is rebuilt or others take its place."""
        with contextlib.suppress(OSError):
            (rotten := self.path / "rotten").mkdir(exist_ok=True)
            self.drop_rotten(version)
            os.rename(self.mirror(version), rotten / version)
            for old in sorted(rotten.iterdir(), key=os.path.getctime)[:-_ROTTEN_KEPT]:
                shutil.rmtree(old, ignore_errors=True)

    def drop_rotten(self, version: str) -> None:
        shutil.rmtree(self.path / "rotten" / version, ignore_errors=True)

    def note_time(self, version: str, event: str) -> None:
        with contextlib.suppress(OSError):
            (self.mirror(version) / event).touch()

    def unnote(self, version: str, event: str) -> None:
        with contextlib.suppress(OSError):
            (self.mirror(version) / event).unlink()

    def time_of(self, version: str, event: str) -> float:
        try:
            return os.stat(f"{self.path}/mirrors/{version}/{event}").st_mtime
        except OSError:
            return 0

    def node_id(self) -> str:
        """What a cluster knows this store by."""
        if not (path := self.path / "node").exists():
            _write(self._scratch(), path, uuid.uuid4().hex[:16].encode())
        return path.read_text().strip()

    def preexisting_until(self, name: str, directory: str, default_ns: int) -> int:
        """The newest ctime that a watched directory held when this store first saw it."""
        known = read_watched(self.path).get(name)
        if known and known.directory == directory:
            return known.history_ends_ns
        with contextlib.suppress(OSError):  # at worst, the next start counts fewer saves
            self.watch(Watched(name, directory, default_ns))
        return default_ns

    def watch(self, watched: Watched) -> None:
        self.put("watched", watched.name, json.dumps(watched._asdict()).encode())


class Watched(NamedTuple):
    """A root, and the time before which its saves count as preexisting."""

    name: str
    directory: str
    history_ends_ns: int


def read_watched(store: Path) -> dict[str, Watched]:
    """The directory that each name last stood for."""
    found, _ = read_all(store, "watched", lambda data: Watched(**json.loads(data)))
    return {watched.name: watched for watched in sorted(found, key=lambda w: w.history_ends_ns)}


def hide_from_git(store: Path) -> None:
    """Have git ignore a store, which may lie in a working tree."""
    with contextlib.suppress(OSError), open(store / ".gitignore", "x") as file:
        file.write("# This is a store of ckptd.\n*\n")


def read_all(
    store: Path, folder: str, decode: Callable[[bytes], _T]
) -> tuple[list[_T], list[Path]]:
    """What a folder's files hold, and those that cannot be read."""
    found, damaged = [], []
    for path in store.glob(f"{folder}/*.json"):
        try:
            found.append(decode(path.read_bytes()))
        except FileNotFoundError:
            continue
        except (OSError, ValueError, TypeError) as error:
            log.warning("Ignoring the damaged %s %s: %s.", folder.rstrip("s"), path, reason(error))
            damaged.append(path)
    return found, damaged


class Contents(NamedTuple):
    """What a store holds."""

    catalog: Catalog
    unnamed: list[Path]  # mirrors that no verdict names
    damaged_marks: list[Path]


def read_catalog(store: Path) -> Contents:
    """It needs no lock, and changes nothing."""
    catalog, unnamed = Catalog(), []
    marks, damaged_marks = read_all(store, "marks", Mark.decode)
    # If a verdict is damaged, a mirror that none names may be the last good one.
    records, damaged = read_all(store, "verdicts", Record.decode)
    for mark in marks + read_all(store, "scores", Mark.decode)[0]:
        catalog.take_mark(mark)
    for record in records:
        catalog.add(record)
    # In order, since `Space` looks at the last few.
    for directory in sorted(store.glob("mirrors/*"), key=lambda each: catalog.age_key(each.name)):
        if not catalog.by_version[directory.name]:
            unnamed.append(directory)
        elif (size_bytes := mirrors.whole_size(directory)) is not None:
            is_manifest_only = mirrors.is_manifest_only(directory)
            catalog.add_mirror(directory.name, size_bytes, is_manifest_only=is_manifest_only)
        else:
            log.warning("The mirror %s is damaged or unreadable, and is not served.", directory)
    return Contents(catalog, [] if damaged else unnamed, damaged_marks)


def mirror_path(store: Path, record: Record) -> Path:
    """The file or directory that a loader would be given."""
    files = store / "mirrors" / record.version / mirrors.FILES
    return files if record.is_directory else files / record.name.rpartition("/")[2]


def format_of(store: Path) -> str:
    """Raise unless it is a format that this release reads."""
    found = (store / "format").read_bytes()[:20].strip().decode(errors="replace")
    if found not in ("1", MIGRATING, FORMAT):
        raise CkptdError(
            f"The store {store} has format '{found}', and this ckptd reads up to format "
            f"{FORMAT}. Upgrade ckptd, or choose another --store."
        )
    return found


def _write(scratch: Path, target: Path, data: bytes) -> None:
    with new_file(scratch, target) as file:
        file.write(data)
