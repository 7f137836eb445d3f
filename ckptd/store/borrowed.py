"""A store's directory, as a command has it while it stands in for a daemon."""

import contextlib
import errno
import os
from pathlib import Path

from ckptd.store import holder, privacy
from ckptd.store.disk import Contents, Disk, format_of, read_catalog


class BorrowedDisk(Disk):
    """Holds the lock and the turn of a store that exists, and clears nothing away."""

    is_borrowed = True

    def __init__(self, path: Path) -> None:
        self._turn = contextlib.ExitStack()
        super().__init__(path)

    def _open(self) -> None:
        format_of(self.path)
        privacy.make_private(self.path)
        self._turn.enter_context(holder.turn(self.path))
        self._take_lock()
        if holder.daemon_elsewhere(self.path):
            raise holder.InUse(self.path)
        holder.withdraw(self.path)
        for folder in self.FOLDERS:
            (self.path / folder).mkdir(exist_ok=True)

    def close(self) -> None:
        super().close()
        self._turn.close()

    def load(self) -> Contents:
        return read_catalog(self.path)


class ReadOnlyDisk(BorrowedDisk):
    """Takes no lock, so it needs no right to write, and works beside a daemon on another host."""

    is_read_only = True

    def _open(self) -> None:
        format_of(self.path)

    def put(self, folder: str, key: str, data: bytes) -> None:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
