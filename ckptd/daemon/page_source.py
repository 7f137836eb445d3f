"""The daemon's side of the status page, with its own trouble in words."""

import asyncio
import contextlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator

from ckptd.daemon.originals import Originals
from ckptd.daemon.sources import Sources
from ckptd.daemon.wiring import Parts
from ckptd.judge.pending import Pending
from ckptd.server.page.addresses import Addresses
from ckptd.server.page.source import Original, Trouble
from ckptd.store.record import Fate, Record
from ckptd.store.space import Usage
from ckptd.types.fleet import FollowerStatus
from ckptd.types.node import Node
from ckptd.types.text import human_size, listing, plural

_FRESH_SECONDS = 1  # for which all tabs share one look, since it goes through every old save
_LITTLE_FREE = 0.05
_LONG_BACKLOG = 10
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
        self._writing: dict[str, Pending] = {}
        self._looked_at = -math.inf

    def listening(self, grpc: str, http: str) -> None:
        """The system may choose the ports, so they are known only once they are open."""
        settings = self._parts.settings
        files = settings.access.files
        self.addresses = Addresses(grpc, http, settings.advertise, settings.external_url, files)

    def usage(self) -> Usage:
        return self._parts.space.usage()

    def nodes(self) -> list[Node]:
        return self._parts.cluster.nodes() if self._parts.cluster else []

    def followers(self) -> list[FollowerStatus]:
        return self._parts.fleet.followers()

    def writing(self) -> dict[str, list[str]]:
        self._look()
        by_run = defaultdict(list)
        for name, pending in self._writing.items():
            if self._parts.tracker.get(name):
                by_run[pending.checkpoint.run].append(name)
        return by_run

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

    def _look(self) -> None:
        if (now := time.monotonic()) > self._looked_at + _FRESH_SECONDS:
            self._looked_at, self._writing = now, self._parts.tracker.writing()
            self._troubles = [*self._of_the_store(), *self._of_services(), *self._of_watching()]

    def _of_the_store(self) -> Iterator[Trouble]:
        parts, ledger, usage = self._parts, self.ledger, self.usage()
        lacking, words = 0, ""
        with contextlib.suppress(OSError):
            lacking, words = parts.space.shortfall(0)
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
        elif usage.free_bytes < _LITTLE_FREE * usage.disk_bytes:
            detail = f"Its disk has {human_size(usage.free_bytes)} free."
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

    def _of_services(self) -> Iterator[Trouble]:
        cluster, webhook = self._parts.cluster, self._parts.webhook
        for service, reason, since in cluster.troubles() if cluster else ():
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
