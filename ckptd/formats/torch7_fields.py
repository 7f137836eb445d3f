"""The primitive fields of a Lua Torch7 file, in its binary and its ASCII spelling."""

import re
import struct

from ckptd.formats import dtypes, limits
from ckptd.formats.description import Refusal, Storage, damage, truncated
from ckptd.formats.reader import Reader
from ckptd.types.manifest import CHUNK_BYTES

_BUFFER_BYTES = 64 << 10
_WORD = re.compile(rb"[ \r\n]*([^ \r\n]{1,400})")


class Binary:
    """Reads the fields of a binary file in turn. It owns the position, `at`."""

    def __init__(self, reader: Reader, long_bytes: int = 8) -> None:
        self.reader = reader
        self.long_bytes = long_bytes
        self.at = 0
        self._start, self._buffer = 0, b""

    def malformed(self, problem: str) -> Refusal:
        return damage(
            "malformed", f"The Torch7 file {problem}, near byte {self.at:,}.", offset=self.at
        )

    def require(self, size_bytes: int) -> None:
        if size_bytes < 0:
            raise self.malformed("has a negative length")
        if self.at + size_bytes > self.reader.size_bytes:
            raise truncated(
                self.reader.size_bytes, self.at + size_bytes, "within an object", exact=False
            )

    def peek(self, size_bytes: int) -> bytes:
        start = self.at - self._start
        if start + size_bytes > len(self._buffer):
            self._start, start = self.at, 0
            self._buffer = self.reader.read(self.at, max(size_bytes, _BUFFER_BYTES))
        return self._buffer[start : start + size_bytes]

    def raw(self, size_bytes: int) -> bytes:
        self.require(size_bytes)
        limits.enforce("The length of a string", size_bytes, limits.PICKLE_BYTES)
        data = self.peek(size_bytes)
        self.at += size_bytes
        return data

    def integer(self) -> int:
        return int.from_bytes(self.raw(4), "little", signed=True)

    def longs(self, count: int) -> tuple[int, ...]:
        return struct.unpack(
            f"<{count}{'q' if self.long_bytes == 8 else 'i'}", self.raw(count * self.long_bytes)
        )

    def double(self) -> float:
        return float(struct.unpack("<d", self.raw(8))[0])

    def string(self) -> bytes:
        return self.raw(self.integer())

    def spell(self, text: bytes) -> bytes:
        return struct.pack("<i", len(text)) + text

    def skip_array(self, storage: Storage, dtype: str) -> None:
        storage.offset = self.at
        self.require(storage.size_bytes)
        self.at += storage.size_bytes


class Ascii(Binary):
    """Reads the fields of an ASCII file.

    Numbers are decimal, and a newline follows each write that is not empty.
    """

    def _word(self) -> bytes:
        match = _WORD.match(ahead := self.peek(512))
        if match is None or match.end() == len(ahead) < 512:  # the newline after it is missing too
            self.require(len(ahead) + 1)
            raise self.malformed("has a gap where a number should be")
        self.at += match.end()
        self._end_line()
        return match[1]

    def _end_line(self) -> None:
        self.require(1)
        self.at += self.peek(1) == b"\n"

    def integer(self) -> int:
        word = self._word()
        if not re.fullmatch(rb"-?\d{1,19}", word):
            raise self.malformed("has something else where an integer should be")
        return int(word)

    def longs(self, count: int) -> tuple[int, ...]:
        return tuple(self.integer() for _ in range(count))

    def double(self) -> float:
        try:
            return float(self._word())
        except ValueError:
            raise self.malformed("has something else where a number should be") from None

    def string(self) -> bytes:
        if text := self.raw(self.integer()):
            self._end_line()
        return text

    def spell(self, text: bytes) -> bytes:
        return b"%d\n%s\n" % (len(text), text)

    def skip_array(self, storage: Storage, dtype: str) -> None:
        if not storage.size_bytes:
            return
        if dtypes.lookup(dtype).size_bytes == 1:  # bytes stay raw
            super().skip_array(storage, dtype)
        else:
            start = self.at
            while (
                found := (
                    block := self.reader.read(self.at, min(CHUNK_BYTES, 4096 + self.at - start))
                ).find(b"\n")
            ) < 0:
                self.require(len(block) + 1)
                self.at += len(block)
            self.at += found
            storage.offset, storage.packed_bytes, storage.text_dtype = start, self.at - start, dtype
        self._end_line()
