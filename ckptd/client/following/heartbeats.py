"""A follower's heartbeats to the daemon: they report its state, and ask for a turn."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckptd.client.connection import Connections
from ckptd.types.errors import CkptdError
from ckptd.types.fleet import HEARTBEAT_SECONDS, Answer, FollowerStatus, Heartbeat, State
from ckptd.v1 import fleet_pb2 as pb
from ckptd.v1 import fleet_wire

_CALL_SECONDS = 8  # so that several daemons can be tried before a turn lapses
_RETRY_SECONDS = 0.5
_FAREWELL_SECONDS = 3

log = logging.getLogger(__name__)


class Halted(CkptdError):
    """Another follower of the group has failed on this version."""


def list_followers(connections: Connections) -> list[FollowerStatus]:
    request, kind = pb.ListFollowersRequest(), pb.ListFollowersResponse
    responses = _ask(connections, "ListFollowers", request, kind)
    return [fleet_wire.decode_status(response.follower) for response in responses]


def _ask(connections: Connections, method: str, request: Any, response: Any) -> list[Any]:
    """Call the `Fleet` service. Any failure, a timeout included, leads on to the next daemon."""
    call = f"/ckptd.v1.Fleet/{method}", request, response, _CALL_SECONDS
    return connections.ask(lambda daemon: daemon.all(*call), passing=CkptdError)


class Heartbeats:
    """Holds the follower's status, and sends it from a thread, one call at a time.

    The status is guarded by `_changed`. Only a wait for a turn depends on the daemon: all else goes
    on whether or not it hears.
    """

    def __init__(self, connections: Connections, id: str, status: FollowerStatus) -> None:
        self._connections = connections
        self._changed = threading.Condition()
        self._beat = Heartbeat(id, time.time_ns(), status)
        self._outcome: tuple[int, Answer | CkptdError] | None = None  # with the serial that it met
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Heartbeats:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._beat = self._beat._replace(is_leaving=True)
            self._changed.notify_all()
        self._thread.join(_FAREWELL_SECONDS)

    def update(self, **changes: Any) -> None:
        """Change fields of the status. A change is sent at once."""
        with self._changed:
            beat = self._beat
            if (status := replace(beat.status, **changes)) != beat.status:
                if status.wanted != beat.status.wanted:
                    left = beat.superseded or beat.status.wanted
                    beat = beat._replace(superseded=left)
                self._beat = beat._replace(status=status, serial=beat.serial + 1)
                self._changed.notify_all()

    def wait_for_turn(self, is_superseded: Callable[[], bool]) -> bool:
        """Wait until the group lets this follower reload, or raise `Halted`.

        Returns False if another version came first. The turn lasts for as long as the follower's
        state is `gating` or `reloading`.
        """
        if not self._beat.status.group:
            return True
        self.update(state=State.QUEUED)
        has_complained = False
        with self._changed:
            while not is_superseded():
                if self._outcome and self._outcome[0] == self._beat.serial:
                    if isinstance(answer := self._outcome[1], CkptdError):
                        if not has_complained:
                            log.warning("%s Waiting for a turn.", answer)
                        has_complained = True
                    elif answer.halted_by:
                        raise Halted(f"The group is halted on this version, by {answer.halted_by}")
                    elif answer.may_go:
                        return True
                self._changed.wait(_RETRY_SECONDS)
        return False

    def _keep_beating(self) -> None:
        while True:
            with self._changed:
                sent = self._beat
            outcome = self._send(sent)
            if sent.is_leaving:
                return
            with self._changed:
                self._outcome = sent.serial, outcome
                self._changed.notify_all()
                if isinstance(outcome, Answer):
                    seconds = outcome.again_seconds
                    if self._beat.superseded == sent.superseded:  # it must not lift a later halt
                        self._beat = self._beat._replace(superseded="")
                        sent = sent._replace(superseded="")
                else:
                    seconds = _RETRY_SECONDS if sent.status.group else HEARTBEAT_SECONDS
                if self._beat == sent:
                    self._changed.wait(seconds)

    def _send(self, beat: Heartbeat) -> Answer | CkptdError:
        request = fleet_wire.encode_heartbeat(beat)
        try:
            (response,) = _ask(self._connections, "Heartbeat", request, pb.HeartbeatResponse)
        except CkptdError as error:
            return error
        return Answer(response.may_go, response.halted_by, response.again_seconds)
