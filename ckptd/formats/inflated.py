"""Compressed bytes as a reader, with neither a copy on disk nor one in memory.

Deflate can only be decoded from the start, so one pass keeps the decoder's state at a bounded
number of places, and a read starts from the last of those before it.
"""

import bisect
import threading
from dataclasses import dataclass, replace
from typing import Any

from zlib_ng import zlib_ng

from ckptd.formats.description import damage, truncated
from ckptd.formats.reader import Reader, SourceChanged
from ckptd.types.manifest import CHUNK_BYTES

GZIP_MAGIC = b"\x1f\x8b"

_RAW, _GZIP = -15, 31  # zlib's `wbits`
_INPUT_BYTES = 32 << 10
_FIRST_SPACING_BYTES = 4 << 20
_MOST_PLACES = 512  # each takes some 70 KiB


@dataclass
class _Place:
    """A decoder that has taken `taken` bytes and given `given`."""

    decoder: Any
    taken: int = 0
    given: int = 0

    def copy(self) -> "_Place":
        return replace(self, decoder=self.decoder.copy())


class Inflated(Reader):
    """Reads compressed bytes at any offset. Each thread has a decoder of its own.

    Making one decodes everything once, or raises `Refusal`.
    """

    def __init__(self, packed: Reader, *, is_gzip: bool) -> None:
        self._packed = packed
        self._bits = _GZIP if is_gzip else _RAW
        self._local = threading.local()
        place, spacing = _Place(zlib_ng.decompressobj(self._bits)), _FIRST_SPACING_BYTES
        self._places = [place.copy()]
        try:
            while self._advance(place, CHUNK_BYTES):
                if place.given >= self._places[-1].given + spacing and not place.decoder.eof:
                    self._places.append(place.copy())
                if len(self._places) > _MOST_PLACES:
                    self._places, spacing = self._places[::2], 2 * spacing
        except zlib_ng.error as error:  # type: ignore[misc]  # its stub is wrong
            message = f"The compressed data is damaged before byte {place.taken + _INPUT_BYTES:,}"
            raise damage("checksum_mismatch", f"{message}: {error}.", offset=place.taken) from None
        if not place.decoder.eof:
            size = packed.size_bytes
            raise truncated(size, size + 1, "within its compressed data", exact=False)
        self.size_bytes = place.given

    def _advance(self, place: _Place, most_bytes: int) -> bytes:
        """Decode the next bytes, or none at the end. One gzip stream may follow another."""
        while True:
            if place.decoder.eof:
                if self._bits == _RAW or self._packed.read(place.taken, 2) != GZIP_MAGIC:
                    return b""
                place.decoder = zlib_ng.decompressobj(self._bits)
            decoder, data = place.decoder, self._packed.read(place.taken, _INPUT_BYTES)
            block: bytes = decoder.decompress(data, most_bytes)
            left = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
            place.taken += len(data) - len(left)
            place.given += len(block)
            if block or not data:
                return block

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        kept = self._places[bisect.bisect(self._places, offset, key=lambda p: p.given) - 1]
        place = getattr(self._local, "place", None)
        if place is None or not kept.given <= place.given <= offset:
            place = self._local.place = kept.copy()
        while buffer:
            to_skip = offset - place.given
            try:
                block = self._advance(place, min(CHUNK_BYTES, to_skip or len(buffer)))
            except zlib_ng.error:  # type: ignore[misc]
                block = b""
            if not block:  # it decoded the first time
                raise SourceChanged
            if not to_skip:
                buffer[: len(block)] = block
                buffer, offset = buffer[len(block) :], offset + len(block)
