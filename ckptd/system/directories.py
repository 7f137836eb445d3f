"""Listing a directory whose every file is to be asked for its status."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def scanned(path: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """As `os.scandir`, but no `stat` walks the path again. An entry's `path` is only its name."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(descriptor) as entries:
            yield entries
    finally:
        os.close(descriptor)
