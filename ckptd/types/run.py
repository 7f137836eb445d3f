"""The state of one run, and the room that it takes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ckptd.types.report import Report, Status

DISK_LOW, NODE_GONE = "disk_low", "node_gone"
NODE_REF = "node:"  # before a gone node's id, address or host, in an order to forget it
_WORST_FIRST = (Status.INVALID, Status.SUSPECT, Status.UNREADABLE)


def gravity(status: str) -> int:
    """Return a key that sorts the worst status first, and all that are no alarm last."""
    return _WORST_FIRST.index(status) if status in _WORST_FIRST else len(_WORST_FIRST)


@dataclass(frozen=True, kw_only=True)
class Hazard:
    """An alarm that is not about any one save."""

    code: str
    message: str
    hint: str
    since: float
    node: str = ""  # the id of the one that is gone


@dataclass(frozen=True, kw_only=True)
class KeptMirror:
    """A mirror, and why it is kept."""

    name: str
    version: str
    bytes: int
    own_bytes: int  # those that no other mirror shares
    reasons: list[str]


@dataclass(frozen=True, kw_only=True)
class Run:
    """The saves of one run that a ref covers, in sum."""

    name: str
    saves: int
    newest: Report | None  # None if this stands for a gone node that had no run
    last_good: Report | None = None
    bad: list[Report] = field(default_factory=list)  # those behind its alarms, newest first
    bytes: int = 0  # of its mirrors on this node, with each shared file once
    mirrors: list[KeptMirror] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)

    @property
    def reports(self) -> list[Report]:
        return [report for report in (self.newest, self.last_good, *self.bad) if report]

    @property
    def has_alarm(self) -> bool:
        return bool(self.bad or self.hazards)

    @property
    def status(self) -> str:
        """The worst of its bad saves, or else that of its last good or its newest save."""
        if self.bad:
            return min((report.status for report in self.bad), key=gravity)
        if not (report := self.last_good or self.newest):
            return "gone"
        return "rejected" if report.rejected else report.status

    def to_dict(self) -> dict[str, Any]:
        """The run as `ls --runs --json` prints it."""
        reports = {
            "newest": self.newest and self.newest.to_dict(),
            "last_good": self.last_good and self.last_good.to_dict(),
            "bad": [report.to_dict() for report in self.bad],
        }
        return {"name": self.name, "status": self.status} | asdict(self) | reports
