"""What a mirror consists of: files, the chunks that verify them, and the tensors inside."""

from dataclasses import dataclass, field
from typing import NamedTuple

CHUNK_BYTES = 1 << 20


class MirrorFile(NamedTuple):
    """A file, by its path within the mirror."""

    path: str
    size_bytes: int


class Chunk(NamedTuple):
    """A range of a file, with the digest that verifies it."""

    file: int  # an index into the manifest's files
    offset: int
    size_bytes: int
    digest: bytes  # BLAKE3, 32 bytes
    fast_sum: bytes = b""  # XXH3-128, unless the mirror was stored without it


class TensorEntry(NamedTuple):
    """A tensor, and where its bytes lie in the mirror."""

    name: str
    part: str  # empty for a tensor's values; else the name of a helper array, such as "indices"
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str  # as saved; empty where the format does not record it
    file: int
    offset: int | None  # of the first element; None if the values are not stored as a byte range
    big_endian: bool
    whole_shape: tuple[int, ...]  # set, with `origin`, for a slice that one rank saved
    origin: tuple[int, ...]


class LostTensor(NamedTuple):
    """A tensor that a damaged save names, and does not hold whole."""

    name: str
    why: str
    dtype: str = ""  # set, with `shape`, where its entries may not tell
    shape: tuple[int, ...] = ()
    file: int = -1  # as in its entry, since two files may use one name


@dataclass
class Manifest:
    """A whole manifest, or one page of it. Pages are joined by appending their lists."""

    files: list[MirrorFile] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    tensors: list[TensorEntry] = field(default_factory=list)
    is_directory: bool = False  # on the first page
