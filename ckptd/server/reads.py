"""Getting bytes out of the store for any route: leased, counted, and never from a rotten mirror."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ckptd.server.calls import Backend, is_copying
from ckptd.store import mirrors
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.manifest import CHUNK_BYTES, MirrorFile
from ckptd.types.text import shorten
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1.status import Busy, Lost, OutOfRange

MOST_TRANSFERS = 256
_READ_AHEAD_BYTES = 2 * CHUNK_BYTES

Range = tuple[int, int, int]  # a file, an offset and a size of at most one chunk
_T = TypeVar("_T")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class MirrorReads:
    """Owns the count of transfers. Event loop only; the reads themselves run on threads.

    `mend` withdraws a rotten version, and returns once it has been rebuilt or cannot be.
    """

    _ledger: Ledger
    _backend: Backend
    _mend: Callable[[str, str], Awaitable[None]]

    def __post_init__(self) -> None:
        self.transfers = 0
        self.last_used_at = 0.0
        self._repairs: dict[str, asyncio.Future[None]] = {}
        # Two nodes that pass on each other's bytes must leave threads to send their own.
        self._relays = ThreadPoolExecutor(MOST_TRANSFERS, "ckptd-relay")

    async def resolve(
        self, ref: str, only: str | None = None, *, reader: str = "", spread: bool = False
    ) -> Record:
        """Resolve a ref, and have its mirror here. One that is damaged is rebuilt, or passed over.

        With `only`, the mirror's other files are not looked at. With `spread`, it is enough that
        other nodes have the files.
        """
        self.note_use()
        catalog, others = self._ledger.catalog, self._ledger.others
        while True:
            record = await self._backend.resolve(ref, reader)
            if (version := record.version) in catalog.manifest_only:
                if await others.is_whole(version):
                    if spread:
                        return record
                elif (await self._backend.resolve(ref, reader)).version != version:
                    continue
            if not catalog.has_files(version):
                await others.bring(record)
            elif await asyncio.to_thread(_looks_whole, self._ledger.disk.mirror(version), only):
                return record
            else:
                await self._repair(version, "a file is missing or has the wrong size")

    def has(self, version: str) -> bool:
        return version in self._ledger.catalog.mirror_bytes

    def note_use(self) -> None:
        self.last_used_at = time.monotonic()

    def lease(self, version: str) -> None:
        leases = self._ledger.leases
        (leases.renew_briefly if is_copying.get() else leases.renew)(version)

    async def open(self, version: str) -> Mirror:
        if version in self._ledger.catalog.manifest_only:
            return await self.attempt(version, lambda _: self._ledger.others.open_spread(version))
        return await self.consult(version, lambda mirror: mirror)

    async def consult(self, version: str, question: Callable[[Mirror], _T]) -> _T:
        """Run a blocking function on a mirror, and again if that had to be rebuilt."""

        def ask(directory: Path) -> _T:
            return question(Mirror(directory, shared=True))

        return await self.attempt(version, lambda directory: asyncio.to_thread(ask, directory))

    async def attempt(self, version: str, work: Callable[[Path], Awaitable[_T]]) -> _T:
        """Work on a mirror's directory. If that raises `Rotten`, mend it and work once more."""
        # Another daemon does not wait for a repair, since that may be waiting for its own.
        if (repair := self._repairs.get(version)) and not is_copying.get():
            await asyncio.wait([repair])
        if not self.has(version):
            raise NoMatch(f"There is no mirror of version '{shorten(version, 50)}'.")
        self.lease(version)
        directory = self._ledger.disk.mirror(version)
        with as_plain_error(version):
            try:
                return await work(directory)
            except Rotten as rot:
                await self._repair(version, str(rot))
                if not self.has(version):
                    raise
            return await work(directory)

    async def _repair(self, version: str, problem: str) -> None:
        if version not in self._repairs:
            self._repairs[version] = asyncio.ensure_future(self._mend(version, problem))
            self._repairs[version].add_done_callback(lambda _: self._repairs.pop(version))
        await asyncio.shield(self._repairs[version])

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        """Count a transfer, or raise `Busy`. Each holds some MiB, so their number is bounded."""
        # Another daemon's read may be what the transfers here are waiting for.
        if self.transfers >= MOST_TRANSFERS * (2 if is_copying.get() else 1):
            raise Busy(f"The daemon is busy with {MOST_TRANSFERS} transfers. Try again soon.")
        self.transfers += 1
        try:
            yield
        finally:
            self.transfers -= 1
            self.note_use()

    async def stream(
        self, mirror: Mirror, ranges: Iterator[Range], read: Callable[[Mirror, Range], _T]
    ) -> AsyncIterator[_T]:
        version, loop = mirror.directory.name, asyncio.get_running_loop()
        threads = self._relays if version in self._ledger.catalog.manifest_only else None

        def read_all(mirror: Mirror, batch: Sequence[Range]) -> tuple[Mirror, list[_T]]:
            return mirror, [read(mirror, each) for each in batch]

        while batch := _next_batch(ranges):
            self.lease(version)
            with as_plain_error(version):
                try:
                    _, results = await loop.run_in_executor(threads, read_all, mirror, batch)
                except Rotten:
                    mirror, results = await self.consult(version, lambda m: read_all(m, batch))
            for result in results:
                yield result


def _looks_whole(directory: Path, only: str | None) -> bool:
    if only is None:
        return mirrors.whole_size(directory) is not None
    try:
        mirror = Mirror(directory, shared=True)
        if (file := mirror.number_of(only)) is None:
            return True
        return (directory / mirrors.FILES / only).stat().st_size == mirror.files[file].size_bytes
    except (Rotten, OSError):
        return False


def require_within(ranges: Iterable[pb.Range], files: list[MirrorFile]) -> None:
    for wanted in ranges:
        if wanted.file >= len(files):
            raise OutOfRange(f"There is no file {wanted.file}: the version has {len(files)}.")
        end, (path, size_bytes) = wanted.offset + wanted.size_bytes, files[wanted.file]
        if end > size_bytes:
            raise OutOfRange(f"A range ends at byte {end:,}, but {path} has {size_bytes:,}.")


def split(file: int, offset: int, size_bytes: int) -> Iterator[Range]:
    end = offset + size_bytes
    return ((file, at, min(CHUNK_BYTES, end - at)) for at in range(offset, end, CHUNK_BYTES))


def _next_batch(ranges: Iterator[Range]) -> list[Range]:
    batch, size_bytes = [], 0
    for each in ranges:
        batch.append(each)
        if (size_bytes := size_bytes + each[2]) >= _READ_AHEAD_BYTES:
            break
    return batch


@contextlib.contextmanager
def as_plain_error(version: str) -> Iterator[None]:
    """Turn a failure to read a mirror into an error that a client can be told."""
    try:
        yield
    except Rotten as rot:
        raise Lost(f"The mirror of version {version[:12]} has rotted: {rot}.") from None
    except CkptdError:
        raise
    except OSError as error:
        log.error("Cannot read the mirror of version %s: %s.", version, reason(error))
        raise CkptdError(f"The daemon cannot read its mirror: {reason(error)}.") from None
