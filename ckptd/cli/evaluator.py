"""The loop of `ckptd evaluate`: take a save, run the command on it, and report.

A daemon hands out the saves. A job's daemon ends with the job, when the last saves have no scores
yet, so with a run's path the evaluator then goes on with the store's mirrors by itself.
"""

import contextlib
import fcntl
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from blake3 import blake3

from ckptd.cli import output
from ckptd.cli.by_path import StoreClient
from ckptd.client.client import SCORES, Client
from ckptd.client.connection import Connection
from ckptd.client.evaluation import CannotStart, Evaluation, Scored
from ckptd.store import disk, holder
from ckptd.system import places
from ckptd.types.errors import CkptdError, Denied, NoMatch, Unavailable
from ckptd.types.report import Report
from ckptd.types.text import listing, plural
from ckptd.v1 import wire
from ckptd.v1.scores_pb2 import TakeRequest, TakeResponse

_PAUSES_SECONDS = (0, 0.5, 2)  # before each try of a save
_RECONNECT_SECONDS = 0.5
_IDLE_SECONDS = 2  # between looks at a store that has no daemon
_IDLE_LOOKS = 300
_PATIENCE_SECONDS = 120  # with --once, for a daemon that was reached and has gone

_T = TypeVar("_T")
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Evaluator:
    """Main thread only, but for each `_Claim`."""

    _find: Callable[[], tuple[Client, str]]  # who answers for the ref now, and what it is there
    _request: TakeRequest
    _evaluation: Evaluation

    def __post_init__(self) -> None:
        self._client, self._ref = self._find()
        self._was_reached = self._has_had_a_save = False
        self._told = ""

    def run(self) -> int:
        """Returns only with `once`, and then the exit status."""
        done = failed = 0
        while True:
            with contextlib.ExitStack() as claims:
                if (report := self._patiently(lambda: self._take(claims))) is None:
                    break
                try:
                    failed += not self._evaluate(report)
                    done += 1
                except NoMatch as error:  # it has been rejected, forgotten or lost meanwhile
                    log.warning("%s is passed over. %s", report.name, error)
                    time.sleep(_RECONNECT_SECONDS)
        log.info("Caught up after %s, of which %d failed.", plural(done, "save"), failed)
        return output.BAD if failed else output.FINE

    def _patiently(self, work: Callable[[], _T]) -> _T:
        """Outlast the daemon's restarts. With `once`, one that was never there is an error."""
        give_up_at = None
        while True:
            try:
                return work()
            except Unavailable as error:
                give_up_at = give_up_at or time.monotonic() + _PATIENCE_SECONDS * self._was_reached
                if self._request.once and time.monotonic() >= give_up_at:
                    raise
                self._tell(f"{error} Waiting for it.")
            time.sleep(_RECONNECT_SECONDS)
            if not isinstance(self._client, StoreClient):  # a job may have made the store since
                self._client, self._ref = self._find()

    def _tell(self, text: str) -> None:
        if text != self._told:
            log.warning("%s", text)
        self._told = text

    def _connect(self) -> Client | None:
        """Return a new client of the daemon, or None if the store has none."""
        client = self._client
        return client.daemon() if isinstance(client, StoreClient) else client._clone()

    def _take(self, claims: contextlib.ExitStack) -> Report | None:
        request = TakeRequest(ref=wire.escape(self._ref))
        request.MergeFrom(self._request)
        while (daemon := self._connect()) is None:
            assert isinstance(self._client, StoreClient)
            state, waiting = _state_of(store := self._client.store), []
            try:
                waiting = self._client._backlog(
                    self._ref, request.evaluator, request.every, retry_failed=request.retry_failed
                )
            except NoMatch as error:
                if request.once:
                    raise
                self._tell(f"{error} Waiting for one.")
            self._was_reached = True
            self._request.retry_failed = request.retry_failed = False
            if report := self._take_alone(waiting, claims):
                claims.enter_context(_Claim(self._connect, request, report))
                return report
            if any(each.mirrored for each in waiting):  # other evaluators have them, and may die
                time.sleep(_IDLE_SECONDS)
                continue
            if waiting:
                names = listing(sorted(report.name or "" for report in waiting))
                text = (
                    f"Only a daemon can make the mirrors that {names} would need. "
                    "`ckptd serve DIRECTORY --store STORE` starts one."
                )
                if request.once:
                    raise CkptdError(text)
                self._tell(text)
            if request.once:
                return None
            _await_change(store, state)
        daemon.close()
        claim = _Claim(self._connect, request)
        try:
            report = claims.enter_context(claim).report(self._look_for_a_job)
        finally:
            self._was_reached |= claim.was_answered
        self._request.retry_failed, self._told, self._has_had_a_save = False, "", True
        if report:
            self._lock(report, claims)
        return report

    def _look_for_a_job(self) -> None:
        """A path that had no store went to the usual daemon, which may never have such a save."""
        is_settled = self._has_had_a_save or isinstance(self._client, StoreClient)
        if not is_settled and isinstance(found := self._find()[0], StoreClient):
            raise Unavailable(f"{self._ref} has got the store {found.store}.")

    def _take_alone(self, waiting: list[Report], claims: contextlib.ExitStack) -> Report | None:
        for report in waiting:
            with contextlib.ExitStack() as lock:
                ref = f"{report.name}@{report.version}"
                # Another evaluator may have finished with it since the list was made.
                if report.mirrored and self._lock(report, lock) and self._is_due(ref):
                    claims.push(lock.pop_all())
                    return report
        return None

    def _is_due(self, ref: str) -> bool:
        with contextlib.suppress(NoMatch):
            return bool(self._client._backlog(ref, self._request.evaluator))
        return False

    def _lock(self, report: Report, stack: contextlib.ExitStack) -> bool:
        """Keep a save from the other evaluators of a store, for a time when it has no daemon."""
        if not isinstance(self._client, StoreClient):
            return True
        key = repr((self._request.evaluator, report.name, report.version))
        try:
            file = stack.enter_context((self._client.store / "evaluating").open("ab"))
            byte = int.from_bytes(blake3(key.encode()).digest(4))
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except BlockingIOError:
            return False
        except OSError:  # the file system has no locks, so at worst the work is done twice
            pass
        return True

    def _evaluate(self, report: Report) -> bool:
        """Try a few times, and record the outcome. Returns whether the command succeeded."""
        ref, name = f"{report.name}@{report.version}", self._request.evaluator

        def record(scored: Scored, failure: str = "") -> None:
            said = {"evaluator": name, "shortfall": scored.shortfall, "failure": failure}
            self._patiently(lambda: self._client._score(ref, scored.scores, **said))

        log.info("Evaluating %s.", report.name)
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            try:
                scored = self._patiently(lambda: self._evaluation.of(report, self._client))
                record(scored)
            except (CannotStart, Denied, Unavailable):
                raise
            except CkptdError as error:
                is_missing = isinstance(error, NoMatch)  # the save, or just what --select names
                if is_missing and not self._patiently(lambda: self._is_due(ref)):
                    raise
                log.error("%s has failed. %s", report.name, failure := str(error))
            else:
                words = listing([f"{key}={value:g}" for key, value in scored.scores.items()], 10)
                log.info("%s is done%s.", report.name, f": {words}" if words else "")
                if scored.shortfall:
                    log.warning("%s is suspect: low_score: %s.", report.name, scored.shortfall)
                return True
        record(Scored({}, ""), failure)
        return False


def await_store(store: str) -> None:
    """Its job may be yet to start, and a path means nothing to it before it is watched."""
    if not ((path := Path(places.local(store))) / "format").exists():
        log.warning("%s is not a store of ckptd yet. Waiting for it.", store)
        while not (disk.read_watched(path) or holder.daemon_of(path)):
            time.sleep(_RECONNECT_SECONDS)


def _state_of(store: Path) -> dict[str, int]:
    """It changes with each verdict, mirror, mark and score."""
    with contextlib.suppress(OSError):
        return {each.name: each.stat().st_mtime_ns for each in store.iterdir() if each.is_dir()}
    return {}


def _await_change(store: Path, state: dict[str, int]) -> None:
    """Wait for a daemon or an order. A coarse clock may hide an order, so not for ever."""
    for _ in range(_IDLE_LOOKS):
        time.sleep(_IDLE_SECONDS)
        if holder.daemon_of(store) or _state_of(store) != state:
            return


class _Claim:
    """One `Take` call, on a thread of its own. If its daemon goes, it asks the next one."""

    def __init__(
        self,
        connect: Callable[[], Client | None],
        request: TakeRequest,
        held: Report | None = None,
    ) -> None:
        self.was_answered = False
        self._connect, self._request = connect, request
        self._client: Client | None = None
        self._answers: queue.SimpleQueue[Report | CkptdError | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        if held:
            self._hold(held)

    def __enter__(self) -> "_Claim":
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._client:
            self._client.close()

    def report(self, meanwhile: Callable[[], None]) -> Report | None:
        """Wait for the save. None means that there is none left."""
        while True:
            with contextlib.suppress(queue.Empty):
                if isinstance(answer := self._answers.get(timeout=_IDLE_SECONDS), CkptdError):
                    raise answer
                return answer
            meanwhile()

    def _hold(self, report: Report) -> None:
        self._request.holding = wire.escape(f"{report.name}@{report.version}")
        self._request.retry_failed = False

    def _run(self) -> None:
        while True:
            try:
                if (client := self._connect()) is None:
                    raise Unavailable("The daemon has stopped.")
                with client as self._client:
                    if not self._ended.is_set():
                        client._connections.ask(self._listen)
                return self._answers.put(None)
            except CkptdError as error:
                if not self._request.holding or self._ended.wait(_RECONNECT_SECONDS):
                    return self._answers.put(error)

    def _listen(self, daemon: Connection) -> None:
        with daemon.stream(SCORES + "Take", self._request, TakeResponse) as responses:
            for response in responses:
                self.was_answered = True
                if response.note:
                    log.warning("%s", response.note)
                else:
                    self._hold(report := wire.decode_report(response.report))
                    self._answers.put(report)
