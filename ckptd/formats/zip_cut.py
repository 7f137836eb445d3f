"""Explaining a torch zip that has no directory, and finding its records all the same.

torch's local headers carry no sizes, but the pickle comes first and gives the size of every
storage. That is enough to follow the records to the place where the file stops.
"""

import struct
from collections.abc import Iterator

from ckptd.formats import zip_read as z
from ckptd.formats.description import Refusal, Storage, damage, truncated
from ckptd.formats.pickles.saved import PickleStream, interpret
from ckptd.formats.reader import Reader
from ckptd.types.manifest import CHUNK_BYTES

_SMALL_RECORD_BYTES = 256


def explain(reader: Reader) -> Refusal:
    size = reader.size_bytes
    unwritten: dict[str, Storage] = {}
    at = directory_bytes = 0
    current: Storage | None = None

    while len(header := reader.read(at, z.LOCAL.size)) == z.LOCAL.size:
        magic, *_, packed, _, name_bytes, extra_bytes = z.LOCAL.unpack(header)
        if magic != z.LOCAL_MAGIC:
            break
        name = z.decode_name(reader.read(at + z.LOCAL.size, name_bytes)).partition("/")[2]
        directory_bytes += z.CENTRAL.size + name_bytes
        at += z.LOCAL.size + name_bytes + extra_bytes
        current = unwritten.pop(name, None)
        if 0 < packed < z.OVERFLOW:  # another writer's zip, which does state its sizes
            at += packed
        elif current:
            at += current.size_bytes
        elif name == "data.pkl" and at < size:
            try:
                pickle = PickleStream(reader, at).next()
                storages = interpret(pickle, legacy=False, base=at).storages
            except Refusal as refusal:
                if refusal.finding.code in ("truncated", "unsafe_pickle"):
                    return refusal
                break
            unwritten = {f"data/{key}": view.storage for key, view in storages.items()}
            at += pickle.end
        elif (end := reader.read(at, _SMALL_RECORD_BYTES).find(z.DESCRIPTOR_MAGIC)) >= 0:
            at += end
        if at > size:
            break
        current = None
        if reader.read(at, 4) == z.DESCRIPTOR_MAGIC:
            at += 16 if reader.read(at + 16, 2) == b"PK" else 24

    ending = directory_bytes + z.END_RECORDS_BYTES
    due = at + sum(storage.size_bytes for storage in unwritten.values()) + ending
    if due > size:
        current = current or next(iter(unwritten.values()), None)
        where = "before its zip directory is complete"
        if current:
            where = f"{'in' if at > size else 'before'} {current.label}"
        tensor = current.tensor_name if current else None
        return truncated(size, due, where, exact=False, tensor=tensor)
    if reader.read(size - z.END_RECORDS_BYTES, z.END_RECORDS_BYTES).count(b"PK") >= 2:
        message = "The zip's end record is damaged, or does not fit the records before it."
        return damage("malformed", message, offset=size - z.END_RECORDS_BYTES)
    message = (
        f"The zip has no directory at its end: of its {size:,} bytes, "
        f"the first {at:,} are whole records."
    )
    return damage("truncated", message, offset=at)


def recover(reader: Reader) -> list[z.Record]:
    """Search the bytes for records. Each ends at a descriptor that states how long it was."""
    records: list[z.Record] = []
    at, top = 0, ""
    while (start := next(_find(reader, z.LOCAL_MAGIC, at), None)) is not None:
        if len(header := reader.read(start, z.LOCAL.size)) < z.LOCAL.size:
            break
        _, _, flags, method, _, _, crc, packed, size, name_bytes, extra_bytes = z.LOCAL.unpack(
            header
        )
        name = z.decode_name(reader.read(start + z.LOCAL.size, name_bytes))
        at = offset = start + z.LOCAL.size + name_bytes + extra_bytes
        top = top or name.partition("/")[0] + "/"
        if not name.startswith(top):
            at = start + 1
            continue
        if records and records[-1].is_cut:  # damage took its end, not the end of the file
            records.pop()
        end = offset + packed if offset + packed <= reader.size_bytes else None
        if flags & z.HAS_DESCRIPTOR:
            descriptors = _find(reader, z.DESCRIPTOR_MAGIC, offset)
            end = next((p for p in descriptors if _closes(reader, p, offset)), None)
            if end is not None:
                crc, _, size = struct.unpack("<3I", reader.read(end + 4, 12))
        packed = max(0, (reader.size_bytes if end is None else end) - offset)
        size = size if method else packed
        records.append(z.Record(name, crc, size, packed, method, flags, start, offset, end is None))
        at = offset if end is None else end
    return records


def _closes(reader: Reader, descriptor: int, offset: int) -> bool:
    fields = reader.read(descriptor + 8, 8)
    return len(fields) == 8 and fields[:4] == struct.pack("<I", (descriptor - offset) & z.OVERFLOW)


def _find(reader: Reader, magic: bytes, at: int) -> Iterator[int]:
    step = 4096
    while len(block := reader.read(at, step + len(magic) - 1)) >= len(magic):
        found = -1
        while (found := block.find(magic, found + 1)) >= 0:
            yield at + found
        at, step = at + step, min(4 * step, CHUNK_BYTES)
