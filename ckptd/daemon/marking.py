"""The daemon's side of tag, reject and scrub."""

import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ckptd.cluster.cluster import Cluster
from ckptd.daemon.queries import Queries
from ckptd.daemon.upkeep import Upkeep
from ckptd.judge.judge import Judge
from ckptd.layouts import names
from ckptd.store import marks, refs
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.record import Record
from ckptd.types.errors import NoMatch
from ckptd.types.report import Report

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Marking:
    """Turns a user's order into marks, which the ledger stores. Event loop only."""

    _ledger: Ledger
    _judge: Judge
    _queries: Queries
    _upkeep: Upkeep
    _cluster: Cluster | None

    def scrub(self, ref: str) -> AsyncIterator[tuple[Report, str]]:
        return self._upkeep.scrub(ref)

    async def tag(self, ref: str, tag: str, *, delete: bool) -> Report:
        marks.require_tag(tag)
        catalog = self._queries.catalog
        if delete:
            covered = refs.matching(catalog, await self._queries.unalias(ref))[0] if ref else []
            if not (holders := [record for record in covered if tag in record.tags]):
                raise NoMatch(f"Nothing that '{ref}' covers has the tag {tag}.")
            await self._set([self._mark(record, tag, holds=False) for record in holders])
            return self._report(holders[0])
        record = await self._queries.resolve(ref)
        if self._cluster and not self._ledger.catalog.is_mirrored(record):
            await self._cluster.ask_to_keep(record)  # until its holder has heard of the tag
        kind = refs.kind_of(record)
        rivals = [
            other
            for other in catalog.by_run[kind[0]]
            if tag in other.tags
            and names.series_of(other.name) != names.series_of(record.name)
            and (
                refs.kind_of(other) == kind
                or (other.series == record.series and not record.is_member)
            )
        ]
        await self._set(
            [
                self._mark(record, tag, holds=True),
                *(self._mark(r, tag, holds=False) for r in rivals),
            ]
        )
        log.info("%s@%s is now tagged %s.", record.name, record.version[:12], tag)
        return self._report(record)

    async def reject(self, ref: str, *, undo: bool) -> Report:
        catalog = self._queries.catalog
        record = refs.to_reject(catalog, await self._queries.unalias(ref), undo=undo)
        await self._set([self._mark(record, "", holds=not undo)])
        state = "no longer rejected" if undo else "rejected"
        log.info("%s@%s is %s.", record.name, record.version[:12], state)
        await self._judge.reconsider(record)
        return self._report(record)

    def _report(self, record: Record) -> Report:
        catalog = self._queries.catalog
        return catalog.report(catalog.find(record.name, record.version) or record)

    def _mark(self, record: Record, tag: str, *, holds: bool) -> Mark:
        """It is later than the mark that it replaces, whatever the clock says."""
        mark = Mark(time.time_ns(), record.name, record.save, tag, holds)
        known = self._queries.catalog.marks.get(mark.key)
        return mark._replace(at_ns=max(mark.at_ns, known.at_ns + 1)) if known else mark

    async def _set(self, batch: list[Mark]) -> None:
        for mark in batch:
            await self._ledger.set_mark(mark)
        if self._cluster:
            await self._cluster.flush()
