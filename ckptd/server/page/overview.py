"""The overview: every run, worst first and then newest first; the store; nodes and followers."""

import asyncio
import math
import time
from typing import Any, NamedTuple

from ckptd.server.page import saves
from ckptd.server.page.paging import Page, Query
from ckptd.server.page.saves import RunSaves, Saves
from ckptd.server.page.source import Source
from ckptd.store.catalog import Catalog
from ckptd.types.report import Status
from ckptd.types.text import human_size

_WORST_FIRST = (Status.INVALID, Status.SUSPECT, Status.UNREADABLE)
_FRESH_SECONDS = 5  # a deletion can end an alarm, and nothing announces one
_TURN_SECONDS = 0.002
_RUNS_A_PAGE = 25
_MOST_LISTED = 100  # nodes, gone nodes' runs, and followers


class RunPlace(NamedTuple):
    """A run's place in the overview, which sorts by these fields."""

    severity: int
    minus_saved_at: float
    run: str

    @property
    def has_alarm(self) -> bool:
        return self.severity < len(_WORST_FIRST)


class RunOrder:
    """Sorts all runs for the overview, and keeps the result for every tab to use.

    Event loop only. It yields to other tasks as it goes.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._all: list[RunPlace] = []
        self._counted_at = -math.inf
        self._counting = asyncio.Lock()

    async def all(self) -> list[RunPlace]:
        source = self._source
        async with self._counting:
            started = time.monotonic()
            if self._counted_at < max(source.ledger.published.fired_at, started - _FRESH_SECONDS):
                found, yield_at = [], started + _TURN_SECONDS
                for run in source.catalog.by_run:
                    if place := _place_of(source.catalog, run):
                        found.append(place)
                    if time.monotonic() > yield_at:
                        await asyncio.sleep(0)
                        yield_at = time.monotonic() + _TURN_SECONDS
                self._all, self._counted_at = sorted(found), started
            return self._all


def _place_of(catalog: Catalog, run: str) -> RunPlace | None:
    if not (records := catalog.by_run[run]):
        return None
    severities = (_WORST_FIRST.index(record.report.status) for record in catalog.alarms(run))
    saved_at = records[0].report.saved_at or 0
    return RunPlace(min(severities, default=len(_WORST_FIRST)), -saved_at, run)


def unjudged(run: str) -> RunPlace:
    """Return the place of a run whose first save is still being written. It is the newest."""
    return RunPlace(len(_WORST_FIRST), -math.inf, run)


class RunRow(NamedTuple):
    name: str
    saves: Saves
    writing: list[str]
    room_bytes: int


class Overview:
    """The overview, for one request. Event loop only."""

    template = "overview.html"

    def __init__(self, source: Source, runs: RunSaves, query: Query, every: list[RunPlace]) -> None:
        self._source, self._runs, self._writing = source, runs, source.writing()
        new = [unjudged(run) for run in self._writing if not source.catalog.by_run[run]]
        every = sorted(every + new) if new else every
        chosen = [each for each in every if query.matches(each.run)] if query["q"] else every
        self._page = Page(chosen, _RUNS_A_PAGE, query)
        followers = sorted(source.followers(), key=lambda f: (not f.is_failing, not f.is_behind))
        nodes, usage = source.nodes(), source.usage()
        endangered = [run for run in source.endangered() if run.newest]
        left = [run for run in endangered if any(hazard.node for hazard in run.hazards)]
        left = sorted((run for run in left if query.matches(run.name)), key=lambda run: not run.bad)
        names = {run.name for run in endangered}
        self._facts = {
            "run_count": len(names.union(each.run for each in every)),
            "alarms": len(names.union(each.run for each in every if each.has_alarm)),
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
        return self._facts, self._page.total, runs

    async def values(self) -> dict[str, Any]:
        rows = [
            RunRow(
                run,
                await self._runs.recent(run),
                self._writing.get(run, []),
                room_of(self._source, run),
            )
            for *_, run in self._page.items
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
