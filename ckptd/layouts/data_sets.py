"""Telling the samples of a data set from the saves of a run.

Samples say nothing of a model, in their names or in their first keys, and they come in a crowd:
many, and far faster than a trainer saves. Both must hold, so no run is lost for its length.
"""

import contextlib
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ckptd.formats import foreign, registry
from ckptd.layouts import filesystem, names
from ckptd.layouts.filesystem import DirEntry, FileSystem

_FEWEST = 32  # more than a run has parts
_SECONDS_APART = 10  # preprocessing is faster than this, and training between two saves slower
_SHORTEST_BYTES = 64  # before any key
_PEEKS = 6  # files in a directory, and directories at a level, that are looked into
_LEVELS = 2  # as in `train/class/subject/`

_SAVES_KEY = re.compile(
    rb"(?<![a-z_])(weight|bias|param|step)|_parameters|global_step|state_dict|optim|model|epoch"
    rb"|lora_|actor|critic|policy"
)
_LEAST_STRIDE = 10  # samples are counted one by one, and steps go in strides

_T = TypeVar("_T")


class _Sample(NamedTuple):
    """An estimate of the samples in some directories."""

    files: float
    mtimes: list[float]  # of those that were looked at

    @property
    def is_a_crowd(self) -> bool:
        if self.files < _FEWEST or len(self.mtimes) < 2:
            return False
        gap = statistics.median(b - a for a, b in pairwise(sorted(self.mtimes)))
        return gap * len(self.mtimes) / self.files < _SECONDS_APART


class DataSets:
    """Remembers what it has seen of each directory, so it serves one pass over a tree."""

    def __init__(self, fs: FileSystem) -> None:
        self._fs = fs
        self._samples: dict[tuple[str, int], _Sample] = {}
        self._folders = cache(self._list_folders)

    def among(
        self, path: str, files: Sequence[DirEntry], levels: int
    ) -> tuple[str, list[DirEntry]]:
        """The top of the data set that some of a directory's files belong to, and those files.

        It may reach so many `levels` above the directory.
        """
        most, above = len(files), path
        for _ in range(min(levels, _LEVELS) if 0 < most < _FEWEST else 0):
            most *= len(self._folders(above := os.path.dirname(above)))
        if most < _FEWEST:  # so a small run's files are not read, and cannot hang its listing
            return "", []
        alike, own = self._alike(files)
        for level in range(min(levels, _LEVELS) + 1) if alike else ():
            if (self._below(path, level) if level else own).is_a_crowd:
                return path, alike
            path = os.path.dirname(path)
        return "", []

    def _alike(self, files: Iterable[DirEntry]) -> tuple[list[DirEntry], _Sample]:
        by_suffix: dict[str, list[DirEntry]] = defaultdict(list)
        for file in files:
            if not names.is_like_a_save(file.name):
                by_suffix[os.path.splitext(file.name)[1]].append(file)
        alike, mtimes = [], []
        for group in by_suffix.values():
            if _go_in_strides(group):
                continue
            with contextlib.suppress(OSError):
                peeked = _spread(group)
                if all(self._is_a_sample(file, len(group)) for file in peeked):
                    mtimes += [file.stat().st_mtime for file in peeked]
                    alike += group
        return alike, _Sample(len(alike), mtimes)

    def _is_a_sample(self, file: DirEntry, fellows: int) -> bool:
        """An empty or damaged file shows nothing, and is taken for one only in a crowd."""
        head = filesystem.head(self._fs, file.path, registry.HEAD_BYTES)
        is_tensors = (len(head) > _SHORTEST_BYTES and registry.looks_like_checkpoint(head)) or (
            fellows >= _FEWEST and foreign.is_checkpoint_name(file.name)
        )
        return is_tensors and not _SAVES_KEY.search(head)

    def _entries(self, path: str) -> Sequence[DirEntry]:
        with contextlib.suppress(OSError):
            return self._fs.entries(path)
        return ()

    def _list_folders(self, path: str) -> list[DirEntry]:
        return [entry for entry in self._entries(path) if entry.is_dir(follow_symlinks=False)]

    def _below(self, path: str, depth: int) -> _Sample:
        """None are counted unless most directories that are looked into have some."""
        if (path, depth) not in self._samples:
            below = self._folders(path)
            found = _Sample(0, [])
            if not depth:
                found = self._alike(
                    e for e in self._entries(path) if e.is_file(follow_symlinks=False)
                )[1]
            elif below and not any(names.parse(entry.name).states_progress for entry in below):
                each = [self._below(entry.path, depth - 1) for entry in _spread(below)]
                if 2 * sum(bool(sample.files) for sample in each) > len(each):
                    files = len(below) * statistics.mean(sample.files for sample in each)
                    found = _Sample(files, [at for sample in each for at in sample.mtimes[:1]])
            self._samples[path, depth] = found
        return self._samples[path, depth]


def _go_in_strides(files: Sequence[DirEntry]) -> bool:
    steps = (names.step_of(file.name) for file in files[: 2 * _FEWEST])
    numbers = [step for step in steps if step is not None]
    return len(numbers) > _PEEKS and math.gcd(*numbers) >= _LEAST_STRIDE


def _spread(items: Sequence[_T]) -> Sequence[_T]:
    return items[:: max(1, len(items) // _PEEKS)][:_PEEKS]
