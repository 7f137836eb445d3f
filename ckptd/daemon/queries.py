"""Answering clients: the daemon's side of list, wait and resolve."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from ckptd.judge.judge import Judge
from ckptd.judge.members import Members
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.judge.watcher import RootWatcher
from ckptd.layouts import filesystem, names
from ckptd.layouts.filesystem import Files
from ckptd.store import refs
from ckptd.store.catalog import Catalog
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.system import places
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.report import Report, Status
from ckptd.types.text import listing

_MISSING_POLL_SECONDS, _PAID_POLL_SECONDS = 0.2, 1
_LINK_SECONDS = 2


@dataclass(eq=False)
class Queries:
    """Reads the catalog and the tracker, and writes neither. Event loop only."""

    _settings: JudgeSettings
    _ledger: Ledger
    _tracker: Tracker
    _judge: Judge
    _members: Members

    def __post_init__(self) -> None:
        self.informed = asyncio.Event()  # etcd and the object store have been tried once
        self._catalog = self._ledger.catalog  # what this node has
        self._threads = ThreadPoolExecutor(8, "ckptd-paths")  # they may hang with a file system

    @property
    def catalog(self) -> Catalog:
        """What clients are told of."""
        return self._ledger.others.catalog

    async def list(self, ref: str, *, to_resume: bool = False) -> list[Report]:
        await self.informed.wait()
        ref = await self.unalias(ref)
        writing = self._tracker.writing()
        records = refs.matching(self.catalog, ref)[0]
        records = [
            r
            for r in records
            if not r.is_member or r.tags or r.is_inherited or refs.reaches_into(ref, r)
        ]
        rows = [
            (record.rank, self.catalog.report(record))
            for record in records
            if record.version or record.name not in writing
        ]
        for name in refs.select(ref, writing):
            stamp, rank = writing[name].checkpoint.stamp, writing[name].rank
            assert rank
            if before := self._catalog.latest(name):
                rank = rank.after(before.rank)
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

    async def _on_disk(self, function: Callable[..., Any], *arguments: str) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def unalias(self, ref: str) -> str:
        """A ref that is a symlink in a watched directory stands for the name of its target.

        One that reaches into a step directory has records for those members from here on.
        """
        if not ref or "\0" in ref or ref.endswith("/.") or self._catalog.by_run[ref]:
            return ref
        try:
            async with asyncio.timeout(_LINK_SECONDS):  # mirrors are served whatever hangs
                ref = str(await self._on_disk(self._follow_links, ref))
        except TimeoutError:
            return ref
        await self._members.provide(refs.without_version(ref))
        return ref

    def _follow_links(self, ref: str) -> str:
        if (watcher := self._judge.watcher_of(ref)) is None:
            return (self._locate(ref) if places.is_absolute(ref) else None) or ref
        for name in dict.fromkeys((ref, ref.rpartition("@")[0] or ref)):
            if os.path.lexists(path := watcher.root.path_of(name)):
                return (self._locate(path) or name) + ref[len(name) :]
        return self._locate(watcher.root.path_of(ref)) or ref

    def _locate(self, path: str) -> str | None:
        located = (watcher.root.locate(path) for watcher in self._judge.watchers.values())
        return next(filter(None, located), None)

    async def wait(self, name: str, path: str, seconds: float | None) -> Report:
        name, watcher = await self._on_disk(self._identify, name, path)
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
            if lone := await self._members.lone_in(name, path):
                name, path = lone, watcher.root.path_of(lone)
                continue
            if done and await self._on_disk(_holds_something, path):
                raise NoMatch(
                    f"{name} is a directory, but not one checkpoint. Name the save itself."
                )
            if time.monotonic() + pause >= give_up_at:
                raise NoMatch(f"{name} does not exist: ckptd sees no checkpoint at {path}.")
            # Another host's file can take a while to show. It is then judged by the usual rules.
            done = False
            await asyncio.sleep(pause)

    async def _verdict(self, name: str, path: str, done: bool) -> Record | None:
        """A member of a step directory has its own verdict, since the rest may be yet to come."""
        if not self._members.step_above(name):
            known_as = self._known_as(name, await self._on_disk(_is_file, path))
            record = await self._judge.verdict(known_as, done=done)
            if not self._members.step_above(name):
                return record
        if not await self._on_disk(_exists, path):
            return None
        return await self._members.verdict(name)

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

    def _identify(self, name: str, path: str) -> tuple[str, RootWatcher]:
        named = watcher.root.path_of(name) if (watcher := self._judge.watcher_of(name)) else ""
        path = places.without_file_scheme(name) if places.is_url(name) else path
        paths = [p for p in (path, named) if places.is_absolute(p) and "\0" not in p]
        for option in sorted(
            paths, key=lambda p: (not os.path.exists(p), p != named and not os.path.exists(p))
        ):
            if (located := self._locate(option)) and (watcher := self._judge.watcher_of(located)):
                if self._settings.candidates.barred(located):
                    raise NoMatch(
                        f"{located} has a temporary name or is excluded, so it is not judged."
                    )
                return located, watcher
        if linked := next(
            (p for p in paths if os.path.exists(p) and os.path.realpath(p) != p), None
        ):
            name = f"{name}, which leads to {os.path.realpath(linked)},"
        watched = listing(
            [f"{n} ({watcher.root.path})" for n, watcher in self._judge.watchers.items()]
        )
        raise NoMatch(
            f"{name or path} is not in a watched directory. "
            f"This daemon watches {watched or 'nothing'}."
        )

    async def resolve(self, ref: str, reader: str = "") -> Record:
        """The record to serve, with its mirror in place and leased."""
        await self.informed.wait()
        ref = await self.unalias(ref)
        pending = self._tracker.get(ref)
        if pending and pending.is_preexisting and pending not in self._tracker.awake():
            await self._judge.verdict(ref)
        try:
            best = refs.choices(self.catalog, ref)[0]
        except NoMatch as error:
            save = self._members.step_above(ref) or ref
            if writing := refs.select(save, self._tracker.writing()):
                raise NoMatch(
                    f"{ref} has no valid version yet: "
                    f"{writing[-1]} is still being written or checked."
                ) from error
            raise
        if self._catalog.by_version[best.version]:
            self._ledger.leases.grant(best.version, reader)
        if not self.catalog.is_mirrored(best) and (
            own := self._catalog.find(best.name, best.version)
        ):
            await self._judge.rejudge(own)
            if own.is_member:
                await self._members.mirror_again(own.name)
        if not self.catalog.is_mirrored(best):
            await self._ledger.others.ask_to_keep(best)
        for record in refs.choices(self.catalog, ref):
            if self.catalog.is_mirrored(record):
                if self._catalog.is_mirrored(record):
                    self._ledger.leases.grant(record.version, reader)
                return record
        raise CkptdError(
            f"{best.name} is {best.report.status}, but has no mirror, and none can be made now. "
            "The store was full, or the mirror has rotted. The daemon's log says which."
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
