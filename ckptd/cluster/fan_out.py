"""Which versions --pull calls for, and the tree in which nodes fetch a version together.

All who fetch a version work out one binary tree, in their series' order. Each reads from its parent
as the chunks arrive there, so the trainer's node sends the version once.

Every node hears of every copy that is announced, so if all of them were, etcd's traffic would grow
with the square of the nodes. Of the nodes with the same --pull, only the first few in that order
announce theirs. The rest are *quiet*, and say nothing unless their copy is needed.
"""

from collections.abc import Iterable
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
        bases = (base for ref in self._settings.pull for base in {ref, refs.split(ref)[0] or ref})
        return any(refs.select(base, names) for base in bases)

    def series(self) -> set[str]:
        """Return the series in which this node's place depends on the members."""
        known = self._holdings.catalog.by_series if self._settings.pull else ()
        return set(filter(self._is_pulled, known))

    def heads(self, pull: Iterable[str]) -> list[Record]:
        """Return the newest version of each series in each of these refs."""
        catalog, heads = self._holdings.catalog, dict[tuple[str, str], Record]()
        for ref in pull:
            for record in refs.matching(catalog, ref)[0]:
                if record.is_good and catalog.is_mirrored(record):
                    heads.setdefault((ref, record.series), record)
        return list(heads.values())

    def _place(self, series: str) -> int:
        """Count the nodes with the same --pull that come before this one."""
        roster, mine = self._roster, frozenset(self._settings.pull)
        fellows = {node for node, pulled in roster.pulls.items() if pulled == mine}
        return in_order_for(series, fellows | {roster.node}).index(roster.node)

    def consider(self, series: str) -> bool:
        """Work out if this node is quiet in a series. True if its announcements may change."""
        if not self._settings.pull:
            return False
        holdings, node = self._holdings.in_series(series), self._roster.node
        heard = max([_LEAST_HEARD, self._settings.replicas, *(h.replicas for h in holdings)])
        self._quiet.discard(series)
        if self._is_pulled(series) and self._place(series) >= heard:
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
        """Announce this copy in any case, since the others count on it as a replica."""
        if record.series in self._quiet:
            self._needed.setdefault(record.series, set()).add(record.version)

    def is_quiet(self, record: Record) -> bool:
        """Whether this node has a copy of it that the others are not told of."""
        series, own = record.series, self._local.find(record.name, record.version)
        is_hushed = series in self._quiet and record.version not in self._needed.get(series, ())
        return is_hushed and own is not None and own.source is Fate.ELSEWHERE

    def above(self, record: Record, takers: Iterable[str]) -> list[str]:
        """List the addresses from this node's parent up to the top of a version's tree.

        The tree has the nodes that pull the version, and the `takers` of its replicas.
        """
        roster, above = self._roster, []
        heads = {pull: [r.version for r in self.heads(pull)] for pull in set(roster.pulls.values())}
        pullers = (node for node, pull in roster.pulls.items() if record.version in heads[pull])
        order = in_order_for(record.series, {*pullers, *takers, roster.node})
        place = order.index(roster.node)
        while place:
            above.append(order[place := (place - 1) // 2])
        return roster.addresses_of(above)
