"""`ckptd.latest`. It takes its settings where the command does, so that the two cannot differ."""

import logging
import os
from collections.abc import Sequence

import click

from ckptd.cli import ckptd, offline
from ckptd.resume.latest import latest as find_latest
from ckptd.types.errors import CkptdError

_log = logging.getLogger("ckptd")


def latest(
    where: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    checkpoint: Sequence[str] = (),
    require: Sequence[str] = (),
) -> str | None:
    """Return the path that `ckptd latest` prints, or None if there is no save yet.

    The keywords are the command's flags, and its `CKPTD_*` variables and config file hold too.
    It raises `BadCheckpoint` if all saves are bad, `AmbiguousRef` if the files give no single
    answer, and `CkptdError` if it cannot read them. What it passes over is logged as a warning.
    """
    words = [f"--store={os.fsdecode(store)}"] if store else []
    given = {"include": include, "exclude": exclude, "checkpoint": checkpoint, "require": require}
    for flag, globs in given.items():
        words += [f"--{flag}={glob}" for glob in ([globs] if isinstance(globs, str) else globs)]
    try:
        words += ["--", os.fsdecode(where)]
        context = offline.latest.make_context("latest", words, parent=click.Context(ckptd))
    except click.ClickException as error:
        raise CkptdError(error.format_message()) from None
    with context, offline.checker_for(options := context.params) as checker:
        return find_latest(options["where"], options["store"], checker, _warn)


def _warn(text: str) -> None:
    _log.warning("%s", text)
