"""Listing a directory as the checkpoints that it holds."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptd.layouts import names
from ckptd.layouts.candidates import Candidates
from ckptd.types.stamp import Stamp


class Checkpoint(NamedTuple):
    name: str
    path: str
    stamp: Stamp


@dataclass
class Listing:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    subdirectories: list[str] = field(default_factory=list)  # their own names
    data_sets: dict[str, int] = field(default_factory=dict)  # the number of files, by series


def list_directory(
    path: str, name: str, candidates: Candidates, known: Collection[str] = ()
) -> Listing:
    """One that is gone is empty; one that cannot be read raises OSError. Links are skipped.

    A `known` name stays a candidate whatever its first bytes have become.
    """
    listing = Listing()
    series: dict[str, list[tuple[str, os.DirEntry[str]]]] = defaultdict(list)
    for entry in _entries(path):
        child = f"{name}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            if candidates.worth_entering(child):
                listing.subdirectories.append(entry.name)
        elif entry.is_file(follow_symlinks=False) and not candidates.barred(child):
            series[names.series_of(child)].append((child, entry))
    for glob, files in series.items():
        if len(files) > names.DATA_SET_FILES:
            forced = [file for file in files if candidates.forced(file[0])]
            if not forced and candidates.accepts(files[0][0], files[0][1].path):
                listing.data_sets[glob] = len(files)
            files = forced
        for child, entry in files:
            if child in known or candidates.accepts(child, entry.path):
                try:
                    stamp = Stamp.of(entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                listing.checkpoints.append(Checkpoint(child, entry.path, stamp))
    return listing


def walk(top: str, candidates: Candidates) -> Iterator[tuple[str, Listing | OSError]]:
    """Yield the path and the listing of each directory in a tree."""
    pending = [(top, os.path.basename(os.path.abspath(top)))]
    while pending:
        path, name = pending.pop()
        try:
            listing = list_directory(path, name, candidates)
        except OSError as error:
            yield path, error
        else:
            yield path, listing
            pending += [(os.path.join(path, s), f"{name}/{s}") for s in listing.subdirectories]


def _entries(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []
