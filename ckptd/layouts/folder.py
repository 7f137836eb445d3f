"""A directory as a layout sees it: the names in it, and little else."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from ckptd.layouts import filesystem, names
from ckptd.layouts.filesystem import FileSystem
from ckptd.system import places

_SIBLINGS = 8  # how many are looked into
_SMALL_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Folder:
    """A directory with the names that were listed in it. Its methods may look at the disk."""

    fs: FileSystem
    path: str
    files: frozenset[str]
    subdirectories: frozenset[str]
    prefix: str = ""  # its path within its checkpoint, with a slash at the end unless empty
    known_as: str = ""  # a mirror's directory is not called what its checkpoint is
    # Layouts ask about the whole folder for each name in it, so the answers are kept.
    _matches: dict[re.Pattern[str], list[re.Match[str]]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @cached_property
    def name(self) -> str:
        return self.known_as or os.path.basename(places.absolute(self.path))

    @cached_property
    def is_step(self) -> bool:
        """Whether it is named as one save among several, as `checkpoint-500` is."""
        return not self.prefix and names.parse(self.name).is_step_directory

    @property
    def steps(self) -> tuple[str, ...]:
        """The names of the directories that lead to it from the top of its checkpoint."""
        return tuple(self.prefix.split("/")[:-1])

    def matching(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        if pattern not in self._matches:
            found = filter(None, map(pattern.fullmatch, self.files))
            self._matches[pattern] = sorted(found, key=lambda match: match.string)
        return self._matches[pattern]

    def has(self, pattern: re.Pattern[str]) -> bool:
        return bool(self.matching(pattern))

    def a_sibling_has(self, file: str) -> bool:
        """Whether another directory of the same series holds this file.

        A save that has only begun shows its layout by the other saves of its series.
        """
        parent, series = os.path.dirname(places.absolute(self.path)), names.series_of(self.name)
        if self.prefix or series == self.name:
            return False
        try:
            siblings = (entry for entry in self.fs.entries(parent) if entry.name != self.name)
            alike = (entry.path for entry in siblings if names.series_of(entry.name) == series)
            return any(
                filesystem.exists(self.fs, f"{path}/{file}") for path in islice(alike, _SIBLINGS)
            )
        except OSError:
            return False

    def head(self, file: str) -> bytes:
        return filesystem.head(self.fs, os.path.join(self.path, file), _SMALL_FILE_BYTES)
