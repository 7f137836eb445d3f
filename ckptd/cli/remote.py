"""The commands that talk to a daemon."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import output
from ckptd.cli.settings import Seconds, config, setting
from ckptd.types.report import Report, Severity
from ckptd.types.text import human_size, printable

if TYPE_CHECKING:
    from ckptd.client.client import Client


def with_client(command: Callable[..., int]) -> Callable[..., int]:
    @setting(
        "--server", metavar="HOST:PORT", default="127.0.0.1:7420", help="The daemon's gRPC address."
    )
    @setting("--no-local", is_flag=True, help="Use the network even if the store is on this host.")
    @config
    @functools.wraps(command)
    def connected(server: str, no_local: bool, **arguments: Any) -> int:
        from ckptd.client.client import Client

        with Client(server, local=not no_local) as client:
            return command(client, **arguments)

    return connected


@click.command()
@click.argument("ref", default="")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of reports.")
@with_client
def ls(client: "Client", ref: str, as_json: bool) -> int:
    """List the versions that the daemon knows, newest first."""
    reports = client.ls(ref)
    if as_json:
        output.show_json(reports)
    elif reports:
        _show_table(reports)
    elif not ref:
        output.note("The daemon has seen no checkpoint yet.")
    if ref and not reports:
        output.note(f"No checkpoint matches {ref}.")
        return output.BAD
    return output.FINE


def _show_table(reports: list[Report]) -> None:
    names = [printable(report.name or "") for report in reports]
    width = min(80, max(map(len, ["NAME", *names])))
    click.echo(
        f"{'NAME':{width}}  {'STATUS':11}  {'VERSION':12}  {'SIZE':>10}  {'SAVED':19}  REMARKS"
    )
    for name, report in zip(names, reports, strict=True):
        remarks = [
            *dict.fromkeys(f.code for f in report.findings if f.severity is not Severity.NOTE)
        ]
        remarks += ["mirrored"] * report.mirrored + ["source gone"] * (not report.source_exists)
        saved = f"{datetime.fromtimestamp(report.saved_at or 0):%Y-%m-%d %H:%M:%S}"
        cells = (
            name.ljust(width),
            output.coloured(report.status, 11),
            (report.version or "-")[:12].ljust(12),
            human_size(report.bytes).rjust(10),
            saved,
            ", ".join(remarks),
        )
        click.echo("  ".join(cells).rstrip())


@click.command()
@click.argument("name")
@click.option("--timeout", type=Seconds(), help="Give up after this long.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array of one report.")
@with_client
def wait(client: "Client", name: str, timeout: float | None, as_json: bool) -> int:
    """Say that a save is done, and get its verdict. NAME may be a path."""
    report = client.wait(name, timeout)
    if as_json:
        output.show_json([report])
    else:
        output.show(report)
    return output.exit_status([report])


@click.command()
@click.argument("ref")
@click.argument("dest")
@with_client
def fetch(client: "Client", ref: str, dest: str) -> int:
    """Put the newest valid match of REF at DEST, verified.

    REF is a name, a directory above names, or a glob. REF@HEX picks a version by its first digits.
    """
    output.show_path(client.fetch(ref, dest))
    return output.FINE
