"""Laying out a zip byte for byte as torch's own writer does.

`torch.load` can predict where each storage lies instead of looking it up, so the padding, the
data descriptors and the zip64 rules here have to be torch's.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from ckptd.formats import zip_read as z
from ckptd.formats.description import Plan, plan_bytes

_UTF8_NAME = 0x0800


class NewRecord(NamedTuple):
    """One record of a zip that is to be written."""

    name: str
    crc: int
    content: Plan


class Layout:
    """Makes the bytes around each record's data, and then the directory.

    A record's CRC is needed only after its data.
    """

    def __init__(self, alignment: int = 64) -> None:
        self._alignment = alignment
        self._directory: list[bytes] = []
        self._at = 0

    def header(self, name: str, size: int) -> bytes:
        raw_name, at = z.encode_name(name), self._at
        extra = _zip64_extra(size, 0, at)
        padding = -(at + z.LOCAL.size + len(raw_name) + len(extra) + 4) % self._alignment
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        fields = (0, _flags(size), 0, 0, 0, 0, 0, 0, len(raw_name), len(extra))
        return z.LOCAL.pack(z.LOCAL_MAGIC, *fields) + raw_name + extra

    def trailer(self, name: str, size: int, crc: int) -> bytes:
        raw_name, at = z.encode_name(name), self._at
        extra = _zip64_extra(size, size, at)
        layout = "<4sIQQ" if extra else "<4sIII"
        descriptor = struct.pack(layout, z.DESCRIPTOR_MAGIC, crc, size, size) if size else b""
        narrow = min(size, z.OVERFLOW)
        fields = (crc, narrow, narrow, len(raw_name), len(extra), 0, 0, 0, 0, min(at, z.OVERFLOW))
        entry = z.CENTRAL.pack(z.CENTRAL_MAGIC, 0, 0, _flags(size), 0, 0, 0, *fields)
        self._directory.append(entry + raw_name + extra)
        self._at += len(self.header(name, size)) + size + len(descriptor)
        return descriptor

    def ending(self) -> bytes:
        return _ending(self._directory, self._at)


def lay_out(records: Iterable[NewRecord], alignment: int) -> Plan:
    layout, plan = Layout(alignment), Plan()
    for name, crc, content in records:
        size = plan_bytes(content)
        plan += [layout.header(name, size), *content, layout.trailer(name, size, crc)]
    return [*plan, layout.ending()]


def places(records: Iterable[tuple[str, int]], alignment: int) -> tuple[list[int], int]:
    """Where `Layout` puts the data of records with these ASCII names and sizes, and its size."""
    starts, at, directory_bytes = [], 0, len(_ending([], 0))
    for name, size in records:
        extra_bytes = len(_zip64_extra(size, 0, at)) if max(size, at) >= z.OVERFLOW else 0
        start = at + z.LOCAL.size + len(name) + extra_bytes + 4
        starts.append(start := start + -start % alignment)
        at = start + size + (0 if not size else 24 if extra_bytes else 16)
        directory_bytes += z.CENTRAL.size + len(name) + extra_bytes
    return starts, at + directory_bytes


def _flags(size: int) -> int:
    return _UTF8_NAME | (z.HAS_DESCRIPTOR if size else 0)


def _zip64_extra(size: int, packed: int, at: int) -> bytes:
    """Return the extra field for the sizes and the offset that need 64 bits, if any do."""
    values = [size, packed] if size >= z.OVERFLOW else []
    if at >= z.OVERFLOW:
        values.append(at)
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _ending(entries: list[bytes], at: int) -> bytes:
    directory, count = b"".join(entries), len(entries)
    size, few = len(directory), min(count, 0xFFFF)
    return (
        directory
        + z.END64.pack(z.END64_MAGIC, z.END64.size - 12, 0x031E, 45, 0, 0, count, count, size, at)
        + z.LOCATOR.pack(z.LOCATOR_MAGIC, 0, at + size, 1)
        + z.END.pack(z.END_MAGIC, 0, 0, few, few, min(size, z.OVERFLOW), min(at, z.OVERFLOW), 0)
    )
