"""The daemon's log: one line for each event, as text or as JSON."""

import json
import logging
import sys
from datetime import datetime

from ckptd.types.report import Report, Severity, Status
from ckptd.types.text import human_size, plural, printable

_LEVELS = {
    Status.INVALID: logging.ERROR,
    Status.UNREADABLE: logging.ERROR,
    Status.SUSPECT: logging.WARNING,
}

log = logging.getLogger(__name__)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created).astimezone()
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            message += f" ({record.exc_info[1]!r})"
        message = printable(message)
        if not self._as_json:
            return f"{when:%Y-%m-%d %H:%M:%S} {record.levelname} {message}"
        line = {"time": when.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        return json.dumps({**line, "message": message, **getattr(record, "fields", {})})


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # it would log a stray client's bytes
    logging.getLogger("ckptd").setLevel(logging.INFO)


def verdict(report: Report, seconds: float) -> None:
    grave = [item for item in report.findings if item.severity is not Severity.NOTE]
    if report.status is Status.VALID:
        devices = f" on {', '.join(report.devices)}" if report.devices else ""
        detail = f"{plural(report.tensors, 'tensor')}{devices}, {human_size(report.bytes)}, "
        detail += f"version {(report.version or '')[:12]}, checked in {seconds:.2f} s."
    else:
        first = (grave or report.findings)[0]
        more = f" ({plural(len(grave) - 1, 'more finding')}.)" if len(grave) > 1 else ""
        detail = f"{first.code}: {first.message}{more} {first.hint}"
    level = _LEVELS.get(report.status, logging.INFO)
    fields = {"event": "verdict", **report.to_dict()}
    log.log(level, "%s is %s: %s", report.name, report.status, detail, extra={"fields": fields})
