"""Which links in a job's directory lead to its saves. Most lead to a base model or to data."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ckptd.layouts import labels, names
from ckptd.store import attempts
from ckptd.system import places

_FOR_SAVES = re.compile(rf"{names.SAVES}|ckpt|outputs?|lightning_logs", re.I)


def is_for_saves(link: str) -> bool:
    return _FOR_SAVES.fullmatch(os.path.basename(link)) is not None


def named_for_saves(directory: str) -> list[str]:
    """Of the links that have come since the job's daemon started, only these count."""
    return leading_out(directory, filter(is_for_saves, map(str, Path(directory).glob("*"))))


def links_in(directory: str, store: Path) -> list[str]:
    """Those that are named as a folder of saves, are empty, or that the last job saved behind."""
    earlier = attempts.newest_first(attempts.folder_of(store, directory))
    last = next((attempt for attempt in earlier if attempt.began), attempts.Attempt(number=0))
    used = None if last.left is None else {path.partition("/")[0] for path in last.left}
    found = []
    for link in leading_out(directory, map(str, Path(directory).glob("*"))):
        is_used = used is None or os.path.basename(link) in used
        with contextlib.suppress(OSError), os.scandir(link) as entries:
            was_its_own = is_used and os.path.realpath(link) in last.linked
            if is_for_saves(link) or was_its_own or not any(entries):
                found.append(link)
    return found


def leading_out(directory: str, paths: Iterable[str]) -> list[str]:
    """The links to other directories, but for those that are named as a job's inputs."""
    return sorted(
        path
        for path in paths
        if os.path.isdir(path)
        and places.below(directory, path) is None
        and places.below(path, directory) is None
        and (is_for_saves(path) or not _is_input(os.path.basename(path)))
    )


def _is_input(leaf: str) -> bool:
    return labels.says_data(leaf) or labels.says_input(leaf) or leaf.startswith(".")
