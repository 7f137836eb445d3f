"""The commands that judge checkpoints with no daemon."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import output
from ckptd.cli.settings import CREDENTIALS, candidates, config, credentials, judging, setting
from ckptd.cli.values import Directory
from ckptd.system.places import is_url
from ckptd.types.report import Report

if TYPE_CHECKING:
    from ckptd.verify.offline import Checker

_NONE_YET = 3


def checker_for(options: dict[str, Any], load: bool = False) -> "Checker":
    from ckptd.verify.offline import Checker

    return Checker(load=load, allowances=options["allow"], candidates=candidates(options))


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of reports.")
@click.option("--load", is_flag=True, help="Also have the real loader open a temporary mirror.")
@judging
@config
def check(paths: tuple[str, ...], as_json: bool, load: bool, **options: Any) -> int:
    """Judge checkpoints without a daemon. A plain directory or prefix is searched for them."""
    reports: list[Report] = []
    status = output.FINE
    with checker_for(options, load) as checker:
        for path in paths:
            count = len(reports)
            for report in _judge(checker, path):
                reports.append(report)
                if not as_json:
                    output.show(report)
            if len(reports) == count and _is_store(path) and len(paths) > 1:  # as `runs/*` gives
                output.note(f"Passing over {path}, which is a store of ckptd.")
            elif len(reports) == count:
                output.note(f"There is no checkpoint in {path}.")
                status = output.BAD
    if as_json:
        output.show_json(reports)
    return max(status, output.exit_status(reports)) if reports else output.BAD


def _is_store(path: str) -> bool:
    from ckptd.layouts.candidates import is_store

    return os.path.isdir(path) and is_store(os.path.basename(path.rstrip("/")), os.listdir(path))


def _judge(checker: "Checker", path: str) -> Iterator[Report]:
    if not is_url(path):
        return _search(checker, path)
    from ckptd.cluster import urls

    return urls.check(path, checker, lambda plain: _search(checker, plain))


def _search(checker: "Checker", path: str) -> Iterator[Report]:
    found = checker.find(path, output.note)
    yield from found.failures
    yield from (outcome.report for _, outcome in checker.judge_all(found.checkpoints, output.note))


@click.command()
@click.argument("where", metavar="DIR|GLOB|URL")
@setting("--store", type=Directory(), help="Ask this store alone, and offer its mirrors too.")
@click.option("--server", "daemon", metavar="HOST:PORT", help="Ask this daemon, and print a name.")
@credentials
@judging
@config
def latest(where: str, store: str | None, daemon: str | None, **options: Any) -> int:
    """Print the path of the newest valid checkpoint, to resume from.

    Exit status: 3 if there is none yet, 1 if all are bad, 2 if a newer one cannot be read.
    """
    from ckptd.resume.known import KnownToDaemon
    from ckptd.resume.latest import find, latest

    with checker_for(options) as checker:
        if daemon:
            from ckptd.client.client import Client

            with Client(daemon, **{key: options[key] for key in CREDENTIALS}) as client:
                known = KnownToDaemon(client, where, is_directory=False, to_resume=True)
                best = find(where, [known], checker, output.note, has_directory=False)
            path = best.where if best else None
        else:
            path = latest(where, store, checker, output.note)
    if path is None:
        output.note(f"There is no checkpoint in {where} yet.")
        return _NONE_YET
    output.show_path(path)
    return output.FINE
