"""The daemon's side of the status page, with its own trouble in words."""

import asyncio
import contextlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from cachetools import LRUCache

from ckptd.daemon.sources import Sources
from ckptd.daemon.wiring import Parts
from ckptd.judge.pending import Pending
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.server.page import tensors
from ckptd.server.page.addresses import Addresses
from ckptd.server.page.source import Original, Trouble
from ckptd.store.record import Fate, Record
from ckptd.store.runs import summary, unmirrored
from ckptd.store.space import Usage
from ckptd.system.process import WorkerFailed
from ckptd.system.waiting import SingleFlight
from ckptd.types.fleet import FollowerStatus
from ckptd.types.manifest import MirrorFile
from ckptd.types.run import DISK_LOW, Run
from ckptd.types.text import human_size, listing, plural
from ckptd.workers.examiner import Examiner
from ckptd.workers.pool import AFTER_EVERY_VERDICT

_FRESH_SECONDS = 1  # for which all tabs share one look, since it goes through every old save
_ORIGINALS_KEPT = 4
_PATIENCE_SECONDS = 0.3  # after which a view comes without them, and is completed later
_LONG_BACKLOG = 10
_MOST_HAZARDS = 10
_SIGNATURE = re.compile(r"\?\S*")  # the query of a signed URL is a secret
_MAKE_ROOM = "Free some of its disk, or see `ckptd du` and `ckptd forget`."


class PageSource:
    """Owns its last look at the parts, and writes none of them. Event loop only."""

    def __init__(self, parts: Parts, ready: asyncio.Event) -> None:
        self._parts, self._ready = parts, ready
        self.catalog, self.ledger, self.history = parts.queries.catalog, parts.ledger, parts.history
        # Its own thread, so that no view keeps retention waiting.
        sources = Sources(parts.settings.roots, parts.settings.judging.candidates)
        self._originals = Originals(sources, parts.examiner)
        self._troubles: list[Trouble] = []
        self._endangered: list[Run] = []
        self._writing: dict[str, Pending] = {}
        self._older: dict[str, list[str]] = {}
        self._looked_at = -math.inf

    def listening(self, grpc: str, http: str) -> None:
        """Take the daemon's addresses. The system may choose the ports, so this comes late."""
        settings = self._parts.settings
        files = settings.access.files
        self.addresses = Addresses(grpc, http, settings.advertise, settings.external_url, files)

    def usage(self) -> Usage:
        return self._parts.space.usage()

    def followers(self) -> list[FollowerStatus]:
        return self._parts.fleet.followers()

    def writing(self) -> dict[str, list[str]]:
        self._look()
        by_run = defaultdict(list)
        for name, pending in self._writing.items():
            if self._parts.tracker.get(name):
                by_run[pending.checkpoint.run].append(name)
        return by_run

    def older(self) -> dict[str, list[str]]:
        self._look()
        return self._older

    def path_of(self, record: Record) -> str | None:
        watcher = self._parts.judge.watcher_of(record.name)
        own = self.ledger.catalog.find(record.name, record.version)
        is_here = own and own.source is Fate.PRESENT
        return watcher.root.path_of(record.name) if watcher and is_here else None

    async def original(self, record: Record) -> Original:
        return await self._originals.of(record) if self.path_of(record) else Original()

    def troubles(self) -> list[Trouble]:
        self._look()
        return self._troubles

    def endangered(self) -> list[Run]:
        self._look()
        return self._endangered

    def _look(self) -> None:
        if (now := time.monotonic()) > self._looked_at + _FRESH_SECONDS:
            self._looked_at, self._writing = now, self._parts.tracker.writing()
            self._endangered, self._older = self._find_endangered(), self._find_older()
            self._troubles = [*self._of_hazards(), *self._of_the_store(), *self._of_mirrors()]
            self._troubles += [*self._of_services(), *self._of_watching()]

    def _find_older(self) -> dict[str, list[str]]:
        by_run: dict[str, list[str]] = {}
        old = (each for each in self._parts.tracker.unjudged() if each.is_preexisting)
        for each in sorted(old, key=lambda each: each.rank or (), reverse=True):
            name = each.checkpoint.name
            if not (name in self._writing or self.catalog.by_name[name]):
                by_run.setdefault(each.checkpoint.run, []).append(name)
        return by_run

    def _find_endangered(self) -> list[Run]:
        parts, catalog = self._parts, self.catalog
        left = parts.absences.runs_in("") if parts.absences else []
        names = {*parts.headroom.hazards, *(run.name for run in left)}
        known = [summary(catalog, n, records) for n in names if (records := catalog.by_run[n])]
        return parts.overview.with_hazards(known)

    def _of_hazards(self) -> Iterator[Trouble]:
        hazards = list(dict.fromkeys(each for run in self._endangered for each in run.hazards))
        for each in hazards[:_MOST_HAZARDS]:
            title = "A disk is nearly full" if each.code == DISK_LOW else "A node is gone"
            yield Trouble(title, each.message, each.hint, each.since)
        if more := hazards[_MOST_HAZARDS:]:
            yield Trouble(f"{len(more):,} more such alarms", "", "`ckptd status` lists them all.")

    def _of_the_store(self) -> Iterator[Trouble]:
        parts, ledger, usage = self._parts, self.ledger, self.usage()
        lacking, lacking_next, words, next_bytes = 0, 0, "", parts.space.next_mirror_bytes()
        with contextlib.suppress(OSError):
            lacking, words = parts.space.shortfall(1)
            lacking_next, next_words = parts.space.shortfall(next_bytes)
        record, why = parts.verdicts.unmirrored or (None, "")
        if usage.free_bytes is None or usage.disk_bytes is None:
            yield Trouble(
                "The store does not answer", f"It is {ledger.disk.path}.", "Check its mount."
            )
        elif lacking > 0:
            yield Trouble("The store is full", f"Saves get no mirror: {words}.", _MAKE_ROOM)
        elif record and record in ledger.catalog and not ledger.catalog.is_mirrored(record):
            detail = f"{record.name} has none: {why}."
            yield Trouble("The store takes no mirror", detail, _MAKE_ROOM, record.report.saved_at)
        elif lacking_next > 0:
            detail = f"Another mirror of {human_size(next_bytes)} does not fit: {next_words}."
            yield Trouble("The store is nearly full", detail, _MAKE_ROOM)
        if excess := ledger.excess_bytes():
            detail = f"What it must keep passes --max-store-size by {human_size(excess)}."
            yield Trouble("The store is over its cap", detail, "`ckptd du` says why each is kept.")
        if damaged := ledger.damaged_marks:
            detail = (
                f"No older mirror goes while this lasts: {listing(list(map(str, damaged)), 3)}."
            )
            remedy = "Delete the file, and give the tag or the rejection again."
            yield Trouble("A tag or rejection cannot be read", detail, remedy)

    def _of_mirrors(self) -> Iterator[Trouble]:
        catalog = self.catalog
        bare = sorted(name for run in catalog.by_run for name in unmirrored(catalog, run))
        if not bare:
            return
        are_runs = all(catalog.by_run[name] for name in bare)
        count = plural(len(bare), "run") if are_runs else f"{len(bare):,} series"
        detail = f"The store holds no good save of {listing(bare, 4)}."
        remedy = _MAKE_ROOM
        if (cap := self.ledger.policy.most_bytes) is not None:
            detail += f" The store is capped at {human_size(cap)}."
            remedy = "Raise `--max-store-size`, or see `ckptd du` and `ckptd forget`."
        yield Trouble(f"{count} {'have' if bare[1:] else 'has'} no mirror", detail, remedy)

    def _of_services(self) -> Iterator[Trouble]:
        webhook = self._parts.webhook
        for service, reason, since in self.ledger.others.troubles():
            detail = _SIGNATURE.sub("", reason).rstrip(".") + "."
            if service == "etcd":
                remedy = "Verdicts go on here. Other nodes' saves and tags may be out of date."
                yield Trouble("etcd is failing", detail, remedy, since)
            else:
                remedy = "New saves have no copy there. Uploads are tried again."
                yield Trouble(f"The object store {service} is failing", detail, remedy, since)
        if webhook and webhook.failure and webhook.due:
            detail = f"{plural(len(webhook.due), 'post')} cannot be delivered ({webhook.failure})."
            remedy = "Alarms reach nobody by that way. Posts are tried again."
            yield Trouble("The webhook is failing", detail, remedy, webhook.due[0]["time"])

    def _of_watching(self) -> Iterator[Trouble]:
        if not self._ready.is_set():
            yield Trouble("The daemon is starting", "It has not seen every save yet.", "")
        for name, watcher in self._parts.judge.watchers.items():
            if blind_spots := watcher.lookout.blind_spots:
                detail = f"Cannot list {listing(blind_spots, 2)}."
                yield Trouble(f"Saves in {name} may go unseen", detail, "Check the path.")
        due = sum(self._parts.tracker.due_at(p) <= self._looked_at for p in self._writing.values())
        if due > _LONG_BACKLOG:
            yield Trouble("Verdicts are behind", f"{due:,} saves are waiting for theirs.", "")


class Originals:
    """What the page shows of a save that has no mirror, from the trainer's own files.

    It lists them in a worker, and caches the last few. Event loop only.
    """

    def __init__(self, sources: Sources, examiner: Examiner) -> None:
        self._sources, self._examiner = sources, examiner
        self._kept: LRUCache[str, Original] = LRUCache(_ORIGINALS_KEPT)
        self._reading, self._turn = SingleFlight(), asyncio.Lock()  # views never hold every worker

    async def of(self, record: Record) -> Original:
        """Return what is known of the save's files after a short wait. The reading goes on."""
        key = record.stamp.identity
        if (kept := self._kept.get(key)) is None or kept.is_being_read or not kept.files:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._reading.run(key, lambda: self._read(key, record))
        return self._kept.get(key, Original(is_being_read=True))

    async def _read(self, key: str, record: Record) -> None:
        if (found := await self._sources.find(record)) is None:
            self._kept[key] = Original()
            return
        files = [MirrorFile(file.path, file.stamp.size_bytes) for file in found.members]
        self._kept[key] = Original(files, is_being_read=True)
        contents = None
        try:
            contents = await self._contents(found, files)
        finally:
            self._kept[key] = Original(files, contents)

    async def _contents(self, save: Checkpoint, files: list[MirrorFile]) -> tensors.Contents | None:
        examiner, contents = self._examiner, None
        job = "list_tensors", save, examiner.rate, partial(tensors.joined, files)
        async with self._turn, examiner.pool.turn(AFTER_EVERY_VERDICT) as worker:
            with contextlib.suppress(WorkerFailed):
                contents = await examiner.run(worker, save.stamp.size_bytes, *job)
        return contents if contents and contents.tensors else None
