"""Searching the trainer's own files for saves to resume from."""

import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ckptd.layouts import filesystem
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.system import places
from ckptd.types.errors import CkptdError, reason
from ckptd.verify.offline import Checker, Found


def search(
    where: str,
    checker: Checker,
    note: Callable[[str], None],
    searched: Mapping[str, Found] | None = None,
) -> list[Checkpoint]:
    """Find the saves in a directory, glob or prefix.

    Links are followed only if nothing else is found, since most lead to a base model or to data.
    A directory that has just been `searched` is not walked again.
    """
    candidates, fs = checker.candidates, Files()
    if not where:  # as an unset variable gives
        raise CkptdError("The path to search is empty.")
    try:
        paths = filesystem.matching(fs, where)
    except (OSError, ValueError) as error:
        raise CkptdError(f"Cannot search {where}: {reason(error)}.") from None
    for above in () if paths else (Path(where), *Path(where).parents):
        _refuse_a_broken_link(str(above))
    if paths != [where]:
        paths = [p for p in paths if not candidates.barred(f"./{os.path.basename(p.rstrip('/'))}")]
    found: list[Checkpoint] = []
    seen = set()
    while paths and not found:
        links = []
        for path in paths:
            if (real := places.real(path)) in seen:
                continue
            seen.add(real)
            _refuse_a_broken_link(path)
            if (
                path == where
                or filesystem.is_directory(fs, path)
                or candidates.accepts(os.path.basename(path), path, fs)
            ):
                checkpoints, failures, more = (searched or {}).get(path) or checker.find(path, note)
                if failures:
                    cause = failures[0].findings[0].message
                    raise CkptdError(f"Cannot search {failures[0].path}. {cause}")
                found += checkpoints
                links += more
        paths = links
    return found


def as_glob(directory: str) -> str:
    """Give a directory to `search`, which would take one that is not there yet for a pattern."""
    return directory if os.path.lexists(directory) else glob.escape(directory)


def _refuse_a_broken_link(path: str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise CkptdError(f"{path} may lead to a checkpoint, but its target is not there.")
