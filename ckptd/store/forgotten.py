"""The saves that users have had forgotten, so that they are not found again.

An entry is for good, since a save that has left its directory may be on a mount that is away.
"""

import asyncio
import json
from collections.abc import Collection

from ckptd.store.disk import Disk, read_all
from ckptd.types.stamp import Stamp

_FOLDER = "forgotten"


class Forgotten:
    """Owns their identities and versions, by home and name. `Ledger` writes it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._by_home = dict(read_all(disk.path, _FOLDER, _decode)[0])
        self._unsaved: set[str] = set()

    def has(self, home: str, name: str, save: str) -> bool:
        return save in self._by_home.get(home, {}).get(name, ())

    def has_files(self, home: str, name: str, stamp: Stamp) -> bool:
        """A new mount may number its inodes anew, so they count only where times are rounded."""
        if not stamp.mtime_ns % 10**9:
            return self.has(home, name, stamp.identity)
        size_and_time = stamp.identity.partition(" ")[2]
        saves = self._by_home.get(home, {}).get(name, ())
        return any(save.partition(" ")[2] == size_and_time for save in saves)

    def add(self, home: str, name: str, saves: Collection[str]) -> None:
        known = self._by_home.setdefault(home, {}).setdefault(name, [])
        known += {*saves} - {"", *known}
        self._unsaved.add(home)

    async def save(self) -> None:
        """What the disk refuses is tried again at the next call."""
        for home in list(self._unsaved):
            self._unsaved.remove(home)
            try:
                data = json.dumps([home, self._by_home[home]]).encode()
                await asyncio.to_thread(self._disk.put, _FOLDER, home, data)
            except OSError:
                self._unsaved.add(home)
                return


def _decode(data: bytes) -> tuple[str, dict[str, list[str]]]:
    home, saves = json.loads(data)
    return str(home), {name: list(ids) for name, ids in dict(saves).items()}
