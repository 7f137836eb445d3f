"""`ckptd jobs`."""

import os
from typing import TYPE_CHECKING

import click

from ckptd.cli import output
from ckptd.types.errors import CkptdError, reason
from ckptd.types.text import human_size, listing, plural

if TYPE_CHECKING:
    from ckptd.job.prune import Orphan
    from ckptd.job.summary import Summary


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@click.option("--prune", is_flag=True, help="Offer to remove the stores of runs that are gone.")
@click.option("--yes", "-y", is_flag=True, help="With --prune: do not ask.")
@click.option("--discovery", metavar="HOST:PORT", help="Serve the running jobs to Prometheus.")
@click.option(
    "--state-home",
    metavar="GLOB",
    multiple=True,
    help="With --discovery: the jobs of the users who have these as $XDG_STATE_HOME.",
)
@click.option("--insecure", is_flag=True, help="With --discovery: listen on any address.")
def jobs(
    as_json: bool,
    prune: bool,
    yes: bool,
    discovery: str | None,
    state_home: tuple[str, ...],
    insecure: bool,
) -> int:
    """List your jobs of `ckptd run`, running and ended, oldest first."""
    from ckptd.job import listed, summary
    from ckptd.store.location import job_list

    if yes and not prune:
        raise click.UsageError("--yes goes with --prune.")
    if discovery is not None:
        if as_json or prune:
            raise click.UsageError("--discovery excludes --json and --prune.")
        return _serve(discovery, state_home, insecure=insecure)
    if state_home or insecure:
        raise click.UsageError("--state-home and --insecure go with --discovery.")
    status = _prune(is_confirmed=yes) if prune else output.FINE
    if as_json or not prune:
        rows = summary.summaries(listed.read(job_list()))
        output.print_json([row.to_dict() for row in rows]) if as_json else _show(rows)
    return status


def _show(jobs: list["Summary"]) -> None:
    if not jobs:
        return output.note("You have no jobs. `ckptd run` starts one.")
    rows = [("DIRECTORY", "JOB", "HOST", "STATE", "LAST GOOD", "ALARM", "STORE", "PAGE")]
    for job in jobs:
        none = "?" if job.problems else "-"
        alarms = [f"{_short(report.name)} is {report.status}" for report in job.alarms]
        alarms += (hazard["code"] for hazard in job.hazards)
        rows.append(
            (
                job.directory,
                job.job,
                listing(job.hosts, 1),
                f"{job.state} ({job.status})" if job.state == "failed" else job.state,
                _short(job.last_good.name) if job.last_good else none,
                listing(alarms, 1) or none,
                none if job.store_bytes is None else human_size(job.store_bytes),
                job.page or "-",
            )
        )
    output.show_table(rows)
    for problem in dict.fromkeys(problem for job in jobs for problem in job.problems):
        output.note(problem)
    return None


def _short(name: str | None) -> str:
    """A save's name, less that of the directory."""
    return (name or "").partition("/")[2] or name or ""


def _prune(*, is_confirmed: bool) -> int:
    from ckptd.job import listed, prune
    from ckptd.store.location import job_list

    found = prune.orphans(listed.read(job_list()))
    for orphan in found:
        if orphan.objection:
            output.note(f"{orphan.store} stays. {orphan.objection}")
    if not (offered := [orphan for orphan in found if not orphan.objection]):
        output.note("There is nothing to prune.")
        return output.FINE
    for orphan in offered:
        output.note(_loss(orphan))
    try:
        if not is_confirmed:
            click.confirm("Remove them?", abort=True, err=True)
    except click.Abort:
        output.note("Nothing was removed. To prune without being asked, use --yes.")
        return output.BAD
    status, sizes = output.FINE, []
    for orphan in offered:
        try:
            prune.remove(orphan)
            sizes += [] if orphan.size_bytes is None else [orphan.size_bytes]
        except (OSError, CkptdError) as error:
            output.note(f"{orphan.store} is not removed. {reason(error).rstrip('.')}.")
            status = output.COULD_NOT
    output.note(f"Removed {plural(len(sizes), 'store')} ({human_size(sum(sizes))}).")
    return status


def _loss(orphan: "Orphan") -> str:
    gone = listing(orphan.directories)
    if orphan.size_bytes is None:
        return f"Neither {gone} nor its store is found. Its jobs leave the list."
    aside = f" and {orphan.asides:,} set aside" if orphan.asides else ""
    saves = f", with {plural(orphan.mirrors, 'mirror')}{aside}. There may be no other copy"
    store = f"Its store {orphan.store} ({human_size(orphan.size_bytes)})"
    return f"{gone} is gone. {store} is deleted for good{saves if orphan.mirrors or aside else ''}."


def _serve(text: str, state_homes: tuple[str, ...], *, insecure: bool) -> int:
    import asyncio

    from ckptd.job import discovery
    from ckptd.server.listen import Address

    address = Address.parse("--discovery", text, may_be_public=True)
    if not (insecure or address.is_loopback):
        raise CkptdError(
            f"--discovery {text} shows each job's user and directory to other hosts. "
            "Add --insecure if the network is private."
        )
    homes = [os.path.expanduser(pattern) for pattern in state_homes]
    asyncio.run(discovery.serve(address, homes, output.note))
    return output.FINE
