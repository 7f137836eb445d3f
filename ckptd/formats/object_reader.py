"""Reading an object by ranges, each on the condition that it is still the one that was listed.

A request takes as long as some megabytes do. So a large read, or a run of small ones that lie
close together, takes whole blocks and has the next ones fetched meanwhile. Any other takes pages,
unless it was announced with `expect`, which fetches many small spots at once.

A DCP shard's tensors of under 1 MiB are thus found by reading whole blocks. If those are more than
the 192 MiB of blocks that are kept, they are read twice.
"""

import errno
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from cachetools import LRUCache

from ckptd.formats.reader import Reader, SourceChanged
from ckptd.system import prefixes
from ckptd.system.prefixes import Entry
from ckptd.types.stamp import Stamp

BLOCK_BYTES = 8 << 20
_PAGE_BYTES = 128 << 10  # most often it holds a zip's whole directory
_SPOT_BYTES = 4096
_HEAD_BYTES, _HEADS = 2048, 8192  # by which each listing of a directory tells what its files are
_AHEAD = 8  # blocks
# A pass has up to 8 threads, each a block ahead of the last.
_KEPT = {BLOCK_BYTES: 3 * _AHEAD, _PAGE_BYTES: 128, _SPOT_BYTES: 4096}
_CLOSE_BYTES, _RUN = 1 << 20, 4

_fetchers = ThreadPoolExecutor(2 * _AHEAD, "ckptd-ranges")

_Range = tuple[Entry, int, int]  # with its size, and its number among those of that size


def _fetch(entry: Entry, start: int, size_bytes: int) -> memoryview:
    data = prefixes.read(entry, start, min(start + size_bytes, entry.size_bytes or 0))
    if data is None:
        raise SourceChanged
    return data


@functools.lru_cache(_HEADS)
def _head(entry: Entry) -> bytes:
    return bytes(_fetch(entry, 0, _HEAD_BYTES))


class Ranges:
    """Fetches ranges of objects, and caches one pass's latest. Any thread may use it."""

    def __init__(self, spend: Callable[[int], None] | None = None) -> None:
        self.failures: dict[str, OSError] = {}  # by object, unless it was only refused
        self._spend = spend
        self._lock = threading.Lock()  # the caches have none, and only `in` leaves one unchanged
        self._kept: dict[int, LRUCache[_Range, Future[memoryview]]] = {
            size_bytes: LRUCache(count) for size_bytes, count in _KEPT.items()
        }

    def has(self, which: _Range) -> bool:
        return which in self._kept[which[1]]

    def get(self, which: _Range) -> memoryview:
        """Return a range, fetching it on this thread unless another has begun to."""
        future = self._future(which)[0]
        self._fill(which, future)
        return future.result()

    def ask_for(self, which: _Range) -> None:
        """Have a range fetched in the background, unless it is in the cache."""
        future, is_new = self._future(which)
        if is_new:
            _fetchers.submit(self._fill_if_kept, which, future)

    def drop(self, entry: Entry) -> None:
        with self._lock:
            for kept in self._kept.values():
                for which in [which for which in kept if which[0] == entry]:
                    del kept[which]

    def _future(self, which: _Range) -> tuple[Future[memoryview], bool]:
        new = Future[memoryview]()
        with self._lock:
            future = self._kept[which[1]].setdefault(which, new)
        return future, future is new

    def _fill_if_kept(self, which: _Range, future: Future[memoryview]) -> None:
        if self.has(which):
            self._fill(which, future)

    def _fill(self, which: _Range, future: Future[memoryview]) -> None:
        with self._lock:
            if future.running() or future.done():
                return
            future.set_running_or_notify_cancel()
        entry, size_bytes, number = which
        try:
            data = _fetch(entry, number * size_bytes, size_bytes)
            if self._spend:
                self._spend(len(data))
        except BaseException as error:  # whoever waits for it raises it
            future.set_exception(error)
        else:
            future.set_result(data)


class _Misses(threading.local):
    """Counts each thread's run of small, close reads that missed the cache."""

    last_offset = in_a_row = 0

    def add(self, offset: int) -> None:
        is_close = 0 < offset - self.last_offset <= _CLOSE_BYTES
        self.last_offset, self.in_a_row = offset, self.in_a_row + 1 if is_close else 0


class ObjectReader(Reader):
    """Reads one object, as it was listed. Any thread may use it."""

    def __init__(self, entry: Entry, ranges: Ranges) -> None:
        self.stamp = Stamp.of(entry.stat())
        self.size_bytes = self.stamp.size_bytes
        self._entry, self._ranges = entry, ranges
        self._misses = _Misses()

    def close(self) -> None:
        self._ranges.drop(self._entry)

    def ensure_unchanged(self) -> None:
        """Do nothing, since each range was checked as it was fetched.

        An object that is replaced afterwards leaves those as good as before.
        """

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        entry, has = self._entry, self._ranges.has
        if self.size_bytes <= BLOCK_BYTES:  # a few requests bring all of it
            return
        for offset, size_bytes in islice(ranges, _KEPT[_SPOT_BYTES] // 2):
            is_held = any(has((entry, size, offset // size)) for size in (BLOCK_BYTES, _PAGE_BYTES))
            if not is_held and 0 < size_bytes <= _SPOT_BYTES:
                for at in (offset, offset + size_bytes - 1):
                    if at < self.size_bytes:
                        self._ranges.ask_for((entry, _SPOT_BYTES, at // _SPOT_BYTES))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer and offset + len(buffer) > self.size_bytes:
            raise SourceChanged  # as a file that is shorter than it was
        is_large = len(buffer) > 2 * _PAGE_BYTES
        try:
            while buffer:
                data = self._starting_at(offset, len(buffer), is_large)[: len(buffer)]
                buffer[: len(data)] = data
                buffer, offset = buffer[len(data) :], offset + len(data)
        except OSError as error:
            if error.errno != errno.EACCES:
                self._ranges.failures[self._entry.path] = error
            raise

    def _starting_at(self, offset: int, size_bytes: int, is_large: bool) -> memoryview:
        entry, ranges = self._entry, self._ranges
        if offset + size_bytes <= _HEAD_BYTES:
            return memoryview(_head(entry))[offset:]
        number, page = offset // BLOCK_BYTES, (entry, _PAGE_BYTES, offset // _PAGE_BYTES)
        if not (is_large or ranges.has((entry, BLOCK_BYTES, number))):
            spot = entry, _SPOT_BYTES, offset // _SPOT_BYTES
            if size_bytes <= _SPOT_BYTES and ranges.has(spot):
                return ranges.get(spot)[offset % _SPOT_BYTES :]
            if not ranges.has(page):
                self._misses.add(offset)
            if ranges.has(page) or self._misses.in_a_row < _RUN:
                return ranges.get(page)[offset % _PAGE_BYTES :]
        if ranges.has((entry, BLOCK_BYTES, number - 1)):
            last = min(number + _AHEAD, (self.size_bytes - 1) // BLOCK_BYTES)
            for later in range(number + 1, last + 1):
                ranges.ask_for((entry, BLOCK_BYTES, later))
        return ranges.get((entry, BLOCK_BYTES, number))[offset % BLOCK_BYTES :]


def expect(reader: Reader, ranges: Iterable[tuple[int, int]]) -> None:
    """Announce small, scattered reads by offset and size. Only an object gains by it."""
    if announce := getattr(reader, "expect", None):
        announce(ranges)
