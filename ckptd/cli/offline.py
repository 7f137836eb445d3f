"""The commands that need no daemon."""

import os

import click

from ckptd.cli import output
from ckptd.cli.settings import config, judging
from ckptd.types.findings import Allowance
from ckptd.types.report import SERVABLE, Report, Status


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of reports.")
@click.option("--load", is_flag=True, help="Also have the real loader open a temporary mirror.")
@judging
@config
def check(
    paths: tuple[str, ...],
    as_json: bool,
    load: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    allow: tuple[Allowance, ...],
) -> int:
    """Judge checkpoints without a daemon. A directory is searched for them."""
    from ckptd.layouts.candidates import Candidates
    from ckptd.verify.offline import Checker

    reports: list[Report] = []
    status = output.FINE
    with Checker(load=load, allowances=allow) as checker:
        for path in paths:
            count = len(reports)
            is_tree = os.path.isdir(path)
            for report in (
                checker.directory(path, Candidates(include, exclude), output.note)
                if is_tree
                else [checker.file(path)]
            ):
                reports.append(report)
                if not as_json:
                    output.show(report)
            if len(reports) == count:
                output.note(f"There is no checkpoint in {path}.")
                status = output.BAD
    if as_json:
        output.show_json(reports)
    return max(status, output.exit_status(reports))


@click.command()
@click.argument("src")
@click.argument("dst")
def convert(src: str, dst: str) -> int:
    """Write a copy that loads without a GPU, in the same format."""
    from ckptd.verify import offline

    report = offline.convert(src, dst)
    if report.status is not Status.VALID or any(f.code == "cuda_in_code" for f in report.findings):
        output.show(report, err=True)
    if report.status in SERVABLE:
        output.show_path(dst)
        return output.FINE
    output.note(f"{dst} was not written.")
    return output.BAD if report.status is Status.INVALID else output.COULD_NOT
