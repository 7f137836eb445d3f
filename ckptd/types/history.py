"""The figures that are kept of each save, to show how a run's weights have moved."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ckptd.types.findings import CODES, finding
from ckptd.types.report import ALARMS, Report, Severity, Status


@dataclass(frozen=True)
class Layer:
    """The figures of one tensor, or in a large model of the tensors under one prefix.

    None stands for NaN or unknown.
    """

    name: str
    rms: float | None
    largest: float | None
    zero_share: float
    update_ratio: float | None  # the size of the change since the save before, over the size before


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a check measures of one save."""

    save_seconds: float | None = None
    weight_rms: float | None = None
    update_ratio: float | None = None
    layers: list[Layer] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class HistoryRow:
    """The verdict and figures of one save. Without a daemon, `name` is its path."""

    name: str
    series: str
    version: str | None
    step: int | None
    status: Status
    codes: list[str]  # of its findings, other than notes
    rejected: bool = False
    bytes: int
    saved_at: float | None
    save_seconds: float | None = None  # from the creation of its files to the last write
    weight_rms: float | None = None
    update_ratio: float | None = None
    layers: list[Layer] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by the evaluator whose command failed

    @classmethod
    def of(
        cls, report: Report, series: str, figures: Figures | None, scores: dict[str, float]
    ) -> HistoryRow:
        return cls(
            name=report.name or report.path or "",
            series=series,
            version=report.version,
            step=report.step,
            status=report.status,
            codes=codes_of(report),
            rejected=report.rejected,
            bytes=report.bytes,
            saved_at=report.saved_at,
            scores=scores,
            **vars(figures or Figures()),
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> HistoryRow:
        layers = [Layer(**layer) for layer in data["layers"]]
        return replace(cls(**data), status=Status(data["status"]), layers=layers)

    def to_dict(self) -> dict[str, Any]:
        """The row as `history --json` prints it."""
        return asdict(self)

    def as_report(self) -> Report:
        """What is left of a verdict that has gone with its save."""
        return Report(
            status=self.status,
            name=self.name,
            version=self.version,
            step=self.step,
            bytes=self.bytes,
            saved_at=self.saved_at,
            findings=[
                finding(code, "Its details went with the save.", severity=Severity(self.status))
                for code in self.codes
                if code in CODES and self.status in ALARMS
            ],
        )

    @property
    def is_good(self) -> bool:
        return self.status is Status.VALID and not self.rejected


def codes_of(report: Report) -> list[str]:
    grave = (item.code for item in report.findings if item.severity is not Severity.NOTE)
    return list(dict.fromkeys(grave))
