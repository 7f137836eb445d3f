"""Daemons that watch one shared directory: one judges each save, and the others take its word."""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from blake3 import blake3

from ckptd.cluster.cluster import Cluster
from ckptd.cluster.holdings import REMOTE
from ckptd.judge.tracker import Pending
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate

_ASK_AGAIN_SECONDS = 0.1


class Claims:
    def __init__(self, cluster: Cluster, ledger: Ledger) -> None:
        self._cluster, self._ledger = cluster, ledger

    @contextlib.asynccontextmanager
    async def take(self, pending: Pending) -> AsyncIterator[bool]:
        """Whether this node is to judge it. If not, it has a result or is due again soon."""
        member, checkpoint = self._cluster.member, pending.checkpoint
        assert member
        digest = blake3(os.fsencode(f"{checkpoint.name} {checkpoint.stamp.identity}")).hexdigest(12)
        if pending.is_recheck:
            yield True
        elif await self._adopt(pending):
            yield False
        elif not await member.claim(key := f"claims/{digest}"):
            pending.not_before = time.monotonic() + _ASK_AGAIN_SECONDS
            yield False
        else:
            try:
                yield not await self._adopt(pending)  # a verdict is announced before its claim ends
            finally:
                member.release(key)

    async def _adopt(self, pending: Pending) -> bool:
        name, stamp = pending.checkpoint.name, pending.checkpoint.stamp
        for node, theirs, _, _ in self._cluster.holdings.in_series(pending.series):
            is_first_hand = node not in (self._cluster.node, REMOTE) and not theirs.is_foreign
            if is_first_hand and theirs.name == name and theirs.stamp.same_save(stamp):
                record = replace(theirs, stamp=stamp, source=Fate.PRESENT)
                await self._ledger.publish(record, None)
                self._ledger.set_fate(record, pending.fate)
                pending.result = record
                return True
        return False
