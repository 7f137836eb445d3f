"""This node's part in a cluster: what it announces, and what it makes of the others' news."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from ckptd._version import __version__
from ckptd.cluster import keys
from ckptd.cluster.copies import Copies
from ckptd.cluster.etcd import Entry
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.cluster.fan_out import FanOut
from ckptd.cluster.holdings import REMOTE, Holding, Holdings
from ckptd.cluster.peers import Peers
from ckptd.cluster.pulls import Pulls
from ckptd.cluster.roster import Roster
from ckptd.cluster.settings import ClusterSettings
from ckptd.cluster.spread import Spread
from ckptd.cluster.spread_files import RemoteReader, SpreadMirror
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.metrics import Metrics
from ckptd.store import pieces
from ckptd.store.ledger import Ledger
from ckptd.store.marks import Mark
from ckptd.store.others import Others, Outage
from ckptd.store.pieces import Reach, Tree
from ckptd.store.record import Fate, Record
from ckptd.store.space import Space
from ckptd.system.waiting import poll_until
from ckptd.types.errors import CkptdError
from ckptd.types.node import Node
from ckptd.types.report import Status
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import Busy

if TYPE_CHECKING:
    from ckptd.cluster.uploads import Uploads

_NEWS_SECONDS = 2  # for word of another node's new mirror to come through etcd
_RIVAL_SECONDS = 0.25  # for the verdict of a node whose claim has just ended
_NOTICEABLE_SKEW_SECONDS = 3  # etcd states its time to the second

log = logging.getLogger(__name__)


class Cluster(Others):
    """Carries news between the ledger and etcd, and owns what is announced. Event loop only.

    `Others` says what each of its methods is for.
    """

    is_alone = False

    def __init__(self, settings: ClusterSettings, ledger: Ledger, space: Space) -> None:
        self.settings, self.ledger = settings, ledger
        self.node = node = ledger.disk.node_id()
        holdings = Holdings(node, settings.replicas, ledger.catalog, ledger.forgotten)
        super().__init__(holdings.catalog)
        self.holdings = holdings
        self.member = EtcdMember(settings.etcd, node, self._hear) if settings.etcd else None
        self.peers = peers = Peers(settings.credentials)
        self.roster = roster = Roster(node, settings.remote, holdings, self.is_connected)
        self.spread = spread = Spread(ledger, holdings, roster, peers)
        self.uploads: Uploads | None = None
        if settings.remote:
            from ckptd.cluster import bucket, uploads  # obstore takes a while to import

            remote = bucket.Bucket(settings.remote)
            self.uploads = uploads.Uploads(
                remote,
                settings,
                ledger,
                holdings,
                roster,
                peers,
                spread,
                self._refresh,
                self.is_paused,
            )
        self._fan_out = fan_out = FanOut(settings, ledger.catalog, holdings, roster)
        self.pulls = pulls = Pulls(ledger, space, holdings, roster, peers, spread, self.uploads)
        self.copies = Copies(settings, ledger, space, holdings, roster, spread, pulls, fan_out)
        self._announced: dict[str, set[str]] = {}  # this node's keys, by series
        self._marks: asyncio.Queue[Mark] = asyncio.Queue()  # heard, and not yet stored
        self._awaited = LRUCache[str, float](256)  # until when a `Read` waits for each version
        self._has_met_rivals = False
        ledger.others = self
        for series in ledger.catalog.by_series:
            self.series_changed(series)
        for mark in ledger.catalog.marks.values():
            self.marked(mark)

    def is_connected(self) -> bool:
        return bool(self.member and self.member.etcd)

    # Starting and stopping.

    def introduce(self, address: str, roots: list[str], *, is_node_local: bool) -> None:
        if self.member:
            node = Node(id=self.node, address=address, release=__version__, roots=roots)
            extra = {
                "is_node_local": is_node_local,
                "remote": self.settings.remote,
                "pull": list(self.settings.pull),
            }
            self.member.want(keys.node(self.node), json.dumps(asdict(node) | extra).encode())

    def jobs(
        self, upload_seconds: float, mend: Callable[[str, str], Awaitable[None]]
    ) -> list[Coroutine[Any, Any, None]]:
        """Return what must run for as long as the daemon does. `mend` repairs a rotten mirror."""
        jobs = []
        if self.member:
            jobs += [self.member.run(), self._keep_storing_marks()]
            jobs += [self.spread.keep_stand_ins(), self.spread.keep_auditing()]
        if self.uploads:
            jobs.append(self.uploads.run(upload_seconds, mend))
        return [*jobs, self.copies.run()]

    def add_metrics(self, metrics: Metrics) -> None:
        gauge = metrics.add_gauge
        if member := self.member:
            gauge("etcd_up", "1 while etcd answers.", self.is_connected)
            gauge("etcd_full", "1 while etcd is out of space.", lambda: member.is_full)
            gauge("cluster_nodes", "Members last heard of.", lambda: len(self.roster.members))
            gauge("under_replicated", "Kept versions with too few copies.", self.copies.lacks)
        if uploads := self.uploads:
            gauge("upload_lag_seconds", "For how long an upload has been due.", uploads.lag_seconds)
            failures = metrics.add_counter("upload_failures", "Failures to use the object store.")
            uploads.on_failure = failures.inc

    async def until_tried(self) -> None:
        await asyncio.gather(*(p.first_try.wait() for p in (self.member, self.uploads) if p))

    async def hand_over(self) -> None:
        if uploads := self.uploads:
            uploads.wake(hurry=True)
            await poll_until(lambda: not (uploads.due or uploads.unsent_marks()))
        await poll_until(lambda: not (self.is_connected() and self.copies.awaits_others()))

    async def leave(self) -> None:
        if self.member:
            await self.member.leave()

    # What the ledger tells and asks.

    def series_changed(self, series: str) -> None:
        self._refresh({series}, is_own=True)

    def _announce(self, series: str) -> None:
        """Tell etcd of a series' saves. `node_local` sends shares to the node that needs them."""
        if self.member is None:
            return
        announced = set()
        for holding in self.holdings.own(series):
            record, local = holding.record, self.ledger.catalog
            is_own_affair = pieces.is_stand_in(record, local) or self._fan_out.is_quiet(record)
            if record.report.status is not Status.PARTIAL and not is_own_affair:
                announced.add(key := keys.save(self.node, record))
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
        self.spread.doubt(mark.save)
        subjects = {mark.name, mark.content, *(holder.name for holder in mark.before)} - {""}
        self._refresh({record.series for record in self.catalog.bearing(subjects)})

    def unmarked(self, mark: Mark) -> None:
        """A mere reader of a bucket cannot know which saves the trainer's host still has."""
        if self.member:
            self.member.drop_for_good(keys.mark(mark))
        is_watched = mark.name.partition("/")[0] in self.settings.objections
        if self.uploads and (self.member or is_watched):
            self.uploads.drop(mark)

    def surplus(self, series: str) -> set[str]:
        return self.copies.surplus(series) if self.member else set()

    def holds_on_to(self, version: str) -> bool:
        if self.is_paused() or self.awaits_upload(version):
            return True
        return any(
            self.copies.would_fetch(record) or (self.member and self.copies.is_awaited(record))
            for record in self.ledger.catalog.by_version[version]
        )

    def is_known_whole(self, record: Record) -> bool:
        return super().is_known_whole(record) and not self.spread.is_in_doubt(record.version)

    def is_paused(self) -> bool:
        """Whether retention must wait: a node that is cut off cannot know what has been tagged."""
        return self.member is not None and not (self.is_connected() and self._marks.empty())

    def awaits_upload(self, version: str) -> bool:
        return bool(self.uploads and self.uploads.awaits(version))

    # What the others announce.

    def _hear(self, entries: list[Entry]) -> None:
        touched, has_new_pullers = set[str](), False
        for key, value, _ in entries:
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

    async def _keep_storing_marks(self) -> None:
        while True:
            await self.ledger.set_mark(await self._marks.get(), must_be_stored=False)
            self._marks.task_done()

    async def catch_up(self) -> None:
        await self._marks.join()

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

    # What the judge asks. Of daemons that watch one directory, the one with a save's claim in etcd
    # judges it, and the others take its word.

    def clocks(self) -> tuple[int | None, int]:
        """Give a save that is made now a later moment than any that this node has heard of."""
        seconds = self.member.clock.seconds if self.member else 0
        skew_ns = int(seconds * 1e9) if abs(seconds) > _NOTICEABLE_SKEW_SECONDS else 0
        return max(time.time_ns() - skew_ns, self.holdings.latest_moment_ns + 1), skew_ns

    @contextlib.asynccontextmanager
    async def claim(self, checkpoint: Checkpoint) -> AsyncIterator[Record | bool]:
        if self.member is None:
            yield True
        elif verdict := self._peers_verdict(checkpoint):
            yield verdict
        elif not await self.member.claim(key := self._claim_key(checkpoint)):
            self._has_met_rivals = True
            yield False
        else:
            try:  # a verdict is announced before its claim ends, so look once more
                if self._has_met_rivals and not keys.is_public(key):
                    await asyncio.sleep(_RIVAL_SECONDS)
                yield self._peers_verdict(checkpoint) or True
            finally:
                self.member.release(key)

    def _claim_key(self, checkpoint: Checkpoint) -> str:
        """Return a claim's key. A node's claim on its own share is no news, so none watch that."""
        roster, key = self.roster, keys.claim(checkpoint)
        is_own = checkpoint.is_directory and self.node in roster.gatherers
        are_all_local = roster.watchers(checkpoint.name) <= roster.gatherers
        return keys.unheard(key) if is_own and are_all_local else key

    def _peers_verdict(self, checkpoint: Checkpoint) -> Record | None:
        for node, theirs, *_ in self.holdings.named(checkpoint.name):
            is_first_hand = node not in (self.node, REMOTE) and not theirs.is_foreign
            if is_first_hand and theirs.stamp.same_save(checkpoint.stamp):
                return replace(theirs, stamp=checkpoint.stamp, source=Fate.PRESENT)
        return None

    # What clients' calls ask.

    def nodes(self) -> list[Node]:
        return self.roster.nodes()

    def troubles(self) -> list[Outage]:
        return [part.trouble for part in (self.member, self.uploads) if part and part.trouble]

    def addresses(self, version: str) -> list[str]:
        return self.roster.addresses(version)

    def whole_of(self, share: Record) -> Record | None:
        return self.holdings.whole_of(share)

    def require_informed(self) -> None:
        if self.member and not self.member.has_joined:
            service, trouble = "etcd", self.member.trouble
        elif self.uploads and not self.uploads.has_read_index:
            service, trouble = self.uploads.bucket.url, self.uploads.trouble
        else:
            return
        why = f" {trouble.reason}." if trouble else ""
        raise Busy(f"The daemon has yet to read {service}.{why}")

    async def flush(self) -> None:
        if self.member:
            await self.member.flush()

    async def ask_to_keep(self, record: Record, reader: str = "") -> None:
        ref = wire.escape(f"{record.name}@{record.version}")
        request = pb.ResolveRequest(ref=ref, omit_chunks=True, reader=reader)
        addresses = self.addresses(record.version) or self.roster.sources(record.version)
        with contextlib.suppress(CkptdError):
            if [page async for page in self.peers.forward(addresses, "Resolve", request)]:
                changed = self.roster.changed
                await changed.until(lambda: self.catalog.is_mirrored(record), _NEWS_SECONDS)

    async def bring(self, record: Record) -> None:
        self.ledger.leases.renew(record.version)
        try:
            await self.pulls.pull(record)
        except CkptdError as error:  # of a plain kind: it is not this daemon that is unavailable
            raise CkptdError(
                f"Cannot get {record.name} from the nodes that hold it. {error}"
            ) from None

    async def forward(self, method: str, request: Any, version: str) -> AsyncIterator[bytes]:
        """Pass a call on to a holder. A `Read` of what is being fetched is answered as it comes."""
        arrivals = self.pulls.arrivals
        if method == "Read" and version not in arrivals and self._may_soon_fetch(version):
            # A copy is many reads, and must not pause for each while this node is busy elsewhere.
            until = self._awaited.setdefault(version, time.monotonic() + _NEWS_SECONDS)
            if (seconds := until - time.monotonic()) > 0:
                await self.roster.changed.until(lambda: version in arrivals, seconds)
        if method == "Read" and version in arrivals:
            messages = arrivals[version].read(request.ranges)
        else:
            messages = self.peers.forward(self.addresses(version), method, request)
        async for message in messages:
            yield message

    def _may_soon_fetch(self, version: str) -> bool:
        """Whether to expect a version here. A node below in its tree may hear of it first."""
        if self.catalog.by_version[version]:
            return self.copies.is_due(version)
        return bool(self.settings.pull) or self.settings.replicas > 1

    # What is asked about a mirror that has only its manifest here.

    async def is_whole(self, version: str) -> bool:
        return await self.spread.is_whole(version)

    def reach(self) -> Reach:
        mirrors, metadata = self.ledger.disk.path / "mirrors", self.peers.copying.metadata
        return Reach(mirrors, self.settings.tls_files, metadata)

    async def open_spread(self, version: str) -> SpreadMirror:
        reader = RemoteReader(self.reach().mirrors, self.peers.copying)
        return await asyncio.to_thread(SpreadMirror, await self.spread.tree(version), reader)

    async def locate_spread(self, version: str) -> tuple[Reach, Tree]:
        return self.reach(), await self.spread.tree(version)

    async def own_files(self, version: str) -> list[str] | None:
        """Look this node up in the map: by its id, or by its address if its store is new."""
        if any(not record.is_foreign for record in self.ledger.catalog.by_version[version]):
            return None
        origins = await self.spread.map_of(version)
        addresses = self.roster.addresses_of([self.node])
        own = [origin for origin in origins if origin.node == self.node]
        own = own or [origin for origin in origins if origin.address in addresses]
        return [path for origin in own for path in origin.files + origin.others]
