"""Which links in a job's directory lead to its saves. Most lead to a base model or to data."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ckptd.layouts import labels
from ckptd.store import attempts
from ckptd.system import places

_FOR_SAVES = re.compile(r"checkpoints|ckpts?|saves|snapshots|outputs?|lightning_logs", re.I)


def links_in(directory: str, store: Path) -> list[str]:
    """Those that are named as a folder of saves, are empty, or were an earlier attempt's."""
    earlier = attempts.newest_first(attempts.folder_of(store, directory))
    had = next((attempt.linked for attempt in earlier if attempt.began), [])
    found = []
    for link in leading_out(directory, map(str, Path(directory).glob("*"))):
        with contextlib.suppress(OSError), os.scandir(link) as entries:
            is_named = _FOR_SAVES.fullmatch(os.path.basename(link))
            if is_named or os.path.realpath(link) in had or not any(entries):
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
        and (_FOR_SAVES.fullmatch(leaf := os.path.basename(path)) or not _is_input(leaf))
    )


def _is_input(leaf: str) -> bool:
    return labels.says_data(leaf) or labels.says_input(leaf) or leaf.startswith(".")
