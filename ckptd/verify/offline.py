"""Verdicts without a daemon."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptd.formats.reader import SourceChanged
from ckptd.layouts import filesystem, order, parts
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.layouts.order import Rank, Sighting
from ckptd.layouts.survey import Surveyor
from ckptd.system import places
from ckptd.types.errors import reason
from ckptd.types.findings import Allowance, allowances_for
from ckptd.types.history import HistoryRow
from ckptd.types.report import SERVABLE, Report, Status
from ckptd.types.text import plural
from ckptd.verify.drift import Past, Standing
from ckptd.verify.examine import Outcome, Request, examine, unreadable
from ckptd.verify.history import Earlier

if TYPE_CHECKING:
    from ckptd.system.process import Worker

_ATTEMPTS = 3
_PAUSE_SECONDS = 0.1


class Found(NamedTuple):
    """What a search of a tree found."""

    checkpoints: list[Checkpoint]
    failures: list[Report]  # directories that cannot be listed
    links: list[str]  # which it did not follow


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
        self.candidates = candidates or Candidates()
        self._allowances = allowances
        # By series: its last valid save, if it has one, and each save since.
        self._judged: dict[str, list[tuple[Checkpoint, Status]]] = defaultdict(list)
        self._past: dict[str, list[Past]] = defaultdict(list)  # by series, every save so far
        self._loader: Worker | None = None
        if load:
            from ckptd.verify import load_test  # its imports would slow down a plain check

            self._loader = self.enter_context(load_test.new_worker())

    def judge(
        self,
        path: str,
        earlier: Sequence[Earlier] = (),
        *,
        copy_of: str | None = None,
        listed: Checkpoint | None = None,
        past: Sequence[Past] = (),
        measured: bool = False,
    ) -> Outcome:
        look = partial(self.examine, path, earlier=earlier, copy_of=copy_of, listed=listed)
        look = partial(look, past=past, measured=measured)
        if self._loader is None:
            return look()
        from ckptd.verify import load_test

        with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
            outcome = look(mirror_in=Path(scratch))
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
        listed: Checkpoint | None = None,
        past: Sequence[Past] = (),
        measured: bool = False,
    ) -> Outcome:
        """Look again if the files change meanwhile. The mirror's files go to `mirror_in/files`.

        `listed` is the checkpoint as a search found it, with its place in its series.
        """
        # A run has no name here, so an allow rule may match any tail of the directory.
        above = Path(places.absolute(path)).parents
        homes = {above[0].parts, above[listed.depth if listed else 0].parts} if above else set()
        runs = ("/".join(place[start:]) for place in homes for start in range(len(place)))
        allowances = [rule for run in runs for rule in allowances_for(run, self._allowances)]
        into = mirror_in and mirror_in / "files"
        for attempt in range(_ATTEMPTS):
            try:
                checkpoint = listed
                if attempt or not listed:
                    checkpoint = Surveyor(self.candidates).at(path, copy_of=copy_of)
                if checkpoint and listed:
                    checkpoint = listed._replace(stamp=checkpoint.stamp, files=checkpoint.files)
            except (OSError, ValueError) as error:
                return unreadable(path, 0, f"Reading failed: {reason(error)}.")
            if checkpoint is None:
                message = "This directory is not one checkpoint. `ckptd check` lists those in it."
                return unreadable(path, 0, message)
            try:
                request = Request(checkpoint=checkpoint, earlier=earlier, allowances=allowances)
                request = replace(request, past=past, measured=measured, versioned=measured)
                return examine(replace(request, mirror_into=into, swap=swap))
            except SourceChanged:
                if into:
                    shutil.rmtree(into, ignore_errors=True)
                time.sleep(_PAUSE_SECONDS)
        return unreadable(path, 0, "It kept changing while it was read.")

    def find(self, path: str, note: Callable[[str], None]) -> Found:
        """The checkpoints at or below a path. `DIR/.` is the directory's own checkpoint alone."""
        found, notes = Found([], [], []), set[str]()
        try:
            surveyor = Surveyor(self.candidates, fs=Files.for_tree(path))
            is_one = path.endswith("/.") or not filesystem.is_directory(surveyor.fs, path)
            if is_one and (save := surveyor.at(path)):
                return Found([surveyor.in_its_series(save)], [], [])
        except (OSError, ValueError) as error:
            return Found([], [unreadable(path, 0, f"Reading failed: {reason(error)}.").report], [])
        for where, listing in surveyor.walk(path):
            if isinstance(listing, OSError):
                failure = unreadable(where, 0, f"Listing failed: {reason(listing)}.")
                found.failures.append(failure.report)
                continue
            notes |= listing.notes
            found.checkpoints.extend(map(surveyor.in_its_series, listing.checkpoints))
            found.links.extend(listing.links)
        for text in sorted(notes):
            note(text)
        return found

    def judge_series(
        self, saves: Sequence[Checkpoint], note: Callable[[str], None]
    ) -> Iterator[Report]:
        """Judge each against those before it, here and in earlier calls. They come oldest first."""
        return (outcome.report for _, outcome in self.outcomes(saves, note))

    def outcomes(
        self, saves: Sequence[Checkpoint], note: Callable[[str], None], *, measured: bool = False
    ) -> Iterator[tuple[Checkpoint, Outcome]]:
        fullest = parts.and_size(max(saves, key=lambda save: save.stamp.size_bytes))
        whole = list(dropwhile(lambda save: parts.is_remnant(save, *fullest), saves))
        if count := len(saves) - len(whole):
            steps = plural(count, "step")
            note(f"Skipping what rotation has left of {steps} before {whole[0].path}.")
        judged, past = self._judged[whole[0].series], self._past[whole[0].series]
        if judged and judged[-1][0].progress >= whole[0].progress:
            judged.clear()
            past.clear()
        for at, save in enumerate(whole):
            if save.is_directory:
                before = (
                    parts.Before.of(parts.before(other, save), status) for other, status in judged
                )
                later = map(parts.and_size, whole[max(at + 1, len(whole) - 2) :])
                save = save._replace(expected=parts.expected(save, before, later))
            earlier = [earlier_at(other) for other, status in judged[:1] if status is Status.VALID]
            outcome = self.judge(save.path, earlier, listed=save, past=past, measured=measured)
            report = outcome.report
            past.append(Past.of(save, Standing.of(HistoryRow.of(report, save.series, None))))
            if report.status is Status.VALID:
                judged.clear()
            judged.append((save, report.status))
            yield save, outcome


def earlier_at(save: Checkpoint) -> Earlier:
    """It may be a checkpoint only by the user's globs, so a plain directory is opened as a copy."""
    return Earlier(save.path, save.name if save.is_plain else None)


def in_series(checkpoints: Iterable[Checkpoint]) -> list[list[tuple[Rank, Checkpoint]]]:
    """Each series, oldest save first. A save that was found under several paths counts once."""
    series: dict[str, dict[str, Checkpoint]] = defaultdict(dict)
    for save in checkpoints:
        series[save.series].setdefault(save.name, save)
    ordered = []
    for _, saves in sorted(series.items()):
        ranks = order.rank_together(list(map(Sighting.of, saves.values())), time.time_ns())
        ordered.append([(rank, saves[rank.name]) for rank in sorted(ranks.values())])
    return ordered
