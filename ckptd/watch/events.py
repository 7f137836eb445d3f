"""File events from watchdog, reduced to hints about paths below one root."""

import logging
import os
import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from ckptd.system import places
from ckptd.types.errors import reason

log = logging.getLogger(__name__)


class Hint(Enum):
    """What an event says may have happened to a path."""

    CREATED = auto()
    MODIFIED = auto()
    CLOSED = auto()  # or renamed into place
    REMOVED = auto()
    DIRECTORY = auto()  # this directory came or went
    LOST = auto()  # anything may have changed


_IN_ATTRIB = 0x4
_FILE_HINTS = {
    "created": Hint.CREATED,
    "modified": Hint.MODIFIED,
    "closed": Hint.CLOSED,
    "deleted": Hint.REMOVED,
}
# Not the open and close-without-write events, which ckptd's own reads raise.
_WANTED: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileClosedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
    *filter(None, [getattr(events, "EventsLostEvent", None)]),  # since watchdog 7
]


class EventSource(events.FileSystemEventHandler):
    """Calls `emit` from watchdog's thread, with a path that is relative to the root."""

    def __init__(self, root: str, emit: Callable[[str, Hint], None]) -> None:
        self._root = root
        self._emit = emit
        self._observer: BaseObserver | None = None
        self._watched: tuple[str, int] | None = None
        self._prefix = ""
        self._complained = False

    @property
    def is_live(self) -> bool:
        observer = self._observer
        if observer is None or not observer.is_alive():
            return False
        return any(emitter.is_alive() for emitter in list(observer.emitters))

    def ensure(self, current: tuple[str, int] | None) -> None:
        """Watch the root that has this identity. watchdog does not notice when it is made again."""
        if current == self._watched and self.is_live:
            return
        self.stop()
        if current is None:
            return
        self._watched, self._prefix = current, os.path.join(current[0], "")
        self._observer = observer = _new_observer()
        try:
            observer.schedule(self, current[0], recursive=True, event_filter=_WANTED)
            observer.start()
        except OSError as error:
            self.stop()
            if not self._complained:
                log.warning(
                    "No file events for %s (%s). Relying on the scan.", self._root, reason(error)
                )
            self._complained = True

    def stop(self) -> None:
        observer, self._observer = self._observer, None
        if observer:
            observer.stop()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        if type(event).__name__ == "EventsLostEvent":
            self._emit("", Hint.LOST)
        elif event.is_directory:
            self._pass_on(event.src_path, Hint.DIRECTORY)
            self._pass_on(event.dest_path, Hint.DIRECTORY)
            if event.event_type == "moved":  # with all that is below it
                self._emit("", Hint.LOST)
        elif event.event_type == "moved":
            self._pass_on(event.src_path, Hint.REMOVED)
            self._pass_on(event.dest_path, Hint.CLOSED)
        elif event.event_type in _FILE_HINTS:
            self._pass_on(event.src_path, _FILE_HINTS[event.event_type])

    def _pass_on(self, raw_path: str | bytes, hint: Hint) -> None:
        path = os.fsdecode(raw_path)
        if os.path.join(path, "") == self._prefix:
            self._watched = None  # a new root can get the old one's inode
            self._emit("", Hint.LOST)
        elif path.startswith(self._prefix):
            self._emit(path.removeprefix(self._prefix), hint)


def identity(root: str) -> tuple[str, int] | None:
    """A directory's real path and inode, or None if it is not there."""
    if places.is_url(root):
        return root, 0
    try:
        return os.path.realpath(root), os.stat(root).st_ino
    except OSError:
        return None


def _new_observer() -> BaseObserver:
    if sys.platform != "linux":
        return Observer()
    from watchdog.observers.inotify import InotifyFullEmitter, InotifyObserver

    class Emitter(InotifyFullEmitter):
        """watchdog 6 reports a chmod as a write, and `shutil.copy` makes one after its close."""

        def get_event_mask_from_filter(self) -> Any:
            return (super().get_event_mask_from_filter() or 0) & ~_IN_ATTRIB

    # Without full events, a file that is renamed in from outside looks like one just opened.
    observer = InotifyObserver(generate_full_events=True)
    observer._emitter_class = Emitter
    return observer
