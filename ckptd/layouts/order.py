"""The order of the saves of a series: the one that was made last is the newest.

Each save gets a *moment* once, and keeps it whatever becomes of its name, its mode, its times or
the files beside it. The moment is the time at which its weights were written, so that a run that
rolls back to an earlier step is followed. Where that time cannot be believed, steps decide:

- among saves with no time for training between them, which a copy wrote in no useful order;
- for a save that is found with a time still to come;
- for a save that arrives with a time before the newest's, as after a clock has stepped back.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckptd.layouts import membership, parts
from ckptd.layouts.checkpoint import Checkpoint

CLOCK_SKEW_NS = 600 * 10**9  # two hosts' clocks may disagree by so much


class Rank(NamedTuple):
    """Sorts saves from oldest to newest."""

    moment_ns: int
    progress: tuple[int, ...]
    mtime_ns: int
    name: str

    def after(self, other: "Rank") -> "Rank":
        return self._replace(moment_ns=max(self.moment_ns, other.moment_ns + 1))


class Sighting(NamedTuple):
    """A save's rank by its own times alone, and any rank that it has been given."""

    own: Rank
    copy_ns: int
    rank: Rank | None = None

    @classmethod
    def of(cls, save: Checkpoint) -> "Sighting":
        files = parts.written_together(save)
        weights = [file for file in files if membership.looks_like_weights(file.path)] or files
        made_ns = weights[-1].stamp.made_ns if weights else save.stamp.made_ns
        own = Rank(made_ns, save.progress, save.stamp.mtime_ns, save.name)
        return cls(own, save.stamp.copy_ns)


def rank_together(saves: Collection[Sighting], now_ns: int | None) -> dict[str, Rank]:
    """Rank saves of one series. `now_ns` is None if they were seen as they were made."""
    believed = [s.own for s in saves if not now_ns or s.own.mtime_ns <= now_ns + CLOCK_SKEW_NS]

    def made_ns(save: Sighting) -> int:
        if not now_ns or save.own.mtime_ns <= now_ns + CLOCK_SKEW_NS:
            return save.own.moment_ns
        further = (other.moment_ns for other in believed if other.progress > save.own.progress)
        return min([save.own.moment_ns, *further])

    groups: list[list[tuple[int, Sighting]]] = []
    for at_ns, save in sorted(((made_ns(s), s) for s in saves), key=lambda pair: pair[0]):
        if not groups or at_ns - groups[-1][-1][0] > save.copy_ns:
            groups.append([])
        groups[-1].append((at_ns, save))
    ranks = {}
    for group in groups:
        moment_ns = max((s.rank.moment_ns for _, s in group if s.rank), default=group[-1][0])
        for _, save in group:
            ranks[save.own.name] = save.rank or save.own._replace(moment_ns=moment_ns)
    return ranks


def least_moment_ns(own: Rank, known: Iterable[Rank], now_ns: int, *, is_new_name: bool) -> int:
    """The moment that a new save needs, to be newer than the saves that had a verdict by then.

    An old save that is copied back with its times is neither fresh nor further on, and needs none.
    """
    newest = max(known, default=None)
    if newest is None:
        return 0
    is_fresh = abs(own.moment_ns - now_ns) <= CLOCK_SKEW_NS
    is_further = is_new_name and own.progress[:2] > newest.progress[:2]
    return newest.moment_ns + 1 if is_further or (is_fresh and newest.moment_ns > now_ns) else 0
