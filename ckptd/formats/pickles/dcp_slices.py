"""The sixty opcodes with which DCP's metadata records a slice, run as two.

A large job has millions of slices. So a slice's place becomes a row in some columns, and its
shapes and names are shared with every slice that spells them alike. The stack and the memo get as
many entries as the opcodes would give them. Whatever is spelt otherwise is left to the machine.
"""

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptd.formats.pickles.nodes import Global, Pickle
from ckptd.formats.pickles.tensors import as_counts

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """A `ChunkStorageMetadata`: the part of a tensor that one slice covers."""

    origin: Shape
    sizes: Shape


class Row(int):
    """Stands for a `MetadataIndex` and for its `_StorageInfo`."""

    __slots__ = ()


@dataclass
class Columns:
    """Where each item lies."""

    keys: list[str] = field(default_factory=list)
    origins: list[Shape | None] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    offsets: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("Q"))
    transformed: bytearray = field(default_factory=bytearray)


_GET = rb"(?:h.|j....)"
_NUMBER = (
    rb"(?:[KMJ]|\x8a[\x05\x06])"
    rb"((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f]|(?<=\x06).....[\0-\x7f])"
)
_INT = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f])"
_COUNTS = rb"(?:%b%b\x86\x94|%b\x85\x94|%b{3}\x87\x94|\(%b{4,16}+t\x94|\))" % ((_INT,) * 5)
_PARTS = {
    b"NEW": rb"\)\x81\x94\}\x94\(",
    b"SIZE": rb"(%b(?:%b\x85\x94R\x94)?)" % (_GET, _COUNTS),
    b"TEXT": rb"(%b|\x8c.[^\x94]{0,255}+\x94)" % _GET,
    b"NUMBER": _NUMBER,
    b"INT": _INT,
    b"GET": _GET,
    b" ": b"",
}
_MODULE = "torch.distributed.checkpoint"
_CREDIT_BYTES = 64  # with each record, for the few that a frame cuts and the machine has to run
_LEARNING_BYTES = 100_000  # not memory, but it bounds the time that goes into compiling
_MOST_KNOWN = 1 << 19


class _Form:
    """One kind of record. Each `@` recalls a class or the name of a field from the memo.

    A pickle recalls those alike each time, so they are looked up once, and then matched as bytes.
    """

    def __init__(self, spelling: bytes, *names: str) -> None:
        for part, pattern in _PARTS.items():
            spelling = spelling.replace(part, pattern)
        self._spelling, self._names = spelling, names

    @cached_property
    def _any(self) -> re.Pattern[bytes]:
        return self._filled(b"(?P<n%d>%b)" % (n, _GET) for n in range(len(self._names)))

    def _filled(self, holes: Iterable[bytes]) -> re.Pattern[bytes]:
        return re.compile(self._spelling.replace(b"@", b"%b") % tuple(holes), re.DOTALL)

    def learn(self, data: bytes, at: int, memo: list[Any]) -> re.Pattern[bytes] | None:
        """Return the pattern of the record that starts here, if it is of this kind."""
        if not (match := self._any.match(data, at)):
            return None
        gets = match.groupdict().values()
        for get, name in zip(gets, self._names, strict=True):
            node = _recalled(get, memo)
            if not (type(node) is Global and node.path == name if "." in name else node == name):
                return None
        return self._filled(map(re.escape, gets))


_CHUNK = _Form(
    rb"@ NEW @ SIZE @ SIZE ub", f"{_MODULE}.metadata.ChunkStorageMetadata", "offsets", "sizes"
)
_INDEX_AND_PLACE = rb"@ NEW @ TEXT @ (?:INT|N) @ SIZE ub @ NEW @ TEXT @ NUMBER @ NUMBER"
_FIELDS = (
    *(f"{_MODULE}.metadata.MetadataIndex", "fqn", "index", "offset"),
    *(f"{_MODULE}.filesystem._StorageInfo", "relative_path", "offset", "length"),
)
_PLAIN = _Form(_INDEX_AND_PLACE + rb"ub", *_FIELDS)
_TRANSFORMED = _Form(_INDEX_AND_PLACE + rb"@ \]\x94 GET aub", *_FIELDS, "transform_descriptors")


def _recalled(get: bytes, memo: list[Any]) -> Any:
    index = int.from_bytes(get[1:], "little")
    return memo[index] if index < len(memo) else None


class _Unusual(Exception):
    pass


class _Known(dict[bytes, tuple[Any, tuple[Any, ...]]]):
    """For each spelling of a text or a size: its value, and what it adds to the memo."""

    def __init__(self, memo: list[Any], *, of_texts: bool) -> None:
        self._memo, self._of_texts = memo, of_texts  # a bound method would keep the memo alive

    def __missing__(self, spelling: bytes) -> tuple[Any, tuple[Any, ...]]:
        if len(self) > _MOST_KNOWN:
            self.clear()
        found = self[spelling] = (self._text if self._of_texts else self._size)(spelling)
        return found

    def _text(self, spelling: bytes) -> tuple[str, tuple[Any, ...]]:
        if spelling[0] in b"hj":
            if isinstance(text := _recalled(spelling, self._memo), str):
                return str(text), ()
        elif spelling[1] == len(spelling) - 3:
            text = spelling[2:-1].decode("utf-8", "surrogatepass")
            return text, (text,)
        raise _Unusual

    def _size(self, spelling: bytes) -> tuple[Shape, tuple[Any, ...]]:
        end = 2 if spelling.startswith(b"h") else 5
        node = _recalled(spelling[:end], self._memo)
        if len(spelling) == end:
            if (size := as_counts(node)) is not None:
                return size, ()
        elif type(node) is Global and node.path == "torch.Size":
            numbers = re.findall(_NUMBER, spelling[end:-4], re.DOTALL)
            size = tuple(int.from_bytes(number, "little") for number in numbers)
            return size, (size, None, size) if size else (None, size)
        raise _Unusual


class Slices:
    """A shortcut for the machine. It serves one pickle, whose memo entries must not be replaced."""

    def __init__(self) -> None:
        self.columns = Columns()
        self._patterns: dict[_Form, re.Pattern[bytes]] = {}
        self._chunks: dict[bytes, tuple[Chunk, tuple[Any, ...]]] = {}
        self._known: tuple[_Known, _Known] | None = None

    def __call__(
        self, out: Pickle, memo: list[Any], stack: list[Any], at: int, room_bytes: int
    ) -> tuple[int, int]:
        """Take as many records as follow one another. Returns where to go on, and the room."""
        data, before = out.data, len(stack)
        if not data.startswith(b")\x81", at + (2 if data[at] == ord("h") else 5)):
            return at, room_bytes
        self._known = self._known or (_Known(memo, of_texts=True), _Known(memo, of_texts=False))
        for form in (_CHUNK, _PLAIN, _TRANSFORMED):
            pattern = self._patterns.get(form)
            if not (pattern and pattern.match(data, at)):
                if not (pattern := form.learn(data, at, memo)):
                    continue
                self._patterns[form], room_bytes = pattern, room_bytes - _LEARNING_BYTES
            if form is _CHUNK:
                at = self._take_chunks(pattern, data, at, memo, stack)
            else:
                at = self._take_items(pattern, data, at, memo, stack, form is _TRANSFORMED)
            break
        return at, room_bytes + _CREDIT_BYTES * (len(stack) - before)

    def _take_chunks(
        self, pattern: re.Pattern[bytes], data: bytes, at: int, memo: list[Any], stack: list[Any]
    ) -> int:
        assert self._known
        chunks, sizes = self._chunks, self._known[1]
        if len(chunks) > _MOST_KNOWN:
            chunks.clear()
        while match := pattern.match(data, at):
            if not (found := chunks.get(match[0])):
                try:
                    (origin, first), (shape, second) = sizes[match[1]], sizes[match[2]]
                except _Unusual:
                    break
                chunk = Chunk(origin, shape)
                found = chunks[match[0]] = chunk, (chunk, None, *first, *second)
            stack.append(found[0])
            memo += found[1]
            at = match.end()
        return at

    def _take_items(
        self,
        pattern: re.Pattern[bytes],
        data: bytes,
        at: int,
        memo: list[Any],
        stack: list[Any],
        is_transformed: bool,
    ) -> int:
        assert self._known
        (texts, sizes), columns, number = self._known, self.columns, int.from_bytes
        last = (None,) * is_transformed
        while match := pattern.match(data, at):
            key_as, origin_as, file_as, offset, size = match.groups()
            try:
                key, of_key = texts[key_as]
                origin, of_origin = sizes[origin_as]
                file, of_file = texts[file_as]
            except (_Unusual, UnicodeDecodeError):
                break
            row = Row(len(columns.keys))
            columns.keys.append(key)
            columns.origins.append(origin)
            columns.files.append(file)
            columns.offsets.append(number(offset, "little"))
            columns.sizes.append(number(size, "little"))
            columns.transformed.append(is_transformed)
            stack += (row, row)
            memo += [row, None, *of_key, *of_origin, row, None, *of_file, *last]
            at = match.end()
        return at
