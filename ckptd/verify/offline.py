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
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptd.formats.reader import SourceChanged
from ckptd.layouts import filesystem, parts
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.layouts.survey import Surveyor
from ckptd.series import order
from ckptd.series.order import Rank, Sighting
from ckptd.series.series import Entry, Series
from ckptd.system import places
from ckptd.types.errors import reason
from ckptd.types.findings import Allowance, allowances_for
from ckptd.types.report import SERVABLE, Report
from ckptd.types.text import plural
from ckptd.verify.examine import Outcome, Request, examine, unreadable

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
        self._judged: dict[str, list[Entry]] = defaultdict(list)  # by series, oldest first
        self._loader: Worker | None = None
        if load:
            from ckptd.verify import load_test  # its imports would slow down a plain check

            self._loader = self.enter_context(load_test.new_worker())

    def judge(self, path: str, **options: Any) -> Outcome:
        """As `examine`, and then with the load test if this checker has one."""
        look = partial(self.examine, path, **options)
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

    def judge_in(self, series: Series, save: Entry, **fields: Any) -> Outcome:
        """Judge a save that has been listed, against the others of its series."""
        listed = save.source
        assert listed
        if listed.is_directory:
            listed = listed._replace(expected=series.expected_parts(save))
        outcome = self.judge(listed.path, listed=listed, earlier=series.before(save), **fields)
        return replace(outcome, report=series.naming_last_good(save, outcome.report))

    def examine(
        self,
        path: str,
        *,
        mirror_in: Path | None = None,
        copy_of: str | None = None,
        listed: Checkpoint | None = None,
        **fields: Any,
    ) -> Outcome:
        """Judge what is at a path, and look again if it changes meanwhile.

        The mirror's files go to `mirror_in/files`. `listed` is the checkpoint as a search found
        it, and `fields` are more of the `Request`'s.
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
                    if attempt and listed.beside:
                        checkpoint = Surveyor(self.candidates).in_its_series(checkpoint)
                    checkpoint = listed._replace(
                        stamp=checkpoint.stamp, files=checkpoint.files, beside=checkpoint.beside
                    )
            except (OSError, ValueError) as error:
                return unreadable(path, 0, f"Reading failed: {reason(error)}.")
            if checkpoint is None:
                message = "This directory is not one checkpoint. `ckptd check` lists those in it."
                return unreadable(path, 0, message)
            try:
                request = Request(checkpoint=checkpoint, allowances=allowances, mirror_into=into)
                return examine(replace(request, **fields))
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

    def judge_all(
        self, checkpoints: Iterable[Checkpoint], note: Callable[[str], None], **fields: Any
    ) -> Iterator[tuple[Checkpoint, Outcome]]:
        """Judge each series in turn, oldest save first.

        A series goes on from an earlier call if its steps do, as with `check step-1.pt step-2.pt`.
        """
        for key, saves in sorted(by_series(checkpoints).items()):
            judged = self._judged[key]
            if judged and judged[-1].rank.progress >= min(save.progress for save in saves):
                judged.clear()
            entries = _without_remnants(placed(saves, judged[-1].rank if judged else None), note)
            series = Series([*judged, *(entry for _, entry in entries)])
            for save, entry in entries:
                outcome = self.judge_in(series, entry, **fields)
                judged.append(entry._replace(report=outcome.report))
                series.add(judged[-1])
                yield save, outcome


def by_series(checkpoints: Iterable[Checkpoint]) -> dict[str, list[Checkpoint]]:
    """Group saves by their series. One that was found under several paths counts once."""
    found = defaultdict(list)
    for save in {save.name: save for save in reversed(list(checkpoints))}.values():
        found[save.series].append(save)
    return found


def placed(
    saves: Sequence[Checkpoint], after: Rank | None = None
) -> list[tuple[Checkpoint, Entry]]:
    """The saves of one series that a search has found, oldest first."""
    sightings = [Sighting.of(save, time.time_ns()) for save in saves]
    ranks = order.place([each.after(after) for each in sightings] if after else sightings)
    ordered = sorted(saves, key=lambda save: ranks[save.name])
    return [(save, Entry.of(save, ranks[save.name])) for save in ordered]


def _without_remnants(
    saves: list[tuple[Checkpoint, Entry]], note: Callable[[str], None]
) -> list[tuple[Checkpoint, Entry]]:
    """Leave out what rotation has left of a series' oldest steps."""
    fullest = parts.and_size(max((save for save, _ in saves), key=lambda c: c.stamp.size_bytes))
    whole = list(dropwhile(lambda pair: parts.is_remnant(pair[0], *fullest), saves))
    if count := len(saves) - len(whole):
        note(
            f"Skipping what rotation has left of {plural(count, 'step')} before {whole[0][0].path}."
        )
    return whole
