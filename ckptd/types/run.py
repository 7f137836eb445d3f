"""The state of one run, and the room that it takes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ckptd.types.report import Report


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
    newest: Report
    last_good: Report | None = None
    bad: list[Report] = field(default_factory=list)  # those behind its alarms, newest first
    bytes: int = 0  # of its mirrors on this node, with each shared file once
    mirrors: list[KeptMirror] = field(default_factory=list)

    @property
    def status(self) -> str:
        return self.bad[0].status if self.bad else (self.last_good or self.newest).status

    def to_dict(self) -> dict[str, Any]:
        """The run as `ls --runs --json` prints it."""
        reports = {
            "newest": self.newest.to_dict(),
            "last_good": self.last_good and self.last_good.to_dict(),
            "bad": [report.to_dict() for report in self.bad],
        }
        return {"name": self.name, "status": self.status} | asdict(self) | reports
