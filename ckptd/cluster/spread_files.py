"""Several nodes' files as one `FileSystem`, so that layouts and checks see one directory."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckptd.cluster.piece_reader import PieceReader, Reach, Remote, SpreadMirror, Tree
from ckptd.formats.description import OtherFormat, Refusal
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import LOCAL, DirEntry, OpenFile
from ckptd.layouts.opening import open_save
from ckptd.layouts.survey import Surveyor
from ckptd.store.reading import Rotten
from ckptd.types.errors import CkptdError
from ckptd.types.stamp import Stamp
from ckptd.v1.status import Lost
from ckptd.workers import outlines

_AHEAD_BYTES = 2048  # a header is parsed in many small reads, and each would be a call


@dataclass(frozen=True)
class _Entry:
    path: str
    status: os.stat_result

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self.is_dir()

    def is_symlink(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self.status


def _status(mode: int, size_bytes: int, at_ns: int) -> os.stat_result:
    times = {"st_mtime_ns": at_ns, "st_ctime_ns": at_ns}
    return os.stat_result((mode, 0, 0, 1, 0, 0, size_bytes, *[at_ns // 10**9] * 3), times)


class _OpenFile:
    """Any thread may read it. A mirror never changes."""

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
    """The trees, over this host's own files. Every method blocks."""

    def __init__(self, reader: PieceReader, trees: Sequence[Tree]) -> None:
        self.reader, self._outages = reader, list[OSError]()
        self._files: dict[str, tuple[str, Remote]] = {}
        self._entries: dict[str, _Entry] = {}
        for top, at_ns, files in trees:
            for path, remote in files.items():
                self._files[full := f"{top}/{path}"] = path, remote
                self._entries[full] = _Entry(full, _status(stat.S_IFREG, remote.size_bytes, at_ns))
                while full != top:
                    full = os.path.dirname(full)
                    self._entries[full] = _Entry(full, _status(stat.S_IFDIR, 0, at_ns))
        self._below: dict[str, list[_Entry]] = defaultdict(list)
        for full, entry in self._entries.items():
            self._below[os.path.dirname(full)].append(entry)

    def entries(self, path: str) -> Sequence[DirEntry]:
        path = os.path.normpath(path)
        return self._below[path] if path in self._entries else LOCAL.entries(path)

    def stat(self, path: str) -> os.stat_result:
        entry = self._entries.get(os.path.normpath(path))
        return entry.status if entry else LOCAL.stat(path)

    def open(self, path: str) -> OpenFile:
        if (found := self._files.get(os.path.normpath(path))) is None:
            return LOCAL.open(path)
        return _OpenFile(partial(self._read, path, *found), Stamp.of(self.stat(path)))

    def _read(self, full: str, path: str, remote: Remote, offset: int, size_bytes: int) -> bytes:
        try:
            return self.reader.read(remote.sources, path, offset, size_bytes)
        except Lost:
            self._outages.append(error := OSError(errno.EIO, "No node that answers has it", full))
            raise error from None

    def ensure_answered(self, path: str, *, deep: bool) -> None:
        """A file's head that could not be read would pass for a file of another kind."""
        for error in self._outages:
            if error.filename.startswith(f"{path}/"):
                raise error

    def checkpoint(self, tree: Tree, name: str) -> Checkpoint:
        found = Surveyor(fs=self).at(tree.top, copy_of=name)
        assert found
        return found


@contextlib.contextmanager
def opened(reach: Reach, *trees: Tree) -> Iterator[SpreadFiles]:
    with contextlib.closing(PieceReader(reach.mirrors, reach.credentials())) as reader:
        yield SpreadFiles(reader, trees)


def listed(tree: Tree, name: str) -> Checkpoint:
    """With no reading: enough for its record, but it does not know its layout."""
    files = [
        File(path, f"{tree.top}/{path}", Stamp(0, remote.size_bytes, tree.mtime_ns, tree.mtime_ns))
        for path, remote in tree.files.items()
    ]
    return Checkpoint.of_directory(name, tree.top, files, [])


def outline(reach: Reach, tree: Tree, name: str, select: str) -> bytes | Rotten | CkptdError:
    """Runs in a worker. The tree is that of a spread mirror."""
    try:
        with opened(reach, tree) as fs, open_save(fs.checkpoint(tree, name), fs=fs) as save:
            if refusal := next((m.refusal for m in save.members.values() if m.refusal), None):
                raise refusal
            mirror = SpreadMirror(Path(tree.top).parent, fs.reader, lambda p: tree.files[p].sources)
            return outlines.of(mirror, save, select)
    except (Rotten, CkptdError) as error:
        return error
    except (OSError, Refusal, OtherFormat) as trouble:
        return Lost(f"The pieces of {name} cannot be read: {trouble}.")
