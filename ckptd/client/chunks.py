"""Getting a version's chunks, each checked against its digest before anyone sees it."""

import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from pathlib import PurePosixPath

from blake3 import blake3

from ckptd.client.connection import Connection
from ckptd.formats.reader import FileReader, SourceChanged
from ckptd.types.errors import CkptdError, Unavailable
from ckptd.types.manifest import CHUNK_BYTES, Chunk, Manifest
from ckptd.types.report import Report
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_CHUNKS_PER_CALL = 4096
_ATTEMPTS = 3  # for a chunk that arrives wrong
_PATIENCE_SECONDS = 30  # with a daemon that goes away in mid-transfer
_RECONNECT_SECONDS = 0.25


@dataclass
class Version:
    report: Report
    manifest: Manifest
    local_path: str


def resolve(connection: Connection, ref: str) -> Version:
    with connection.calling() as daemon:
        pages = daemon.Resolve(pb.ResolveRequest(ref=wire.escape(ref), omit_tensors=True))
        first, manifest = next(pages), Manifest()
        wire.append_page(manifest, first)
        for page in pages:
            wire.append_page(manifest, page)
    _require_sound(manifest)
    return Version(wire.decode_report(first.report), manifest, wire.unescape(first.local_path))


def _require_sound(manifest: Manifest) -> None:
    for file in manifest.files:
        path = PurePosixPath(file.path)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in file.path:
            raise CkptdError(
                f"The daemon's manifest has a path that leaves the target: {file.path}"
            )
    ends = [0] * len(manifest.files)
    for chunk in manifest.chunks:
        if (
            chunk.file >= len(ends)
            or chunk.offset != ends[chunk.file]
            or not 0 < chunk.size_bytes <= CHUNK_BYTES
        ):
            raise CkptdError("The daemon's manifest has chunks that do not tile its files.")
        ends[chunk.file] += chunk.size_bytes
    if not ends or ends != [file.size_bytes for file in manifest.files]:
        raise CkptdError("The daemon's manifest is incomplete.")


def from_directory(
    directory: str, manifest: Manifest, wanted: Iterable[Chunk]
) -> Iterator[tuple[Chunk, bytes]]:
    """Those of the chunks that a local copy holds intact. It need not exist."""
    for index, chunks in groupby(wanted, attrgetter("file")):
        path = os.path.join(directory, manifest.files[index].path)
        with contextlib.suppress(OSError, ValueError, SourceChanged), FileReader(path) as reader:
            for chunk in chunks:
                if (
                    blake3(data := reader.read(chunk.offset, chunk.size_bytes)).digest()
                    == chunk.digest
                ):
                    yield chunk, data


def from_network(
    connection: Connection, version: Version, wanted: Iterable[Chunk]
) -> Iterator[tuple[Chunk, bytes]]:
    todo = deque(wanted)
    failures: Counter[Chunk] = Counter()
    heard_at = time.monotonic()
    while todo:
        batch = list(islice(todo, _CHUNKS_PER_CALL))
        ranges = [pb.Range(file=c.file, offset=c.offset, size_bytes=c.size_bytes) for c in batch]
        try:
            with connection.calling() as daemon:
                responses = daemon.Read(
                    pb.ReadRequest(version=version.report.version, ranges=ranges)
                )
                try:
                    for chunk in batch:
                        data = getattr(next(responses, None), "data", b"")
                        todo.popleft()
                        heard_at = time.monotonic()
                        if blake3(data).digest() == chunk.digest:
                            yield chunk, data
                            continue
                        failures[chunk] += 1
                        if failures[chunk] == _ATTEMPTS:
                            raise _keeps_failing(version, chunk)
                        todo.append(chunk)
                    next(responses, None)  # so that the call ends as a success
                finally:
                    responses.cancel()
        except Unavailable:
            if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                raise
            time.sleep(_RECONNECT_SECONDS)


def _keeps_failing(version: Version, chunk: Chunk) -> CkptdError:
    return CkptdError(
        f"The bytes of {version.manifest.files[chunk.file].path} at offset {chunk.offset:,} "
        f"did not match their digest in {_ATTEMPTS} attempts. "
        "The daemon's mirror is damaged, or the network is damaging it."
    )
