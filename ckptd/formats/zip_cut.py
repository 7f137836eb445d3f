"""Explaining a torch zip that has no directory.

torch's local headers carry no sizes, but the pickle comes first and gives the size of every
storage. That is enough to follow the records to the place where the file stops.
"""

from ckptd.formats import zip_read as z
from ckptd.formats.description import Refusal, Storage, damage, truncated
from ckptd.formats.pickles.saved import PickleStream, interpret
from ckptd.formats.reader import Reader

_ENDING_BYTES = z.END64.size + z.LOCATOR.size + z.END.size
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
            unwritten = {f"data/{key}": storage for key, storage in storages.items()}
            at += pickle.end
        elif (end := reader.read(at, _SMALL_RECORD_BYTES).find(z.DESCRIPTOR_MAGIC)) >= 0:
            at += end
        if at > size:
            break
        current = None
        if reader.read(at, 4) == z.DESCRIPTOR_MAGIC:
            at += 16 if reader.read(at + 16, 2) == b"PK" else 24

    ending = directory_bytes + _ENDING_BYTES
    due = at + sum(storage.size_bytes for storage in unwritten.values()) + ending
    if due > size:
        current = current or next(iter(unwritten.values()), None)
        where = "before its zip directory is complete"
        if current:
            where = f"{'in' if at > size else 'before'} {current.label}"
        tensor = current.tensor_name if current else None
        return truncated(size, due, where, exact=False, tensor=tensor)
    if reader.read(size - _ENDING_BYTES, _ENDING_BYTES).count(b"PK") >= 2:
        message = "The zip's end record is damaged, or does not fit the records before it."
        return damage("malformed", message, offset=size - _ENDING_BYTES)
    message = (
        f"The zip has no directory at its end: of its {size:,} bytes, "
        f"the first {at:,} are whole records."
    )
    return damage("truncated", message, offset=at)
