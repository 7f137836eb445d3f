"""Which mirrors clients may still be reading."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

from ckptd.store.disk import Disk

LEASE_SECONDS = 600
_SYNC_SECONDS = 10  # so that a long read does not touch the disk for each chunk
_BRIEF_SECONDS = 3
_MOST_READERS = 1000  # of one version; any more count as silent
_SILENT = ""  # stands for each client that does not say when it has finished


@contextlib.contextmanager
def held_alone(disk: Disk, version: str) -> Iterator[None]:
    """Lease a version while a command reads it with no daemon, since one may start meanwhile.

    The stored time does not say who has read, so a lease that another has is renewed and left.
    """
    is_alone = time.time() > disk.time_of(version, "last-read") + LEASE_SECONDS
    disk.note_time(version, "last-read")
    noted_at = disk.time_of(version, "last-read")
    try:
        yield
    finally:
        if is_alone and disk.time_of(version, "last-read") == noted_at:
            disk.unnote(version, "last-read")


class Leases:
    """Owns the time of each version's last read, and who has asked for it. Event loop only.

    A lease ends ten minutes after the last read, or when each who asked has said that it is done.
    """

    def __init__(self, disk: Disk, versions: Iterable[str]) -> None:
        self._disk = disk
        self._synced_at = {version: disk.time_of(version, "last-read") for version in versions}
        self._read_at = {v: at + _SYNC_SECONDS for v, at in self._synced_at.items() if at}
        self._readers = {version: {_SILENT} for version in self._read_at}
        self._copied_at: dict[str, float] = {}

    def grant(self, version: str, reader: str) -> None:
        """Lease a version to a client, by the id that it has given, which may be empty."""
        self.renew(version)
        readers = self._readers.setdefault(version, set())
        readers.add(reader if len(readers) < _MOST_READERS else _SILENT)

    def renew(self, version: str) -> None:
        """Start the ten minutes again. The time is stored, so the lease outlasts a restart."""
        now = time.time()
        if now > self._read_at.get(version, 0) + LEASE_SECONDS:
            self._readers.pop(version, None)
        self._read_at[version] = now
        if now - self._synced_at.get(version, 0) > _SYNC_SECONDS and not self._disk.is_read_only:
            self._synced_at[version] = now
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, self._disk.note_time, version, "last-read")

    def renew_briefly(self, version: str) -> None:
        """Keep a version for a few seconds more, as while another node is reading it."""
        self._copied_at[version] = time.monotonic()

    def release(self, version: str, by: str) -> None:
        readers = self._readers.get(version, set())
        readers -= {by} - {_SILENT}
        if version in self._read_at and not readers:
            del self._read_at[version]
            self._synced_at.pop(version, None)
            asyncio.get_running_loop().run_in_executor(
                None, self._disk.unnote, version, "last-read"
            )

    def holds(self, version: str) -> bool:
        is_copied = version in self._copied_at and (
            time.monotonic() < self._copied_at[version] + _BRIEF_SECONDS
        )
        return is_copied or time.time() < self._read_at.get(version, 0) + LEASE_SECONDS

    def drop(self, version: str) -> None:
        for index in (self._synced_at, self._read_at, self._readers, self._copied_at):
            index.pop(version, None)
