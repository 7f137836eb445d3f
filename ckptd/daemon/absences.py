"""The nodes that went without a clean stop, and what was last known of their runs.

Each node keeps two kinds of key that outlast its lease: a marker, which every node hears of, and
the state of each of its runs, which the others read only once it is gone. It withdraws both when it
is told to stop. So a marker with no member is of a node that has died, or is cut off.

Only a node that has itself been well connected may conclude that, since all leases run out
together when etcd is at fault. It writes the time in the marker, and every node goes by that.
A node that is stopped while it cannot reach etcd has no way to say so, and counts as gone.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ckptd.cluster import keys
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.etcd import Entry, Etcd, EtcdError, EtcdFull
from ckptd.judge.webhook import Webhook
from ckptd.metrics import Metrics
from ckptd.store import refs, runs
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.report import Report
from ckptd.types.run import NODE_GONE, Hazard, Run
from ckptd.types.text import printable
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_LOOK_SECONDS = 1
_ANSWER_SECONDS = 3  # that a client may wait for a look
_KEYS_A_WRITE = 64

log = logging.getLogger(__name__)


class _Marker(NamedTuple):
    host: str
    address: str
    roots: list[str]
    gone_at: float = 0  # when another node found it gone
    is_posted: bool = False  # to a webhook

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, data: bytes) -> "_Marker":
        got = dict(json.loads(data))
        place = str(got["host"]), str(got["address"]), list(map(str, got["roots"]))
        return cls(*place, float(got["gone_at"]), bool(got["is_posted"]))

    @property
    def place(self) -> tuple[str, str, list[str]]:
        return self.host, self.address, self.roots

    @property
    def subject(self) -> str:
        return printable(f"The node at {self.address} on {self.host}")


@dataclass
class _Gone:
    node: str
    marker: _Marker
    revision: int  # of the marker, which is written again whenever a run is dropped
    runs: dict[str, Run]  # by key

    @property
    def hazard(self) -> Hazard:
        return Hazard(
            code=NODE_GONE,
            message=f"{self.marker.subject} has died, or is cut off from etcd.",
            hint=f"Start its daemon again, or run `ckptd nodes --forget {self.node}`.",
            since=self.marker.gone_at,
            node=self.node,
        )


class Absences:
    """Owns this node's marker and run keys, and the list of gone nodes. Event loop only."""

    def __init__(self, cluster: Cluster, metrics: Metrics, webhook: Webhook | None) -> None:
        assert cluster.member
        self._cluster, self._member = cluster, cluster.member
        self._metrics, self._webhook = metrics, webhook
        self._roots: list[str] = []
        self._changed_runs: set[str] = set()
        self._markers: dict[str, tuple[_Marker, int]] = {}  # each with its revision, by node
        self._gone: dict[str, _Gone] = {}
        self._posted: set[str] = set()  # the nodes that this one has told the webhook of
        self._wake, self._turn = asyncio.Event(), asyncio.Lock()
        self._pass_on = self._member.listeners[keys.PUBLIC]
        self._member.listeners[keys.PUBLIC] = self._hear

    # What this node leaves behind.

    def introduce(self, address: str, roots: list[str]) -> None:
        marker, self._roots = _Marker(socket.gethostname(), address, roots), roots
        self._member.want(keys.marker(self._cluster.node), marker.encode(), outlasts_lease=True)
        self._metrics.add_gauge("nodes_gone", "Nodes that did not stop.", lambda: len(self._gone))
        self._cluster.holdings.on_refresh = self._note_change
        self._note_change(self._cluster.ledger.catalog.by_run)

    def _note_change(self, names: Iterable[str]) -> None:
        if not self._changed_runs:
            asyncio.get_running_loop().call_soon(self._leave_word)
        self._changed_runs.update(names)

    def _leave_word(self) -> None:
        catalog, own = self._cluster.catalog, self._cluster.ledger.catalog
        while self._changed_runs:
            name, value = self._changed_runs.pop(), None
            is_watched = name.partition("/")[0] in self._roots
            if is_watched and not all(record.is_foreign for record in own.by_run[name]):
                records = catalog.by_run[name]
                value = _encode(runs.summary(catalog, name, records)) if records else None
            self._member.want(keys.last_known(self._cluster.node, name), value, outlasts_lease=True)

    # What clients are told.

    def hazards(self) -> list[tuple[Hazard, list[Run]]]:
        """List each gone node, with its runs as they last were."""
        return [(gone.hazard, list(gone.runs.values())) for gone in self._gone.values()]

    async def catch_up(self) -> None:
        """Wait briefly for a look, so that no answer lacks both a node's saves and its absence."""
        member, own = self._member, keys.node(self._cluster.node)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                if self._absent():  # a node that has just started is no witness until it is listed
                    await member.heard.until(lambda: own in member.entries or not member.etcd, None)
                await asyncio.shield(self._look())

    # Finding the gone.

    def _hear(self, entries: list[Entry]) -> None:
        self._pass_on(entries)
        for key, value, revision in entries:
            kind, node = keys.parse(key)
            if kind == "markers":
                self._markers.pop(node, None)
                try:
                    if value:
                        self._markers[node] = _Marker.decode(value), revision
                except (ValueError, LookupError, TypeError) as error:
                    log.warning("Ignoring the key %s in etcd: %s.", key, error)
            if kind in ("markers", "nodes") or self._gone:  # a save may show that a run goes on
                self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            await self._look()
            await until_set(self._wake, _LOOK_SECONDS)

    def _absent(self) -> set[str]:
        return self._markers.keys() - self._cluster.roster.members.keys() - {self._cluster.node}

    async def _look(self) -> None:
        async with self._turn:
            for node in self._gone.keys() - self._absent():
                await self._end(self._gone.pop(node))
            try:
                for node in self._absent():
                    if (etcd := self._member.etcd) and node in self._absent():
                        await self._look_at(etcd, node)
            except EtcdFull as error:  # the others' leases may have run out for that reason
                self._member.give_up(error)
            except EtcdError as error:
                log.debug("Cannot look for gone nodes: %s.", error)

    async def _look_at(self, etcd: Etcd, node: str) -> None:
        found, revision = self._markers[node]
        if not (found.gone_at or self._member.is_witness):
            return
        is_mine_to_post = bool(self._webhook) and not found.is_posted
        marker = found._replace(
            gone_at=found.gone_at or time.time(), is_posted=found.is_posted or is_mine_to_post
        )
        gone = self._gone.get(node)
        if gone is None or gone.revision != revision:
            entries = (await etcd.everything(keys.last_knowns(node)))[0]
            last = {entry.key: run for entry in entries if (run := _decode(entry))}
            gone = _Gone(node, marker, revision, last)
        if marker != found and not await self._write(etcd, gone, marker):
            return  # it is back, or another node was first
        members = self._cluster.roster.members.keys() & self._markers.keys()
        is_replaced = any(self._markers[other][0].place == marker.place for other in members)
        over = [key for key, run in gone.runs.items() if is_replaced or self._has_gone_on(run)]
        if (over or is_replaced) and await self._drop(etcd, gone, over):
            return
        is_news, self._gone[node] = node not in self._gone, gone
        text = " ".join([gone.hazard.message, *map(_in_words, _worst_first(gone)[:3])])
        if is_news:
            fields = {"event": NODE_GONE, "node": node}
            log.error("%s %s", text, gone.hazard.hint, extra={"fields": fields})
        if self._webhook and is_mine_to_post:
            self._posted.add(node)
            await self._webhook.tell(NODE_GONE, f"{node} {marker.gone_at}", text, node=node)

    async def _write(self, etcd: Etcd, gone: _Gone, marker: _Marker | None) -> bool:
        """Change or delete a gone node's marker, unless it has changed since it was read."""
        changes = {keys.marker(gone.node): marker.encode() if marker else None}
        revision = await etcd.write(changes, unchanged_since=gone.revision)
        await self._member.catch_up(keys.PUBLIC, revision or gone.revision + 1, _LOOK_SECONDS)
        if revision:
            gone.marker, gone.revision = marker or gone.marker, revision
        self._wake.set()
        return bool(revision)

    def _has_gone_on(self, run: Run) -> bool:
        """Whether a later attempt of `ckptd run` has made a good save of the run."""
        last_ns = ((run.newest and run.newest.saved_at) or 0) * 1e9
        saves = self._cluster.catalog.saves_in(run.name)
        return any(record.is_good and record.attempt_began_ns > last_ns for record in saves)

    async def _end(self, gone: _Gone) -> None:
        is_back = gone.node in self._cluster.roster.members
        text = f"{gone.marker.subject} is {'back' if is_back else 'replaced or forgotten'}."
        log.info("%s", text)
        if self._webhook and is_back and gone.node in self._posted:
            identity = f"{gone.node} {gone.marker.gone_at}"
            await self._webhook.tell("node_back", identity, text, node=gone.node)
        self._posted.discard(gone.node)

    # Forgetting them.

    async def _drop(self, etcd: Etcd, gone: _Gone, dropped: list[str]) -> bool:
        """Delete some runs' keys, and with the last of them the marker. True if that has gone."""
        left = iter(dropped)
        while batch := list(itertools.islice(left, _KEYS_A_WRITE)):
            await etcd.write(dict.fromkeys(batch))
        for key in dropped:
            del gone.runs[key]
        return await self._write(etcd, gone, gone.marker if gone.runs else None) and not gone.runs

    def runs_in(self, ref: str) -> list[Run]:
        """List the gone nodes' runs that a ref covers whole."""
        every = [run for gone in self._gone.values() for run in gone.runs.values()]
        covered = set(refs.select(ref, {run.name for run in every}))
        return [run for run in every if run.name in covered]

    def find(self, name: str) -> list[str]:
        """Return the ids of the gone nodes with this id, address or host."""
        gone = self._gone.values()
        if found := [g.node for g in gone if name in (g.node, g.marker.address, g.marker.host)]:
            return found
        if any(name in (each.id, each.address) for each in self._cluster.roster.members.values()):
            raise CkptdError(f"The node {name} is a member. Only one that is gone is forgotten.")
        raise NoMatch(f"No node that is gone has the id, address or host '{name}'.")

    async def forget(self, *, nodes: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        """Drop some gone nodes, and what any of them has left of the runs with these names."""
        nodes, names = set(nodes), set(names)
        async with self._turn:
            for node, gone in self._gone.items():
                dropped = [k for k, run in gone.runs.items() if node in nodes or run.name in names]
                if not (dropped or node in nodes):
                    continue
                try:
                    if not (etcd := self._member.etcd):
                        raise EtcdError("this daemon is cut off from it")
                    if not await self._drop(etcd, gone, dropped) and not gone.runs:
                        raise EtcdError("the node's keys have just changed")
                except EtcdError as error:
                    raise CkptdError(f"Cannot forget the node {node} in etcd: {error}.") from None
        await self._look()


def _encode(run: Run) -> bytes:
    """Keep the first and the newest bad save, and no mirror, which goes with the node."""

    def brief(report: Report) -> Report:
        return replace(report, findings=report.findings[:1], mirrored=False)

    newest, last_good = run.newest and brief(run.newest), run.last_good and brief(run.last_good)
    bad = list(map(brief, run.bad[:1] + run.bad[1:][-1:]))
    run = replace(run, newest=newest, last_good=last_good, bad=bad)
    return wire.encode_run(run).SerializeToString()


def _decode(entry: Entry) -> Run | None:
    try:
        run: Run = wire.decode(pb.RunsResponse.FromString(entry.value or b""))
    except DecodeError as error:
        log.warning("Ignoring the key %s in etcd: %s.", entry.key, error)
        return None
    return run


def _worst_first(gone: _Gone) -> list[Run]:
    return sorted(gone.runs.values(), key=lambda run: (not run.bad, run.name))


def _in_words(run: Run) -> str:
    return f"{run.name} was {run.status}."
