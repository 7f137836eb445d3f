"""The digests by which the Hugging Face Hub knows a file, kept in its mirror's `digests/`.

Every function blocks. A kept digest carries a check, so it needs no fsync: one that is torn or
has rotted is worked out again.
"""

import contextlib
import hashlib
from pathlib import Path

from blake3 import blake3

from ckptd.store.reading import Mirror, Rotten
from ckptd.types.manifest import MirrorFile

_FOLDER = "digests"
_TEXT = (".json", ".txt", ".md", ".yaml", ".yml", ".toml", ".jinja", ".py")
_LARGEST_TEXT_BYTES = 10_000_000  # where the Hub, too, stops keeping files in git


def is_lfs(file: MirrorFile) -> bool:
    """Whether the Hub would keep the file in Git LFS.

    Such a file is known by its SHA-256, and any other by git's blob hash.
    """
    return file.size_bytes > _LARGEST_TEXT_BYTES or not file.path.endswith(_TEXT)


def git_hash(size_bytes: int) -> "hashlib._Hash":
    """Start git's hash of a blob of this size."""
    return hashlib.sha1(b"blob %d\0" % size_bytes, usedforsecurity=False)


def kept(mirror: Mirror, file: int) -> str | None:
    """Return the digest that is stored for a file, unless it is absent or damaged."""
    with contextlib.suppress(OSError, ValueError):
        digest, check = (mirror.directory / _FOLDER / str(file)).read_text().split()
        return digest if check == _check(mirror, file, digest) else None
    return None


def compute(mirror: Mirror, file: int) -> str:
    """Compute a file's digest from checked bytes, and store it if there is room."""
    entry = mirror.files[file]
    state = hashlib.sha256() if is_lfs(entry) else git_hash(entry.size_bytes)
    for chunk in mirror.chunks(file):
        state.update(mirror.read_chunk(chunk))
    digest = state.hexdigest()
    with contextlib.suppress(OSError):
        (folder := mirror.directory / _FOLDER).mkdir(exist_ok=True)
        (folder / str(file)).write_text(f"{digest} {_check(mirror, file, digest)}\n")
    return digest


def compute_in_worker(directory: Path, file: int) -> str | Rotten | OSError:
    try:
        return compute(Mirror(directory, shared=True), file)
    except (Rotten, OSError) as error:
        return error


def _check(mirror: Mirror, file: int, digest: str) -> str:
    return blake3(f"{mirror.file_digest(file)} {digest}".encode()).hexdigest(8)
