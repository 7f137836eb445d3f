"""Getting word of the shares of a save to one node, with a few of etcd's events for each.

One node that has a share announces it to all, and that makes it the save's *gatherer*. The others
send theirs to its inbox. The first node in a series' order always announces, so that a series stays
with the node that has its earlier saves. Any other must win a claim, and tries only while no share
has been announced. If two have announced, the later in the order withdraws.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakKeyDictionary

from ckptd.cluster import keys
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.holdings import Holding, ShareSighting
from ckptd.cluster.roster import in_order_for
from ckptd.store.record import Fate, Record
from ckptd.store.share import is_restored
from ckptd.system.waiting import until_set
from ckptd.types.report import SERVABLE

_HEAD_START_SECONDS = 1  # for the first node, since a change of gatherer costs a round of events


class Exchange:
    """Owns this node's keys about its shares, and its sightings of them. Event loop only.

    `look` brings the ledger, and what `note_writing` is told, up to date on a name.
    """

    def __init__(self, cluster: Cluster, look: Callable[[str], Awaitable[None]]) -> None:
        assert cluster.member
        self._cluster, self._member, self._look = cluster, cluster.member, look
        self._node, self._roster, self._holdings = cluster.node, cluster.roster, cluster.holdings
        self._sightings: WeakKeyDictionary[Record, ShareSighting] = WeakKeyDictionary()
        self._offsets: WeakKeyDictionary[Record, int] = WeakKeyDictionary()
        self._writing: set[str] = set()
        self._began_ns: dict[str, int] = {}
        self._announced: set[str] = set()  # names
        self._claimed: set[str] = set()
        self._errands: set[str] = set()  # the names for which a claim or a look is under way
        self._questions: dict[str, int] = {}
        self._keys: dict[str, bytes] = {}

    def open_shares(self) -> list[Record]:
        """Close the shares whose whole is sound, and list this node's others, newest first."""
        ledger, holdings = self._cluster.ledger, self._holdings
        shares = [record for record in ledger.catalog.mirrored() if record.is_open_share]
        for share in shares:
            origins = (r for r in holdings.catalog.by_name[share.name] if is_restored(share, r))
            whole = holdings.whole_of(share) or next(origins, None)
            if whole and whole.report.status in SERVABLE and holdings.catalog.is_mirrored(whole):
                ledger.set_assembled(share, True)
        return sorted((s for s in shares if not s.is_assembled), key=lambda s: s.rank, reverse=True)

    def _current(self) -> dict[str, Record]:
        """Return the open shares by name, with a mirror or not: a full store is no missing file."""
        catalog = self._cluster.ledger.catalog
        self.open_shares()
        return {
            record.name: record
            for series in catalog.by_series
            for record in catalog.by_series[series]
            if record.is_open_share and record is catalog.latest(record.name)
        }

    def note_writing(self, names: set[str]) -> None:
        """Take the names of the shares being written. They are not missing, however slow."""
        if names != self._writing:
            self._began_ns |= dict.fromkeys(names - self._writing, time.time_ns())
            self._writing = names
            self._roster.changed.fire()

    def is_being_written(self, name: str) -> bool:
        told = (keys.addressed(keys.writing(n, name), self._node) for n in self._roster.gatherers)
        return name in self._writing or any(key in self._member.entries for key in told)

    def gatherer_of(self, name: str, series: str) -> str | None:
        announcers = {
            h.node
            for h in self._holdings.in_series(series)
            if h.record.name == name and h.record.is_open_share and h.size_bytes is not None
            if (name in self._announced if h.node == self._node else h.is_public)
        }
        return next(iter(in_order_for(series, announcers)), None)

    def holding_of(self, share: Record) -> Holding:
        """Describe one of this node's shares as the others hear of it."""
        sighting = self._sightings.get(share) or ShareSighting(
            began_ns=self._began_ns.get(share.name, 0)
        )
        if share.source is Fate.DELETED and not sighting.deleted_ns:
            sighting = sighting._replace(deleted_ns=time.time_ns())
        self._sightings[share] = sighting
        if self._cluster.is_connected():  # once, or each better estimate would be an event
            self._offsets.setdefault(share, self._offset_ns())
        size_bytes = self._cluster.ledger.catalog.mirror_bytes.get(share.version)
        sighting = sighting._replace(offset_ns=self._offsets.get(share, 0))
        return Holding(self._node, share, size_bytes, self._cluster.settings.replicas, sighting)

    def _offset_ns(self) -> int:
        return int(self._member.clock.seconds * 1e9)

    def now_ns(self) -> int:
        """Return the time by etcd's clock."""
        return time.time_ns() - self._offset_ns()

    def ask(self, name: str, at_ns: int) -> None:
        """Have each holder say whether its share is still in place, at or after that time."""
        if self._questions.get(name, 0) < at_ns:
            self._questions[name] = at_ns
            self._roster.changed.fire()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                change = self._roster.changed.next
                for name, errand in self._tell().items():
                    if name not in self._errands:
                        self._errands.add(name)
                        tasks.create_task(self._run_errand(name, errand))
                await change.wait()

    async def _run_errand(self, name: str, errand: Callable[[], Awaitable[None]]) -> None:
        await errand()
        self._errands.remove(name)
        self._roster.changed.fire()

    def _tell(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """Put this node's keys right. Returns what must be done first for some names."""
        shares, node = self._current(), self._node
        announced = {name for name, share in shares.items() if self._is_to_announce(share)}
        if announced != self._announced:
            self._announced = announced
            self._roster.changed.fire()
        wanted: dict[str, bytes] = {}
        errands: dict[str, Callable[[], Awaitable[None]]] = {}
        for name, share in shares.items():
            holding, gatherer = self.holding_of(share), self.gatherer_of(name, share.series)
            if name in announced:
                wanted[keys.save(node, share)] = holding.encode()
            elif gatherer:
                wanted[keys.addressed(keys.save(node, share), gatherer)] = holding.encode()
            elif holding.size_bytes is not None:
                errands[name] = partial(self._claim, share)
            if gatherer and (at_ns := self._unanswered(holding, gatherer)):
                errands[name] = partial(self._confirm, share, at_ns)
        for name in self._writing:
            series = {record.series for record in self._holdings.catalog.by_name[name]}
            gatherer = next(filter(None, (self.gatherer_of(name, each) for each in series)), node)
            wanted[keys.addressed(keys.writing(node, name), gatherer)] = b"1"
        self._questions = {name: at for name, at in self._questions.items() if name in announced}
        wanted |= {keys.question(node, name): b"%d" % at for name, at in self._questions.items()}

        for key in (*wanted, *(self._keys.keys() - wanted.keys())):
            self._member.want(key, wanted.get(key))
        self._keys = wanted
        for name in self._claimed - announced:
            self._member.release(keys.gatherer(name))
        self._claimed &= announced
        self._began_ns = {name: at for name, at in self._began_ns.items() if name in self._writing}
        return errands

    def _is_to_announce(self, share: Record) -> bool:
        name, series, roster = share.name, share.series, self._roster
        if self._node not in roster.members or not self._cluster.ledger.catalog.is_mirrored(share):
            return False
        gatherer = self.gatherer_of(name, series) or self._node
        if in_order_for(series, {gatherer, self._node})[0] != self._node:
            return False
        if name in self._announced or (name in self._claimed and gatherer == self._node):
            return True
        last_good = self._holdings.catalog.last_good(series)
        usual = {each.partition("/")[0] for each in last_good.shares} if last_good else set()
        nodes = roster.watchers(name) & roster.gatherers
        return in_order_for(series, nodes & usual or nodes)[:1] == [self._node]

    async def _claim(self, share: Record) -> None:
        await asyncio.sleep(_HEAD_START_SECONDS)
        is_needed = share.is_open_share and not self.gatherer_of(share.name, share.series)
        if is_needed and await self._member.claim(keys.gatherer(share.name), in_doubt=False):
            self._claimed.add(share.name)

    def _unanswered(self, holding: Holding, gatherer: str) -> int | None:
        entry = self._member.entries.get(keys.question(gatherer, holding.record.name))
        at_ns = int(entry.value) if entry and entry.value and entry.value.isdigit() else 0
        assert holding.sighting
        return at_ns if at_ns > holding.sighting.seen_ns - holding.sighting.offset_ns else None

    async def _confirm(self, share: Record, at_ns: int) -> None:
        if (early_ns := at_ns - self.now_ns()) > 0:
            await until_set(self._member.heard.next, early_ns / 1e9)
            return
        seen_ns = time.time_ns()
        await self._look(share.name)
        if share.name in self._writing:  # its verdict will tell
            await self._roster.changed.next.wait()
        else:
            self._sightings[share] = self._sightings[share]._replace(seen_ns=seen_ns)
            self._offsets[share] = self._offset_ns()
