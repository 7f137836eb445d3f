"""What judging needs to know of other nodes."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store.record import Record


class Coordinator(Protocol):
    """`cluster.claims.Claims` is one, and `Alone` another."""

    node: str

    def clocks(self) -> tuple[int | None, int]:
        """In ns: the moment for a save that is made now, and how far this host's clock is ahead."""

    def claim(self, checkpoint: Checkpoint) -> AbstractAsyncContextManager[Record | bool]:
        """A peer's verdict on it; else whether this node is to judge it now."""


class Alone:
    """The coordinator of a daemon that is in no cluster."""

    node = ""

    def clocks(self) -> tuple[int | None, int]:
        return None, 0

    def claim(self, checkpoint: Checkpoint) -> AbstractAsyncContextManager[Record | bool]:
        return nullcontext(True)
