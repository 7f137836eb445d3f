"""A user's list of jobs: a small file for each `ckptd run`, which says where its store is.

All that a store knows of saves stays there. An entry holds what must be known without the store,
which may be on another node's disk, or on a mount that is away: whether the job lives, and how it
ended. Its process keeps the file's time fresh, and at its end renames it from `.json` to `.ended`.
"""

import contextlib
import json
import os
import re
import socket
import stat
import threading
import time
import uuid
from collections.abc import Callable, Container
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ckptd.job import turns
from ckptd.job.plan import Plan
from ckptd.store import attempts, holder, location
from ckptd.system.birth import birth_ns
from ckptd.system.durable import new_file
from ckptd.types.errors import reason

RUNNING, UNWATCHED = ALIVE = "running", "unwatched"
_LARGEST_BYTES = 1 << 20
_LAST_WRITE_SECONDS = 3
_SHARED = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|wekafs|panfs|cifs|smb3|fuse\.glusterfs")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What one `ckptd run` says of itself."""

    job: str
    directory: str
    store: str
    host: str
    machine: str  # these three as in a `Presence`
    process: tuple[int, float]
    command: tuple[int, float] | None = None
    began: float
    mounts: dict[str, Any]  # `mount_of` each real directory
    store_mount: Any
    server: str | None = None  # --server
    credentials: dict[str, str] = field(default_factory=dict)  # the names of files
    http: str | None = None  # where its own daemon listens
    has_tls: bool = False
    page: str | None = None
    outcome: str | None = None
    status: int | None = None

    def is_of(self, jobs_here: Container[str]) -> bool:
        """Whether its store is the one of that name here, and not one on its own node's disk."""
        return self.host == socket.gethostname() or not self.command or self.job in jobs_here


class Listed(NamedTuple):
    """An entry as it was read."""

    entry: Entry
    path: Path
    owner: int
    state: str
    seen: float  # its last sign of life


class Listing:
    """Owns a job's entry. A thread of its own writes it, so a slow home holds up no training."""

    def __init__(self, plan: Plan, note: Callable[[str], None]) -> None:
        self._plan, self._note = plan, note
        self._path = location.job_list() / f"{uuid.uuid4().hex}.json"
        self.entry = Entry(
            job=plan.job,
            directory=plan.directory,
            store=str(plan.store),
            host=socket.gethostname(),
            machine=turns.this_machine(),
            process=turns.process_of(os.getpid()),
            began=time.time(),
            mounts={real: mount_of(real) for real in map(os.path.realpath, plan.directories)},
            store_mount=mount_of(str(plan.store)),
            server=plan.server,
            credentials=dict(plan.credentials),
            has_tls=plan.has_tls,
        )
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="listing", daemon=True)
        self._thread.start()

    def listening(self, http: str) -> None:
        own = f"{'https' if self._plan.has_tls else 'http'}://{named(http, self.entry.host)}"
        self._set(http=http, page=f"{(self._plan.external_url or own).rstrip('/')}/")

    def started(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._set(command=turns.process_of(pid))

    def end(self, outcome: str, status: int) -> None:
        self._set(outcome=outcome, status=status)

    def wait(self) -> None:
        self._thread.join(_LAST_WRITE_SECONDS)

    def _set(self, **changes: Any) -> None:
        with self._lock:
            self.entry = replace(self.entry, **changes)
        self._changed.set()

    def _keep_writing(self) -> None:
        written, has_failed = None, False
        while True:
            self._changed.clear()
            entry = self.entry
            try:
                self._write(entry, is_new=entry is not written)
                written = entry
            except OSError as error:
                if not has_failed:
                    where = f"{self._path.parent}: {reason(error)}"
                    self._note(f"`ckptd jobs` may not know of this job. Cannot write to {where}.")
                has_failed = True
            if entry.outcome:
                return
            self._changed.wait(holder.RENEWAL_SECONDS)

    def _write(self, entry: Entry, *, is_new: bool) -> None:
        path = self._path
        try:
            os.utime(path)  # which works on a full disk too
        except FileNotFoundError:
            if "~" in path.parts:
                raise OSError("this user has no home") from None
            path.parent.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
            is_new = True
        if is_new:
            with new_file(path.with_suffix(".new"), path) as file:
                file.write(json.dumps(asdict(entry)).encode())
        if entry.outcome:
            path.rename(path.with_suffix(".ended"))


def read(folder: Path, *, with_ended: bool = True) -> list[Listed]:
    """Oldest first. Raises OSError if the folder is there and cannot be listed."""
    try:
        paths = [folder / name for name in os.listdir(folder)]
    except FileNotFoundError:
        return []
    found = {}
    for path in paths:
        if path.suffix == ".json" or (with_ended and path.suffix == ".ended"):
            for each in _read(path) or _read(path.with_suffix(".ended")):  # it may end just now
                found[path.stem] = each
    return sorted(found.values(), key=lambda each: each.entry.began)


def _read(path: Path) -> list[Listed]:
    """Empty if it is gone or damaged. It may be another user's file, so nothing is assumed."""
    with contextlib.suppress(
        OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError
    ):
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            status, content = os.fstat(file.fileno()), dict(json.loads(file.read(_LARGEST_BYTES)))
        entry = Entry(**{f.name: content[f.name] for f in fields(Entry) if f.name in content})
        texts = entry.job, entry.directory, entry.store, entry.host, entry.http or ""
        if all(type(text) is str for text in texts) and type(entry.began) is float:
            state = _state_of(entry, status.st_mtime)
            return [Listed(entry, path, status.st_uid, state, status.st_mtime)]
    return []


def _state_of(entry: Entry, seen: float) -> str:
    if entry.outcome:
        return entry.outcome
    if entry.machine != turns.this_machine():
        return RUNNING if time.time() - seen < holder.STALE_SECONDS else "lost"
    if turns.exists(entry.process):
        return RUNNING
    return UNWATCHED if turns.exists(entry.command) else "killed"


def named(address: str, host: str) -> str:
    """Put a host's name in an address that stands for all of that host's."""
    ip, _, port = address.rpartition(":")
    return f"{host}:{port}" if ip in ("0.0.0.0", "[::]") else address


def mount_of(path: str) -> dict[str, Any] | None:
    """What tells the mount that holds a path, or would, from any other. None if it is not known.

    A device's name or number does not, since it changes from one mount to the next.
    """
    real, at, share = Path(os.path.realpath(path)), "/", None
    with contextlib.suppress(OSError):  # psutil would read /etc/mtab, which may be a stale file
        for line in Path("/proc/self/mounts").read_bytes().splitlines():
            source, point, kind = map(_unescaped, line.split(b" ")[:3])
            if len(point) >= len(at) and real.is_relative_to(point):
                at, share = point, source if _SHARED.fullmatch(kind) else None
        return {"at": at, "share": share, "inode": os.stat(at).st_ino, "birth_ns": birth_ns(at)}
    return None


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), word))


def jobs_in(store: Path) -> set[str]:
    """The ids of those that have made an attempt there."""
    return {a.job for folder in store.glob("attempts/*") for a in attempts.newest_first(folder)}


def size_of(store: Path) -> int:
    """A file with several links counts once."""
    sizes = {}
    for folder, _, files in os.walk(store):
        for name in files:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
