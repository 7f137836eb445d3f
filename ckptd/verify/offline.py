"""Verdicts without a daemon."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.formats.reader import SourceChanged
from ckptd.layouts import names, order
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.survey import Surveyor
from ckptd.types.errors import reason
from ckptd.types.findings import Allowance, allowances_for
from ckptd.types.report import SERVABLE, Report, Status
from ckptd.verify.examine import Outcome, Request, examine, unreadable
from ckptd.verify.history import Earlier

if TYPE_CHECKING:
    from ckptd.system.process import Worker

_ATTEMPTS = 3
_PAUSE_SECONDS = 0.1


def check(path: str | os.PathLike[str], *, load: bool = False) -> Report:
    """Judge one checkpoint, a file or a directory. Neither a bad nor a missing one raises.

    With `load`, the real loader also opens a temporary mirror, in another process.
    """
    with Checker(load=load) as checker:
        return checker.judge(os.fsdecode(path)).report


class Checker(contextlib.ExitStack):
    """Judges many checkpoints with one load worker."""

    def __init__(
        self,
        *,
        load: bool = False,
        allowances: Sequence[Allowance] = (),
        candidates: Candidates | None = None,
    ) -> None:
        super().__init__()
        self.surveyor = Surveyor(candidates or Candidates())
        self._allowances = allowances
        self._last_valid: dict[str, str] = {}  # by series
        self._loader: Worker | None = None
        if load:
            from ckptd.verify import load_test  # its imports would slow down a plain check

            self._loader = self.enter_context(load_test.new_worker())

    def judge(
        self, path: str, earlier: Sequence[Earlier] = (), *, copy_of: str | None = None
    ) -> Outcome:
        if self._loader is None:
            return self.examine(path, earlier=earlier, copy_of=copy_of)
        from ckptd.verify import load_test

        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            outcome = self.examine(path, earlier=earlier, mirror_in=Path(scratch), copy_of=copy_of)
            if outcome.manifest:
                (mirror,) = Path(scratch).iterdir()
                return replace(outcome, report=load_test.run(self._loader, outcome, mirror))
        if outcome.mirror_error and outcome.report.status in SERVABLE:
            why = f"no copy could be written to {tempfile.gettempdir()} ({outcome.mirror_error})"
            return replace(outcome, report=load_test.skipped(outcome.report, why))
        return outcome

    def examine(
        self,
        path: str,
        *,
        earlier: Sequence[Earlier] = (),
        mirror_in: Path | None = None,
        swap: bool = False,
        copy_of: str | None = None,
    ) -> Outcome:
        """Look again if the files change meanwhile. The mirror's files go to `mirror_in/files`."""
        # A run has no name here, so an allow rule may match any tail of the directory.
        parts = Path(os.path.abspath(path)).parent.parts
        runs = ("/".join(parts[start:]) for start in range(len(parts)))
        allowances = [rule for run in runs for rule in allowances_for(run, self._allowances)]
        into = mirror_in and mirror_in / "files"
        for _ in range(_ATTEMPTS):
            try:
                checkpoint = self.surveyor.at(path, copy_of=copy_of)
            except (OSError, ValueError) as error:
                return unreadable(path, 0, f"Reading failed: {reason(error)}.")
            if checkpoint is None:
                return unreadable(
                    path, 0, "This directory is not one checkpoint, of any layout that ckptd knows."
                )
            try:
                request = Request(checkpoint=checkpoint, earlier=earlier, allowances=allowances)
                return examine(replace(request, mirror_into=into, swap=swap))
            except SourceChanged:
                if into:
                    shutil.rmtree(into, ignore_errors=True)
                time.sleep(_PAUSE_SECONDS)
        return unreadable(path, 0, "It kept changing while it was read.")

    def find(
        self, directory: str, note: Callable[[str], None]
    ) -> tuple[list[list[Checkpoint]], list[Report]]:
        """Each series below a directory, oldest save first, and what cannot be listed."""
        found, failures = [], []
        for where, listing in self.surveyor.walk(directory):
            if isinstance(listing, OSError):
                failures.append(unreadable(where, 0, f"Listing failed: {reason(listing)}.").report)
                continue
            for glob, files in listing.data_sets.items():
                note(names.data_set_note(glob, files))
            found += listing.checkpoints
        return _in_series(found), failures

    def judge_in_turn(self, path: str, *, in_order: bool = False) -> Report:
        """Judge a save against the last valid one of its series that came this way before it."""
        name = os.path.abspath(path)
        before = self._last_valid.get(series := names.series_of(name))
        is_later = before is not None and (
            in_order or names.progress(before) < names.progress(name)
        )
        report = self.judge(path, [Earlier(before)] if before and is_later else []).report
        if report.status is Status.VALID:
            self._last_valid[series] = name
        return report


def _in_series(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    series: dict[str, dict[str, Checkpoint]] = defaultdict(dict)
    for checkpoint in checkpoints:
        series[names.series_of(checkpoint.name)][checkpoint.name] = checkpoint
    ordered = []
    for _, saves in sorted(series.items()):
        ranks = order.rank_saves((name, save.stamp, None) for name, save in saves.items())
        ordered.append([saves[rank.name] for rank in sorted(ranks.values())])
    return ordered
