"""Daemons that watch one shared directory: one judges each save, and the others take its word."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from ckptd.cluster import keys
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.holdings import REMOTE
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store.record import Fate, Record

_NOTICEABLE_SKEW_SECONDS = 3  # etcd states its time to the second
_NEWS_SECONDS = 0.25  # for a peer's verdict to come through etcd


class Claims:
    """The judge's coordinator in a cluster. A claim is a key in etcd. Event loop only."""

    def __init__(self, cluster: Cluster) -> None:
        self.node, self._member, self._holdings = cluster.node, cluster.member, cluster.holdings
        self._roster = cluster.roster
        self._has_met_rivals = False

    def clocks(self) -> tuple[int | None, int]:
        """A save that is made now is later than any that this node has heard of."""
        seconds = self._member.clock.seconds if self._member else 0
        skew_ns = int(seconds * 1e9) if abs(seconds) > _NOTICEABLE_SKEW_SECONDS else 0
        return max(time.time_ns() - skew_ns, self._holdings.latest_moment_ns + 1), skew_ns

    @contextlib.asynccontextmanager
    async def claim(self, checkpoint: Checkpoint) -> AsyncIterator[Record | bool]:
        if self._member is None:
            yield True
        elif verdict := self._peers_verdict(checkpoint):
            yield verdict
        elif not await self._member.claim(key := self._key(checkpoint)):
            self._has_met_rivals = True
            yield False
        else:
            try:  # a verdict is announced before its claim ends, so look once more
                if self._has_met_rivals and not keys.is_public(key):
                    await asyncio.sleep(_NEWS_SECONDS)
                yield self._peers_verdict(checkpoint) or True
            finally:
                self._member.release(key)

    def _key(self, checkpoint: Checkpoint) -> str:
        """With --node-local every node claims its own directory, which is no news to others."""
        roster, key = self._roster, keys.claim(checkpoint)
        is_own = checkpoint.is_directory and self.node in roster.gatherers
        are_all_local = roster.watchers(checkpoint.name) <= roster.gatherers
        return keys.unheard(key) if is_own and are_all_local else key

    def _peers_verdict(self, checkpoint: Checkpoint) -> Record | None:
        name, stamp = checkpoint.name, checkpoint.stamp
        for node, theirs, *_ in self._holdings.named(name):
            is_first_hand = node not in (self.node, REMOTE) and not theirs.is_foreign
            if is_first_hand and theirs.stamp.same_save(stamp):
                return replace(theirs, stamp=stamp, source=Fate.PRESENT)
        return None
