"""The periodic scan of a prefix in an object store: one flat listing, whatever its depth."""

import asyncio
import errno
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ckptd.system import prefixes
from ckptd.system.prefixes import Entry, Listings
from ckptd.system.waiting import until_set
from ckptd.watch.blocking import BlockingCalls
from ckptd.watch.scan import Scan

_OBJECTS_AN_INTERVAL = 10_000  # ten requests. Each is paid for, so more are listed less often


class _Tree(NamedTuple):
    fingerprints: dict[str, int]  # by directory
    objects: int
    newest_second: int
    listings: Listings | None


class PrefixScanner:
    """Remembers one number for each directory. Paths are relative to the prefix, which is ""."""

    def __init__(self, url: str, enter: Callable[[str], bool], patience_seconds: float) -> None:
        self._url, self._enter, self._patience_seconds = url, enter, patience_seconds
        self._fingerprints: dict[str, int] = {}
        self._is_first = True
        self._calls = BlockingCalls[_Tree | OSError](self._take)
        self._answers: list[_Tree | OSError] = []
        self._answered = asyncio.Event()
        self._heard_at = 0.0  # the listing's thread writes it

    async def scan(self) -> Scan:
        found, is_first = await self._answer(), self._is_first
        self._is_first = False
        if isinstance(found, OSError):  # nothing is known to have changed, least of all to be gone
            (failed := Listings()).failures[self._url] = found
            return Scan(errors={"": found}, newest_ctime_ns=time.time_ns(), listings=failed)
        before, now = self._fingerprints, found.fingerprints
        self._fingerprints = now
        changed = (d for d in {*now, *before} if now.get(d) != before.get(d))
        return Scan(
            [directory for directory in changed if not directory or self._enter(directory)],
            newest_ctime_ns=found.newest_second * 10**9,
            intervals=max(1, found.objects / _OBJECTS_AN_INTERVAL),
            is_empty=not found.objects,
            listings=found.listings if is_first else None,
        )

    async def _answer(self) -> _Tree | OSError:
        """A listing may be long, but not silent. One that is given up on serves a later scan."""
        self._answered.clear()
        if not self._answers:
            self._answers += (await self._calls.run([""], self._list)).values()
        while not self._answers:
            left = self._heard_at + self._patience_seconds - time.monotonic()
            if left <= 0:
                return OSError(errno.ETIMEDOUT, "The object store does not answer", self._url)
            await until_set(self._answered, left)
        return self._answers.pop()

    def _take(self, _: str, found: _Tree | OSError) -> None:
        self._answers.append(found)
        self._answered.set()

    def _list(self, _: str) -> _Tree | OSError:
        try:
            if not self._is_first:
                return self._summary(self._objects(), None)
            objects, listings = list(self._objects()), Listings()
        except OSError as error:
            return error
        listings.take_tree(self._url, objects)
        return self._summary(objects, listings)

    def _objects(self) -> Iterator[Entry]:
        self._heard_at = time.monotonic()
        for entry in prefixes.objects_below(self._url):
            self._heard_at = time.monotonic()
            yield entry

    def _summary(self, objects: Iterable[Entry], listings: Listings | None) -> _Tree:
        totals: dict[str, int] = defaultdict(int)
        count = newest = 0
        for entry in objects:
            count, newest = count + 1, max(newest, entry.second)
            totals[entry.path[len(self._url) + 1 :].rpartition("/")[0]] += hash(entry)
        for directory in list(totals):
            is_counted = False
            while directory and not is_counted:
                above = directory.rpartition("/")[0]
                is_counted = above in totals
                totals[above] += hash(directory)
                directory = above
        return _Tree(dict(totals), count, newest, listings)
