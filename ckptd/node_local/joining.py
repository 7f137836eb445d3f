"""Which shares belong to one save. Pure: it knows nothing of etcd, files or gathering.

No format puts an id of the save in each rank's file. (DCP has a `save_id`, but each rank draws its
own, and only the metadata keeps one.) So time has to tell, and all times here are by etcd's clock.

The newest file is of the newest save. Going back from it, a file is of an earlier save if

1. nothing was being written for longer than the patience between it and the later files;
2. it was written with a file that another rank has since saved over; or
3. it had been deleted before one of the later files was begun.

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


class Piece(NamedTuple):
    """One rank's file."""

    file: str
    began_ns: int
    ended_ns: int
    replaced_ns: int | None = None  # when the file that it was saved over had been written


class Share(NamedTuple):
    """One node's files under one name."""

    node: str
    pieces: Sequence[Piece]
    seen_ns: int | None = None  # it was still in place then; None if its node cannot be asked
    deleted_ns: int | None = None


class Ruling(NamedTuple):
    """On the shares of one name."""

    together: list[Share]  # those that have a file of the newest save
    stale: list[tuple[Share, Piece]]  # the files of earlier saves
    sure_at_ns: int | None  # the time after which they must all have been seen, if any

    @property
    def is_torn(self) -> bool:
        """One node has files of two saves."""
        nodes = {share.node for share in self.together}
        return any(share.node in nodes for share, _ in self.stale)

    @property
    def unconfirmed(self) -> list[Share]:
        return [
            share
            for share in self.together
            if self.sure_at_ns and share.seen_ns is not None and share.seen_ns < self.sure_at_ns
        ]

    @property
    def may_join(self) -> bool:
        return not (self.is_torn or self.unconfirmed)


def rule(shares: Sequence[Share], patience_ns: int) -> Ruling:
    """There is at least one share, and each has a piece."""
    found = [(share, piece) for share in shares for piece in share.pieces]
    found.sort(key=lambda pair: (pair[1].ended_ns, pair[0].node), reverse=True)
    last_rewrite = max(
        (piece for _, piece in found if piece.replaced_ns is not None),
        key=lambda piece: piece.replaced_ns or 0,
        default=None,
    )
    # A share that comes a little too late still mends a save, unless saves to this name repeat.
    lateness_ns = min(patience_ns, _LONGEST_LATENESS_NS)
    kept, stale = found[:1], []
    first = last = found[0][1]  # of those that are kept, by when they were begun
    for share, piece in found[1:]:
        repeats = None not in (piece.replaced_ns, first.replaced_ns)
        if (
            first.began_ns - piece.ended_ns > patience_ns + (0 if repeats else lateness_ns)
            or (last_rewrite and _is_superseded(piece, last_rewrite))
            or (share.deleted_ns is not None and share.deleted_ns < last.began_ns)
        ):
            stale.append((share, piece))
        else:
            kept.append((share, piece))
            first = min(first, piece, key=lambda each: each.began_ns)
            last = max(last, piece, key=lambda each: each.began_ns)

    pieces = [piece for _, piece in kept]
    pause_ns = max((a.ended_ns - b.ended_ns for a, b in pairwise(pieces)), default=0)
    wait_ns = min(pause_ns, patience_ns + lateness_ns)
    if all(piece.replaced_ns is not None for piece in pieces):  # every rank has been here again
        wait_ns //= 2
    sure_at_ns = pieces[0].ended_ns + wait_ns if pause_ns > _NO_RESTART_NS else None
    return Ruling(list({share.node: share for share, _ in kept}.values()), stale, sure_at_ns)


def _is_superseded(piece: Piece, rewrite: Piece) -> bool:
    """Whether it is the best match for the file that `rewrite` was saved over."""
    assert rewrite.replaced_ns is not None
    distance_ns = abs(piece.ended_ns - rewrite.replaced_ns)
    if piece.replaced_ns is not None and abs(piece.replaced_ns - rewrite.replaced_ns) < distance_ns:
        return False
    return distance_ns < abs(piece.ended_ns - rewrite.ended_ns)
