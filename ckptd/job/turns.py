"""One job at a time in a directory, and one choice of save for all of its nodes.

Each `ckptd run` keeps a small file that says what it is doing. The first to claim an attempt's
number leads it: once no command is running, it makes the directory ready and records the choice,
which the job's other nodes then take. Nothing here rests on `flock`, which many cluster file
systems keep to one host, nor on two hosts' clocks.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from ckptd.store import attempts, holder
from ckptd.store.attempts import Attempt
from ckptd.types.errors import CkptdError

BEAT_SECONDS = 2.0
_SILENT_BEATS = 10  # after which a process on another host counts as dead
_POLL_SECONDS = 0.1


@dataclass
class Presence:
    """What one `ckptd run` is doing."""

    job: str
    host: str
    machine: str  # within which process ids mean the same
    process: tuple[int, float]  # an id, and when that process was created
    command: tuple[int, float] | None = None
    attempt: int = 0  # the last that it has led or joined
    is_running: bool = False
    beats: int = 0


class Turns:
    """Owns this process's file. The main thread changes it, and a thread of its own rewrites it."""

    def __init__(
        self,
        folder: Path,
        running: Sequence[Path],
        directory: str,
        job: str,
        note: Callable[[str], None],
    ) -> None:
        """`folder` holds the attempts, and `running` the file of each `ckptd run`.

        The first of those is the directory's. The others are for the folders that it links to.
        """
        self._folder, self._directory, self._note = folder, directory, note
        name = f"{uuid.uuid4().hex}.json"
        self._path, *self._linked = (each / name for each in running)
        self._own = Presence(job, socket.gethostname(), this_machine(), process_of(os.getpid()))
        self._heard: dict[Path, tuple[int, float, bool]] = {}  # beats, since when, ever changed
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_beating, name="presence", daemon=True).start()

    def take(self) -> Attempt:
        """Wait for the next attempt. It has not begun if it falls to this process to lead it.

        Raises OSError if the store cannot be written.
        """
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._fellows()  # another job is refused even if the attempts cannot be recorded
        self._folder.mkdir(parents=True, exist_ok=True)
        while True:
            fellows = self._fellows()
            last = (attempts.read_attempts(self._folder) or [Attempt(number=0)])[-1]
            had, in_it = self._own.attempt, [f for f in self._fellows() if f.attempt == last.number]
            if not last.began and any(f in in_it for f in fellows if f.command):
                raise CkptdError(
                    f"Another node of job {self._own.job} has begun, but could not record its "
                    f"save in {self._folder}. Is that disk full?"
                )
            is_open = any(each.is_running or not last.began for each in in_it)
            is_missed = had and last.began and last.job == self._own.job
            if last.number > had and (is_open or is_missed):
                if last.began:
                    self._set(attempt=last.number, is_running=True)
                    if not (self._folder / f"{last.number + 1}.json").exists():
                        return last
                    self._set(attempt=had, is_running=False)
                time.sleep(_POLL_SECONDS)
                continue
            self._set(attempt=last.number + 1, is_running=False)
            if attempts.claim(self._folder, last.number + 1):
                self._await_commands()
                self._set(is_running=True)
                return Attempt(number=last.number + 1)
            self._set(attempt=had)

    def _await_commands(self) -> None:
        if any(each.is_running for each in self._fellows()):
            self._note("Waiting for the command to end on the job's other nodes.")
        while any(each.is_running for each in self._fellows()):
            time.sleep(_POLL_SECONDS)

    def started(self, pid: int) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            self._set(command=process_of(pid))

    def ended(self) -> None:
        with contextlib.suppress(OSError):
            self._set(command=None, is_running=False)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed.set()
            self._path.unlink(missing_ok=True)
            for path in self._linked:
                with contextlib.suppress(OSError):
                    path.unlink()
                    os.removedirs(path.parent)

    def _fellows(self) -> list[Presence]:
        """The job's other living nodes. Raises if anything else is at work in the directory."""
        while None in (lives := {p: self._lives(p, o) for p, o in self._read().items()}).values():
            time.sleep(_POLL_SECONDS)
        living = [other for path, other in self._read().items() if lives.get(path, True)]
        for path in (path for path, is_alive in lives.items() if not is_alive):
            with contextlib.suppress(OSError):
                path.unlink()
        for other in living:
            if other.machine == self._own.machine and not exists(other.process) and other.command:
                raise CkptdError(
                    f"The command of job {other.job} has outlived its `ckptd run`, and may still "
                    f"save to {self._directory}. End process {other.command[0]} first."
                )
            if other.job != self._own.job:
                raise CkptdError(
                    f"Job {other.job} on {other.host} is using {self._directory}. If this is "
                    "another node of that job, give both the same --job."
                )
        return living

    def _read(self) -> dict[Path, Presence]:
        found = {}
        own = (self._path, *self._linked)
        for path in {other for each in own for other in each.parent.glob("*.json")} - {*own}:
            if (other := _presence_in(path)) and other.attempt:
                found[path] = other
        return found

    def _lives(self, path: Path, other: Presence) -> bool | None:
        """None while a process on another machine has yet to show either way."""
        if other.machine == self._own.machine:
            return exists(other.process) or exists(other.command)
        now = time.monotonic()
        beats, since, has_beaten = self._heard.setdefault(path, (other.beats, now, False))
        if other.beats != beats:
            self._heard[path] = other.beats, now, True
            return True
        return False if now - since > _SILENT_BEATS * BEAT_SECONDS else has_beaten or None

    def _set(self, **changes: object) -> None:
        with self._lock:
            vars(self._own).update(changes, beats=self._own.beats + 1)
            if not self._closed.is_set():
                self._write(self._path)
                for path in self._linked:
                    with contextlib.suppress(OSError):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        self._write(path)

    def _write(self, path: Path) -> None:
        (scratch := path.with_suffix(".new")).write_text(json.dumps(asdict(self._own)))
        scratch.replace(path)

    def _keep_beating(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._set()


def is_in_use(store: Path) -> bool:
    """Whether a job is at work in one of a store's directories, or lately was on another host."""
    for path in store.glob("attempts/*/running/*.json"):
        if (other := _presence_in(path)) and other.machine == this_machine():
            if exists(other.process) or exists(other.command):
                return True
        elif other and time.time() - path.stat().st_mtime < holder.STALE_SECONDS:
            return True
    return False


def _presence_in(path: Path) -> Presence | None:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return Presence(**json.loads(path.read_bytes()))
    return None


def this_machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def process_of(pid: int) -> tuple[int, float]:
    return pid, round(psutil.Process(pid).create_time() - psutil.boot_time(), 2)


def exists(process: tuple[int, float] | None) -> bool:
    """An id can be used again, so the process must also be as old as it was."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process and abs(process_of(process[0])[1] - process[1]) < 2:
            return bool(psutil.Process(process[0]).status() != psutil.STATUS_ZOMBIE)
    return False
