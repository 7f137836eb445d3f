"""Which versions this node should fetch unasked: for --replicas, and for --pull.

What it would fetch it must also keep, though its own rules see no reason to, or it would fetch that
again and again.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from ckptd.cluster.fan_out import FanOut
from ckptd.cluster.holdings import REMOTE, Holdings
from ckptd.cluster.pulls import Pulls
from ckptd.cluster.roster import Roster, in_order_for
from ckptd.cluster.settings import ClusterSettings
from ckptd.cluster.trouble import Complaints
from ckptd.store import pieces, retention
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.store.space import Space
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError

_STAND_IN_SECONDS = 60  # each time that this passes with copies lacking, one more node tries
_RETRY_SECONDS = 2


@dataclass(eq=False)
class Copies:
    """Owns the list of kept versions that have too few copies. Event loop only."""

    _settings: ClusterSettings
    _ledger: Ledger
    _space: Space
    _holdings: Holdings
    _roster: Roster
    _pulls: Pulls
    _fan_out: FanOut

    def __post_init__(self) -> None:
        # By series and version: the record, its holders, the copies wanted, and since when.
        self.lacking: dict[str, dict[str, tuple[Record, set[str], int, float]]] = {}
        self._replicated: dict[str, set[str]] = {}  # the versions that need copies, by series
        self._pulled = self._fan_out.heads()
        self._complaints = Complaints()

    def would_fetch(self, record: Record) -> bool:
        return record.version in self._replicated.get(record.series, ()) or any(
            head.version == record.version for head in self._pulled
        )

    def consider(self, series: str) -> None:
        before, found = self.lacking.pop(series, {}), {}
        self._replicated.pop(series, None)
        catalog = self._holdings.catalog
        wanted = retention.wanted(catalog, series, self._ledger.policy)
        for record in catalog.by_series[series]:
            if record.is_good and record.version in wanted:
                holdings = [h for h in self._holdings.of(record.version) if h.node != REMOTE]
                holders = {h.node for h in holdings if h.size_bytes is not None}
                if self._fan_out.is_quiet(record):  # so that all nodes count alike
                    holders.discard(self._roster.node)
                count = max([self._settings.replicas, *(h.replicas for h in holdings)])
                if any(h.size_bytes == 0 for h in holdings):  # a full copy keeps no share safe
                    full = sum(bool(h.size_bytes) for h in holdings if h.node in holders)
                    count = max(count, min(count + full, len(self._roster.members)))
                if count > 1:
                    self._replicated.setdefault(series, set()).add(record.version)
                if 0 < len(holders) < count:
                    since = (
                        before[record.version][3] if record.version in before else time.monotonic()
                    )
                    found[record.version] = record, holders, count, since
        if found:
            self.lacking[series] = found

    def under_replicated(self) -> int:
        return sum(map(len, self.lacking.values()))

    def awaits_others(self) -> bool:
        """Whether there are nodes that should yet copy something from this one."""
        roster, local = self._roster, self._ledger.catalog
        return self._may_be_asked_to_upload() or any(
            (roster.node in holders or pieces.held(local, record))
            and roster.members.keys() - holders
            for each in self.lacking.values()
            for record, holders, _, _ in each.values()
        )

    def _may_be_asked_to_upload(self) -> bool:
        """The node that has a spread version's manifest needs each piece for its upload."""
        catalog, local = self._holdings.catalog, self._ledger.catalog
        heads = map(catalog.last_mirrored, local.by_series) if self._settings.remote else ()
        return any(
            pieces.held(local, head)
            and all(h.node != REMOTE for h in self._holdings.of(head.version))
            for head in filter(None, heads)
        )

    def _replicas_due(self) -> list[Record]:
        roster, due = self._roster, []
        for series, versions in self.lacking.items():
            for record, holders, count, since in versions.values():
                takers = count - len(holders) + int((time.monotonic() - since) / _STAND_IN_SECONDS)
                is_mine = (
                    roster.node in in_order_for(series, roster.members.keys() - holders)[:takers]
                )
                if is_mine and self.is_worth_its_room(
                    record, 0 if record.pieces else record.report.bytes
                ):
                    due.append(record)
        return due

    def is_worth_its_room(self, record: Record, size_bytes: int) -> bool:
        """Only a series' newest may push others out, or they would be fetched again in turn."""
        ledger = self._ledger
        if record is self._holdings.catalog.last_good(record.series):
            return True
        used_bytes = ledger.room.total_bytes + size_bytes
        with contextlib.suppress(OSError):
            is_under_cap = (
                ledger.policy.most_bytes is None or used_bytes <= ledger.policy.most_bytes
            )
            return is_under_cap and self._space.shortfall(size_bytes)[0] <= 0
        return False

    async def _pull(self, record: Record) -> None:
        """A full store would at once remove an untagged save of which it has a later one."""
        newest = self._ledger.catalog.last_mirrored(record.series)
        is_spare = newest and newest.rank > record.rank and not record.tags
        if is_spare and not self.is_worth_its_room(record, record.report.bytes):
            raise CkptdError("The store has no room for it beside the later saves.")
        await self._pulls.pull(record)

    async def run(self, is_connected: Callable[[], bool]) -> None:
        while True:
            change = self._roster.changed.next
            replicas = self._replicas_due() if is_connected() else []
            for record in replicas:
                self._fan_out.speak_up(record)
            self._pulled = self._fan_out.heads()
            due = (pulled := self._fan_out.due()) + replicas
            self._complaints.keep_only(record.version for record in due)
            has_failed = False
            for record in sorted(due, key=lambda record: record.rank, reverse=True):
                try:
                    await (self._pull if record in pulled else self._pulls.replicate)(record)
                    break
                except CkptdError as error:
                    self._complaints.log(record.version, f"Cannot copy {record.name} here. {error}")
                    has_failed = True
            if has_failed:
                await asyncio.sleep(_RETRY_SECONDS)
            elif not due:
                await until_set(change, _STAND_IN_SECONDS / 4)
