"""Keeping the tracker's picture of one watched directory true.

Events and the scan only nominate directories. One loop lists them, so an old listing can never
overwrite a newer one.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from ckptd.daemon.settings import Root, Settings
from ckptd.daemon.tracker import Activity, Tracker
from ckptd.layouts import names, survey
from ckptd.layouts.survey import Listing
from ckptd.server.metrics import Metrics
from ckptd.store.ledger import Ledger
from ckptd.types.errors import CkptdError, reason
from ckptd.watch.events import EventSource, Hint, identity
from ckptd.watch.scan import Scan, Scanner

_WHILE_WRITING_SECONDS = 0.2  # between listings of a directory whose files are being written
_ROOT_POLL_SECONDS = 0.5
_REST_FACTOR = 10  # a listing or a scan that took t seconds is not repeated for 10 t

log = logging.getLogger(__name__)


class Lookout:
    def __init__(
        self,
        root: Root,
        settings: Settings,
        ledger: Ledger,
        tracker: Tracker,
        metrics: Metrics,
        on_change: Callable[[set[str], str], None],
    ) -> None:
        self.root = root
        self.surveyed = asyncio.Event()  # the whole tree has been listed once
        self._settings = settings
        self._ledger = ledger
        self._tracker = tracker
        self._metrics = metrics
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._events = EventSource(root.path, self._take_hint)
        self._scanner = Scanner(
            root.path, lambda path: settings.candidates.worth_entering(root.name_of(path))
        )
        self._history_ends_ns = 0
        self._identity: tuple[str, int] | None = None  # of the root, at the last scan
        self._complaints: set[str] = set()
        self._wake, self._rescan = asyncio.Event(), asyncio.Event()
        self._not_before: dict[str, float] = {}
        self._askers: dict[str, list[tuple[asyncio.Future[OSError | None], str]]] = defaultdict(
            list
        )
        self._lock = threading.Lock()  # watchdog's thread writes the two below
        self._due: dict[str, float] = {}  # by the directory's name
        self._activity: dict[str, dict[str, Activity]] = defaultdict(lambda: defaultdict(Activity))

    async def run(self) -> None:
        try:
            first = await self._scan()
            watched = f"{self.root.name}={self.root.path}"
            history_ends = self._ledger.disk.history_ends
            self._history_ends_ns = await asyncio.to_thread(
                history_ends, watched, first.newest_ctime_ns
            )
            runs = self._ledger.catalog.by_run
            self._nominate(run for run in runs if run.partition("/")[0] == self.root.name)
            await self._list_due()
            self.surveyed.set()
            await asyncio.gather(self._keep_scanning(), self._keep_listing())
        finally:
            self._events.stop()

    async def look(self, name: str, *, insist: bool = False) -> None:
        """Bring the tracker up to date on a name. With `insist`, any bytes make it a candidate."""
        answer: asyncio.Future[OSError | None] = self._loop.create_future()
        self._askers[directory := names.run_of(name)].append((answer, name if insist else ""))
        self._not_before.pop(directory, None)
        self._nominate([directory])
        if (error := await answer) and insist:
            raise CkptdError(f"Cannot list {self.root.path_of(directory)}: {reason(error)}.")

    def _take_hint(self, path: str, hint: Hint) -> None:
        name = self.root.name_of(path)
        if hint is Hint.LOST:
            self._from_any_thread(self._rescan.set)
        elif hint is Hint.DIRECTORY:
            self._nominate([name])
        elif not self._settings.candidates.barred(name):
            with self._lock:
                self._activity[names.run_of(name)][name].add(hint)
            self._nominate([names.run_of(name)], _WHILE_WRITING_SECONDS * (hint is Hint.MODIFIED))

    def _nominate(self, directories: Iterable[str], delay_seconds: float = 0) -> None:
        soon, sooner = time.monotonic() + delay_seconds, False
        with self._lock:
            for directory in directories:
                due = max(soon, self._not_before.get(directory, 0))
                if due < self._due.get(directory, due + 1):
                    self._due[directory], sooner = due, True
        if sooner:
            self._from_any_thread(self._wake.set)

    def _from_any_thread(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)

    async def _keep_scanning(self) -> None:
        while True:
            started = time.monotonic()
            await self._scan()
            ended, interval = time.monotonic(), self._settings.scan_seconds
            await asyncio.sleep(min(interval, _REST_FACTOR * (ended - started)))
            while not self._rescan.is_set() and (left := ended + interval - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._rescan.wait(), min(left, _ROOT_POLL_SECONDS))
                if await asyncio.to_thread(identity, self.root.path) != self._identity:
                    break  # no event says that the root has come, or has been renamed

    async def _scan(self) -> Scan:
        self._rescan.clear()
        started = time.monotonic()
        self._identity = await asyncio.to_thread(identity, self.root.path)
        if not self._settings.poll:
            await asyncio.to_thread(self._events.ensure, self._identity)
        scan = await asyncio.to_thread(self._scanner.scan)
        self._nominate(map(self.root.name_of, scan.changed))
        for directory, error in scan.errors.items():
            self._cannot_list(self.root.name_of(directory), error)
        if not (self._identity or scan.errors):
            self._once(logging.INFO, f"Waiting for {self.root.path} to be created.")
        self._metrics.scanned(
            self.root.name, time.monotonic() - started, len(scan.errors), self._events.is_live
        )
        return scan

    async def _keep_listing(self) -> None:
        while True:
            self._wake.clear()
            await self._list_due()
            with self._lock:
                due = min(self._due.values(), default=None)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), due and due - time.monotonic())

    async def _list_due(self) -> None:
        now = time.monotonic()
        self._not_before = {d: at for d, at in self._not_before.items() if at > now}
        with self._lock:
            batch = [directory for directory, due in self._due.items() if due <= now]
            activity = {directory: self._activity.pop(directory, {}) for directory in batch}
            for directory in batch:
                del self._due[directory]
        if not batch:
            return
        askers = {directory: self._askers.pop(directory, []) for directory in batch}
        known = {d: self._tracker.known_in(d) | {name for _, name in askers[d]} for d in batch}
        listings = await asyncio.to_thread(lambda: {d: self._list(d, known[d]) for d in batch})

        now, wall_now = time.monotonic(), time.time()
        for directory, (listing, seconds) in listings.items():
            self._not_before[directory] = now + _REST_FACTOR * seconds
            if isinstance(listing, OSError):
                self._cannot_list(directory, listing)
                self._nominate([directory], self._settings.scan_seconds)
            else:
                for series, files in listing.data_sets.items():
                    self._once(logging.WARNING, names.data_set_note(series, files), series)
                touched = self._tracker.update(
                    directory,
                    listing,
                    activity[directory],
                    history_ends_ns=self._history_ends_ns,
                    now=now,
                    wall_now=wall_now,
                )
                self._on_change(touched, directory)
            for answer, _ in askers[directory]:
                if not answer.done():
                    answer.set_result(listing if isinstance(listing, OSError) else None)

    def _list(self, directory: str, known: set[str]) -> tuple[Listing | OSError, float]:
        started, path = time.thread_time(), self.root.path_of(directory)
        candidates = self._settings.candidates
        listing: Listing | OSError = Listing()
        try:
            behind_a_link = self.root.locate(path) != directory
            if not behind_a_link and (
                directory == self.root.name or candidates.worth_entering(directory)
            ):
                listing = survey.list_directory(path, directory, candidates, known)
        except OSError as error:
            listing = error
        return listing, time.thread_time() - started

    def _cannot_list(self, directory: str, error: OSError) -> None:
        path = self.root.path_of(directory)
        self._once(logging.ERROR, f"Cannot list {path}: {reason(error)}. Saves in it go unchecked.")

    def _once(self, level: int, message: str, key: str | None = None) -> None:
        if (key or message) not in self._complaints:
            self._complaints.add(key or message)
            log.log(level, "%s", message)
