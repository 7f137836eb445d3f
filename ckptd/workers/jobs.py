"""The functions that run in a checking worker."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptd.formats.reader import SourceChanged
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.store import hard_links, mirrors
from ckptd.store.reading import Mirror, Rotten
from ckptd.system import memory
from ckptd.types.errors import CkptdError, reason
from ckptd.verify.examine import Outcome, Request, examine
from ckptd.workers import outlines, tensor_lists
from ckptd.workers.throttle import ReadRate, Throttle


def examine_into(
    request: Request, directory: Path | None, rate: ReadRate, others: list[Path]
) -> tuple[Outcome | None, bool]:
    """Judge a checkpoint, and say whether the directory now holds its whole, synced mirror.

    There is no outcome if the source changed. The manifest stays here, so that the daemon never
    holds a whole one.
    """
    memory.reuse_buffers()
    into = directory and directory / mirrors.FILES
    try:
        fs = Files(Throttle(rate), rate.spend)
        outcome = examine(replace(request, fs=fs, mirror_into=into))
    except SourceChanged:
        return None, False
    if not (directory and outcome.manifest):
        return outcome, False
    try:
        files = (*request.checkpoint.members, *request.checkpoint.beside)
        mtimes = {file.path: file.stamp.mtime_ns for file in files}
        mirrors.seal(directory, outcome.manifest, mtimes.__getitem__)
        hard_links.link(directory, outcome.manifest.files, others)
    except OSError as error:
        return replace(outcome, manifest=None, mirror_error=reason(error)), False
    return replace(outcome, manifest=None), True


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a job whose module only some daemons need."""
    return function(*arguments)


def scrub(directory: Path) -> str:
    """What is wrong with a mirror, if anything."""
    try:
        Mirror(directory).verify()
    except Rotten as rot:
        return str(rot)
    return ""


def list_tensors(checkpoint: Checkpoint, rate: ReadRate, join: Callable[..., Any]) -> Any:
    """They are joined here, so that the daemon never holds the slices of a large job."""
    return join(*tensor_lists.entries_of(checkpoint, Files(Throttle(rate), rate.spend)))


def outline(directory: Path, name: str, select: str) -> bytes | Rotten | CkptdError:
    try:
        return outlines.outline(Mirror(directory), name, select)
    except (Rotten, CkptdError) as error:
        return error
