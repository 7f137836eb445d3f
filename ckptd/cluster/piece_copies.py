"""This node's duties to spread checkpoints: stand-ins, --replicas of pieces, and audits."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ckptd.cluster.copies import Copies
from ckptd.cluster.holdings import Holdings
from ckptd.cluster.pulls import Pulls
from ckptd.cluster.roster import Roster
from ckptd.cluster.spread import Spread
from ckptd.cluster.trouble import Complaints
from ckptd.store import pieces, retention
from ckptd.store.ledger import Ledger
from ckptd.store.pieces import Piece
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError

_RETRY_SECONDS = 2
_AUDIT_SECONDS = 60  # a full store may have dropped a piece, which no event tells


@dataclass(eq=False)
class PieceCopies:
    """Owns the list of pieces that are due here. Event loop only."""

    _ledger: Ledger
    _holdings: Holdings
    _roster: Roster
    _spread: Spread
    _pulls: Pulls
    _copies: Copies

    def __post_init__(self) -> None:
        self.due: list[tuple[Record, Piece]] = []
        self._complaints = Complaints()

    async def run(self, is_connected: Callable[[], bool]) -> None:
        await asyncio.gather(
            self._keep_stand_ins(), self._keep_copying(is_connected), self._audit(is_connected)
        )

    def _wholes(self) -> list[Record]:
        catalog = self._holdings.catalog
        mirrored = (r for version in catalog.mirror_bytes for r in catalog.by_version[version])
        return [record for record in mirrored if record.pieces]

    async def _keep_stand_ins(self) -> None:
        local = self._ledger.catalog
        while True:
            change = self._roster.changed.next
            for whole in self._wholes():
                own = local.find(whole.name, whole.version)
                is_outdated = own and own.shares != whole.shares and own.is_foreign
                if is_outdated or (own is None and pieces.held(local, whole)):
                    await self._stand_in(whole)
            await change.wait()

    async def _stand_in(self, whole: Record) -> None:
        await self._ledger.publish(replace(whole, source=Fate.ELSEWHERE, is_foreign=True), None)

    def _due(self) -> list[tuple[Record, Piece]]:
        due, local, catalog = [], self._ledger.catalog, self._holdings.catalog
        wholes = [r for r in self._wholes() if r.is_good and self._spread.keepers(r.version)]
        series = {whole.series for whole in wholes}
        wanted = {
            v for each in series for v in retention.wanted(catalog, each, self._ledger.policy)
        }
        for whole in (whole for whole in wholes if whole.version in wanted):
            for piece, nodes in self._spread.places(whole).items():
                is_mine = self._roster.node in nodes and piece.version not in local.mirror_bytes
                if is_mine and self._copies.is_worth_its_room(whole, piece.size_bytes):
                    due.append((whole, piece))
        return sorted(due, key=lambda pair: pair[0].rank, reverse=True)

    async def _keep_copying(self, is_connected: Callable[[], bool]) -> None:
        while True:
            change = self._roster.changed.next
            self.due = self._due() if is_connected() else []
            self._complaints.keep_only(piece.version for _, piece in self.due)
            for whole, piece in self.due:
                try:
                    await self._copy(whole, piece)
                    break
                except CkptdError as error:
                    words = f"Cannot copy a share of {whole.name} here. {error}"
                    self._complaints.log(piece.version, words)
            else:
                await (asyncio.sleep(_RETRY_SECONDS) if self.due else change.wait())

    async def _copy(self, whole: Record, piece: Piece) -> None:
        record = pieces.record_of(piece, whole)
        if (source := self._spread.sources(whole).get(piece)) is not None:
            await self._pulls.pull_piece(record, source.addresses)
            if not self._ledger.catalog.find(whole.name, whole.version):
                await self._stand_in(whole)

    async def _audit(self, is_connected: Callable[[], bool]) -> None:
        """When a member has come or gone, and now and then."""
        members, due_at = set[str](), 0.0
        while True:
            change = self._roster.changed.next
            if is_connected() and (
                members != self._roster.members.keys() or time.monotonic() > due_at
            ):
                members = set(self._roster.members)
                for version in list(self._ledger.catalog.mirror_bytes):
                    if self._spread.is_spread(version):
                        await self._spread.is_whole(version)
                is_sound = not any(map(self._spread.is_spread, self._holdings.broken))
                due_at = time.monotonic() + _AUDIT_SECONDS / (1 if is_sound else 10)
            await until_set(change, max(_RETRY_SECONDS, due_at - time.monotonic()))

    async def own_files(self, version: str) -> bytes:
        """The paths that this node had. One with a new store goes by its address."""
        origins = pieces.decode_map(await self._spread.map_of(version))
        node, addresses = self._roster.node, self._spread.addresses([self._roster.node])
        own = [o for o in origins if o.node == node] or [
            o for o in origins if o.address in addresses
        ]
        return json.dumps(
            [path for origin in own for path in origin.files + origin.others]
        ).encode()
