"""`ckptd history`."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ckptd.cli import offline, output
from ckptd.cli.remote import with_client_or_store
from ckptd.cli.settings import judging
from ckptd.types.errors import NoMatch
from ckptd.types.history import HistoryRow
from ckptd.types.text import human_size, listing, printable

if TYPE_CHECKING:
    from ckptd.client.client import Client

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 60


@click.command()
@click.argument("ref", metavar="REF|DIR")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of rows.")
@click.option("--read", is_flag=True, help="Read the directory's saves, and ask no store.")
@judging
@with_client_or_store
def history(client: "Client", ref: str, as_json: bool, read: bool, **options: Any) -> None:
    """Show a run's scores and how its weights have moved, a row for each save, oldest first.

    A directory is read here, unless its store knows it, or a daemon that --server names.
    """
    typed = click.get_current_context().params["ref"]
    rows = None if read else _stored(client, ref, typed)
    if rows is None:
        from ckptd.tools.history import rows_in

        with offline.checker_for(options) as checker:
            rows = rows_in(typed, checker, output.note)
    if as_json:
        output.show_json(rows)
    else:
        show(rows)


def _stored(client: "Client", ref: str, typed: str) -> list[HistoryRow] | None:
    """Return the rows of a daemon or a store, or None if the directory should be read here."""
    from ckptd.cli.by_path import StoreClient

    if not os.path.isdir(typed):
        return client.history(ref)
    names = [ref] if isinstance(client, StoreClient) or ref != typed else []
    source = click.get_current_context().get_parameter_source("server")
    for name in names or ([] if source is ParameterSource.DEFAULT else [os.path.abspath(ref), ref]):
        with contextlib.suppress(NoMatch):
            return client.history(name)
    return None


def show(rows: Sequence[HistoryRow]) -> None:
    by_series: dict[str, list[HistoryRow]] = defaultdict(list)
    for row in rows:
        by_series[row.series].append(row)
    for index, saves in enumerate(by_series.values()):
        if index:
            click.echo()
        _show_table(saves)
        click.echo()
        for title, values in (
            ("weight RMS", [row.weight_rms for row in saves]),
            ("update ratio", [row.update_ratio for row in saves]),
        ):
            if known := [value for value in values if value is not None]:
                span = f"{min(known):.3g} to {max(known):.3g}"
                click.echo(f"{title:<13} {sparkline(values)}  {span}")
        for line in _remarks(saves):
            click.echo(printable(line))


def _show_table(saves: Sequence[HistoryRow]) -> None:
    names = sorted({name for row in saves for name in row.scores})
    heads = ("NAME", "VERSION", "STEP", "STATUS", "SIZE", "SAVE S", "RMS", "UPDATE")
    table = [(*heads, *names, "REMARKS")]
    for row in saves:
        step = "-" if row.step is None else str(row.step)
        numbers = (row.save_seconds, row.weight_rms, row.update_ratio)
        seconds, rms, moved = ("-" if n is None else f"{n:.3g}" for n in numbers)
        version, size = (row.version or "-")[:12], human_size(row.bytes)
        scores = (f"{row.scores[name]:.5g}" if name in row.scores else "-" for name in names)
        remarks = [*row.codes, *["rejected"] * row.rejected, *(f"{e} failed" for e in row.failures)]
        figures = (seconds, rms, moved, *scores)
        table.append((row.name, version, step, row.status, size, *figures, ", ".join(remarks)))
    output.show_table(table)


def sparkline(values: Sequence[float | None]) -> str:
    """Draw the values as bars, on a log scale. Of several in one bar, the highest shows."""
    width = math.ceil(len(values) / _SPARK_WIDTH)
    groups = (values[at : at + width] for at in range(0, len(values), width))
    tops = [max((v for v in group if v is not None), default=None) for group in groups]
    logs = [math.log(top) for top in tops if top] or [0]
    # A line that is all but flat must look so.
    low, span = min(logs), max(max(logs) - min(logs), math.log(1.5))
    return "".join(
        " " if top is None else _BARS[round((math.log(top) - low) / span * 7) if top else 0]
        for top in tops
    )


def _remarks(saves: Sequence[HistoryRow]) -> list[str]:
    def label(row: HistoryRow) -> str:
        is_shared = row.version and sum(other.name == row.name for other in saves) > 1
        return f"{row.name}@{(row.version or '')[:12]}" if is_shared else row.name

    lines, focus = [], saves[-1]
    good = [row for row in saves if row.is_good]
    if bad := next((row for row in saves if not row.is_good), None):
        focus = bad
        lines.append(f"First bad save: {label(bad)} ({', '.join(bad.codes) or 'rejected'})")
        before = saves[: saves.index(bad)]
        if before and before[-1] is not good[-1]:
            lines.append(f"Last good save before it: {label(before[-1])}")
    lines.append(f"Last good save: {label(good[-1]) if good else 'none'}")
    failed = {name: (row, text) for row in saves for name, text in row.failures.items()}
    lines += (f"{name} last failed on {label(row)}: {text}" for name, (row, text) in failed.items())
    moved = [(layer.update_ratio, layer.name) for layer in focus.layers if layer.update_ratio]
    if most := [f"{name} ({ratio:.3g})" for ratio, name in sorted(moved, reverse=True)[:3]]:
        lines.append(f"Moved most in {label(focus)}: {listing(most)}")
    return lines
