"""The daemon's side of tag, reject and accept."""

import logging
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ckptd.daemon.queries import Queries
from ckptd.judge.judge import Judge
from ckptd.store import marks, refs
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.record import Record
from ckptd.types.errors import NoMatch
from ckptd.types.report import Report

_EARLIER_HOLDERS = 3  # of a tag, to which it can fall back

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Marking:
    """Turns a user's order into marks, which the ledger stores. Event loop only."""

    _ledger: Ledger
    _judge: Judge
    _queries: Queries

    async def tag(self, ref: str, tag: str, *, delete: bool, by: str) -> Report:
        marks.require_tag(tag)
        catalog = self._queries.catalog
        if delete:
            covered = refs.matching(catalog, await self._queries.unalias(ref))[0] if ref else []
            if not (holders := [record for record in covered if tag in record.tags]):
                raise NoMatch(f"Nothing that '{ref}' covers has the tag {tag}.")
            await self.untag(holders, {tag}, by)
            return self._report(holders[0])
        record = await self._queries.resolve(ref, reader := uuid.uuid4().hex)
        if not self._ledger.catalog.is_mirrored(record):
            await self._ledger.others.ask_to_keep(record)  # until its holder has heard of the tag
        mark = self._mark(record, tag, by=by)
        rivals = [other for other in catalog.by_run[record.run] if _is_rival(other, record)]
        moved = {old for old in self._tags_of(rivals) if old.tag == tag}
        if own := catalog.marks.get(mark.key):
            moved.add(own)
        earlier = {
            (holder.name, holder.save): holder
            for holder in sorted(holder for old in moved for holder in old.holders)
            if holder[1:] != (record.name, record.save) and not catalog.is_rejected(*holder[1:])
        }
        before = tuple(sorted(earlier.values(), reverse=True)[:_EARLIER_HOLDERS])
        taken_off = (self._taken_back(old, marks.IMPLIED) for old in moved if old is not own)
        await self._set([mark._replace(before=before), *taken_off])
        self._ledger.release(record.version, reader)
        log.info("%s@%s is now tagged %s.", record.name, record.version[:12], tag)
        return self._report(record)

    async def untag(self, records: Sequence[Record], tags: Collection[str], by: str) -> None:
        await self._set([self._taken_back(m, by) for m in self._tags_of(records) if m.tag in tags])

    def _tags_of(self, records: Sequence[Record]) -> set[Mark]:
        return {mark for record in records for mark in self._queries.catalog.tags_on(record)}

    async def reject(self, ref: str, *, undo: bool, by: str) -> Report:
        catalog, ref = self._queries.catalog, await self._queries.unalias(ref)
        record = refs.to_reject(catalog, ref, undo=undo)
        selections = catalog.selections_of(
            catalog.by_content[record.content] if record.content else [record]
        )
        covered = refs.matching(catalog, ref)[0]
        named = covered if all(each.is_selection for each in covered) else []
        await self._rule_on(record, marks.REJECTION, undo, by)
        # So that their tags fall back. Good steps may have some of the same files, as frozen
        # weights are, so the rejection follows the contents only of a selection that was named.
        for selection in selections:
            marked = selection if selection in named else replace(selection, content="")
            await self._rule_on(selection if undo else marked, marks.REJECTION, undo, marks.IMPLIED)
        state = "no longer rejected" if undo else "rejected"
        log.info("%s@%s is %s.", record.name, record.version[:12], state)
        await self._judge.reconsider(record)
        return self._report(record)

    async def accept(self, ref: str, *, undo: bool, by: str) -> Report:
        record = refs.to_accept(self._queries.catalog, await self._queries.unalias(ref), undo=undo)
        await self._rule_on(record, marks.ACCEPTANCE, undo, by)
        state = "no longer accepted" if undo else "accepted"
        log.info("%s@%s is %s.", record.name, record.version[:12], state)
        if own := self._ledger.catalog.find(record.name, record.version):
            await self._judge.reconsider(own)
            await self._judge.compare_again(own)
        return self._report(record)

    async def _rule_on(self, record: Record, kind: str, undo: bool, by: str) -> None:
        """Undoing takes back what was said of any copy of it too."""
        if undo:
            await self._set(
                [self._taken_back(m, by) for m in self._queries.catalog.marks_on(record, kind)]
            )
        else:
            await self._set([self._mark(record, kind, by=by)._replace(content=record.content)])

    def _report(self, record: Record) -> Report:
        catalog = self._queries.catalog
        return catalog.report(catalog.find(record.name, record.version) or record)

    def _mark(self, record: Record, tag: str, *, by: str) -> Mark:
        return Mark(self._queries.catalog.next_mark_ns(), record.name, record.save, tag, by=by)

    def _taken_back(self, mark: Mark, by: str) -> Mark:
        return mark._replace(at_ns=self._queries.catalog.next_mark_ns(), holds=False, by=by)

    async def _set(self, batch: list[Mark]) -> None:
        for mark in batch:
            await self._ledger.set_mark(mark)
        await self._ledger.others.flush()


def _is_rival(other: Record, record: Record) -> bool:
    """Whether one of two saves of a run takes a tag from the other."""
    if other.is_selection and record.is_selection:
        return refs.kind_of(other) == refs.kind_of(record)
    return other.series == record.series or refs.kind_of(other) == refs.kind_of(record)
