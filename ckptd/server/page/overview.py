"""The overview: every run, worst first and then newest first; the store; nodes and followers."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from ckptd.server.page import saves
from ckptd.server.page.paging import Page, Query, Shown, searchable
from ckptd.server.page.saves import RunSaves, Saves
from ckptd.server.page.source import Source
from ckptd.store.catalog import Catalog
from ckptd.store.runs import summary, unmirrored
from ckptd.types.report import Status
from ckptd.types.run import Run, gravity
from ckptd.types.text import human_size, shorten

MESSAGE_LENGTH = 240  # of a finding
ALARMS_IN_FULL = 2  # of a run
_NO_ALARM = gravity(Status.VALID)
_FRESH_SECONDS = 5  # a deletion can end an alarm, and nothing announces one
_TURN_SECONDS = 0.002
_RUNS_A_PAGE = 25
_MOST_LISTED = 100  # nodes, gone nodes' runs, and followers


class RunPlace(NamedTuple):
    """A run's place in the overview, which sorts by these fields."""

    severity: int
    minus_saved_at: float
    run: str
    lacks_mirror: bool = False

    @property
    def has_alarm(self) -> bool:
        return self.severity < _NO_ALARM


class RunOrder:
    """Sorts all runs for the overview, and keeps the result for every tab to use.

    Event loop only. It yields to other tasks as it goes.
    """

    def __init__(self, source: Source, runs: RunSaves) -> None:
        self._source, self._runs = source, runs
        self._all: list[RunPlace] = []
        self._rows: dict[str, tuple[int, Shown]] = {}  # each run's fingerprint, and what it shows
        self._counted_at = self._read_at = -math.inf
        self._counting = asyncio.Lock()

    async def all(self) -> list[RunPlace]:
        catalog = self._source.catalog
        async with self._counting:
            if self._is_stale(self._counted_at):
                started = time.monotonic()
                found = [_place_of(catalog, run) async for run in self._names()]
                self._all, self._counted_at = sorted(filter(None, found)), started
            return self._all

    async def matching(self, query: Query) -> set[str]:
        """Return the runs whose rows show each word of the search."""
        async with self._counting:
            if self._is_stale(self._read_at):
                started = time.monotonic()
                self._rows = {run: await self._row(run) async for run in self._names()}
                self._read_at = started
            return {run for run, (_, row) in self._rows.items() if query.finds(row)}

    def _is_stale(self, made_at: float) -> bool:
        news_at = self._source.ledger.published.fired_at
        return made_at < max(news_at, time.monotonic() - _FRESH_SECONDS)

    async def _names(self) -> AsyncIterator[str]:
        yield_at = time.monotonic() + _TURN_SECONDS
        for run in self._source.catalog.by_run:
            yield run
            if time.monotonic() > yield_at:
                await asyncio.sleep(0)
                yield_at = time.monotonic() + _TURN_SECONDS

    async def _row(self, run: str) -> tuple[int, Shown]:
        has_older = run in self._source.older()
        state = hash((saves.fingerprint(self._source.catalog, run), has_older))
        if (kept := self._rows.get(run)) and kept[0] == state:
            return kept
        found = await self._runs.recent(run)
        return state, _shown_of(run, found, has_older, room_of(self._source, run))


def _place_of(catalog: Catalog, run: str) -> RunPlace | None:
    if not (records := catalog.by_run[run]):
        return None
    severity = gravity(summary(catalog, run, records).status) if catalog.alarms(run) else _NO_ALARM
    saved_at = records[0].report.saved_at or 0
    return RunPlace(severity, -saved_at, run, bool(unmirrored(catalog, run)))


def _shown_of(run: str, found: Saves, has_older: bool, room_bytes: int) -> Shown:
    """Return what a run's row shows, for a search."""
    names = [run, *found.unmirrored, *(f"@{tag}" for save in found.tagged for tag in save.tags)]
    words = [found.status, *["no mirror"] * bool(found.unmirrored)]
    words += ["older saves not judged"] * has_older
    with_steps, sizes = [found.last_good], [room_bytes]
    for each in found.incidents[:ALARMS_IN_FULL]:
        first = each.bad[0]
        with_steps += [each.last_good, first]
        sizes += [save.report.bytes for save in (each.last_good, first) if save]
        names += [save.label for save in (each.told, each.worst, each.way_back) if save]
        words += [first.state, each.worst.state, *first.codes * (first is not each.told)]
        for fault in (*each.told.faults[:1], *each.worst.faults[:1]):
            message = shorten(fault.message, MESSAGE_LENGTH)
            prose = [*message.split(), *re.findall(r"\w[\w.,/-]*", message)]
            words += [fault.code, *(word for word in prose if not word.startswith("valid"))]
    for each in found.incidents[ALARMS_IN_FULL:]:
        names.append(each.worst.label)
        words += [each.worst.state, *each.worst.codes]
    for save in filter(None, with_steps):
        names.append(save.label)
        words.append(save.step_words)
    times = [save.report.saved_at for save in with_steps if save]
    return searchable(names, words, list(map(human_size, sizes)), times)


def _shown_of_gone(run: Run) -> Shown:
    reports = [report for report in (run.last_good, *run.bad[-1:]) if report]
    names, times = [each.name or "" for each in reports], [each.saved_at for each in reports]
    codes = (item.code for bad in run.bad[-1:] for item in bad.findings[:1])
    return searchable([run.name, *names], [run.status, *codes], times=times)


class RunRow(NamedTuple):
    name: str
    saves: Saves
    writing: list[str]
    older: int
    room_bytes: int


class Overview:
    """The overview, for one request. Event loop only."""

    template = "overview.html"

    def __init__(
        self, source: Source, runs: RunSaves, query: Query, every: list[RunPlace], found: set[str]
    ) -> None:
        """`found` has the runs that the search finds, of those that have a verdict."""
        self._source, self._runs, self._writing = source, runs, source.writing()
        new = [run for run in self._writing if not source.catalog.by_run[run]]
        if new:  # their first saves are still being written, so they are the newest
            every = sorted(every + [RunPlace(_NO_ALARM, -math.inf, run) for run in new])
            rows = {run: searchable([run], ["writing"], [human_size(0)]) for run in new}
            found = found | {run for run, row in rows.items() if query.finds(row)}
        chosen = [each for each in every if each.run in found] if query["q"] else every
        self._page = Page(chosen, _RUNS_A_PAGE, query)
        followers = sorted(source.followers(), key=lambda f: (not f.is_failing, not f.is_behind))
        nodes, usage = source.ledger.others.nodes(), source.usage()
        endangered = [run for run in source.endangered() if run.newest]
        left = [run for run in endangered if any(hazard.node for hazard in run.hazards)]
        left = [run for run in left if query.finds(_shown_of_gone(run))]
        left.sort(key=lambda run: gravity(run.status))
        names = {run.name for run in endangered}
        self._facts = {
            "run_count": len(names.union(each.run for each in every)),
            "alarms": len(names.union(each.run for each in every if each.has_alarm)),
            "unmirrored": sum(each.lacks_mirror for each in every),
            "left": left[:_MOST_LISTED],
            "left_count": len(left),
            "usage": usage._replace(reserved_bytes=0, free_bytes=None),
            "free": None if usage.free_bytes is None else human_size(usage.free_bytes),
            "nodes": nodes[:_MOST_LISTED],
            "node_count": len(nodes),
            "followers": followers[:_MOST_LISTED],
            "follower_count": len(followers),
        }

    def state(self) -> object:
        catalog, shown = self._source.catalog, (each.run for each in self._page.items)
        runs = [(run, saves.fingerprint(catalog, run), self._writing.get(run)) for run in shown]
        older = [len(self._source.older().get(each.run, ())) for each in self._page.items]
        return self._facts, self._page.total, runs, older

    async def values(self) -> dict[str, Any]:
        rows = [
            RunRow(
                run,
                await self._runs.recent(run),
                self._writing.get(run, []),
                len(self._source.older().get(run, ())),
                room_of(self._source, run),
            )
            for run in (each.run for each in self._page.items)
        ]
        return self._facts | {"page": self._page, "runs": rows}

    def finish(self) -> dict[str, Any]:
        return {}


def room_of(source: Source, run: str) -> int:
    """Return the bytes of a run's mirrors on this node, counting each shared file once."""
    own = source.ledger.catalog
    return source.ledger.room.taken_by(
        {r.version for r in own.by_run[run]} & own.mirror_bytes.keys()
    )
