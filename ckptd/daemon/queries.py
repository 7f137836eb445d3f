"""Answering clients: the daemon's side of list, wait and resolve."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptd.daemon.interests import Interests
from ckptd.daemon.paths import Paths
from ckptd.judge import overwrites
from ckptd.judge.judge import Judge
from ckptd.judge.pending import Kind
from ckptd.judge.selections import Selections
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.layouts import filesystem, names
from ckptd.layouts.filesystem import Files
from ckptd.series import order
from ckptd.store import refs
from ckptd.store.catalog import Catalog, Interest
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.system import places
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.report import Report, Status

_MISSING_POLL_SECONDS, _PAID_POLL_SECONDS = 0.2, 1
_LINK_SECONDS = 2


@dataclass(eq=False)
class Queries:
    """Reads the catalog and the tracker, and writes neither. Event loop only."""

    _settings: JudgeSettings
    _ledger: Ledger
    _tracker: Tracker
    _judge: Judge
    _selections: Selections
    _paths: Paths
    _interests: Interests

    def __post_init__(self) -> None:
        self.informed = asyncio.Event()  # etcd and the object store have been tried once
        self._catalog = self._ledger.catalog  # what this node has

    @property
    def catalog(self) -> Catalog:
        """What clients are told of."""
        return self._ledger.others.catalog

    async def list(self, ref: str, *, to_resume: bool = False) -> list[Report]:
        await self.informed.wait()
        ref = await self.unalias(ref)
        writing = self._tracker.writing()
        records = refs.matching(self.catalog, ref)[0]
        records = [r for r in records if r.is_listed or refs.reaches_into(ref, r)]
        rows = [
            (record.rank, self.catalog.report(record))
            for record in records
            if record.version or record.name not in writing or overwrites.is_alarm(record)
        ]
        for name in refs.select(ref, writing):
            stamp, rank = writing[name].checkpoint.stamp, writing[name].rank
            assert rank
            if before := self._catalog.latest(name):
                rank = order.replacing(rank, [before.rank])
            report = Report(
                status=Status.WRITING,
                name=name,
                bytes=stamp.size_bytes,
                step=writing[name].checkpoint.step,
                saved_at=stamp.mtime_ns / 1e9,
            )
            rows.append((rank, report))
        if to_resume and not rows:
            self._ledger.others.require_informed()
        return [report for _, report in sorted(rows, key=lambda row: row[0], reverse=True)]

    async def verdicts(self, ref: str, *, to_resume: bool) -> tuple[str, Sequence[Record]]:
        """The name that a ref stands for, and the verdicts that a job may choose among."""
        if not ref:
            raise CkptdError("The ref is empty. Give a name, a directory above names, or a glob.")
        records = refs.to_resume(self.catalog, ref := await self._prepare(ref))
        if to_resume:
            self._ledger.others.require_informed()
        return ref, records

    async def _prepare(self, ref: str) -> str:
        """As `unalias`, and have a preexisting save judged if the ref names it."""
        await self.informed.wait()
        pending = self._tracker.get(ref := await self.unalias(ref))
        if pending and pending.is_preexisting and pending not in self._tracker.awake():
            await self._judge.verdict(ref)
        return ref

    async def settled(self, ref: str, path: str) -> str:
        """As `unalias`, once a save that the ref or the path names has its verdict.

        The caller may have only just saved it, and does not mean the last save of that name.
        """
        if path and not self.catalog.by_name[ref] and not refs.split(ref)[1]:
            with contextlib.suppress(NoMatch):
                ref = await self._paths.identify(ref, path)
        name = await self._prepare(ref)
        if (watcher := self._judge.watcher_of(name)) and not refs.split(name)[1]:
            await watcher.look(name, insist=True)
            for each in (name, self._selections.step_above(name)):
                if each and (pending := self._tracker.get(each)):  # a trainer may still be at it
                    is_done = pending.is_preexisting or self._ledger.disk.is_borrowed
                    await self._judge.verdict(each, done=is_done or pending.kind is Kind.REMNANT)
        return await self.unalias(name)

    def keeping_best(self, ref: str) -> contextlib.AbstractContextManager[None]:
        """Keep what a ref with a score gives, which retention would drop once it is scored."""
        is_by_score = refs.is_by_score(refs.split(ref)[1])
        return self._interests.holding(Interest(ref)) if is_by_score else contextlib.nullcontext()

    async def unalias(self, ref: str) -> str:
        """A ref that is a symlink in a watched directory stands for the name of its target.

        One that reaches into a step directory has records for those selections from here on.
        """
        if ref.endswith("/.") and places.is_absolute(ref):
            return await self.unalias(ref.removesuffix("/.")) + "/."
        if not ref or "\0" in ref or ref.endswith("/.") or self._catalog.by_run[ref]:
            return ref
        try:
            async with asyncio.timeout(_LINK_SECONDS):  # mirrors are served whatever hangs
                ref = await self._paths.follow_links(ref)
        except TimeoutError:
            return ref
        await self._selections.provide(refs.without_version(ref))
        return ref

    async def wait(self, name: str, path: str, seconds: float | None) -> Report:
        name = await self._paths.identify(name, path)
        watcher = self._judge.watchers[name.partition("/")[0]]
        give_up_at = time.monotonic() + (
            self._settings.settle_seconds if seconds is None else seconds
        )
        path, done = watcher.root.path_of(name), True
        pause = _PAID_POLL_SECONDS if watcher.root.is_prefix else _MISSING_POLL_SECONDS
        while True:
            await watcher.look(name, insist=True)
            if record := await self._verdict(name, path, done):
                record = self._ledger.others.whole_of(record) or record
                await self._ledger.others.flush()
                report = self.catalog.report(record)
                return (
                    replace(report, mirrored=True) if self._catalog.is_mirrored(record) else report
                )
            if lone := await self._selections.lone_in(name, watcher.root):
                name, path = lone, watcher.root.path_of(lone)
                continue
            if done and await self._paths.ask(_holds_something, path):
                raise NoMatch(
                    f"{name} is a directory, but not one checkpoint. Name the save itself."
                )
            if time.monotonic() + pause >= give_up_at:
                raise NoMatch(f"{name} does not exist: ckptd sees no checkpoint at {path}.")
            # Another host's file can take a while to show. It is then judged by the usual rules.
            done = False
            await asyncio.sleep(pause)

    async def _verdict(self, name: str, path: str, done: bool) -> Record | None:
        """A file of a step directory has its own verdict, since the rest may be yet to come."""
        if not self._selections.step_above(name):
            known_as = self._known_as(name, await self._paths.ask(_is_file, path))
            record = await self._judge.verdict(known_as, done=done)
            if not self._selections.step_above(name):
                return record
        if not await self._paths.ask(_exists, path):
            return None
        return await self._selections.verdict(name)

    def _known_as(self, name: str, is_file: bool) -> str:
        """A directory may be known as `NAME/.`, and a file as a part of the directory above it."""
        run = names.run_of(name)
        for home in (name, run, names.run_of(run)):
            for option in (name, home, f"{home}/."):
                if option in self._tracker.known_in(home) and (
                    option == name or home == name or is_file
                ):
                    return option
        return name

    async def resolve(self, ref: str, reader: str = "") -> Record:
        """The record to serve, with its mirror in place and leased."""
        ref = await self._prepare(ref)
        try:
            best = refs.choices(self.catalog, ref)[0]
        except NoMatch as error:
            save = self._selections.step_above(ref) or ref
            if writing := refs.select(save, self._tracker.writing()):
                raise NoMatch(
                    f"{ref} has no valid version yet: "
                    f"{writing[-1]} is still being written or checked."
                ) from error
            raise
        if self._ledger.disk.is_read_only and not self.catalog.is_mirrored(best):
            raise CkptdError(
                f"{best.name} has no mirror, and only a daemon can make one. "
                "`ckptd serve DIRECTORY --store STORE` starts one."
            )
        if self._catalog.by_version[best.version]:
            self._ledger.leases.grant(best.version, reader)
        if not self.catalog.is_mirrored(best) and (
            own := self._catalog.find(best.name, best.version)
        ):
            await self._judge.rejudge(own)
            if own.is_selection:
                await self._selections.provide(own.name, must_have_mirror=True)
        if not self.catalog.is_mirrored(best):
            await self._ledger.others.ask_to_keep(best, reader)
        for record in refs.choices(self.catalog, ref):
            if self.catalog.is_mirrored(record):
                if self._catalog.is_mirrored(record):
                    self._ledger.leases.grant(record.version, reader)
                return record
        why = (
            "A node that has one of its shares is down, or the stores have not kept them."
            if best.pieces
            else "The store was full, or the mirror has rotted. The daemon's log says which."
        )
        raise CkptdError(
            f"{best.name} is {best.report.status}, but has no mirror, and none can be made now. "
            + why
        )


def _exists(path: str) -> bool:
    return filesystem.exists(Files(), path)


def _is_file(path: str) -> bool:
    return filesystem.exists(fs := Files(), path) and not filesystem.is_directory(fs, path)


def _holds_something(path: str) -> bool:
    try:
        return bool(Files().entries(path))
    except OSError:
        return False
