"""What the store remembers about one save."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from ckptd.layouts import names, steps
from ckptd.series.order import Rank
from ckptd.series.series import Entry
from ckptd.types.report import (
    LOW_SCORE,
    STATE_FIELDS,
    Report,
    Status,
    report_from_dict,
    status_of,
)
from ckptd.types.stamp import Stamp

_FIELDS = {  # that are stored as they are. A record of format 1 may lack any of them
    "scores": dict,
    "is_foreign": bool,
    "shares": list,
    "is_assembled": bool,
    "series": str,
    "parts": frozenset,
    "pause_seconds": float,
    "is_kept": bool,
    "content": str,
    "written": dict,
    "pieces": list,
    "has_optimizer": bool,
    "has_weights": bool,
    "attempt_began_ns": int,
}


class Fate(StrEnum):
    """What has become of the trainer's file."""

    PRESENT = "present"
    REPLACED = "replaced"
    DELETED = "deleted"
    ABSORBED = "absorbed"  # it is a part of a directory checkpoint
    SPREAD = "spread"  # over the disks of several nodes
    ELSEWHERE = "elsewhere"  # this node has only ever had a copy of the mirror


@dataclass(eq=False)
class Record:
    """A verdict, and what has become of its save. Once published, only the `Ledger` changes it."""

    report: Report
    rank: Rank
    stamp: Stamp
    tensor_names_digest: str
    is_directory: bool
    source: Fate = Fate.PRESENT
    scores: dict[str, float] = field(default_factory=dict)  # that the save itself states
    is_foreign: bool = False  # it is not the verdict on a file or directory of this node
    shares: list[str] = field(default_factory=list)  # the one that it is, or those it is made of
    is_assembled: bool = False  # a share that has gone into a whole
    series: str = ""
    parts: frozenset[str] = frozenset()  # as it had them when it was first found valid
    pause_seconds: float | None = None  # the longest while it was written, if that was seen
    is_kept: bool = False  # a file of a step, from a release that took each step for a run
    of_step: str | None = ""  # of a selection: its step's `save`, if judged. None in format 1
    has_optimizer: bool | None = None  # beside a model. None if format 1 has left it unknown
    has_weights: bool | None = None  # None if its tensors' names do not tell
    content: str = ""  # a digest of its bytes, whatever they are called. Empty if it had no mirror
    written: dict[str, list[int]] = field(default_factory=dict)  # of a share: see `share.py`
    pieces: list[int] = field(default_factory=list)  # their sizes, by share: see `pieces.py`
    attempt_began_ns: int = 0  # of the attempt that its report names, by its node's clock
    # The catalog sets the rest from its marks.
    tags: dict[str, int] = field(default_factory=dict)  # each with the time that it was given
    former_tags: tuple[str, ...] = ()  # those that would fall back to it
    rejected_at_ns: int = 0
    as_judged: Report | None = None  # set if a user has accepted it, and `report` says valid
    all_scores: dict[str, float] = field(default_factory=dict)  # with those that were given to it
    evaluators: frozenset[str] = frozenset()  # those that are done with it

    def __post_init__(self) -> None:
        self.series = self.series or names.series_of(self.name)

    @property
    def step_directory(self) -> str:
        return names.step_directory_of(self.name, self.series)

    @property
    def run(self) -> str:
        return names.run_of(self.step_directory)

    @property
    def is_selection(self) -> bool:
        """Whether it is on some of a step's files, and so on no save of its own."""
        return self.source is Fate.ABSORBED or bool(self.of_step)  # a copy's source is elsewhere

    @property
    def is_listed(self) -> bool:
        """Whether its run shows it. A selection is shown only if it is tagged or kept."""
        return not self.is_selection or bool(self.tags) or self.is_kept

    @property
    def name(self) -> str:
        return self.rank.name

    @property
    def home(self) -> str:
        return names.home_of(self.name, self.is_directory)

    @property
    def is_gone(self) -> bool:
        return self.source in (Fate.DELETED, Fate.ABSORBED)

    @property
    def is_rejected(self) -> bool:
        return bool(self.rejected_at_ns)

    @property
    def is_disowned(self) -> bool:
        return self.is_gone or self.is_rejected

    @property
    def version(self) -> str:
        """Empty if the source was not fully read. A name has at most one such record."""
        return self.report.version or ""

    @property
    def save(self) -> str:
        """What tells it from the other saves of its name."""
        return self.version or self.stamp.identity

    @property
    def is_good(self) -> bool:
        return self.report.status is Status.VALID and not self.is_rejected

    @property
    def verdict(self) -> Report:
        """What the check of its files found, without what the marks add or take away."""
        report = self.as_judged or self.report
        findings = [item for item in report.findings if item.code != LOW_SCORE]
        if len(findings) == len(report.findings):
            return report
        return replace(report, findings=findings, status=status_of(findings))

    @property
    def is_open_share(self) -> bool:
        is_current = self.source in (Fate.PRESENT, Fate.DELETED)
        return self.report.status is Status.PARTIAL and is_current and not self.is_assembled

    def as_entry(self) -> Entry:
        return Entry(
            self.rank,
            self.stamp,
            self.report,
            is_rejected=self.is_rejected,
            is_deleted=self.is_gone,
            is_copy=self.report.format == "directory",
            depth=self.name.count("/") - self.step_directory.count("/"),
            parts=self.parts,
        )

    def encode(self) -> bytes:
        report = {k: v for k, v in self.verdict.to_dict().items() if k not in STATE_FIELDS}
        content = {
            "report": report,
            "rank": self.rank._asdict(),
            "stamp": self.stamp._asdict(),
            "tensor_names_digest": self.tensor_names_digest,
            "is_directory": self.is_directory,
            "source": self.source,
            "of_step": self.of_step,
            **{key: getattr(self, key) for key in _FIELDS},
            "parts": sorted(self.parts),
        }
        return json.dumps(content).encode()

    @classmethod
    def decode(cls, data: bytes) -> Record:
        """Raise ValueError if the bytes are not a record."""
        try:
            content = json.loads(data)
            rank = Rank(**content["rank"])
            if "of_step" not in content:
                content = _from_format_1(content)
            return cls(
                report_from_dict(content["report"]),
                rank._replace(progress=tuple(rank.progress)),
                Stamp(**content["stamp"]),
                content["tensor_names_digest"],
                content["is_directory"],
                Fate(content["source"]),
                of_step=content.get("of_step"),
                **{
                    k: kind(content[k]) for k, kind in _FIELDS.items() if content.get(k) is not None
                },
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"bad field {error}") from None


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Fill in what needs no other record. Buckets hold that format too, and are not migrated."""
    name = content["rank"]["name"]
    series = content.get("series") or steps.series_by_name(name)
    is_part = content["source"] == Fate.ABSORBED or names.step_directory_of(name, series) != name
    is_old = content.get("is_inherited", "series" not in content)
    if content["report"]["status"] == Status.PARTIAL and not content.get("written"):
        content["written"] = {"a share": [0, content["stamp"]["mtime_ns"], 0]}
    return content | {"series": series, "is_kept": is_old and is_part}
