"""Reading a checkpoint whose files are on several nodes. All of it blocks.

`SpreadMirror` reads them for clients. `SpreadFiles` shows them as one `FileSystem`, so that
layouts and checks see one directory.
"""

import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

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
        """Read from a mirror here if there is one, else from another node. Raises `Lost`."""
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
        daemon = self._connections.setdefault(address, Connection(address, self._credentials))
        if (address, version) not in self._numbers:
            files = ask_for(daemon, pb.ResolveRequest(version=version, omit_chunks=True))[1].files
            self._numbers[address, version] = {file.path: n for n, file in enumerate(files)}
        request, file = pb.ReadRequest(version=version), self._numbers[address, version][path]
        request.ranges.add(file=file, offset=offset, size_bytes=size_bytes)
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


class _OpenFile:
    """A file on another node. Any thread may read it, and it never changes."""

    def __init__(self, read: Callable[[int, int], bytes], stamp: Stamp) -> None:
        self.stamp, self.size_bytes, self._read = stamp, stamp.size_bytes, read
        self._last = 0, b""

    def read(self, offset: int, size_bytes: int) -> bytes:
        left_bytes, (start, data) = self.size_bytes - offset, self._last
        if (size_bytes := min(size_bytes, left_bytes)) <= 0:
            return b""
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
        if (found := self._files.get(os.path.normpath(path))) is None:
            return LOCAL.open(path)
        return _OpenFile(partial(self._read, path, *found), Stamp.of(self.stat(path)))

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
