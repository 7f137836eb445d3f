"""Removing the stores of runs that are gone, which hold the only copies of their saves.

A directory that cannot be found may be on a mount that is away, or on another node's disk. It is
gone only if the very mount that held it is here, without it.
"""

import contextlib
import os
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.job import turns
from ckptd.job.listed import ALIVE, Entry, Listed, jobs_in, mount_of, size_of
from ckptd.job.summary import ask_each
from ckptd.layouts.candidates import STORE_SUFFIX
from ckptd.store import attempts, disk, holder, privacy, set_aside
from ckptd.store.borrowed import BorrowedDisk
from ckptd.store.marks import FORMER_RUN
from ckptd.types.errors import CkptdError, reason
from ckptd.types.text import listing

_HUSK = (".gitignore", "private")  # what even an empty store has
_LISTED_SECONDS = 30 * 86400  # for a job whose store is not found, and may only be away
_HOSTS = "hosts"  # holds other stores, under --node-local
# What goes first and last, so that a store which is half removed has no saves, and can be pruned.
_FIRST, _LAST = ("attempts", "verdicts"), ("format", "lock", "turn")


class Orphan(NamedTuple):
    """A store none of whose jobs' directories is found."""

    store: Path
    listed: Sequence[Listed]
    objection: str | None = None  # why it stays all the same
    size_bytes: int | None = None  # None if it is not found
    mirrors: int = 0
    asides: int = 0

    @property
    def directories(self) -> list[str]:
        return sorted({each.entry.directory for each in self.listed})


def orphans(listed: Sequence[Listed]) -> list[Orphan]:
    by_store: dict[str, list[Listed]] = defaultdict(list)
    for each in listed:
        by_store[each.entry.store].append(each)
    found = ask_each({s: partial(_orphan, Path(s), each) for s, each in by_store.items()})
    silent = "It, or its run's directory, does not answer."
    every = (found.get(s, Orphan(Path(s), each, silent)) for s, each in by_store.items())
    return [orphan for orphan in every if orphan]


def _orphan(store: Path, listed: Sequence[Listed]) -> Orphan | None:
    entries, last = [each.entry for each in listed], listed[-1].entry
    try:
        paths = {path for entry in entries for path in (entry.directory, *entry.mounts)}
        if any(each.state in ALIVE for each in listed) or any(map(_is_there, paths)):
            return None
        newest = {(real, entry.host): entry for entry in entries for real in entry.mounts}
        doubt = next(filter(None, (_doubt(real, e) for (real, _), e in newest.items())), None)
        if not _is_there(str(store)):  # only its jobs can go, and no save is lost with those
            is_sure = not doubt and _is_here(str(store), last.store_mount, last.host)
            is_old = time.time() - max(each.seen for each in listed) > _LISTED_SECONDS
            return Orphan(store, listed) if is_sure or is_old else None
        if doubt:
            return Orphan(store, listed, doubt)
        contents = disk.read_catalog(store)
        return Orphan(
            store,
            listed,
            _objection(store, contents, paths),
            size_of(store),
            len(contents.catalog.mirror_bytes),
            len(set_aside.read_set_aside(store)),
        )
    except Exception as error:  # whatever it is, the store stays
        return Orphan(store, listed, f"It cannot be looked into: {reason(error).rstrip('.')}.")


def _is_there(path: str) -> bool:
    """Raises OSError if that cannot be told."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


def _is_here(path: str, mount: Any, host: str) -> bool:
    """Whether the mount on which a host had a path is in its place on this one."""
    is_in_reach = mount and (mount["share"] or host == socket.gethostname())
    return bool(is_in_reach) and mount_of(path) == mount


def _doubt(real: str, entry: Entry) -> str | None:
    """Say why a directory that is not found may still exist."""
    mount, beside = entry.mounts[real], real + STORE_SUFFIX
    if os.path.realpath(real) != real:
        return f"{real} leads to {os.path.realpath(real)}, which may only be away."
    if mount is None or mount["at"] == real:
        return f"{real} was a mount point, or could not be seen, so it may only be away."
    if entry.store == beside and os.path.isdir(beside) and not os.path.islink(beside):
        return None  # the store shows that this is the same folder, on any host
    if _is_here(real, mount, entry.host):
        return None
    if entry.host != socket.gethostname():
        return f"{real} may be on a disk of {entry.host}. Prune it there."
    return f"{real} was on another mount at {mount['at']}, which may only be away."


def _objection(store: Path, contents: disk.Contents, gone: set[str]) -> str | None:
    """Say why a store is more than what its runs have left."""
    names = set(os.listdir(store)) - {*_HUSK, _HOSTS, "lost+found"}
    if strange := sorted(name for name in names if not privacy.is_own(name)):
        return f"It holds other things too: {listing(strange)}."
    if names and not names & {"format", "attempts", "lock", "turn"}:
        return "It is not a store of ckptd."
    if "format" in names:
        disk.format_of(store)
    usual = (Path(path + STORE_SUFFIX) for path in gone)
    if holder.daemon_of(store) or any(map(turns.is_in_use, (store, *usual))):
        return "It is in use."
    watched, records = disk.read_watched(store), contents.catalog.by_name
    folders = (folder for folder in store.glob("attempts/*") if folder.name != attempts.BESIDE)
    used = {a.directory for folder in folders for a in attempts.newest_first(folder) if a.directory}
    used |= {each.directory for each in watched.values()}
    others = {path for path in used if path not in gone and os.path.realpath(path) not in gone}
    others |= {name.partition("/")[0] for name in records} - watched.keys()
    if others:
        return f"It also serves {listing(sorted(others))}."
    if contents.damaged_marks:
        return "It has a tag or rejection that cannot be read."
    every_tag = {tag for name in records for record in records[name] for tag in record.tags}
    if tags := sorted(tag for tag in every_tag if not tag.startswith(FORMER_RUN)):
        return f"It has tagged saves ({listing(tags)}), which `ckptd forget --force` drops."
    return None


def remove(orphan: Orphan) -> None:
    """Look again, since the user may have taken long to answer, and remove a store and its jobs."""
    store, listed = orphan[:2]
    with contextlib.ExitStack() as stack:
        if (store / "format").exists():
            stack.enter_context(contextlib.closing(BorrowedDisk(store)))
        if (now := _orphan(store, listed)) is None or now.objection:
            raise CkptdError((now and now.objection) or "Its run is back.")
        if now.size_bytes is not None and orphan.size_bytes is None:
            raise CkptdError("It is back.")
        jobs = jobs_in(store)
        names = set() if now.size_bytes is None else set(filter(privacy.is_own, os.listdir(store)))
        names -= {*_HUSK, _HOSTS}
        for name in sorted(names, key=lambda name: (name in _LAST, name not in _FIRST, name)):
            path = store / name
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    usual = {Path(real + STORE_SUFFIX) for each in listed for real in each.entry.mounts}
    for top in (store, *usual):
        _remove_if_empty(top)
    for each in listed:
        if now.size_bytes is None or each.entry.is_of(jobs):
            each.path.unlink(missing_ok=True)


def _remove_if_empty(top: Path) -> None:
    """A volume, or a folder with other hosts' stores, stays."""
    with contextlib.suppress(OSError):
        if os.path.ismount(top) or turns.is_in_use(top):
            return
        for path in top.glob("attempts/*/running/*.json"):  # of killed jobs with another --store
            path.unlink()
        if all(name in _HUSK for _, _, files in os.walk(top) for name in files):
            shutil.rmtree(top)
