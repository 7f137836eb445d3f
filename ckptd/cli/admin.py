"""The commands that change what a daemon keeps and serves."""

from typing import TYPE_CHECKING

import click

from ckptd.cli import output
from ckptd.cli.remote import with_client
from ckptd.types.report import Report
from ckptd.types.text import plural, printable

if TYPE_CHECKING:
    from ckptd.client.client import Client


def _say(report: Report, news: str) -> None:
    version = f"@{report.version[:12]}" if report.version else ""
    click.echo(printable(f"{report.name}{version} {news}"))


@click.command()
@click.argument("ref")
@click.argument("tag")
@click.option("--delete", is_flag=True, help="Take the tag off.")
@with_client
def tag(client: "Client", ref: str, tag: str, delete: bool) -> int:
    """Name the version that REF gives, and keep it. REF@TAG then gives that version."""
    _say(client.tag(ref, tag, delete=delete), f"is {'no longer ' * delete}tagged {tag}.")
    return output.FINE


@click.command()
@click.argument("ref")
@click.option("--undo", is_flag=True, help="Serve it again.")
@with_client
def reject(client: "Client", ref: str, undo: bool) -> int:
    """Withdraw the version that REF gives, so that clients go back to the one before it.

    Given the name of a bad save, it clears that save's alarm.
    """
    _say(client.reject(ref, undo=undo), f"is {'no longer ' * undo}rejected.")
    return output.FINE


@click.command()
@click.argument("ref", default="")
@with_client
def scrub(client: "Client", ref: str) -> int:
    """Read the daemon's mirrors again, and rebuild the rotten ones. Exits with 1 if any was."""
    count = rotten = 0
    for report, problem in client.scrub(ref):
        count += 1
        if problem:
            rotten += 1
            fate = "It has been rebuilt." if report.mirrored else "It is no longer served."
            _say(report, f"was rotten: {problem}. {fate}")
    click.echo(f"Read {plural(count, 'mirror')}, of which {rotten:,} had rotted.")
    return output.BAD if rotten else output.FINE
