"""Verdicts and mirrors for single members of a step directory, made when they are asked for."""

import asyncio
from dataclasses import dataclass

from ckptd.judge import records
from ckptd.judge.judge import Judge
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.layouts import names, steps
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.layouts.order import Sighting
from ckptd.layouts.survey import Surveyor
from ckptd.store import refs
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.types.errors import CkptdError
from ckptd.types.report import SERVABLE
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import ASKED_FOR

_MOST_AT_ONCE = 2  # enough to tell a ref that it covers several


@dataclass(eq=False)
class Members:
    """Keeps no state: a member's record is in the catalog, as absorbed. Event loop only."""

    _settings: JudgeSettings
    _ledger: Ledger
    _tracker: Tracker
    _judge: Judge
    _examiner: Examiner

    def __post_init__(self) -> None:
        self._catalog = self._ledger.catalog

    def step_above(self, name: str) -> str | None:
        """The step directory of no known layout that a name lies in."""
        for step in _prefixes(name):
            pending, record = self._tracker.get(step), self._catalog.latest(step)
            if pending.checkpoint.is_plain if pending else record and _is_plain(record):
                return step
        return None

    async def provide(
        self, ref: str, *, mirrored: bool = False, is_to_be_read: bool = True
    ) -> list[Record]:
        """Judge the members that a ref covers, in the step that it names or its newest good one."""
        step = self.step_above(ref) or self._newest_step(ref)
        if step is None or (watcher := self._judge.watcher_of(step)) is None:
            return []
        whole, below = self._catalog.latest(step), ref.split("/", step.count("/") + 1)[-1]
        places = [watcher.root.path_of(step)]
        if whole and self._catalog.is_mirrored(whole):
            is_intact = whole.source is Fate.PRESENT or self._tracker.get(step)
            places = places * bool(is_intact) + [str(self._ledger.disk.mirror_of(whole))]
        for place in places:
            held = await asyncio.to_thread(self._held, place, step)
            if chosen := refs.select(below, held)[:_MOST_AT_ONCE]:
                return [
                    await self._verdict(held[path], whole, mirrored, is_to_be_read)
                    for path in chosen
                ]
        return []

    async def lone_in(self, step: str, path: str) -> str | None:
        """The name of a step directory's checkpoint, if it has just one."""
        if not names.may_be_step(names.leaf_of(step)):
            return None
        held = await asyncio.to_thread(self._held, path, step)
        return next(iter(held.values())).name if len(held) == 1 else None

    def _newest_step(self, ref: str) -> str | None:
        for glob in _prefixes(ref):
            covered = refs.matching(self._catalog, glob)[0] if set(glob) & set("*?[") else []
            for record in covered:
                if (
                    record.is_good
                    and _is_plain(record)
                    and record.name.count("/") == glob.count("/")
                ):
                    return record.name
        return None

    def _held(self, path: str, step: str) -> dict[str, Checkpoint]:
        """The checkpoints below a directory, by their paths in it."""
        found = {}
        for _, listing in Surveyor(self._settings.candidates, joins_steps=False).walk(path):
            for each in listing.checkpoints if isinstance(listing, Listing) else ():
                if below := each.name.partition("/")[2]:
                    depth = below.count("/") + 1
                    found[below] = each._replace(name=f"{step}/{below}", depth=depth, required=())
        return found

    async def _verdict(
        self, member: Checkpoint, whole: Record | None, mirrored: bool, is_to_be_read: bool
    ) -> Record:
        catalog, ledger = self._catalog, self._ledger
        for known in catalog.by_name[member.name]:
            if known.stamp.same_save(member.stamp) and (catalog.is_mirrored(known) or not mirrored):
                return known
        request = records.request_for(member, (), self._settings, ledger.policy)
        async with (
            self._examiner.pool.turn((ASKED_FOR,)) as worker,
            self._examiner.examine(worker, request) as (outcome, staged),
        ):
            if outcome is None:
                raise CkptdError(f"{member.name} changed while it was being read. Try again.")
            outcome = await self._examiner.load_test(outcome, staged)
            rank = Sighting.of(member).own
            rank = rank._replace(moment_ns=whole.rank.moment_ns) if whole else rank
            if before := catalog.latest(member.name):
                rank = rank.after(before.rank)
            saved_at = member.stamp.mtime_ns / 1e9
            record = records.record_of(outcome, member, rank, saved_at, source=Fate.ABSORBED)
            record.series = whole.series if whole else record.series
            if is_to_be_read:
                ledger.leases.renew_briefly(record.version)
            await ledger.publish(record, staged if record.report.status in SERVABLE else None)
        return record


def _prefixes(name: str) -> list[str]:
    parts = name.split("/")
    cuts = range(max(2, len(parts) - steps.DEEPEST), len(parts))
    return ["/".join(parts[:cut]) for cut in cuts]


def _is_plain(record: Record) -> bool:
    return record.report.format == "directory"
