"""--pull: which versions are due here, and this node's place among those that pull the same.

Every node hears of every copy that is announced, so if all of them were, etcd's traffic would grow
with the square of the nodes. Nodes with the same --pull therefore work out one order for a series.
The first few fetch and announce like any other node. The rest are *quiet*: each reads from its
parent in a binary tree of that order, and says nothing unless its copy is needed.
"""

from dataclasses import dataclass

from ckptd.cluster.holdings import REMOTE, Holdings
from ckptd.cluster.roster import Roster, in_order_for
from ckptd.cluster.settings import ClusterSettings
from ckptd.store import refs
from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record

_LEAST_HEARD = 2  # so that one of them may die


@dataclass(eq=False)
class FanOut:
    """Owns which series this node is quiet in, and the exceptions. Event loop only."""

    _settings: ClusterSettings
    _local: Catalog
    _holdings: Holdings
    _roster: Roster

    def __post_init__(self) -> None:
        self._quiet: set[str] = set()  # series
        self._needed: dict[str, set[str]] = {}  # versions that are announced anyway, by series

    def _is_pulled(self, series: str) -> bool:
        names = {record.name for record in self._holdings.catalog.by_series[series]}
        bases = (
            base for ref in self._settings.pull for base in {ref, ref.rpartition("@")[0] or ref}
        )
        return any(refs.select(base, names) for base in bases)

    def series(self) -> set[str]:
        """Those in which this node's place depends on the members."""
        known = self._holdings.catalog.by_series if self._settings.pull else ()
        return set(filter(self._is_pulled, known))

    def heads(self) -> list[Record]:
        """For each ref, the newest of each series."""
        catalog, heads = self._holdings.catalog, dict[tuple[str, str], Record]()
        for ref in self._settings.pull:
            for record in refs.matching(catalog, ref)[0]:
                if record.is_good and catalog.is_mirrored(record):
                    heads.setdefault((ref, record.series), record)
        return list(heads.values())

    def due(self) -> list[Record]:
        return [r for r in self.heads() if not self._local.mirror_bytes.get(r.version)]

    def _ahead(self, series: str) -> list[str]:
        """The nodes that come before this one."""
        roster, mine = self._roster, frozenset(self._settings.pull)
        fellows = {node for node, pulled in roster.pulls.items() if pulled == mine}
        order = in_order_for(series, fellows | {roster.node})
        return order[: order.index(roster.node)]

    def consider(self, series: str) -> bool:
        """True if this may have changed what is to be announced."""
        if not self._settings.pull:
            return False
        holdings, node = self._holdings.in_series(series), self._roster.node
        heard = max([_LEAST_HEARD, self._settings.replicas, *(h.replicas for h in holdings)])
        self._quiet.discard(series)
        if self._is_pulled(series) and len(self._ahead(series)) >= heard:
            self._quiet.add(series)
        elsewhere = {
            h.record.version
            for h in holdings
            if h.node not in (node, REMOTE) and h.size_bytes is not None
        }
        held = [
            record for record in self._local.by_series[series] if self._local.is_mirrored(record)
        ]
        needed = self._needed.pop(series, set()) & {h.record.version for h in holdings}
        last_good = self._holdings.catalog.last_good(series)
        for record in held if series in self._quiet else ():
            is_vital = record.tags or (last_good and last_good.version == record.version)
            if is_vital and record.version not in elsewhere:
                needed.add(record.version)
        if needed:
            self._needed[series] = needed
        return True

    def speak_up(self, record: Record) -> None:
        """The others count on this node for a replica."""
        if record.series in self._quiet:
            self._needed.setdefault(record.series, set()).add(record.version)

    def _is_hushed(self, record: Record) -> bool:
        series = record.series
        return series in self._quiet and record.version not in self._needed.get(series, ())

    def is_quiet(self, record: Record) -> bool:
        """Whether this node has a copy of it that the others are not told of."""
        own = self._local.find(record.name, record.version) if self._is_hushed(record) else None
        return own is not None and own.source is Fate.ELSEWHERE

    def above(self, record: Record) -> list[str]:
        """The addresses from this node's parent up to the top. None, unless it is to be quiet."""
        ahead, above = self._ahead(record.series) if self._is_hushed(record) else [], []
        place = len(ahead)
        while place:
            place = (place - 1) // 2
            above.append(self._roster.members[ahead[place]].address)
        return above
