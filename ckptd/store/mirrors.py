"""A mirror's own directory: `files/`, and `manifest.jsonl` with one page on each line.

The first page lists the files, and tensors come last. Any other page fits in 1 MiB. A
*manifest-only* mirror has `map.json`, and no files: see `pieces.py`.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat, takewhile
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptd.system.durable import sync_directory, sync_tree
from ckptd.types.manifest import Chunk, Manifest, MirrorFile, TensorEntry

FILES = "files"
MANIFEST = "manifest.jsonl"
MAP = "map.json"
_PAGE_BYTES, _PAGE_CHUNKS = 512 << 10, 5000


class Origin(NamedTuple):
    """One line of a map: the files that a node had."""

    node: str
    address: str
    files: list[str]
    others: list[str]  # the whole has another node's file of this name


def seal(directory: Path, manifest: Manifest, mtime_ns: Callable[[str], int]) -> None:
    """Finish a mirror whose files are written and synced."""
    for file in manifest.files:
        path, time_ns = directory / FILES / file.path, mtime_ns(file.path)
        os.utime(path, ns=(time_ns, time_ns))  # a later save is compared with them
        path.chmod(path.stat().st_mode & 0o444)
    sync_tree(directory / FILES)
    _write_manifest(directory, manifest)


def seal_manifest_only(directory: Path, manifest: Manifest, origins: list[Origin]) -> None:
    write_map(directory, origins)
    _write_manifest(directory, manifest)


def write_map(directory: Path, origins: list[Origin]) -> None:
    with open(directory / MAP, "x") as file:
        json.dump(origins, file)
        file.flush()
        os.fsync(file.fileno())


def read_map(directory: Path) -> list[Origin]:
    """Read which node had which files. Raises OSError, or ValueError if the map is damaged."""
    try:
        return [Origin(*row) for row in json.loads((directory / MAP).read_bytes())]
    except TypeError as error:
        raise ValueError(f"bad map: {error}") from None


def is_manifest_only(directory: Path) -> bool:
    """Whether a mirror's files are on other nodes. A full copy of such a one has the map too."""
    return (directory / MAP).exists() and not any((directory / FILES).glob("*"))


def size_of(directory: Path) -> int:
    """Return the size of the files that a mirror holds."""
    return 0 if is_manifest_only(directory) else sum(f.size_bytes for f in list_files(directory))


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    with open(directory / MANIFEST, "x") as file:
        file.write(
            json.dumps({"files": manifest.files, "is_directory": manifest.is_directory}) + "\n"
        )
        file.writelines(_chunk_pages(manifest.chunks))
        file.writelines(_tensor_pages(manifest.tensors))
        file.flush()
        os.fsync(file.fileno())
    sync_directory(directory)


def _chunk_pages(chunks: list[Chunk]) -> Iterator[str]:
    """The fast sums have a key of their own: a bucket is also read by releases that know none."""
    for at in range(0, len(chunks), _PAGE_CHUNKS):
        page = chunks[at : at + _PAGE_CHUNKS]
        rows = [[*chunk[:3], chunk.digest.hex()] for chunk in page]
        yield json.dumps({"chunks": rows, "xxh3": [chunk.fast_sum.hex() for chunk in page]}) + "\n"


def _tensor_pages(rows: Iterable[TensorEntry]) -> Iterator[str]:
    page: list[str] = []
    size = 0
    for row in map(json.dumps, rows):
        page.append(row)
        size += len(row)
        if size >= _PAGE_BYTES:
            yield f'{{"tensors": [{", ".join(page)}]}}\n'
            page, size = [], 0
    if page:
        yield f'{{"tensors": [{", ".join(page)}]}}\n'


def read_manifest(directory: Path) -> Iterator[Manifest]:
    """Yield the manifest's pages. Raises OSError, or ValueError if it is damaged."""
    with open(directory / MANIFEST, "rb") as file:
        yield from map(parse_page, file)


def parse_page(line: bytes) -> Manifest:
    page = json.loads(line)
    try:
        rows = zip(page.get("chunks", ()), chain(page.get("xxh3", ()), repeat("")), strict=False)
        return Manifest(
            [MirrorFile(*row) for row in page.get("files", ())],
            [Chunk(f, at, n, bytes.fromhex(d), bytes.fromhex(s)) for (f, at, n, d), s in rows],
            [TensorEntry(*row) for row in page.get("tensors", ())],
            page.get("is_directory", False),
        )
    except (AttributeError, TypeError) as error:
        raise ValueError(f"bad page: {error}") from None


def list_files(directory: Path) -> list[MirrorFile]:
    for page in read_manifest(directory):
        return page.files
    raise ValueError("the manifest is empty")


def whole_size(directory: Path) -> int | None:
    """Return the mirror's size in bytes, or None if a file is missing or has the wrong size."""
    try:
        files = list_files(directory)
        if is_manifest_only(directory):
            return 0
        whole = all((directory / FILES / f.path).stat().st_size == f.size_bytes for f in files)
    except (OSError, ValueError):
        return None
    return sum(file.size_bytes for file in files) if whole else None


def read_content(directory: Path) -> str:
    """Digest a mirror's bytes, whatever its files are called. Empty if it is unreadable."""
    digest = blake3()
    try:
        for page in takewhile(lambda page: not page.tensors, read_manifest(directory)):
            digest.update(b"".join(chunk.digest for chunk in page.chunks))
    except (OSError, ValueError):
        return ""
    return digest.hexdigest(16)
