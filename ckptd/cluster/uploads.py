"""Keeping the object store in step: what is due there, what may go, and what others have put.

Each series uploads in a task of its own, and the marks and the index have another, so that nothing
waits behind a slow upload but the later saves of its series.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from ckptd.cluster.bucket import Bucket, key_of
from ckptd.cluster.holdings import REMOTE, Holding, Holdings
from ckptd.cluster.spread import Spread
from ckptd.cluster.trouble import Trouble, noted
from ckptd.store import pieces, retention
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Record
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import CkptdError, NoMatch, reason

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30
_SWEEP_SECONDS = 6 * 3600
_NEWS_SECONDS = 5  # for word of a verdict to come through etcd
_MOST_AT_ONCE = 8  # each holds a thread, and a few parts in memory
_SPARE_MIRRORS = 2  # beyond --keep-last, that a series keeps only for their uploads

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Uploads:
    """Owns the uploads that are due, and a copy of the object store's index. Event loop only."""

    bucket: Bucket
    _keep_last: int
    _ledger: Ledger
    _holdings: Holdings
    _spread: Spread
    _on_change: Callable[[set[str]], None]
    _is_paused: Callable[[], bool]

    def __post_init__(self) -> None:
        self.first_try = asyncio.Event()
        self.has_read_index = False
        self.due: dict[str, dict[str, tuple[Record, float]]] = {}  # by series and key; since when
        self._index: dict[str, Holding | Mark | None] = {}
        self._troubles: dict[str | None, Trouble] = {}  # by series; None for the index
        self._senders: set[str] = set()  # the series that have a task
        self._sending: dict[str, str] = {}  # the key of the upload under way, by series
        self._behind_since: dict[str, tuple[int, float]] = {}  # by series; with its newest there
        self._untidy: set[str] = set()
        self._damaged: set[str] = set()  # versions
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)
        self._indexing = asyncio.Lock()
        self._wake = asyncio.Event()
        self._hurried = Broadcast()
        self._longest_retry_seconds: float = _LONGEST_RETRY_SECONDS

    @property
    def trouble(self) -> Trouble | None:
        return min(self._troubles.values(), key=lambda each: each.since, default=None)

    def awaits(self, version: str) -> bool:
        records = self._ledger.catalog.by_version[version]
        return any(key_of(record) in self.due.get(record.series, ()) for record in records)

    def lag_seconds(self) -> float:
        """A save that was skipped counts until a later one is there."""
        since = [at for each in self.due.values() for _, at in each.values()]
        since += [at for _, at in self._behind_since.values()]
        return time.time() - min(since) if since else 0

    def unsent_marks(self) -> list[Mark]:
        there = {item for item in self._index.values() if isinstance(item, Mark)}
        return [mark for mark in self._ledger.catalog.marks.values() if mark not in there]

    def wake(self, *, hurry: bool = False) -> None:
        if hurry:
            self._longest_retry_seconds = 1
            self._hurried.fire()
        self._wake.set()

    def _there(self, series: str) -> dict[str, int]:
        """The moment that each one's manifest states, by key."""
        remote = (h.record for h in self._holdings.in_series(series) if h.node == REMOTE)
        return dict(sorted((key_of(record), record.rank.moment_ns) for record in remote))

    def _kept(self, series: str, keys: set[str]) -> list[Record]:
        """What the object store would keep, if it held these."""
        records = [r for r in self._holdings.catalog.by_series[series] if key_of(r) in keys]
        rule = replace(self._ledger.policy.rule_for(series), keep_last=self._keep_last)
        worths = retention.worths(records, rule)
        return [record for record in records if record.version in worths]

    def _candidates(self, series: str) -> set[str]:
        """The mirrors here, but for those that later saves have superseded before their turn."""
        local, sending = self._ledger.catalog, self._sending.get(series)
        here = [r for r in local.by_series[series] if r.is_good and local.is_mirrored(r)]
        here = [
            r
            for r in here
            if local.mirror_bytes[r.version] or r.version not in self._holdings.broken
        ]
        rule = self._ledger.policy.rule_for(series)
        room = rule.keep_last + _SPARE_MIRRORS - (sending is not None)
        waiting = [record for record in here if key_of(record) != sending]
        worths = retention.worths(waiting, replace(rule, keep_last=room))
        return {key_of(r) for r in here if r.version in worths or key_of(r) == sending}

    def consider(self, series: str) -> None:
        there, before, now = self._there(series), self.due.pop(series, {}), time.time()
        here = self._candidates(series)
        due = {
            key: (record, before[key][1] if key in before else now)
            for record in self._kept(series, here | there.keys())
            # The same bytes may have been saved again, after others.
            if (key := key_of(record)) in here and there.get(key, -1) < record.rank.moment_ns
        }
        if (key := self._sending.get(series, "")) in before and key in here:
            due.setdefault(key, before[key])
        behind, newest_ns = self._behind_since.pop(series, None), max(there.values(), default=0)
        if due:
            self.due[series] = due
            is_stuck = behind and behind[0] == newest_ns
            self._behind_since[series] = behind if behind and is_stuck else (newest_ns, now)
        if due.keys() - before.keys():
            self._wake.set()
        if before.keys() - due.keys():
            self._ledger.review(series)

    def disown(self, version: str) -> None:
        """Its copy there is damaged, so it is not offered, and is not built on."""
        self._damaged.add(version)
        for path, item in list(self._index.items()):
            if isinstance(item, Holding) and item.record.version == version:
                self._index[path] = None
                self._on_change(self._holdings.hear(path, None))

    async def run(
        self,
        interval_seconds: float,
        is_my_turn: Callable[[Record, float], bool],
        mend: Callable[[str, str], Awaitable[None]],
        on_failure: Callable[[], None],
    ) -> None:
        def next_of(series: str) -> Record | None:
            mine = (r for r, at in self.due.get(series, {}).values() if is_my_turn(r, at))
            return max(mine, key=lambda record: record.rank, default=None)

        async def keep_sending(series: str) -> None:
            pause = 0.0
            while next_of(series):
                try:
                    async with self._turns:
                        if record := next_of(series):
                            await self._send(record, mend)
                    pause = 0
                    self._troubles.pop(series, None)
                except (CkptdError, OSError) as error:
                    pause = self._after_failure(series, error, pause)
                    on_failure()
                    await until_set(self._hurried.next, pause)
            self._troubles.pop(series, None)
            self._senders.remove(series)

        pause, swept_at = 0.0, 0.0
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                try:
                    await self._read_index()
                    self.first_try.set()
                    for series in filter(next_of, self.due.keys() - self._senders):
                        self._senders.add(series)
                        tasks.create_task(keep_sending(series))
                    for mark in self.unsent_marks():
                        await asyncio.to_thread(self.bucket.put_mark, mark)
                        self._wake.set()
                    await self._retain()
                    if time.time() > swept_at + _SWEEP_SECONDS and not self._sending:
                        async with self._indexing:  # an upload may take up an abandoned one
                            await asyncio.to_thread(self.bucket.sweep, dict(self._index))
                        swept_at = time.time()
                    pause = 0
                    self._troubles.pop(None, None)
                except (CkptdError, OSError) as error:
                    pause = self._after_failure(None, error, pause)
                    on_failure()
                    self.first_try.set()
                await until_set(self._wake, pause or interval_seconds)

    def _after_failure(self, series: str | None, error: Exception, pause: float) -> float:
        """Returns the next pause."""
        why = reason(error).rstrip(".")
        pause = min(2 * pause or _FIRST_RETRY_SECONDS, self._longest_retry_seconds)
        log.error("%s. Trying again in %g s.", why, pause)
        self._troubles[series] = noted(self._troubles.get(series), self.bucket.url, why)
        return pause

    async def _read_index(self) -> None:
        await asyncio.to_thread(self.bucket.is_ckptds)
        async with self._indexing:  # or a listing from before an upload's end would undo it
            before = self._index
            now = await asyncio.to_thread(self.bucket.index, dict(before))
            for path in now.keys() - before.keys():  # first, so nothing rejected is ever served
                if isinstance(mark := now[path], Mark):
                    await self._ledger.set_mark(mark, must_be_stored=False)
            self._index, touched = now, set()
            for path in now.keys() ^ before.keys():
                item = now.get(path)
                touched |= self._holdings.hear(path, item if isinstance(item, Holding) else None)
            self._on_change(touched)
            self.has_read_index = True

    async def _send(self, record: Record, mend: Callable[[str, str], Awaitable[None]]) -> None:
        series = record.series
        try:
            async with self._indexing:  # not while its objects may be being removed
                self._sending[series] = key_of(record)
            mirror = await asyncio.to_thread(Mirror, self._ledger.disk.mirror(record.version))
            if record.version in self._damaged:  # or an object of the right size would be kept
                await asyncio.to_thread(self.bucket.remove, record)
                self._damaged.discard(record.version)
            if self._spread.is_spread(record.version):
                await asyncio.to_thread(self.bucket.begin, record, mirror)
                await self._have_holders_send(record)
                mirror = await self._spread.mirror(record.version)
            path, holding = await asyncio.to_thread(self.bucket.upload, record, mirror)
            log.info("%s@%s is in %s.", record.name, record.version[:12], self.bucket.url)
            async with self._indexing:
                self._index[path] = holding
                self._holdings.hear(path, holding)
            self._untidy.add(series)
            self._wake.set()
        except Rotten as rot:
            await mend(record.version, str(rot))
        finally:
            self._sending.pop(series, None)
            self._on_change({series})

    async def _have_holders_send(self, whole: Record) -> None:
        """Each node sends its own piece. What one does not, this node passes on afterwards."""
        sources = {source.version: source for source in self._spread.sources(whole).values()}
        paths: dict[str, list[str]] = defaultdict(list)
        for path, remote in (await self._spread.tree(whole.version)).files.items():
            if piece := next((s.version for s in remote.sources if s.version in sources), None):
                paths[piece].append(path)

        async def ask(piece: str) -> None:
            with contextlib.suppress(CkptdError):
                order = [self.bucket.url, whole.name, whole.version, piece, paths[piece]]
                await self._spread.ask(sources[piece].addresses, "Upload", order)

        await asyncio.gather(*map(ask, paths))

    async def send_piece(self, order: Any) -> bytes:
        """What `_have_holders_send` asks. A node sends only what it knows to be of a valid save."""
        url, name, version, piece, paths = order
        local = self._ledger.catalog
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NEWS_SECONDS):
                while not local.find(name, version):
                    await self._ledger.published.next.wait()
        whole = local.find(name, version)
        is_held = (
            whole and whole.is_good and piece in {r.version for r in pieces.held(local, whole)}
        )
        if not (whole and is_held and url == self.bucket.url):
            raise NoMatch("This node has no such share, or has another object store.")
        try:
            mirror = await asyncio.to_thread(Mirror, self._ledger.disk.mirror(piece))
            await asyncio.to_thread(self.bucket.upload_files, whole, mirror, set(paths))
        except (Rotten, OSError) as error:
            raise NoMatch(f"This node cannot send its share: {reason(error)}.") from None
        log.info("A share of %s@%s is in %s.", name, version[:12], url)
        return b""

    async def _retain(self) -> None:
        """Only the node that has just added to a series removes from it."""
        untidy = set() if self._is_paused() else set(self._untidy)
        if untidy:
            await self._read_index()  # another node may have tagged one meanwhile
        for series in untidy:
            async with self._indexing:
                kept = {key_of(record) for record in self._kept(series, set(self._there(series)))}
                kept.add(self._sending.get(series, ""))
                for holding in self._holdings.in_series(series):
                    if holding.node == REMOTE and key_of(holding.record) not in kept:
                        await asyncio.to_thread(self.bucket.remove, holding.record)
                        self._wake.set()
                self._untidy.remove(series)
