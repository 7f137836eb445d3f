"""The commands that list what a daemon has."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckptd.cli import output
from ckptd.cli.remote import with_client_or_store
from ckptd.types.report import Report, Severity
from ckptd.types.run import KeptMirror, Run, gravity
from ckptd.types.text import human_size, printable

if TYPE_CHECKING:
    from ckptd.client.client import Client


@click.command()
@click.argument("ref", default="")
@click.option("--runs", "by_run", is_flag=True, help="Print one row for each run.")
@click.option("--bad", is_flag=True, help="Only the saves, or runs, that have an alarm.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@with_client_or_store
def ls(client: "Client", ref: str, by_run: bool, bad: bool, as_json: bool) -> int:
    """List the versions that the daemon or the store knows, newest first."""
    runs = client.runs(ref) if by_run or bad else []
    reports = [] if by_run else client.ls(ref)
    is_known = bool(runs or reports)
    if bad:
        runs = [run for run in runs if run.has_alarm]
        wanted = {(report.name, report.version) for run in runs for report in run.bad}
        reports = [report for report in reports if (report.name, report.version) in wanted]
    if as_json:
        output.show_json(runs if by_run else reports)
    elif by_run and runs:
        _show_runs(runs)
    elif reports:
        _show_saves(reports)
    elif runs:
        output.note(f"An alarm of {runs[0].name} has no save to list. `ckptd status` shows it.")
    elif is_known:
        output.note("Nothing needs attention.")
    return _exit_status(client, ref, is_known, as_json)


def _as_kept(origin: str, size_bytes: int, why: str) -> KeptMirror:
    reasons = [why.partition(":")[0].rstrip(".")]
    return KeptMirror(
        name=origin, version="", bytes=size_bytes, own_bytes=size_bytes, reasons=reasons
    )


def _exit_status(client: "Client", ref: str, is_known: bool, as_json: bool) -> int:
    if ref and not is_known:
        has_saves = client.ls(ref)  # a run has only those with a verdict
        output.note(f"{ref} has no verdict yet." if has_saves else f"No checkpoint matches {ref}.")
        return output.BAD
    if not (is_known or as_json):
        output.note("The daemon has seen no checkpoint yet.")
    return output.FINE


def _faults(*reports: Report) -> list[str]:
    """List the codes of the reports' faults, each with the first file that has it."""
    files: dict[str, str | None] = {}
    for report in reports:
        for item in report.findings:
            if item.severity is not Severity.NOTE:
                is_itself = (report.name or "").endswith(f"/{item.file}")
                files.setdefault(item.code, None if is_itself else item.file)
    return [f"{code} ({file})" if file else code for code, file in files.items()]


def _show_saves(reports: list[Report]) -> None:
    rows = [("NAME", "STATUS".ljust(11), "VERSION", "SIZE".rjust(10), "SAVED", "REMARKS")]
    for report in reports:
        states = {
            "rejected": report.rejected,
            "accepted": report.accepted,
            **{f"@{tag}": True for tag in report.tags},
            "mirrored": report.mirrored,
            "source gone": not report.source_exists,
        }
        remarks = _faults(report) + [state for state, holds in states.items() if holds]
        saved = output.when(report.saved_at)
        version, size = (report.version or "-")[:12].ljust(12), human_size(report.bytes).rjust(10)
        rows.append((report.name or "", report.status, version, size, saved, ", ".join(remarks)))
    output.show_table(rows)


def _show_runs(runs: list[Run]) -> None:
    rows = [("RUN", "STATUS", "SAVES", "LAST GOOD", "SAVED", "STORED", "REMARKS")]
    for run in runs:
        good, saved = "-", "-"
        if last := run.last_good:
            good, saved = (last.name or "").removeprefix(f"{run.name}/"), output.when(last.saved_at)
        faults = _faults(*sorted(run.bad, key=lambda report: gravity(report.status)))
        remarks = ", ".join(dict.fromkeys([*faults, *(hazard.code for hazard in run.hazards)]))
        stored = human_size(run.bytes)
        rows.append((run.name, run.status, f"{run.saves:,}", good, saved, stored, remarks))
    output.show_table(rows)


@click.command()
@click.argument("ref", default="")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of runs.")
@with_client_or_store
def status(client: "Client", ref: str, as_json: bool) -> int:
    """Show each run, worst first, and what is wrong. Exits with 1 while any has an alarm."""
    runs = sorted(client.runs(ref), key=lambda run: (gravity(run.status), not run.hazards))
    alarmed = [run for run in runs if run.has_alarm]
    if as_json:
        output.show_json(runs)
    elif runs:
        _show_runs(runs)
        for hazard in dict.fromkeys(hazard for run in runs for hazard in run.hazards):
            click.echo(f"\n{printable(hazard.code)} since {output.when(hazard.since)}:")
            click.echo(f"  {printable(hazard.message)}\n    {printable(hazard.hint)}")
        for run in (run for run in runs if run.bad):
            click.echo(f"\n{printable(run.name)} is bad since {output.when(run.bad[-1].saved_at)}:")
            output.show(run.bad[-1])
            if run.bad[-1].status != run.status:
                output.show(next(bad for bad in reversed(run.bad) if bad.status == run.status))
    return output.BAD if alarmed else _exit_status(client, ref, bool(runs), as_json)


@click.command()
@click.argument("ref", default="")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of runs.")
@with_client_or_store
def du(client: "Client", ref: str, as_json: bool) -> int:
    """Show the room that each run takes in the store, and why each mirror is kept."""
    from ckptd.cli import job_files

    runs = [(run.name, run.bytes, run.mirrors) for run in client.runs(ref) if run.newest]
    runs.sort(key=lambda run: -run[1])
    if aside := [_as_kept(each.origin, each.size_bytes, each.why) for each in job_files.asides()]:
        runs.append(("(set aside)", sum(each.bytes for each in aside), aside))
    if as_json:
        rows = [{"name": n, "bytes": b, "mirrors": list(map(asdict, m))} for n, b, m in runs]
        output.print_json(rows)
    elif runs:
        table = [("NAME", "VERSION", "SIZE".rjust(10), "UNSHARED".rjust(10), "KEPT AS")]
        for name, size_bytes, mirrors in runs:
            table.append((name, "", human_size(size_bytes).rjust(10), "", ""))
            for each in mirrors:
                size, own = (human_size(n).rjust(10) for n in (each.bytes, each.own_bytes))
                leaf, why = each.name.removeprefix(f"{name}/"), ", ".join(each.reasons)
                table.append((f"  {leaf}", each.version[:12], size, own, why or "about to go"))
        output.show_table(table)
    return _exit_status(client, ref, bool(runs), as_json)
