"""Verdicts and mirrors without a daemon."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.formats.reader import SourceChanged
from ckptd.layouts import names, order, survey
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.survey import Checkpoint
from ckptd.types.durable import move_into_place
from ckptd.types.errors import CkptdError, reason
from ckptd.types.findings import Allowance, allowances_for
from ckptd.types.report import SERVABLE, Report, Status
from ckptd.verify.examine import Outcome, Request, examine, unreadable

if TYPE_CHECKING:
    from ckptd.verify.worker import Worker

_ATTEMPTS = 3
_PAUSE_SECONDS = 0.1


def check(path: str | os.PathLike[str], *, load: bool = False) -> Report:
    """Judge one checkpoint. Neither a bad file nor a missing one raises; see `Report.status`.

    With `load`, the real loader also opens a temporary mirror, in another process.
    """
    with Checker(load=load) as checker:
        return checker.file(os.fsdecode(path))


class Checker(contextlib.ExitStack):
    """Judges many files with one load worker."""

    def __init__(self, *, load: bool = False, allowances: Sequence[Allowance] = ()) -> None:
        super().__init__()
        self._allowances = allowances
        self._loader: Worker | None = None
        if load:
            from ckptd.verify import load_test  # its imports would slow down a plain check

            self._loader = self.enter_context(load_test.new_worker())

    def file(self, path: str, earlier: Sequence[Path] = ()) -> Report:
        """A run has no name here, so an allow rule may match any tail of the file's directory."""
        parts = Path(os.path.abspath(path)).parent.parts
        runs = ("/".join(parts[start:]) for start in range(len(parts)))
        allowances = [rule for run in runs for rule in allowances_for(run, self._allowances)]
        request = Request(path=Path(path), earlier=earlier, allowances=allowances)
        if self._loader is None:
            return replace(_examine_when_still(request).report, path=path)
        from ckptd.verify import load_test

        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            mirror_path = Path(scratch, "mirror")
            outcome = _examine_when_still(replace(request, mirror_path=mirror_path))
            report = replace(outcome.report, path=path)
            if outcome.manifest:
                return load_test.run(self._loader, report, mirror_path)
        if outcome.mirror_error and report.status in SERVABLE:
            why = f"no copy could be written to {tempfile.gettempdir()} ({outcome.mirror_error})"
            return load_test.skipped(report, why)
        return report

    def directory(
        self, path: str, candidates: Candidates, note: Callable[[str], None]
    ) -> Iterator[Report]:
        """Judge the checkpoints below a directory, each series from its oldest save on."""
        series: dict[str, dict[str, Checkpoint]] = defaultdict(dict)
        for where, listing in survey.walk(path, candidates):
            if isinstance(listing, OSError):
                message = f"Listing failed: {reason(listing)}."
                yield unreadable(Path(where), 0, "io_error", message).report
                continue
            for glob, files in listing.data_sets.items():
                note(names.data_set_note(glob, files))
            for checkpoint in listing.checkpoints:
                series[names.series_of(checkpoint.name)][checkpoint.name] = checkpoint
        for _, saves in sorted(series.items()):
            last_valid: list[Path] = []
            ranks = order.rank_saves((name, save.stamp, None) for name, save in saves.items())
            for rank in sorted(ranks.values()):
                report = self.file(saves[rank.name].path, last_valid)
                if report.status is Status.VALID:
                    last_valid = [Path(saves[rank.name].path)]
                yield report


def convert(source: str, target: str) -> Report:
    """Write the CPU mirror of a valid or suspect file. It appears whole or not at all."""
    destination = Path(target)
    try:
        if destination.is_dir():
            raise CkptdError(f"{target} is a directory. Give the name of the file to write.")
        if destination.exists() and os.path.exists(source) and destination.samefile(source):
            raise CkptdError(f"{target} is the source itself. Give another name to write to.")
        if destination.exists() and not destination.is_file():
            raise CkptdError(f"{target} is not a regular file, so it cannot be replaced.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".ckptd-", dir=destination.parent) as scratch:
            mirror_path = Path(scratch, "mirror")
            outcome = _examine_when_still(Request(path=Path(source), mirror_path=mirror_path))
            if outcome.manifest:
                move_into_place(mirror_path, destination)
            elif outcome.report.status in SERVABLE:
                raise CkptdError(f"Cannot write {target}: {outcome.mirror_error}.")
    except OSError as error:
        raise CkptdError(f"Cannot write {target}: {reason(error)}.") from None
    return replace(outcome.report, path=source)


def _examine_when_still(request: Request) -> Outcome:
    for _ in range(_ATTEMPTS):
        try:
            return examine(request)
        except SourceChanged:
            if request.mirror_path:
                request.mirror_path.unlink(missing_ok=True)
            time.sleep(_PAUSE_SECONDS)
    return unreadable(request.path, 0, "io_error", "The file kept changing while it was read.")
