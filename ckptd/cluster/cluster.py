"""This node's part in a cluster: what it announces, and what it makes of the others' news."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ckptd._version import __version__
from ckptd.cluster import keeping, keys
from ckptd.cluster.copies import Copies
from ckptd.cluster.etcd import Entry
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.cluster.fan_out import FanOut
from ckptd.cluster.holdings import Holding, Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.piece_copies import PieceCopies
from ckptd.cluster.pulls import Pulls
from ckptd.cluster.roster import Roster
from ckptd.cluster.settings import ClusterSettings
from ckptd.cluster.spread import Spread
from ckptd.cluster.trouble import Trouble
from ckptd.store import pieces
from ckptd.store.ledger import Ledger, LedgerHooks
from ckptd.store.marks import Mark
from ckptd.store.reading import Mirror
from ckptd.store.record import Record
from ckptd.store.space import Space
from ckptd.types.errors import CkptdError
from ckptd.types.node import Node
from ckptd.types.report import Status
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import Busy

if TYPE_CHECKING:
    from ckptd.cluster.uploads import Uploads

_NEWS_SECONDS = 2  # for word of another node's new mirror to come through etcd

log = logging.getLogger(__name__)


class Cluster(LedgerHooks):
    """Carries news between the ledger and etcd, and owns what is announced. Event loop only."""

    def __init__(self, settings: ClusterSettings, ledger: Ledger, space: Space) -> None:
        self.settings, self.ledger = settings, ledger
        self.node = ledger.disk.node_id()
        self.holdings = Holdings(self.node, ledger.catalog, ledger.forgotten)
        self.member = EtcdMember(settings.etcd, self.node, self._hear) if settings.etcd else None
        self._peers = Peers(settings.credentials)
        self.roster = roster = Roster(self.node, settings.remote, self.holdings, self._peers)
        self.nodes, self.addresses = roster.nodes, roster.addresses
        self.spread = spread = Spread(
            settings, ledger, self.holdings, roster, self._peers, self.series_changed
        )
        self.uploads: Uploads | None = None
        if settings.remote:
            from ckptd.cluster import bucket, uploads  # obstore takes a while to import

            remote, keep = bucket.Bucket(settings.remote), settings.remote_keep_last
            self.uploads = uploads.Uploads(
                remote, keep, ledger, self.holdings, spread, self._refresh, self.is_paused
            )
        self._fan_out = fan_out = FanOut(settings, ledger.catalog, self.holdings, roster)
        self.pulls = Pulls(
            *(ledger, space, self.holdings, roster, fan_out),
            *(self._peers, spread, self.member, self.uploads),
        )
        self.copies = Copies(settings, ledger, space, self.holdings, roster, self.pulls, fan_out)
        self.pieces = PieceCopies(ledger, self.holdings, roster, spread, self.pulls, self.copies)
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

    def troubles(self) -> list[Trouble]:
        """With etcd and with the object store. Empty while all is well."""
        return [part.trouble for part in (self.member, self.uploads) if part and part.trouble]

    def require_informed(self) -> None:
        """Before saying that there is no checkpoint, on which a job would start from scratch."""
        if self.member and not self.member.has_joined:
            service, trouble = "etcd", self.member.trouble
        elif self.uploads and not self.uploads.has_read_index:
            service, trouble = self.uploads.bucket.url, self.uploads.trouble
        else:
            return
        why = f" {trouble.reason}." if trouble else ""
        raise Busy(f"The daemon knows of none, but has yet to read {service}.{why}")

    def introduce(self, address: str, roots: list[str], *, is_node_local: bool) -> None:
        if self.member:
            node = Node(id=self.node, address=address, release=__version__, roots=roots)
            extra = {
                "is_node_local": is_node_local,
                "remote": self.settings.remote,
                "pull": list(self.settings.pull),
            }
            self.member.want(keys.node(self.node), json.dumps(asdict(node) | extra).encode())

    async def flush(self) -> None:
        """So that a client that goes to another node next finds this node's news there."""
        if self.member:
            await self.member.flush()

    # What the ledger tells and asks.

    def series_changed(self, series: str) -> None:
        self._refresh({series}, is_own=True)

    def _announce(self, series: str) -> None:
        """All but the shares, which `node_local` sends to the node that needs them."""
        if self.member is None:
            return
        announced = set()
        for _, record, size_bytes, *_ in self.holdings.own(series):
            is_own_affair = pieces.is_stand_in(
                record, self.ledger.catalog
            ) or self._fan_out.is_quiet(record)
            if record.report.status is not Status.PARTIAL and not is_own_affair:
                announced.add(key := keys.save(self.node, record))
                holding = Holding(self.node, record, size_bytes, self.settings.replicas)
                self.member.want(key, holding.encode())
        for key in self._announced.pop(series, set()) - announced:
            self.member.want(key, None)
        if announced:
            self._announced[series] = announced

    def marked(self, mark: Mark) -> None:
        if self.member:
            self.member.want_for_good(keys.mark(mark), mark.encode())
        if self.uploads:
            self.uploads.wake()
        subjects = {mark.name, mark.content, *(holder.name for holder in mark.before)} - {""}
        records = self.holdings.catalog.bearing(subjects)
        self._refresh({record.series for record in records})

    def surplus(self, series: str) -> set[str]:
        return keeping.surplus(series, self.ledger, self.holdings) if self.member else set()

    def holds_on_to(self, version: str) -> bool:
        if self.is_paused() or self.awaits_upload(version):
            return True
        local = self.ledger.catalog
        return any(
            self.copies.would_fetch(record)
            or (self.member and keeping.is_awaited(record, local, self.holdings))
            for record in local.by_version[version]
        )

    def is_paused(self) -> bool:
        """A node that is cut off cannot know what has been tagged."""
        return self.member is not None and not (self.member.is_connected and self._marks.empty())

    def awaits_upload(self, version: str) -> bool:
        return bool(self.uploads and self.uploads.awaits(version))

    # What the others announce.

    def _hear(self, entries: list[Entry]) -> None:
        touched, has_new_pullers = set[str](), False
        for key, value, _, _ in entries:
            kind, node = keys.parse(key)
            try:
                if kind == "nodes":
                    pulled = self.roster.pulls.get(node)
                    self.roster.hear(node, value)
                    touched |= set(self.copies.lacking)
                    has_new_pullers |= bool(pulled or self.roster.pulls.get(node))
                elif kind == "saves" and node != self.node:
                    holding = Holding.decode(node, value) if value else None
                    touched |= self.holdings.hear(
                        key, holding and holding._replace(is_public=keys.is_public(key))
                    )
                elif kind == "marks" and value:
                    self._hear_mark(Mark.decode(value))
            except (ValueError, LookupError, TypeError, CkptdError) as error:
                log.warning("Ignoring the key %s in etcd: %s.", key, error)
        self._refresh(touched | (self._fan_out.series() if has_new_pullers else set()))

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
            if self._fan_out.consider(series) or is_own:
                self._announce(series)
            self.copies.consider(series)
            if self.uploads:
                self.uploads.consider(series)
            if not is_own:
                self.ledger.review(series)
        self.roster.changed.fire()
        if changed and not is_own:
            self.ledger.published.fire()

    # What the server asks.

    def is_spread(self, version: str) -> bool:
        return self.spread.is_spread(version)

    async def is_whole(self, version: str) -> bool:
        return await self.spread.is_whole(version)

    async def open_spread(self, version: str) -> Mirror:
        return await self.spread.mirror(version)

    def answerers(self) -> dict[str, Callable[[Any], Awaitable[bytes]]]:
        """For the `Shares` service."""
        always = {"Map": self.spread.own_map, "Own": self.pieces.own_files}
        return {**always, **({"Upload": self.uploads.send_piece} if self.uploads else {})}

    def forward(self, method: str, request: Any, version: str) -> AsyncIterator[bytes]:
        return self._peers.forward(self.addresses(version), method, request)

    def arriving(self, version: str, ranges: Sequence[pb.Range]) -> AsyncIterator[bytes] | None:
        if arrival := self.pulls.arrivals.get(version):
            return arrival.read(ranges)
        is_known = self.holdings.catalog.by_version[version]
        is_due = any(record.version == version for record in self._fan_out.due())
        is_expected = is_due or (self.settings.pull and not is_known)
        return self._once_arriving(version, ranges) if is_expected else None

    async def _once_arriving(
        self, version: str, ranges: Sequence[pb.Range]
    ) -> AsyncIterator[bytes]:
        """A node below this one in a fan-out may be the quicker to hear of a version."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NEWS_SECONDS):
                while version not in self.pulls.arrivals:
                    await self.roster.changed.next.wait()
        if arrival := self.pulls.arrivals.get(version):
            messages = arrival.read(ranges)
        else:
            messages = self.forward("Read", pb.ReadRequest(version=version, ranges=ranges), version)
        async for message in messages:
            yield message

    async def bring(self, record: Record) -> None:
        self.ledger.leases.renew(record.version)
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
        addresses = self.addresses(record.version) or self.roster.sources(record.version)
        with contextlib.suppress(CkptdError, TimeoutError):
            async for _ in self._peers.forward(addresses, "Resolve", request):
                async with asyncio.timeout(_NEWS_SECONDS):
                    while not self.holdings.catalog.is_mirrored(record):
                        await self.roster.changed.next.wait()
