"""The daemon's side of `forget` and --forget-after."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ckptd.daemon.absences import Absences
from ckptd.daemon.marking import Marking
from ckptd.daemon.queries import Queries
from ckptd.judge.judge import Judge
from ckptd.judge.tracker import Tracker
from ckptd.layouts import names
from ckptd.layouts.filesystem import Files
from ckptd.metrics import Metrics
from ckptd.store import pieces, refs
from ckptd.store.history_book import HistoryBook
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.record import Record
from ckptd.system import places
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.event import Event
from ckptd.types.report import Report
from ckptd.types.run import NODE_REF

_LONGEST_PAUSE_SECONDS = 600
_GONE = ("gone", "runs")  # where the store keeps the time since which each run has been gone

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Forgetting:
    """Has each owner drop what it holds of some saves. Event loop only."""

    _ledger: Ledger
    _tracker: Tracker
    _judge: Judge
    _queries: Queries
    _marking: Marking
    _metrics: Metrics
    _history: HistoryBook
    _absences: Absences | None

    async def forget(self, ref: str, *, force: bool, dry_run: bool, by: str) -> list[Report]:
        if not ref.strip("./"):
            raise NoMatch("The ref is empty. Name a run or a version.")
        if ref.startswith(NODE_REF) and not refs.matching(self._queries.catalog, ref)[0]:
            await self._forget_node(ref.removeprefix(NODE_REF), dry_run, by)
            return []
        catalog, ref = self._queries.catalog, await self._queries.unalias(ref)
        records, pin = refs.matching(catalog, ref)
        refs.require_one_version(ref, records, pin)
        named = {(r.name, r.version) for r in records} if pin else {(ref, None)}
        records = list(dict.fromkeys(records + catalog.selections_of(records)))
        unjudged = (
            [] if pin else refs.select(ref, (p.checkpoint.name for p in self._tracker.unjudged()))
        )
        left = self._absences.runs_in(ref) if self._absences else []
        if not (records or unjudged or left):
            raise NoMatch(f"No checkpoint matches {ref}.")
        if (tagged := [record for record in records if record.tags]) and not force:
            name, tags = tagged[0].name, ", ".join(tagged[0].tags)
            raise CkptdError(f"{name} is tagged {tags}. Take the tag off, or use --force.")
        reports = [catalog.report(record) for record in records]
        lost = {(each.name, each.version): each for run in left for each in run.reports}
        reports += [each for (n, v), each in lost.items() if not catalog.find(n or "", v or "")]
        if not dry_run:
            if self._absences and left:
                await self._absences.forget(names=[run.name for run in left])
            await self._marking.untag(tagged, {tag for r in tagged for tag in r.tags}, by)
            version = records[0].version if pin else None
            name = records[0].name if pin else ref
            event = Event(at=time.time(), action="forget", name=name, version=version, by=by)
            await self._drop(records, unjudged, event, for_good=True)
            for each in named:
                await self._history.forget(*each)
            saves = {(record.name, record.save) for record in records}
            await self._ledger.forget_scorings(
                lambda mark: (
                    (mark.name, mark.save) in saves if pin else bool(refs.select(ref, [mark.name]))
                )
            )
        return reports

    async def _forget_node(self, name: str, dry_run: bool, by: str) -> None:
        if self._absences is None:
            raise NoMatch("The daemon is in no cluster.")
        await self._absences.catch_up()
        for node in self._absences.find(name):
            if not dry_run:
                await self._absences.forget(nodes=[node])
                event = Event(at=time.time(), action="forget", name=NODE_REF + node, by=by)
                await self._drop((), (), event, for_good=False)

    async def _drop(
        self, records: Sequence[Record], unjudged: Sequence[str], event: Event, *, for_good: bool
    ) -> None:
        saves = [pending for name in unjudged if (pending := self._tracker.get(name))]
        for pending in saves:
            self._tracker.forget(pending)
        stamps = [(p.home, p.checkpoint.name, p.checkpoint.stamp.identity) for p in saves]
        held = [piece for r in records for piece in pieces.held(self._ledger.catalog, r)]
        await self._ledger.forget([*records, *held], stamps, event, for_good=for_good)
        self._judge.progressed.fire()
        for run in {record.run for record in records} | {p.checkpoint.run for p in saves}:
            if not self._queries.catalog.by_run[run]:
                self._metrics.forget(run)
        for record in {record.series: record for record in records}.values():
            await self._judge.reconsider(record)  # an older save may now be the newest
        log.info("%s is forgotten.", event.name)

    async def keep_forgetting(self, after_seconds: float) -> None:
        disk, gone_since = self._ledger.disk, dict[str, float]()
        with contextlib.suppress(OSError, ValueError, TypeError):
            gone_since = dict(json.loads(await asyncio.to_thread(disk.get, *_GONE)))
        while after_seconds:
            before, now = gone_since, time.time()
            gone_since = {run: before.get(run, now) for run in await self._gone_runs()}
            try:
                if gone_since != before:
                    await asyncio.to_thread(disk.put, *_GONE, json.dumps(gone_since).encode())
                for run in (run for run, at in gone_since.items() if now - at >= after_seconds):
                    records = self._queries.catalog.by_run[run]
                    if not any(record.tags or record.former_tags for record in records):
                        event = Event(at=now, action="forget", name=run, by="--forget-after")
                        await self._drop(records, (), event, for_good=False)
                        await self._history.forget_run(run)
                        await self._ledger.forget_scorings(partial(_is_of_run, run))
            except (OSError, CkptdError) as error:
                log.warning("Cannot forget the runs that are gone: %s", error)
            await asyncio.sleep(min(after_seconds / 4, _LONGEST_PAUSE_SECONDS))

    async def _gone_runs(self) -> list[str]:
        catalog, found = self._ledger.catalog, []
        for run in catalog.by_run:
            watcher, records = self._judge.watcher_of(run), catalog.by_run[run]
            has_no_save = bool(records) and all(record.is_gone for record in records)
            if (
                watcher
                and has_no_save
                and await watcher.root.call(_is_gone, watcher.root.path_of(run))
            ):
                found.append(run)
        return found


def _is_of_run(run: str, scoring: Mark) -> bool:
    series = scoring.result.series if scoring.result else ""
    return names.run_of(names.step_directory_of(scoring.name, series)) == run


def _is_gone(path: str) -> bool:
    """Whether a path is known to be absent. One that cannot be looked at may still be there."""
    try:
        Files().stat(path) if places.is_url(path) else os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
