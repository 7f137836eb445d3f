"""Reports for people and for programs, and the exit status that they add up to."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import click

from ckptd.types.history import HistoryRow
from ckptd.types.report import Report, Severity, Status
from ckptd.types.run import Run
from ckptd.types.text import human_size, plural, printable

FINE, BAD, COULD_NOT = 0, 1, 2

_EXIT = {Status.INVALID: BAD, Status.SUSPECT: BAD, Status.UNREADABLE: COULD_NOT}
_COLOURS = {"valid": "green", "suspect": "yellow", "invalid": "red", "unreadable": "magenta"}


def exit_status(reports: Iterable[Report]) -> int:
    return max((_EXIT.get(report.status, FINE) for report in reports), default=FINE)


def note(message: str) -> None:
    click.echo(f"ckptd: {printable(message)}", err=True)


def when(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds or 0):%Y-%m-%d %H:%M:%S}"


def coloured(status: Status, width: int = 0) -> str:
    return click.style(status.ljust(width), fg=_COLOURS.get(status))


def show(report: Report, *, err: bool = False) -> None:
    facts = [report.format, human_size(report.bytes)]
    if report.tensors:
        facts += [plural(report.tensors, "tensor"), *report.devices]
    if report.step is not None:
        facts.append(f"step {report.step}")
    subject = printable(report.name or report.path or "")
    lines = [f"{subject}: {coloured(report.status)} ({', '.join(filter(None, facts))})"]
    for item, following in zip(report.findings, [*report.findings[1:], None], strict=False):
        is_note = item.severity is Severity.NOTE
        lines.append(f"  {item.code}{' (note)' if is_note else ''}: {item.message}")
        if following is None or following.hint != item.hint:
            lines.append(click.style(f"    {item.hint}", dim=is_note))
    click.echo("\n".join(lines), err=err)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """Print aligned columns, and colour each cell that is a `Status`.

    A column is padded to at most 80 characters, so one long name does not widen every row.
    """
    widths = [min(80, max(map(len, map(printable, column)))) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            coloured(cell, width) if isinstance(cell, Status) else printable(cell).ljust(width)
            for cell, width in zip(row, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip())


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def show_json(rows: Iterable[Report | Run | HistoryRow]) -> None:
    print_json([row.to_dict() for row in rows])


def show_path(path: str | os.PathLike[str]) -> None:
    """Print a path: its exact bytes for a script, and escaped for a terminal."""
    text = os.fspath(path)
    click.echo(printable(text) if sys.stdout.isatty() else os.fsencode(text))
