"""Putting a directory's saves together with what is known of them, and checking one.

A stored verdict stands while its files are unchanged: it was given with the load test, the saves
before it and the user's allow rules. Reading the files again can only make it worse. Files that
have changed are read, and known by their bytes, so a `touch` undoes no verdict and no rejection.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptd.layouts import names, parts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.resume.choose import Candidate
from ckptd.resume.known import Known
from ckptd.series import order
from ckptd.series.order import Rank
from ckptd.series.series import Entry, Series
from ckptd.store.marks import IMPLIED, REJECTION
from ckptd.store.record import Fate, Record
from ckptd.types.history import codes_of
from ckptd.types.report import SERVABLE, Status
from ckptd.verify.examine import Outcome
from ckptd.verify.offline import Checker, by_series, placed
from ckptd.verify.verdict import version_of

_NO_VERDICT = (Status.UNREADABLE, Status.UNSUPPORTED)  # on files that can be looked at now


class Candidates:
    """Owns the list that `choose` is given. `sources` is None if no directory was searched."""

    def __init__(
        self, sources: Sequence[Checkpoint] | None, known: Sequence[Known], checker: Checker
    ) -> None:
        self._known, self._checker, self._has_sources = known, checker, sources is not None
        self._records: dict[str, list[Record]] = defaultdict(list)  # by path, the worst first
        told = (pair for each in known for pair in each.paths.items())
        for record, path in sorted(told, key=lambda pair: pair[0].is_good):
            self._records[path].append(record)
        entries = [pair for saves in by_series(sources or ()).values() for pair in placed(saves)]
        self._own_ranks = {entry.name: entry.rank for _, entry in entries}
        self._files = {entry.stamp.identity for _, entry in entries}
        self.all = [*self._copies(), *(self._source(save, entry) for save, entry in entries)]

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
        )

    def _source(self, save: Checkpoint, entry: Entry) -> Candidate:
        records = self._records[save.name]
        if standing := next((record for record in records if _stands(record, save)), None):
            return self._with_verdict(Candidate(save.series, entry, save.path), standing)
        # Until it is read, it may be any save that has had its name, so it comes before them.
        return Candidate(save.series, entry._replace(rank=_after(entry.rank, records)), save.path)

    def _copies(self) -> Iterator[Candidate]:
        """With no directory to look at, the bad saves that are still there are listed too."""
        for holder, known in enumerate(self._known):
            for record, path, series in _in_series(known):
                is_good = all(r.is_good for r in self._records[path] if r.save == record.save)
                is_renamed = path not in self._own_ranks and record.stamp.identity in self._files
                if is_good:
                    where = None if is_renamed else known.copy_of(record)
                else:
                    is_there = not (record.is_gone or record.source is Fate.REPLACED)
                    is_whole = record.report.status is not Status.PARTIAL
                    where = path if is_there and is_whole and not self._has_sources else None
                if where:
                    entry = record.as_entry()._replace(
                        rank=record.rank._replace(name=path),
                        path=where if where.startswith("/") else None,
                        is_copy=True,
                        is_deleted=path not in self._own_ranks,
                    )
                    yield self._with_verdict(Candidate(series, entry, where, holder=holder), record)

    def check(self, candidate: Candidate) -> None:
        """Read a save's own files, or have a copy vouched for, and note what that shows."""
        save, record = candidate.save.source, candidate.record
        if record and candidate.holder is not None:
            checked = self._known[candidate.holder].check(candidate, record, self._checker)
        else:
            assert save
            checked = self._read(candidate, save)
        self.all[self.all.index(candidate)] = checked._replace(is_checked=True)

    def _read(self, candidate: Candidate, save: Checkpoint) -> Candidate:
        entry = candidate.save
        if candidate.record:
            listed = save._replace(expected=candidate.record.parts or None)
            outcome = self._checker.examine(save.path, listed=listed)
        else:
            series = Series(each.save for each in self.all if each.series == candidate.series)
            outcome = self._checker.judge_in(series, entry, versioned=bool(self._known))
            candidate = self._recognised(candidate, save, outcome)
        if candidate.record is None or outcome.report.status not in SERVABLE:
            candidate = candidate._replace(save=candidate.save._replace(report=outcome.report))
        return candidate._replace(
            tensor_names_digest=outcome.tensor_names_digest, has_optimizer=outcome.has_optimizer
        )

    def _recognised(self, candidate: Candidate, save: Checkpoint, outcome: Outcome) -> Candidate:
        """Give files that have been read the place, verdict and marks that their bytes have had."""

        def has_bytes_of(name: str, version: str) -> bool:
            as_named = {name.rpartition("/")[2]: outcome.digest}
            return version == (version_of(as_named) if outcome.digest else outcome.report.version)

        named = self._records[save.name]
        everything = (record for records in self._records.values() for record in records)
        related = [*named, *(r for r in everything if r.stamp.same_save(save.stamp))]
        same = [r for r in related if has_bytes_of(r.name, r.version)]
        grown = [
            record
            for record in named
            if record.report.status in SERVABLE
            and parts.was_only_added_to(save, record.parts, record.stamp)
        ]
        if standing := same or [record for record in grown if record.as_judged]:
            candidate = self._with_verdict(candidate, standing[0])
        # The same bytes, saved again after they were replaced, are a new save.
        if kept := [r for r in same if r.source is not Fate.REPLACED or r.is_foreign] + grown:
            rank = self._rank(kept[0], save.name)
        else:
            rank = _after(self._own_ranks[save.name], [r for r in named if not r.is_foreign])
        is_rejected = any(record.is_rejected for record in same + grown) or any(
            mark.save == save.stamp.identity or has_bytes_of(mark.name, mark.save)
            for known in self._known
            for mark in known.catalog.marks.values()
            if mark.tag == REJECTION and mark.holds and (mark.content or mark.by != IMPLIED)
        )
        return candidate._replace(save=candidate.save._replace(rank=rank, is_rejected=is_rejected))


def _stands(record: Record, save: Checkpoint) -> bool:
    """Whether a stored verdict is on a save's files as they are now."""
    if record.is_rejected and record.stamp.same_save(save.stamp):
        return True
    if record.shares and record.report.status is not Status.PARTIAL:  # these files are one share
        return save.stamp.mtime_ns / 1e9 <= (record.report.saved_at or 0)
    if "missing_file" in codes_of(record.report):  # it has no version, and is as short as it was
        return record.stamp[1:3] == save.stamp[1:3]
    return record.stamp == save.stamp and record.report.status not in _NO_VERDICT


def _after(rank: Rank, records: Sequence[Record]) -> Rank:
    return order.once_read(rank, max((r.rank for r in records), default=None), is_same=False)


def _in_series(known: Known) -> Iterator[tuple[Record, str, str]]:
    """Each record, with its path and the series of that path.

    The first release judged a step's files one by one. None of those can stand for the step.
    """
    in_step = defaultdict(set)
    for record in known.paths:
        in_step[record.step_directory].add(record.name)
    for record, path in known.paths.items():
        below = record.name.removeprefix(step := record.step_directory)
        series = names.series_of(path.removesuffix(below), record.series.rpartition("/")[2])
        if not (below and step in in_step[step]):
            yield record, path, series + below if len(in_step[step]) > 1 else series
