"""The store's records in memory, indexed for the questions that are asked of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

from ckptd.store.marks import Mark
from ckptd.store.record import Fate, Record
from ckptd.types.report import ALARMS, Report, Status
from ckptd.types.stamp import Stamp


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
    """A record is in every index or in none, and its tags and rejection follow the marks.

    The `Ledger` writes a node's own catalog, and `Holdings` the cluster's. Event loop only.
    """

    def __init__(self, marks_of: "Catalog | None" = None) -> None:
        self.by_name, self.by_series, self.by_run, self.by_version = (Index() for _ in range(4))
        self.by_home, self._by_stamp = Index(), Index()
        self.mirror_bytes: dict[str, int] = {}  # by version, for each mirror in the store
        self.marks: dict[str, Mark] = marks_of.marks if marks_of else {}  # by key
        self._marks_by_name: dict[str, set[Mark]] = marks_of._marks_by_name if marks_of else {}

    def take_mark(self, mark: Mark) -> list[Record]:
        """Returns the records that it may have changed: none, if a later mark is known."""
        old = self.marks.get(mark.key)
        if old and old >= mark:
            return []
        self.marks[mark.key] = mark
        if old:
            self._marks_by_name.get(old.name, set()).discard(old)
        if mark.holds:
            self._marks_by_name.setdefault(mark.name, set()).add(mark)
        records = self.by_name[mark.name] + (self.by_name[old.name] if old else [])
        for record in records:
            self._annotate(record)
        return records

    def _labels(self, name: str, save: str) -> list[str]:
        return sorted(mark.tag for mark in self._marks_by_name.get(name, ()) if mark.save == save)

    def is_rejected(self, name: str, save: str) -> bool:
        return "" in self._labels(name, save)

    def _annotate(self, record: Record) -> None:
        labels = self._labels(record.name, record.save)
        record.tags, record.is_rejected = tuple(filter(None, labels)), "" in labels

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

    @property
    def total_bytes(self) -> int:
        return sum(self.mirror_bytes.values())

    def is_mirrored(self, record: Record) -> bool:
        return record.version in self.mirror_bytes

    def report(self, record: Record) -> Report:
        return replace(
            record.report,
            mirrored=self.is_mirrored(record),
            source_exists=record.source in (Fate.PRESENT, Fate.SPREAD),
            tags=list(record.tags),
            rejected=record.is_rejected,
        )

    def saves(self, series: str) -> list[Record]:
        """Newest first, and without the records of their members."""
        return [record for record in self.by_series[series] if not record.is_member]

    def last_good(self, series: str) -> Record | None:
        return next((record for record in self.saves(series) if record.is_good), None)

    def whole_of(self, member: Record) -> Record | None:
        """The last verdict on the step directory that a record's save is a part of."""
        wholes = self.by_name[member.step_directory] if member.is_member else ()
        return next((record for record in wholes if not record.is_member), None)

    def alarms(self, run: str) -> list[Record]:
        """Each series' newest save that was not deleted, if it is bad and was not rejected."""
        heads: dict[str, Record] = {}
        for record in self.by_run[run]:
            status = record.report.status
            if not record.is_member and (
                status is Status.VALID
                or record.is_rejected
                or (status in ALARMS and not record.is_gone)
            ):
                heads.setdefault(record.series, record)
        return [r for r in heads.values() if r.report.status in ALARMS and not r.is_rejected]

    def last_valid_at(self, run: str) -> float | None:
        valid = (r for r in self.by_run[run] if r.is_good and not r.is_member)
        return max((record.report.saved_at or 0 for record in valid), default=None)
