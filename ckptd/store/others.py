"""The seam between a daemon and the other nodes and the object store.

`Others` is what a daemon with neither has. `cluster.cluster.Cluster` overrides it, so the rest of
the daemon calls `Ledger.others` and need not ask whether there is a cluster.
"""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple

from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store.catalog import Catalog
from ckptd.store.marks import Mark
from ckptd.store.pieces import Reach, Tree
from ckptd.store.reading import Mirror
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError
from ckptd.types.node import Node

_NEEDS_ETCD = "The files of that version are on other nodes. That needs --etcd."


class Outage(NamedTuple):
    """The failure of etcd or of the object store. It lasts until the service works again."""

    service: str  # "etcd", or the object store's URL
    reason: str  # the latest
    since: float  # seconds since the epoch

    @classmethod
    def after(cls, before: "Outage | None", service: str, reason: str) -> "Outage":
        """Make the outage for a new failure, which continues the one before it if there is one."""
        return cls(service, reason, before.since if before else time.time())


class Others:
    """No other node, and no object store. Event loop only."""

    node = ""  # this one's id among them
    is_alone = True

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog  # this node's saves and theirs, which is what clients are told of

    # What the ledger tells and asks.

    def series_changed(self, series: str) -> None:
        """Take note that this node's records or mirrors of a series have changed."""

    def marked(self, mark: Mark) -> None:
        """Pass on a mark that this node has just stored."""

    def unmarked(self, mark: Mark) -> None:
        """Withdraw an old scoring that this node has just dropped."""

    def surplus(self, series: str) -> set[str]:
        """Return the versions that may go, though this node's own rules would keep them."""
        return set()

    def holds_on_to(self, version: str) -> bool:
        """Whether a mirror must stay, though this node's own rules would let it go."""
        return False

    def is_known_whole(self, record: Record) -> bool:
        """Whether a save may take another's place as the best. A piece of it is not enough."""
        return not record.pieces or self.catalog.is_mirrored(record)

    def awaits_upload(self, version: str) -> bool:
        return False

    # What the judge asks.

    def clocks(self) -> tuple[int | None, int]:
        """Return the moment for a save that is made now, and how far this clock is ahead, in ns."""
        return None, 0

    def claim(self, checkpoint: Checkpoint) -> AbstractAsyncContextManager[Record | bool]:
        """Yield another node's verdict on a save, or else whether this node is to judge it now."""
        return nullcontext(True)

    # What clients' calls ask.

    def nodes(self) -> list[Node]:
        return []

    def troubles(self) -> list[Outage]:
        return []

    def addresses(self, version: str) -> list[str]:
        """Return the addresses of the other nodes that hold a version's mirror."""
        return []

    def whole_of(self, share: Record) -> Record | None:
        """Return the verdict on the checkpoint that a share has gone into."""
        return None

    def require_informed(self) -> None:
        """Raise `Busy` if there may be saves that this node has yet to hear of.

        A job that is told that there is no checkpoint starts from scratch.
        """

    async def catch_up(self) -> None:
        """Wait until the marks that this node has heard of are in its catalog."""

    async def flush(self) -> None:
        """Wait briefly until a client that goes to another node would find this node's news."""

    async def ask_to_keep(self, record: Record, reader: str = "") -> None:
        """Have another node lease the version, making its mirror again if none has one."""

    async def bring(self, record: Record) -> None:
        """Put a version's files in this node's store, or stop claiming that it has a mirror."""
        raise CkptdError(_NEEDS_ETCD)

    def forward(self, method: str, request: Any, version: str) -> AsyncIterator[bytes] | None:
        """Pass on a call for a version that is not here. Returns None if there is nobody to ask.

        The answers raise `Unavailable` if no node gives any.
        """
        return None

    # What is asked about a mirror that has only its manifest here.

    async def is_whole(self, version: str) -> bool:
        """Whether each of its pieces is on some node."""
        return False

    async def open_spread(self, version: str) -> Mirror:
        """Open it so that each file is read from the nodes that hold that."""
        raise CkptdError(_NEEDS_ETCD)

    async def locate_spread(self, version: str) -> tuple[Reach, Tree]:
        """Return what a worker needs in order to read its files."""
        raise CkptdError(_NEEDS_ETCD)

    async def own_files(self, version: str) -> list[str] | None:
        """Return the paths that this node had, or None if it had them all."""
        return None

    # Starting and stopping.

    async def until_tried(self) -> None:
        """Wait until etcd and the object store have each been tried once."""

    async def hand_over(self) -> None:
        """Wait for the uploads and replicas that are due, since this node's disk may go with it."""

    async def leave(self) -> None:
        """Withdraw this node's keys from etcd."""
