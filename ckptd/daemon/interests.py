"""Which evaluators, and which followers of a best save, are there or have only just left."""

import asyncio
import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator

from ckptd.cluster import keys
from ckptd.cluster.etcd import Entry
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.store import backlog, refs
from ckptd.store.catalog import Interest
from ckptd.store.ledger import Ledger
from ckptd.system.waiting import until_set
from ckptd.types.text import plural
from ckptd.v1.status import Busy

LINGER_SECONDS = 300  # long enough for either side to restart
MOST_INTERESTS = 1000
_BETWEEN_CALLS_SECONDS = 5  # an evaluator makes a new call for each save
_STORED = ("interests", "all")

log = logging.getLogger(__name__)


class Interests:
    """The only writer of `Catalog.interests`, which retention heeds. Event loop only.

    One holds while a call to any node has it, and then lingers. They are stored, so that a daemon
    that starts keeps each backlog until its evaluator has found it again.
    """

    def __init__(self, ledger: Ledger, member: EtcdMember | None) -> None:
        self._ledger, self._member, self._all = ledger, member, ledger.catalog.interests
        self._calls: Counter[Interest] = Counter()
        self._elsewhere: dict[str, Interest] = {}  # by its key in etcd
        self._left_at: dict[Interest, float] = {}
        self._changed = asyncio.Event()
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._all.update([Interest(*each) for each in json.loads(ledger.disk.get(*_STORED))])
        self.restored_at = time.monotonic() if self._all else 0
        self._left_at = dict.fromkeys(self._all, time.monotonic())
        if member:
            member.listeners[keys.INTERESTS] = self._hear

    @contextlib.contextmanager
    def holding(self, interest: Interest, *, may_end: bool = True) -> Iterator[None]:
        """If the block runs to its end and `may_end`, the interest does not linger."""
        if interest not in self._all and len(self._all) >= MOST_INTERESTS:
            raise Busy(f"The daemon keeps saves for {MOST_INTERESTS:,} callers, and for no more.")
        self._calls[interest] += 1
        self._announce(interest)
        self._add(interest)
        try:
            yield
        finally:
            self._calls -= Counter([interest])
            self._announce(interest)
            self._left_at[interest] = time.monotonic()
        if may_end:
            self.end(interest)

    def end(self, interest: Interest) -> None:
        """Let go of its saves now, unless another call has it."""
        if interest in self._all and not self._is_held(interest):
            self._all.remove(interest)
            self._left_at.pop(interest, None)
            self._review(interest)

    def present(self) -> list[Interest]:
        since = time.monotonic() - _BETWEEN_CALLS_SECONDS
        return [i for i in self._all if self._is_held(i) or self._left_at.get(i, 0) > since]

    def _is_held(self, interest: Interest) -> bool:
        return interest in self._calls or interest in self._elsewhere.values()

    def _add(self, interest: Interest) -> None:
        if interest not in self._all:
            self._all.add(interest)
            self._review(interest)

    def _review(self, interest: Interest) -> None:
        catalog = self._ledger.catalog
        for ref in {interest.ref, refs.split(interest.ref)[0]}:
            for series in {record.series for record in refs.matching(catalog, ref)[0]}:
                self._ledger.review(series)
        self._changed.set()

    def _announce(self, interest: Interest) -> None:
        if self._member:
            key, text = keys.interest(self._ledger.others.node, interest), json.dumps(interest)
            self._member.want(key, text.encode() if interest in self._calls else None)

    def _hear(self, entries: list[Entry]) -> None:
        for key, value, _ in entries:
            if keys.parse(key)[1] == self._ledger.others.node:
                continue
            if gone := self._elsewhere.pop(key, None):
                self._left_at[gone] = time.monotonic()
            try:
                if value:
                    self._add(self._elsewhere.setdefault(key, Interest(*json.loads(value))))
            except (ValueError, TypeError) as error:
                self._elsewhere.pop(key, None)
                log.warning("Ignoring the key %s in etcd: %s.", key, error)

    def end_lapsed(self, now: float) -> None:
        for interest, left_at in list(self._left_at.items()):
            if now > left_at + LINGER_SECONDS and not self._is_held(interest):
                if saves := backlog.awaiting(self._ledger.catalog, interest):
                    text = "The evaluator %s of %s has gone. %s of its backlog may now be dropped."
                    log.warning(text, interest.evaluator, interest.ref, plural(len(saves), "save"))
                self.end(interest)

    async def run(self) -> None:
        while True:
            if await until_set(self._changed, LINGER_SECONDS / 30):
                self._changed.clear()
                data = json.dumps(sorted(self._all)).encode()
                with contextlib.suppress(OSError):  # a full store has no backlog to keep
                    await asyncio.to_thread(self._ledger.disk.put, *_STORED, data)
            self.end_lapsed(time.monotonic())
