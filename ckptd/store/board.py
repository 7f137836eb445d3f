"""Where followers and their groups' halts are noted, and the board of a daemon with no etcd."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from ckptd.system.durable import new_file
from ckptd.types.errors import reason
from ckptd.types.fleet import SILENT_SECONDS, FollowerStatus, State

UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # what decoding may raise

log = logging.getLogger(__name__)


class Seat(NamedTuple):
    """A follower as it last spoke."""

    status: FollowerStatus
    serial: int
    ticket: int = 0  # later changes have higher ones

    @property
    def is_in_line(self) -> bool:
        status = self.status
        return bool(status.group) and (status.has_turn or status.state is State.QUEUED)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.status), "serial": self.serial}

    @classmethod
    def from_json(cls, content: dict[str, Any], ticket: int) -> Seat:
        texts = ("host", "dest", "ref", "group", "name", "version", "wanted", "error")
        status = FollowerStatus(
            state=State(content["state"]),
            at_once=max(1, int(content["at_once"])),
            **{key: str(content[key]) for key in texts},
        )
        return cls(status, int(content["serial"]), ticket)


class Halt(NamedTuple):
    """A group must not take a version. It outlasts the follower that failed."""

    ref: str
    cause: str
    made_at: float

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Halt:
        return cls(str(content["ref"]), str(content["cause"]), float(content["made_at"]))


def halt_key(group: str, version: str) -> str:
    return blake3(f"{group}\0{version}".encode()).hexdigest(12)


class Board(ABC):
    """The only writer of `seats` and `halts`. Event loop only.

    When a change returns, they show it and every change before it, and it outlasts this daemon.
    """

    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}  # by follower id
        self.halts: dict[str, Halt] = {}  # by `halt_key`

    @abstractmethod
    async def run(self) -> None:
        """Keeps it up to date, for as long as the daemon runs."""

    @abstractmethod
    async def require_fresh(self) -> None:
        """Raises `Busy` while it cannot be trusted."""

    @abstractmethod
    async def seat(self, id: str, status: FollowerStatus, serial: int) -> None:
        """Keeps the follower for `SILENT_SECONDS` more. Its ticket stays unless it has changed."""

    @abstractmethod
    async def unseat(self, id: str) -> None: ...

    @abstractmethod
    async def set_halt(self, key: str, halt: Halt | None) -> None: ...


class LocalBoard(Board):
    """Halts, turns and the queues for them are in a file. The other followers soon speak again."""

    def __init__(self, store: Path) -> None:
        super().__init__()
        self._path = store / "fleet.json"
        self._writing = asyncio.Lock()
        self._tickets = 0
        try:
            content = json.loads(self._path.read_bytes())
            self.halts = {key: Halt.from_json(halt) for key, halt in content["halts"].items()}
            for id, seat in content["seats"].items():
                self._tickets += 1
                self.seats[id] = Seat.from_json(seat, self._tickets)
        except FileNotFoundError:
            pass
        except (OSError, *UNREADABLE) as error:
            log.error("Cannot read %s: %s. Groups start afresh.", self._path, reason(error))
        self._heard_at = dict.fromkeys(self.seats, time.monotonic())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SILENT_SECONDS / 20)
            await self.drop_silent(time.monotonic())

    async def drop_silent(self, now: float) -> None:
        for id in list(self._heard_at):
            if self._heard_at.get(id, now) + SILENT_SECONDS < now:
                await self.unseat(id)

    async def require_fresh(self) -> None:
        pass

    async def seat(self, id: str, status: FollowerStatus, serial: int) -> None:
        self._heard_at[id], old = time.monotonic(), self.seats.get(id)
        if old is None or (old.status, old.serial) != (status, serial):
            self._tickets += 1
            self.seats[id] = new = Seat(status, serial, self._tickets)
            if new.is_in_line or (old and old.is_in_line):
                await self._save()

    async def unseat(self, id: str) -> None:
        self._heard_at.pop(id, None)
        if (old := self.seats.pop(id, None)) and old.is_in_line:
            await self._save()

    async def set_halt(self, key: str, halt: Halt | None) -> None:
        self.halts.pop(key, None)
        if halt:
            self.halts[key] = halt
        await self._save()

    async def _save(self) -> None:
        await asyncio.shield(self._save_in_turn())  # a caller that leaves must not free the lock

    async def _save_in_turn(self) -> None:
        async with self._writing:
            in_order = sorted(self.seats.items(), key=lambda item: item[1].ticket)
            line = {id: seat for id, seat in in_order if seat.is_in_line}
            await asyncio.to_thread(self._write, line, dict(self.halts))

    def _write(self, line: dict[str, Seat], halts: dict[str, Halt]) -> None:
        """A full disk does not stop a rollback."""
        content = {
            "seats": {id: seat.to_json() for id, seat in line.items()},
            "halts": {key: halt._asdict() for key, halt in halts.items()},
        }
        try:
            with new_file(self._path.with_suffix(".new"), self._path) as file:
                file.write(json.dumps(content).encode())
        except OSError as error:
            why = reason(error)
            log.warning("Cannot write %s: %s. A restart would forget turns.", self._path, why)
