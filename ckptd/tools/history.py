"""`history` of a directory, with no daemon."""

import os
from collections.abc import Callable
from dataclasses import replace

from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.history import HistoryRow
from ckptd.types.report import Status
from ckptd.verify.offline import Checker


def rows_in(directory: str, checker: Checker, note: Callable[[str], None]) -> list[HistoryRow]:
    """Each series in turn, oldest save first, with the verdicts of `check`."""
    found = checker.find(directory, note)
    if found.failures:
        failure = found.failures[0]
        raise CkptdError(f"Cannot search {failure.path}. {failure.findings[0].message}")
    rows = []
    for save, outcome in checker.judge_all(found.checkpoints, note, measured=True, versioned=True):
        report = replace(outcome.report, saved_at=save.stamp.mtime_ns / 1e9)
        row = HistoryRow.of(report, save.series, outcome.figures, outcome.scores)
        if "*" not in os.path.basename(save.series):  # its file may be as old as the run
            row = replace(row, save_seconds=None)
        if row.status is not Status.UNSUPPORTED:
            rows.append(row)
    if not rows:
        raise NoMatch(f"There is no checkpoint in {directory}.")
    return rows
