"""Noticing which directories of a root may have changed, and which cannot be seen."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ckptd.judge.settings import JudgeSettings
from ckptd.metrics import Metrics
from ckptd.system.waiting import SingleFlight, until_set
from ckptd.types.errors import reason
from ckptd.watch.blocking import BlockingCalls
from ckptd.watch.events import EventSource, Hint, identity
from ckptd.watch.prefix import PrefixScanner
from ckptd.watch.root import Root
from ckptd.watch.scan import Scan, Scanner

_ROOT_POLL_SECONDS = 0.5
_STAT_SECONDS = 1
_IDLE_SHARE = 0.005  # of a core, for scans that only back up the events
REST_FACTOR = 10  # a listing or a scan that took t seconds is not repeated for 10 t

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Lookout:
    """Owns one root's events and scan, and what is said of its trouble. Event loop only.

    Directories go by their names. `_on_hint` is called from watchdog's thread.
    """

    _root: Root
    _settings: JudgeSettings
    _metrics: Metrics
    _on_hint: Callable[[str, Hint], None]
    _on_changed: Callable[[Iterable[str]], None]
    _unlisted: Callable[[], dict[str, OSError]]  # though the scan may get through them

    def __post_init__(self) -> None:
        self.device: int | None = None
        self.blind_spots: list[str] = []  # what the last scan could not list, and why
        self._loop, root = asyncio.get_running_loop(), self._root
        self._events = EventSource(root.path, self._take_hint)
        self._scanner = (PrefixScanner if root.is_prefix else Scanner)(
            root.path,
            lambda path: self._settings.candidates.worth_entering(root.name_of(path)),
            self._settings.read_seconds,
        )
        self._rescan, self._scanning = asyncio.Event(), asyncio.Lock()
        self._watching = BlockingCalls[None](lambda *_: self._rescan.set())  # it walks the tree
        self._statting = SingleFlight()
        self._identity: tuple[str, int] | None = None  # of the root, when it last answered
        self._has_answered = False
        # The next scan's earliest and latest time, and the root's identity at the last.
        self._next: tuple[float, float, tuple[str, int] | None] = 0, 0, None
        self._failing: set[str] = set()  # the directories that the log has named
        self._has_waited = False

    def stop(self) -> None:
        self._events.stop()

    def _take_hint(self, path: str, hint: Hint) -> None:
        if hint is not Hint.LOST:
            self._on_hint(self._root.name_of(path), hint)
            return
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._rescan.set)

    async def keep_scanning(self) -> None:
        """Go on from the first `scan`, once all that it found has been listed."""
        if self._unlisted():
            self._rescan.set()  # so that it is reported
        while True:
            rested_at, due_at, scanned = self._next
            await asyncio.sleep(rested_at - time.monotonic())
            while (left := due_at - time.monotonic()) > 0:
                if await until_set(self._rescan, min(left, _ROOT_POLL_SECONDS)):
                    break
                await self._stat_root()
                if self._identity != scanned:
                    break  # no event says that the root has come, or has been renamed
            await self.scan()

    def _plan_next(self, scan: Scan, seconds: float) -> None:
        now, interval = time.monotonic(), self._settings.scan_seconds * scan.intervals
        rested_at = now + min(interval, REST_FACTOR * seconds)
        if self._events.is_live:  # then a costly scan runs up to six times less often
            interval = max(interval, min(scan.cpu_seconds / _IDLE_SHARE, 6 * interval))
        self._next = rested_at, now + interval, self._identity

    async def _stat_root(self) -> None:
        """Note the root's identity and device. On a dead mount it gives up, so the scan goes on."""

        async def stat() -> None:
            self._identity, self.device = await asyncio.to_thread(_stat, self._root.path)
            self._has_answered = True

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STAT_SECONDS if self._has_answered else None):
                await self._statting.run("", stat)

    async def scan(self) -> Scan:
        root = self._root
        async with self._scanning:
            self._rescan.clear()
            started = time.monotonic()
            await self._stat_root()
            if not (self._settings.poll or root.is_prefix):
                await self._watching.run([""], lambda _: self._events.ensure(self._identity))
            scan = await self._scanner.scan()
        self._on_changed(map(root.name_of, scan.changed))
        errors = self._unlisted() | {root.name_of(d): error for d, error in scan.errors.items()}
        exists = bool(self._identity) and not scan.is_empty
        self._report(errors, exists)
        seconds = time.monotonic() - started
        self._metrics.scanned(root.name, seconds, len(errors), self._events.is_live, exists)
        self._plan_next(scan, seconds)
        return scan

    def _report(self, errors: dict[str, OSError], exists: bool) -> None:
        """Update `blind_spots`, and log each outage once."""
        root = self._root
        for directory in sorted(errors.keys() - self._failing):
            path, why = root.path_of(directory), reason(errors[directory])
            log.error("Cannot list %s: %s. Saves in it go unchecked.", path, why)
        if self._failing and not errors:
            log.info("All of %s can be listed again.", root.path)
        self._failing = set(errors)
        self.blind_spots = [f"{directory} ({reason(error)})" for directory, error in errors.items()]
        if not (exists or errors):
            self.blind_spots = [f"{root.path} (it does not exist)"]
            if not self._has_waited:
                log.info("Waiting for %s to be created.", root.path)
            self._has_waited = True


def _stat(root: str) -> tuple[tuple[str, int] | None, int | None]:
    """Return a root's identity and its device."""
    try:
        return identity(root), os.stat(root).st_dev
    except OSError:
        return identity(root), None
