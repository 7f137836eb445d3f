"""Keeping the tracker's picture of one watched directory true.

Events and the scan only nominate directories. One loop lists them, so an old listing can never
overwrite a newer one.
"""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise

from ckptd.daemon.settings import Root, Settings
from ckptd.daemon.tracker import Activity, Clocks, Tracker
from ckptd.layouts import names
from ckptd.layouts.survey import Listing, Surveyor
from ckptd.server.metrics import Metrics
from ckptd.store.disk import read_watched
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
        on_change: Callable[[set[str]], None],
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
        self._surveyor = Surveyor(settings.candidates, root.path)
        self._history_ends_ns = 0
        self._inherits = False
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
            await asyncio.to_thread(self._introduce, first.newest_ctime_ns)
            homes = self._ledger.catalog.by_home
            self._nominate(home for home in homes if home.partition("/")[0] == self.root.name)
            await self._list_due()
            self._inherits = False
            self.surveyed.set()
            await asyncio.gather(self._keep_scanning(), self._keep_listing())
        finally:
            self._events.stop()

    def _introduce(self, newest_ctime_ns: int) -> None:
        disk, (name, path) = self._ledger.disk, (self.root.name, self.root.path)
        if (before := read_watched(disk.path).get(name)) and before.directory != path:
            self._inherits = True
            log.warning(
                "The store has saves named %s/... from %s. They are still served, until saves in "
                "%s "
                "take their place. If these are two projects, give each a --store or a NAME=.",
                *(name, before.directory, path),
            )
        self._history_ends_ns = disk.history_ends(name, path, newest_ctime_ns)

    async def look(self, name: str, *, insist: bool = False) -> None:
        """Bring the tracker up to date on a name. With `insist`, any bytes make it a candidate."""
        answers = []
        for home in {names.home_of(name, True), names.run_of(name) or name}:
            answers.append(answer := self._loop.create_future())
            self._askers[home].append((answer, name if insist and home != name else ""))
            self._not_before.pop(home, None)
            self._nominate([home])
        for error in await asyncio.gather(*answers):
            if error and insist:
                raise CkptdError(f"Cannot list {error.filename}: {reason(error)}.")

    def _take_hint(self, path: str, hint: Hint) -> None:
        name = self.root.name_of(path)
        if hint is Hint.LOST:
            self._from_any_thread(self._rescan.set)
        elif hint is Hint.DIRECTORY:
            self._nominate([name])
        elif self._settings.candidates.barred(name):  # such as .metadata, or a shard's temp file
            self._nominate([names.run_of(name)], _WHILE_WRITING_SECONDS)
        else:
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
        known = {d: self._tracker.known_in(d) for home in batch for d in _lineage(home)}
        for directory in batch:
            known[directory] |= {name for _, name in askers[directory] if not name.endswith("/.")}
        listings = await asyncio.to_thread(self._list_all, batch, known)

        clocks = Clocks(time.monotonic(), time.time(), self._history_ends_ns, self._inherits)
        for directory, (listing, seconds) in listings.items():
            self._not_before[directory] = clocks.now + _REST_FACTOR * seconds
            if isinstance(listing, OSError):
                self._cannot_list(directory, listing)
                self._nominate([directory], self._settings.scan_seconds)
            elif listing is None:
                self._on_change(self._tracker.absorb(directory))
            else:
                self._remark_on(listing)
                self._on_change(
                    self._tracker.update(directory, listing, activity.get(directory, {}), clocks)
                )
        self._nominate(self._tracker.stale_homes())
        for directory in batch:
            listing = listings[directory][0]
            for answer, _ in askers[directory]:
                if not answer.done():
                    answer.set_result(listing if isinstance(listing, OSError) else None)

    def _list_all(
        self, batch: list[str], known: dict[str, set[str]]
    ) -> dict[str, tuple[Listing | OSError | None, float]]:
        """Each directory's listing and its cost. One that is a part of a checkpoint has none."""
        surveyor, path_of = self._surveyor, self.root.path_of
        owned = functools.cache(lambda above: surveyor.owns(path_of(above), above, known[above]))
        found: dict[str, tuple[Listing | OSError | None, float]] = {}
        for directory in (todo := list(batch)):
            if directory in found:
                continue
            started = time.thread_time()
            listing: Listing | OSError | None = Listing()
            try:
                is_watched = directory == self.root.name or surveyor.candidates.worth_entering(
                    directory
                )
                if (
                    is_watched and self.root.locate(path_of(directory)) == directory
                ):  # not behind a link
                    steps = pairwise(_lineage(directory))
                    owner = next(
                        (
                            above
                            for above, below in steps
                            if below.rpartition("/")[2] in owned(above)
                        ),
                        None,
                    )
                    listing = (
                        None
                        if owner
                        else surveyor.listing(path_of(directory), directory, known[directory])
                    )
                    todo += [owner] if owner else []
            except OSError as error:
                listing = error
            found[directory] = listing, time.thread_time() - started
        return found

    def _remark_on(self, listing: Listing) -> None:
        for series, files in listing.data_sets.items():
            self._once(logging.WARNING, names.data_set_note(series, files), series)
        for link in listing.linked_out:
            self._once(
                logging.WARNING,
                f"{link} leads out of the watched directory, and is not followed. To check the "
                "saves in it, watch it too.",
            )

    def _cannot_list(self, directory: str, error: OSError) -> None:
        path = self.root.path_of(directory)
        self._once(logging.ERROR, f"Cannot list {path}: {reason(error)}. Saves in it go unchecked.")

    def _once(self, level: int, message: str, key: str | None = None) -> None:
        if (key or message) not in self._complaints:
            self._complaints.add(key or message)
            log.log(level, "%s", message)


def _lineage(directory: str) -> list[str]:
    """The root, and each directory from there down to this one."""
    return list(accumulate(directory.split("/"), "{}/{}".format))
