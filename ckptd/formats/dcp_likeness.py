"""Knowing a slice's zip by its likeness to one that was parsed.

Two zips of tensors with one shape and dtype differ only in the data, in a serialization id, and in
the CRCs of those two. So all other bytes are compared, which is far quicker than parsing them, and
the id is checked against its CRC. A zip that differs in any other way is parsed as usual.
"""

import struct
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from cachetools import LRUCache
from zlib_ng import zlib_ng

from ckptd.formats import zip_read
from ckptd.formats.chunks import Range
from ckptd.formats.dcp_metadata import Item
from ckptd.formats.description import Description, Storage, Tensor
from ckptd.formats.pickles.nodes import Call
from ckptd.formats.reader import Reader, Window

_ID = ".data/serialization_id"
_DENSE = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_MOST_FRAME_BYTES = 4096  # before the data, and after it
_MOST_SIZES, _MOST_OF_A_SIZE = 4096, 8
_CRC_IN_ENTRY = 16
_CRC = struct.Struct("<I").unpack_from
_FIELDS = attrgetter(*Tensor.__slots__)

Like = tuple[Tensor, Storage, list[Range]]  # with the other records, which are sound


@dataclass(slots=True)
class _Model:
    """A sound zip. Offsets within `tail` count from the end of the data."""

    tensor: Tensor  # a copy, since a layout renames the original
    storage: Storage
    head: bytes
    steady: list[tuple[int, bytes]]  # the parts of the tail that do not vary
    crc_at: int
    id_at: slice
    id_crc_at: int | None
    records: list[Range]  # in the zip, other than the pickle and the data


class Likenesses:
    """The zips that have been parsed in one save, by their size."""

    def __init__(self) -> None:
        self._models: LRUCache[int, list[_Model]] = LRUCache(_MOST_SIZES)

    def recognise(self, reader: Reader, item: Item) -> Like | None:
        if not (_is_slice(item) and (models := self._models.get(item.size_bytes))):
            return None
        start, size_bytes = item.offset, item.size_bytes
        is_small = size_bytes <= _MOST_FRAME_BYTES
        head = reader.read(start, size_bytes if is_small else max(len(m.head) for m in models))
        for model in models:
            if not head.startswith(model.head):
                continue
            end = len(model.head) + model.storage.size_bytes
            tail = head[end:] if is_small else reader.read(start + end, size_bytes - end)
            for at, part in model.steady:
                if not tail.startswith(part, at):
                    return None
            crc, id_crc_at = _CRC(tail, model.crc_at)[0], model.id_crc_at
            if id_crc_at and zlib_ng.crc32(tail[model.id_at]) != _CRC(tail, id_crc_at)[0]:
                return None
            storage = Storage(
                model.storage.key, model.storage.size_bytes, start + len(model.head), crc
            )
            storage.tensors = [_like(model.tensor, storage)]
            return storage.tensors[0], storage, model.records
        return None

    def learn(self, reader: Reader, item: Item, part: Description) -> Like | None:
        """Remember an item that has just been described, if it is one plain tensor and sound."""
        if not (_is_slice(item) and _is_plain(part)):
            return None
        models = self._models.setdefault(item.size_bytes, [])
        window = Window(reader, item.offset, item.size_bytes)
        if len(models) < _MOST_OF_A_SIZE and (model := _model(window, part)):
            models.append(model)
        return self.recognise(reader, item)


def _is_slice(item: Item) -> bool:
    return item.origin is not None and not item.is_transformed


def _like(tensor: Tensor, storage: Storage) -> Tensor:
    form = tensor.name, tensor.dtype, tensor.shape, tensor.strides
    return Tensor(*form, storage, tensor.offset_bytes, tensor.device)


def _is_plain(part: Description) -> bool:
    if type(part.root) is not Call or part.root.path not in _DENSE or len(part.tensors) != 1:
        return False
    (tensor,) = part.tensors
    if not tensor.storage or tensor.device != "cpu":
        return False
    return (
        _FIELDS(tensor) == _FIELDS(_like(tensor, tensor.storage))
        and part.checksummed
        and not part.findings
        and all(s.offset is not None and s.packed_bytes is None for s in part.storages)
    )


def _model(window: Window, part: Description) -> _Model | None:
    data, *others = part.storages
    start = data.offset or 0
    end = start + data.size_bytes
    if (
        data is not part.tensors[0].storage
        or max(start, window.size_bytes - end) > _MOST_FRAME_BYTES
    ):
        return None
    head, tail = window.read(0, start), window.read(end, window.size_bytes - end)
    directory = zip_read.read_directory(window)
    if directory is None:
        return None
    records, entry_at = directory[0], directory[1] - end
    sums, varying, id_at = {}, [], slice(0)
    for storage in others:
        at = storage.offset or 0
        held = head[at:] if at < start else tail[at - end :]
        if zlib_ng.crc32(held[: storage.size_bytes]) != storage.crc:
            return None
        if storage.key == _ID and at >= end:
            id_at = slice(at - end, at - end + storage.size_bytes)
            varying.append((id_at.start, id_at.stop))
    ends = {f"data/{data.key}": 0} | ({_ID: id_at.stop} if id_at.stop else {})
    for record in records:
        if (name := record.name.partition("/")[2]) in ends:
            sums[name] = entry_at + _CRC_IN_ENTRY
            varying.append((sums[name], sums[name] + 4))
            if tail.startswith(zip_read.DESCRIPTOR_MAGIC, ends[name]):  # torch reads no CRC there
                varying.append((ends[name] + 4, ends[name] + 8))
        entry_at += zip_read.CENTRAL.size + sum(struct.unpack_from("<3H", tail, entry_at + 28))
    if sums.keys() != ends.keys():
        return None
    gaps = pairwise([(0, 0), *sorted(varying), (len(tail), 0)])
    storage = Storage(data.key, data.size_bytes)
    return _Model(
        _like(part.tensors[0], storage),
        storage,
        head,
        [(at, tail[at:until]) for (_, at), (until, _) in gaps],
        sums[f"data/{data.key}"],
        id_at,
        sums.get(_ID),
        [(s.offset or 0, s.size_bytes) for s in others if s.size_bytes],
    )
