"""`ckptd latest --server`."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from ckptd.client.client import Client
from ckptd.layouts import names
from ckptd.types.errors import BadCheckpoint, CkptdError, NoMatch
from ckptd.types.report import ALARMS, SERVABLE, Report, Status


def latest(ref: str, server: str, credentials: dict[str, Any]) -> str | None:
    """The name of what a fetch of the ref would bring. None if nothing has been saved whole."""
    with Client(server, **credentials) as client:
        try:
            best = client._with_version(ref, lambda version: version.report)
        except NoMatch as error:
            _require_readable(reports := client._list(ref, to_resume=True))
            if any(report.status in ALARMS | SERVABLE for report in reports):
                raise BadCheckpoint(str(error)) from None
            _require_known_kinds(reports)
            return None
        _require_readable(takewhile(lambda report: report.version != best.version, client.ls(ref)))
    return best.name


def _require_readable(newer: Iterable[Report]) -> None:
    for report in newer:
        if report.status is Status.UNREADABLE and report.source_exists and not report.rejected:
            raise CkptdError(
                f"{report.name} may be the newest, but cannot be judged. "
                f"{report.findings[0].message}"
            )


def _require_known_kinds(reports: Iterable[Report]) -> None:
    """A job that is told of no save starts afresh, and writes over those that there are."""
    for report in reports:
        is_like_a_save = names.is_like_a_save(names.leaf_of(report.name or ""))
        if report.status is Status.UNSUPPORTED and is_like_a_save and not report.rejected:
            raise CkptdError(
                f"{report.name} may be a checkpoint, of a kind that ckptd does not read. If it is "
                "not, pass it over with the daemon's --exclude."
            )
