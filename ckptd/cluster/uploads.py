"""Keeping the object store in step: what is due there, what may go, and what others have put.

Each series uploads in a task of its own, and the marks and the index have another, so that nothing
waits behind a slow upload but the later saves of its series.

Nothing is read, written or removed under a watched directory's name before that is known not to be
another directory's.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

from ckptd.cluster.bucket import Bucket, key_of
from ckptd.cluster.holdings import REMOTE, Holding, Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.roster import Roster
from ckptd.cluster.settings import ClusterSettings
from ckptd.cluster.spread import Spread
from ckptd.store import retention
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.others import Outage
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Record
from ckptd.system.waiting import Backoff, Broadcast, until_set
from ckptd.types.errors import CkptdError, reason
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30
_SWEEP_SECONDS = 6 * 3600
_MOST_AT_ONCE = 8  # each holds a thread, and a few parts in memory
_SPARE_MIRRORS = 2  # beyond --keep-last, that a series keeps only for their uploads

_Index = dict[str, Holding | Mark | None]
_Mend = Callable[[str, str], Awaitable[None]]  # takes a version that has rotted, and how

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Uploads:
    """Owns the uploads that are due, and a copy of the object store's index. Event loop only."""

    bucket: Bucket
    _settings: ClusterSettings
    _ledger: Ledger
    _holdings: Holdings
    _roster: Roster
    _peers: Peers
    _spread: Spread
    _on_change: Callable[[set[str]], None]
    _is_paused: Callable[[], bool]

    def __post_init__(self) -> None:
        self.first_try = asyncio.Event()
        self.has_read_index = False
        self.on_failure: Callable[[], None] = lambda: None
        self.due: dict[str, dict[str, tuple[Record, float]]] = {}  # by series and key; since when
        self._index: _Index = {}
        self._withheld: _Index = {}  # the rest of it
        self._objections: dict[str, str] = {}  # by root: why that was withheld
        self._troubles: dict[str | None, Outage] = {}  # by series; None for the index
        self._senders: set[str] = set()  # the series that have a task
        self._sending: dict[str, str] = {}  # the key of the upload under way, by series
        self._behind_since: dict[str, tuple[int, float]] = {}  # by series; with its newest there
        self._untidy: set[str] = set()
        self._damaged: set[str] = set()  # versions
        self._dropped: set[Mark] = set()  # until they are removed there too
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)
        self._indexing = asyncio.Lock()
        self._wake = asyncio.Event()
        self._hurried = Broadcast()
        self._longest_retry_seconds: float = _LONGEST_RETRY_SECONDS

    @property
    def trouble(self) -> Outage | None:
        return min(self._troubles.values(), key=lambda each: each.since, default=None)

    def awaits(self, version: str) -> bool:
        records = self._ledger.catalog.by_version[version]
        return any(key_of(record) in self.due.get(record.series, ()) for record in records)

    def lag_seconds(self) -> float:
        """Say for how long an upload has been due. A skipped one counts until a later is there."""
        since = [at for each in self.due.values() for _, at in each.values()]
        since += [at for _, at in self._behind_since.values()]
        return time.time() - min(since) if since else 0

    def unsent_marks(self) -> list[Mark]:
        there = {item for item in self._index.values() if isinstance(item, Mark)}
        return [mark for mark in self._ledger.catalog.marks.values() if mark not in there]

    def drop(self, scoring: Mark) -> None:
        self._dropped.add(scoring)
        self._wake.set()

    def wake(self, *, hurry: bool = False) -> None:
        if hurry:
            self._longest_retry_seconds = 1
            self._hurried.fire()
        self._wake.set()

    def _there(self, series: str) -> dict[str, int]:
        """Return the uploads of a series by key, each with the moment that its manifest states."""
        remote = (h.record for h in self._holdings.in_series(series) if h.node == REMOTE)
        return dict(sorted((key_of(record), record.rank.moment_ns) for record in remote))

    def _kept(self, series: str, keys: set[str]) -> list[Record]:
        """Return what the object store would keep, if it held these."""
        records = [r for r in self._holdings.catalog.by_series[series] if key_of(r) in keys]
        rule = replace(
            self._ledger.policy.rule_of(self._holdings.catalog, series),
            keep_last=self._settings.remote_keep_last,
        )
        worths = retention.worths(records, rule)
        return [record for record in records if record.version in worths]

    def _candidates(self, series: str) -> set[str]:
        """Return the mirrors here, less those that later saves superseded before their turn."""
        sending = self._sending.get(series)
        held = (h.record for h in self._holdings.own(series) if h.size_bytes is not None)
        here = [record for record in held if record.is_good]
        rule = self._ledger.policy.rule_of(self._holdings.catalog, series)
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
        """Stop offering an upload that is damaged. If it is sent again, none of it is kept."""
        self._damaged.add(version)
        for path, item in list(self._index.items()):
            if isinstance(item, Holding) and item.record.version == version:
                self._index[path] = None
                self._on_change(self._holdings.hear(path, None))

    async def run(self, interval_seconds: float, mend: _Mend) -> None:
        """Keep the index and the marks in step, and start a task for each series with uploads."""
        backoff, swept_at = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS), 0.0
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                with self._attempt(None, backoff):
                    await self._read_index()
                    self.first_try.set()
                    for series in filter(self._next_of, self.due.keys() - self._senders):
                        self._senders.add(series)
                        tasks.create_task(self._keep_sending(series, mend))
                    if dropped := set(self._dropped):
                        await asyncio.to_thread(self.bucket.remove_marks, dropped)
                        self._dropped -= dropped
                    for mark in self.unsent_marks():
                        if not await self._objection(_root_of(mark), to_write=True):
                            await asyncio.to_thread(self.bucket.put_mark, mark)
                            self._wake.set()
                    await self._retain()
                    if time.time() > swept_at + _SWEEP_SECONDS and not self._sending:
                        async with self._indexing:  # an upload may take up an abandoned one
                            await asyncio.to_thread(self.bucket.sweep, dict(self._index))
                        swept_at = time.time()
                    if self._objections:
                        raise CkptdError(" ".join(self._objections.values()))
                self.first_try.set()
                await until_set(self._wake, backoff.seconds or interval_seconds)

    def _next_of(self, series: str) -> Record | None:
        due = self.due.get(series, {}).values()
        mine = (record for record, at in due if self._roster.is_my_turn_to_upload(record, at))
        return max(mine, key=lambda record: record.rank, default=None)

    async def _keep_sending(self, series: str, mend: _Mend) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        while self._next_of(series):
            with self._attempt(series, backoff):
                async with self._turns:
                    if record := self._next_of(series):
                        await self._send(record, mend)
            await until_set(self._hurried.next, backoff.seconds)
        self._troubles.pop(series, None)
        self._senders.remove(series)

    @contextlib.contextmanager
    def _attempt(self, series: str | None, backoff: Backoff) -> Iterator[None]:
        """Catch and report a failure of the object store, and set the pause before the next try."""
        try:
            yield
        except (CkptdError, OSError) as error:
            why, backoff.longest_seconds = reason(error).rstrip("."), self._longest_retry_seconds
            log.error("%s. Trying again in %g s.", why, backoff.failed())
            self._troubles[series] = Outage.after(self._troubles.get(series), self.bucket.url, why)
            self.on_failure()
        else:
            backoff.reset()
            self._troubles.pop(series, None)

    async def _read_index(self) -> None:
        await asyncio.to_thread(self.bucket.is_ckptds)
        async with self._indexing:  # or a listing from before an upload's end would undo it
            before = self._index
            now = await asyncio.to_thread(self.bucket.index, self._withheld | before)
            now = await self._without_strangers(now)
            for path in now.keys() - before.keys():  # first, so nothing rejected is ever served
                if isinstance(mark := now[path], Mark):
                    await self._ledger.set_mark(mark, must_be_stored=False)
            self._index, touched = now, set()
            for path in now.keys() ^ before.keys():
                item = now.get(path)
                touched |= self._holdings.hear(path, item if isinstance(item, Holding) else None)
            self._on_change(touched)
            self.has_read_index = True

    async def _without_strangers(self, index: _Index) -> _Index:
        """Withhold what another directory has put under the name of one that is watched here."""
        roots, objections = {path: _root_of(item) for path, item in index.items()}, {}
        for root in set(roots.values()):
            try:
                objections[root] = await self._objection(root, to_write=False)
            except CkptdError as error:
                objections[root] = str(error)
        self._objections = {root: why for root, why in objections.items() if why}
        self._withheld = {path: index[path] for path in index if objections[roots[path]]}
        return {path: item for path, item in index.items() if path not in self._withheld}

    async def _objection(self, root: str, *, to_write: bool) -> str:
        ask = self._settings.objections.get(root)
        return await asyncio.to_thread(ask, to_write) if ask else ""

    async def _send(self, record: Record, mend: _Mend) -> None:
        series = record.series
        if why := await self._objection(_root_of(record), to_write=True):
            raise CkptdError(why)
        try:
            async with self._indexing:  # not while its objects may be being removed
                self._sending[series] = key_of(record)
            mirror = await asyncio.to_thread(Mirror, self._ledger.disk.mirror(record.version))
            if record.version in self._damaged:  # or an object of the right size would be kept
                await asyncio.to_thread(self.bucket.remove, record)
                self._damaged.discard(record.version)
            if record.version in self._ledger.catalog.manifest_only:
                await asyncio.to_thread(self.bucket.begin, record, mirror)
                await self._have_holders_send(record)
                mirror = await self._ledger.others.open_spread(record.version)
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
        """Ask each node to upload its own piece. What one does not, this node passes on later."""
        sources = {source.version: source for source in self._spread.sources(whole).values()}
        paths: dict[str, list[str]] = defaultdict(list)
        for path, remote in (await self._spread.tree(whole.version)).files.items():
            if piece := next((s.version for s in remote.sources if s.version in sources), None):
                paths[piece].append(wire.escape(path))

        async def ask(piece: str) -> None:
            request = pb.UploadRequest(
                remote=wire.escape(self.bucket.url),
                name=wire.escape(whole.name),
                version=whole.version,
                piece=piece,
                paths=paths[piece],
            )
            with contextlib.suppress(CkptdError):
                async for _ in self._peers.forward(
                    sources[piece].addresses, "Shares/Upload", request
                ):
                    pass

        await asyncio.gather(*map(ask, paths))

    async def _retain(self) -> None:
        """Remove the uploads that are not kept, in the series that this node has just added to."""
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


def _root_of(item: Holding | Mark | Record | None) -> str:
    named = item.record if isinstance(item, Holding) else item
    return named.name.partition("/")[0] if named else ""
