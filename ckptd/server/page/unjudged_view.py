"""A save that has no verdict: it is being written, or is older than the store and left unread."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from ckptd.server.page.paging import Query
from ckptd.server.page.source import Source


@dataclass
class UnjudgedView:
    """The view of such a save, for one request. Event loop only."""

    run: str
    name: str
    status: str

    template = "unjudged.html"

    @classmethod
    def of(cls, source: Source, query: Query) -> Self | None:
        name = query["name"]
        if query["version"] or source.catalog.by_name[name]:
            return None
        by_status = {"writing": source.writing(), "not judged": source.older()}
        runs = (
            (run, s) for s, by_run in by_status.items() for run in by_run if name in by_run[run]
        )
        return next((cls(run, name, status) for run, status in runs), None)

    def state(self) -> object:
        return self

    async def values(self) -> dict[str, Any]:
        return asdict(self)

    def finish(self) -> dict[str, Any]:
        return {}
