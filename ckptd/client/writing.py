"""Writing a version's chunks into a directory, from wherever they are nearest."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from blake3 import blake3

from ckptd.client import earlier, transfer
from ckptd.client.transfer import Base
from ckptd.client.versions import Version
from ckptd.system.durable import write_at
from ckptd.system.page_cache import reserve, start_writeback
from ckptd.types.manifest import Chunk, Manifest
from ckptd.types.text import printable


def writer(
    top: Path, manifest: Manifest, have: Callable[[Chunk], None], *, to_sync: bool = False
) -> Callable[[Chunk, bytes | memoryview], None]:
    """Create the manifest's files, and return a function that writes a chunk into them."""
    paths = [top / file.path for file in manifest.files]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def write(chunk: Chunk, data: bytes | memoryview) -> None:
        fd = os.open(paths[chunk.file], os.O_WRONLY | os.O_NOFOLLOW)
        try:
            write_at(fd, chunk.offset, data)
            if to_sync:
                start_writeback(fd, chunk.offset, chunk.size_bytes)
        finally:
            os.close(fd)
        have(chunk)

    return write


def earlier_paths(base: Path, manifest: Manifest) -> list[str]:
    """Return where an earlier version at `base` would have each file, if there is one."""
    if base.is_dir():
        return [str(base / file.path) for file in manifest.files]
    return [str(base)] * len(manifest.files) if base.exists() else []


def fill(
    top: Path,
    version: Version,
    wanted: Sequence[Chunk],
    have: Callable[[Chunk], None],
    earlier_files: Sequence[str] = (),
    *,
    to_sync: bool = False,
    bases: Mapping[Chunk, Base] | None = None,
) -> None:
    """Write the wanted chunks into the directory, keeping what it already holds intact.

    `have` is called for each chunk once it is in. Chunks of an earlier version are looked for in
    `earlier_files`, unless `bases` has them.
    """
    paths = [str(top / file.path) for file in version.manifest.files]

    def reuse(batch: Sequence[Chunk]) -> list[Chunk]:
        left = []
        for chunk in batch:
            base = known.get(chunk)
            data = base.read() if base and base.digest == chunk.digest else b""
            if data and blake3(data).digest() == chunk.digest:
                write(chunk, data)
            else:
                left.append(chunk)
        return left

    missing = transfer.from_files(paths, wanted, lambda chunk, _: have(chunk))
    write = writer(top, version.manifest, have, to_sync=to_sync)
    if list(wanted) == version.manifest.chunks:
        for path, file in zip(paths, version.manifest.files, strict=True):
            with open(path, "r+b", buffering=0) as opened:
                reserve(opened.fileno(), file.size_bytes)
    missing = transfer.from_store(version, missing, write)
    known = bases or {}
    if missing and earlier_files and not known:
        known = earlier.match(version.manifest, earlier_files)
    if known:
        missing = transfer.in_parallel(missing, reuse)
    transfer.from_network(version, missing, write, known)


def seal(top: Path, manifest: Manifest, *, sync: bool = True) -> None:
    """Cut each file to its size, and sync it."""
    for entry in manifest.files:
        with open(top / entry.path, "r+b") as file:
            file.truncate(entry.size_bytes)
            if sync:
                os.fsync(file.fileno())


@contextlib.contextmanager
def progress_bar(
    version: Version, chunks: Sequence[Chunk], wanted: bool
) -> Iterator[Callable[[Chunk], None]]:
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda chunk: None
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
        total = sum(chunk.size_bytes for chunk in chunks)
        task = bar.add_task(printable(version.report.name or ""), total=total)
        yield lambda chunk: bar.advance(task, chunk.size_bytes)
