"""A checkpoint as found on disk, before any of it is read."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from blake3 import blake3

from ckptd.layouts import names
from ckptd.types.stamp import Stamp


class File(NamedTuple):
    """One member of a checkpoint."""

    path: str  # within its checkpoint
    location: str  # where to open it
    stamp: Stamp


class Checkpoint(NamedTuple):
    """A file, or a directory's files, as they were listed."""

    name: str
    path: str
    stamp: Stamp
    files: tuple[File, ...] | None = None  # a directory's members; None for a single file
    is_filling: bool = False  # a writer's temporary file is the newest thing in it
    is_plain: bool = False  # a directory of no known layout
    depth: int = 0  # how far below a step directory it lies, as that step's only checkpoint
    pattern: str = ""  # the user's glob that makes a series of directories with unrelated names
    required: tuple[str, ...] = ()  # the user's globs, each of which a member must match
    expected: frozenset[str] | None = None  # the parts that earlier saves show that it should have
    beside: tuple[File, ...] = ()  # what a step's only file was saved with: copied, and not judged
    left_out: tuple[str, ...] = ()  # what lies with it and is no member, logs aside
    links: tuple[str, ...] = ()  # those that were saved with it, and may not be followed
    grows_in_seconds: float = 0  # if nothing changes, a file that is left out then joins it

    @property
    def step_directory(self) -> str:
        """What stands for it in its series: the step directory that it lies in, or itself."""
        return self.name.rsplit("/", self.depth)[0]

    @property
    def series(self) -> str:
        return names.series_of(self.step_directory, self.pattern)

    @property
    def progress(self) -> tuple[int, ...]:
        return names.progress(self.step_directory)

    @property
    def run(self) -> str:
        return names.run_of(self.step_directory)

    @property
    def is_directory(self) -> bool:
        return self.files is not None

    @property
    def step(self) -> int | None:
        """As its name states it."""
        return names.step_of(self.step_directory)

    @property
    def members(self) -> tuple[File, ...]:
        if self.files is None:
            return (File(os.path.basename(self.path), self.path, self.stamp),)
        return self.files

    @property
    def paths(self) -> list[str]:
        """Of all that it has, mirrored or not."""
        return [*(file.path for file in self.members), *self.left_out, *self.links]

    @classmethod
    def of_directory(
        cls, name: str, path: str, files: list[File], temporary: list[Stamp]
    ) -> Checkpoint:
        """Its stamp has a digest of its members for an inode, and moves with a temp file."""
        files = sorted(files)
        digest = blake3(repr([(os.fsencode(f.path), *f.stamp[:3]) for f in files]).encode())
        mtime_ns = max((file.stamp.mtime_ns for file in files), default=0)
        stamp = Stamp(
            int.from_bytes(digest.digest(7), "little"),
            sum(file.stamp.size_bytes for file in files),
            mtime_ns,
            max((s.ctime_ns for s in (*(file.stamp for file in files), *temporary)), default=0),
        )
        return cls(name, path, stamp, tuple(files), any(s.mtime_ns >= mtime_ns for s in temporary))


@dataclass
class Listing:
    """What one directory holds."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    subdirectories: list[str] = field(default_factory=list)  # those that are no checkpoint's part
    data_set: str = ""  # the top of the one that some of its files belong to
    links: list[str] = field(default_factory=list)  # to directories, or to files named as weights
    passed_over: list[str] = field(default_factory=list)  # for a temporary name, but perhaps runs

    @property
    def notes(self) -> set[str]:
        """What a user must hear of, since it is not checked."""
        notes = {
            f"Skipping {path}, whose name looks temporary. --include overrules this."
            for path in self.passed_over
        }
        if top := self.data_set:
            notes.add(
                f"Skipping the files in {top} that look like a data set. --include overrules this."
            )
        return notes
