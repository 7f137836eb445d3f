"""The store's records in memory, indexed for the questions that are asked of them."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from ckptd.series.order import Rank
from ckptd.store.marks import ACCEPTANCE, REJECTION, Mark, Marks, results_of, scores_of
from ckptd.store.record import Fate, Record
from ckptd.types.findings import finding
from ckptd.types.report import (
    ACCEPTED,
    ALARMS,
    LOW_SCORE,
    SERVABLE,
    UNRELATED,
    Report,
    Severity,
    Status,
)
from ckptd.types.scores import MOST_SCORES
from ckptd.types.stamp import Stamp

_RECENT_SCORINGS = 100  # of a series, among which its newest scores are looked for


class Interest(NamedTuple):
    """An evaluator's need of the saves that a ref covers, or a follower's of the best one."""

    ref: str
    evaluator: str = ""
    every: int = 0
    backlog: int = 1  # saves of each series that are kept for it
    has_expectations: bool = False

    def takes(self, step: int | None) -> bool:
        return self.every < 2 or (step is not None and step % self.every == 0)


def newest_first(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=attrgetter("rank"), reverse=True)


class Index:
    """Records by some key. A key with none is forgotten."""

    def __init__(self) -> None:
        self._groups: dict[str, set[Record]] = {}
        self._sorted: dict[str, list[Record]] = {}

    def __getitem__(self, key: str) -> list[Record]:
        if key in self._groups and key not in self._sorted:
            self._sorted[key] = newest_first(self._groups[key])
        return list(self._sorted.get(key, ()))

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._groups))

    def add(self, key: str, record: Record) -> None:
        self._groups.setdefault(key, set()).add(record)
        self._sorted.pop(key, None)

    def remove(self, key: str, record: Record) -> None:
        self._groups[key].remove(record)
        self._sorted.pop(key, None)
        if not self._groups[key]:
            del self._groups[key]


class Catalog:
    """A record is in every index or in none, and its tags, rejection and status follow the marks.

    The `Ledger` writes a node's own catalog, and `Holdings` the cluster's. Event loop only.
    """

    def __init__(self, marks_of: "Catalog | None" = None) -> None:
        self.by_name, self.by_series, self.by_run, self.by_version = (Index() for _ in range(4))
        self.by_home, self.by_content, self._by_stamp = Index(), Index(), Index()
        self.mirror_bytes: dict[str, int] = {}  # by version, for each mirror in the store
        self.manifest_only: set[str] = set()  # those whose files are on other nodes
        self._marks: Marks = marks_of._marks if marks_of else Marks()
        self.marks, self.scorings = self._marks.by_key, self._marks.scorings
        self.interests: set[Interest] = marks_of.interests if marks_of else set()

    def next_mark_ns(self) -> int:
        """A time that is later than every mark's, whatever the clock says."""
        return max(time.time_ns(), self._marks.last_ns + 1)

    def take_mark(self, mark: Mark) -> list[Record]:
        """Returns the records that it may have changed: none, if a later mark is known."""
        records = self.bearing(self._marks.take(mark))
        for record in records:
            self._annotate(record)
        return records

    def drop_scoring(self, mark: Mark) -> None:
        """It must be on no save that has a record."""
        self._marks.drop(mark)

    def scorings_on(self, rank: Rank, save: str) -> list[Mark]:
        return self._marks.scorings_on(rank.name, save, rank.moment_ns)

    def bearing(self, subjects: Iterable[str]) -> list[Record]:
        """The records of these names and contents, and those that their tags may fall back to."""
        found = {
            r for subject in subjects for r in self.by_name[subject] + self.by_content[subject]
        }
        tags = [mark for record in found for mark in self._marks.tags_naming(record.name)]
        holders = (holder.name for mark in tags for holder in mark.holders)
        return list(found.union(*(self.by_name[name] for name in holders)))

    def marks_on(self, record: Record, kind: str) -> list[Mark]:
        return self._marks.on(kind, record.name, record.save, record.content)

    def tags_on(self, record: Record) -> list[Mark]:
        return [mark for mark in self._marks.tags_naming(record.name) if mark.tag in record.tags]

    def is_rejected(self, name: str, save: str) -> bool:
        content = next((r.content for r in self.by_name[name] if r.save == save), "")
        return bool(self._marks.on(REJECTION, name, save, content))

    def _annotate(self, record: Record) -> None:
        """A tag is on its latest holder that is not rejected, and on each rejected one since."""
        record.rejected_at_ns = max((m.at_ns for m in self.marks_on(record, REJECTION)), default=0)
        tags, former = {}, []
        for mark in self._marks.tags_naming(record.name):
            is_reached = True
            for at_ns, name, save in mark.holders:
                if (name, save) == (record.name, record.save) and is_reached:
                    tags[mark.tag] = at_ns
                elif (name, save) == (record.name, record.save):
                    former.append(mark.tag)
                is_reached = is_reached and self.is_rejected(name, save)
        record.tags, record.former_tags = dict(sorted(tags.items())), tuple(sorted(former))
        scorings = self.scorings_on(record.rank, record.save)
        record.all_scores = record.scores | scores_of(scorings)
        record.evaluators = frozenset(results_of(scorings))
        record.report, record.as_judged = with_low_scores(record.verdict, scorings), None
        is_suspect = record.report.status is Status.SUSPECT
        if is_suspect and self.is_accepted(record.name, record.save, record.content, scorings):
            record.report, record.as_judged = _accepted(record.report), record.report

    def is_accepted(self, name: str, save: str, content: str, scorings: list[Mark]) -> bool:
        """An acceptance does not cover a low score that came after it."""
        lows = (mark.at_ns for mark in scorings if mark.result and mark.result.shortfall)
        since_ns = max(lows, default=0)
        return any(m.at_ns > since_ns for m in self._marks.on(ACCEPTANCE, name, save, content))

    def add(self, record: Record) -> None:
        self._annotate(record)
        for index, key in self._places(record):
            index.add(key, record)

    def remove(self, record: Record) -> None:
        for index, key in self._places(record):
            index.remove(key, record)

    def _places(self, record: Record) -> list[tuple[Index, str]]:
        return [
            (self.by_name, record.name),
            (self.by_series, record.series),
            (self.by_run, record.run),
            (self.by_version, record.version),
            (self.by_home, record.home),
            (self.by_content, record.content),
            (self._by_stamp, record.stamp.identity),
        ]

    def __contains__(self, record: Record) -> bool:
        return record in self.by_name[record.name]

    def latest(self, name: str) -> Record | None:
        """The last verdict on this node's own file or directory of that name."""
        return next((record for record in self.by_name[name] if not record.is_foreign), None)

    def find(self, name: str, version: str) -> Record | None:
        return next((record for record in self.by_name[name] if record.version == version), None)

    def judged_as(self, stamp: Stamp) -> Record | None:
        """A verdict on these very files, under whatever name they had."""
        return next((r for r in self._by_stamp[stamp.identity] if not r.is_foreign), None)

    def add_mirror(self, version: str, size_bytes: int, *, is_manifest_only: bool) -> None:
        self.mirror_bytes[version] = size_bytes
        (self.manifest_only.add if is_manifest_only else self.manifest_only.discard)(version)

    def remove_mirror(self, version: str) -> bool:
        """Take a mirror off the list, and say whether it was on it."""
        self.manifest_only.discard(version)
        return self.mirror_bytes.pop(version, None) is not None

    def has_files(self, version: str) -> bool:
        """Whether the version has a mirror that is more than its manifest."""
        return version in self.mirror_bytes and version not in self.manifest_only

    def mirrored(self) -> list[Record]:
        return [record for version in self.mirror_bytes for record in self.by_version[version]]

    def age_key(self, version: str) -> list[Rank]:
        """Sorts versions by their newest saves, oldest first. One with no record comes first."""
        return [record.rank for record in self.by_version[version][:1]]

    def is_mirrored(self, record: Record) -> bool:
        return record.version in self.mirror_bytes

    def can_be_had(self, record: Record) -> bool:
        return self.is_mirrored(record) or record.source not in (Fate.DELETED, Fate.REPLACED)

    def report(self, record: Record) -> Report:
        return replace(
            record.report,
            mirrored=self.is_mirrored(record),
            source_exists=(self.step_of(record) or record).source in (Fate.PRESENT, Fate.SPREAD),
            tags=list(record.tags),
            rejected=record.is_rejected,
            accepted=record.as_judged is not None,
        )

    def saves(self, series: str) -> list[Record]:
        """Newest first, and without selections."""
        return [record for record in self.by_series[series] if not record.is_selection]

    def saves_in(self, run: str) -> list[Record]:
        return [record for record in self.by_run[run] if not record.is_selection]

    def last_good(self, series: str) -> Record | None:
        return next((record for record in self.saves(series) if record.is_good), None)

    def last_mirrored(self, series: str) -> Record | None:
        """The newest good save that has a mirror."""
        return next((r for r in self.saves(series) if r.is_good and self.is_mirrored(r)), None)

    def selections_of(self, steps: Iterable[Record]) -> list[Record]:
        steps = set(steps)
        records = (r for series in {step.series for step in steps} for r in self.by_series[series])
        return [record for record in records if self.step_of(record) in steps]

    def step_of(self, selection: Record) -> Record | None:
        """The verdict on the step that a selection is from. None for any other record."""
        is_old_copy = selection.of_step is None and selection.source is Fate.ELSEWHERE
        is_part = selection.is_selection or is_old_copy
        is_below = selection.name != selection.step_directory
        named = self.by_name[selection.step_directory] if is_part and is_below else ()
        steps = [record for record in named if not record.is_selection]
        if steps and selection.of_step is None:
            return _step_by_times(selection, steps)
        return next((step for step in steps if step.save == selection.of_step), None)

    def alarms(self, run: str) -> list[Record]:
        """Each series' newest save that was not deleted, if it is bad and was not rejected.

        A series that has gone on from lost weights, or from a low score, has that save too, for as
        long as any of its saves is left.
        """
        heads: dict[str, Record] = {}
        for record in self.saves_in(run):
            is_alarm = record.report.status in ALARMS and not record.is_gone
            if is_alarm or record.is_rejected or record.report.status is Status.VALID:
                heads.setdefault(record.series, record)
        found = [r for r in heads.values() if r.report.status in ALARMS and not r.is_rejected]
        for series in sorted({record.series for record in self.by_run[run] if not record.is_gone}):
            found += self.lasting_alarms(series)
        return list(dict.fromkeys(found))

    def lasting_alarms(self, series: str) -> list[Record]:
        """The bad saves whose alarms a later valid save does not end, unless it goes back."""
        return self.lost_weights(series) + self.low_scored(series)

    def low_scored(self, series: str) -> list[Record]:
        """The newest save that each evaluator has scored, if that fell short.

        An evaluator lags behind the trainer, so later saves say nothing until it has seen them. A
        user's ruling ends the alarm, and so does a run that has gone back.
        """
        newest = {
            mark.result.evaluator: mark
            for mark in self.scorings.get(series, ())
            if mark.result and mark.holds and not mark.result.failure
        }
        lows = {mark for mark in newest.values() if mark.result and mark.result.shortfall}
        found = []
        for record in self.saves(series) if lows else ():
            own = lows.intersection(self.scorings_on(record.rank, record.save))
            if own and not record.is_good:
                lows -= own
                found.append(record)
        redone = self.gone_back(series) if found else {}
        return [record for record in found if not (record.is_rejected or record in redone)]

    def newest_scores(self, run: str) -> dict[str, float]:
        """Each score of the newest save that has it, whether or not that save is still there."""
        saves = self.saves_in(run)
        found = [(record.rank.moment_ns, record.all_scores) for record in reversed(saves)]
        for series in {record.series for record in saves}:
            recent = (mark.result for mark in self.scorings.get(series, [])[-_RECENT_SCORINGS:])
            found += [(result.moment_ns, dict(result.scores)) for result in recent if result]
        newest: dict[str, float] = {}
        for _, scores in sorted(found, key=lambda each: each[0])[::-1]:
            newest = scores | newest if len(newest) < MOST_SCORES else newest
        return newest

    def lost_weights(self, series: str) -> list[Record]:
        """The newest `reset` of the weights, unless a user has ruled on it or the run went back."""
        resets = [r for r in self.saves(series) if _has_lost_its_weights(r) and not r.is_rejected]
        return [record for record in resets[:1] if record not in self.gone_back(series)]

    def gone_back(self, series: str) -> dict[Record, Record]:
        """For each reset or low score that the run went back from, a later save that shows it."""
        found, lowest = {}, None  # of the later good saves, by step
        for record in self.saves(series):
            is_redone = lowest is not None and goes_back(lowest, record)
            if record.is_good:
                lowest = record if record.report.step and not is_redone else lowest
            elif lowest and is_redone and (_has_lost_its_weights(record) or _is_low(record)):
                found[record] = lowest
        return found

    def last_valid_at(self, run: str) -> float | None:
        valid = (record for record in self.saves_in(run) if record.is_good)
        return max((record.report.saved_at or 0 for record in valid), default=None)


def _step_by_times(selection: Record, steps: list[Record]) -> Record:
    """Find the step of a selection of format 1, which buckets still hold.

    A name such as `last` has several saves, and `steps` has them newest first. The selection was
    given the moment of the last one that it was seen in. Failing that, it is of the first one that
    is not older than its file.
    """
    fit = [step for step in steps if step.stamp.mtime_ns >= selection.stamp.mtime_ns] or steps[:1]
    moment_ns = max(selection.rank.moment_ns, fit[-1].rank.moment_ns)
    return next(step for step in fit if step.rank.moment_ns <= moment_ns)


def goes_back(later: Record, earlier: Record) -> bool:
    return 0 < (later.report.step or 0) <= (earlier.report.step or 0)


def _is_low(record: Record) -> bool:
    return any(item.code == LOW_SCORE for item in record.report.findings)


def _has_lost_its_weights(record: Record) -> bool:
    grave = (item for item in record.report.findings if item.severity is Severity.SUSPECT)
    return any(item.code == "reset" and UNRELATED in item.message for item in grave)


def with_low_scores(verdict: Report, scorings: list[Mark]) -> Report:
    lows = [
        finding(LOW_SCORE, f"The evaluator {name} found that {result.shortfall}.")
        for name, result in results_of(scorings).items()
        if result.shortfall
    ]
    if lows and verdict.status in SERVABLE:
        return replace(verdict, status=Status.SUSPECT, findings=lows + verdict.findings)
    return verdict


def _accepted(report: Report) -> Report:
    findings = [
        replace(item, severity=Severity.NOTE, hint=ACCEPTED)
        if item.severity is Severity.SUSPECT
        else item
        for item in report.findings
    ]
    return replace(report, status=Status.VALID, findings=findings)
