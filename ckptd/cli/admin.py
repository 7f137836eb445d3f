"""The commands that change what a daemon keeps and serves."""

import contextlib
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckptd.cli import output
from ckptd.cli.remote import with_client, with_client_or_store
from ckptd.types.errors import NoMatch
from ckptd.types.report import Report
from ckptd.types.text import human_size, plural, printable

if TYPE_CHECKING:
    from ckptd.client.client import Client
    from ckptd.store.set_aside import Aside


def _is(state: str, *, undone: bool) -> str:
    return f"is no longer {state}." if undone else f"is {state}."


def _say(report: Report, news: str) -> None:
    version = f"@{report.version[:12]}" if report.version else ""
    click.echo(printable(f"{report.name}{version} {news}"))


@click.command()
@click.argument("ref")
@click.argument("tag")
@click.option("--delete", is_flag=True, help="Take the tag off.")
@with_client_or_store
def tag(client: "Client", ref: str, tag: str, delete: bool) -> None:
    """Name the version that REF gives, and keep it. REF@TAG then gives that version."""
    _say(client.tag(ref, tag, delete=delete), _is(f"tagged {tag}", undone=delete))


@click.command()
@click.argument("ref")
@click.option("--undo", is_flag=True, help="Serve it again.")
@with_client_or_store
def reject(client: "Client", ref: str, undo: bool) -> None:
    """Withdraw the version that REF gives, so that clients go back to the one before it.

    Given the name of a bad save, it clears that save's alarm.
    """
    _say(client.reject(ref, undo=undo), _is("rejected", undone=undo))


@click.command()
@click.argument("ref")
@click.option("--undo", is_flag=True, help="Make it suspect again.")
@with_client_or_store
def accept(client: "Client", ref: str, undo: bool) -> None:
    """Say that the newest suspect save in REF is fine, so that it becomes valid.

    Its alarm clears, and later saves are compared with it.
    """
    _say(client.accept(ref, undo=undo), _is("accepted", undone=undo))


@click.command()
@click.argument("ref")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--force", is_flag=True, help="Forget tagged versions too.")
@with_client_or_store
def forget(client: "Client", ref: str, yes: bool, force: bool) -> int:
    """Drop the mirrors, verdicts and alarms of a run or a version. Its own files stay.

    Given a path, it also deletes what jobs have set aside from there.
    """
    from ckptd.cli import job_files
    from ckptd.store import set_aside

    def drop(*, dry_run: bool) -> list[Report]:
        with contextlib.suppress(*[NoMatch] if asides else []):
            return client.forget(ref, force=force, dry_run=dry_run)
        return []

    asides = job_files.asides()
    if not yes:
        _show_loss(drop(dry_run=True), asides)
        try:
            click.confirm("Forget them?", abort=True, err=True)
        except click.Abort:
            output.note("Nothing was forgotten. To forget without being asked, use --yes.")
            return output.BAD
    reports = drop(dry_run=False)
    if yes:
        _show_loss(reports, asides)
    for aside in asides:
        set_aside.remove(aside)
    more = f", and deleted {len(asides):,} that had been set aside" if asides else ""
    click.echo(f"Forgot {plural(len(reports), 'save')}{more}.")
    return output.FINE


def _show_loss(reports: list[Report], asides: list["Aside"]) -> None:
    for aside in asides:
        size = human_size(aside.size_bytes)
        click.echo(printable(f"{aside.origin}, which was set aside, is deleted for good ({size})."))
    for report in reports:
        what = "its verdict"
        if report.mirrored:
            what = f"its mirror of {human_size(report.bytes)}"
            if not report.source_exists:
                what += ", which is the only copy"
        _say(report, f"loses {what}.")


@click.command()
@click.argument("ref", default="")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@with_client_or_store
def log(client: "Client", ref: str, as_json: bool) -> None:
    """Show who tagged, rejected, accepted or forgot what, and when, oldest first.

    Given a run's path, it also shows each attempt of the jobs there.
    """
    from ckptd.cli import job_files

    events = sorted(client.log(ref) + job_files.attempt_events(), key=lambda event: event.at)
    if as_json:
        output.print_json(list(map(asdict, events)))
    elif not events:
        output.note("Nothing has been tagged, rejected, accepted or forgotten there.")
    else:
        rows = [("WHEN", "ACTION", "NAME", "VERSION", "BY")]
        for event in events:
            action, version = f"{event.action} {event.tag or ''}", (event.version or "-")[:12]
            rows.append((output.when(event.at), action, event.name, version, event.by or "-"))
        output.show_table(rows)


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
