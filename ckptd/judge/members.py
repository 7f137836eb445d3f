"""Verdicts and mirrors for single members of a step directory, made when they are asked for."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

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
from ckptd.system.waiting import SingleFlight
from ckptd.types.errors import CkptdError
from ckptd.types.report import SERVABLE
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import ASKED_FOR

_MOST_AT_ONCE = 2  # enough to tell a ref that it covers several
_LISTING_SECONDS = 2


@dataclass(eq=False)
class Members:
    """Owns the checks under way; a member's record is in the catalog. Event loop only."""

    _settings: JudgeSettings
    _ledger: Ledger
    _tracker: Tracker
    _judge: Judge
    _examiner: Examiner

    def __post_init__(self) -> None:
        self._catalog = self._ledger.catalog
        self._examining = SingleFlight()
        self._threads = ThreadPoolExecutor(8, "ckptd-members")  # they may hang with a file system

    def step_above(self, name: str) -> str | None:
        """The step directory of no known layout that a name lies in."""
        for step in _prefixes(name):
            pending, record = self._tracker.get(step), self._catalog.latest(step)
            if pending.checkpoint.is_plain if pending else record and _is_plain(record):
                return step
        return None

    async def provide(self, ref: str) -> None:
        """Give the members that a ref covers a verdict, and a mirror for a reader that may come."""
        step, below = self._split(ref)
        if step and not self._is_known(f"{step}/{below}", step):
            for member in await self._find(step, below):
                if not self._record_of(member):
                    await self._examine_for_readers(member, step)
                await self._update_moment(member, step)

    async def verdict(self, name: str) -> Record | None:
        """On the member that is at a name now."""
        step, below = self._split(name)
        for member in await self._find(step, below):
            if member.name == name:
                if record := self._record_of(member) or await self._examine(member, step):
                    return record
                raise CkptdError(f"{name} changed while it was being read. Try again.")
        return None

    async def mirror_again(self, name: str) -> None:
        step, below = self._split(name)
        for member in await self._find(step, below):
            if not ((record := self._record_of(member)) and self._catalog.is_mirrored(record)):
                await self._examine_for_readers(member, step)

    async def lone_in(self, step: str, path: str) -> str | None:
        """The name of a step directory's checkpoint, if it has just one."""
        if not names.may_be_step(names.leaf_of(step)):
            return None
        held = await self._held_in_source(path, step)
        return next(iter(held.values())).name if len(held) == 1 else None

    def _split(self, ref: str) -> tuple[str, str]:
        """The step that a ref names, or its newest good one, or ""; and the rest of the ref."""
        step = self.step_above(ref) or self._newest_step(ref) or ""
        return step, ref.split("/", step.count("/") + 1)[-1]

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

    def _settled(self, step: str) -> Record | None:
        """Its verdict, unless something has been written to it since."""
        pending = self._tracker.get(step)
        return self._catalog.latest(step) if pending is None or pending.has_shrunk else None

    def _is_known(self, name: str, step: str) -> bool:
        """Without a look at any disk, since each watch asks whenever it wakes."""
        whole = self._settled(step)
        return bool(whole) and whole in map(self._catalog.whole_of, self._catalog.by_name[name])

    async def _find(self, step: str, below: str) -> list[Checkpoint]:
        """In the trainer's directory, or else in the step's mirror."""
        if (watcher := self._judge.watcher_of(step)) is None:
            return []
        whole, found = self._catalog.latest(step), list[Checkpoint]()
        mirror = whole and self._catalog.is_mirrored(whole) and self._ledger.disk.mirror_of(whole)
        if not (whole and mirror) or whole.source is Fate.PRESENT or self._tracker.get(step):
            patience = _LISTING_SECONDS if mirror and self._settled(step) else None
            with contextlib.suppress(TimeoutError):  # mirrors are served whatever hangs
                async with asyncio.timeout(patience):
                    held = await self._held_in_source(watcher.root.path_of(step), step)
                found = _choose(below, held)
        if mirror and not found:
            found = _choose(below, await asyncio.to_thread(self._held, str(mirror), step))
        return found

    async def _held_in_source(self, path: str, step: str) -> dict[str, Checkpoint]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._held, path, step)

    def _held(self, path: str, step: str) -> dict[str, Checkpoint]:
        """The checkpoints below a directory, by their paths in it."""
        found = {}
        for _, listing in Surveyor(self._settings.candidates, joins_steps=False).walk(path):
            for each in listing.checkpoints if isinstance(listing, Listing) else ():
                if below := each.name.partition("/")[2]:
                    depth = below.count("/") + 1
                    found[below] = each._replace(name=f"{step}/{below}", depth=depth, required=())
        return found

    def _record_of(self, member: Checkpoint) -> Record | None:
        records = self._catalog.by_name[member.name]
        return next((record for record in records if record.stamp.same_save(member.stamp)), None)

    async def _update_moment(self, member: Checkpoint, step: str) -> None:
        """A file that a later save of its step has left in place is a part of that save."""
        record, whole = self._record_of(member), self._settled(step)
        if record and whole and record.is_member and self._catalog.whole_of(record) is not whole:
            rank = record.rank._replace(moment_ns=whole.rank.moment_ns)
            if rank > record.rank:
                await self._ledger.publish(replace(record, rank=rank), None)

    async def _examine_for_readers(self, member: Checkpoint, step: str) -> None:
        """Once, though a whole fleet asks together."""

        async def examine() -> None:
            await self._examine(member, step, is_for_readers=True)

        await self._examining.run(f"{member.name}\0{member.stamp.identity}", examine)

    async def _examine(
        self, member: Checkpoint, step: str, *, is_for_readers: bool = False
    ) -> Record | None:
        """None if it is still being written. Unlike `wait`, a reader does not know if it is."""
        catalog, ledger = self._catalog, self._ledger
        whole = catalog.latest(step)
        request = records.request_for(member, (), self._settings, ledger.policy)
        async with (
            self._examiner.pool.turn((ASKED_FOR,)) as worker,
            self._examiner.examine(worker, request) as (outcome, staged),
        ):
            if outcome is None:
                return None
            outcome = await self._examiner.load_test(outcome, staged)
            rank = Sighting.of(member).own
            rank = rank._replace(moment_ns=whole.rank.moment_ns) if whole else rank
            if before := catalog.latest(member.name):
                rank = rank.after(before.rank)
            saved_at = member.stamp.mtime_ns / 1e9
            record = records.record_of(outcome, member, rank, saved_at, source=Fate.ABSORBED)
            record.series = whole.series if whole else record.series
            if record.report.status not in SERVABLE:
                if is_for_readers and step in self._tracker.writing():
                    return None
                staged = None
            if staged and is_for_readers:
                ledger.leases.renew_briefly(record.version)
            await ledger.publish(record, staged)
        return record


def _choose(ref: str, held: dict[str, Checkpoint]) -> list[Checkpoint]:
    return [held[path] for path in refs.select(ref, held)[:_MOST_AT_ONCE]]


def _prefixes(name: str) -> list[str]:
    parts = name.split("/")
    cuts = range(max(2, len(parts) - steps.DEEPEST), len(parts))
    return ["/".join(parts[:cut]) for cut in cuts]


def _is_plain(record: Record) -> bool:
    return record.report.format == "directory"
