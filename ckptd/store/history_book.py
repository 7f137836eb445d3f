"""Each run's history, which outlasts its saves, their mirrors and their verdicts."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from ckptd.store import refs
from ckptd.store.catalog import Catalog, with_low_scores
from ckptd.store.history_table import HistoryTable, StoredRow
from ckptd.store.marks import results_of, scores_of
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.history import Figures, HistoryRow, Layer, codes_of
from ckptd.types.report import SERVABLE, Status

_MOST_NAMES = 5000  # in one answer
_NO_SAVES = (Status.UNSUPPORTED, Status.PARTIAL)

_T = TypeVar("_T")
log = logging.getLogger(__name__)


class HistoryBook:
    """The only writer of `figures/`, which it reaches on a thread of its own. Event loop only.

    While the catalog knows a save, a row takes its status from there. No verdict waits for a
    history that cannot be read or written.
    """

    def __init__(self, store: Path, catalog: Catalog, *, is_read_only: bool = False) -> None:
        self._is_read_only = is_read_only
        self._folder, self._catalog = store / "figures", catalog
        self._thread = ThreadPoolExecutor(1, "ckptd-history")
        self.newest: dict[str, HistoryRow] = {}  # by run, the last save with figures; no layers

    @cached_property
    def _table(self) -> HistoryTable:
        return HistoryTable(self._folder, is_read_only=self._is_read_only)

    async def _ask(self, question: Callable[[HistoryTable], _T]) -> _T:
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, lambda: question(self._table))
        except (OSError, sqlite3.Error) as error:
            raise CkptdError(
                f"Cannot use the history in {self._folder}: {reason(error)}."
            ) from None

    async def _try(self, question: Callable[[HistoryTable], _T]) -> _T | None:
        try:
            return await self._ask(question)
        except CkptdError as error:
            log.error("%s", error)
            return None

    async def _correct(self, change: Callable[[HistoryTable], object]) -> None:
        if not self._is_read_only:
            await self._try(change)

    async def load(self) -> None:
        found = await self._try(HistoryTable.newest) or {}
        self.newest = {run: entry.row for run, entry in found.items()}

    async def add(self, record: Record, figures: Figures | None, sketch: bytes | None) -> None:
        if record.report.status in _NO_SAVES or record.is_selection:
            return
        run, row = record.run, HistoryRow.of(record.report, record.series, figures, record.scores)
        began = (row.saved_at or 0) - (row.save_seconds or 0)
        others = (r for r in self._catalog.by_name[record.name] if r.version != record.version)
        if any((other.report.saved_at or 0) >= began for other in others):
            row = replace(row, save_seconds=None)  # the files are older than this save of them
        entry = StoredRow(row, record.rank, record.stamp, time.time_ns(), sketch)

        def add(table: HistoryTable) -> dict[str, StoredRow]:
            table.add(run, entry)
            return table.newest(run)

        self.newest |= {run: e.row for run, e in (await self._try(add) or {}).items()}

    async def sketched(self, series: str) -> list[StoredRow]:
        """The saves that a new one can be compared with, though their files be gone."""
        return await self._current(await self._try(lambda table: table.sketched(series)) or [])

    async def rows(self, ref: str, *, layers: bool = True) -> list[HistoryRow]:
        """Oldest first. The ref may be a run. A save that another node judged has no figures."""
        catalog, stored = self._catalog, await self._ask(HistoryTable.names)
        records, pin = refs.matching(catalog, ref)
        covered = (
            [r.name for r in records] if pin else refs.select(ref, {*stored, *catalog.by_name})
        )
        if len(covered) > _MOST_NAMES:
            raise CkptdError(f"'{ref}' covers more than {_MOST_NAMES:,} saves. Name one run.")
        found = await self._ask(lambda table: table.named(set(covered), layers=layers))
        entries = await self._current(found)
        if pin:
            entries = [e for e in entries if e.row.version in {r.version for r in records}]
        else:
            records = [record for name in covered for record in catalog.by_name[name]]
        known = {e.stamp.identity for e in entries} | {
            e.row.version for e in entries if e.row.version
        }
        entries += [
            StoredRow(
                HistoryRow.of(catalog.report(record), record.series, None, record.scores),
                record.rank,
                record.stamp,
            )
            for record in records
            if not ({record.stamp.identity, record.version} & known)
            and record.report.status not in _NO_SAVES
            and not record.is_selection
        ]
        if not entries:
            raise NoMatch(f"No save that has been judged matches '{ref}'.")
        return [self.with_scores(entry) for entry in sorted(entries, key=lambda entry: entry.rank)]

    def with_scores(self, entry: StoredRow) -> HistoryRow:
        """A stored row has only the scores that its save states. The others are in the marks."""
        row = entry.row
        record = self._catalog.find(row.name, row.version or "")
        scorings = self._catalog.scorings_on((record or entry).rank, row.version or "")
        failures = {name: r.failure for name, r in results_of(scorings).items() if r.failure}
        return replace(row, scores=row.scores | scores_of(scorings), failures=failures)

    async def last(self, ref: str) -> StoredRow | None:
        """The newest row of one name, or of its version if the ref has a pin."""
        for name, pin in ((ref, ""), refs.split(ref)):
            rows = await self._ask(partial(HistoryTable.named, names=[name], layers=False))
            if rows := [each for each in rows if (each.row.version or "").startswith(pin)]:
                return max(rows, key=lambda each: each.rank)
        return None

    async def of_run(self, run: str, most: int) -> list[StoredRow]:
        """The rows last added, with their scores and without layers."""
        entries = await self._current(await self._ask(lambda table: table.of_run(run, most)))
        return [entry._replace(row=self.with_scores(entry)) for entry in entries]

    async def layers(self, saves: list[tuple[str, str]]) -> dict[tuple[str, str], list[Layer]]:
        """For each name and version."""
        return await self._ask(lambda table: {save: table.layers(*save) for save in saves})

    async def forget(self, ref: str, version: str | None = None) -> None:
        """Drop the rows of the names that a ref without a pin covers, or of one version of them."""
        assert ref
        await self._try(lambda table: table.drop(refs.select(ref, table.names()), version))
        await self.load()

    async def forget_run(self, run: str) -> None:
        """Unlike a ref, this spares the runs below it."""
        await self._try(lambda table: table.drop_run(run))
        self.newest.pop(run, None)

    async def _current(self, entries: list[StoredRow]) -> list[StoredRow]:
        """With what has been said of each since, which is stored for when its verdict has gone."""
        current = []
        for entry in entries:
            row = entry.row
            record = self._catalog.find(row.name, row.version or "")
            if record and record.is_selection:
                await self._correct(partial(HistoryTable.drop, names=[row.name]))
                continue
            is_rejected = self._catalog.is_rejected(row.name, row.version or entry.stamp.identity)
            row = replace(row, rejected=is_rejected)
            if record and row.version:
                report = self._catalog.report(record)
                row = replace(row, status=report.status, codes=codes_of(report))
            elif row.status in SERVABLE:  # a score or a ruling may have come since it was last read
                scorings = self._catalog.scorings_on(entry.rank, row.version or "")
                if self._catalog.is_accepted(row.name, row.version or "", "", scorings):
                    row = replace(row, status=Status.VALID, codes=[])
                elif row.status is Status.VALID:
                    report = with_low_scores(row.as_report(), scorings)
                    row = replace(row, status=report.status, codes=codes_of(report))
            if (row.status, row.rejected) != (entry.row.status, entry.row.rejected) and row.version:
                await self._correct(partial(HistoryTable.amend, row=row))
            current.append(entry._replace(row=row))
        return current
