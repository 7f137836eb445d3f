"""Reading the files of a checkpoint from the nodes that hold them. All of it blocks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptd.client.connection import Connection, Credentials
from ckptd.client.versions import ask_for
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import Lost

_READ_SECONDS = 60


class Source(NamedTuple):
    """A share or a piece, and the daemons that may have it, the likeliest first."""

    version: str
    addresses: Sequence[str]


@dataclass(frozen=True)
class Reach:
    """How to get at the other nodes, and at this node's mirrors. It is pickled for a worker."""

    mirrors: Path
    tls_files: tuple[str | None, str | None, str | None]  # the CA, a certificate and its key
    metadata: tuple[tuple[str, str], ...]

    def credentials(self) -> Credentials:
        ca, cert, key = self.tls_files
        return replace(Credentials.load(ca, None, cert, key), extra=self.metadata)


class PieceReader:
    """Owns connections, and what it has learnt of holders. Any thread may use it, under `_lock`.

    Each byte has been checked against its holder's manifest.
    """

    def __init__(self, mirrors: Path, credentials: Credentials) -> None:
        self._mirrors, self._credentials = mirrors, credentials
        self._connections: dict[str, Connection] = {}
        self._numbers: dict[tuple[str, str], dict[str, int]] = {}  # by address and version
        self._failed: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def read(self, sources: Sequence[Source], path: str, offset: int, size_bytes: int) -> bytes:
        """Raises `Lost`."""
        for source in sources:
            with contextlib.suppress(Rotten):
                mirror = Mirror(self._mirrors / source.version, shared=True)
                if (file := mirror.number_of(path)) is not None:
                    return mirror.read(file, offset, size_bytes)
        places = [(address, source.version) for source in sources for address in source.addresses]
        for place in sorted(places, key=self._failed.__contains__):
            with contextlib.suppress(CkptdError, KeyError):
                return self._read(*place, path, offset, size_bytes)
            self._failed.add(place)
        raise Lost(f"No node that answers has {path}.")

    def _read(self, address: str, version: str, path: str, offset: int, size_bytes: int) -> bytes:
        with self._lock:
            if address not in self._connections:
                self._connections[address] = Connection(address, self._credentials)
            daemon = self._connections[address]
        if (address, version) not in self._numbers:
            files = ask_for(daemon, pb.ResolveRequest(version=version, omit_chunks=True))[1].files
            self._numbers[address, version] = {file.path: n for n, file in enumerate(files)}
        request, file = pb.ReadRequest(version=version), self._numbers[address, version][path]
        request.ranges.add(file=file, offset=offset, size_bytes=size_bytes)
        messages = daemon.all("Read", request, None, _READ_SECONDS)
        return b"".join(wire.unframe(message)[0] for message in messages)


class SpreadMirror(Mirror):
    """A mirror that has only its manifest here. What goes wrong elsewhere is `Lost`, not rot."""

    def __init__(
        self, directory: Path, reader: PieceReader, sources_of: Callable[[str], Sequence[Source]]
    ) -> None:
        super().__init__(directory, shared=True)
        self._reader, self._sources_of = reader, sources_of

    def read_unchecked(self, file: int, offset: int, size_bytes: int) -> bytes:
        path = self.files[file].path
        return self._reader.read(self._sources_of(path), path, offset, size_bytes)

    def read_chunk(self, chunk: Chunk) -> bytes:
        data = self.read_unchecked(chunk.file, chunk.offset, chunk.size_bytes)
        if blake3(data).digest() != chunk.digest:
            path = self.files[chunk.file].path
            raise Lost(
                f"The bytes of {path} at offset {chunk.offset:,} are not those that were checked."
            )
        return data


class Remote(NamedTuple):
    """A file that other nodes may hold."""

    size_bytes: int
    sources: Sequence[Source]


class Tree(NamedTuple):
    """A directory that exists only as a list of files. All of them have one mtime."""

    top: str
    mtime_ns: int
    files: Mapping[str, Remote]
