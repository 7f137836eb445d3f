"""The stream that `torch.save` wrote before 1.6: five pickles, then each storage's bytes."""

import pickle
import struct

from ckptd.formats import dtypes
from ckptd.formats.description import Copy, Description, Plan, Refusal, damage, truncated
from ckptd.formats.pickles import retag
from ckptd.formats.pickles.nodes import Pickle
from ckptd.formats.pickles.saved import PickleStream, SavedObject, interpret
from ckptd.formats.pickles.tensors import View
from ckptd.formats.reader import Reader

_MAGIC = 0x1950A86A20F9469CFC6C
_PROTOCOL = 1001
MAGICS = tuple({pickle.dumps(_MAGIC, protocol) for protocol in range(6)})


def matches(head: bytes) -> bool:
    return head.startswith(MAGICS)


def describe(reader: Reader, file_name: str) -> Description:
    stream = PickleStream(reader)
    stream.next()
    protocol = stream.next()
    if type(protocol.root) is not int or protocol.root != _PROTOCOL:
        message = f"The second pickle is not torch's protocol number, {_PROTOCOL}."
        raise damage("malformed", message, offset=protocol.start)
    stream.next()  # system information, which is often wrong and which no loader reads
    content = stream.next()
    saved = interpret(content, legacy=True)
    keys = stream.next()
    views = _in_file_order(keys, saved)

    def plan() -> Plan:
        before, after = keys.data[: content.start], keys.data[content.end : keys.end]
        return [before, retag.to_cpu(content), after, Copy(keys.end, reader.size_bytes - keys.end)]

    storages = [view.storage for view in views]
    description = Description(saved.tensors, storages, plan, saved.notes, saved.step, saved.root)
    if refusal := _place(reader, views, keys.end):
        refusal.remains = lambda: description
        raise refusal
    return description


def _in_file_order(keys: Pickle, saved: SavedObject) -> list[View]:
    listed = keys.root if type(keys.root) is list else [None]
    names = [
        str(k) if isinstance(k, str) or (type(k) is int and k < 1 << 64) else "" for k in listed
    ]
    if len(set(names)) < len(names) or not set(names) <= saved.storages.keys():
        message = "The list of storages does not match those that the saved object uses."
        raise damage("malformed", message, offset=keys.start)
    for key in saved.storages.keys() - names:
        storage = saved.storages[key].storage
        message = f"The file holds no data for {storage.label}."
        raise damage("missing_data", message, offset=keys.start, tensor=storage.tensor_name)
    return [saved.storages[name] for name in names]


def _place(reader: Reader, views: list[View], at: int) -> Refusal | None:
    """Give each storage its offset, and return the first fault, if there is one.

    Each storage is its number of elements, as 8 bytes, followed by the elements.
    """
    due = at + sum(8 + view.size_bytes for view in views)
    first_fault = None
    for view in views:
        storage = view.storage
        expected = storage.size_bytes // dtypes.lookup(view.dtype).size_bytes
        header, fault = reader.read(at, 8), None
        if len(header) == 8 and (count := struct.unpack("<q", header)[0]) != expected:
            message = (
                f"The data of {storage.label} is labelled as {count:,} elements at byte {at:,}, "
                f"but the pickle says {expected:,}."
            )
            code = "malformed" if count else "missing_data"
            fault = damage(code, message, offset=at, tensor=storage.tensor_name)
        else:
            storage.offset = at + 8
        at += 8 + storage.size_bytes
        if at > reader.size_bytes and not (fault or first_fault):
            where = f"in {storage.label}"
            fault = truncated(reader.size_bytes, due, where, exact=True, tensor=storage.tensor_name)
        first_fault = first_fault or fault
    return first_fault
