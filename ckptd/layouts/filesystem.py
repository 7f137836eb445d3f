"""All that layouts ask of the place where checkpoints lie."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ckptd.formats.reader import AfterRead, FileReader, Reader, SourceChanged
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
    """Every method blocks, and raises OSError."""

    def entries(self, path: str) -> Sequence[DirEntry]:
        """A directory that is gone has none."""

    def stat(self, path: str) -> os.stat_result: ...
    def open(self, path: str) -> OpenFile: ...


@dataclass(frozen=True)
class LocalFiles:
    """This host's files."""

    after_read: AfterRead | None = None

    def entries(self, path: str) -> Sequence[DirEntry]:
        try:
            with os.scandir(path) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def stat(self, path: str) -> os.stat_result:
        return os.stat(path)

    def open(self, path: str) -> OpenFile:
        return FileReader(path, self.after_read)


LOCAL = LocalFiles()


def exists(fs: FileSystem, path: str) -> bool:
    try:
        return bool(fs.stat(path))
    except OSError:
        return False


def head(fs: FileSystem, path: str, size_bytes: int) -> bytes:
    """The start of a file, or nothing if it cannot be read."""
    try:
        with contextlib.closing(fs.open(path)) as file:
            return file.read(0, size_bytes)
    except (OSError, SourceChanged):
        return b""
