"""All that layouts ask of the place where checkpoints lie."""

import contextlib
import glob
import os
import stat
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from ckptd.formats.object_reader import ObjectReader, Ranges
from ckptd.formats.reader import AfterRead, FileReader, Reader, SourceChanged
from ckptd.system import places, prefixes
from ckptd.types.stamp import Stamp


class DirEntry(Protocol):
    """The part of `os.DirEntry` that is used."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...
    def is_dir(self, *, follow_symlinks: bool = True) -> bool: ...
    def is_file(self, *, follow_symlinks: bool = True) -> bool: ...
    def is_symlink(self) -> bool: ...
    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result: ...


class OpenFile(Reader, Protocol):
    """A file, with the stamp that it had when it was opened."""

    stamp: Stamp

    def ensure_unchanged(self) -> None: ...
    def close(self) -> None: ...


class FileSystem(Protocol):
    """Lists and opens files. Every method blocks, and raises OSError."""

    def entries(self, path: str) -> Sequence[DirEntry]:
        """List a directory. One that is gone has no entries."""

    def stat(self, path: str) -> os.stat_result: ...
    def open(self, path: str) -> OpenFile: ...
    def ensure_answered(self, path: str, *, deep: bool) -> None:
        """Raise any earlier failure to list or read in a directory.

        A caller may have taken that failure for the absence of a file. Without `deep`, it does not
        matter whether the files of its subdirectories could be read.
        """


class Files:
    """This host's files, and the objects that URLs name.

    It remembers what it has listed of an object store, so it serves one pass.
    """

    def __init__(
        self,
        after_read: AfterRead | None = None,
        spend: Callable[[int], None] | None = None,
        listings: prefixes.Listings | None = None,
    ) -> None:
        """`after_read` hears of each local read, and `spend` of each range that is fetched."""
        self._after_read, self._ranges = after_read, Ranges(spend)
        self._listings = listings or prefixes.Listings()

    def __reduce__(self) -> tuple[type, tuple[AfterRead | None]]:
        """Pickle it without its caches, since another process makes a pass of its own."""
        return Files, (self._after_read,)

    @classmethod
    def for_tree(cls, top: str) -> "Files":
        """Make one for a pass over all below a path, which an object store lists in one go."""
        files = cls()
        if places.is_url(top := places.absolute(top)):
            files._listings.take_tree(top, prefixes.objects_below(top))
        return files

    def entries(self, path: str) -> Sequence[DirEntry]:
        if places.is_url(path):
            return list(self._listings.children(path).values())
        try:
            with os.scandir(path) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def stat(self, path: str) -> os.stat_result:
        return self._listings.entry(path).stat() if places.is_url(path) else os.stat(path)

    def open(self, path: str) -> OpenFile:
        if places.is_url(path):
            return ObjectReader(self._listings.entry(path, is_object=True), self._ranges)
        return FileReader(path, self._after_read)

    def ensure_answered(self, path: str, *, deep: bool) -> None:
        for failures, any_depth in ((self._listings.failures, True), (self._ranges.failures, deep)):
            for url, error in list(failures.items()):
                below = places.below(path, url)
                if below is not None and (any_depth or "/" not in below):
                    raise error


LOCAL = Files()  # for paths that are no URLs, of which it remembers nothing


def exists(fs: FileSystem, path: str) -> bool:
    try:
        return bool(fs.stat(path))
    except OSError:
        return False


def is_directory(fs: FileSystem, path: str) -> bool:
    try:
        return stat.S_ISDIR(fs.stat(path).st_mode)
    except OSError:
        return False


def matching(fs: FileSystem, pattern: str) -> list[str]:
    """The paths that a glob matches, or the one that is literally so named.

    A place that is forbidden or failing raises OSError, since it may not be empty.
    """
    if not places.is_url(pattern):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.lstat(pattern)
            return [pattern]
        return sorted(glob.glob(pattern))
    with contextlib.suppress(FileNotFoundError):
        fs.stat(pattern)
        return [pattern]
    if not glob.has_magic(places.split(pattern)[1]):
        return []
    above, _, leaf = places.absolute(pattern).rpartition("/")
    homes = matching(fs, above)
    return sorted(e.path for home in homes for e in fs.entries(home) if fnmatchcase(e.name, leaf))


def head(fs: FileSystem, path: str, size_bytes: int) -> bytes:
    """The start of a file, or nothing if it cannot be read."""
    try:
        with contextlib.closing(fs.open(path)) as file:
            return file.read(0, size_bytes)
    except (OSError, SourceChanged):
        return b""
