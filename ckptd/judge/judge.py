"""From a save that is due to its published verdict.

Each series has one task, which judges one save at a time, newest first.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from ckptd.judge import records
from ckptd.judge.overwrites import Overwrites
from ckptd.judge.pending import Kind, Pending
from ckptd.judge.verdicts import Verdicts
from ckptd.judge.watcher import RootWatcher
from ckptd.series import order
from ckptd.store.record import Fate, Record
from ckptd.system.process import Worker
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import NoMatch
from ckptd.types.report import Status
from ckptd.watch.timing import Writer
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import ASKED_FOR, NEW_SAVE, OLD_SAVE

_AFTER_A_CHANGE_SECONDS = 0.25  # so that a file that is being written is not read again and again
_ASK_AGAIN_SECONDS = 0.1  # for a save that another node is judging
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 600
_REJUDGED = 3  # of the newest saves, after an acceptance

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Judge:
    """Owns the watchers and each series' task. Event loop only.

    A series has a task for as long as the tracker has a save of it to judge.
    """

    _verdicts: Verdicts
    _examiner: Examiner
    _tasks: asyncio.TaskGroup

    def __post_init__(self) -> None:
        self._settings, self._metrics = self._verdicts.settings, self._verdicts.metrics
        self._ledger, self._tracker = self._verdicts.ledger, self._verdicts.tracker
        self.progressed = Broadcast()  # when any pending save may have ended
        self.watchers = {
            root.name: RootWatcher(
                root,
                self._verdicts.roots,
                self._settings,
                self._ledger,
                self._tracker,
                self._metrics,
                self._consider,
            )
            for root in self._verdicts.roots
        }
        self._overwrites = Overwrites(self._verdicts, self._tasks)
        self._tracker.on_changed = self._overwrites.changed
        self._tracker.on_missed = self._overwrites.missed
        self._places: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by run
        self._wakers: dict[str, asyncio.Event] = {}

    def watcher_of(self, name: str) -> RootWatcher | None:
        return self.watchers.get(name.partition("/")[0])

    def hurry(self, grace_seconds: float) -> None:
        """The daemon is stopping, so saves are waited for less long."""
        self._tracker.hurry(grace_seconds)
        for wake in self._wakers.values():
            wake.set()

    async def verdict(self, name: str, *, done: bool = True) -> Record | None:
        """The verdict on what is at a name now, or on what replaces it in the meantime."""
        if done and (pending := self._tracker.declare_done(name)):
            self._consider({pending.series}, self.watchers[name.partition("/")[0]])
        if (pending := self._tracker.get(name)) is None:
            return self._ledger.catalog.latest(name)
        while pending:
            while pending.result is None and (pending.busy or pending.fate is Fate.PRESENT):
                await self.progressed.next.wait()
            if pending.result or pending.is_forgotten or pending.fate is Fate.ABSORBED:
                return pending.result
            pending = self._tracker.get(name)
        if (record := self._ledger.catalog.latest(name)) and record.source is Fate.PRESENT:
            return record
        raise NoMatch(f"{name} was deleted before it could be judged.")

    async def rejudge(self, record: Record) -> None:
        """Read its source again, if that is still there. This gives it a new mirror too."""
        watcher = self.watcher_of(record.name)
        if watcher is None or record.source is not Fate.PRESENT:
            return
        self._tracker.invalidate(record)
        await watcher.look(record.name)
        if record.source is Fate.PRESENT:
            await self.verdict(record.name)

    async def reconsider(self, record: Record) -> None:
        """A rejection can wake older saves, and can accept a later save's new shape."""
        if watcher := self.watcher_of(record.name):
            self._tracker.reconsider_shape(record.series)
            self._consider({record.series}, watcher)
            newest = self._ledger.catalog.saves(record.series)[:1]
            for stale in filter(self._tracker.is_stale, newest):
                await self.rejudge(stale)

    async def compare_again(self, record: Record) -> None:
        """Later saves were judged when this one was suspect, or when it was accepted."""
        status = Status.SUSPECT if record.as_judged else Status.VALID
        later = [r for r in self._ledger.catalog.saves(record.series) if r.rank > record.rank]
        for other in reversed(later[:_REJUDGED]):
            if other.report.status is status and not other.as_judged:
                with suppress(NoMatch):
                    await self.rejudge(other)

    def _consider(self, changed: set[str], watcher: RootWatcher) -> None:
        """Work out again what is due in these series."""
        for series in changed:
            if series not in self._wakers:
                self._wakers[series] = asyncio.Event()
                self._tasks.create_task(self._tend(series, watcher))
            self._wakers[series].set()
        if changed:
            self.progressed.fire()

    def _queue(self, series: str) -> list[Pending]:
        """A command that stands in for a daemon judges only the saves that it has asked for."""
        queue = self._tracker.queue(series)
        if self._ledger.disk.is_borrowed:
            return [pending for pending in queue if pending.writer is Writer.DONE]
        return queue

    async def _tend(self, series: str, watcher: RootWatcher) -> None:
        tracker, wake = self._tracker, self._wakers[series]
        await watcher.surveyed.wait()
        while queue := self._queue(series):
            wake.clear()
            self._metrics.discovered(queue[0].checkpoint.run)
            due = [pending for pending in queue if tracker.due_at(pending) <= time.monotonic()]
            if not due:
                await until_set(wake, min(map(tracker.due_at, queue)) - time.monotonic())
                continue
            pending = min(due, key=_urgency)
            async with self._turn(pending) as worker:
                if pending.fate is not Fate.PRESENT or tracker.due_at(pending) > time.monotonic():
                    continue
                tracker.begin(pending)
                try:
                    changed = await self._settle(pending, worker, watcher)
                except Exception:  # one odd save must not end the watch over all the others
                    log.exception("A bug in ckptd kept %s from a verdict.", pending.checkpoint.name)
                    tracker.postpone(pending, time.monotonic() + _LONGEST_RETRY_SECONDS)
                    changed = False
                tracker.release(pending)
            is_unreadable = pending.result and pending.result.report.status is Status.UNREADABLE
            if is_unreadable and pending.fate is Fate.PRESENT:
                pause = _FIRST_RETRY_SECONDS * 2 ** min(pending.attempts, 20)
                tracker.retry(pending, time.monotonic() + min(pause, _LONGEST_RETRY_SECONDS))
            self.progressed.fire()
            if changed:
                tracker.postpone(pending, time.monotonic() + _AFTER_A_CHANGE_SECONDS)
                await watcher.look(pending.checkpoint.name)
        del self._wakers[series]

    @asynccontextmanager
    async def _turn(self, pending: Pending) -> AsyncIterator[Worker]:
        """Runs take turns for new saves: each has one place in the line, and joins its end."""
        pool, urgency = self._examiner.pool, _urgency(pending)
        async with AsyncExitStack() as stack:
            if urgency == NEW_SAVE:
                async with self._places.setdefault(pending.checkpoint.run, asyncio.Lock()):
                    worker = await stack.enter_async_context(pool.turn((NEW_SAVE,)))
            else:
                priority = urgency, -pending.checkpoint.stamp.mtime_ns
                worker = await stack.enter_async_context(pool.turn(priority))
            yield worker

    async def _settle(self, pending: Pending, worker: Worker, watcher: RootWatcher) -> bool:
        """Judge it, or take another node's word for it. True if it has changed."""
        claim, is_own = self._ledger.others.claim, pending.kind is Kind.RECHECK
        async with nullcontext(True) if is_own else claim(pending.checkpoint) as answer:
            if isinstance(answer, Record):
                answer = replace(answer, parts=pending.parts)
                await self._ledger.publish(answer, None)
                await self._conclude(pending, answer)
            elif answer:
                return await self._judge(pending, worker, watcher)
            else:
                self._tracker.postpone(pending, time.monotonic() + _ASK_AGAIN_SECONDS)
        return False

    async def _judge(self, pending: Pending, worker: Worker, watcher: RootWatcher) -> bool:
        """Publish a verdict if the save has been quiet for long enough. True if it changed."""
        checkpoint, catalog, started = pending.checkpoint, self._ledger.catalog, time.monotonic()
        self._examiner.space.share_with_trainer(watcher.lookout.device)
        if rank := await watcher.fingerprints.rank_of(pending):
            self._tracker.restore(pending, rank)
        assert pending.rank
        replaced = None if pending.kind is Kind.RECHECK else catalog.latest(checkpoint.name)
        rank = order.replacing(pending.rank, [replaced.rank] if replaced else [])
        request = await self._verdicts.request(checkpoint, pending.series, rank)
        request = replace(request, may_be_share=self._settings.node_local)
        async with self._examiner.examine(worker, request) as (outcome, staged):
            if outcome is None:
                return True
            if checkpoint.is_directory:  # each file held still, but more may have come meanwhile
                try:
                    async with asyncio.timeout(self._settings.read_seconds):
                        await watcher.look(checkpoint.name)
                except TimeoutError:  # its listing hangs, and others need the worker
                    return True
            is_overwrite = bool(catalog.by_name[checkpoint.name])
            completeness = records.completeness_of(outcome, checkpoint, is_overwrite=is_overwrite)
            self._tracker.set_completeness(pending, completeness)
            is_early = self._tracker.due_at(pending) > time.monotonic()
            if is_early or records.was_only_a_stage(pending):
                return False
            is_sound = outcome.report.status in (Status.VALID, Status.PARTIAL)
            lacks_room = is_sound and not staged and pending.fate is Fate.PRESENT
            if lacks_room and await self._examiner.space.make_way(checkpoint.stamp.size_bytes):
                return False  # it is still due, and the next pass makes its mirror
            outcome = await self._examiner.load_test(outcome, staged)
            node, counts = self._ledger.others.node, not pending.is_preexisting
            record, is_news = records.record_after(catalog, pending, outcome, node)
            await self._verdicts.authors.sign(record, checkpoint.path)
            await self._verdicts.publish(
                record, outcome, staged, started=started, is_news=is_news, counts=counts
            )
            await self._conclude(pending, record)
        return False

    async def _conclude(self, pending: Pending, record: Record) -> None:
        """Give a save its verdict, and tie to that what was selected from it before."""
        catalog = self._ledger.catalog
        self._tracker.set_result(pending, record)
        self._overwrites.judged(pending.checkpoint)
        selections = records.selections_in(catalog, record, pending.checkpoint)
        for selection in selections:
            self._ledger.set_step(selection, record)
        for selection in selections:
            for mark in records.inherited_rejections(catalog, record, selection):
                await self._ledger.set_mark(mark, must_be_stored=False)


def _urgency(pending: Pending) -> int:
    if pending.writer is Writer.DONE and not pending.attempts:
        return ASKED_FOR
    return NEW_SAVE if pending.counts else OLD_SAVE
