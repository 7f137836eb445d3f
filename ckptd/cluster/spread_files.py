"""Reading a checkpoint whose files are on several nodes. All of it blocks.

`SpreadMirror` reads them for clients. `SpreadFiles` shows them as one `FileSystem`, so that
layouts and checks see one directory.
"""

import bisect
import contextlib
import errno
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from pathlib import Path

from cachetools import LRUCache

from ckptd.client.connection import Connection, Credentials
from ckptd.client.versions import ask_for
from ckptd.formats.description import OtherFormat, Refusal
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import LOCAL, DirEntry, OpenFile
from ckptd.layouts.opening import open_save
from ckptd.layouts.survey import Surveyor
from ckptd.store.pieces import Reach, RemoteFile, Source, Tree
from ckptd.store.reading import Mirror, Rotten
from ckptd.system.prefixes import Entry
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk
from ckptd.types.stamp import Stamp
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import Lost
from ckptd.workers import outlines

_READ_SECONDS = 60
_AHEAD_BYTES = 2048  # a header is parsed in many small reads, and each would be a call
_NEAR_BYTES = 4096  # announced ranges this close are read as one
_LARGEST_BYTES = 128 << 10  # of an announced range
_HELD_BYTES = 128 << 20
_MOST_RANGES = 32_768  # in a call

_Range = tuple[str, int, int]  # a file's path, an offset and a size
_Spots = list[tuple[int, bytes]]  # of one file, by rising offset


class RemoteReader:
    """Reads ranges of files from whichever node has them. Any thread may use it.

    It keeps its connections, and remembers which holders have failed. Each byte has been checked
    against its holder's manifest.
    """

    def __init__(self, mirrors: Path, credentials: Credentials) -> None:
        self._mirrors, self._credentials = mirrors, credentials
        self._connections: dict[str, Connection] = {}
        self._numbers: dict[tuple[str, str], dict[str, int]] = {}  # by address and version
        self._failed: set[tuple[str, str]] = set()

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def read(self, sources: Sequence[Source], path: str, offset: int, size_bytes: int) -> bytes:
        return self.read_all(sources, [(path, offset, size_bytes)])

    def read_all(self, sources: Sequence[Source], ranges: Sequence[_Range]) -> bytes:
        """Read from a mirror here if there is one, else from another node. Raises `Lost`."""
        for source in sources:
            with contextlib.suppress(Rotten):
                mirror = Mirror(self._mirrors / source.version, shared=True)
                found = [(mirror.number_of(path), at, size) for path, at, size in ranges]
                if all(file is not None for file, _, _ in found):
                    return b"".join(mirror.read(file or 0, at, size) for file, at, size in found)
        places = [(address, source.version) for source in sources for address in source.addresses]
        for place in sorted(places, key=self._failed.__contains__):
            with contextlib.suppress(CkptdError, KeyError):
                return self._read(*place, ranges)
            self._failed.add(place)
        raise Lost(f"No node that answers has {ranges[0][0]}.")

    def _read(self, address: str, version: str, ranges: Sequence[_Range]) -> bytes:
        daemon = self._connections.setdefault(address, Connection(address, self._credentials))
        if (address, version) not in self._numbers:
            files = ask_for(daemon, pb.ResolveRequest(version=version, omit_chunks=True))[1].files
            self._numbers[address, version] = {file.path: n for n, file in enumerate(files)}
        request, numbers = pb.ReadRequest(version=version), self._numbers[address, version]
        for path, offset, size_bytes in ranges:
            request.ranges.add(file=numbers[path], offset=offset, size_bytes=size_bytes)
        messages = daemon.all("Read", request, None, _READ_SECONDS)
        return b"".join(wire.unframe(message)[0] for message in messages)


class SpreadMirror(Mirror):
    """A mirror that has only its manifest here. What goes wrong elsewhere is `Lost`, not rot."""

    def __init__(self, tree: Tree, reader: RemoteReader) -> None:
        super().__init__(Path(tree.top).parent, shared=True)
        self._tree, self._reader = tree, reader

    def read_unchecked(self, file: int, offset: int, size_bytes: int) -> bytes:
        path = self.files[file].path
        return self._reader.read(self._tree.files[path].sources, path, offset, size_bytes)

    def read_chunk(self, chunk: Chunk) -> bytes:
        try:
            return super().read_chunk(chunk)
        except Rotten as rot:
            raise Lost(f"Another node has sent what was not checked: {rot}.") from None


class _Announced:
    """Gathers the small reads that are to come, and makes all of a node's with the first.

    Any thread may use it. Files go by their full paths.
    """

    def __init__(self, reader: RemoteReader, files: dict[str, tuple[str, RemoteFile]]) -> None:
        self._reader, self._files, self._lock = reader, files, threading.Lock()
        self._due: dict[str, list[tuple[int, int]]] = {}  # starts and ends
        self._held = LRUCache[str, _Spots](_HELD_BYTES, lambda spots: sum(len(d) for _, d in spots))

    def add(self, full: str, ranges: Iterable[tuple[int, int]]) -> None:
        end = self._files[full][1].size_bytes
        with self._lock:
            for at, size in ranges:
                size = min(size, end - at)
                if 0 < size <= _LARGEST_BYTES and self._find(full, at, size) is None:
                    self._due.setdefault(full, []).append((at, at + size))

    def read(self, full: str, offset: int, size_bytes: int) -> bytes | None:
        with self._lock:
            if full in self._due and self._find(full, offset, size_bytes) is None:
                self._fetch(full)
            return self._find(full, offset, size_bytes)

    def _find(self, full: str, offset: int, size_bytes: int) -> bytes | None:
        spots = self._held.get(full, [])
        if index := bisect.bisect(spots, offset, key=itemgetter(0)):
            start, data = spots[index - 1]
            if offset + size_bytes <= start + len(data):
                return data[offset - start : offset - start + size_bytes]
        return None

    def _fetch(self, first: str) -> None:
        sources, wanted = self._files[first][1].sources, list[_Range]()
        for full in dict.fromkeys([first, *self._due]):
            if self._files[full][1].sources == sources and len(wanted) < _MOST_RANGES:
                wanted += ((full, at, end - at) for at, end in _joined(self._due.pop(full)))
        del wanted[_MOST_RANGES:]
        try:
            data = self._reader.read_all(sources, [(self._files[f][0], a, n) for f, a, n in wanted])
        except Lost:  # the reads themselves will say which file it is
            return
        fetched: dict[str, _Spots] = defaultdict(list)
        cuts = pairwise(accumulate((size for _, _, size in wanted), initial=0))
        for (full, at, _), (start, end) in zip(wanted, cuts, strict=True):
            fetched[full].append((at, data[start:end]))
        for full, spots in fetched.items():
            with contextlib.suppress(ValueError):  # too much to hold
                self._held[full] = sorted([*self._held.pop(full, []), *spots])


def _joined(spans: list[tuple[int, int]]) -> list[list[int]]:
    joined: list[list[int]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + _NEAR_BYTES:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return joined


class _OpenFile:
    """A file on another node. Any thread may read it, and it never changes."""

    def __init__(
        self, read: Callable[[int, int], bytes], stamp: Stamp, full: str, announced: _Announced
    ) -> None:
        self.expect, self._held = partial(announced.add, full), partial(announced.read, full)
        self.stamp, self.size_bytes, self._read = stamp, stamp.size_bytes, read
        self._last = 0, b""

    def read(self, offset: int, size_bytes: int) -> bytes:
        left_bytes, (start, data) = self.size_bytes - offset, self._last
        if (size_bytes := min(size_bytes, left_bytes)) <= 0:
            return b""
        if (held := self._held(offset, size_bytes)) is not None:
            return held
        if not start <= offset <= start + len(data) - size_bytes:
            wanted_bytes = min(max(size_bytes, _AHEAD_BYTES), left_bytes)
            start, data = offset, self._read(offset, wanted_bytes)
            if wanted_bytes <= _AHEAD_BYTES:
                self._last = start, data
        return data[offset - start :][:size_bytes]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def ensure_unchanged(self) -> None:
        pass

    def close(self) -> None:
        pass


class SpreadFiles:
    """A `FileSystem` with the files of some trees, and elsewhere this host's own."""

    def __init__(self, reader: RemoteReader, trees: Sequence[Tree]) -> None:
        self.reader, self._outages = reader, list[OSError]()
        self._files: dict[str, tuple[str, RemoteFile]] = {}
        self._entries: dict[str, Entry] = {}
        for top, at_ns, files in trees:
            entry_at = partial(Entry, second=at_ns // 10**9, nanosecond=at_ns % 10**9)
            for path, remote in files.items():
                self._files[full := f"{top}/{path}"] = path, remote
                self._entries[full] = entry_at(full, remote.size_bytes)
                while full != top:
                    full = os.path.dirname(full)
                    self._entries[full] = entry_at(full)
        self._announced = _Announced(reader, self._files)
        self._below: dict[str, list[Entry]] = defaultdict(list)
        for full, entry in self._entries.items():
            self._below[os.path.dirname(full)].append(entry)

    def entries(self, path: str) -> Sequence[DirEntry]:
        path = os.path.normpath(path)
        return self._below[path] if path in self._entries else LOCAL.entries(path)

    def stat(self, path: str) -> os.stat_result:
        entry = self._entries.get(os.path.normpath(path))
        return entry.stat() if entry else LOCAL.stat(path)

    def open(self, path: str) -> OpenFile:
        if (found := self._files.get(full := os.path.normpath(path))) is None:
            return LOCAL.open(path)
        read = partial(self._read, path, *found)
        return _OpenFile(read, Stamp.of(self.stat(path)), full, self._announced)

    def expect(self, path: str, ranges: Iterable[tuple[int, int]]) -> None:
        if (full := os.path.normpath(path)) in self._files:
            self._announced.add(full, ranges)

    def _read(
        self, full: str, path: str, remote: RemoteFile, offset: int, size_bytes: int
    ) -> bytes:
        try:
            return self.reader.read(remote.sources, path, offset, size_bytes)
        except Lost:
            self._outages.append(error := OSError(errno.EIO, "No node that answers has it", full))
            raise error from None

    def ensure_answered(self, path: str, *, deep: bool) -> None:
        """Raise any earlier failure to read. Such a file would pass for one of another kind."""
        for error in self._outages:
            if error.filename.startswith(f"{path}/"):
                raise error

    def checkpoint(self, tree: Tree, name: str) -> Checkpoint:
        found = Surveyor(fs=self).at(tree.top, copy_of=name)
        assert found
        return found


@contextlib.contextmanager
def opened(reach: Reach, *trees: Tree) -> Iterator[SpreadFiles]:
    ca, cert, key = reach.tls_files
    credentials = replace(Credentials.load(ca, None, cert, key), extra=reach.metadata)
    with contextlib.closing(RemoteReader(reach.mirrors, credentials)) as reader:
        yield SpreadFiles(reader, trees)


def listed(tree: Tree, name: str) -> Checkpoint:
    """Make a checkpoint of a tree without reading it. It lacks a layout, but makes a record."""
    files = [
        File(path, f"{tree.top}/{path}", Stamp(0, remote.size_bytes, tree.mtime_ns, tree.mtime_ns))
        for path, remote in tree.files.items()
    ]
    return Checkpoint.of_directory(name, tree.top, files, [])


def outline(reach: Reach, tree: Tree, name: str, select: str) -> bytes | Rotten | CkptdError:
    """Outline a selection from a manifest-only mirror's tree. It runs in a worker."""
    try:
        with opened(reach, tree) as fs, open_save(fs.checkpoint(tree, name), fs=fs) as save:
            return outlines.of(SpreadMirror(tree, fs.reader), save, select)
    except (Rotten, CkptdError) as error:
        return error
    except (OSError, Refusal, OtherFormat) as trouble:
        return Lost(f"The pieces of {name} cannot be read: {trouble}.")
