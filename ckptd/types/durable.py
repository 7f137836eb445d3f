"""Publishing a file so that a crash leaves the old one or the new one, never a part."""

import errno
import os
from pathlib import Path


def sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some FUSE and SMB mounts cannot
            raise
    finally:
        os.close(fd)


def move_into_place(source: Path, target: Path) -> None:
    """Rename something whose contents are already synced, and make the new name durable."""
    os.replace(source, target)
    sync_directory(target.parent)


def write_at(fd: int, offset: int, data: bytes | memoryview) -> None:
    """`os.pwrite`, carried on after a short write so that a full disk raises."""
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written
