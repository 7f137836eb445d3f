"""A run: its alarms, its plots, its heat map, its saves and its log."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from ckptd.server.page import heat, plots, saves, scores, words
from ckptd.server.page.overview import room_of
from ckptd.server.page.paging import Page, Query, Shown, searchable
from ckptd.server.page.saves import RunSaves, Save
from ckptd.server.page.source import Source
from ckptd.types.errors import CkptdError
from ckptd.types.history import Layer
from ckptd.types.text import printable

_SAVES_A_PAGE = 50
_SCORES_A_PAGE = 6
_MOST_EVENTS = 100
_MOST_SERIES = 30


class RunView:
    """The view of a run, for one request. Event loop only, but for `finish`."""

    template = "run.html"

    def __init__(self, source: Source, runs: RunSaves, query: Query) -> None:
        self._source, self._runs, self._query = source, runs, query
        writing, run = source.writing(), query["run"]
        if not (source.catalog.by_run[run] or run in writing):
            # An alert has the name as its label spells it.
            run = next((each for each in source.catalog.by_run if printable(each) == run), run)
        self._run, self._writing = run, writing.get(run, [])
        self._older = source.older().get(run, [])

    def state(self) -> object:
        catalog, events = self._source.catalog, self._source.ledger.journal.events
        fingerprint = saves.fingerprint(catalog, self._run)
        unjudged, second = (self._writing, len(self._older)), int(self._query.now or 0)
        return fingerprint, unjudged, events[-1:], sorted(catalog.interests), second

    async def values(self) -> dict[str, Any]:
        source, run, query = self._source, self._run, self._query
        self._saves = found = await self._runs.whole(run)
        if not (found.listed or self._writing):
            raise web.HTTPNotFound(text=f"The daemon knows of no run named {printable(run)}.")
        counts = Counter(save.series for save in reversed(found.listed))  # equals keep their order
        incidents = {each.bad[0].series: each for each in found.incidents}
        choices = list(dict.fromkeys([*incidents, *(name for name, _ in counts.most_common())]))
        pointed = next((save for save in found.listed if _short_ref(save) == query["at"]), None)
        asked = pointed.series if pointed else query["series"]
        chosen = asked if asked in counts else "".join(choices[:1])
        self._series = series = [s for s in reversed(found.listed) if s.series == chosen]
        incident = incidents.get(chosen)
        self._ends = scores.stated_ends(source, series)
        wanted = pointed or (incident.bad[0] if incident else None)
        end = heat.window_end(series, wanted, query.number("upto"))
        self._window = series[max(0, end - heat.WIDTH) : end]
        self._layers = await layers_of(source, self._window)
        onset = None
        if incident:
            pair = [incident.bad[0], incident.last_good or incident.bad[0]]
            onset = heat.onset(pair, await layers_of(source, pair))
        names = {save.name for save in found.listed}
        events = [
            event
            for event in reversed(source.ledger.journal.events)
            if event.name in names or run in (event.name, event.name.rpartition("/")[0])
        ]
        return {
            "run": run,
            "saves": found,
            "older": self._older,
            "room_bytes": room_of(source, run),
            "choices": choices[:_MOST_SERIES],
            "series": chosen,
            "onset": onset,
            "pointed": pointed,
            "earlier": end - heat.WIDTH if end > heat.WIDTH else None,
            "later": end + heat.WIDTH if end < len(series) else None,
            "events": events[:_MOST_EVENTS],
            "event_count": len(events),
        }

    def finish(self) -> dict[str, Any]:
        query = self._query
        rows: list[Save | tuple[str, str]] = [
            *((name, "writing") for name in self._writing),
            *self._saves.listed,
            *((name, "not judged") for name in self._older),
        ]
        if query["q"]:
            rows = [row for row in rows if query.finds(self._searchable(row))]
        measure = query["heat"] if query["heat"] in heat.MEASURES else next(iter(heat.MEASURES))
        return (self._plots() if self._series else {"axis": None}) | {
            "page": Page(rows, _SAVES_A_PAGE, query),
            "measure": measure,
            "heat": heat.heat_map(self._window, self._layers, measure),
        }

    def _searchable(self, row: Save | tuple[str, str]) -> Shown:
        if isinstance(row, Save):
            return row.searchable
        return searchable([words.label_in(self._run, row[0])], [row[1]])

    def _plots(self) -> dict[str, Any]:
        series, query = self._series, self._query
        names = Page(scores.names_in(series, self._ends), _SCORES_A_PAGE, query, "scores")
        marked = {name: scores.marked(series, name, self._ends) for name in names.items}
        axis = plots.axis(series, (each.at for found in marked.values() for each in found))
        return {
            "axis": axis,
            "links": [query.link(upto=None, at=_short_ref(each.save)) for each in axis.columns],
            "score_names": names,
            "score_plots": [(plots.plot(plots.of_score(n), axis), marked[n]) for n in marked],
            "plots": [plots.plot(each, axis) for each in plots.MEASURES],
        }


def _short_ref(save: Save) -> str:
    """Name a save within its run, for a link to its place in the heat map."""
    return f"{save.label}@{save.key[:8]}"


async def layers_of(source: Source, wanted: Sequence[Save]) -> list[list[Layer]]:
    """Return each save's layers from the history, or an empty list if it has none.

    If the history cannot be read, `RunSaves` has logged that already.
    """
    found = {}
    with contextlib.suppress(CkptdError):
        found = await source.history.layers([(s.name, s.key) for s in wanted if s.figures])
    return [found.get((save.name, save.key), []) for save in wanted]
