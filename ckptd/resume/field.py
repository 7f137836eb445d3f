"""Putting a directory's saves together with what is known of them, and checking one.

A stored verdict stands while its files are unchanged: it was given with the load test, the saves
before it and the user's allow rules. Reading the files again can only make it worse. Files that
have changed are read, and known by their bytes, so a `touch` undoes no verdict and no rejection.
Nor does a new inode number, which each mount of s3fs gives: it is only ever a reason to read.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptd.layouts import names, parts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.resume.candidate import Candidate
from ckptd.resume.known import Known
from ckptd.series import order
from ckptd.series.order import Rank
from ckptd.series.series import Entry, Series
from ckptd.store.attempts import spans_of
from ckptd.store.marks import IMPLIED, REJECTION, Mark
from ckptd.store.record import Fate, Record
from ckptd.types.history import codes_of
from ckptd.types.report import SERVABLE, Status
from ckptd.types.stamp import Stamp
from ckptd.verify.examine import Outcome
from ckptd.verify.offline import Checker, by_series, placed
from ckptd.verify.verdict import version_of

_NO_VERDICT = (Status.UNREADABLE, Status.UNSUPPORTED)  # on files that can be looked at now


class Field:
    """Owns the list that `choose` is given. `sources` is None if no directory was searched."""

    def __init__(
        self, sources: Sequence[Checkpoint] | None, known: Sequence[Known], checker: Checker
    ) -> None:
        self._known, self._checker, self._has_sources = known, checker, sources is not None
        self._records: dict[str, list[Record]] = defaultdict(list)  # by path, the worst first
        told = (pair for each in known for pair in each.paths.items())
        for record, path in sorted(told, key=lambda pair: pair[0].is_good):
            self._records[path].append(record)
        named = [  # a daemon calls the checkpoint at the top of a watched directory `DIR/.`
            save._replace(name=f"{save.name}/.") if f"{save.name}/." in self._records else save
            for save in sources or ()
        ]
        entries = [pair for saves in by_series(named).values() for pair in placed(saves)]
        self._own_ranks = {entry.name: entry.rank for _, entry in entries}
        self._renamed = {
            _size_and_time(entry.stamp)
            for _, entry in entries
            if not any(_looks_same(r.stamp, entry.stamp) for r in self._records[entry.name])
        }
        own, copies = [self._source(save, entry) for save, entry in entries], list(self._copies())
        # The first release judged a step's files one by one. None of those can stand for a step.
        series = {candidate.series for candidate in own} | {each.series for each, _ in copies}
        self.all = [each for each, part_of in copies if part_of not in series] + own

    def _rank(self, record: Record, path: str) -> Rank:
        ranks = (other.rank for other in self._records[path] if other.save == record.save)
        return max(ranks, default=record.rank)._replace(name=path)

    def _with_verdict(self, candidate: Candidate, record: Record) -> Candidate:
        save = candidate.save._replace(
            rank=self._rank(record, candidate.save.name),
            report=record.report,
            is_rejected=record.is_rejected,
            parts=record.parts,
        )
        return candidate._replace(
            save=save,
            record=record,
            tensor_names_digest=record.tensor_names_digest,
            has_optimizer=record.has_optimizer,
            has_weights=record.has_weights,
        )

    def _source(self, save: Checkpoint, entry: Entry) -> Candidate:
        records = self._records[save.name]
        if standing := _standing(records, save):
            return self._with_verdict(Candidate(save.series, entry, save.path), standing)
        is_rejected = any(
            save.name.startswith(f"{path}/") and save.stamp.mtime_ns <= step.stamp.mtime_ns
            for known in self._known
            for step, path in known.rejected_steps
        )
        # Until it is read, it may be any save that has had its name, so it comes before them.
        rank = order.replacing(self._own_ranks[save.name], (record.rank for record in records))
        return Candidate(save.series, entry._replace(rank=rank, is_rejected=is_rejected), save.path)

    def _copies(self) -> Iterator[tuple[Candidate, str | None]]:
        """List the saves that a store, daemon or bucket offers, each as `_in_series` gives it."""
        for holder, known in enumerate(self._known):
            for record, path, series, part_of in _in_series(known):
                where = self._offered(known, record, path)
                if where and not self._checker.candidates.excluded(record.name):
                    entry = record.as_entry()._replace(
                        rank=record.rank._replace(name=path),
                        path=where if where.startswith("/") else None,
                        is_copy=True,
                        is_deleted=path not in self._own_ranks,
                    )
                    candidate = Candidate(series, entry, where, holder=holder)
                    yield self._with_verdict(candidate, record), part_of

    def _offered(self, known: Known, record: Record, path: str) -> str | None:
        """Where a good save's copy is. With no directory to look at, bad saves count too."""
        if all(other.is_good for other in self._records[path] if other.save == record.save):
            is_renamed = (
                path not in self._own_ranks and _size_and_time(record.stamp) in self._renamed
            )
            return None if is_renamed else known.copy_of(record)
        is_there = not (record.is_gone or record.source is Fate.REPLACED)
        is_kept = is_there or (record.is_rejected and known.copy_of(record))
        is_whole = record.report.status is not Status.PARTIAL
        return path if is_kept and is_whole and not self._has_sources else None

    def check(self, candidate: Candidate) -> None:
        """Read a save's own files, or have a copy vouched for, and note what that shows."""
        save, record = candidate.save.source, candidate.record
        if record and candidate.holder is not None:
            checked = self._known[candidate.holder].check(candidate, record, self._checker)
        else:
            assert save
            checked = self._read(candidate, save)
        self.all[self.all.index(candidate)] = checked._replace(is_checked=True)
        if save and checked.save.rank < self._own_ranks[save.name]:
            self._move_back(checked)

    def _move_back(self, old: Candidate) -> None:
        """A save with new times has proved to be old. So are those that got them along with it."""
        own = self._own_ranks[old.save.name]
        for at, other in enumerate(self.all):
            if other.series == old.series and other.save.source and not other.is_checked:
                theirs = self._own_ranks[other.save.name]
                if theirs.moment_ns == own.moment_ns and theirs < own and not other.record:
                    self._own_ranks[theirs.name] = order.at_moment_of(theirs, old.save.rank)
                    moved = self._source(other.save.source, other.save)
                    self.all[at] = other._replace(save=moved.save)

    def _read(self, candidate: Candidate, save: Checkpoint) -> Candidate:
        entry = candidate.save
        if candidate.record:
            listed = save._replace(expected=candidate.record.parts or None)
            is_share = bool(candidate.record.shares)
            outcome = self._checker.examine(save.path, listed=listed, may_be_share=is_share)
            if outcome.report.status is Status.PARTIAL:  # it is sound, as far as it goes
                return candidate
        else:
            own = (each for each in self.all if not (each.overruled and each.save.is_deleted))
            series = Series(each.save for each in own if each.series == candidate.series)
            spans = spans_of((each for known in self._known for each in known.authors(save)), save)
            outcome = self._checker.judge_in(
                series, entry, versioned=bool(self._known), attempts=spans
            )
            candidate = self._recognised(candidate, save, outcome)
        if candidate.record is None or outcome.report.status not in SERVABLE:
            candidate = candidate._replace(save=candidate.save._replace(report=outcome.report))
        return candidate._replace(
            tensor_names_digest=outcome.tensor_names_digest,
            # A node's share, or what damage has left, may lack the optimizer that the save had.
            has_optimizer=outcome.has_optimizer or bool(candidate.has_optimizer),
            has_weights=outcome.has_weights,
        )

    def _recognised(self, candidate: Candidate, save: Checkpoint, outcome: Outcome) -> Candidate:
        """Give files that have been read the place, verdict and marks that their bytes have had."""

        def has_bytes_of(name: str, version: str) -> bool:
            as_named = {name.rpartition("/")[2]: outcome.digest}
            is_alone = bool(outcome.digest) and version == version_of(as_named)
            return is_alone or version == outcome.report.version

        named = self._records[save.name]
        everything = (record for records in self._records.values() for record in records)
        related = [*named, *(r for r in everything if _looks_same(r.stamp, save.stamp))]
        same = [r for r in related if has_bytes_of(r.name, r.version)]
        grown = [
            record
            for record in named
            if record.report.status in SERVABLE
            and parts.was_only_added_to(save, record.parts, record.stamp)
        ]
        if standing := same or [record for record in grown if record.as_judged]:
            candidate = self._with_verdict(candidate, standing[0])
        # The same bytes are a new save if they had been deleted, or another save came between.
        own = sorted((record for record in named if not record.is_foreign), key=lambda r: r.rank)
        last = [record.save for record in own[-1:] if not record.is_gone]
        kept = [
            r for r in same if r.save in last or r.is_foreign or _looks_same(r.stamp, save.stamp)
        ]
        if kept := kept + grown:
            rank = self._rank(kept[0], save.name)
        else:
            rank = order.replacing(self._own_ranks[save.name], (record.rank for record in own))
        is_rejected = any(record.is_rejected for record in same + grown) or any(
            _is_on_stamp(mark, save) or has_bytes_of(mark.name, mark.save)
            for known in self._known
            for mark in known.catalog.marks.values()
            if mark.tag == REJECTION and mark.holds and (mark.content or mark.by != IMPLIED)
        )
        return candidate._replace(save=candidate.save._replace(rank=rank, is_rejected=is_rejected))


def _standing(records: Sequence[Record], save: Checkpoint) -> Record | None:
    """The stored verdict on a save's files as they are now, if there is one.

    A node's share has the verdict of its whole, which its bytes cannot show. So where nothing else
    fits, the newest whole of its name stands, and all nodes choose alike.
    """
    wholes = [r for r in records if r.shares and r.report.status is not Status.PARTIAL]
    holding = (r for r in wholes if save.stamp.mtime_ns / 1e9 <= (r.report.saved_at or 0))
    own = (r for r in records if r not in wholes and not r.is_assembled and _is_on(r, save))
    newest = max(wholes, key=lambda record: record.rank, default=None)
    return next(holding, None) or next(own, newest)


def _is_on(record: Record, save: Checkpoint) -> bool:
    if record.is_rejected and _looks_same(record.stamp, save.stamp):
        return True
    if "missing_file" in codes_of(record.report):  # it has no version, and is as short as it was
        return _looks_same(record.stamp, save.stamp)
    return record.stamp == save.stamp and record.report.status not in _NO_VERDICT


def _size_and_time(stamp: Stamp) -> tuple[int, int]:
    return stamp.size_bytes, stamp.mtime_ns


def _looks_same(a: Stamp, b: Stamp) -> bool:
    return _size_and_time(a) == _size_and_time(b)


def _is_on_stamp(mark: Mark, save: Checkpoint) -> bool:
    """Whether a mark on files that were never read in full is on these.

    Size and time alone will do only under the same name, since many files may share them.
    """
    has_name = save.name.endswith(f"/{mark.name.partition('/')[2]}")
    is_alike = mark.save.split()[1:] == save.stamp.identity.split()[1:]
    return mark.save == save.stamp.identity or (has_name and is_alike)


def _in_series(known: Known) -> Iterator[tuple[Record, str, str, str | None]]:
    """Each record, its path, that path's series, and its step's series if it is a mere part."""
    in_step = defaultdict(set)
    for record in known.paths:
        in_step[record.step_directory].add(record.name)
    for record, path in known.paths.items():
        below = record.name.removeprefix(record.step_directory)
        series = names.series_of(path.removesuffix(below), record.series.rpartition("/")[2])
        is_part = below and len(in_step[record.step_directory]) > 1
        yield (record, path, series + below, series) if is_part else (record, path, series, None)
