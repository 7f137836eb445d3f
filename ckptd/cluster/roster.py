"""The members of the cluster, and which of them to turn to for a version."""

import json
import logging
import os
import random
import time
from dataclasses import replace

from blake3 import blake3

from ckptd._version import __version__
from ckptd.cluster.holdings import Holding, Holdings
from ckptd.cluster.peers import Peers
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import Broadcast
from ckptd.types.node import Node

_STAND_IN_SECONDS = 600  # after which any holder sends an upload that is still due
_RELEASE = __version__.split(".")[:2]  # daemons that differ only in the third number work together

log = logging.getLogger(__name__)


def in_order_for(series: str, nodes: set[str]) -> list[str]:
    """Every node works out the same order, and a series' versions go to the same nodes."""
    return sorted(nodes, key=lambda node: blake3(os.fsencode(node + series)).digest())


class Roster:
    """Owns the members as etcd last told of them, this node among them. Event loop only."""

    def __init__(self, node: str, remote: str | None, holdings: Holdings, peers: Peers) -> None:
        self.node = node
        self.changed = Broadcast()  # when the members or the holdings have
        self.members: dict[str, Node] = {}
        self.last_addresses: dict[str, str] = {}  # of those that have left too
        self.gatherers: set[str] = set()  # the members that have --node-local
        self.pulls: dict[str, frozenset[str]] = {}  # each member's --pull
        self._remotes: dict[str, str | None] = {}  # by member
        self._remote, self._holdings, self._peers = remote, holdings, peers

    def hear(self, node: str, value: bytes | None) -> None:
        self.members.pop(node, None)
        self.pulls.pop(node, None)
        self.gatherers.discard(node)
        if value:
            content = json.loads(value)
            self._peers.connection(address := str(content["address"]))
            roots = list(map(str, content["roots"]))
            self.members[node] = Node(
                id=node, address=address, release=str(content["release"]), roots=roots
            )
            self.last_addresses[node], self._remotes[node] = address, content.get("remote")
            self.gatherers |= {node} if content.get("is_node_local") else set()
            self.pulls[node] = frozenset(map(str, content.get("pull", ())))
            self._warn_of_same_address(node)
            if (release := self.members[node].release).split(".")[:2] != _RELEASE:
                log.error(
                    "The node at %s runs ckptd %s, which cannot work with this one. Give every "
                    "daemon of the cluster the same release.",
                    address,
                    release,
                )

    def _warn_of_same_address(self, heard: str) -> None:
        """Warn of a node with this one's address, as when two machines both listen on loopback."""
        if own := self.members.get(self.node):
            for other in self.members.values() if heard == self.node else [self.members[heard]]:
                if other.id != own.id and other.address == own.address:
                    log.warning(
                        "The node %s also has the address %s. Unless this daemon has replaced it, "
                        "give each a --grpc and an --advertise that the other can reach.",
                        *(other.id, own.address),
                    )

    def watchers(self, name: str) -> set[str]:
        """The members that watch a directory with the name of this checkpoint's root."""
        root = name.partition("/")[0]
        return {node for node, member in self.members.items() if root in member.roots}

    def is_my_turn_to_upload(self, record: Record, due_since: float) -> bool:
        """Its maker; else the first copy in the series' order, which is one that all know of."""
        rivals = [
            holding
            for holding in self._holdings.of(record.version)
            if holding.size_bytes is not None
            and (holding.node == self.node or self._remotes.get(holding.node) == self._remote)
        ]
        makers = {h.node for h in rivals if h.record.source is not Fate.ELSEWHERE}
        order = sorted(makers) or in_order_for(record.series, {h.node for h in rivals})
        return order[:1] in ([], [self.node]) or time.time() > due_since + _STAND_IN_SECONDS

    def nodes(self) -> list[Node]:
        sizes: dict[str, dict[str, int]] = {node: {} for node in self.members}
        for series in self._holdings.catalog.by_series:
            for node, record, size_bytes, *_ in self._holdings.in_series(series):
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
            h for h in self._holdings.of(version) if h.node != self.node and h.node in self.members
        ]
