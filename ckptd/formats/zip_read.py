"""A zip's directory and records.

`zipfile` will not do here: it hides where a record's data lies, refuses torch's zips that have no
CRCs, guesses an offset when the end record is wrong, and does not say where a fault is.
"""

from __future__ import annotations

import bisect
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from zlib_ng import zlib_ng

from ckptd.formats import limits, object_reader
from ckptd.formats.description import Refusal, damage
from ckptd.formats.reader import Reader
from ckptd.types.manifest import CHUNK_BYTES

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR = struct.Struct("<4sIQI")
LOCAL_MAGIC, CENTRAL_MAGIC, DESCRIPTOR_MAGIC = b"PK\3\4", b"PK\1\2", b"PK\7\x08"
END_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\5\6", b"PK\6\6", b"PK\6\7"
OVERFLOW = 0xFFFF_FFFF
HAS_DESCRIPTOR = 0x0008  # a flag: the record's sizes and CRC follow its data

_LOCAL_BYTES, _CENTRAL_BYTES = LOCAL.size, CENTRAL.size
_ENTRY = struct.Struct("<8x2H4x3I4H2x2I")  # the fields of `CENTRAL` that matter
_LENGTHS = struct.Struct("<26x2H")  # in `LOCAL`, of the name and of the extra field
END_RECORDS_BYTES = END64.size + LOCATOR.size + END.size
_GROUP_BYTES = 3584  # with a header, within the 4 KiB that an object's reader fetches as one spot

_STORED, _DEFLATED = 0, 8
_ENCRYPTED_OR_PATCH = 0x0061
_IS_DIRECTORY = 0x10


class Undecodable(Exception):
    """Packed bytes do not decode to their stated size."""


@dataclass(slots=True)
class Record:
    """One member of a zip, as its directory lists it."""

    name: str
    crc: int
    size_bytes: int
    packed_bytes: int
    method: int
    flags: int
    header_offset: int
    offset: int = 0  # of the data; set by `locate`
    is_cut: bool = False  # the file ends in it, so its size and CRC are unknown

    @property
    def deflated_bytes(self) -> int | None:
        return self.packed_bytes if self.method == _DEFLATED else None


def decode_name(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _malformed(problem: str, offset: int) -> Refusal:
    return damage("malformed", f"The zip {problem} (at byte {offset:,}).", offset=offset)


def read_directory(reader: Reader) -> tuple[list[Record], int] | None:
    """The records and the directory's offset, or None if the zip has no end record of its own."""
    place = _find_directory(reader)
    if place is None:
        return None
    start, size_bytes, count = place
    limits.enforce("The zip directory's size in bytes", size_bytes, limits.ZIP_DIRECTORY_BYTES)
    data = reader.read(start, size_bytes)
    records, at = [], 0
    for _ in range(len(data)):  # Python 3.11 would not speed up a `while` in one long call
        if at >= len(data):
            break
        if not data.startswith(CENTRAL_MAGIC, at) or at + _CENTRAL_BYTES > len(data):
            raise _malformed("directory has a damaged entry", start + at)
        (flags, method, crc, packed, size, name_bytes, extra_bytes, comment_bytes, disk,
         attributes, header) = _ENTRY.unpack_from(data, at)  # fmt: skip
        extra_at = at + _CENTRAL_BYTES + name_bytes
        if OVERFLOW in (size, packed, header):
            extra = data[extra_at : extra_at + extra_bytes]
            size, packed, header = _widen([size, packed, header], extra, start + at)
        if disk > 1:
            raise _malformed("directory puts a record on another disk", start + at)
        name = decode_name(data[at + _CENTRAL_BYTES : extra_at])
        if attributes & _IS_DIRECTORY and size:  # torch would read none of it, and say nothing
            raise _malformed(f"directory calls record '{name}' a folder", start + at)
        records.append(Record(name, crc, size, packed, method, flags, header))
        at = extra_at + extra_bytes + comment_bytes
    if at != len(data) or len(records) != count:
        raise _malformed(f"directory has {len(records):,} entries instead of {count:,}", start)
    return records, start


def _find_directory(reader: Reader) -> tuple[int, int, int] | None:
    for longest_comment in (0, 0xFFFF):  # torch writes none, and --max-read-rate counts each byte
        tail_start = max(0, reader.size_bytes - longest_comment - END_RECORDS_BYTES)
        tail = reader.read(tail_start, reader.size_bytes)
        if tail[-END.size :].startswith(END_MAGIC):
            break
    at = tail.rfind(END_MAGIC, 0, max(0, len(tail) - END.size + 4))
    if at < 0:
        return None
    _, disk, first_disk, here, count, size_bytes, start, comment_bytes = END.unpack_from(tail, at)
    if at + END.size + comment_bytes > len(tail):
        return None
    wide_at = at - LOCATOR.size - END64.size
    if wide_at >= 0 and tail.startswith(LOCATOR_MAGIC, at - LOCATOR.size):
        wide = END64.unpack_from(tail, wide_at)
        _, _, pointer, disks = LOCATOR.unpack_from(tail, at - LOCATOR.size)
        if wide[0] != END64_MAGIC or pointer != tail_start + wide_at or disks != 1:
            return None
        disk, first_disk, here, count, size_bytes, start = wide[4:]
        at = wide_at
    # An end record that does not close the directory is damaged, or belongs to a zip stored inside.
    if start + size_bytes != tail_start + at or here != count or disk != first_disk or disk > 1:
        return None
    return start, size_bytes, count


def _widen(values: list[int], extra: bytes, entry_offset: int) -> list[int]:
    """Replace overflowed 32-bit fields with their values from the zip64 extra field."""
    wanted = values.count(OVERFLOW)
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == 1 and min(length, len(extra) - 4) >= 8 * wanted:
            wide = iter(struct.unpack_from(f"<{wanted}Q", extra, 4))
            return [next(wide) if value == OVERFLOW else value for value in values]
        extra = extra[4 + length :]
    raise _malformed("directory has an entry that lacks its 64-bit sizes", entry_offset)


def locate(
    reader: Reader, records: list[Record], directory_offset: int
) -> Iterator[tuple[Record, Refusal]]:
    """Find where each record's data starts. Yields those that are damaged or overlap another."""
    at, records = 0, sorted(records, key=attrgetter("header_offset"))
    names = [encode_name(record.name) for record in records]
    starts = [record.header_offset for record in records]
    ends = [start + _LOCAL_BYTES + len(name) for start, name in zip(starts, names, strict=True)]
    for record, name, header in zip(records, names, _read_each(reader, starts, ends), strict=True):
        where = record.header_offset
        if not header.startswith(LOCAL_MAGIC) or header[_LOCAL_BYTES:] != name or not name:
            yield record, _malformed(f"header of record '{record.name}' is damaged", where)
            continue
        name_bytes, extra_bytes = _LENGTHS.unpack_from(header)
        record.offset = where + _LOCAL_BYTES + name_bytes + extra_bytes
        plain = record.method == _STORED and record.packed_bytes == record.size_bytes
        if where < at or record.offset + record.packed_bytes > directory_offset:
            yield record, _malformed(f"record '{record.name}' overlaps its neighbour", where)
        elif record.flags & _ENCRYPTED_OR_PATCH or not (plain or record.method == _DEFLATED):
            yield (
                record,
                _malformed(f"record '{record.name}' is packed in a way torch cannot read", where),
            )
        else:
            at = record.offset + record.packed_bytes


def _read_each(reader: Reader, starts: list[int], ends: list[int]) -> Iterator[bytes]:
    """Yield the bytes of spans, given by rising start. Close ones share a read."""
    groups, first = [], 0
    while first < len(starts):
        last = bisect.bisect(starts, starts[first] + _GROUP_BYTES, first)
        groups.append(slice(first, last))
        first = last
    reads = [(starts[group.start], max(ends[group]) - starts[group.start]) for group in groups]
    object_reader.expect(reader, reads)
    for group, (offset, size_bytes) in zip(groups, reads, strict=True):
        data = reader.read(offset, size_bytes)
        for start, end in zip(starts[group], ends[group], strict=True):
            yield data[start - offset : end - offset]


def read_record(reader: Reader, record: Record) -> bytes:
    if record.deflated_bytes is None:
        return reader.read(record.offset, record.size_bytes)
    try:
        return b"".join(inflate(reader, record.offset, record.packed_bytes, record.size_bytes))
    except Undecodable:
        raise _malformed(f"record '{record.name}' does not inflate", record.offset) from None


def inflate(reader: Reader, offset: int, packed_bytes: int, size_bytes: int) -> Iterator[bytes]:
    """Yield a compressed record in whole chunks, never holding more than one."""
    stream, end = zlib_ng.decompressobj(-15), offset + packed_bytes
    pending = b""
    for done in range(0, size_bytes, CHUNK_BYTES):
        block, wanted = b"", min(CHUNK_BYTES, size_bytes - done)
        while len(block) < wanted:
            if not pending:
                pending = reader.read(offset, min(CHUNK_BYTES, end - offset))
                offset += len(pending)
            starved = not pending
            try:
                more = stream.decompress(pending, wanted - len(block))
            except zlib_ng.error:  # type: ignore[misc]  # its stub is wrong
                raise Undecodable from None
            if not more and (starved or stream.eof):
                raise Undecodable
            block, pending = block + more, stream.unconsumed_tail
        yield block
