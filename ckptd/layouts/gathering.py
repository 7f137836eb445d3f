"""Collecting the files below a directory that is one checkpoint."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from ckptd.layouts import membership
from ckptd.layouts.candidates import Candidates, matches
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import DirEntry, FileSystem
from ckptd.system import places
from ckptd.types.stamp import Stamp


def gather(
    fs: FileSystem,
    name: str,
    path: str,
    entries: Sequence[DirEntry],
    candidates: Candidates,
    top: str | None,
    required: Sequence[str],
) -> Checkpoint:
    """Logs and temporary files are left out, unless they are `required`."""
    files: list[File] = []
    temporary: list[Stamp] = []
    pending = [("", entries)]
    while pending:
        prefix, entries = pending.pop()
        for entry in entries:
            relative = prefix + entry.name
            is_clutter = membership.is_clutter(entry.name) and not matches(relative, required)
            if is_clutter or candidates.excluded(f"{name}/{relative}"):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append((f"{relative}/", fs.entries(entry.path)))
            elif not entry.is_symlink() or _may_follow(entry, path, top):
                with contextlib.suppress(FileNotFoundError):
                    if not stat.S_ISREG((status := entry.stat()).st_mode):
                        continue
                    if any(map(membership.is_unfinished, relative.split("/"))):
                        temporary.append(Stamp.of(status))
                    else:
                        files.append(File(relative, entry.path, Stamp.of(status)))
    return Checkpoint.of_directory(name, path, files, temporary)


def _may_follow(link: DirEntry, directory: str, top: str | None) -> bool:
    if not os.path.isfile(link.path):
        return False
    if top:
        return is_within(link.path, top)
    in_hub_cache = Path(os.path.realpath(link.path)).parent.name == "blobs"
    return (
        in_hub_cache or is_within(link.path, directory) or membership.looks_like_weights(link.name)
    )


def is_within(path: str, top: str) -> bool:
    return places.below(top, path) is not None
