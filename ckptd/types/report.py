"""A verdict on one checkpoint, and the findings behind it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    """The state of a checkpoint. docs/findings.md says what each means."""

    WRITING = "writing"
    VALID = "valid"
    PARTIAL = "partial"
    SUSPECT = "suspect"
    INVALID = "invalid"
    UNREADABLE = "unreadable"
    UNSUPPORTED = "unsupported"

    __repr__ = str.__repr__


class Severity(StrEnum):
    """The status that a finding gives its checkpoint. A note changes nothing."""

    NOTE = "note"
    SUSPECT = "suspect"
    INVALID = "invalid"
    UNREADABLE = "unreadable"

    __repr__ = str.__repr__


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that a check found: what and where (`message`), and what to do (`hint`)."""

    code: str
    severity: Severity
    message: str
    hint: str
    file: str | None = None
    offset: int | None = None
    tensor: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The verdict on one save. `check` fills in `path`; the daemon, `name` and what follows it."""

    status: Status
    format: str | None = None
    bytes: int = 0
    tensors: int = 0
    devices: list[str] = field(default_factory=list)
    step: int | None = None
    checks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    path: str | None = None
    name: str | None = None
    version: str | None = None
    saved_at: float | None = None
    job: str | None = None  # that wrote it, if `ckptd run` ran that
    attempt: int | None = None
    mirrored: bool = False
    source_exists: bool = True
    tags: list[str] = field(default_factory=list)
    rejected: bool = False
    accepted: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The report as `check --json` and `ls --json` print it."""
        rest = asdict(self)
        path = rest.pop("path")
        identity = {key: rest.pop(key) for key in ("name", "version")}
        state = {key: rest.pop(key) for key in ("saved_at", "job", "attempt", *STATE_FIELDS)}
        return {"path": path, **rest} if self.name is None else {**identity, **rest, **state}


# These change after a verdict.
STATE_FIELDS = ("mirrored", "source_exists", "tags", "rejected", "accepted")
ALARMS = frozenset({Status.INVALID, Status.SUSPECT, Status.UNREADABLE})
SERVABLE = frozenset({Status.VALID, Status.SUSPECT})
ACCEPTED = "A user has accepted this."  # the hint of a finding that is a note for that reason
LOW_SCORE = "low_score"  # the one finding that comes from a mark, and not from a check
UNRELATED = "weight matrices are unrelated"  # in the message of a `reset` of the weights


def report_from_dict(data: dict[str, Any]) -> Report:
    known = {item.name: data[item.name] for item in fields(Report) if item.name in data}
    known["status"] = Status(data["status"])
    known["findings"] = [
        Finding(**{**item, "severity": Severity(item["severity"])}) for item in data["findings"]
    ]
    return Report(**known)


def status_of(findings: list[Finding]) -> Status:
    """Return the status that these findings give a checkpoint.

    Proven damage outranks a failure to read, which outranks a doubt about values.
    """
    severities = {finding.severity for finding in findings}
    for severity in (Severity.INVALID, Severity.UNREADABLE, Severity.SUSPECT):
        if severity in severities:
            return Status(severity)
    return Status.VALID
