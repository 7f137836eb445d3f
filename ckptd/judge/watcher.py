"""Keeping the tracker's picture of one watched directory true.

The lookout only nominates directories. One loop lists them, so an old listing can never
overwrite a newer one.
"""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ckptd.judge.fingerprints import Fingerprints
from ckptd.judge.lookout import REST_FACTOR, Lookout
from ckptd.judge.pending import Activity, Clocks
from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Tracker
from ckptd.layouts import membership, names
from ckptd.layouts.checkpoint import Listing
from ckptd.layouts.filesystem import Files
from ckptd.layouts.survey import HURRIED_SECONDS, Surveyor
from ckptd.metrics import Metrics
from ckptd.store.disk import read_watched
from ckptd.store.ledger import Ledger
from ckptd.system.waiting import until_set
from ckptd.types.errors import CkptdError, reason
from ckptd.watch.blocking import BlockingCalls
from ckptd.watch.events import Hint
from ckptd.watch.root import Root

_WHILE_WRITING_SECONDS = 0.2  # between listings of a directory whose files are being written

log = logging.getLogger(__name__)


_Asker = tuple[asyncio.Future[OSError | None], str]  # with a name that is a candidate in any case
_Held = tuple[Mapping[str, Activity], list[_Asker]]
_Found = tuple[Listing | OSError | str, float]  # or the checkpoint that it is a part of; its cost


@dataclass(eq=False)
class RootWatcher:
    """Owns one root's due directories and file activity, and tells the tracker of each listing.

    watchdog's thread and the event loop share those two under `_lock`. No other thread does.
    """

    root: Root
    _roots: Sequence[Root]  # all that the daemon watches
    _settings: JudgeSettings
    _ledger: Ledger
    _tracker: Tracker
    _metrics: Metrics
    _on_change: Callable[[set[str], "RootWatcher"], None]

    def __post_init__(self) -> None:
        self.surveyed = asyncio.Event()  # the whole tree has been listed once
        self._loop = asyncio.get_running_loop()
        self.lookout = Lookout(
            self.root,
            self._settings,
            self._metrics,
            self._take_hint,
            self._nominate,
            self._unlisted,
        )
        self.fingerprints = Fingerprints(self._ledger.disk, self.root.name)
        self._calls = BlockingCalls(self._take_late)
        self._held: dict[str, _Held] = {}  # for each directory that is being listed
        self._preexisting_until_ns = 0
        self._inherits = False
        self._failed: dict[str, OSError] = {}  # by directory, at its last listing
        self._growing: set[str] = set()  # the directories in which a late table has yet to join
        self._is_hurried = False
        self._remarks: set[str] = set()
        self._wake = asyncio.Event()
        self._not_before: dict[str, float] = {}
        self._askers: dict[str, list[_Asker]] = defaultdict(list)
        self._asked: dict[str, set[str]] = {}  # by directory: what `wait` named is never a sample
        self._lock = threading.Lock()  # watchdog's thread writes the two below
        self._due: dict[str, float] = {}  # by the directory's name
        self._activity: dict[str, dict[str, Activity]] = defaultdict(lambda: defaultdict(Activity))

    async def run(self) -> None:
        try:
            first = await self.lookout.scan()
            await asyncio.to_thread(self._introduce, first.newest_ctime_ns)
            is_remembered = await asyncio.to_thread(self.fingerprints.load) and not self._inherits
            homes = self._ledger.catalog.by_home
            self._nominate(home for home in homes if home.partition("/")[0] == self.root.name)
            await self._list_due(Files(listings=None if self._askers else first.listings))
            del first  # it holds every object of a prefix
            self._inherits = False
            self.surveyed.set()
            jobs, is_daemon = [self._keep_listing()], not self._ledger.disk.is_borrowed
            if is_daemon:
                jobs.insert(0, self.lookout.keep_scanning())
            if is_daemon and not is_remembered:
                jobs.append(self.fingerprints.remember(self._tracker.preexisting(self.root.name)))
            await asyncio.gather(*jobs)
        finally:
            self.lookout.stop()

    def _introduce(self, newest_ctime_ns: int) -> None:
        disk, (name, path) = self._ledger.disk, (self.root.name, self.root.path)
        if (before := read_watched(disk.path).get(name)) and before.directory != path:
            self._inherits = True
            log.warning(
                "The store has saves named %s/... from %s. They are still served, until saves in "
                "%s take their place. If these are two projects, give each a NAME= of its own.",
                name,
                before.directory,
                path,
            )
        self._preexisting_until_ns = disk.preexisting_until(name, path, newest_ctime_ns)

    async def look_everywhere(self) -> None:
        """Bring the tracker up to date on the whole tree."""
        await self.surveyed.wait()
        await self.lookout.scan()
        with self._lock:
            due = {*self._due, *self._held} - self._calls.stuck.keys()
        await asyncio.gather(*(self.look(f"{directory}/.") for directory in due))

    async def take_late_files(self) -> None:
        """The daemon is stopping, so have the tables and texts that came late join their saves."""
        self._is_hurried = True
        if self._growing:
            await asyncio.sleep(HURRIED_SECONDS)
            due = self._growing - self._calls.stuck.keys()
            await asyncio.gather(*(self.look(f"{directory}/.") for directory in due))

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

    def _take_hint(self, name: str, hint: Hint) -> None:
        if hint is Hint.DIRECTORY:
            self._nominate([name])
        elif self._settings.candidates.barred(name):  # such as .metadata, or a shard's temp file
            self._nominate([names.run_of(name)], _WHILE_WRITING_SECONDS)
        else:
            with self._lock:
                self._activity[names.run_of(name)][name].add(hint)
            delay_seconds = _WHILE_WRITING_SECONDS if hint is Hint.MODIFIED else 0
            self._nominate([names.run_of(name)], delay_seconds)

    def _nominate(self, directories: Iterable[str], delay_seconds: float = 0) -> None:
        soon, sooner = time.monotonic() + delay_seconds, False
        with self._lock:
            for directory in directories:
                due = max(soon, self._not_before.get(directory, 0))
                if due < self._due.get(directory, due + 1):
                    self._due[directory], sooner = due, True
        if sooner:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake.set)

    def _unlisted(self) -> dict[str, OSError]:
        return self._failed | self._calls.overdue(self._settings.read_seconds)

    async def _keep_listing(self) -> None:
        while True:
            self._wake.clear()
            await self._list_due(Files())
            with self._lock:
                due = min((at for d, at in self._due.items() if d not in self._held), default=None)
            await until_set(self._wake, due and due - time.monotonic())

    async def _list_due(self, fs: Files) -> None:
        now = time.monotonic()
        self._not_before = {d: at for d, at in self._not_before.items() if at > now}
        with self._lock:
            batch = [d for d, due in self._due.items() if due <= now and d not in self._held]
            for directory in batch:
                del self._due[directory]
                activity = self._activity.pop(directory, {})
                self._held[directory] = activity, self._askers.pop(directory, [])
        known = {d: self._tracker.known_in(d) for home in batch for d in _lineage(home)}
        wanted = {}
        for directory in batch:
            asked = {n for _, n in self._held[directory][1] if n and not n.endswith("/.")}
            wanted[directory] = asked | (self._asked.pop(directory, set()) & known[directory])
            known[directory] |= asked
        self._asked |= {directory: asked for directory, asked in wanted.items() if asked}
        steps = (d for d in known if names.may_be_step(names.leaf_of(d)))
        has_parts = {d: has for d in steps if (has := self._tracker.has_parts(d)) is not None}
        surveyor = Surveyor(self._settings.candidates, self.root.path, fs, has_parts=has_parts)
        surveyor.is_hurried = self._is_hurried
        path_of = self.root.path_of
        owned = functools.cache(lambda above: surveyor.owns(path_of(above), above, known[above]))

        def work(directory: str) -> _Found:
            started = time.thread_time()
            try:
                found = self._covered(directory, owned) or surveyor.listing(
                    path_of(directory), directory, known[directory], wanted.get(directory, ())
                )
            except OSError as error:
                return error, 0
            if isinstance(found, str):
                batch.append(found)
            elif found.links:
                found.links = [link for link in found.links if self._leads_out(link)]
            return found, time.thread_time() - started

        self._take(await self._calls.run(batch, work))

    def _covered(self, directory: str, owned: Callable[[str], set[str]]) -> Listing | str | None:
        """An empty listing if it is not watched, or the checkpoint that it is a part of."""
        path = self.root.path_of(directory)
        if directory != self.root.name and not self._settings.candidates.worth_entering(directory):
            return Listing()
        if self.root.locate(path) != directory:  # it is behind a link
            return Listing()
        for above, below in pairwise(_lineage(directory)):
            if below.rpartition("/")[2] in owned(above):
                return above
        return None

    def _leads_out(self, link: str) -> bool:
        real = os.path.realpath(link)  # the other roots are not asked, since they may hang
        is_watched = any(f"{real}/".startswith(f"{root.path}/") for root in self._roots)
        return os.path.isdir(link) and not (
            is_watched or membership.is_within(link, self.root.path)
        )

    def _take_late(self, directory: str, found: _Found) -> None:
        self._take({directory: found})
        self._nominate([found[0]] if isinstance(found[0], str) else [])
        self._wake.set()

    def _take(self, listings: dict[str, _Found]) -> None:
        moment_ns, skew_ns = self._ledger.others.clocks()
        is_first = not self.surveyed.is_set()
        if is_first:  # what is found at the start may be older than others' saves
            moment_ns = None
        clocks = Clocks(
            time.monotonic(),
            time.time(),
            self._preexisting_until_ns,
            is_first,
            self._inherits,
            moment_ns,
            skew_ns,
        )
        for directory, (listing, seconds) in listings.items():
            activity, askers = self._held.pop(directory, ({}, []))
            self._not_before[directory] = clocks.now + REST_FACTOR * seconds
            self._failed.pop(directory, None)
            self._growing.discard(directory)
            if isinstance(listing, OSError):
                if listing.errno != errno.ENAMETOOLONG:  # only a client can name such a one
                    self._failed[directory] = listing
                    self._nominate([directory], self._settings.scan_seconds)
            elif isinstance(listing, str):
                self._on_change(self._tracker.absorb(directory), self)
            else:
                self._remark_on(listing)
                for seconds in filter(None, (c.grows_in_seconds for c in listing.checkpoints)):
                    self._nominate([directory], seconds)
                    self._growing.add(directory)
                self._leave_out_forgotten(directory, listing)
                if self._tracker.get(directory) or self._ledger.catalog.by_name[directory]:
                    # What was a part of it may now be a checkpoint of its own.
                    self._nominate(f"{directory}/{below}" for below in listing.subdirectories)
                self._on_change(self._tracker.update(directory, listing, activity, clocks), self)
            for answer, _ in askers:
                if not answer.done():
                    answer.set_result(listing if isinstance(listing, OSError) else None)
        for directory in self._calls.stuck:
            self._held.setdefault(directory, ({}, []))
        self._nominate(self._tracker.stale_homes())

    def _leave_out_forgotten(self, home: str, listing: Listing) -> None:
        has = self._ledger.forgotten.has_files
        listing.checkpoints = [c for c in listing.checkpoints if not has(home, c.name, c.stamp)]

    def _remark_on(self, listing: Listing) -> None:
        remarks = listing.notes | {
            f"{link} leads out of the watched directory, and is not followed. To check the "
            "saves in it, watch it too."
            for link in listing.links
        }
        for remark in sorted(remarks - self._remarks):
            log.warning("%s", remark)
        self._remarks |= remarks


def _lineage(directory: str) -> list[str]:
    """The root, and each directory from there down to this one."""
    return list(accumulate(directory.split("/"), "{}/{}".format))
