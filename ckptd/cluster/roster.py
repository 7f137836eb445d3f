"""The members of the cluster, and which of them to turn to for a version."""

import json
import logging
import os
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from blake3 import blake3

from ckptd._version import __version__
from ckptd.client.connection import Connection, Credentials
from ckptd.cluster.holdings import Holdings
from ckptd.store.record import Fate, Record
from ckptd.system.waiting import Broadcast
from ckptd.types.node import Node

_STAND_IN_SECONDS = 600  # after which any holder sends an upload that is still due
_RELEASE = __version__.split(".")[:2]  # daemons that differ only in the third number work together

log = logging.getLogger(__name__)


def in_order_for(series: str, nodes: set[str]) -> list[str]:
    """Sort nodes in an order that all work out alike, so a series' versions go to the same ones."""
    return sorted(nodes, key=lambda node: blake3(os.fsencode(node + series)).digest())


class Roster:
    """Owns the members as etcd last told of them, this node among them. Event loop only."""

    def __init__(
        self, node: str, remote: str | None, holdings: Holdings, is_connected: Callable[[], bool]
    ) -> None:
        self.node = node
        self.is_connected = is_connected  # to etcd; while it is not, all this may be out of date
        self.changed = Broadcast()  # when the members or the holdings have
        self.members: dict[str, Node] = {}
        self.last_addresses: dict[str, str] = {}  # of those that have left too
        self.gatherers: set[str] = set()  # the members that have --node-local
        self.pulls: dict[str, frozenset[str]] = {}  # each member's --pull
        self._remotes: dict[str, str | None] = {}  # by member
        self._remote, self._holdings = remote, holdings

    def hear(self, node: str, value: bytes | None) -> None:
        self.members.pop(node, None)
        self.pulls.pop(node, None)
        self.gatherers.discard(node)
        if value:
            content = json.loads(value)
            Connection(address := str(content["address"]), Credentials())  # or it is no address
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
                        other.id,
                        own.address,
                    )

    def addresses_of(self, nodes: Iterable[str]) -> list[str]:
        """List the addresses of those nodes that are members, each once."""
        return [self.members[node].address for node in dict.fromkeys(nodes) if node in self.members]

    def watchers(self, name: str) -> set[str]:
        """Return the members that watch a directory with the name of this checkpoint's root."""
        root = name.partition("/")[0]
        return {node for node, member in self.members.items() if root in member.roots}

    def is_my_turn_to_upload(self, record: Record, due_since: float) -> bool:
        """Whether this node is to upload a save.

        That falls to its maker, or else to the first announced copy in the series' order.
        """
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
        """List the other nodes with a mirror, in random order but with the trainers' last."""
        held = [h for h in self._holdings.on_others(version) if h.size_bytes is not None]
        random.shuffle(held)
        copies = [h for h in held if h.record.source is Fate.ELSEWHERE]
        chosen = copies if only_copies else copies + held
        return self.addresses_of(holding.node for holding in chosen)

    def sources(self, version: str) -> list[str]:
        """List the addresses of the other nodes that could make a version's mirror again."""
        others = self._holdings.on_others(version)
        return self.addresses_of(h.node for h in others if h.record.source is Fate.PRESENT)
