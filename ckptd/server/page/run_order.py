"""Every run in the order of the overview: worst first, then newest first."""

import asyncio
import math
import time
from typing import NamedTuple

from ckptd.server.page.source import Source
from ckptd.store.catalog import Catalog
from ckptd.types.report import Status

_WORST_FIRST = (Status.INVALID, Status.SUSPECT, Status.UNREADABLE)
_FRESH_SECONDS = 5  # a deletion can end an alarm, and nothing announces one
_TURN_SECONDS = 0.002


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
