"""What a new state of a save owes to its earlier states and to its series. All of it is pure."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ckptd.judge.pending import Clocks, Kind, Pending
from ckptd.layouts import membership, parts
from ckptd.series.order import Rank, Sighting
from ckptd.store.record import Fate, Record
from ckptd.types.report import SERVABLE
from ckptd.types.stamp import Stamp
from ckptd.watch.timing import Writer

_RECENT_SAVES = 5  # that are looked at


def kind_of(
    new: Pending,
    old: Pending | None,
    record: Record | None,
    saves: Sequence[Record],
    clocks: Clocks,
) -> Kind:
    """`old` and `record` are its name's last state and verdict. `saves` are newest first."""
    checkpoint, own = new.checkpoint, new.sighting.own
    is_sound = record is not None and record.report.status in SERVABLE
    if record and (
        record.stamp.same_save(checkpoint.stamp)
        or (is_sound and parts.was_only_added_to(checkpoint, record.parts, record.stamp))
    ):
        return Kind.RECHECK
    if not checkpoint.is_directory:
        return Kind.NEW
    had = set(record.parts if record and is_sound and _has_no_new_weights(new, record) else ())
    if old and own.moment_ns <= old.checkpoint.stamp.made_ns:
        if old.kind is Kind.REMNANT:
            return Kind.REMNANT
        had |= old.parts
    newer = (save for save in saves[:_RECENT_SAVES] if save.rank > own and save.name != own.name)
    is_found_so = clocks.is_first and not new.is_preexisting
    if parts.lacking(had, new.parts) or (is_found_so and any(_is_left_of(new, s) for s in newer)):
        return Kind.REMNANT
    return Kind.NEW


def _has_no_new_weights(new: Pending, record: Record) -> bool:
    return not record.is_gone and new.sighting.own.moment_ns <= record.stamp.made_ns


def _is_left_of(new: Pending, save: Record) -> bool:
    return bool(parts.lacking(save.parts, new.parts)) and not parts.lacking(new.parts, save.parts)


def known_rank(new: Pending, record: Record | None, records: Iterable[Record]) -> Rank | None:
    """The rank of the verdict that it has had, if it is a save that has had one."""
    is_same = record and new.checkpoint.is_directory and _has_no_new_weights(new, record)
    if record is None:
        known = _lone_before(new, records) or new.former
    else:
        known = record if is_same or new.kind is Kind.RECHECK else new.former
    return known.rank if known else None


def sighted(
    new: Pending, saves: Sequence[Record], clocks: Clocks, *, is_new_name: bool
) -> Sighting:
    """Add to a save's own times what the clocks and the saves with a verdict show."""
    now_ns, sighting = int(clocks.wall * 1e9), new.sighting
    if clocks.is_first:
        sighting = sighting._replace(found_at_ns=now_ns)
    if clocks.moment_ns or clocks.skew_ns:
        cluster_ns = clocks.moment_ns or sighting.own.moment_ns - clocks.skew_ns
        sighting = sighting._replace(cluster_ns=cluster_ns)
    if clocks.inherits and (gone := [save.rank for save in saves if save.is_gone]):
        sighting = sighting.after(gone[0])  # another directory's saves may not hide this one's
    if saves and not new.is_preexisting and new.kind is not Kind.REMNANT:
        sighting = sighting.following(saves[0].rank, now_ns, is_new_name=is_new_name)
    return sighting


def is_replaced(old: Pending, stamp: Stamp) -> bool:
    """Whether a new stamp is another save, rather than more of the same one."""
    before = old.checkpoint.stamp
    if not before.size_bytes or before.same_save(stamp) or old.checkpoint.is_directory:
        return False
    if before.inode != stamp.inode or stamp.size_bytes < before.size_bytes:
        return True
    return old.writer in (Writer.CLOSED, Writer.DONE) and stamp.size_bytes == before.size_bytes


def fate_of(record: Record, stamp: Stamp) -> Fate:
    """Tell what has become of a verdict's files, given the stamp that is now at their name.

    A share that has only lost files is being deleted, and may still go into its whole.
    """
    before = record.stamp
    if before.same_save(stamp):
        return Fate.PRESENT
    is_remnant = stamp.mtime_ns <= before.mtime_ns and stamp.size_bytes < before.size_bytes
    return Fate.DELETED if record.is_open_share and is_remnant else Fate.REPLACED


def _lone_before(new: Pending, records: Iterable[Record]) -> Record | None:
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


def has_parts(last_good: Record) -> bool | None:
    """Whether a series' steps are of several checkpoints each. None if their files must tell."""
    if last_good.name != last_good.step_directory:
        return False
    weights = list(filter(membership.looks_like_weights, last_good.parts))
    return None if len(weights) == 1 and "/" in weights[0] else len(weights) > 1
