"""Answering one call on a store that has no daemon, with the daemon's own parts.

The parts are built in this process, with the settings of the store's last daemon. They list the
watched directories once, so that the answer is true of the files as they are now. Unlike a daemon,
a stand-in

- opens no port, and reaches neither etcd, a bucket nor a webhook;
- judges only the saves that the order bears on;
- removes no mirror, unless the order is to forget it;
- does not store that a save is gone. The next job must see what was deleted since the last one.
"""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptd.daemon.settings import Settings
from ckptd.daemon.wiring import Parts
from ckptd.judge.pending import Kind
from ckptd.judge.settings import JudgeSettings
from ckptd.server.access import Access
from ckptd.server.calls import text
from ckptd.store import refs
from ckptd.store.borrowed import BorrowedDisk, ReadOnlyDisk
from ckptd.store.disk import Disk, read_watched
from ckptd.store.last_settings import LastSettings
from ckptd.store.record import Fate, Record
from ckptd.system import places
from ckptd.types.errors import NoMatch
from ckptd.types.report import Report, Status
from ckptd.types.text import listing
from ckptd.v1 import wire
from ckptd.v1.scores_pb2 import BacklogResponse
from ckptd.watch.root import Root

_RULINGS = ("Tag", "Reject", "Accept", "Score")  # each needs a verdict to rule on
_OF_THE_PAST = ("Log", "Rows", "Resolve", "Select")  # the files do not bear on these
_NEED_A_VERDICT = ("List", "Rows", "Resolve")
_READ_SECONDS = 60
_START_ONE = "`ckptd serve DIRECTORY --store STORE` starts one."


class _Caller:
    """Takes the place of a gRPC call's context. The log shows its peer as the order's address."""

    def peer(self) -> str:
        return "local:no daemon:"

    def auth_context(self) -> dict[str, Any]:
        return {}


class _Answered(Exception):
    """Ends the parts' tasks."""


def answer(
    store: Path, method: str, request: Any, *, is_order: bool, note: Callable[[str], None]
) -> list[Any]:
    """Return the responses to a gRPC call. An order raises `InUse` if a daemon has the store."""
    with contextlib.closing((BorrowedDisk if is_order else ReadOnlyDisk)(store)) as disk:
        return asyncio.run(_answer(disk, method, request, note))


async def _answer(disk: Disk, method: str, request: Any, note: Callable[[str], None]) -> list[Any]:
    settings, responses = _settings(disk.path, _ref_of(request)), []
    try:
        async with asyncio.TaskGroup() as tasks:
            parts = Parts(settings, disk, tasks)
            with contextlib.closing(parts.examiner):
                responses = await _StandIn(parts, tasks, note).answer(method, request)
                raise _Answered
    except ExceptionGroup as group:
        if failures := [each for each in group.exceptions if not isinstance(each, _Answered)]:
            raise failures[0] from None
    return responses


class _StandIn:
    """Starts only the watchers. Retention, and the writing of what they find, never start."""

    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup, note: Callable[[str], None]) -> None:
        self._parts, self._tasks, self._note = parts, tasks, note
        self._catalog = catalog = parts.ledger.catalog
        self._stored = {r: r.source for name in catalog.by_name for r in catalog.by_name[name]}

    async def answer(self, method: str, request: Any) -> list[Any]:
        parts, ref = self._parts, _ref_of(request)
        parts.queries.informed.set()
        if not parts.ledger.disk.is_read_only:  # what an upgrade of the store has corrected
            await parts.ledger.store_amended(self._is_to_be_stored)
        if method not in _OF_THE_PAST:
            await self._survey()
        try:
            if method in _RULINGS:
                await self._judge_what_is_due(ref)
            elif method == "Runs":
                self._tell_of_unjudged(ref)
            elif method == "Backlog" and request.evaluator:
                return await self._backlog(request)
            call = next(getattr(each, method) for each in parts.servicers if hasattr(each, method))
            if not inspect.isasyncgenfunction(call):
                return [await call(request, _Caller())]
            if responses := [response async for response in call(request, _Caller())]:
                return responses
        except NoMatch:
            await self._require_judged(method, ref)
            raise
        finally:
            if not parts.ledger.disk.is_read_only:
                await parts.ledger.store_amended(self._is_to_be_stored)
        await self._require_judged(method, ref)
        return []

    async def _survey(self) -> None:
        for watcher in self._parts.judge.watchers.values():
            if not watcher.surveyed.is_set():
                self._tasks.create_task(watcher.run())
                await watcher.surveyed.wait()

    async def _require_judged(self, method: str, ref: str) -> None:
        """A question has found nothing. Say so if that is for want of a verdict."""
        if not ref or method not in _NEED_A_VERDICT:
            return
        parts, ref = self._parts, await self._parts.queries.unalias(ref)
        base, pin = refs.split(ref)
        is_known = bool(refs.matching(self._catalog, base)[0])
        if pin and is_known:  # it is the pin that nothing has
            return
        await self._survey()
        new = [p.checkpoint.name for p in parts.tracker.unjudged() if p.kind is Kind.NEW]
        if names := refs.select(ref, new) or refs.select(base, new):
            text = f"There is no verdict yet on {listing(sorted(names))}. That needs a daemon."
            raise NoMatch(f"{text} {_START_ONE}")
        if not is_known and (step := parts.selections.step_above(base)):
            text = f"Only a daemon can pick {base} out of its save. {_START_ONE}"
            raise NoMatch(f"{text} Or name the whole, which is {step}.")

    async def _judge_what_is_due(self, ref: str) -> None:
        """Judge the saves that a ref covers and a daemon would have judged, and one that it names.

        Else an order would miss the last save of a job that was killed, and hit the one before.
        """
        tracker, tried = self._parts.tracker, set[str]()
        while ref:
            due = [pending.checkpoint.name for pending in tracker.awake()]
            covered = [ref] if tracker.get(ref) else refs.select(ref, due)
            if (name := next((name for name in covered if name not in tried), None)) is None:
                return
            tried.add(name)
            self._note(f"{name} has no verdict as it is now, so it is judged first.")
            with contextlib.suppress(NoMatch):
                await self._parts.judge.verdict(name)

    async def _backlog(self, request: Any) -> list[Any]:
        """It also has the saves that a daemon would judge for the evaluator, as `writing`."""
        evaluations = self._parts.evaluations
        interest = await self._parts.services.interest_of(request)
        reports = [self._catalog.report(record) for record in evaluations.awaiting(interest)]
        for pending in evaluations.unjudged(interest):
            reports.append(Report(name=pending.checkpoint.name, status=Status.WRITING))
        if not reports and (problem := evaluations.problem_with(interest.ref)):
            raise problem
        return [BacklogResponse(report=wire.encode_report(report)) for report in reports]

    def _tell_of_unjudged(self, ref: str) -> None:
        if names := refs.select(ref, self._parts.tracker.writing()):
            self._note(f"There is no verdict yet on {listing(names)}. `ckptd check` gives one.")

    def _is_to_be_stored(self, record: Record) -> bool:
        """Whether a changed record owes nothing to what the listing has shown of its source."""
        is_succeeded = record is not self._catalog.latest(record.name)
        return record.source is self._stored.get(record, record.source) or (
            record.source is Fate.REPLACED and is_succeeded
        )


def _ref_of(request: Any) -> str:
    return text(getattr(request, "ref", ""))


def _settings(store: Path, ref: str) -> Settings:
    """Watch the directory that a ref names, or else those of the last daemon; never a bucket."""
    last, watched = LastSettings.read(store), read_watched(store)
    names = [top] if (top := ref.partition("/")[0]) in watched else last.roots
    roots = [Root(name, watched[name].directory) for name in names if name in watched]
    return Settings(
        roots=[root for root in roots if not places.is_url(root.path)],
        store=store,
        grpc="",
        http="",
        access=Access(),
        judging=JudgeSettings(
            settle_seconds=0,
            stall_seconds=0,
            learns_stalls=False,
            scan_seconds=_READ_SECONDS,
            read_seconds=_READ_SECONDS,
            poll=True,
            node_local=last.node_local,
            candidates=last.candidates,
            allowances=last.allowances,
        ),
        grace_seconds=0,
        scrub_seconds=0,
        forget_seconds=0,
        policy=last.policy,
        min_free_bytes=last.min_free_bytes,
    )
