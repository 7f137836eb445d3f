"""The overview: every run, then the store, the nodes and the followers."""

from typing import Any, NamedTuple

from ckptd.server.page import run_order, saves
from ckptd.server.page.paging import Page, Query
from ckptd.server.page.run_order import RunPlace
from ckptd.server.page.saves import RunSaves, Saves
from ckptd.server.page.source import Source
from ckptd.types.text import human_size

_RUNS_A_PAGE = 25
_MOST_LISTED = 100  # nodes, and followers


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
        new = [run_order.unjudged(run) for run in self._writing if not source.catalog.by_run[run]]
        every = sorted(every + new) if new else every
        chosen = [each for each in every if query.matches(each.run)] if query["q"] else every
        self._page = Page(chosen, _RUNS_A_PAGE, query)
        followers = sorted(source.followers(), key=lambda f: (not f.is_failing, not f.is_behind))
        nodes, usage = source.nodes(), source.usage()
        self._facts = {
            "run_count": len(every),
            "alarms": sum(each.has_alarm for each in every),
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
