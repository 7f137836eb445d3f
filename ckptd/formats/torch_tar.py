"""The tar that torch 0.1 wrote: the object in `pickle`, and its `tensors` and `storages` apart."""

from __future__ import annotations

import re
import struct
import tarfile
from typing import Any, NamedTuple

from ckptd.formats import dtypes, limits
from ckptd.formats.description import (
    Copy,
    Description,
    Plan,
    Refusal,
    Storage,
    Tensor,
    damage,
    plan_bytes,
    truncated,
)
from ckptd.formats.pickles import retag
from ckptd.formats.pickles.nodes import Pickle, class_of
from ckptd.formats.pickles.saved import PickleStream, storage_dtype, summarise
from ckptd.formats.pickles.tensors import TensorReader, View, as_counts, device_name, is_count
from ckptd.formats.reader import Reader, Window

MAGICS = (b"././@PaxHeader", b"sys_info\0")
_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_FIRST = re.compile(
    rb"(sys_info|pickle|tensors|storages)\0.{240,249}ustar|sys_info\0{9}", re.DOTALL
)
_BLOCK = tarfile.BLOCKSIZE
_SMALL_PICKLE_BYTES = 256


class _Member(NamedTuple):
    offset: int
    size_bytes: int


def matches(head: bytes) -> bool:
    """Recognise the tar by its first member's name, which may follow a PAX header."""
    if head.startswith(MAGICS[0]):
        return len(head) < 2 * _BLOCK + 300 or _FIRST.match(head, 2 * _BLOCK) is not None
    return _FIRST.match(head) is not None


def describe(reader: Reader, file_name: str) -> Description:
    members, due = _list_members(reader)
    for name in _MEMBERS[1:]:
        if name not in members:
            if due > reader.size_bytes:
                raise truncated(
                    reader.size_bytes, due, f"before its '{name}' member is there", exact=False
                )
            raise damage("missing_data", f"The tar has no '{name}' member.")

    cursors = {name: _Cursor(reader, name, members[name]) for name in _MEMBERS[1:]}
    content = cursors["pickle"].pickle()
    headers = _read_tensor_headers(cursors["tensors"])
    views: dict[int, View] = {}
    cut: Refusal | None = None
    try:
        _read_storages(cursors["storages"], views)
    except Refusal as refusal:
        if refusal.finding.code != "truncated":
            raise
        cut = refusal
    base = members["pickle"].offset
    _bind(content, headers, views, base, is_cut=cut is not None)
    saved = summarise(content, {}, base)
    storages = list(dict.fromkeys(view.storage for view in views.values()))

    def plan() -> Plan:
        parts: dict[str, Plan] = {
            name: [Copy(*members[name])] for name in _MEMBERS[:1] if name in members
        }
        return _lay_out({**parts, **{name: cursor.plan() for name, cursor in cursors.items()}})

    description = Description(saved.tensors, storages, plan, saved.notes, saved.step, saved.root)
    if cut or due > reader.size_bytes:
        cut = _explain_cut(reader.size_bytes, storages, members["storages"], due)
        cut.remains = lambda: description
        raise cut
    return description


def _explain_cut(size: int, storages: list[Storage], member: _Member, due: int) -> Refusal:
    for storage in storages:
        if (lacking := (storage.offset or 0) + storage.size_bytes - size) > 0:
            where = (
                f"in storage {storage.key} ({storage.label}), {lacking:,} bytes short of its end"
            )
            return truncated(size, due, where, exact=True, tensor=storage.tensor_name)
    where = "between two storages" if sum(member) > size else "before the tar's end marker"
    return truncated(size, due, where, exact=True)


def _list_members(reader: Reader) -> tuple[dict[str, _Member], int]:
    """Return the members, and the size that the tar should have. `tarfile` hides a cut."""
    members: dict[str, _Member] = {}
    at, true_size = 0, None
    while len(block := reader.read(at, _BLOCK)) == _BLOCK and any(block):
        try:
            info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError as error:
            raise damage(
                "malformed", f"The tar's header at byte {at:,} is damaged: {error}.", offset=at
            ) from None
        size, true_size = max(0, true_size or info.size), None
        if info.type == tarfile.XHDTYPE:
            stated = re.search(rb"\d+ size=(\d{1,18})\n", reader.read(at + _BLOCK, min(size, 4096)))
            true_size = int(stated[1]) if stated else None
        elif info.isreg():
            members[info.name] = _Member(at + _BLOCK, size)
        at += _BLOCK + size + -size % _BLOCK
    return members, _padded(at)


def _padded(end: int) -> int:
    return end + 2 * _BLOCK + -(end + 2 * _BLOCK) % tarfile.RECORDSIZE


class _Cursor:
    """Reads a member's pickles and raw fields in turn, and remembers them for the mirror."""

    def __init__(self, reader: Reader, name: str, member: _Member) -> None:
        self._reader = reader
        self._name = name
        self.at, self._end = member.offset, sum(member)
        self._segments: list[Pickle | Copy] = []

    def malformed(self, problem: str) -> Refusal:
        return damage(
            "malformed",
            f"The tar's '{self._name}' member {problem}, near byte {self.at:,}.",
            offset=self.at,
        )

    def pickle(self) -> Pickle:
        visible = Window(self._reader, 0, min(self._end, self._reader.size_bytes))
        try:
            pickle = PickleStream(visible, self.at, _SMALL_PICKLE_BYTES).next()
        except Refusal as refusal:
            if refusal.finding.code == "truncated" and self._end <= self._reader.size_bytes:
                raise self.malformed("ends within a pickle") from None
            raise
        self.at += pickle.end
        self._segments.append(pickle)
        return pickle

    def count(self) -> int:
        if not is_count(count := self.pickle().root):
            raise self.malformed("does not start with a count")
        limits.enforce("The number of tensors", count, limits.TENSORS)
        return int(count)

    def triple(self) -> tuple[int, Any, Any]:
        value = self.pickle().root
        if not (type(value) is tuple and len(value) == 3 and is_count(value[0])):
            raise self.malformed("has an entry without a key")
        return value

    def skip(self, size_bytes: int) -> None:
        if not 0 <= size_bytes <= self._end - self.at:
            raise self.malformed("has a length that does not fit in it")
        self._segments.append(Copy(self.at, size_bytes))
        self.at += size_bytes

    def unpack(self, layout: str) -> tuple[int, ...]:
        start = self.at
        self.skip(struct.calcsize(layout))
        if self.at > self._reader.size_bytes:
            raise truncated(self._reader.size_bytes, self._end, f"in '{self._name}'", exact=False)
        return struct.unpack(layout, self._reader.read(start, self.at - start))

    def plan(self) -> Plan:
        def retagged(pickle: Pickle) -> bytes:
            is_entry = self._name != "pickle" and type(pickle.root) is tuple
            return retag.to_cpu(pickle, *(pickle.root[1:] if is_entry else ()))

        return [
            segment if isinstance(segment, Copy) else retagged(segment)
            for segment in self._segments
        ]


class _Header(NamedTuple):
    storage_key: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    offset: int


def _read_tensor_headers(cursor: _Cursor) -> dict[int, _Header]:
    headers = {}
    for _ in range(cursor.count()):
        offset = cursor.at
        key, storage_key, _ = cursor.triple()
        (ndim,) = cursor.unpack("<I4x")
        limits.enforce("A tensor's number of dimensions", ndim, limits.DIMENSIONS)
        fields = cursor.unpack(f"<{2 * ndim + 1}q")
        if min(fields) < 0 or not is_count(storage_key):
            raise cursor.malformed("has a tensor with no storage or a negative size")
        shape, strides = (fields[:ndim], fields[ndim:-1]) if ndim else ((0,), (1,))
        headers[key] = _Header(storage_key, shape, strides, fields[-1], offset)
    return headers


def _read_storages(cursor: _Cursor, views: dict[int, View]) -> None:
    for _ in range(cursor.count()):
        key, device, cls = cursor.triple()
        if not (isinstance(device, str) and (dtype := storage_dtype(cls))):
            raise cursor.malformed("has a storage with a bad type or device")
        size_bytes = cursor.unpack("<q")[0] * dtypes.lookup(dtype).size_bytes
        storage = Storage(str(key), size_bytes, cursor.at)
        cursor.skip(size_bytes)
        views[key] = View(storage, dtype, device_name(device), 0, size_bytes)
    windows = cursor.pickle().root
    for window in windows if type(windows) is list else [None]:
        fields = as_counts(window)
        if fields is None or len(fields) != 4 or fields[1] not in views:
            raise cursor.malformed("has a bad view of a storage")
        views[fields[0]] = views[fields[1]].window(*fields[2:])


def _bind(
    content: Pickle, headers: dict[int, _Header], views: dict[int, View], base: int, *, is_cut: bool
) -> None:
    """Point each persistent id, a key in decimal, at its tensor or storage."""
    for reference in content.persistent:
        if class_of(reference):
            continue
        is_key = isinstance(reference.id, str) and re.fullmatch(r"[0-9]{1,20}", reference.id)
        key = int(reference.id) if is_key else reference.id if is_count(reference.id) else -1
        header = headers.get(key)
        view = views.get(header.storage_key if header else key)
        if view:
            reference.target = (
                view.tensor("", header.start, header.shape, header.strides, header.offset)
                if header
                else view
            )
        elif is_cut:
            shape, strides = (header.shape, header.strides) if header else ((1,), (1,))
            reference.target = Tensor("", "unknown", shape, strides, Storage(str(key), 1))
        else:
            raise TensorReader(base).malformed(reference, "refers to a tensor that is not there")


def _lay_out(members: dict[str, Plan]) -> Plan:
    plan, at = Plan(), 0
    for name, segments in members.items():
        info = tarfile.TarInfo(name)
        info.size = plan_bytes(segments)
        header, padding = info.tobuf(tarfile.PAX_FORMAT), bytes(-info.size % _BLOCK)
        plan += [header, *segments, padding]
        at += len(header) + info.size + len(padding)
    return [*plan, bytes(_padded(at) - at)]
