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
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptd.store import mirrors
from ckptd.store.catalog import Catalog
from ckptd.store.record import Record
from ckptd.types.durable import move_into_place, sync_directory
from ckptd.types.errors import CkptdError, reason

FORMAT = 1
_FOLDERS = ("staging", "verdicts", "mirrors")

log = logging.getLogger(__name__)


class Disk:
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
        self.path.mkdir(parents=True, exist_ok=True)
        marker = self.path / "format"
        is_new = not marker.exists()
        if is_new and any((self.path / folder).exists() for folder in _FOLDERS):
            raise CkptdError(
                f"{self.path} holds other things and is not a ckptd store. Choose another --store."
            )
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CkptdError(
                f"The store {self.path} is in use by another ckptd, "
                "so give this one its own --store."
            ) from None
        if is_new:
            _write(self.path / "format.new", marker, b"%d\n" % FORMAT)
            sync_directory(self.path.parent)
        require_format(self.path)
        shutil.rmtree(self.path / "staging", ignore_errors=True)
        for folder in _FOLDERS:
            (self.path / folder).mkdir(exist_ok=True)
        sync_directory(self.path)

    def close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def load(self) -> Catalog:
        catalog, unnamed = read_catalog(self.path)
        for directory in unnamed:
            shutil.rmtree(directory, ignore_errors=True)
        return catalog

    def write(self, record: Record) -> None:
        _write(self._scratch(), self._verdict_path(record.name, record.version), record.encode())

    def erase(self, name: str, version: str) -> None:
        self._verdict_path(name, version).unlink(missing_ok=True)

    def _verdict_path(self, name: str, version: str) -> Path:
        key = blake3(os.fsencode(f"{name}\0{version}")).hexdigest(16)
        return self.path / "verdicts" / f"{key}.json"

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
        if self.mirror(version).exists():  # one that was found damaged
            shutil.rmtree(self.withdraw(version), ignore_errors=True)
        size_bytes = sum(file.size_bytes for file in mirrors.list_files(staged))
        move_into_place(staged, self.mirror(version))
        return size_bytes

    def withdraw(self, version: str) -> Path:
        """Take a mirror out in one step. The caller removes the directory that is returned."""
        trash = self._scratch()
        try:
            os.rename(self.mirror(version), trash)
        except OSError:  # even a rename can need space; a part of a mirror is never served
            return self.mirror(version)
        return trash

    def mark_read(self, version: str) -> None:
        with contextlib.suppress(OSError):
            (self.mirror(version) / "last-read").touch()

    def last_read(self, version: str) -> float:
        try:
            return (self.mirror(version) / "last-read").stat().st_mtime
        except OSError:
            return 0

    def history_ends(self, name: str, directory: str, default_ns: int) -> int:
        """The newest ctime that a watched directory held when this store first saw it."""
        known = read_watched(self.path).get(name)
        if known and known.directory == directory:
            return known.history_ends_ns
        path = self.path / "watched" / f"{blake3(os.fsencode(name)).hexdigest(16)}.json"
        with contextlib.suppress(OSError):  # at worst, the next start counts fewer saves
            path.parent.mkdir(exist_ok=True)
            _write(
                self._scratch(),
                path,
                json.dumps(Watched(name, directory, default_ns)._asdict()).encode(),
            )
        return default_ns


class Watched(NamedTuple):
    name: str
    directory: str
    history_ends_ns: int


def read_watched(store: Path) -> dict[str, Watched]:
    """The directory that each name last stood for."""
    found = {}
    for path in store.glob("watched/*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            watched = Watched(**json.loads(path.read_bytes()))
            found[watched.name] = watched
    return found


def read_catalog(store: Path) -> tuple[Catalog, list[Path]]:
    """The catalog, and the mirrors that no verdict names. It needs no lock, and changes nothing."""
    catalog, all_read, unnamed = Catalog(), True, []
    for path in store.glob("verdicts/*.json"):
        try:
            catalog.add(Record.decode(path.read_bytes()))
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            log.warning("Ignoring the damaged verdict %s: %s.", path, reason(error))
            all_read = False  # so one of the mirrors may be the last good one, and is left alone
    for directory in store.glob("mirrors/*"):
        if not catalog.by_version[directory.name]:
            unnamed.append(directory)
        elif (size_bytes := mirrors.whole_size(directory)) is not None:
            catalog.mirror_bytes[directory.name] = size_bytes
        else:
            log.warning("The mirror %s is damaged or unreadable, and is not served.", directory)
    return catalog, unnamed if all_read else []


def mirror_path(store: Path, record: Record) -> Path:
    """The file or directory that a loader would be given."""
    files = store / "mirrors" / record.version / mirrors.FILES
    return files if record.is_directory else files / record.name.rpartition("/")[2]


def require_format(store: Path) -> None:
    if (found := (store / "format").read_bytes()[:20].strip()) != b"%d" % FORMAT:
        raise CkptdError(
            f"The store {store} has format '{found.decode(errors='replace')}', and this "
            f"ckptd reads format {FORMAT}. Upgrade ckptd, or choose another --store."
        )


def _write(scratch: Path, target: Path, data: bytes) -> None:
    try:
        with open(scratch, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        move_into_place(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)
