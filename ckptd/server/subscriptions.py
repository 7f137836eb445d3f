"""What a watch is told, and the cursor that lets it resume."""

import base64
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import NamedTuple

from ckptd.layouts import steps
from ckptd.series.order import Rank
from ckptd.server.calls import Backend
from ckptd.store import refs
from ckptd.store.catalog import Catalog
from ckptd.store.record import Record
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import AmbiguousRef, NoMatch
from ckptd.types.report import Status
from ckptd.v1.status import BadRequest

_ALIAS_POLL_SECONDS = 2


class Cursor(NamedTuple):
    """The last version that a watch was told of."""

    rank: Rank
    version: str

    def encode(self) -> str:
        return base64.urlsafe_b64encode(json.dumps(self).encode()).decode()

    @classmethod
    def decode(cls, text: str) -> "Cursor":
        try:
            (moment, progress, mtime, name), version = json.loads(base64.urlsafe_b64decode(text))
            rank = Rank(int(moment), tuple(map(int, progress)), int(mtime), str(name))
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise BadRequest("The cursor is not one that a watch gave.") from None
        return cls(rank, str(version))


async def changes(
    backend: Backend, published: Broadcast, ref: str, last: Cursor | None
) -> AsyncGenerator[tuple[Record, Cursor], None]:
    with backend.keeping_best(await backend.unalias(ref)):
        while True:
            change, target = published.next, await backend.unalias(ref)
            with contextlib.suppress(NoMatch):
                record = _current(backend.catalog, target, last)
                if last is None or _supersedes(backend.catalog, target, record, last):
                    last = Cursor(record.rank, record.version)
                    yield record, last
            is_literal = target == ref and last is not None  # a link can move with no new verdict
            await until_set(change, None if is_literal else _ALIAS_POLL_SECONDS)


def _current(catalog: Catalog, ref: str, last: Cursor | None) -> Record:
    """Return what a ref gives now. If a new series has made it ambiguous, it keeps to the old."""
    try:
        return refs.choices(catalog, ref)[0]
    except AmbiguousRef:
        if last is None:
            raise
    pin = refs.matching(catalog, ref)[1]
    known = catalog.by_name[last.rank.name]
    series = known[0].series if known else steps.series_by_name(last.rank.name)
    return refs.choices(catalog, f"{series}@{pin}" if pin else series)[0]


def _supersedes(catalog: Catalog, ref: str, record: Record, last: Cursor) -> bool:
    if (record.name, record.version) == (last.rank.name, last.version):
        return False
    before = catalog.find(last.rank.name, last.version)
    return (
        record.rank > last.rank
        or catalog.is_rejected(last.rank.name, last.version)
        or (before is not None and before.report.status is Status.SUSPECT)  # as by a low score
        or refs.may_go_back(catalog, ref)
    )
