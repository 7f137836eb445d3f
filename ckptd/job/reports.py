"""Where a job reads the verdicts on its directory: in a store, or from a server.

A daemon keeps a save's `saved_at` when the same bytes are written again, as they are by a run that
goes to NaN twice in the same way. Here a bad save's `saved_at` is that of its last writing.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.client.client import Client
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.survey import Surveyor
from ckptd.store import disk
from ckptd.types.report import Report, Status

BAD = (Status.INVALID, Status.SUSPECT)


@dataclass(eq=False)
class FromStore:
    """Works on any node that sees the store, and needs no credentials."""

    _store: Path
    _directory: str

    def __post_init__(self) -> None:
        self._last: tuple[object, list[Report]] = None, []

    def __call__(self) -> list[Report]:
        try:
            with os.scandir(self._store / "verdicts") as entries:
                files = {(entry.name, entry.inode()) for entry in entries}
            state = files, (self._store / "verdicts").stat().st_mtime_ns
        except OSError:  # no daemon has run yet, or could
            return []
        if state != self._last[0]:
            self._last = state, self._read()
        return self._last[1]

    def _read(self) -> list[Report]:
        catalog, top = disk.read_catalog(self._store)[0], os.path.realpath(self._directory)
        roots = {
            n: os.path.realpath(w.directory) for n, w in disk.read_watched(self._store).items()
        }
        reports = []
        for name in catalog.by_name:
            root, _, below = name.partition("/")
            if root in roots and Path(roots[root], below).is_relative_to(top):
                reports += [
                    replace(catalog.report(record), saved_at=record.stamp.mtime_ns / 1e9)
                    for record in catalog.by_name[name]
                    if not record.is_member
                ]
        return reports


@dataclass(eq=False)
class FromServer:
    """Keeps each answer about a save that was written again, so that it asks once."""

    _client: Client
    _directory: str
    _candidates: Candidates

    def __post_init__(self) -> None:
        self._rewritten: dict[tuple[Path, float], Report] = {}

    def __call__(self) -> list[Report]:
        reports = self._client.ls(self._directory)
        writing = {report.name for report in reports if report.status is Status.WRITING}
        return [
            self._as_now(report) if report.status in BAD and report.name not in writing else report
            for report in reports
        ]

    def _as_now(self, report: Report) -> Report:
        path = source_of(report, self._directory)
        try:
            save = Surveyor(self._candidates).at(str(path)) if path else None
        except OSError:  # it is being rotated away
            return report
        if path is None or save is None or save.stamp.size_bytes != report.bytes:
            return report
        if (saved_at := save.stamp.mtime_ns / 1e9) == report.saved_at:
            return report
        if (path, saved_at) not in self._rewritten:  # the server may not have seen it yet
            self._rewritten[path, saved_at] = replace(self._client.wait(path), saved_at=saved_at)
        return self._rewritten[path, saved_at]


def source_of(report: Report, directory: str) -> Path | None:
    """A name is the daemon's name for this directory or one above it, then a path below that."""
    parts = (report.name or "").split("/")
    paths = (Path(directory, *parts[start:]) for start in range(1, len(parts)))
    return next(filter(os.path.exists, paths), None) if report.source_exists else None
