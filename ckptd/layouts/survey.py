"""Listing a directory as the checkpoints that it holds, itself among them if it has a layout."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckptd.layouts import kinds, membership, names
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import LOCAL, DirEntry, FileSystem
from ckptd.layouts.folder import Folder
from ckptd.types.stamp import Stamp

Entries = Sequence[DirEntry]

_PEEKS = 64  # subdirectories that are looked into, to learn whether there are other checkpoints


@dataclass
class Listing:
    """What one directory holds."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    subdirectories: list[str] = field(default_factory=list)  # those that are no checkpoint's part
    data_sets: dict[str, int] = field(default_factory=dict)  # the number of files, by series
    linked_out: list[str] = field(default_factory=list)  # links to directories that are not watched


@dataclass(frozen=True)
class Surveyor:
    """`top` is the watched directory. Without one, a link may lead to any weights."""

    candidates: Candidates = field(default_factory=Candidates)
    top: str | None = None
    fs: FileSystem = LOCAL

    def listing(self, path: str, name: str, known: Collection[str] = ()) -> Listing:
        """One that is gone is empty; one that cannot be read raises OSError.

        A `known` name stays a checkpoint whatever its first bytes, or its other files, have become.
        """
        entries, listing = self.fs.entries(path), Listing()
        own = self._own_entries(path, name, entries, known)
        series: dict[str, list[DirEntry]] = defaultdict(list)
        for entry in entries:
            child = f"{name}/{entry.name}"
            if own is not None and entry.name in own:
                continue
            if entry.is_dir(follow_symlinks=False):
                if self.candidates.worth_entering(child):
                    listing.subdirectories.append(entry.name)
            elif self.candidates.barred(child):
                continue
            elif entry.is_file(follow_symlinks=False):
                series[names.series_of(child)].append(entry)
            elif self.top and os.path.isdir(entry.path) and not _is_within(entry.path, self.top):
                listing.linked_out.append(entry.path)
        for glob, files in series.items():
            self._add_files(listing, name, glob, files, known)
        if own is not None:
            is_alone = not (
                listing.checkpoints or self._hold_checkpoints(path, listing.subdirectories)
            )
            is_root = self.top is not None and "/" not in name
            suffix = "" if is_alone and not is_root else "/."
            mine = [entry for entry in entries if entry.name in own]
            listing.checkpoints.append(self._gather(name + suffix, path + suffix, mine))
        return listing

    def owns(self, path: str, name: str, known: Collection[str]) -> set[str]:
        """The entries of a directory that are parts of it, if it is a checkpoint."""
        return self._own_entries(path, name, self.fs.entries(path), known) or set()

    def at(self, path: str, *, copy_of: str | None = None) -> Checkpoint | None:
        """The checkpoint that a user means by a path. All that is in a copy belongs to it."""
        status = self.fs.stat(path)
        name = copy_of or os.path.basename(os.path.abspath(path))
        if not stat.S_ISDIR(status.st_mode):
            return Checkpoint(name, path, Stamp.of(status))
        entries = self.fs.entries(path)
        if not copy_of:
            if (own := self._own_entries(path, name, entries, ())) is None:
                return None
            entries = [entry for entry in entries if entry.name in own]
        return self._gather(name, path, entries)

    def walk(self, top: str) -> Iterator[tuple[str, Listing | OSError]]:
        """Yield the path and the listing of each directory in a tree."""
        pending = [(top.rstrip("/") or "/", os.path.basename(os.path.abspath(top)))]
        while pending:
            path, name = pending.pop()
            try:
                listing = self.listing(path, name)
            except OSError as error:
                yield path, error
            else:
                yield path, listing
                pending += [(os.path.join(path, s), f"{name}/{s}") for s in listing.subdirectories]

    def _own_entries(
        self, path: str, name: str, entries: Entries, known: Collection[str]
    ) -> set[str] | None:
        entries = [
            entry for entry in entries if not self.candidates.excluded(f"{name}/{entry.name}")
        ]
        return membership.own_entries(
            self._folder(path, entries), was_one=name in known or f"{name}/." in known
        )

    def _add_files(
        self, listing: Listing, run: str, glob: str, files: Entries, known: Collection[str]
    ) -> None:
        if len(files) > names.DATA_SET_FILES:
            forced = [file for file in files if self.candidates.forced(f"{run}/{file.name}")]
            if not forced and self.candidates.accepts(
                f"{run}/{files[0].name}", files[0].path, self.fs
            ):
                listing.data_sets[glob] = len(files)
            files = forced
        for entry in files:
            name = f"{run}/{entry.name}"
            if name in known or self.candidates.accepts(name, entry.path, self.fs):
                with contextlib.suppress(FileNotFoundError):
                    stamp = Stamp.of(entry.stat(follow_symlinks=False))
                    listing.checkpoints.append(Checkpoint(name, entry.path, stamp))

    def _gather(self, name: str, path: str, entries: Entries) -> Checkpoint:
        files: list[File] = []
        temporary: list[Stamp] = []
        pending = [("", entries)]
        while pending:
            prefix, entries = pending.pop()
            for entry in entries:
                relative = prefix + entry.name
                if self.candidates.excluded(f"{name}/{relative}") or membership.is_clutter(
                    entry.name
                ):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append((f"{relative}/", self.fs.entries(entry.path)))
                elif not entry.is_symlink() or self._may_follow(entry, path):
                    with contextlib.suppress(FileNotFoundError):
                        if not stat.S_ISREG((status := entry.stat()).st_mode):
                            continue
                        if membership.is_unfinished(entry.name):
                            temporary.append(Stamp.of(status))
                        else:
                            files.append(File(relative, entry.path, Stamp.of(status)))
        return Checkpoint.of_directory(name, path, files, temporary)

    def _may_follow(self, link: DirEntry, directory: str) -> bool:
        if not os.path.isfile(link.path):
            return False
        if self.top:
            return _is_within(link.path, self.top)
        in_hub_cache = Path(os.path.realpath(link.path)).parent.name == "blobs"
        return (
            in_hub_cache
            or _is_within(link.path, directory)
            or membership.looks_like_weights(link.name)
        )

    def _folder(self, path: str, entries: Entries) -> Folder:
        below = frozenset(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return Folder(self.fs, path, frozenset(entry.name for entry in entries) - below, below)

    def _hold_checkpoints(self, path: str, subdirectories: list[str]) -> bool:
        if any(map(names.is_step_directory, subdirectories)):
            return True
        for name in sorted(subdirectories)[:_PEEKS]:
            with contextlib.suppress(OSError):
                folder = self._folder(below := os.path.join(path, name), self.fs.entries(below))
                if any(map(membership.looks_like_weights, folder.files)) or any(
                    k.claims(folder) for k in kinds.KINDS
                ):
                    return True
        return False


def _is_within(path: str, top: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(top))
