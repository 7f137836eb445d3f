"""Handing saves to evaluators, each to one of them at a time, oldest first."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from ckptd.cluster import keys
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.daemon.interests import Interests
from ckptd.daemon.queries import Queries
from ckptd.judge.judge import Judge
from ckptd.judge.pending import Kind, Pending
from ckptd.judge.tracker import Tracker
from ckptd.metrics import Metrics
from ckptd.store import backlog, refs
from ckptd.store.catalog import Interest
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.text import listing

_LOOK_SECONDS = 0.5  # at saves that another evaluator has, or that are about to be judged
_IDLE_SECONDS = 5
_RETURN_SECONDS = 3  # after a start, for evaluators to say which saves they are at work on
_MOST_NOTES = 100  # that wait for an evaluator

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Evaluations:
    """Owns the claims on the saves that evaluators have taken. Event loop only.

    A claim lasts as long as its call, so the save of an evaluator that dies is free at once.
    What is done is in the marks, and `Scoring` writes those.
    """

    ledger: Ledger
    tracker: Tracker
    judge: Judge
    queries: Queries
    interests: Interests
    member: EtcdMember | None
    metrics: Metrics
    settle_seconds: float

    def __post_init__(self) -> None:
        self._claims: set[str] = set()
        self._notes: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_MOST_NOTES))
        self._skipped = self.metrics.add_counter(
            "evaluations_skipped", "Saves that were lost while they awaited an evaluator."
        )
        self.ledger.on_spent = self._count_skipped

    def awaiting(self, interest: Interest) -> list[Record]:
        catalog = self.queries.catalog
        return list(filter(catalog.can_be_had, backlog.awaiting(catalog, interest)))

    def awaiting_expectations(self, ref: str) -> list[Record]:
        """The saves of a ref that an evaluator which is there now may yet find to fall short."""
        expecting = (each for each in self.interests.present() if each.has_expectations)
        saves = {record for each in expecting for record in self.awaiting(each)}
        return [r for r in reversed(refs.matching(self.queries.catalog, ref)[0]) if r in saves]

    async def take(
        self, interest: Interest, *, once: bool, holding: str
    ) -> AsyncGenerator[Record | str, None]:
        """Yield notes and at most one save, and end when that save is done with."""
        with self.interests.holding(interest, may_end=False):
            record = None
            if holding:
                record = next(iter(self.awaiting(interest._replace(ref=holding))), None)
            else:
                await asyncio.sleep(self.interests.restored_at + _RETURN_SECONDS - time.monotonic())
                async for found in self._search(interest, once=once):
                    if isinstance(found, str):
                        yield found
                    else:
                        record = found
            if record:
                own = _in_just(record, interest)
                self._claims.add(key := keys.evaluation(interest.evaluator, record))
                try:
                    with self.interests.holding(own):
                        yield record
                        await self._keep_claim(key, own)
                finally:
                    self._release(key)
        if not (record or holding):
            self.interests.end(interest)

    async def _search(
        self, interest: Interest, *, once: bool
    ) -> AsyncGenerator[Record | str, None]:
        """End with a save that has been claimed, or with none if `once` and there is none left."""
        for watcher in self.judge.watchers.values():
            if watcher is self.judge.watcher_of(interest.ref):
                await watcher.surveyed.wait()
        has_looked = has_told = False
        while True:
            while notes := self._notes.get(interest.evaluator):
                yield notes.popleft()
            change, is_busy = self.ledger.published.next, False
            for save in self._in_order(interest):
                is_busy = True
                if isinstance(save, Pending):
                    if save.is_preexisting:  # older saves are left unread until someone asks
                        with contextlib.suppress(NoMatch):
                            await self.judge.verdict(save.checkpoint.name)
                    break
                if await self._claim(interest, save):
                    yield save
                    return
            if once and not (is_busy or has_looked):  # for a save that was made just now
                has_looked = True
                await asyncio.gather(*(w.look_everywhere() for w in self.judge.watchers.values()))
                continue
            problem = None if is_busy else self.problem_with(interest.ref)
            if once and not is_busy:
                if problem:
                    raise problem
                return
            if problem and not has_told:
                has_told = True
                yield f"{problem} Waiting for one."
            await until_set(change, _LOOK_SECONDS if is_busy else _IDLE_SECONDS)

    def problem_with(self, ref: str) -> NoMatch | None:
        catalog = self.queries.catalog
        records = refs.matching(catalog, ref)[0]
        if records and all(record.is_selection for record in records):
            raise CkptdError(
                f"{ref} is a part of a save, and only whole saves have scores. "
                "Name the run, and reach the part as {path}/FILE or with --select."
            )
        if records or refs.select(ref, self.tracker.writing()):
            return None
        runs = f" There are checkpoints in {listing(sorted(catalog.by_run))}."
        return NoMatch(f"No checkpoint matches {ref}.{runs if any(catalog.by_run) else ''}")

    def _in_order(self, interest: Interest) -> list[Record | Pending]:
        """One that is still being written, or has stalled, holds up no other."""
        soon = time.monotonic() + self.settle_seconds
        saves: list[Record | Pending] = [*self.unjudged(interest, soon), *self.awaiting(interest)]
        return sorted(saves, key=lambda save: save.rank or ())

    def unjudged(self, interest: Interest, due_by: float = math.inf) -> list[Pending]:
        """The saves that may await an evaluator once they are judged."""
        pending = {each.checkpoint.name: each for each in self.tracker.unjudged()}
        saves: list[Pending] = []
        for series in {pending[name].series for name in refs.select(interest.ref, pending)}:
            saves += (
                each
                for each in self.tracker.ranked(series)
                if each.kind is Kind.NEW
                and refs.select(interest.ref, [each.checkpoint.name])
                and (each.checkpoint.step is None or interest.takes(each.checkpoint.step))
                and self.tracker.due_at(each) <= due_by
            )
        return saves

    async def _claim(self, interest: Interest, record: Record) -> bool:
        if (key := keys.evaluation(interest.evaluator, record)) in self._claims:
            return False
        self._claims.add(key)
        is_taken = False
        try:
            if self.member is None or await self.member.claim(key):
                await self.ledger.others.catch_up()  # a result is announced before its claim ends
                is_taken = bool(self.awaiting(_in_just(record, interest)))
        finally:
            if not is_taken:
                self._release(key)
        return is_taken

    async def _keep_claim(self, key: str, own: Interest) -> None:
        while self.awaiting(own):
            change = self.ledger.published.next
            if self.member and key not in self.member.entries:  # it went with an earlier lease
                await self.member.claim(key)
            await until_set(change, _IDLE_SECONDS)
        await self.ledger.others.flush()

    def _release(self, key: str) -> None:
        self._claims.discard(key)
        if self.member:
            self.member.release(key)

    def _count_skipped(self, spent: Sequence[Record]) -> None:
        """Only the node that judged a save counts it."""
        catalog, everywhere = self.ledger.catalog, self.queries.catalog
        skipped = {
            (record, interest.evaluator)
            for interest in catalog.interests
            for record in backlog.awaiting(catalog, interest, spent[0].series)
            if record in spent
            and record.source is not Fate.ELSEWHERE
            and not everywhere.is_mirrored(record)
        }
        for record, evaluator in skipped:
            text = (
                f"{record.name} is skipped by {evaluator}: its files have gone, and neither "
                "--backlog nor the store had room for its mirror."
            )
            log.warning("%s", text, extra={"fields": {"event": "evaluation_skipped"}})
            self._notes[evaluator].append(text)
            self._skipped.inc()


def _in_just(record: Record, interest: Interest) -> Interest:
    """Narrow an evaluator's interest to the one save that it is at work on."""
    ref = f"{record.name}@{record.version}"
    return interest._replace(ref=ref, backlog=1, has_expectations=False)
