"""Fetching a part of a version as one file, in another format or dtype. It needs no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ckptd.client import fetch, writing
from ckptd.client.versions import Version, outline_of
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Storage
from ckptd.formats.reader import FileReader, Reader
from ckptd.objects.export import write
from ckptd.objects.outline import Outline
from ckptd.system.durable import new_file
from ckptd.types.errors import CkptdError


def export(
    version: Version,
    dest: str,
    *,
    select: str | None,
    to: str | None,
    dtype: str | None,
    progress: bool,
) -> dict[str, str]:
    """Returns what the format cannot hold, by name. The pieces gather in sparse files first."""
    target = Path(dest)
    if not dest or dest.endswith("/") or (target.exists() and not target.is_file()):
        raise CkptdError(f"'{dest}' is not a file's name. Give the name of the file to write.")
    if to not in (None, "torch", "safetensors"):
        raise CkptdError(f"The format is torch or safetensors, not '{to}'.")
    to = to or ("safetensors" if dest.endswith(".safetensors") else "torch")
    outline = outline_of(version, select)
    bar = writing.progress_bar(version, outline.pieces, progress)
    with fetch.as_plain_error(dest), fetch.part_directory(target) as part, bar as advance:
        writing.fill(part / "source", version, outline.pieces, advance)
        with (
            new_file(part / "new", target) as file,
            _arrays(part / "source", version, outline) as arrays,
        ):
            return write(file, outline.root, arrays, to, dtype, outline.metadata, select)


@contextlib.contextmanager
def _arrays(top: Path, version: Version, outline: Outline) -> Iterator[Arrays]:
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
