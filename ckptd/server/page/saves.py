"""A run's saves, from its verdicts and its history together, and where its trouble began.

A verdict goes some time after its save has been rotated away, while the history keeps it. So only
the two together know the first bad save of a long streak.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from cachetools import LRUCache

from ckptd.series.order import Rank
from ckptd.server.page.paging import Shown, searchable
from ckptd.server.page.source import Source
from ckptd.server.page.words import label_in, seconds
from ckptd.store.catalog import Catalog
from ckptd.store.history_table import MOST_ROWS, StoredRow
from ckptd.store.marks import results_of
from ckptd.store.record import Fate, Record
from ckptd.store.runs import summary, unmirrored
from ckptd.types import links
from ckptd.types.errors import CkptdError
from ckptd.types.history import HistoryRow
from ckptd.types.report import ALARMS, SERVABLE, Finding, Report, Severity, Status
from ckptd.types.run import gravity
from ckptd.types.text import human_size

RECENT = 30
_KEPT_SAVES = 30_000
_SOURCES = (Fate.PRESENT, Fate.SPREAD)

log = logging.getLogger(__name__)


class Save(NamedTuple):
    """One save as it stood at one moment, fit to be read on any thread."""

    rank: Rank
    key: str  # as `Record.save`
    run: str
    series: str
    report: Report
    figures: HistoryRow | None
    is_rejected: bool
    tags: tuple[str, ...] = ()
    is_accepted: bool = False
    is_mirrored: bool = False
    has_source: bool = False
    has_verdict: bool = False  # or else only the history knows it
    is_selection: bool = False
    scores: Mapping[str, float] = {}
    failures: Mapping[str, str] = {}  # by evaluator

    @property
    def name(self) -> str:
        return self.rank.name

    @property
    def label(self) -> str:
        return label_in(self.run, self.name)

    @property
    def link(self) -> str:
        return links.to_save(self.name, self.key)

    @property
    def state(self) -> str:
        return "rejected" if self.is_rejected else self.report.status.value

    @property
    def is_good(self) -> bool:
        return self.report.status is Status.VALID and not self.is_rejected

    @property
    def is_bad(self) -> bool:
        return self.report.status in ALARMS and not self.is_rejected

    @property
    def can_be_fetched(self) -> bool:
        is_there = self.is_mirrored or self.has_source
        return is_there and self.report.status in SERVABLE and not self.is_rejected

    @property
    def faults(self) -> list[Finding]:
        return [item for item in self.report.findings if item.severity is not Severity.NOTE]

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(item.code for item in self.faults))

    @property
    def kept_as(self) -> list[str]:
        return ["source"] * self.has_source + ["mirror"] * self.is_mirrored

    @property
    def step_words(self) -> str:
        return "" if self.report.step is None else f"step {self.report.step}"

    @property
    def searchable(self) -> Shown:
        """What its row in the table of saves shows."""
        words = [self.state, self.step_words, *(self.kept_as or ["gone"])]
        names = [self.label, *(f"@{tag}" for tag in self.tags)]
        words += [*self.codes, *["accepted"] * self.is_accepted]
        took = seconds(self.figures.save_seconds if self.figures else None)
        return searchable(
            names, words, [human_size(self.report.bytes), took], [self.report.saved_at]
        )


class Incident(NamedTuple):
    """A series' alarm: its streak of bad saves, and the good ones before that."""

    bad: list[Save]  # oldest first
    last_good: Save | None
    way_back: Save | None  # the newest good save that can still be fetched

    @property
    def told(self) -> Save:
        """The save whose finding is shown: the first bad one, while its details are known."""
        return self.bad[0] if self.bad[0].has_verdict else self.bad[-1]

    @property
    def worst(self) -> Save:
        known = [self.told, *(save for save in self.bad if save.has_verdict)]
        return min(known, key=lambda save: gravity(save.state))


class Saves(NamedTuple):
    """The saves of one run, and its alarms."""

    listed: list[Save]  # newest first
    incidents: list[Incident]  # worst first
    status: str  # as `ls --runs` gives it
    unmirrored: list[str]  # the series with no mirror of a good save, or the run if that is all
    last_good: Save | None  # before its worst alarm, or else as `ls --runs` gives it

    @property
    def counted(self) -> list[Save]:
        """The saves as `ls --runs` counts them: a selection only if there is nothing else."""
        return [save for save in self.listed if not save.is_selection] or self.listed

    @property
    def tagged(self) -> list[Save]:
        return [save for save in self.listed if save.tags]


def fingerprint(catalog: Catalog, run: str) -> int:
    """Return a hash that changes whenever something shown of a run's saves does."""
    records, mirrors = catalog.by_run[run], catalog.mirror_bytes
    states = (
        (r.rank, r.report.status, r.source, r.rejected_at_ns, r.version in mirrors, *r.tags)
        for r in records
    )
    series = sorted({record.series for record in records})
    return hash((*states, *(m.at_ns for each in series for m in catalog.scorings.get(each, ()))))


class RunSaves:
    """Lists a run's saves, and caches the runs that were last shown. Event loop only."""

    def __init__(self, source: Source) -> None:
        self._source = source
        # The cache refuses a value above its size, so the largest run counts as filling it.
        self._kept: LRUCache[tuple[str, int], tuple[int, Saves]] = LRUCache(
            _KEPT_SAVES, lambda kept: min(1 + len(kept[1].listed), _KEPT_SAVES)
        )

    async def whole(self, run: str) -> Saves:
        """Return the run's saves, with all of its history."""
        return await self._of(run, MOST_ROWS)

    async def recent(self, run: str) -> Saves:
        """Return them with just enough history for the last few, and any alarm's start."""
        saves = await self._of(run, RECENT)
        if all(each.last_good and each.last_good.figures for each in saves.incidents):
            return saves
        return await self.whole(run)

    async def _of(self, run: str, most_rows: int) -> Saves:
        catalog = self._source.catalog
        state = fingerprint(catalog, run)
        if (kept := self._kept.get((run, most_rows))) and kept[0] == state:
            return kept[1]
        try:
            entries = await self._source.history.of_run(run, most_rows)
        except CkptdError as error:
            log.error("%s", error)
            entries = []
        listed = sorted(_merged(catalog, run, entries), key=lambda s: s.rank, reverse=True)
        # Of two alarms in one streak, the later has all of it.
        found = (_incident(listed, record) for record in catalog.alarms(run))
        streaks = {each.bad[0].link: each for each in sorted(found, key=lambda i: i.bad[-1].rank)}
        incidents = list(reversed(streaks.values()))
        incidents.sort(key=lambda each: gravity(each.worst.state))
        status, good = listed[0].state if listed else "writing", None
        if records := catalog.by_run[run]:
            status = str((total := summary(catalog, run, records)).status)
            wanted = total.last_good and (total.last_good.name, total.last_good.version)
            good = next((s for s in listed if (s.name, s.report.version) == wanted), None)
        good = incidents[0].last_good if incidents else good
        saves = Saves(listed, incidents, status, unmirrored(catalog, run), good)
        self._kept[run, most_rows] = state, saves
        return saves


def of_record(catalog: Catalog, record: Record, run: str, figures: HistoryRow | None) -> Save:
    series = f"{record.series} (parts)" if record.is_selection else record.series
    results = results_of(catalog.scorings_on(record.rank, record.save))
    return Save(
        rank=record.rank,
        key=record.save,
        run=run,
        series=series,
        report=record.report,
        figures=figures,
        is_rejected=record.is_rejected,
        tags=tuple(record.tags),
        is_accepted=record.as_judged is not None,
        is_mirrored=catalog.is_mirrored(record),
        has_source=record.source in _SOURCES,
        has_verdict=True,
        is_selection=record.is_selection,
        scores=record.all_scores,
        failures={name: result.failure for name, result in results.items() if result.failure},
    )


def _merged(catalog: Catalog, run: str, entries: Sequence[StoredRow]) -> Iterator[Save]:
    left = {(e.row.name, e.row.version or e.stamp.identity): e for e in entries}
    for record in catalog.by_run[run]:
        entry = left.pop((record.name, record.save), None)
        if record.is_listed:
            yield of_record(catalog, record, run, entry.row if entry else None)
    for (name, key), (row, rank, *_) in left.items():
        is_accepted = catalog.is_accepted(name, key, "", catalog.scorings_on(rank, key))
        yield Save(
            rank=rank,
            key=key,
            run=run,
            series=row.series,
            report=row.as_report(),
            figures=row,
            is_rejected=catalog.is_rejected(name, key),
            is_accepted=is_accepted and row.status is Status.VALID,
            scores=row.scores,
            failures=row.failures,
        )


def _incident(listed: Sequence[Save], head: Record) -> Incident:
    series = (save for save in listed if save.series == head.series)
    before = list(dropwhile(lambda s: (s.name, s.key) != (head.name, head.save), series))
    bad = [save for save in takewhile(lambda s: not s.is_good, before) if save.is_bad]
    good = [save for save in before if save.is_good]
    fetchable = (save for save in good if save.can_be_fetched)
    return Incident(bad[::-1], good[0] if good else None, next(fetchable, None))
