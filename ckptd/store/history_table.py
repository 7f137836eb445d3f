"""The SQLite file in the store's `figures/` folder. Every method blocks, on one thread.

It holds a row for each save, with the figures of its layers. The newest few of a series also
have a sketch, which the next save is compared with.
"""

import json
import logging
import os
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.series.order import Rank
from ckptd.series.series import FOLLOWED, Entry, Grade
from ckptd.types.history import HistoryRow, Layer
from ckptd.types.stamp import Stamp

MOST_ROWS = 1000  # of one run
_MOST_SKETCHES = 32  # of one run

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = TRUNCATE;
CREATE TABLE IF NOT EXISTS saves (
    id INTEGER PRIMARY KEY, run BLOB, series BLOB, name BLOB, version TEXT, identity TEXT,
    place TEXT, summary TEXT, layers BLOB, sketch BLOB
);
CREATE INDEX IF NOT EXISTS by_run ON saves (run);
CREATE INDEX IF NOT EXISTS by_series ON saves (series);
CREATE INDEX IF NOT EXISTS by_name ON saves (name);
"""

log = logging.getLogger(__name__)


class StoredRow(NamedTuple):
    """A row, and what places its save in a series."""

    row: HistoryRow
    rank: Rank
    stamp: Stamp
    judged_ns: int | None = None
    sketch: bytes | None = None

    def as_entry(self) -> Entry:
        entry = Entry(self.rank, self.stamp, self.row.as_report(), self.row.rejected)
        return entry._replace(is_deleted=True, sketch=self.sketch, judged_ns=self.judged_ns)


class HistoryTable:
    """Owns the connection. The store's lock keeps other daemons out. Raises `sqlite3.Error`."""

    def __init__(self, folder: Path, *, is_read_only: bool = False) -> None:
        path = folder / "saves.sqlite"
        if is_read_only:
            self._open_to_read(path)
            return
        folder.mkdir(exist_ok=True)
        try:
            self._open(path)
        except sqlite3.DatabaseError as error:
            self._db.close()
            if isinstance(error, sqlite3.OperationalError):  # a full disk is no damage
                raise
            log.warning("The history %s is damaged (%s), and starts again.", path, error)
            path.replace(folder / "damaged.sqlite")
            self._open(path)

    def _open(self, path: Path) -> None:
        # Some cluster file systems have no locks.
        self._db = sqlite3.connect(f"{path.absolute().as_uri()}?vfs=unix-none", uri=True)
        self._db.executescript(_SCHEMA)

    def _open_to_read(self, path: Path) -> None:
        if path.exists():
            uri = f"{path.absolute().as_uri()}?vfs=unix-none&mode=ro"
            self._db = sqlite3.connect(uri, uri=True)
        else:
            self._db = sqlite3.connect(":memory:")
            self._db.executescript(_SCHEMA)

    def add(self, run: str, entry: StoredRow) -> None:
        """It replaces the row of the same files, or of the same bytes under the same name."""
        row, key = entry.row, os.fsencode(run)
        same = "run = ? AND (identity = ? OR (name = ? AND version = ?))"
        name, layers = os.fsencode(row.name), [tuple(vars(layer).values()) for layer in row.layers]
        saved = key, os.fsencode(row.series), name, row.version, entry.stamp.identity
        place = json.dumps([entry.rank, entry.stamp, entry.judged_ns])
        packed = zlib.compress(json.dumps(layers).encode())
        with self._db:
            arguments = key, entry.stamp.identity, name, row.version
            self._db.execute(f"DELETE FROM saves WHERE {same}", arguments)
            self._db.execute(
                "INSERT INTO saves VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*saved, place, _summary(row), packed, entry.sketch),
            )
            self._prune(key)

    def _prune(self, run: bytes) -> None:
        """A save whose sketch is needed keeps its row, however many bad ones have followed."""
        query = "SELECT id, place, length(sketch) FROM saves WHERE run = ?"
        rows = self._db.execute(query, [run]).fetchall()
        rows.sort(key=lambda row: json.loads(row[1])[0], reverse=True)
        newest: Counter[str] = Counter()
        sound: Counter[str] = Counter()
        kept: set[int] = set()
        for number in [row[0] for row in rows if row[2]]:
            row = self._select("id = ?", number)[0].row
            newest[row.series] += 1
            is_followed = Grade.of(row.status, row.codes, row.rejected).is_followed
            sound[row.series] += is_followed
            is_needed = is_followed and sound[row.series] <= FOLLOWED
            if len(kept) < _MOST_SKETCHES and (is_needed or newest[row.series] <= FOLLOWED):
                kept.add(number)
            else:
                self._db.execute("UPDATE saves SET sketch = NULL WHERE id = ?", [number])
        others = [row[:1] for row in rows if row[0] not in kept]
        self._db.executemany("DELETE FROM saves WHERE id = ?", others[MOST_ROWS - len(kept) :])

    def amend(self, row: HistoryRow) -> None:
        """Store a new status."""
        with self._db:
            arguments = _summary(row), os.fsencode(row.name), row.version
            self._db.execute(
                "UPDATE saves SET summary = ? WHERE name = ? AND version = ?", arguments
            )

    def drop(self, names: Iterable[str], version: str | None = None) -> None:
        query = "DELETE FROM saves WHERE name = ? AND coalesce(?, version) IS version"
        with self._db:
            self._db.executemany(query, [(os.fsencode(name), version) for name in names])

    def drop_run(self, run: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM saves WHERE run = ?", [os.fsencode(run)])

    def names(self) -> list[str]:
        return [
            os.fsdecode(name) for (name,) in self._db.execute("SELECT DISTINCT name FROM saves")
        ]

    def named(self, names: Iterable[str], *, layers: bool) -> list[StoredRow]:
        return [e for n in names for e in self._select("name = ?", os.fsencode(n), layers=layers)]

    def of_run(self, run: str, most: int) -> list[StoredRow]:
        return self._select("run = ? ORDER BY id DESC LIMIT ?", os.fsencode(run), most)

    def layers(self, name: str, version: str) -> list[Layer]:
        found = self._select("name = ? AND version = ?", os.fsencode(name), version, layers=True)
        return found[0].row.layers if found else []

    def sketched(self, series: str) -> list[StoredRow]:
        return self._select("series = ? AND length(sketch)", os.fsencode(series), sketch=True)

    def newest(self, run: str | None = None) -> dict[str, StoredRow]:
        """The newest save that has figures, of one run or of each."""
        query = "SELECT DISTINCT run FROM saves"
        runs = [os.fsencode(run)] if run else [key for (key,) in self._db.execute(query)]
        found = {os.fsdecode(key): self._select("run = ? AND length(sketch)", key) for key in runs}
        return {run: max(all, key=lambda e: e.rank) for run, all in found.items() if all}

    def _select(
        self, where: str, *values: Any, layers: bool = False, sketch: bool = False
    ) -> list[StoredRow]:
        more = f"{'layers' if layers else 'NULL'}, {'sketch' if sketch else 'NULL'}"
        query = f"SELECT place, summary, {more} FROM saves WHERE {where}"
        return [_entry(*columns) for columns in self._db.execute(query, values)]


def _summary(row: HistoryRow) -> str:
    return json.dumps(vars(replace(row, layers=[])))


def _entry(place: str, summary: str, layers: bytes | None, sketch: bytes | None) -> StoredRow:
    try:
        (moment_ns, progress, *rest), stamp, judged_ns = json.loads(place)
        row = HistoryRow.from_dict(json.loads(summary))
        if layers:
            row = replace(row, layers=[Layer(*v) for v in json.loads(zlib.decompress(layers))])
        return StoredRow(
            row, Rank(moment_ns, tuple(progress), *rest), Stamp(*stamp), judged_ns, sketch
        )
    except (ValueError, TypeError, KeyError, zlib.error) as error:
        raise sqlite3.DataError(f"a row is damaged: {error}") from None
