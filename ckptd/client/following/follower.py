"""Keeping a symlink at the newest valid version of a ref, and the engines with it."""

import logging
import math
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ckptd.client import fetch
from ckptd.client.client import Client
from ckptd.client.following.engines import Asleep, EngineDown, Unfit
from ckptd.client.following.folder import VersionFolder
from ckptd.client.following.heartbeats import Halted, Heartbeats
from ckptd.client.following.rollout import GivenUp, Plan, Put, ReloadFailed, Rollout
from ckptd.objects.options import Options
from ckptd.system import optional
from ckptd.types.errors import CkptdError, Unavailable
from ckptd.types.fleet import FollowerStatus, State
from ckptd.types.report import Report
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30
_LOOK_SECONDS = 5  # between looks at an engine, which may restart at any time
_RESTART_SECONDS = 1  # while one is awaited: the link should move before the engine reads it
_ASK_SECONDS = 3
_REST = 5  # an engine serves this many times as long as a failed reload took, before the next

log = logging.getLogger(__name__)


def put_with(client: Client, options: Options) -> Put:
    """Return a `Put` that fetches each version in the form that the options ask for."""
    if options.dtype:
        optional.require("--dtype", "torch")
    told: set[str] = set()

    def put(ref: str, path: Path, earlier: Path | None) -> None:
        *_, notes = client._put(ref, str(path), options, progress=False, earlier=earlier, sync=True)
        for note in notes:
            if note not in told:  # each version would repeat it
                told.add(note)
                log.warning("%s", note)

    return put


class Follower:
    """The main loop of `follow`: it starts a rollout of each version, and retries it.

    It runs on the main thread. Its watching thread only sets `_newest`.
    """

    def __init__(self, client: Client, ref: str, dest: str, plan: Plan) -> None:
        self._client, self._ref, self._plan, self._folder = client, ref, plan, VersionFolder(dest)
        self._news = threading.Event()
        self._newest: Report | CkptdError | None = None
        self._try_at = self._look_at = math.inf
        self._backoff_seconds, self._has_skipped = 0.0, False
        self._rollout_error = self._engine_error = ""

    def run(self) -> Iterator[Path]:
        """Follow until stopped. Yields each version's path once the link and engines have it.

        Under `once` it ends after the first, and raises where another try would not help.
        """
        with self._folder.ownership() as id:
            self._look_after_engines()  # before it speaks, which frees a turn that it died with
            with Heartbeats(self._client._connections, id, self._first_status()) as heartbeats:
                threading.Thread(target=self._watch, daemon=True).start()
                yield from self._follow(heartbeats)

    def _first_status(self) -> FollowerStatus:
        taken = self._folder.taken
        return FollowerStatus(
            host=socket.gethostname(),
            dest=str(self._folder.link),
            ref=self._ref,
            group=self._plan.group,
            at_once=self._plan.at_once,
            name=taken.name if taken else "",
            version=taken.version if taken else "",
        )

    def _follow(self, heartbeats: Heartbeats) -> Iterator[Path]:
        rollout = None
        while True:
            seconds = min(self._try_at, self._look_at) - time.monotonic()
            self._news.wait(None if seconds == math.inf else seconds)
            self._news.clear()
            if isinstance(report := self._newest, CkptdError):
                raise report
            if report and not (rollout and rollout.report is report):
                rollout = Rollout(report, self._plan, self._folder, heartbeats)
                heartbeats.update(state=State.FETCHING, wanted=report.version or "")
                self._try_at = self._backoff_seconds = 0
            if time.monotonic() >= self._look_at:
                self._look_after_engines()
                heartbeats.update(error=self._rollout_error or self._engine_error)
            if rollout and time.monotonic() >= self._try_at:
                self._try_at = math.inf
                if path := self._attempt(rollout, heartbeats):
                    yield path
                    if self._plan.once:
                        return

    def _attempt(self, rollout: Rollout, heartbeats: Heartbeats) -> Path | None:
        began_at = time.monotonic()
        try:
            with fetch.as_plain_error(str(self._folder.link)):
                copy = rollout.attempt(
                    partial(self._is_superseded, rollout.report),
                    partial(self._is_rejected, rollout.report),
                )
        except CkptdError as error:
            state, seconds = self._after(error, time.monotonic() - began_at)
            heartbeats.update(state=state, error=str(error))
            if self._plan.once and state is not State.RETRYING:
                raise
            self._try_at = time.monotonic() + seconds
            if seconds == math.inf:
                log.error("%s Waiting for another version.", error)
            elif not isinstance(error, Unfit | EngineDown):
                log.warning("%s Trying again in %.3g s.", error, seconds)
            elif str(error) != self._rollout_error:
                log.warning("%s", error)
            self._rollout_error = str(error)
            return None
        self._has_skipped = copy is None
        if copy:
            self._rollout_error = ""
        return copy.path if copy else None

    def _is_superseded(self, report: Report) -> bool:
        """Whether to drop this version for the one that the watch gave last.

        It skips ahead only once in a row, or saves that come quickly would starve it.
        """
        if not isinstance(newest := self._newest, Report):
            return True
        is_ahead = (newest.saved_at or 0) > (report.saved_at or 0)
        return newest is not report and not (is_ahead and self._has_skipped)

    def _is_rejected(self, report: Report) -> bool:
        request = pb.ListRequest(ref=wire.escape(f"{report.name}@{report.version}"))
        try:
            responses = self._client._ask("List", request, pb.ListResponse, _ASK_SECONDS)
        except CkptdError:  # what it last heard stands
            return False
        return any(response.report.rejected for response in responses)

    def _after(self, error: CkptdError, took_seconds: float) -> tuple[State, float]:
        """Return the state that a failure leaves, and the time until the next try."""
        if isinstance(error, Halted | GivenUp):
            return State.HALTED if isinstance(error, Halted) else State.FAILED, math.inf
        if isinstance(error, Unfit | EngineDown):
            state = (
                State.RETRYING if isinstance(error, Asleep | EngineDown) else State.NEEDS_RESTART
            )
            return state, _RESTART_SECONDS
        doubled = max(2 * self._backoff_seconds, _FIRST_RETRY_SECONDS)
        self._backoff_seconds = min(doubled, _LONGEST_RETRY_SECONDS)
        rest_seconds = _REST * took_seconds if isinstance(error, ReloadFailed) else 0
        return State.RETRYING, max(self._backoff_seconds, rest_seconds)

    def _look_after_engines(self) -> None:
        """Give the current version back to any engine that has lost it.

        That needs no daemon and no turn, since the engine is not serving what it should.
        """
        folder, began_at, error, seconds = self._folder, time.monotonic(), "", 0.0
        for engine in self._plan.engines:
            try:
                engine.revive(folder.home, taken := folder.taken)
                if taken and taken.path == folder.current:
                    engine.catch_up(taken)
            except (Asleep, EngineDown) as failure:
                error = str(failure)
            except CkptdError as failure:
                error = str(failure)
                seconds = max(_LONGEST_RETRY_SECONDS, _REST * (time.monotonic() - began_at))
        if error and error not in (self._engine_error, self._rollout_error):
            log.warning("%s", error)
        self._engine_error = error
        if self._plan.engines:
            self._look_at = time.monotonic() + max(_LOOK_SECONDS, seconds)

    def _watch(self) -> None:
        has_complained = False
        while True:
            try:
                for report in self._client.watch(self._ref):
                    self._newest = report
                    self._news.set()
                return
            except Unavailable as error:
                if not has_complained:
                    log.warning("%s Waiting for it.", error)
                has_complained = True
                time.sleep(_FIRST_RETRY_SECONDS)
            except CkptdError as error:
                self._newest = error
                self._news.set()
                return
