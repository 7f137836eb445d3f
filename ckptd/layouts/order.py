"""The order in which the saves of a series were made.

A save's *moment* is its mtime, so that a run that rolls back to an earlier step is followed. But
a copy writes files back to back in no useful order. Saves that are found together, with no time
for training between them, therefore share one moment, and their steps decide.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ckptd.layouts.names import progress
from ckptd.types.stamp import Stamp

_COPY_GAP_NS = 900_000_000
_COPY_NS_PER_BYTE = 10  # 100 MB/s


class Rank(NamedTuple):
    """Sorts saves from oldest to newest."""

    moment_ns: int
    progress: tuple[int, ...]
    mtime_ns: int
    name: str

    @classmethod
    def of(cls, name: str, moment_ns: int, stamp: Stamp) -> "Rank":
        return cls(moment_ns, progress(name), stamp.mtime_ns, name)


def is_clearly_later(stamp: Stamp, other: Stamp) -> bool:
    """Later by more than it takes to copy it."""
    return stamp.mtime_ns - other.mtime_ns > _COPY_GAP_NS + stamp.size_bytes * _COPY_NS_PER_BYTE


def rank_saves(saves: Iterable[tuple[str, Stamp, Rank | None]]) -> dict[str, Rank]:
    """Rank the saves of one series that await a verdict. One that has a rank keeps it."""
    groups: list[list[tuple[str, Stamp, Rank | None]]] = []
    for save in sorted(saves, key=lambda save: save[1].mtime_ns):
        if not groups or is_clearly_later(save[1], groups[-1][-1][1]):
            groups.append([])
        groups[-1].append(save)

    ranks = {}
    for group in groups:
        fixed = [rank.moment_ns for _, _, rank in group if rank]
        moment_ns = max(fixed) if fixed else group[-1][1].mtime_ns
        for name, stamp, rank in group:
            ranks[name] = rank or Rank.of(name, moment_ns, stamp)
    return ranks
