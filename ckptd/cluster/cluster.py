"""This node's part in a cluster: what it announces, and what it makes of the others' news.

Clean-up needs no lock. A node removes a mirror only when newer ones make it needless, and always
keeps its own newest, so no two nodes can each count on the other's copy.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from ckptd._version import __version__
from ckptd.cluster.copies import Copies
from ckptd.cluster.etcd import Entry
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.cluster.holdings import REMOTE, Holding, Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.pulls import Pulls
from ckptd.cluster.settings import ClusterSettings
from ckptd.layouts import names
from ckptd.store import retention
from ckptd.store.ledger import Ledger, LedgerHooks
from ckptd.store.marks import Mark
from ckptd.store.record import Fate, Record
from ckptd.store.space import Space
from ckptd.system.waiting import Broadcast
from ckptd.types.errors import CkptdError
from ckptd.types.node import Node
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

if TYPE_CHECKING:
    from ckptd.cluster.uploads import Uploads

_NOTICEABLE_SKEW_SECONDS = 3
_STAND_IN_SECONDS = 600  # after which any holder sends an upload that is still due

log = logging.getLogger(__name__)


def _digest(text: str) -> str:
    return blake3(os.fsencode(text)).hexdigest(12)


class Cluster(LedgerHooks):
    def __init__(self, settings: ClusterSettings, ledger: Ledger, space: Space) -> None:
        self.settings, self.ledger = settings, ledger
        self.node = ledger.disk.node_id()
        self.holdings = Holdings(self.node, ledger.catalog)
        self.changed = Broadcast()  # when the holdings or the members have
        self.members: dict[str, Node] = {}
        self.last_addresses: dict[str, str] = {}  # of those that have left too
        self.gatherers: set[str] = set()  # the members that have --node-local
        self.member = EtcdMember(settings.etcd, self.node, self._hear) if settings.etcd else None
        self.peers = Peers(settings.credentials)
        self.pulls, self.copies = Pulls(self, space), Copies(self, space)
        self.uploads: Uploads | None = None
        if settings.remote:
            from ckptd.cluster import bucket, uploads  # obstore takes a while to import

            self.uploads = uploads.Uploads(
                bucket.Bucket(settings.remote),
                settings.remote_keep_last,
                ledger,
                self.holdings,
                self._refresh,
                self.is_paused,
            )
        self._remotes: dict[str, str | None] = {}  # by member
        self._announced: dict[str, set[str]] = {}  # this node's keys, by series
        self._marks: asyncio.Queue[Mark] = asyncio.Queue()  # heard, and not yet stored
        ledger.hooks = self
        for series in ledger.catalog.by_series:
            self.series_changed(series)
        for mark in ledger.catalog.marks.values():
            self.marked(mark)

    @property
    def is_connected(self) -> bool:
        return bool(self.member and self.member.is_connected)

    def introduce(self, address: str, roots: list[str], *, is_node_local: bool) -> None:
        if self.member:
            node = Node(id=self.node, address=address, release=__version__, roots=roots)
            extra = {"is_node_local": is_node_local, "remote": self.settings.remote}
            self.member.want(f"nodes/{self.node}", json.dumps(asdict(node) | extra).encode())

    async def flush(self) -> None:
        """So that a client that goes to another node next finds this node's news there."""
        if self.member:
            await self.member.flush()

    def skew_ns(self) -> int:
        """How far this host's clock is ahead of etcd's, where that matters."""
        seconds = self.member.skew_seconds if self.member else 0
        return int(seconds * 1e9) if abs(seconds) > _NOTICEABLE_SKEW_SECONDS else 0

    def next_moment_ns(self) -> int:
        """For a save that is made now: later than any that this node has heard of."""
        return max(time.time_ns() - self.skew_ns(), self.holdings.latest_moment_ns + 1)

    # What the ledger tells and asks.

    def series_changed(self, series: str) -> None:
        catalog = self.ledger.catalog
        if self.member:
            keys = set()
            for record in catalog.by_series[series]:
                if not record.is_assembled:
                    keys.add(key := f"saves/{self.node}/{_digest(record.name + record.version)}")
                    size_bytes = catalog.mirror_bytes.get(record.version)
                    holding = Holding(self.node, record, size_bytes, self.settings.replicas)
                    self.member.want(key, holding.encode())
            for key in self._announced.pop(series, set()) - keys:
                self.member.want(key, None)
            if keys:
                self._announced[series] = keys
        self._refresh({series}, is_own=True)

    def marked(self, mark: Mark) -> None:
        if self.member:
            self.member.want_for_good(f"marks/{_digest(mark.key)}", mark.encode())
        if self.uploads:
            self.uploads.wake()
        self._refresh({names.series_of(mark.name)})

    def surplus(self, series: str) -> set[str]:
        if not self.member:
            return set()
        policy, catalog = self.ledger.policy, self.holdings.catalog
        on_nodes = {
            h.record.version
            for h in self.holdings.in_series(series)
            if h.node != REMOTE and h.size_bytes is not None
        }
        records = [record for record in catalog.by_series[series] if record.version in on_nodes]
        kept = retention.worths(records, policy.rule_for(series))
        mine = retention.wanted(self.ledger.catalog, series, policy)
        return {v for v, worth in mine.items() if worth is retention.Worth.RECENT and v not in kept}

    def holds_on_to(self, version: str) -> bool:
        records = self.ledger.catalog.by_version[version] if self.member else []
        return (
            self.is_paused() or self.awaits_upload(version) or any(map(self._is_awaited, records))
        )

    def _is_awaited(self, record: Record) -> bool:
        """A share by its whole; a whole by the nodes that have yet to close their shares."""
        if record.is_open_share:
            return record.source is Fate.PRESENT and not self.holdings.whole_of(record)
        return any(
            other.is_open_share and size_bytes is not None and other.shares[0] in record.shares
            for _, other, size_bytes, _ in self.holdings.in_series(record.series)
        )

    def is_paused(self) -> bool:
        """A node that is cut off cannot know what has been tagged."""
        return self.member is not None and not (self.member.is_connected and self._marks.empty())

    def awaits_upload(self, version: str) -> bool:
        return bool(self.uploads and self.uploads.awaits(version))

    # What the others announce.

    def _hear(self, entries: list[Entry]) -> None:
        touched: set[str] = set()
        for key, value, _, _ in entries:
            kind, _, rest = key.partition("/")
            try:
                if kind == "nodes":
                    self._hear_node(rest, value)
                    touched |= set(self.copies.lacking)
                elif kind == "saves" and (node := rest.partition("/")[0]) != self.node:
                    touched |= self.holdings.hear(
                        key, Holding.decode(node, value) if value else None
                    )
                elif kind == "marks" and value:
                    self._hear_mark(Mark.decode(value))
            except (ValueError, LookupError, TypeError, CkptdError) as error:
                log.warning("Ignoring the key %s in etcd: %s.", key, error)
        self._refresh(touched)

    def _hear_node(self, node: str, value: bytes | None) -> None:
        self.members.pop(node, None)
        self.gatherers.discard(node)
        if value:
            content = json.loads(value)
            self.peers.connection(address := str(content["address"]))
            roots = list(map(str, content["roots"]))
            self.members[node] = Node(
                id=node, address=address, release=str(content["release"]), roots=roots
            )
            self.last_addresses[node], self._remotes[node] = address, content.get("remote")
            self.gatherers |= {node} if content.get("is_node_local") else set()

    def _hear_mark(self, mark: Mark) -> None:
        known = self.ledger.catalog.marks.get(mark.key)
        if known is None or known < mark:
            self._marks.put_nowait(mark)
        elif known > mark:
            self.marked(known)

    async def keep_storing_marks(self) -> None:
        while True:
            await self.ledger.set_mark(await self._marks.get(), must_be_stored=False)

    def _refresh(self, changed: set[str], *, is_own: bool = False) -> None:
        for series in changed:
            self.holdings.refresh(series)
            self.copies.consider(series)
            if self.uploads:
                self.uploads.consider(series)
            if not is_own:
                self.ledger.review(series)
        self.changed.fire()
        if changed and not is_own:
            self.ledger.published.fire()

    def is_my_turn_to_upload(self, record: Record, due_since: float) -> bool:
        rivals = [
            (holding.record.source is Fate.ELSEWHERE, holding.node)
            for holding in self.holdings.of(record.version)
            if holding.size_bytes is not None
            and (
                holding.node == self.node or self._remotes.get(holding.node) == self.settings.remote
            )
        ]
        return (
            min(rivals, default=(0, self.node))[1] == self.node
            or time.time() > due_since + _STAND_IN_SECONDS
        )

    # What the server asks.

    def nodes(self) -> list[Node]:
        sizes: dict[str, dict[str, int]] = {node: {} for node in self.members}
        for series in self.holdings.catalog.by_series:
            for node, record, size_bytes, _ in self.holdings.in_series(series):
                if node in sizes and size_bytes is not None:
                    sizes[node][record.version] = size_bytes
        counted = (
            replace(node, mirrors=len(sizes[id]), mirror_bytes=sum(sizes[id].values()))
            for id, node in self.members.items()
        )
        return sorted(counted, key=lambda node: node.address)

    def addresses(self, version: str, *, only_copies: bool = False) -> list[str]:
        """In random order, but with the nodes that trainers write to last."""
        held = [h for h in self._others(version) if h.size_bytes is not None]
        random.shuffle(held)
        copies = [h for h in held if h.record.source is Fate.ELSEWHERE]
        chosen = copies if only_copies else copies + held
        return list(dict.fromkeys(self.members[holding.node].address for holding in chosen))

    def sources(self, version: str) -> list[str]:
        """The other nodes that could make its mirror again."""
        present = (h for h in self._others(version) if h.record.source is Fate.PRESENT)
        return [self.members[holding.node].address for holding in present]

    def _others(self, version: str) -> list[Holding]:
        return [
            h for h in self.holdings.of(version) if h.node != self.node and h.node in self.members
        ]

    def forward(self, method: str, request: Any, version: str) -> AsyncIterator[bytes]:
        return self.peers.forward(self.addresses(version), method, request)

    def arriving(self, version: str, ranges: Sequence[pb.Range]) -> AsyncIterator[bytes] | None:
        return arrival.read(ranges) if (arrival := self.pulls.arrivals.get(version)) else None

    async def bring(self, record: Record) -> None:
        self.ledger.lease(record.version)
        try:
            await self.pulls.pull(record)
        except CkptdError as error:  # of a plain kind: it is not this daemon that is unavailable
            raise CkptdError(
                f"Cannot get {record.name} from the nodes that hold it. {error}"
            ) from None

    async def ask_to_keep(self, record: Record) -> None:
        """Have another node lease the version, making its mirror again if none has one."""
        request = pb.ResolveRequest(
            ref=wire.escape(f"{record.name}@{record.version}"), omit_chunks=True
        )
        addresses = self.addresses(record.version) or self.sources(record.version)
        with contextlib.suppress(CkptdError, TimeoutError):
            async for _ in self.peers.forward(addresses, "Resolve", request):
                async with asyncio.timeout(2):
                    while not self.holdings.catalog.is_mirrored(record):
                        await self.changed.next.wait()
