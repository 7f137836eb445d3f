"""The store's `set-aside/`: what `ckptd run` has moved out of a trainer's way.

Each folder holds one save or pointer under `files/`, and an `about.json` that says where it was.
At every moment a whole copy is at one of the two places, so the process may be killed.
"""

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ckptd.store import privacy
from ckptd.system.durable import move_into_place, new_file, sync_directory, sync_file, sync_tree

SCRATCH = ".ckptd-moving.tmp"  # beside a target. All that it holds is a part or a second copy


class Aside(NamedTuple):
    """One thing that was set aside."""

    path: Path  # where it is now
    origin: str
    step: int | None
    why: str
    at: float

    @property
    def size_bytes(self) -> int:
        return sum(file.lstat().st_size for file in _files(self.path))


def read_set_aside(store: Path) -> list[Aside]:
    """Newest first."""
    found = []
    for about in store.glob("set-aside/*/about.json"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            content = json.loads(about.read_bytes())
            path = about.parent / "files" / os.path.basename(content["origin"])
            if os.path.lexists(path):
                found.append(Aside(path, **content))
    return sorted(found, key=lambda aside: aside.at, reverse=True)


def set_aside(store: Path, origin: Path, why: str, step: int | None = None) -> Aside:
    """Move a file, link or directory into the store."""
    _move(origin, path := _new_place(store, origin, why, step))
    return Aside(path, str(origin), step, why, time.time())


def keep_copy(store: Path, origin: Path, why: str) -> None:
    """Remember a pointer that is about to be rewritten."""
    put_in_place(_new_place(store, origin, why, None), lambda to: _copy(origin, to))


def put_back(aside: Aside) -> None:
    """Nothing may be at its origin."""
    Path(aside.origin).parent.mkdir(parents=True, exist_ok=True)
    _move(aside.path, Path(aside.origin))
    remove(aside)


def remove(aside: Aside) -> None:
    shutil.rmtree(aside.path.parents[1])


def put_in_place(target: Path, write: Callable[[Path], object]) -> None:
    """Have something written beside a target, and rename it once it is whole and synced."""
    scratch = target.with_name(SCRATCH)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(stat.S_IRWXU, parents=True)
    try:
        write(new := scratch / target.name)
        for file in _files(new):
            if not file.is_symlink():
                sync_file(file)
        sync_tree(scratch)
        move_into_place(new, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _new_place(store: Path, origin: Path, why: str, step: int | None) -> Path:
    (top := store / "set-aside").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=top))
    # Whoever may use the store can put it back.
    folder.chmod(stat.S_IMODE(top.stat().st_mode) & ~privacy.withheld(store))
    (folder / "files").mkdir()
    about = {"origin": str(origin), "step": step, "why": why, "at": time.time()}
    with new_file(folder / "about.new", folder / "about.json") as file:
        file.write(json.dumps(about).encode())
    sync_directory(top)
    sync_directory(store)
    return folder / "files" / origin.name


def _move(source: Path, target: Path) -> None:
    try:
        move_into_place(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        put_in_place(target, lambda to: _copy(source, to))
        # It leaves in one step, since a directory that is half removed may look like a save.
        (scratch := source.with_name(SCRATCH)).mkdir(exist_ok=True)
        move_into_place(source, Path(tempfile.mkdtemp(dir=scratch), source.name))
        shutil.rmtree(scratch, ignore_errors=True)
    sync_directory(source.parent)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _files(path: Path) -> list[Path]:
    if path.is_symlink() or not path.is_dir():
        return [path]
    return [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
