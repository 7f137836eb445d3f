"""Writing a tool's output, whole or not at all, and never over its source."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ckptd.system import durable
from ckptd.types.errors import CkptdError, reason


@contextlib.contextmanager
def scratch_beside(target: str, source: str, *, is_directory: bool = False) -> Iterator[Path]:
    """Check that the target may be written, and yield a temporary directory beside it."""
    path = Path(target)
    try:
        if os.path.exists(source) and path.exists() and path.samefile(source):
            raise CkptdError(f"{target} is the source itself. Give another name to write to.")
        if os.path.isdir(source) and path.exists() and _is_part_of(path, source):
            raise CkptdError(f"{target} is a part of the source. Give another name to write to.")
        if is_directory:
            if path.exists() and not (path.is_dir() and not os.listdir(path)):
                raise CkptdError(f"{target} is in the way. Give a new or empty directory.")
        elif path.is_dir() or target.endswith("/") or not target:
            raise CkptdError(f"'{target}' names a directory. Give the name of the file to write.")
        elif path.exists() and not path.is_file():
            raise CkptdError(f"{target} is not a regular file, so it cannot be replaced.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".ckptd-", dir=path.parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise CkptdError(f"Cannot write {target}: {reason(error)}.") from None


def _is_part_of(path: Path, directory: str) -> bool:
    is_inside = path.parent.resolve().is_relative_to(Path(directory).resolve())
    return is_inside or any(link.resolve() == path.resolve() for link in Path(directory).iterdir())


@contextlib.contextmanager
def new_file(target: str, source: str) -> Iterator[IO[bytes]]:
    with (
        scratch_beside(target, source) as scratch,
        durable.new_file(scratch / "new", Path(target)) as file,
    ):
        yield file
