"""The order of the saves of a series: the one that was made last is the newest.

Each save gets a *moment* once, and keeps it whatever becomes of its name, its mode, its times or
the files beside it. Only this module gives one. The first rule that fits decides:

| The save | Its moment |
|---|---|
| is one that has a moment: touched, renamed, added to or rotated | stays (`Sighting.known_ns`) |
| was seen being made in a cluster | the cluster's time (`Sighting.cluster_ns`) |
| was found with a time still to come | just before the saves of later steps |
| was written right after another, too soon for any training | the other's, so steps decide |
| any other | when its weights were written, so that a rollback is followed |

A new save's moment is then raised to just after:

- the newest save's, if its step is further on or the clock has stepped back (`Sighting.following`);
- that of the save which it has replaced, whatever their mtimes say (`replacing`).
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckptd.layouts import membership, parts
from ckptd.layouts.checkpoint import Checkpoint

CLOCK_SKEW_NS = 600 * 10**9  # two hosts' clocks may disagree by so much


class Rank(NamedTuple):
    """A save's place in its series. Ranks sort from oldest to newest."""

    moment_ns: int
    progress: tuple[int, ...]
    mtime_ns: int
    name: str


class Sighting(NamedTuple):
    """All that is known of a save's time when it is listed."""

    own: Rank  # by its own times alone
    copy_ns: int  # how long a copy of it may take
    found_at_ns: int | None = None  # None if it was seen as it was made
    known_ns: int | None = None
    cluster_ns: int | None = None
    least_ns: int = 0

    @classmethod
    def of(cls, save: Checkpoint, found_at_ns: int | None = None) -> Sighting:
        files = parts.written_together(save)
        weights = [file for file in files if membership.looks_like_weights(file.path)] or files
        made_ns = weights[-1].stamp.made_ns if weights else save.stamp.made_ns
        own = Rank(made_ns, save.progress, save.stamp.mtime_ns, save.name)
        return cls(own, save.stamp.copy_ns, found_at_ns)

    @property
    def is_believed(self) -> bool:
        return not self.found_at_ns or self.own.mtime_ns <= self.found_at_ns + CLOCK_SKEW_NS

    def after(self, rank: Rank) -> Sighting:
        return self._replace(least_ns=max(self.least_ns, rank.moment_ns + 1))

    def following(self, newest: Rank, now_ns: int, *, is_new_name: bool) -> Sighting:
        """Put it after the newest save that has a verdict, if it must be newer than that.

        An old save that is copied back with its times is neither fresh nor further on.
        """
        is_fresh = abs(self.own.moment_ns - now_ns) <= CLOCK_SKEW_NS
        is_further = is_new_name and self.own.progress[:2] > newest.progress[:2]
        has_clock_stepped_back = is_fresh and newest.moment_ns > now_ns
        return self.after(newest) if is_further or has_clock_stepped_back else self


def place(saves: Collection[Sighting]) -> dict[str, Rank]:
    """Rank the saves of one series that were listed together, by name."""
    believed = [save.own for save in saves if save.is_believed]

    def made_ns(save: Sighting) -> int:
        further = (other.moment_ns for other in believed if other.progress > save.own.progress)
        return save.own.moment_ns if save.is_believed else min([save.own.moment_ns, *further])

    groups: list[list[tuple[int, Sighting]]] = []
    for at_ns, save in sorted(((made_ns(s), s) for s in saves), key=lambda pair: pair[0]):
        if not groups or at_ns - groups[-1][-1][0] > save.copy_ns:
            groups.append([])
        groups[-1].append((at_ns, save))
    ranks = {}
    for group in groups:
        shared_ns = max((s.known_ns for _, s in group if s.known_ns), default=group[-1][0])
        for _, save in group:
            moment_ns = save.known_ns or max(save.cluster_ns or shared_ns, save.least_ns)
            ranks[save.own.name] = save.own._replace(moment_ns=moment_ns)
    return ranks


def at_moment_of(rank: Rank, known: Rank) -> Rank:
    """Give a save the moment of a known one, which it has proved to be, or to be a part of."""
    return rank._replace(moment_ns=known.moment_ns)


def replacing(rank: Rank, before: Iterable[Rank]) -> Rank:
    """Put a save after those that had its name before it."""
    return rank._replace(moment_ns=max([rank.moment_ns, *(old.moment_ns + 1 for old in before)]))


def just_after(ranks: Iterable[Rank]) -> Rank:
    """Rank a verdict that follows others on one save: a repeated one, or the whole of shares."""
    last = max(ranks)
    return last._replace(mtime_ns=last.mtime_ns + 1)
