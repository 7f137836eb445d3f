"""Putting a mirror at a path: whole and verified, or not at all.

Chunks gather in a hidden directory beside the target, which stays after an interruption. The next
fetch keeps whatever in it matches the manifest, so no record of progress is needed.
"""

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from blake3 import blake3

from ckptd.client import chunks
from ckptd.client.chunks import Version
from ckptd.client.connection import Connection
from ckptd.types.durable import move_into_place, swap_into_place, sync_tree, write_at
from ckptd.types.errors import CkptdError, Unavailable, reason
from ckptd.types.manifest import Chunk, Manifest
from ckptd.types.text import printable

_SIGNATURE = "user.ckptd.files"


def fetch(connection: Connection, ref: str, dest: str, *, local: bool, progress: bool) -> Path:
    version = chunks.resolve(connection, ref)
    try:
        target = _target(dest, version.manifest)
        with _part_directory(target) as part, _progress_bar(version, progress) as advance:
            _fill(part, version, connection, local, advance)
            if version.manifest.is_directory:
                _require_replaceable(target, version.manifest)
                _sign(part)
                sync_tree(part)
                swap_into_place(part, target)
            else:
                move_into_place(part / version.manifest.files[0].path, target)
    except Unavailable:
        raise
    except OSError as error:
        raise CkptdError(f"Cannot write {dest}: {reason(error)}.") from None
    return target


def _target(dest: str, manifest: Manifest) -> Path:
    target, file_name = Path(dest), manifest.files[0].path
    if not dest:
        raise CkptdError("The destination is empty. Give the path to write to.")
    if manifest.is_directory:
        target = target.resolve() if target.is_symlink() or target.name in ("", "..") else target
        _require_replaceable(target, manifest)
        return target
    if target.is_dir() or dest.endswith("/"):
        ours = {file_name, _part_name(target / file_name)}
        if target.is_dir() and set(os.listdir(target)) - ours:
            raise CkptdError(
                f"{dest} is a directory that holds other things. "
                f"Name the file to write, such as {target / file_name}."
            )
        target /= file_name
    if target.exists() and not target.is_file():
        raise CkptdError(f"{target} is not a regular file, so it cannot be replaced.")
    return target


def _require_replaceable(target: Path, manifest: Manifest) -> None:
    """A directory is replaced only if it holds just these files, or is as a fetch left it."""
    if not target.is_dir():
        if os.path.lexists(target):
            raise CkptdError(f"{target} is a file, but this checkpoint is a directory.")
        return
    if os.path.ismount(target) or target.samefile("."):
        raise CkptdError(
            f"{target} cannot be replaced. Give a path inside it, such as {target}/model."
        )
    if others := _files_in(target) - {file.path for file in manifest.files}:
        with contextlib.suppress(OSError, AttributeError):
            if os.getxattr(target, _SIGNATURE) == _signature(target):
                return
        raise CkptdError(
            f"{target} holds other things, such as {min(others)}. Give a new or empty directory."
        )


def _files_in(top: Path) -> set[str]:
    return {
        str(path.relative_to(top))
        for path in top.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def _signature(top: Path) -> bytes:
    return blake3(b"\0".join(sorted(map(os.fsencode, _files_in(top))))).digest(16)


def _sign(top: Path) -> None:
    with contextlib.suppress(OSError, AttributeError):  # not every file system has attributes
        os.setxattr(top, _SIGNATURE, _signature(top))


def _part_name(target: Path) -> str:
    return f".ckptd-{blake3(os.fsencode(target.name)).hexdigest(8)}.part"


@contextlib.contextmanager
def _part_directory(target: Path) -> Iterator[Path]:
    """Two fetches to one target take turns."""
    top = target.with_name(_part_name(target))
    while True:
        top.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(open(top / "lock", "a"))
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                    continue
            except FileNotFoundError:  # the other fetch has finished and cleared up
                continue
            keep = False
            try:
                yield top / "files"
            except (KeyboardInterrupt, Unavailable):
                keep = True
                raise
            finally:
                if not keep:
                    shutil.rmtree(top / "files", ignore_errors=True)
                    with contextlib.suppress(OSError):
                        os.unlink(lock.name)
                        top.rmdir()
            return


def _fill(
    part: Path,
    version: Version,
    connection: Connection,
    local: bool,
    advance: Callable[[int], None],
) -> None:
    manifest = version.manifest
    missing = dict.fromkeys(manifest.chunks)

    def have(chunk: Chunk) -> None:
        del missing[chunk]
        advance(chunk.size_bytes)

    def write(arrivals: Iterable[tuple[Chunk, bytes]]) -> None:
        for index, group in groupby(arrivals, lambda arrival: arrival[0].file):
            with open(part / manifest.files[index].path, "r+b", buffering=0) as file:
                for chunk, data in group:
                    write_at(file.fileno(), chunk.offset, data)
                    have(chunk)

    for chunk, _ in chunks.from_directory(str(part), manifest, manifest.chunks):
        have(chunk)
    for stale in _files_in(part) - {entry.path for entry in manifest.files}:
        (part / stale).unlink()
    for entry in manifest.files:
        (part / entry.path).parent.mkdir(parents=True, exist_ok=True)
        (part / entry.path).touch()
    if local and version.local_path:
        write(chunks.from_directory(version.local_path, manifest, list(missing)))
    write(chunks.from_network(connection, version, list(missing)))
    for entry in manifest.files:
        with open(part / entry.path, "r+b") as file:
            file.truncate(entry.size_bytes)
            os.fsync(file.fileno())


@contextlib.contextmanager
def _progress_bar(version: Version, wanted: bool) -> Iterator[Callable[[int], None]]:
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda size_bytes: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        total = sum(file.size_bytes for file in version.manifest.files)
        task = bar.add_task(printable(version.report.name or ""), total=total)
        yield lambda size_bytes: bar.advance(task, size_bytes)
