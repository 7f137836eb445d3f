"""A storage's bytes, however the file holds them."""

import array
from collections.abc import Iterator

import numpy as np

from ckptd.formats import zip_read
from ckptd.formats.description import Storage
from ckptd.formats.reader import Reader
from ckptd.types.manifest import CHUNK_BYTES

_WORDS = {2: "H", 4: "I", 8: "Q"}
_LONGEST_NUMBER = 400  # characters


def blocks(reader: Reader, storage: Storage) -> Iterator[bytes]:
    """Yield a storage's decoded bytes in whole chunks, then the rest. Raises `Undecodable`."""
    offset, size = storage.offset or 0, storage.size_bytes
    if storage.inline is not None:
        yield from (storage.inline[at : at + CHUNK_BYTES] for at in range(0, size, CHUNK_BYTES))
    elif storage.packed_bytes is None:
        for at in range(0, size, CHUNK_BYTES):
            yield reader.read(offset + at, min(CHUNK_BYTES, size - at))
    elif storage.text_dtype:
        yield from _from_text(reader, offset, offset + storage.packed_bytes, storage)
    else:
        yield from zip_read.inflate(reader, offset, storage.packed_bytes, size)


def _from_text(reader: Reader, start: int, end: int, storage: Storage) -> Iterator[bytes]:
    dtype, rest, ready, total = np.dtype(storage.text_dtype), b"", b"", 0
    parse = float if dtype.kind == "f" else int
    for at in range(start, end, CHUNK_BYTES):
        text, rest = rest + reader.read(at, min(CHUNK_BYTES, end - at)), b""
        if at + CHUNK_BYTES < end:
            text, _, rest = text.rpartition(b" ")
        try:
            with np.errstate(over="ignore"):
                data = np.array([parse(word) for word in text.split()], dtype).tobytes()
        except (ValueError, OverflowError):
            raise zip_read.Undecodable from None
        ready, total = ready + data, total + len(data)
        if total > storage.size_bytes or len(rest) > _LONGEST_NUMBER:
            raise zip_read.Undecodable
        while len(ready) >= CHUNK_BYTES:
            yield ready[:CHUNK_BYTES]
            ready = ready[CHUNK_BYTES:]
    if total != storage.size_bytes:
        raise zip_read.Undecodable
    if ready:
        yield ready


def swapped(data: bytes | memoryview, word_bytes: int) -> bytes | memoryview:
    """The bytes of each word reversed. A part of a word at the end is left as it is."""
    if word_bytes not in _WORDS:
        return data
    words, whole = array.array(_WORDS[word_bytes]), len(data) - len(data) % word_bytes
    words.frombytes(data[:whole])
    words.byteswap()
    return words.tobytes() + bytes(data[whole:])
