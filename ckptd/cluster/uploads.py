"""Keeping the object store in step: what is due there, what may go, and what others have put."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from ckptd.cluster.bucket import Bucket, key_of
from ckptd.cluster.holdings import REMOTE, Holding, Holdings
from ckptd.store import retention
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Record
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError, reason

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30
_SWEEP_SECONDS = 6 * 3600

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Uploads:
    """Owns the uploads that are due, and a copy of the object store's index. Event loop only."""

    bucket: Bucket
    _keep_last: int
    _ledger: Ledger
    _holdings: Holdings
    _on_change: Callable[[set[str]], None]
    _is_paused: Callable[[], bool]

    def __post_init__(self) -> None:
        self.first_try = asyncio.Event()
        self.due: dict[str, dict[str, tuple[Record, float]]] = {}  # by series and key; since when
        self._index: dict[str, Holding | Mark | None] = {}
        self._untidy: set[str] = set()
        self._wake = asyncio.Event()
        self._longest_retry_seconds: float = _LONGEST_RETRY_SECONDS

    def awaits(self, version: str) -> bool:
        records = self._ledger.catalog.by_version[version]
        return any(key_of(record) in self.due.get(record.series, ()) for record in records)

    def lag_seconds(self) -> float:
        since = (at for each in self.due.values() for _, at in each.values())
        return time.time() - min(since, default=time.time()) if self.due else 0

    def unsent_marks(self) -> list[Mark]:
        there = {item for item in self._index.values() if isinstance(item, Mark)}
        return [mark for mark in self._ledger.catalog.marks.values() if mark not in there]

    def wake(self, *, hurry: bool = False) -> None:
        self._longest_retry_seconds = 1 if hurry else self._longest_retry_seconds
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

    def consider(self, series: str) -> None:
        local, there, before = self._ledger.catalog, self._there(series), self.due.pop(series, {})
        here = {key_of(r) for r in local.by_series[series] if r.is_good and local.is_mirrored(r)}
        due = {
            key: (record, before[key][1] if key in before else time.time())
            for record in self._kept(series, here | there.keys())
            # The same bytes may have been saved again, after others.
            if (key := key_of(record)) in here and there.get(key, -1) < record.rank.moment_ns
        }
        if due:
            self.due[series] = due
        if due.keys() - before.keys():
            self._wake.set()
        if before.keys() - due.keys():
            self._ledger.review(series)

    def disown(self, version: str) -> None:
        """Its copy there is damaged, so it is not offered."""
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
        pause, swept_at = 0.0, 0.0
        while True:
            self._wake.clear()
            try:
                await self._read_index()
                self.first_try.set()
                await self._send_due(is_my_turn, mend)
                await self._retain()
                if time.time() > swept_at + _SWEEP_SECONDS:
                    await asyncio.to_thread(self.bucket.sweep)
                    swept_at = time.time()
                pause = 0
            except (CkptdError, OSError) as error:
                pause = min(2 * pause or _FIRST_RETRY_SECONDS, self._longest_retry_seconds)
                log.error("%s. Trying again in %g s.", reason(error).rstrip("."), pause)
                on_failure()
                self.first_try.set()
            await until_set(self._wake, pause or interval_seconds)

    async def _read_index(self) -> None:
        await asyncio.to_thread(self.bucket.is_ckptds)
        before, now = self._index, await asyncio.to_thread(self.bucket.index, dict(self._index))
        for path in now.keys() - before.keys():  # first, so that nothing rejected is ever served
            if isinstance(mark := now[path], Mark):
                await self._ledger.set_mark(mark)
        self._index, touched = now, set()
        for path in now.keys() ^ before.keys():
            item = now.get(path)
            touched |= self._holdings.hear(path, item if isinstance(item, Holding) else None)
        self._on_change(touched)

    async def _send_due(
        self,
        is_my_turn: Callable[[Record, float], bool],
        mend: Callable[[str, str], Awaitable[None]],
    ) -> None:
        for mark in self.unsent_marks():
            await asyncio.to_thread(self.bucket.put_mark, mark)
            self._wake.set()
        while mine := [
            r for each in self.due.values() for r, at in each.values() if is_my_turn(r, at)
        ]:
            record = max(mine, key=lambda record: record.rank)
            try:
                mirror = await asyncio.to_thread(Mirror, self._ledger.disk.mirror(record.version))
                path, holding = await asyncio.to_thread(self.bucket.upload, record, mirror)
            except Rotten as rot:
                await mend(record.version, str(rot))
                continue
            log.info("%s@%s is in %s.", record.name, record.version[:12], self.bucket.url)
            self._index[path] = holding
            self._untidy.add(record.series)
            self._on_change(self._holdings.hear(path, holding))

    async def _retain(self) -> None:
        """Only the node that has just added to a series removes from it."""
        for series in list(self._untidy) if not self._is_paused() else ():
            await self._read_index()  # another node may have tagged one meanwhile
            kept = {key_of(record) for record in self._kept(series, set(self._there(series)))}
            for holding in self._holdings.in_series(series):
                if holding.node == REMOTE and key_of(holding.record) not in kept:
                    await asyncio.to_thread(self.bucket.remove, holding.record)
                    self._wake.set()
            self._untidy.remove(series)
