"""The log of what users have ordered: one line of JSON each, oldest first."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict

from ckptd.store.disk import Disk
from ckptd.store.marks import ACCEPTANCE, REJECTION, Mark
from ckptd.system.durable import new_file
from ckptd.types.event import Event

_KEPT = 10_000  # events; the file is cut back to so many when it has twice that


class Journal:
    """Owns the file and its events. `Ledger` writes it, one change at a time."""

    def __init__(self, disk: Disk) -> None:
        self._path = disk.path / "log.jsonl"
        self.events: list[Event] = []
        self._is_whole = False  # the file holds just the events, and ends with a whole line
        try:
            lines = self._path.read_bytes().splitlines()
        except FileNotFoundError:
            return
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # a crash may have cut it
                self.events.append(Event(**json.loads(line)))

    def seed(self, events: Iterable[Event]) -> None:
        """Start the log with these, if there is none yet. Blocks."""
        if not self._path.exists():
            self._rewrite(events)

    def _rewrite(self, events: Iterable[Event]) -> None:
        with new_file(self._path.with_name("staging") / "log", self._path) as new:
            new.writelines(map(_line, events))

    def has(self, mark: Mark) -> bool:
        """A mark may come again, mended or by way of a node that knows fewer of its fields."""
        at, action = mark.at_ns / 1e9, event_of(mark).action
        return any((e.at, e.action, e.name) == (at, action, mark.name) for e in self.events)

    def add(self, event: Event) -> None:
        """Blocks. An event that the disk refuses is written with the next one."""
        self.events.append(event)
        was_whole, self._is_whole = self._is_whole, False
        with contextlib.suppress(OSError):
            if was_whole and len(self.events) < 2 * _KEPT:
                with self._path.open("ab") as file:
                    file.write(_line(event))
                    file.flush()
                    os.fsync(file.fileno())
            else:
                self.events = self.events[-_KEPT:]
                self._rewrite(self.events)
            self._is_whole = True


def _line(event: Event) -> bytes:
    return json.dumps(asdict(event)).encode() + b"\n"


def event_of(mark: Mark) -> Event:
    action = {REJECTION: "reject", ACCEPTANCE: "accept"}.get(mark.tag, "tag")
    return Event(
        at=mark.at_ns / 1e9,
        action=action if mark.holds else f"un{action}",
        name=mark.name,
        version=mark.save if mark.save.isalnum() else None,
        tag=mark.tag if mark.is_tag else None,
        by=mark.by or None,
    )
