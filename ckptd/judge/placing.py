"""What a new state of a save owes to its earlier states and to its series. All of it is pure."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ckptd.judge.pending import Clocks, Pending
from ckptd.layouts import membership, order, parts
from ckptd.store.record import Fate, Record
from ckptd.types.report import SERVABLE, Status
from ckptd.types.stamp import Stamp
from ckptd.watch.timing import Writer

_RECENT_SAVES = 5  # that are looked at


def place(
    new: Pending,
    old: Pending | None,
    record: Record | None,
    saves: Sequence[Record],
    clocks: Clocks,
) -> None:
    """`old` and `record` are its name's last state and verdict. `saves` are newest first."""
    own, now_ns, is_directory = (
        new.sighting.own,
        int(clocks.wall * 1e9),
        new.checkpoint.is_directory,
    )
    same = (
        record if record and not record.is_gone and own.moment_ns <= record.stamp.made_ns else None
    )
    if known := (record if new.is_recheck or (same and is_directory) else None) or new.former:
        new.take_place(known.rank)
    if clocks.is_first:
        new.found_at_ns = now_ns
    if clocks.moment_ns or clocks.skew_ns:
        new.moment_ns = clocks.moment_ns or own.moment_ns - clocks.skew_ns
    if clocks.inherits:  # another directory's saves may not hide this one's
        gone = (save.rank.moment_ns + 1 for save in saves if save.is_gone)
        new.least_moment_ns = max(gone, default=0)
    if is_directory and not new.is_recheck:
        had = set(same.parts if same and same.report.status in SERVABLE else ())
        if old and own.moment_ns <= old.checkpoint.stamp.made_ns:
            had |= old.parts
            new.has_shrunk = old.has_shrunk
        newer = (
            save for save in saves[:_RECENT_SAVES] if save.rank > own and save.name != own.name
        )
        is_found_so = clocks.is_first and not new.is_preexisting
        new.has_shrunk |= bool(parts.lacking(had, new.parts)) or (
            is_found_so and any(_is_remnant_of(new, save) for save in newer)
        )
    if not (new.is_preexisting or new.has_shrunk):
        ranks = (save.rank for save in saves[:1])
        least = order.least_moment_ns(own, ranks, now_ns, is_new_name=record is None)
        new.least_moment_ns = max(new.least_moment_ns, least)


def _is_remnant_of(new: Pending, save: Record) -> bool:
    return bool(parts.lacking(save.parts, new.parts)) and not parts.lacking(new.parts, save.parts)


def succeed(new: Pending, old: Pending | None) -> None:
    if old and old.rank:
        new.is_preexisting, new.has_shrunk = old.is_preexisting, new.has_shrunk or old.has_shrunk
        new.take_place(old.rank)


def is_replaced(old: Pending, stamp: Stamp) -> bool:
    """Whether a new stamp is another save, rather than more of the same one."""
    before = old.checkpoint.stamp
    if not before.size_bytes or before.same_save(stamp) or old.checkpoint.is_directory:
        return False
    if before.inode != stamp.inode or stamp.size_bytes < before.size_bytes:
        return True
    return old.writer in (Writer.CLOSED, Writer.DONE) and stamp.size_bytes == before.size_bytes


def fate_of(record: Record, stamp: Stamp) -> Fate:
    """A share that has only lost files is being deleted, and may still go into its whole."""
    before = record.stamp
    if before.same_save(stamp):
        return Fate.PRESENT
    is_remnant = stamp.mtime_ns <= before.mtime_ns and stamp.size_bytes < before.size_bytes
    return Fate.DELETED if record.is_open_share and is_remnant else Fate.REPLACED


def lone_before(new: Pending, records: Iterable[Record]) -> Record | None:
    """The verdict on an old step's only checkpoint, if something has now been put beside that."""
    name, is_old = new.checkpoint.name, False
    stamps = {f"{name}/{file.path}": file.stamp for file in new.checkpoint.files or ()}
    for record in records:
        if is_old and record.name in stamps and record.stamp.same_save(stamps[record.name]):
            return record
        is_old = is_old or record.step_directory != name
    return None


def longest_pause(new: Pending, old: Pending | None) -> float:
    """A file's mtime marks a change, and so does each earlier state that was listed."""
    since_ns = old.checkpoint.stamp.made_ns if old else 0
    times = {since_ns, *(file.stamp.made_ns for file in new.checkpoint.members)}
    gaps = (b - a for a, b in pairwise(sorted(at for at in times if at and at >= since_ns)))
    return max(old.pause_seconds if old else 0, max(gaps, default=0) / 1e9)


def usual_pause(saves: Sequence[Record]) -> float | None:
    seen = [s.pause_seconds for s in saves if s.pause_seconds is not None][:_RECENT_SAVES]
    return max(seen, default=None)


def has_parts(last_good: Record) -> bool:
    """Whether a series' steps are of several checkpoints each."""
    weights = filter(membership.looks_like_weights, last_good.parts)
    return last_good.name == last_good.step_directory and len(list(weights)) > 1


def expected(
    pending: Pending, saves: Sequence[Record], unjudged: Iterable[Pending]
) -> frozenset[str] | None:
    """The parts that a directory should have. None if its series does not tell.

    Both lists are newest first.
    """
    rank, name = pending.rank, pending.checkpoint.name
    assert rank
    states = {}
    for save in reversed(saves):
        is_valid = save.report.status is Status.VALID
        if save.parts and (is_valid if save.name == name else save.rank < rank):
            states[save.name] = save.rank, parts.Before.of(save.parts, save.report.status)
    later = [(save.parts, save.stamp.size_bytes) for save in saves[:1] if save.rank > rank]
    others = [other for other in unjudged if other is not pending and not other.has_shrunk]
    for other in [o for o in others if o.rank and o.rank > rank][:_RECENT_SAVES]:
        later.append((other.parts, other.checkpoint.stamp.size_bytes))
    for other in [o for o in others if o.rank and o.rank < rank][:_RECENT_SAVES]:
        before = parts.Before(parts.before(other.checkpoint, pending.checkpoint), None)
        states.setdefault(other.checkpoint.name, (other.rank or rank, before))
    return parts.expected(pending.checkpoint, (b for _, b in sorted(states.values())), later)
