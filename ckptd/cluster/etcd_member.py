"""Staying in the cluster: one lease, a copy of etcd's keys, and this node's own keys put right.

Nothing is sent once and then trusted. This node says what its keys should be, and whenever its copy
shows otherwise, they are written again. So an outage, a lapsed lease and a wiped etcd heal alike.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp

from ckptd.cluster import keys
from ckptd.cluster.clock import ClockOffset
from ckptd.cluster.etcd import Entry, Etcd, EtcdError, EtcdFull, EtcdSettings, Span
from ckptd.cluster.trouble import Trouble, noted
from ckptd.system.waiting import Broadcast, until_set

LEASE_SECONDS = 10
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 3
_LONGEST_RETRY_WHEN_FULL_SECONDS = 30  # only an operator can end that
_KEYS_A_WRITE = 32
_PROMPT_SECONDS = 1  # no verdict waits longer than this for etcd

log = logging.getLogger(__name__)


class EtcdMember:
    """The only writer of this node's keys in etcd. Event loop only.

    `on_entries` hears of every change to the public keys and to this node's inbox.
    """

    def __init__(
        self, settings: EtcdSettings, node: str, on_entries: Callable[[list[Entry]], None]
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.heard = Broadcast()  # at each change of the entries, or of the connection
        self.first_try = asyncio.Event()
        self.clock = ClockOffset()
        self.trouble: Trouble | None = None
        self.is_full = self.has_joined = False
        self._settings, self._node, self._on_entries = settings, node, on_entries
        self._session: tuple[Etcd, str] | None = None  # with its lease
        self._revision = 0  # of the public keys
        self._unheard_claims: set[str] = set()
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

    async def claim(self, key: str, *, in_doubt: bool = True) -> bool:
        """False if another node has the key. In doubt, it is usually best to do the work too."""
        if self._session is None:
            return in_doubt
        etcd, lease = self._session
        value, known = self._node.encode(), self.entries.get(key)
        if known and known.value != value:
            return False
        if not keys.is_public(key):
            self._unheard_claims.add(key)
        with contextlib.suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(_PROMPT_SECONDS if in_doubt else None):
                since = known.modified if known else 0
                revision = await etcd.write({key: value}, lease, unchanged_since=since)
                if revision is None:
                    if key not in self._dirty:  # else it is this node's last, yet to be deleted
                        self._unheard_claims.discard(key)
                    return False
                if keys.is_public(key):
                    await self._catch_up(revision)
                return True
        if not in_doubt:
            self.release(key)
        return in_doubt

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
        pause = 0.0
        async with aiohttp.ClientSession() as http:
            for url in itertools.cycle(self._settings.urls):
                started = time.monotonic()
                try:
                    await self._attend(Etcd(self._settings, url, http), url)
                except* EtcdError as group:
                    self._complain(url, group.exceptions[0])
                if self._session and time.monotonic() > started + LEASE_SECONDS:
                    pause = 0
                self._session = None
                self.first_try.set()
                self.heard.fire()
                most = _LONGEST_RETRY_WHEN_FULL_SECONDS if self.is_full else _LONGEST_RETRY_SECONDS
                pause = min(2 * pause or _FIRST_RETRY_SECONDS, most)
                # A pause is for a round of the endpoints, and nodes must not all return at once.
                await asyncio.sleep(pause / len(self._settings.urls) * random.uniform(0.75, 1))

    def _complain(self, url: str, error: BaseException) -> None:
        is_full, why = isinstance(error, EtcdFull), str(error)
        if is_full:
            why += ". Compact and defragment it, then disarm its alarm"
        if self.trouble is None or is_full > self.is_full:
            log.error("Cannot use etcd at %s: %s. Going on alone.", url, why)
        self.is_full |= is_full
        self.trouble = noted(self.trouble, "etcd", f"{url}: {why}")

    async def _attend(self, etcd: Etcd, url: str) -> None:
        await etcd.log_in()
        lease = await etcd.grant(LEASE_SECONDS)  # first, since a full etcd refuses it
        self.is_full = False
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_lease(etcd, lease))
            entries, self._revision = await etcd.everything(keys.PUBLIC)
            mail, mail_revision = await etcd.everything(inbox := keys.inbox(self._node))
            self._session, self.clock, self.trouble = (etcd, lease), etcd.clock, None
            log.info("Joined the cluster through %s.", url)
            gone = self.entries.keys() - {entry.key for entry in (*entries, *mail)}
            self._take([*(Entry(key, None, 0, 0) for key in gone), *entries, *mail])
            for key in (*self._wanted, *self._lasting):  # each must move to the new lease
                self._touch(key)
            self.has_joined = True
            self.first_try.set()
            tasks.create_task(self._keep_writing(etcd, lease))
            tasks.create_task(self._keep_hearing(etcd, keys.PUBLIC, self._revision))
            tasks.create_task(self._keep_hearing(etcd, inbox, mail_revision))

    async def _keep_hearing(self, etcd: Etcd, span: Span, revision: int) -> None:
        async for changes in etcd.changes(revision, span):
            if span == keys.PUBLIC:
                self._revision = changes[-1].modified
            self._take(changes)

    def _take(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.entries[entry.key] = entry
            if entry.value is None:
                del self.entries[entry.key]
            is_mine = keys.parse(entry.key)[1] == self._node
            if (is_mine and entry.value != self._wanted.get(entry.key)) or (
                entry.value is None and entry.key in self._lasting
            ):
                self._touch(entry.key)
            if entry.key == keys.node(self._node) and entry.value is None:
                for key in self._wanted:  # what it has sent to others has surely gone too
                    self._touch(key)
        self._on_entries(entries)
        self.heard.fire()

    async def _keep_lease(self, etcd: Etcd, lease: str) -> NoReturn:
        while True:
            # At any fraction of a second, which `ClockOffset` needs.
            await asyncio.sleep(LEASE_SECONDS / 5 + random.uniform(-0.5, 0.5))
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
        batch = list(itertools.islice(self._dirty, _KEYS_A_WRITE))
        for key in batch:
            del self._dirty[key]
        changes = {
            key: self._wanted.get(key)
            for key in batch
            if key in self._wanted or (key not in self._lasting and self._is_mine(key))
        }
        self._unheard_claims.difference_update(batch)
        revision = await etcd.write(changes, lease) if changes else None
        if not any(map(keys.is_public, changes)):
            revision = None
        for key in self._lasting.keys() & batch:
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
        is_claimed = key in self._unheard_claims or (known and known.value == self._node.encode())
        return keys.parse(key)[1] == self._node or bool(is_claimed)
