"""Which shares belong to one save. Pure: it knows nothing of etcd, files or gathering.

No format puts an id of the save in each rank's file. (DCP has a `save_id`, but each rank draws its
own, and only the metadata keeps one.) So time has to tell, and all times here are by etcd's clock.

The newest file is of the newest save. Going back from it, a file is of an earlier save if

1. nothing was being written for longer than the patience between it and the later files;
2. it was written with a file that another rank has since saved over;
3. it had been deleted before one of the later files was begun; or
4. `ckptd run` has recorded that its attempt, or another that wrote the newest file, began after it.

Each node numbers its own attempts, and one that has lost its store counts from 1 again. So two
nodes' attempts are one if their jobs and numbers agree, and otherwise only the times can tell.

What is left may still be of two attempts of a job that was restarted quickly. But the ranks of one
attempt are closer in time than two attempts are. So if a pause within the save was really a
restart, the early files are saved over before as much time has passed again. They are joined only
once their nodes have seen them still in place after that.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_NO_RESTART_NS = 10**9  # no job dies, starts and trains to its next save within this
_LONGEST_LATENESS_NS = 30 * 10**9


class RankFile(NamedTuple):
    """One rank's file."""

    path: str
    began_ns: int
    ended_ns: int
    replaced_ns: int | None = None  # when the file that it was saved over had been written
    is_rounded: bool = False  # its file system keeps whole seconds only


class Attempt(NamedTuple):
    """The start of a job's command that wrote a share's newest file."""

    job: str
    number: int
    began_ns: int


class Share(NamedTuple):
    """One node's files under one name."""

    node: str
    files: Sequence[RankFile]
    seen_ns: int  # it was still in place then
    deleted_ns: int | None = None
    attempt: Attempt | None = None


class Ruling(NamedTuple):
    """On the shares of one name."""

    together: list[Share]  # those that have a file of the newest save
    stale: list[tuple[Share, RankFile]]  # the files of earlier saves
    sure_at_ns: int | None  # the time after which they must all have been seen, if any

    @property
    def is_torn(self) -> bool:
        """One node has files of two saves."""
        nodes = {share.node for share in self.together}
        return any(share.node in nodes for share, _ in self.stale)

    @property
    def unconfirmed(self) -> list[Share]:
        return [s for s in self.together if self.sure_at_ns and s.seen_ns < self.sure_at_ns]

    @property
    def may_join(self) -> bool:
        return not (self.is_torn or self.unconfirmed)


def rule(shares: Sequence[Share], patience_ns: int) -> Ruling:
    """There is at least one share, and each has a file."""
    found = [(share, file) for share in shares for file in share.files]
    found.sort(key=lambda pair: (pair[1].ended_ns, pair[0].node), reverse=True)
    last_rewrite = max(
        (file for _, file in found if file.replaced_ns is not None),
        key=lambda file: file.replaced_ns or 0,
        default=None,
    )
    # A share that comes a little too late still mends a save, unless saves to this name repeat.
    lateness_ns = min(patience_ns, _LONGEST_LATENESS_NS)
    kept, stale = found[:1], []
    first = last = found[0][1]  # of those that are kept, by when they were begun
    for share, file in found[1:]:
        repeats = None not in (file.replaced_ns, first.replaced_ns)
        if (
            first.began_ns - file.ended_ns > patience_ns + (0 if repeats else lateness_ns)
            or (last_rewrite and _is_superseded(file, last_rewrite))
            or (share.deleted_ns is not None and share.deleted_ns < last.began_ns)
            or _is_of_an_earlier_attempt(file, share.attempt, found[0][0].attempt)
        ):
            stale.append((share, file))
        else:
            kept.append((share, file))
            first = min(first, file, key=lambda each: each.began_ns)
            last = max(last, file, key=lambda each: each.began_ns)

    files = [file for _, file in kept]
    pause_ns = max((a.ended_ns - b.ended_ns for a, b in pairwise(files)), default=0)
    wait_ns = min(pause_ns, patience_ns + lateness_ns)
    if all(file.replaced_ns is not None for file in files):  # every rank has been here again
        wait_ns //= 2
    sure_at_ns = files[0].ended_ns + wait_ns if pause_ns > _NO_RESTART_NS else None
    return Ruling(list({share.node: share for share, _ in kept}.values()), stale, sure_at_ns)


def _is_of_an_earlier_attempt(file: RankFile, own: Attempt | None, newest: Attempt | None) -> bool:
    is_same = own and newest and (own.job, own.number) == (newest.job, newest.number)
    attempts = [own] if is_same else [own, newest]
    rounding_ns = 10**9 if file.is_rounded else 0
    return any(each and file.ended_ns + rounding_ns < each.began_ns for each in attempts)


def _is_superseded(file: RankFile, rewrite: RankFile) -> bool:
    """Whether it is the best match for the file that `rewrite` was saved over."""
    assert rewrite.replaced_ns is not None
    distance_ns = abs(file.ended_ns - rewrite.replaced_ns)
    if file.replaced_ns is not None and abs(file.replaced_ns - rewrite.replaced_ns) < distance_ns:
        return False
    return distance_ns < abs(file.ended_ns - rewrite.ended_ns)
