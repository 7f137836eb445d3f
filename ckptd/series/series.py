"""What came before a save, and which save before it was the last good one.

The daemon, `check`, `history` and `latest` each build a `Series` from what they know, and ask it.
A daemon judges a backlog newest first, so the saves before one may have no verdict yet.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from ckptd.layouts import parts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.series.order import Rank
from ckptd.types.history import codes_of
from ckptd.types.report import LOW_SCORE, Finding, Report, Severity, Status
from ckptd.types.stamp import Stamp
from ckptd.types.text import printable

FOLLOWED = 4  # earlier saves whose weights a save is held against
NEAREST_UNJUDGED = 5  # each is opened, so a long backlog must not make every verdict slow

_SAVES_TO_SETTLE = 3  # so many in a row with the same parts are no accident
_WRONG_WEIGHTS = ("config_mismatch", "diverged", "non_finite", "outlier", "reset", "untrained")
_LAST_GOOD = re.compile(r" The last good save is .*\Z")
_BY_RANK = attrgetter("rank")


class Grade(Enum):
    """What a save's verdict means for the saves after it."""

    UNJUDGED = auto()
    GOOD = auto()
    RESET = auto()  # that is its only fault, so the run may go on from it
    LOW_SCORE = auto()  # likewise, and its weights are sound
    DIVERGED = auto()
    BAD = auto()

    @classmethod
    def of(cls, status: Status, codes: Sequence[str], is_rejected: bool) -> Grade:
        if is_rejected:
            return cls.BAD
        if status is Status.VALID:
            return cls.GOOD
        if set(codes) == {LOW_SCORE}:
            return cls.LOW_SCORE
        if set(codes) - {LOW_SCORE} == {"reset"}:
            return cls.RESET
        return cls.DIVERGED if "diverged" in codes else cls.BAD

    @property
    def is_followed(self) -> bool:
        """Whether the weights of later saves are held against it."""
        return self in (Grade.GOOD, Grade.RESET, Grade.LOW_SCORE)


class Entry(NamedTuple):
    """One save of a series, with its verdict if it has one, and where it can be read."""

    rank: Rank
    stamp: Stamp  # of its source
    report: Report | None = None
    is_rejected: bool = False
    is_deleted: bool = False
    path: str | None = None  # of its source or its mirror
    is_copy: bool = False  # all that is at the path belongs to it
    depth: int = 0  # as a `Checkpoint`'s
    parts: frozenset[str] = frozenset()  # as its verdict recorded them
    source: Checkpoint | None = None  # as it was just listed
    sketch: bytes | None = None  # a sample of its weights, which outlasts its files
    judged_ns: int | None = None

    @classmethod
    def of(cls, save: Checkpoint, rank: Rank) -> Entry:
        """A save with no verdict. A plain directory may be one only by the user's globs."""
        return cls(
            rank, save.stamp, path=save.path, is_copy=save.is_plain, depth=save.depth, source=save
        )

    @property
    def name(self) -> str:
        return self.rank.name

    @property
    def status(self) -> Status | None:
        return self.report.status if self.report else None

    @property
    def grade(self) -> Grade:
        if self.report is None:
            return Grade.BAD if self.is_rejected else Grade.UNJUDGED
        return Grade.of(self.report.status, codes_of(self.report), self.is_rejected)


class Series:
    """The saves of one series, oldest first. Entries for the same files count as one."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        """Of two entries for the same files, one that is judged and in place is preferred."""
        ordered = sorted(entries, key=lambda entry: (bool(entry.report), not entry.is_deleted))
        self._by_files = {entry.stamp[:3]: entry for entry in ordered}
        self._entries = sorted(self._by_files.values(), key=_BY_RANK)

    def add(self, entry: Entry) -> None:
        """It takes the place of any entry for the same files."""
        if old := self._by_files.get(entry.stamp[:3]):
            at = bisect.bisect_left(self._entries, old.rank, key=_BY_RANK)
            del self._entries[self._entries.index(old, at)]
        self._by_files[entry.stamp[:3]] = entry
        bisect.insort(self._entries, entry, key=_BY_RANK)

    def _older(self, save: Entry) -> Iterator[Entry]:
        """Newest first, and without the save's own earlier states."""
        for at in reversed(range(bisect.bisect_left(self._entries, save.rank, key=_BY_RANK))):
            other = self._entries[at]
            is_itself = (other.name, other.rank.moment_ns) == (save.name, save.rank.moment_ns)
            if not (is_itself or other.stamp.same_save(save.stamp)):
                yield other

    def before(self, save: Entry) -> list[Entry]:
        """The earlier saves that a save is compared with, oldest first.

        The list goes back until it has `FOLLOWED` good or reset saves, and a valid one whose files
        can be read. Bad saves add little, so beyond the nearest few only one of each kind is kept.
        """
        found: list[Entry] = []
        kinds, followed, has_valid = set(), 0, False
        for other in self._older(save):
            if followed >= FOLLOWED and has_valid:
                break
            if not (other.path or other.sketch):
                continue
            grade, is_valid = other.grade, other.status is Status.VALID and bool(other.path)
            is_bad = grade in (Grade.BAD, Grade.DIVERGED)
            if not (is_bad and len(found) >= FOLLOWED and (grade, is_valid) in kinds):
                own = other.parts if is_valid and not has_valid else frozenset()
                found.append(other._replace(source=None, parts=own))  # both may be large
            kinds.add((grade, is_valid))
            followed, has_valid = followed + grade.is_followed, has_valid or is_valid
        return found[::-1]

    def expected_parts(self, save: Entry) -> frozenset[str] | None:
        """The parts that a directory should have, or None if its series does not tell.

        They are those of the last valid save, unless several since have settled on others. What
        rotation has left of a step is held against the later save that it is a remnant of.
        """
        directory = save.source
        assert directory
        later = (e for e in reversed(self._entries[-NEAREST_UNJUDGED:]) if e.rank > save.rank)
        for other in later:
            theirs = other.parts or (parts.of(other.source) if other.source else frozenset())
            if parts.is_remnant(directory, theirs, other.stamp.size_bytes):
                return theirs
        wanted = last = frozenset[str]()
        count = 0
        for has, status in (*self._parts_before(save), (parts.of(directory), Status.INVALID)):
            count = 1 if parts.lacking(last, has) or parts.lacking(has, last) else count + 1
            is_full = status in (None, Status.SUSPECT) and not parts.lacking(wanted, has)
            if status is Status.VALID or count >= _SAVES_TO_SETTLE or is_full:
                wanted = has
            last = has
        return (wanted - self._occasional(parts.beside_the_model(wanted), save)) or None

    def _occasional(self, paths: set[str], save: Entry) -> set[str]:
        """Those of some parts that the two sound saves before one did not both have."""
        sound = (e for e in self._older(save) if e.status is not Status.INVALID)
        known = filter(None, (e.parts or (e.source and parts.of(e.source)) for e in sound))
        if not paths or len(recent := list(islice(known, 2))) < 2:
            return paths
        return {path for has in recent for path in parts.lacking(paths, has)}

    def _parts_before(self, save: Entry) -> list[tuple[frozenset[str], Status | None]]:
        """List the parts and status of each save from the last valid one up to this one.

        That valid one may be an earlier state of this very directory.
        """
        assert save.source
        found, unjudged = [], 0
        end = bisect.bisect_right(self._entries, save.rank.moment_ns, key=lambda e: e.rank[0])
        for other in reversed(self._entries[:end]):
            is_valid = other.status is Status.VALID
            is_earlier = is_valid if other.name == save.name else other.rank < save.rank
            if is_earlier and (other.report or (unjudged := unjudged + 1) <= NEAREST_UNJUDGED):
                listed = other.source and parts.before(other.source, save.source)
                if has := other.parts or listed:
                    found.append((has, other.status))
                    if is_valid:
                        break
        return found[::-1]

    def last_good(self, save: Entry) -> Entry | None:
        """The nearest good save before one, unless a nearer one may yet prove to be good."""
        for other in self._older(save):
            if other.grade is Grade.GOOD:
                return other
            if other.status in (None, Status.UNREADABLE) and not other.is_rejected:
                return None
        return None

    def naming_last_good(self, save: Entry, report: Report) -> Report:
        """A save's report, in which each finding on wrong weights says what to go back to."""
        good, words = self.last_good(save) if has_wrong_weights(report) else None, ""
        if good and good.report:
            step = "" if good.report.step is None else f" (step {good.report.step:,})"
            later = (other for other in (*self._entries, save) if other.rank > good.rank)
            is_saved_over = good.report.version and any(other.name == good.name for other in later)
            pin = f"@{good.report.version:.12}" if is_saved_over else ""
            words = f" The last good save is {printable(good.name)}{pin}{step}."
        findings = [
            replace(item, message=_LAST_GOOD.sub("", item.message) + words)
            if _is_on_weights(item)
            else item
            for item in report.findings
        ]
        return replace(report, findings=findings)


def has_wrong_weights(report: Report) -> bool:
    return any(map(_is_on_weights, report.findings))


def _is_on_weights(item: Finding) -> bool:
    return item.code in _WRONG_WEIGHTS and item.severity is not Severity.NOTE
