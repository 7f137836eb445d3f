"""A verdict in one line that a person can act on."""

import logging

from ckptd.types.report import Report, Severity, Status
from ckptd.types.text import human_size, plural

_LEVELS = {
    Status.INVALID: logging.ERROR,
    Status.UNREADABLE: logging.ERROR,
    Status.SUSPECT: logging.WARNING,
}

log = logging.getLogger(__name__)


def describe(report: Report, seconds: float = 0) -> str:
    grave = [item for item in report.findings if item.severity is not Severity.NOTE]
    if report.status is Status.VALID:
        devices = f" on {', '.join(report.devices)}" if report.devices else ""
        detail = f"{plural(report.tensors, 'tensor')}{devices}, {human_size(report.bytes)}, "
        detail += f"version {(report.version or '')[:12]}, checked in {seconds:.2f} s."
    elif report.status is Status.PARTIAL:
        detail = f"this node's {human_size(report.bytes)} of it are sound."
    else:
        first = (grave or report.findings)[0]
        more = f" ({plural(len(grave) - 1, 'more finding')}.)" if len(grave) > 1 else ""
        detail = f"{first.code}: {first.message}{more} {first.hint}"
    return f"{report.name} is {report.status}: {detail}"


def verdict(report: Report, seconds: float) -> None:
    level = _LEVELS.get(report.status, logging.INFO)
    fields = {"event": "verdict", **report.to_dict()}
    log.log(level, "%s", describe(report, seconds), extra={"fields": fields})
