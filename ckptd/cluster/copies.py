"""What this node fetches unasked, for --replicas and --pull, and what it keeps for the others.

What it would fetch it must also keep, though its own rules see no reason to, or it would fetch that
again and again.

Clean-up needs no lock. A node removes a mirror only when newer ones make it needless, and always
keeps its own newest, so no two nodes can each count on the other's copy.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ckptd.cluster.fan_out import FanOut
from ckptd.cluster.holdings import REMOTE, Holdings
from ckptd.cluster.pulls import Pulls
from ckptd.cluster.roster import Roster, in_order_for
from ckptd.cluster.settings import ClusterSettings
from ckptd.cluster.spread import Spread
from ckptd.store import pieces, retention
from ckptd.store.catalog import newest_first
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Worth
from ckptd.store.space import Space
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError

_STAND_IN_SECONDS = 60  # each time that this passes with copies lacking, one more node tries
_RETRY_SECONDS = 2

_Due = dict[Record, Callable[[], Awaitable[None]]]  # each with the function that copies it

log = logging.getLogger(__name__)


class _Lack(NamedTuple):
    """A kept version that has too few copies."""

    record: Record
    holders: set[str]
    wanted: int
    since: float


@dataclass(eq=False)
class Copies:
    """Owns the list of kept versions that have too few copies. Event loop only."""

    _settings: ClusterSettings
    _ledger: Ledger
    _space: Space
    _holdings: Holdings
    _roster: Roster
    _spread: Spread
    _pulls: Pulls
    _fan_out: FanOut

    def __post_init__(self) -> None:
        self.lacking: dict[str, dict[str, _Lack]] = {}  # by series and version
        self._replicated: dict[str, set[str]] = {}  # the versions that need copies, by series
        self._pulled = self._fan_out.heads(self._settings.pull)
        self._pieces_due = 0

    def consider(self, series: str) -> None:
        """Work out again which versions of a series have too few copies."""
        before, found = self.lacking.pop(series, {}), {}
        self._replicated.pop(series, None)
        catalog = self._holdings.catalog
        wanted = self._ledger.wanted(catalog, series)
        for record in catalog.by_series[series]:
            if record.is_good and record.version in wanted:
                holdings = [h for h in self._holdings.of(record.version) if h.node != REMOTE]
                holders = {h.node for h in holdings if h.size_bytes is not None}
                if self._fan_out.is_quiet(record):  # so that all nodes count alike
                    holders.discard(self._roster.node)
                count = self._holdings.replicas(record.version)
                if any(h.is_manifest_only for h in holdings):  # a full copy keeps no share safe
                    full = sum(not h.is_manifest_only for h in holdings if h.node in holders)
                    count = max(count, min(count + full, len(self._roster.members)))
                if count > 1:
                    self._replicated.setdefault(series, set()).add(record.version)
                if 0 < len(holders) < count:
                    since = old.since if (old := before.get(record.version)) else time.monotonic()
                    found[record.version] = _Lack(record, holders, count, since)
        if found:
            self.lacking[series] = found

    def lacks(self) -> int:
        """Count the versions with too few copies, and the pieces that are due here."""
        return sum(map(len, self.lacking.values())) + self._pieces_due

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
        """Whether a piece here is of a series' newest save, which has yet to be uploaded."""
        catalog, local = self._holdings.catalog, self._ledger.catalog
        heads = map(catalog.last_mirrored, local.by_series) if self._settings.remote else ()
        return any(
            pieces.held(local, head) and not self._holdings.is_uploaded(head.version)
            for head in filter(None, heads)
        )

    # What to keep.

    def surplus(self, series: str) -> set[str]:
        """Return the versions that are recent here, but not among the saves of all nodes."""
        policy, local, holdings = self._ledger.policy, self._ledger.catalog, self._holdings
        on_nodes = {
            h.record.version
            for h in holdings.in_series(series)
            if h.node != REMOTE and h.size_bytes is not None
        }
        spread = {r: pieces.held(local, r) for r in local.by_series[series] if r.pieces}
        records = [r for r in holdings.catalog.by_series[series] if r.version in on_nodes]
        # The nodes that have a whole's manifest may only be away.
        records += [r for r, held in spread.items() if held and r.version not in on_nodes]
        rule = policy.rule_of(holdings.catalog, series)
        is_whole = self._ledger.others.is_known_whole
        kept = retention.worths(newest_first(records), rule, is_whole)
        mine = self._ledger.wanted(local, series)
        found = {v for v, worth in mine.items() if worth is Worth.RECENT and v not in kept}
        for whole, held in spread.items():
            versions = {piece.version for piece in held}
            if whole.version in local.manifest_only:
                versions.add(whole.version)
            if whole.version in kept:
                found -= versions
            elif whole.is_good:  # a node's newest piece is of no use by itself
                found |= {v for v in versions if mine.get(v) is not Worth.MILESTONE}
        return found - retention.of_interest(local, series, is_whole)

    def would_fetch(self, record: Record) -> bool:
        return record.version in self._replicated.get(record.series, ()) or any(
            head.version == record.version for head in self._pulled
        )

    def is_awaited(self, record: Record) -> bool:
        """Whether other nodes still need this mirror.

        A share is needed for its whole, and a whole by the nodes that have yet to close their
        shares. A piece stays while any node has its whole's manifest, which may be leased there.
        """
        holdings = self._holdings
        if pieces.is_piece(record):
            wholes = (h.record for h in holdings.named(record.name) if h.is_manifest_only)
            return any(record in pieces.held(self._ledger.catalog, whole) for whole in wholes)
        if record.is_open_share:
            return record.source is Fate.PRESENT and not holdings.whole_of(record)
        return any(
            other.is_open_share and size_bytes is not None and other.shares[0] in record.shares
            for _, other, size_bytes, *_ in holdings.in_series(record.series)
        )

    # What to fetch.

    async def run(self) -> None:
        """Copy what is due. Pieces have their own loop, since a manifest's replica awaits them."""
        await asyncio.gather(self._keep_copying(self._versions), self._keep_copying(self._pieces))

    async def _keep_copying(self, find_due: Callable[[], _Due]) -> None:
        """Copy the newest that can be had, and look again. Each failure is logged once."""
        failures: dict[str, str] = {}  # by version
        while True:
            change, due = self._roster.changed.next, find_due()
            failures = {r.version: failures.get(r.version, "") for r in due}
            for record in newest_first(due):
                try:
                    await due[record]()
                    break
                except CkptdError as error:
                    if failures[record.version] != str(error):
                        what = "a share of " if pieces.is_piece(record) else ""
                        log.warning("Cannot copy %s%s here. %s", what, record.name, error)
                    failures[record.version] = str(error)
            else:
                if due:
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    await until_set(change, _STAND_IN_SECONDS / 4)

    def _versions(self) -> _Due:
        """Return the replicas that fall to this node, and what --pull calls for."""
        due: _Due = {}
        for versions in self.lacking.values() if self._roster.is_connected() else ():
            for record, *_ in versions.values():
                size_bytes = 0 if record.pieces else record.report.bytes
                if self._roster.node in self._takers(record) and self._fits(record, size_bytes):
                    self._fan_out.speak_up(record)
                    due[record] = partial(self._replicate, record)
        self._pulled = self._fan_out.heads(self._settings.pull)
        lacking = (r for r in self._pulled if not self._ledger.catalog.has_files(r.version))
        return due | {record: partial(self._pull, record) for record in lacking}

    def _pieces(self) -> _Due:
        """Return the pieces whose places include this node, and that it lacks."""
        spread, catalog, local = self._spread, self._holdings.catalog, self._ledger.catalog
        wholes = [r for r in spread.wholes() if r.is_good and spread.keepers(r.version)]
        series = {whole.series for whole in wholes} if self._roster.is_connected() else set()
        wanted = {v for s in series for v in self._ledger.wanted(catalog, s)}
        due: _Due = {}
        for whole in (whole for whole in wholes if whole.version in wanted):
            for piece, nodes in spread.places(whole).items():
                is_mine = self._roster.node in nodes and piece.version not in local.mirror_bytes
                if is_mine and self._fits(whole, piece.size_bytes):
                    record, source = pieces.record_of(piece, whole), spread.sources(whole)[piece]
                    due[record] = partial(self._pulls.pull_piece, record, source.addresses)
        self._pieces_due = len(due)
        return due

    def _takers(self, record: Record) -> list[str]:
        """Return the nodes that are to make the replicas that a version lacks."""
        if (lack := self.lacking.get(record.series, {}).get(record.version)) is None:
            return []
        late = int((time.monotonic() - lack.since) / _STAND_IN_SECONDS)
        others = in_order_for(record.series, self._roster.members.keys() - lack.holders)
        return others[: lack.wanted - len(lack.holders) + late]

    def is_due(self, version: str) -> bool:
        """Whether this node is to fetch all of a version's files."""
        pulled = self._fan_out.heads(self._settings.pull)
        return any(
            r in pulled or (not r.pieces and self._roster.node in self._takers(r))
            for r in self._holdings.catalog.by_version[version]
        )

    def _fits(self, record: Record, size_bytes: int) -> bool:
        """Whether a copy is worth its room.

        Only a series' newest may push others out, or they would be fetched again in turn.
        """
        is_newest = record is self._holdings.catalog.last_good(record.series)
        return is_newest or self._space.has_room(size_bytes)

    async def _replicate(self, record: Record) -> None:
        """Make a replica. A spread version's is its manifest, and vouches for all its pieces'."""
        if self._spread.keepers(record.version):
            await self._spread.until_replicated(record)
            await self._pulls.pull_manifest(record)
        else:
            await self._pulls.pull(record, self._fan_out.above(record, self._takers(record)))

    async def _pull(self, record: Record) -> None:
        """Fetch for --pull, unless a full store would at once remove it for a later save."""
        newest = self._ledger.catalog.last_mirrored(record.series)
        is_spare = newest and newest.rank > record.rank and not record.tags
        if is_spare and not self._fits(record, record.report.bytes):
            raise CkptdError("The store has no room for it beside the later saves.")
        takers = [] if record.pieces else self._takers(record)
        await self._pulls.pull(record, self._fan_out.above(record, takers))
