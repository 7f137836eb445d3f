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
from ckptd.cluster.etcd import ClockOffset, Entry, Etcd, EtcdError, EtcdFull, EtcdSettings, Span
from ckptd.store.others import Outage
from ckptd.system.waiting import Backoff, Broadcast

LEASE_SECONDS = 10
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 3
_LONGEST_RETRY_WHEN_FULL_SECONDS = 30  # only an operator can end that
_KEYS_A_WRITE = 32
_PROMPT_SECONDS = 1  # no verdict waits longer than this for etcd

log = logging.getLogger(__name__)


class EtcdMember:
    """The only writer of this node's keys in etcd. Event loop only.

    It has the daemon's one connection to etcd. `on_entries` hears of every change to the public
    keys and to this node's inbox. Add to `listeners` before `run`, to watch more.
    """

    def __init__(
        self, settings: EtcdSettings, node: str, on_entries: Callable[[list[Entry]], None]
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.heard = Broadcast()  # at each change of the entries, or of the connection
        self.first_try = asyncio.Event()
        self.clock = ClockOffset()
        self.trouble: Outage | None = None
        self.is_full = self.has_joined = False
        self.listeners = {keys.PUBLIC: on_entries, keys.inbox(node): on_entries}
        self.etcd: Etcd | None = None  # while it is connected
        self._settings, self._node, self._lease = settings, node, ""
        self._revisions: dict[Span, int] = {}  # the last that each watch has told of
        self._unheard_claims: set[str] = set()
        self._wanted: dict[str, bytes] = {}
        self._lasting: dict[str, bytes] = {}  # with no lease
        self._dropped: set[str] = set()  # of those, until they are deleted
        self._dirty: dict[str, None] = {}
        self._wake = asyncio.Event()
        self._is_writing = self._is_retiring = False
        self._unleased: set[str] = set()  # of the wanted keys
        self._renewed_at = self._settled_at = 0.0
        self._failure: EtcdError | None = None

    @property
    def is_witness(self) -> bool:
        """Whether the end of another node's lease is that node's doing, and not etcd's.

        It is, if this node's own lease is sound, and the others have had time to join again.
        """
        is_current = self._settled_at <= time.monotonic() < self._renewed_at + LEASE_SECONDS / 2
        return bool(self.etcd) and is_current and keys.node(self._node) in self.entries

    def want(self, key: str, value: bytes | None, *, outlasts_lease: bool = False) -> None:
        """Set a key that lasts as long as this node does, or else until it retires.

        Keys are written in the order given.
        """
        if outlasts_lease and value:
            if self._is_retiring:
                return
            self._unleased.add(key)
        if self._wanted.get(key) != value:
            self._wanted[key] = value or b""
            if value is None:
                del self._wanted[key]
            self._touch(key)

    def want_for_good(self, key: str, value: bytes) -> None:
        """Set a key that has no lease. It replaces only the value that this node has seen there."""
        self._lasting[key] = value
        self._touch(key)

    def drop_for_good(self, key: str) -> None:
        """Delete a key that has no lease. Any node that still wants it sets it again."""
        self._lasting.pop(key, None)
        self._dropped.add(key)
        self._touch(key)

    def _touch(self, key: str) -> None:
        self._dirty.pop(key, None)
        self._dirty[key] = None
        self._wake.set()

    async def flush(self) -> None:
        """Wait, briefly, until etcd has this node's keys and this node has heard them back."""
        await self.heard.until(
            lambda: not (self.etcd and (self._dirty or self._is_writing)), _PROMPT_SECONDS
        )

    async def claim(self, key: str, *, in_doubt: bool = True) -> bool:
        """Take a key, or return False if another node has it.

        `in_doubt` is the answer if etcd gives none. It is usually best to do the work too.
        """
        if self.etcd is None:
            return in_doubt
        value, known = self._node.encode(), self.entries.get(key)
        if known and known.value != value:
            return False
        if not keys.is_public(key):
            self._unheard_claims.add(key)
        with contextlib.suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(_PROMPT_SECONDS if in_doubt else None):
                since = known.modified if known else 0
                revision = await self.etcd.write({key: value}, self._lease, unchanged_since=since)
                if revision is None:
                    if key not in self._dirty:  # else it is this node's last, yet to be deleted
                        self._unheard_claims.discard(key)
                    return False
                if keys.is_public(key):
                    await self.catch_up(keys.PUBLIC, revision, None)
                return True
        if not in_doubt:
            self.release(key)
        return in_doubt

    def release(self, key: str) -> None:
        self._touch(key)

    async def catch_up(self, span: Span, revision: int, seconds: float | None) -> bool:
        """Wait for at most so long until a span's watch has told of a write, and say if it has."""
        await self.heard.until(lambda: not self.etcd or self._revisions[span] >= revision, seconds)
        return self._revisions[span] >= revision

    def give_up(self, error: EtcdError) -> None:
        """End the connection for an error that another user of it has met."""
        self._failure = error
        self._wake.set()

    def retire(self) -> None:
        """Withdraw the keys that would outlast this node, the public ones first."""
        self._is_retiring = True
        for key in sorted(self._unleased):
            self.want(key, None)

    async def leave(self) -> None:
        """Wait until etcd has none of those keys, for as long as the caller will, and then go."""
        await self.heard.until(lambda: self._unleased.isdisjoint(self.entries), None)
        await self.flush()
        if self.etcd:
            self._wanted.clear()
            with contextlib.suppress(EtcdError):
                await self.etcd.revoke(self._lease)

    async def run(self) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        async with aiohttp.ClientSession() as http:
            for url in itertools.cycle(self._settings.urls):
                started = time.monotonic()
                try:
                    await self._attend(Etcd(self._settings, url, http), url)
                except* EtcdError as group:
                    self._complain(url, group.exceptions[0])
                if self.etcd and time.monotonic() > started + LEASE_SECONDS:
                    backoff.reset()
                self.etcd = None
                self.first_try.set()
                self.heard.fire()
                most = _LONGEST_RETRY_WHEN_FULL_SECONDS if self.is_full else _LONGEST_RETRY_SECONDS
                backoff.longest_seconds = most
                # A pause is for a round of the endpoints, and nodes must not all return at once.
                pause = backoff.failed() / len(self._settings.urls)
                await asyncio.sleep(pause * random.uniform(0.75, 1))

    def _complain(self, url: str, error: BaseException) -> None:
        is_full, why = isinstance(error, EtcdFull), str(error)
        if is_full:
            why += ". Compact and defragment it, then disarm its alarm"
        if self.trouble is None or is_full > self.is_full:
            log.error("Cannot use etcd at %s: %s. Going on alone.", url, why)
        self.is_full |= is_full
        self.trouble = Outage.after(self.trouble, "etcd", f"{url}: {why}")

    async def _attend(self, etcd: Etcd, url: str) -> None:
        await etcd.log_in()
        lease = await etcd.grant(LEASE_SECONDS)  # first, since a full etcd refuses it
        # After an outage, the others may take as long as their longest pause to come back.
        wait = LEASE_SECONDS * bool(self.trouble) + _LONGEST_RETRY_WHEN_FULL_SECONDS * self.is_full
        self._renewed_at = time.monotonic()
        self._settled_at = max(self._settled_at, self._renewed_at + wait)
        self.is_full, self._failure = False, None
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_lease(etcd, lease))
            found = {span: await etcd.everything(span) for span in self.listeners}
            self.etcd, self._lease, self.clock, self.trouble = etcd, lease, etcd.clock, None
            log.info("Joined the cluster through %s.", url)
            for span, (entries, revision) in found.items():
                known = {key for key in self.entries if span.start <= key < span.end}
                gone = [Entry(key, None, 0) for key in known - {entry.key for entry in entries}]
                self._take(span, gone + entries, revision)
                tasks.create_task(self._keep_hearing(etcd, span, revision))
            for key in (*self._wanted, *self._lasting):  # each must move to the new lease
                self._touch(key)
            self.has_joined = True
            self.first_try.set()
            tasks.create_task(self._keep_writing(etcd, lease))

    async def _keep_hearing(self, etcd: Etcd, span: Span, revision: int) -> None:
        async for changes in etcd.changes(revision, span):
            self._take(span, changes, changes[-1].modified)

    def _take(self, span: Span, entries: list[Entry], revision: int) -> None:
        self._revisions[span] = revision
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
        self.listeners[span](entries)
        self.heard.fire()

    async def _keep_lease(self, etcd: Etcd, lease: str) -> NoReturn:
        while True:
            # At any fraction of a second, which `ClockOffset` needs.
            await asyncio.sleep(LEASE_SECONDS / 5 + random.uniform(-0.5, 0.5))
            await etcd.renew(lease)
            self._renewed_at = time.monotonic()

    async def _keep_writing(self, etcd: Etcd, lease: str) -> NoReturn:
        while True:
            await self._wake.wait()
            self._wake.clear()
            if self._failure:
                raise self._failure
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
        self._dropped.difference_update(batch)
        revision = await etcd.write(changes, lease, unleased=self._unleased) if changes else None
        if not any(map(keys.is_public, changes)):
            revision = None
        for key in self._lasting.keys() & batch:
            known = self.entries.get(key)
            if not (known and known.value == self._lasting[key]):
                since = known.modified if known else 0
                written = await etcd.write({key: self._lasting[key]}, unchanged_since=since)
                revision = written or revision
        # Not for long, since a delete of what is gone raises no event.
        await self.catch_up(keys.PUBLIC, revision or 0, _PROMPT_SECONDS)

    def _is_mine(self, key: str) -> bool:
        known = self.entries.get(key)
        is_claimed = key in self._unheard_claims or (known and known.value == self._node.encode())
        return keys.parse(key)[1] == self._node or bool(is_claimed) or key in self._dropped
