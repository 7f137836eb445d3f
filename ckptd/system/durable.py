"""Publishing a file so that a crash leaves the old one or the new one, never a part."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _sync_open_directory(fd)
    finally:
        os.close(fd)


def _sync_open_directory(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some FUSE and SMB mounts cannot
            raise


def sync_file(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def move_into_place(source: Path, target: Path) -> None:
    """Rename something whose contents are already synced, and make the new name durable."""
    os.replace(source, target)
    sync_directory(target.parent)


@contextlib.contextmanager
def new_file(scratch: Path, target: Path) -> Iterator[IO[bytes]]:
    """Write at `scratch`, which becomes `target` only if the block ends well."""
    try:
        with open(scratch, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move_into_place(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def landing(file: IO[bytes], scratch: str, name: str, directory: int) -> Iterator[None]:
    """As `new_file`, for one that is open already, in a directory that may have been renamed."""
    try:
        with file:  # NFS may report a failure only at the close
            yield
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, name, src_dir_fd=directory, dst_dir_fd=directory)
        _sync_open_directory(directory)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(scratch, dir_fd=directory)
        raise


def sync_tree(top: Path) -> None:
    for directory, _, _ in os.walk(top):
        sync_directory(Path(directory))


def swap_into_place(source: Path, target: Path) -> None:
    """Put a synced directory where another may be. What was there ends up at `source`."""
    if not target.is_dir() or not os.listdir(target):
        os.replace(source, target)
    elif not _exchange(source, target):  # NFS cannot, so there the target is gone for an instant
        aside = source.with_name(source.name + ".old")
        os.rename(target, aside)
        os.rename(source, target)
        os.rename(aside, source)
    sync_directory(target.parent)


def _exchange(one: Path, other: Path) -> bool:
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return bool(renameat2 and renameat2(here, bytes(one), here, bytes(other), exchange) == 0)


def write_at(fd: int, offset: int, data: bytes | memoryview) -> None:
    """`os.pwrite`, carried on after a short write so that a full disk raises."""
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written
