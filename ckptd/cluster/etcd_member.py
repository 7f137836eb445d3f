"""Staying in the cluster: one lease, a copy of etcd's keys, and this node's own keys put right.

Nothing is sent once and then trusted. This node says what its keys should be, and whenever its copy
shows otherwise, they are written again. So an outage, a lapsed lease and a wiped etcd heal alike.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import NoReturn

import aiohttp

from ckptd.cluster.etcd import Entry, Etcd, EtcdError, EtcdSettings
from ckptd.system.waiting import Broadcast, until_set

LEASE_SECONDS = 10
_RETRY_SECONDS = 0.5
_KEYS_A_WRITE = 32
_PROMPT_SECONDS = 1  # no verdict waits longer than this for etcd

log = logging.getLogger(__name__)


class EtcdMember:
    """The only writer of this node's keys in etcd. Event loop only.

    `on_entries` hears of every change, this node's own among them.
    """

    def __init__(
        self, settings: EtcdSettings, node: str, on_entries: Callable[[list[Entry]], None]
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.heard = Broadcast()  # at each change of the entries, or of the connection
        self.first_try = asyncio.Event()
        self.skew_seconds = 0.0
        self._settings, self._node, self._on_entries = settings, node, on_entries
        self._session: tuple[Etcd, str] | None = None  # with its lease
        self._revision = 0
        self._wanted: dict[str, bytes] = {}
        self._lasting: dict[str, bytes] = {}  # with no lease
        self._dirty: dict[str, None] = {}
        self._wake = asyncio.Event()
        self._is_writing = False

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    def want(self, key: str, value: bytes | None) -> None:
        """A key that lasts as long as this node does. Keys are written in the order given."""
        if self._wanted.get(key) != value:
            self._wanted[key] = value or b""
            if value is None:
                del self._wanted[key]
            self._touch(key)

    def want_for_good(self, key: str, value: bytes) -> None:
        """It replaces only the value that this node has seen there."""
        self._lasting[key] = value
        self._touch(key)

    def _touch(self, key: str) -> None:
        self._dirty.pop(key, None)
        self._dirty[key] = None
        self._wake.set()

    async def flush(self) -> None:
        """Wait, briefly, until etcd has this node's keys and this node has heard them back."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROMPT_SECONDS):
                while self.is_connected and (self._dirty or self._is_writing):
                    await self.heard.next.wait()

    async def claim(self, key: str) -> bool:
        """False if another node has the key. When in doubt, this node does the work too."""
        if self._session is None:
            return True
        etcd, lease = self._session
        value, known = self._node.encode(), self.entries.get(key)
        if known and known.value != value:
            return False
        with contextlib.suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(_PROMPT_SECONDS):
                since = known.modified if known else 0
                if (
                    revision := await etcd.write({key: value}, lease, unchanged_since=since)
                ) is None:
                    return False
                await self._catch_up(revision)
        return True

    def release(self, key: str) -> None:
        self._touch(key)

    async def _catch_up(self, revision: int) -> None:
        while self.is_connected and self._revision < revision:
            await self.heard.next.wait()

    async def leave(self) -> None:
        if session := self._session:
            self._wanted.clear()
            with contextlib.suppress(EtcdError):
                await session[0].revoke(session[1])

    async def run(self) -> None:
        complaint = None
        async with aiohttp.ClientSession() as http:
            for url in itertools.cycle(self._settings.urls):
                try:
                    await self._attend(Etcd(self._settings, url, http), url)
                except* EtcdError as group:
                    if self._session or complaint is None:
                        complaint = group.exceptions[0]
                        log.error("Cannot use etcd at %s: %s. Going on alone.", url, complaint)
                self._session = None
                self.first_try.set()
                self.heard.fire()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _attend(self, etcd: Etcd, url: str) -> None:
        await etcd.log_in()
        entries, self._revision = await etcd.everything()
        self._session = etcd, await etcd.grant(LEASE_SECONDS)
        log.info("Joined the cluster through %s.", url)
        gone = self.entries.keys() - {entry.key for entry in entries}
        self._take([*(Entry(key, None, 0, 0) for key in gone), *entries])
        for key in (*self._wanted, *self._lasting):  # each must move to the new lease
            self._touch(key)
        self.first_try.set()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_writing(*self._session))
            tasks.create_task(self._keep_lease(*self._session))
            async for changes in etcd.changes(self._revision):
                self._revision = max([self._revision, *(entry.modified for entry in changes)])
                self._take(changes)

    def _take(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.entries[entry.key] = entry
            if entry.value is None:
                del self.entries[entry.key]
            is_mine = entry.key.split("/")[1:2] == [self._node]
            if (is_mine and entry.value != self._wanted.get(entry.key)) or (
                entry.value is None and entry.key in self._lasting
            ):
                self._touch(entry.key)
        self._on_entries(entries)
        self.heard.fire()

    async def _keep_lease(self, etcd: Etcd, lease: str) -> NoReturn:
        while True:
            self.skew_seconds = etcd.skew_seconds
            await asyncio.sleep(LEASE_SECONDS / 5)
            await etcd.renew(lease)

    async def _keep_writing(self, etcd: Etcd, lease: str) -> NoReturn:
        while True:
            await until_set(self._wake, None)
            self._wake.clear()
            self._is_writing = True
            try:
                while self._dirty:
                    await self._write_some(etcd, lease)
            finally:
                self._is_writing = False
                self.heard.fire()

    async def _write_some(self, etcd: Etcd, lease: str) -> None:
        keys = list(itertools.islice(self._dirty, _KEYS_A_WRITE))
        for key in keys:
            del self._dirty[key]
        changes = {
            key: self._wanted.get(key)
            for key in keys
            if key in self._wanted or (key not in self._lasting and self._is_mine(key))
        }
        revision = await etcd.write(changes, lease) if changes else None
        for key in self._lasting.keys() & keys:
            known = self.entries.get(key)
            if not (known and known.value == self._lasting[key]):
                since = known.modified if known else 0
                written = await etcd.write({key: self._lasting[key]}, unchanged_since=since)
                revision = written or revision
        with contextlib.suppress(TimeoutError):  # a delete of what is gone raises no event
            async with asyncio.timeout(_PROMPT_SECONDS):
                await self._catch_up(revision or 0)

    def _is_mine(self, key: str) -> bool:
        known = self.entries.get(key)
        return key.split("/")[1:2] == [self._node] or bool(
            known and known.value == self._node.encode()
        )
