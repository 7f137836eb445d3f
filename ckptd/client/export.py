"""Fetching a part of a version, in another format or dtype. Only a cast needs torch."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckptd.client import fetch, transfer, writing
from ckptd.client.versions import Version, outline_of
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Storage
from ckptd.formats.reader import FileReader, Reader
from ckptd.objects.export import require_cast, write
from ckptd.objects.options import Options
from ckptd.objects.outline import Outline
from ckptd.system.durable import new_file
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk


def export(
    version: Version, dest: str, options: Options, *, progress: bool, force: bool = False
) -> dict[str, str]:
    """Write the selected part as one file. Returns what was left out, by name.

    The chunks gather in sparse files first.
    """
    target = Path(dest)
    if not dest or dest.endswith("/") or (target.exists() and not target.is_file()):
        raise CkptdError(f"'{dest}' is not a file's name. Give the name of the file to write.")
    usual = "safetensors" if dest.endswith(".safetensors") else "torch"
    options = replace(options, to=options.to or usual)
    outline = outline_of(version, options.select)
    require_cast(outline.arrays, options.dtype)
    bar = writing.progress_bar(version, outline.chunks, progress)
    with fetch.as_plain_error(dest), fetch.part_directory(target) as part, bar as advance:
        writing.fill(part / "source", version, outline.chunks, advance)
        with (
            new_file(part / "scratch", part / "new") as file,
            arrays_in(part / "source", version, outline) as arrays,
        ):
            left_out = write(file, outline.root, arrays, options, outline.metadata)
        fetch.place(part / "new", target, force=force)
    return left_out


def read_files(version: Version, paths: list[str], earlier: Path | None = None) -> list[bytes]:
    """Return the verified contents of some small files of a version.

    Chunks are reused from files of the same names in `earlier`.
    """
    files = version.manifest.files
    contents = {i: bytearray(file.size_bytes) for i, file in enumerate(files) if file.path in paths}

    def deliver(chunk: Chunk, data: memoryview) -> None:
        contents[chunk.file][chunk.offset : chunk.offset + chunk.size_bytes] = data

    missing = [chunk for chunk in version.manifest.chunks if chunk.file in contents]
    if earlier:
        copies = [os.path.join(earlier, os.path.basename(file.path)) for file in files]
        missing = transfer.from_files(copies, missing, deliver)
    transfer.from_network(version, transfer.from_store(version, missing, deliver), deliver)
    by_path = {files[index].path: bytes(data) for index, data in contents.items()}
    return [by_path[path] for path in paths]


@contextlib.contextmanager
def arrays_in(top: Path, version: Version, outline: Outline) -> Iterator[Arrays]:
    """Yield a reader of the outline's arrays from the files at `top`, one open at a time."""
    readers: dict[int, FileReader] = {}

    def locate(storage: Storage) -> tuple[Reader, bool]:
        if storage.file not in readers:
            stack.close()
            readers.clear()
            path = top / version.manifest.files[storage.file].path
            readers[storage.file] = stack.enter_context(FileReader(path))
        return readers[storage.file], storage in outline.big_endian

    with contextlib.ExitStack() as stack:
        yield Arrays(locate)
