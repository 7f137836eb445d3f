"""Putting one version to use on this host.

The steps are: fetch, wait for a turn, gate, compare with the engines, move the link, reload the
engines, run the command. A retry goes on from the step that failed.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptd.client.following.commands import Command, LocalVersion
from ckptd.client.following.engines import Engine, EngineDown
from ckptd.client.following.folder import VersionFolder
from ckptd.client.following.heartbeats import Heartbeats
from ckptd.types.errors import BadCheckpoint, CkptdError, Denied, Mismatch
from ckptd.types.fleet import State
from ckptd.types.report import Report

# Writes the version of a ref at a path: whole, synced, or not at all. The last argument is an
# earlier result of its own to take chunks from.
Put = Callable[[str, Path, Path | None], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the user wants done with each version."""

    put: Put
    form: str = ""  # tells apart what different options would put
    once: bool = False  # stop at the first version, which an engine that is down will start from
    gate: Command | None = None
    engines: Sequence[Engine] = ()
    command: Command | None = None
    group: str = ""
    at_once: int = 1


class GivenUp(CkptdError):
    """The version is not tried again, and the follower's group is halted."""


class ReloadFailed(CkptdError):
    """An engine's reload failed. It held up requests, so the next try should wait."""


class Rollout:
    """Takes one version through the steps, and remembers how far it is. Main thread only."""

    def __init__(
        self, report: Report, plan: Plan, folder: VersionFolder, heartbeats: Heartbeats
    ) -> None:
        self.report, self._plan, self._folder, self._heartbeats = report, plan, folder, heartbeats
        self._copy: LocalVersion | None = None  # once it is here
        self._has_passed = False
        self._engines = list(plan.engines)  # that are yet to take it

    def attempt(
        self, is_superseded: Callable[[], bool], is_rejected: Callable[[], bool]
    ) -> LocalVersion | None:
        """Run the remaining steps. Returns the version, or None if another has superseded it."""

        def require_not_rejected() -> None:
            """Raise if the version has been rejected meanwhile.

            A watch says nothing of a rejection that leaves no version to go back to.
            """
            if is_rejected():
                raise CkptdError(f"{copy} has been rejected.")

        folder, heartbeats = self._folder, self._heartbeats
        copy = self._copy = self._copy or self._fetch()
        if not ((taken := folder.taken) and folder.current == taken.path == copy.path):
            if self._has_passed:  # so that it takes no turn which it cannot use
                require_not_rejected()
                self._prepare(copy)
            if is_superseded() or not heartbeats.wait_for_turn(is_superseded):
                return None
            self._pass_gate(copy)
            if is_superseded():
                return None
            require_not_rejected()
            heartbeats.update(state=State.RELOADING)
            self._swap(copy)
        folder.mark_taken(copy)
        if self._plan.once:
            folder.hand_over(copy, self._plan.form)
        heartbeats.update(state=State.CURRENT, name=copy.name, version=copy.version, error="")
        return copy

    def _fetch(self) -> LocalVersion:
        folder = self._folder
        copy = folder.place_for(self.report)
        folder.make_room_for(copy, may_go_back=bool(self._plan.engines or self._plan.command))
        if folder.take_over(copy, self._plan.form):
            return copy
        earlier = copy.path if copy.path.exists() else folder.current
        try:
            with folder.receiving(copy) as path:
                self._plan.put(f"{copy.name}@{copy.version}", path, earlier)
        except (BadCheckpoint, Mismatch) as error:  # it does not make a model, and never will
            raise GivenUp(str(error)) from None
        return copy

    def _pass_gate(self, copy: LocalVersion) -> None:
        taken = self._folder.taken
        is_new = copy.path not in (self._folder.current, taken and taken.path)
        if self._plan.gate and is_new and not self._has_passed:
            self._heartbeats.update(state=State.GATING)
            try:
                self._plan.gate(copy)
            except CkptdError as error:
                raise GivenUp(str(error)) from None
        self._has_passed = True

    def _prepare(self, copy: LocalVersion) -> list[Callable[[], None]]:
        reloads = []
        for engine in list(self._engines):
            try:
                reloads.append(engine.prepare(copy, self._folder.taken, self._point_back))
            except EngineDown as error:  # it may be waiting to start from the link
                if not self._plan.once:
                    self._point_at(copy)
                    raise
                log.info("%s It can start from the link.", error)
                self._engines.remove(engine)
        return reloads

    def _swap(self, copy: LocalVersion) -> None:
        plan, taken = self._plan, self._folder.taken
        reloads = self._prepare(copy)
        self._point_at(copy)
        try:
            for reload in reloads:
                reload()
                del self._engines[0]
            if plan.command:
                plan.command(copy)
        except CkptdError as error:
            if taken and (plan.group or self._engines):
                self._go_back(taken)
            if plan.group and not isinstance(error, Denied):  # that says nothing of the version
                raise GivenUp(str(error)) from None
            raise (ReloadFailed(str(error)) if self._engines else error) from None

    def _go_back(self, taken: LocalVersion) -> None:
        """Return the link, and whatever took the new version, to the one before.

        An engine that has failed has gone back by itself.
        """
        plan, has_command_run = self._plan, not self._engines
        done = [engine for engine in plan.engines if engine not in self._engines]
        self._engines = list(plan.engines)
        self._point_back()
        try:
            for engine in done:
                engine.prepare(taken, taken)()
            if plan.command and has_command_run:
                plan.command(taken)
        except CkptdError as error:
            log.error("Cannot go back to %s. %s", taken, error)

    def _point_back(self) -> None:
        if taken := self._folder.taken:
            with contextlib.suppress(OSError):
                self._point_at(taken)

    def _point_at(self, copy: LocalVersion) -> None:
        if self._folder.current != copy.path:
            self._folder.point_at(copy.path)
            log.info("%s is now %s.", self._folder.link, copy)
