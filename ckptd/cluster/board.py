"""The followers' board in etcd, which all of a cluster's daemons share.

A follower's key is on a lease of its own, which any daemon renews for it. So the key outlasts a
daemon and not the follower, no clocks are compared, and a quiet fleet adds no revisions. The key's
revision is its ticket.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

import aiohttp

from ckptd.cluster.etcd import Entry, Etcd, EtcdError, EtcdSettings
from ckptd.store.board import UNREADABLE, Board, Halt, Seat
from ckptd.system.waiting import Broadcast
from ckptd.types.fleet import HEARTBEAT_SECONDS, SILENT_SECONDS, FollowerStatus
from ckptd.v1.status import Busy

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 4
_ECHO_SECONDS = 3  # for a write to come back through the watch

log = logging.getLogger(__name__)


@dataclass
class _Lease:
    id: str
    renewed_at: float = -SILENT_SECONDS  # by this daemon


class EtcdBoard(Board):
    """Has a watch of its own, below `~fleet/`. Only that watch changes `seats` and `halts`."""

    def __init__(self, settings: EtcdSettings) -> None:
        super().__init__()
        self._settings = replace(settings, prefix=f"{settings.prefix}~fleet/")
        self._etcd: Etcd | None = None
        self._revision = 0
        self._leases: dict[str, _Lease] = {}  # by follower id
        self._heard = Broadcast()
        self._first_try = asyncio.Event()

    async def run(self) -> None:
        pause = _RETRY_SECONDS
        async with aiohttp.ClientSession() as http:
            for url in itertools.cycle(self._settings.urls):
                with contextlib.suppress(EtcdError):  # the cluster's member logs the outage
                    await self._attend(Etcd(self._settings, url, http))
                pause = _RETRY_SECONDS if self._etcd else min(2 * pause, _LONGEST_RETRY_SECONDS)
                self._etcd = None
                self._first_try.set()
                await asyncio.sleep(pause)

    async def _attend(self, etcd: Etcd) -> None:
        await etcd.log_in()
        entries, self._revision = await etcd.everything()
        self.seats, self.halts, self._leases = {}, {}, {}
        self._take(entries)
        self._etcd = etcd
        self._first_try.set()
        async for changes in etcd.changes(self._revision):
            self._take(changes)

    def _take(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._revision = max(self._revision, entry.modified)
            kind, _, key = entry.key.partition("/")
            try:
                if kind == "halts":
                    self.halts.pop(key, None)
                    if entry.value:
                        self.halts[key] = Halt.from_json(json.loads(entry.value))
                elif kind == "followers":
                    self.seats.pop(key, None)
                    self._leases.pop(key, None)
                    if entry.value:
                        content = json.loads(entry.value)
                        lease = _Lease(str(content["lease"]))
                        self.seats[key] = Seat.from_json(content, entry.modified)
                        self._leases[key] = lease
            except UNREADABLE as error:
                log.warning("Ignoring the key ~fleet/%s in etcd: %s.", entry.key, error)
        self._heard.fire()

    async def require_fresh(self) -> None:
        async with self._session():
            pass

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[Etcd]:
        await self._first_try.wait()
        try:
            if self._etcd is None:
                raise EtcdError("it cannot be reached")
            yield self._etcd
        except EtcdError as error:
            raise Busy(f"The daemon keeps its followers in etcd, which failed: {error}.") from None

    async def seat(self, id: str, status: FollowerStatus, serial: int) -> None:
        async with self._session() as etcd:
            old, lease = self.seats.get(id), self._leases.get(id)
            if lease and time.monotonic() > lease.renewed_at + HEARTBEAT_SECONDS / 2:
                await etcd.renew(lease.id)  # if it has run out, the watch is about to say so
                lease.renewed_at = time.monotonic()
            if old and (old.status, old.serial) == (status, serial):
                return
            lease_id = lease.id if lease else await etcd.grant(SILENT_SECONDS)
            value = json.dumps(Seat(status, serial).to_json() | {"lease": lease_id}).encode()
            # The comparison keeps a late call through another daemon from undoing a newer one.
            since = old.ticket if old else 0
            revision = await etcd.write({f"followers/{id}": value}, lease_id, unchanged_since=since)
            if revision is None:
                raise EtcdError("another daemon has just changed this one")
            await self._until(lambda: self._revision >= revision)

    async def unseat(self, id: str) -> None:
        async with self._session() as etcd:
            await etcd.write({f"followers/{id}": None})

    async def set_halt(self, key: str, halt: Halt | None) -> None:
        async with self._session() as etcd:
            value = json.dumps(halt._asdict()).encode() if halt else None
            revision = await etcd.write({f"halts/{key}": value})
            # A delete of what is gone raises no event, so its revision may never be heard of.
            await self._until(
                lambda: self._revision >= (revision or 0) or not (halt or key in self.halts)
            )

    async def _until(self, is_heard: Callable[[], bool]) -> None:
        try:
            async with asyncio.timeout(_ECHO_SECONDS):
                while not is_heard():
                    await self._heard.next.wait()
        except TimeoutError:
            raise EtcdError("it is slow to answer") from None
