"""The saves that users have had forgotten, so that they are not found again."""

import asyncio
import json
from collections.abc import Collection

from ckptd.store.disk import Disk, read_all

_FOLDER = "forgotten"


class Forgotten:
    """Owns their identities and versions, by home and name. `Ledger` writes it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.by_home = dict(read_all(disk.path, _FOLDER, _decode)[0])
        self._unsaved: set[str] = set()

    def has(self, home: str, name: str, save: str) -> bool:
        return save in self.by_home.get(home, {}).get(name, ())

    def add(self, home: str, name: str, saves: Collection[str]) -> None:
        known = self.by_home.setdefault(home, {}).setdefault(name, [])
        known += {*saves} - {"", *known}
        self._unsaved.add(home)

    def keep_only(self, home: str, names: Collection[str]) -> None:
        """The others have left the directory."""
        for name in self.by_home.get(home, {}).keys() - names:
            del self.by_home[home][name]
            self._unsaved.add(home)

    async def save(self) -> None:
        """What the disk refuses is tried again at the next call."""
        for home in list(self._unsaved):
            self._unsaved.remove(home)
            try:
                if saves := self.by_home.get(home):
                    data = json.dumps([home, saves]).encode()
                    await asyncio.to_thread(self._disk.put, _FOLDER, home, data)
                else:
                    self.by_home.pop(home, None)
                    await asyncio.to_thread(self._disk.delete, _FOLDER, home)
            except OSError:
                self._unsaved.add(home)
                return


def _decode(data: bytes) -> tuple[str, dict[str, list[str]]]:
    home, saves = json.loads(data)
    return str(home), {name: list(ids) for name, ids in dict(saves).items()}
