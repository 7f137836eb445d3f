"""The attempts on a directory: one for each start of a job's command.

They lie in the store's `attempts/`, a folder for each directory. The `ckptd run` that begins an
attempt is its only writer, and needs neither the store's lock nor a daemon.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptd.layouts.candidates import STORE_SUFFIX
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.system.durable import new_file
from ckptd.types.stamp import Span

BESIDE = "beside"


@dataclass(kw_only=True)
class Attempt:
    """One start of a command. Saves go by their paths below the directory."""

    number: int
    directory: str = ""
    linked: list[str] = field(default_factory=list)  # where its links to folders of saves led
    job: str = ""
    requeues: int = 0  # as Slurm counts them
    host: str = ""
    user: str = ""
    commit: str = ""  # of the git checkout that it was started in
    began: float | None = None  # None until the directory has been made ready
    ended: float | None = None
    status: int | None = None
    resumed_from: str | None = None  # an absolute path
    step: int | None = None
    save: str | None = None  # the name that `{name}` stands for
    doubt: str | None = None  # why there was no single save to resume from
    folders: list[str] = field(default_factory=list)  # those that held saves when it began
    left: list[str] | None = None  # the saves that were there when it ended, if that was seen
    bad_since: float | None = None  # the mtime of the save for which --stop-on-bad ended it
    good_saves: int = 0  # that it made, as far as is known
    withdrawn: list[str] = field(default_factory=list)  # saves not to restore, as MTIME:PATH
    ignored: list[str] = field(default_factory=list)  # those that an order passed over, and stayed


class Author(NamedTuple):
    """An attempt, and one directory that it saves to."""

    began: float
    ended: float | None  # None while it runs, and if it was killed
    directory: str
    job: str
    attempt: int

    def began_ns(self, like_ns: int) -> int:
        """When it began, as a file's time. Some file systems keep whole seconds only."""
        return int(self.began * 1e9) if like_ns % 10**9 else math.floor(self.began) * 10**9

    def span(self, like_ns: int) -> Span:
        return Span(self.began_ns(like_ns), None if self.ended is None else int(self.ended * 1e9))

    def saves_to(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.directory}/")


def authors_since(store: Path, path: str, at_ns: int) -> Iterator[Author]:
    """Yield the attempts that save to a path, back to the last that had begun at a time."""
    for folder in store.glob("attempts/*"):
        for each in newest_first(folder):
            if each.began:
                for directory in (each.directory, *each.linked):
                    author = Author(each.began, each.ended, directory, each.job, each.number)
                    if author.saves_to(path):
                        yield author
                if each.began * 1e9 <= at_ns:
                    break


def oldest_ns(save: Checkpoint) -> int:
    return min((file.stamp.mtime_ns for file in save.members), default=0)


def spans_of(authors: Iterable[Author], save: Checkpoint) -> list[Span]:
    """The attempts that had begun by the time of a save's last file, oldest first."""
    spans = (author.span(save.stamp.mtime_ns) for author in authors)
    begun = (span for span in spans if span.began_ns <= save.stamp.mtime_ns)
    return sorted(begun, key=lambda span: span.began_ns)


def folder_of(store: Path, directory: str) -> Path:
    """A store beside its directory has no other, so there the folder holds under any mount path."""
    real = os.path.realpath(directory)
    is_beside = store.is_relative_to(real + STORE_SUFFIX)
    return store / "attempts" / (BESIDE if is_beside else blake3(os.fsencode(real)).hexdigest(8))


def read_attempts(folder: Path) -> list[Attempt]:
    """Oldest first. A file that is empty or damaged stands for one that never began."""
    return list(newest_first(folder))[::-1]


def newest_first(folder: Path) -> Iterator[Attempt]:
    """As `read_attempts`, but it reads each file only when that is asked for."""
    paths = (path for path in folder.glob("[0-9]*.json") if path.stem.isdecimal())
    for path in sorted(paths, key=lambda path: int(path.stem), reverse=True):
        content = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            content = dict(json.loads(path.read_bytes()))
        known = {item.name: content[item.name] for item in fields(Attempt) if item.name in content}
        known["number"] = int(path.stem)
        yield Attempt(**known)


def claim(folder: Path, number: int) -> bool:
    """Take a number, unless another process has."""
    try:
        (folder / f"{number}.json").open("x").close()
    except FileExistsError:
        return False
    return True


def write(folder: Path, attempt: Attempt) -> None:
    path = folder / f"{attempt.number}.json"
    with new_file(path.with_suffix(".new"), path) as file:
        file.write(json.dumps(asdict(attempt)).encode())
