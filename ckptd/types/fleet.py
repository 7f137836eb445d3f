"""What a follower says of itself, and what it is answered."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

HEARTBEAT_SECONDS = 5
SILENT_SECONDS = 40  # after which a follower is taken for dead
LONGEST_GROUP = 200


class State(StrEnum):
    """What a follower is doing. protos/ckptd/v1/fleet.proto explains each state."""

    WAITING = "waiting"
    FETCHING = "fetching"
    QUEUED = "queued"
    GATING = "gating"
    RELOADING = "reloading"
    CURRENT = "current"
    RETRYING = "retrying"
    NEEDS_RESTART = "needs_restart"
    FAILED = "failed"
    HALTED = "halted"


@dataclass(frozen=True, kw_only=True)
class FollowerStatus:
    """One row of `ckptd followers`. A text field that has no value is empty."""

    host: str
    dest: str
    ref: str
    group: str = ""
    at_once: int = 1
    state: State = State.WAITING
    name: str = ""
    version: str = ""
    wanted: str = ""
    error: str = ""

    @property
    def has_turn(self) -> bool:
        return self.state in (State.GATING, State.RELOADING)

    @property
    def is_behind(self) -> bool:
        return self.wanted not in ("", self.version)

    @property
    def is_failing(self) -> bool:
        return bool(self.error)


class Heartbeat(NamedTuple):
    """One call of a follower."""

    id: str
    serial: int
    status: FollowerStatus
    superseded: str = ""
    is_leaving: bool = False


class Answer(NamedTuple):
    """The daemon's reply to a heartbeat."""

    may_go: bool = False
    halted_by: str = ""
    again_seconds: float = HEARTBEAT_SECONDS
