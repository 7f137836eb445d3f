"""Selections: single checkpoints of a step directory, such as `step_10/model.pt`.

A selection gets a version and a mirror when a reader asks for it, so that it can be fetched and
tagged alone. It is no save: its place, its rejection and its source are those of its step.
"""

import asyncio
import contextlib
from dataclasses import dataclass, replace

from ckptd.judge import records
from ckptd.judge.judge import Judge
from ckptd.judge.pending import Kind
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.layouts import names, steps
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.layouts.survey import Surveyor
from ckptd.series import order
from ckptd.store import refs
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import SingleFlight
from ckptd.types.errors import CkptdError
from ckptd.types.report import SERVABLE
from ckptd.watch.root import Root
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import ASKED_FOR

_MOST_AT_ONCE = 2  # enough to tell a ref that it covers several
_LISTING_SECONDS = 2


@dataclass(eq=False)
class Selections:
    """Owns the checks under way; a selection's record is in the catalog. Event loop only."""

    _settings: JudgeSettings
    _ledger: Ledger
    _tracker: Tracker
    _judge: Judge
    _examiner: Examiner

    def __post_init__(self) -> None:
        self._catalog = self._ledger.catalog
        self._examining = SingleFlight()

    def step_above(self, name: str) -> str | None:
        """The step directory of no known layout that a name lies in."""
        for step in _prefixes(name):
            pending, record = self._tracker.get(step), self._catalog.latest(step)
            if pending.checkpoint.is_plain if pending else record and _is_plain(record):
                return step
        return None

    async def provide(self, ref: str, *, must_have_mirror: bool = False) -> None:
        """Give what a ref selects a verdict, and a mirror for the reader that may come."""
        if self._ledger.disk.is_read_only:
            return
        step, below = self._split(ref)
        if step and (must_have_mirror or not self._is_known(f"{step}/{below}", step)):
            for found in await self._find(step, below):
                record = self._record_of(found)
                if not record or (must_have_mirror and not self._catalog.is_mirrored(record)):
                    await self._examine_for_readers(found, step)
                await self._follow_step(found, step)

    async def verdict(self, name: str) -> Record | None:
        """The verdict on what is at a name in a step directory now."""
        step, below = self._split(name)
        for found in await self._find(step, below):
            if found.name == name:
                if record := self._record_of(found) or await self._examine(found, step):
                    return record
                raise CkptdError(f"{name} changed while it was being read. Try again.")
        return None

    async def lone_in(self, step: str, root: Root) -> str | None:
        """The name of a step directory's checkpoint, if it has just one."""
        if not names.may_be_step(names.leaf_of(step)):
            return None
        held = await root.call(self._held, root.path_of(step), step)
        return next(iter(held.values())).name if len(held) == 1 else None

    def _split(self, ref: str) -> tuple[str, str]:
        """The step that a ref names, or its newest good one, or ""; and the rest of the ref."""
        step = self.step_above(ref) or self._newest_step(ref) or ""
        return step, ref.split("/", step.count("/") + 1)[-1]

    def _newest_step(self, ref: str) -> str | None:
        for glob in _prefixes(ref):
            covered = refs.matching(self._catalog, glob)[0] if set(glob) & set("*?[") else []
            for step in covered:
                if step.is_good and _is_plain(step) and step.name.count("/") == glob.count("/"):
                    return step.name
        return None

    def _settled(self, step: str) -> Record | None:
        """A step's verdict, unless something has been written to it since."""
        pending = self._tracker.get(step)
        return None if pending and pending.kind is not Kind.REMNANT else self._catalog.latest(step)

    def _is_known(self, name: str, step: str) -> bool:
        """Tell from the catalog alone, since each `watch` asks whenever it wakes."""
        whole = self._settled(step)
        return bool(whole) and whole in map(self._catalog.step_of, self._catalog.by_name[name])

    async def _find(self, step: str, below: str) -> list[Checkpoint]:
        """Look in the trainer's directory, and then in the step's mirror."""
        if (watcher := self._judge.watcher_of(step)) is None:
            return []
        whole, found, root = self._catalog.latest(step), list[Checkpoint](), watcher.root
        mirror = whole and self._catalog.is_mirrored(whole) and self._ledger.disk.mirror_of(whole)
        if not (whole and mirror) or whole.source is Fate.PRESENT or self._tracker.get(step):
            patience = _LISTING_SECONDS if mirror and self._settled(step) else None
            with contextlib.suppress(TimeoutError):  # mirrors are served whatever hangs
                async with asyncio.timeout(patience):
                    found = _choose(below, await root.call(self._held, root.path_of(step), step))
        if mirror and not found:
            found = _choose(below, await asyncio.to_thread(self._held, str(mirror), step))
        return found

    def _held(self, path: str, step: str) -> dict[str, Checkpoint]:
        """The checkpoints below a directory, by their paths in it."""
        found = {}
        for _, listing in Surveyor(self._settings.candidates, joins_steps=False).walk(path):
            for each in listing.checkpoints if isinstance(listing, Listing) else ():
                if below := each.name.partition("/")[2]:
                    depth = below.count("/") + 1
                    found[below] = each._replace(name=f"{step}/{below}", depth=depth, required=())
        return found

    def _record_of(self, found: Checkpoint) -> Record | None:
        records = self._catalog.by_name[found.name]
        return next((record for record in records if record.stamp.same_save(found.stamp)), None)

    async def _follow_step(self, found: Checkpoint, step: str) -> None:
        """A file that a later save of its step has left in place is a part of that save."""
        record, whole = self._record_of(found), self._settled(step)
        if record and whole and record.is_selection and record.of_step != whole.save:
            rank = max(record.rank, order.at_moment_of(record.rank, whole.rank))
            await self._ledger.publish(replace(record, rank=rank, of_step=whole.save), None)

    async def _examine_for_readers(self, found: Checkpoint, step: str) -> None:
        """Judge and mirror a selection. Callers that ask at the same time share one job."""

        async def examine() -> None:
            await self._examine(found, step, is_for_readers=True)

        await self._examining.run(f"{found.name}\0{found.stamp.identity}", examine)

    async def _examine(
        self, found: Checkpoint, step: str, *, is_for_readers: bool = False
    ) -> Record | None:
        """Judge a selection, and store it if its step is finished or a reader will fetch it.

        None if it is still being written. For a reader, a bad file of an unfinished step counts
        as that; the caller of `wait` has said that the file is done.
        """
        catalog, ledger = self._catalog, self._ledger
        request = records.request_for(found, self._settings, ledger.policy)
        async with (
            self._examiner.pool.turn((ASKED_FOR,)) as worker,
            self._examiner.examine(worker, request) as (outcome, staged),
        ):
            if outcome is None:
                return None
            outcome = await self._examiner.load_test(outcome, staged)
            whole, before = catalog.latest(step), catalog.latest(found.name)
            rank, saved_at = order.Sighting.of(found).own, found.stamp.mtime_ns / 1e9
            rank = order.at_moment_of(rank, whole.rank) if whole else rank
            rank = order.replacing(rank, [before.rank] if before else [])
            record = records.record_of(outcome, found, rank, saved_at, source=Fate.ABSORBED)
            is_finished = step not in self._tracker.writing()
            if whole:
                record.series, record.of_step = whole.series, whole.save if is_finished else ""
            is_sound = record.report.status in SERVABLE
            if not (is_finished or (is_for_readers and is_sound)):
                return None if is_for_readers else record
            if staged and is_sound and is_for_readers:
                ledger.leases.renew_briefly(record.version)
            await ledger.publish(record, staged if is_sound else None)
        return record


def _choose(ref: str, held: dict[str, Checkpoint]) -> list[Checkpoint]:
    return [held[path] for path in refs.select(ref, held)[:_MOST_AT_ONCE]]


def _prefixes(name: str) -> list[str]:
    parts = name.split("/")
    cuts = range(max(2, len(parts) - steps.DEEPEST), len(parts))
    return ["/".join(parts[:cut]) for cut in cuts]


def _is_plain(record: Record) -> bool:
    return record.report.format == "directory"
