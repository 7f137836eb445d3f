"""Getting a version's chunks, each checked before anyone sees it.

Several threads each take a batch from one queue, and ask one holder for it. What a holder fails to
deliver goes back in the queue, and the thread moves on to the next holder.
"""

import contextlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ckptd.client.connection import Closed, Connection
from ckptd.client.versions import Version
from ckptd.formats.reader import FileReader, SourceChanged
from ckptd.system import sums
from ckptd.system.cores import usable_cores
from ckptd.types.errors import CkptdError, Unavailable
from ckptd.types.manifest import CHUNK_BYTES, Chunk
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_BATCH_BYTES, _BATCH_CHUNKS = 128 << 20, 4096
_BULK_BYTES = 4 << 20
_MOST_THREADS = 8
_ATTEMPTS = 3  # for a chunk that arrives wrong, with each holder
_PATIENCE_SECONDS = 30  # with daemons that go away in mid-transfer
_RECONNECT_SECONDS = 0.25

Deliver = Callable[[Chunk, memoryview], None]  # called from several threads at once
# Where a chunk may be received before it is checked. It is then not passed to `Deliver`.
Home = Callable[[Chunk], memoryview | None]


class Base(NamedTuple):
    """A chunk of an earlier version that is on this host."""

    path: str
    offset: int
    size_bytes: int
    digest: bytes

    def read(self) -> bytes:
        try:
            with FileReader(self.path) as reader:
                return reader.read(self.offset, self.size_bytes)
        except (OSError, SourceChanged):
            return b""


def in_parallel(chunks: Sequence[Chunk], work: Callable[[Sequence[Chunk]], list[Any]]) -> list[Any]:
    """Run a function on batches of chunks, on every core, and join what it returns."""
    threads = min(usable_cores(), _MOST_THREADS)
    if threads == 1 or sum(chunk.size_bytes for chunk in chunks) < 4 * CHUNK_BYTES:
        return work(chunks)
    step = max(2, min(32, len(chunks) // threads))
    pool = ThreadPoolExecutor(threads, "ckptd-local")
    try:
        results = pool.map(work, (chunks[at : at + step] for at in range(0, len(chunks), step)))
        return [item for result in results for item in result]
    finally:
        pool.shutdown(cancel_futures=True)


def from_files(
    paths: Sequence[str], wanted: Sequence[Chunk], deliver: Deliver, *, are_listers: bool = False
) -> list[Chunk]:
    """Deliver what local copies of the files hold intact, and return the rest.

    `are_listers` says that the files are the mirror of the daemon that listed the chunks.
    """
    there = [os.path.isfile(path) for path in paths]

    def work(batch: Sequence[Chunk]) -> list[Chunk]:
        buffer, missing = memoryview(bytearray(CHUNK_BYTES)), []
        with contextlib.ExitStack() as stack:
            reader, index = None, -1
            for chunk in batch:
                data = buffer[: chunk.size_bytes]
                try:
                    if reader is None or chunk.file != index:
                        stack.close()
                        reader = None
                        reader = stack.enter_context(FileReader(paths[chunk.file]))
                        index = chunk.file
                    reader.read_into(chunk.offset, data)
                except (OSError, SourceChanged):
                    missing.append(chunk)
                    continue
                if sums.matches(chunk, data, is_from_lister=are_listers):
                    deliver(chunk, data)
                else:
                    missing.append(chunk)
        return missing

    absent = [chunk for chunk in wanted if not there[chunk.file]]
    return sorted(absent + in_parallel([chunk for chunk in wanted if there[chunk.file]], work))


def from_store(version: Version, wanted: Sequence[Chunk], deliver: Deliver) -> list[Chunk]:
    """Deliver what can be read from a mirror on this host, and return the rest."""
    if not version.local_path:
        return list(wanted)
    paths = [os.path.join(version.local_path, file.path) for file in version.manifest.files]
    return from_files(paths, wanted, deliver, are_listers=version.lister is not None)


def from_network(
    version: Version,
    wanted: Iterable[Chunk],
    deliver: Deliver,
    bases: Mapping[Chunk, Base] | None = None,
    home: Home = lambda chunk: None,
) -> None:
    """Deliver these chunks from the daemons. One that has a base may come as a delta."""
    _Transfer(version, wanted, deliver, bases or {}, home).run()


def streams(holders: int) -> int:
    """Return the number of connections on which a large transfer reads."""
    return min(max(2, holders, usable_cores() // 2), _MOST_THREADS)


class _Transfer:
    def __init__(
        self,
        version: Version,
        wanted: Iterable[Chunk],
        deliver: Deliver,
        bases: Mapping[Chunk, Base],
        home: Home,
    ) -> None:
        self._version = version
        self._deliver = deliver
        self._bases = bases
        self._home = home
        self._todo = deque(wanted)
        self._daemons = [*version.holders, *version.fallbacks]
        self._given_up: set[Connection] = set()
        self._failures: Counter[Chunk] = Counter()
        self._calls: set[Any] = set()
        self._heard_at = time.monotonic()
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        size_bytes = sum(chunk.size_bytes for chunk in self._todo)
        self._threads = min(streams(len(version.holders)), 1 + size_bytes // (2 * CHUNK_BYTES))
        self._batch_bytes = max(CHUNK_BYTES, min(_BATCH_BYTES, size_bytes // (4 * self._threads)))

    def run(self) -> None:
        with ThreadPoolExecutor(self._threads, "ckptd-transfer") as pool:
            try:
                list(pool.map(self._work, range(self._threads)))
            except BaseException as error:  # Ctrl-C
                self._fail(error)
        if self._error:
            raise self._error

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        for call in list(self._calls):
            call.cancel()

    def _take(self) -> deque[Chunk]:
        batch, size_bytes = deque[Chunk](), 0
        with self._lock:
            while self._todo and size_bytes < self._batch_bytes and len(batch) < _BATCH_CHUNKS:
                batch.append(self._todo.popleft())
                size_bytes += batch[-1].size_bytes
        return batch

    def _work(self, thread: int) -> None:
        turn = thread % len(self._version.holders)
        try:
            while not self._error and (batch := self._take()):
                while (daemon := self._daemons[turn % len(self._daemons)]) in self._given_up:
                    turn += 1
                if not self._try(daemon, batch):
                    turn += 1
                    if turn % len(self._daemons) == 0:
                        time.sleep(_RECONNECT_SECONDS)
                with self._lock:
                    self._todo.extendleft(reversed(batch))
        except BaseException as error:
            self._fail(error)

    def _try(self, daemon: Connection, batch: deque[Chunk]) -> bool:
        """Read a batch from one daemon, and return whether to go on with that daemon.

        What is left in the batch afterwards is still due.
        """
        try:
            return self._read(daemon, batch)
        except (_Undeliverable, Closed) as error:
            raise error.__cause__ or error from None
        except Unavailable:
            if time.monotonic() - self._heard_at > _PATIENCE_SECONDS:
                raise
        except CkptdError:
            with self._lock:
                if len(self._given_up | {daemon}) == len(self._daemons):
                    raise
                self._given_up.add(daemon)
        return False

    def _read(self, daemon: Connection, batch: deque[Chunk]) -> bool:
        asked, failures = list(batch), self._failures
        bases = {c: self._bases[c] for c in asked if c in self._bases and c not in failures}
        request = pb.ReadRequest(version=self._version.report.version, packed=True)
        request.unchecked = not any(chunk in failures for chunk in asked)
        is_large = sum(chunk.size_bytes for chunk in asked) >= _BULK_BYTES
        if daemon.bulk_port and is_large and request.unchecked and not bases:
            with contextlib.suppress(Unavailable):  # gRPC takes over
                self._read_in_bulk(daemon, request, batch)
            return True
        for c in asked:
            base = bases[c].digest if c in bases else None
            request.ranges.add(file=c.file, offset=c.offset, size_bytes=c.size_bytes, base=base)
        with daemon.stream("Read", request) as messages:
            self._calls.add(messages)
            try:
                payloads = wire.payloads(messages)
                for chunk in asked:
                    data, is_delta = next(payloads, (memoryview(b""), False))
                    if is_delta and chunk in bases:
                        from ckptd.v1 import delta  # a plain fetch does without numpy

                        data = memoryview(delta.decode(data, bases[chunk].read()))
                    self._accept(batch, data, None if is_delta else daemon)
                next(messages, None)  # so that the call ends as a success
            finally:
                self._calls.discard(messages)
        return not batch

    def _read_in_bulk(
        self, daemon: Connection, request: pb.ReadRequest, batch: deque[Chunk]
    ) -> None:
        for file, offset, size_bytes in wire.joined(chunk[:3] for chunk in batch):
            request.ranges.add(file=file, offset=offset, size_bytes=size_bytes)
        buffer = memoryview(bytearray(CHUNK_BYTES))
        with daemon.bulk(request) as body:
            for chunk in list(batch):
                if daemon.closed or self._error:
                    raise Closed
                home = self._home(chunk)
                if body.readinto(data := home or buffer[: chunk.size_bytes]) < chunk.size_bytes:
                    raise ConnectionError
                self._accept(batch, data, daemon, is_home=home is not None)

    def _accept(
        self,
        batch: deque[Chunk],
        data: memoryview,
        sender: Connection | None,
        *,
        is_home: bool = False,
    ) -> None:
        """Check the bytes of the batch's first chunk, and deliver them or queue it again.

        They have no `sender` if they were made from a base on this host.
        """
        is_from_lister = sender is not None and sender is self._version.lister
        if not sums.matches(chunk := batch.popleft(), data, is_from_lister=is_from_lister):
            batch.append(self._note_failure(chunk))
            return
        try:
            if not is_home:
                self._deliver(chunk, data)
        except Exception as error:
            raise _Undeliverable from error
        self._heard_at = time.monotonic()

    def _note_failure(self, chunk: Chunk) -> Chunk:
        self._failures[chunk] += 1
        if self._failures[chunk] >= _ATTEMPTS * len(self._daemons):
            path = self._version.manifest.files[chunk.file].path
            raise _Undeliverable from CkptdError(
                f"The bytes of {path} at offset {chunk.offset:,} did not match their digest in "
                f"{self._failures[chunk]} attempts. Something on the way is damaging them."
            )
        return chunk


class _Undeliverable(Exception):
    """A failure that no other holder would mend. Its cause is the error to raise."""
