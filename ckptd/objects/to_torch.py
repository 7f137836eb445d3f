"""Streaming any saved object into a torch zip.

The nodes are pickled again as they were, unknown classes included, and views still share their
storage. Objects of Lua and TorchScript have no Python class, so each becomes a flat state dict.
"""

import pickle as op
import pickletools
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from zlib_ng import zlib_ng

from ckptd.formats import dtypes, recursion, zip_write
from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.description import Storage, Tensor, contiguous_strides
from ckptd.formats.pickles import retag
from ckptd.formats.pickles.nodes import Call, Global, Mapping
from ckptd.formats.recursion import Task
from ckptd.objects import casting, values
from ckptd.objects.flatten import extras, flatten, never_cast, place_of, require_no_loss
from ckptd.objects.values import BareStorage, call

_STORAGE_CLASSES = {dtype: f"{prefix}Storage" for prefix, dtype in dtypes.CLASS_PREFIXES.items()}


@dataclass
class _Record:
    """A storage of the new file: a whole storage of the source, or one array's elements."""

    key: str
    array: Array
    dtype: str
    size_bytes: int
    views: list[Tensor] = field(default_factory=list)  # empty unless it is a whole storage


@dataclass(eq=False)
class _StorageId:
    record: _Record


def write(
    file: IO[bytes],
    root: Any,
    arrays: Arrays,
    dtype: str | None,
    is_whole: Callable[[Storage], bool] = lambda storage: True,
    *,
    lossy: bool,
) -> dict[str, str]:
    """Write the object as a torch zip. Returns what was left out, by name.

    Of a storage that is not whole, only the tensors are read.
    """
    pickler, layout = _Pickler(dtype, is_whole), zip_write.Layout()

    def add(name: str, size_bytes: int, blocks: Iterable[bytes]) -> None:
        file.write(layout.header(f"archive/{name}", size_bytes))
        crc = 0
        for block in blocks:
            crc = zlib_ng.crc32(block, crc)
            file.write(block)
        file.write(layout.trailer(f"archive/{name}", size_bytes, crc))

    data = pickler.dumps(root)
    if not lossy:
        require_no_loss(pickler.lost, "The state dict that a TorchScript model becomes")
    add("data.pkl", len(data), [data])
    add("byteorder", 6, [b"little"])
    for record in pickler.records.values():
        add(f"data/{record.key}", record.size_bytes, _contents(record, arrays))
    add("version", 2, [b"3\n"])
    file.write(layout.ending())
    return pickler.left_out | pickler.lost


def _contents(record: _Record, arrays: Arrays) -> Iterator[bytes]:
    array, name = record.array, getattr(record.array, "name", "")
    if not (record.views and isinstance(array, Tensor) and array.storage):
        yield from casting.cast(arrays.blocks(array), array.dtype, record.dtype, name)
        return
    width, views_fit = dtypes.lookup(array.dtype).size_bytes, False
    for block in arrays.storage_blocks(array, array.storage.size_bytes // width * width):
        try:
            yield from casting.cast([block], array.dtype, record.dtype, name, checked=not views_fit)
        except casting.Overflow:  # it may be garbage that no tensor covers
            names = {(t.offset_bytes, t.shape): t.name for t in reversed(array.storage.tensors)}
            for view in record.views:
                label = names.get((view.offset_bytes, view.shape), view.name)
                for _ in casting.cast(arrays.blocks(view), view.dtype, record.dtype, label):
                    pass
            views_fit = True
            yield from casting.cast([block], array.dtype, record.dtype, name, checked=False)


class _Pickler:
    def __init__(self, dtype: str | None, is_whole: Callable[[Storage], bool]) -> None:
        self.records: dict[tuple[int, str], _Record] = {}
        self.left_out: dict[str, str] = {}  # plain values
        self.lost: dict[str, str] = {}  # tensors
        self._dtype = dtype
        self._is_whole = is_whole
        self._spared: set[int] = set()
        self._out = bytearray(op.PROTO + b"\2")
        self._memo: dict[int | str, tuple[int, Any]] = {}  # holds each node, to keep its id unique

    def dumps(self, root: Any) -> bytes:
        self._spared = never_cast(root) if self._dtype else set()
        recursion.run(self._save(root, self._dtype))
        return bytes(self._out + op.STOP)

    def _remember(self, key: int | str, node: Any) -> None:
        index = self._memo.setdefault(key, (len(self._memo), node))[0]
        self._out += op.LONG_BINPUT + struct.pack("<I", index)

    def _save(self, original: Any, dtype: str | None) -> Task:
        out = self._out
        key = original.path if type(original) is Global else id(original)
        if key in self._memo:
            out += op.LONG_BINGET + struct.pack("<I", self._memo[key][0])
            return
        dtype = None if values.is_packed(original) else dtype
        node = self._spelt_for_torch(values.canonical(original), dtype)
        if (state := values.attributes(original)) is not None and type(node) is Call:
            node = _with_state(node, values.tensor_class(original), state)
        if type(node) is Global:
            module, name = node.path.removesuffix(f".{node.name}"), node.name
            if module == node.path:  # its name has changed since Python 2
                module, _, name = node.path.rpartition(".")
            if "." in name:
                out[1] = 4  # earlier protocols cannot name a nested class
            out += op.GLOBAL + f"{module}\n{name}\n".encode(errors="replace")
            self._remember(node.path, node)
        elif type(node) is _StorageId:
            yield self._save(_persistent_id(node.record), None)
            out += op.BINPERSID
        elif type(node) is tuple and not node:
            out += op.EMPTY_TUPLE
        elif type(node) is tuple:
            yield self._save_all(node, op.TUPLE, dtype)
            self._remember(key, original)
        elif type(node) in (list, Mapping):
            out += op.EMPTY_LIST if type(node) is list else op.EMPTY_DICT
            self._remember(key, original)
            yield self._fill(node, dtype)
        elif type(node) is Call:
            yield self._save_call(
                node, key, original, None if node.path.endswith("qtensor") else dtype
            )
        elif isinstance(node, str):
            out += retag.push_text(node)
        else:
            out += pickletools.optimize(op.dumps(node, 2, fix_imports=False))[2:-1]

    def _save_all(self, items: Iterable[Any], closer: bytes, dtype: str | None) -> Task:
        self._out += op.MARK
        for item in items:
            yield self._save(item, dtype)
        self._out += closer

    def _fill(self, table: Any, dtype: str | None) -> Task:
        if type(table) is Mapping:
            if table.flat:
                yield self._save_all(table.flat, op.SETITEMS, dtype)
        elif table:
            yield self._save_all(table, op.APPENDS, dtype)

    def _save_call(self, node: Call, key: int | str, original: Any, dtype: str | None) -> Task:
        yield self._save(node.callee, dtype)
        yield self._save(node.args, dtype)
        if node.keywords is not None:
            yield self._save(node.keywords, dtype)
        allocate = op.NEWOBJ if node.keywords is None else op.NEWOBJ_EX
        self._out += allocate if node.allocates_only else op.REDUCE
        self._remember(key, original)
        for table in (node.items, node.entries):
            yield self._fill(table, dtype)
        if node.state is not None:
            yield self._save(node.state, dtype)
            self._out += op.BUILD

    def _spelt_for_torch(self, node: Any, dtype: str | None) -> Any:
        if values.is_foreign(node):
            flat = flatten(node)
            self.left_out |= flat.left_out
            self.lost |= {each.name: each.what for each in extras(node) if not each.is_array}
            table = call("collections.OrderedDict")
            table.entries = Mapping.of(flat.arrays.items())
            return table
        if type(node) is BareStorage:
            return _StorageId(self._record(node.tensor, dtype, is_bare=True))
        return self._rebuild_call(node, dtype) if isinstance(node, Array) else node

    def _rebuild_call(self, array: Array, dtype: str | None) -> Call:
        record = self._record(array, dtype)
        offset, strides, lazy = 0, contiguous_strides(array.shape), Mapping()
        if record.views and isinstance(array, Tensor):
            offset = array.offset_bytes // dtypes.lookup(array.dtype).size_bytes
            strides = array.strides
            lazy.flat += [item for flag in array.lazy for item in (flag, True)]
        requires_grad = (
            isinstance(array, Tensor) and array.requires_grad and "float8" not in record.dtype
        )
        hooks = call("collections.OrderedDict")
        args = [_StorageId(record), offset, array.shape, strides, requires_grad, hooks]
        if not (is_typed := record.dtype in _STORAGE_CLASSES):
            args.append(Global("torch", record.dtype, 0))
        if lazy.flat:
            args.append(lazy)
        return call(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}", *args)

    def _record(self, array: Array, dtype: str | None, *, is_bare: bool = False) -> _Record:
        target = casting.target_of(array.dtype, None if place_of(array) in self._spared else dtype)
        storage = array.storage if isinstance(array, Tensor) else None
        shared = storage if storage and self._is_whole(storage) else None
        width = dtypes.lookup(array.dtype).size_bytes
        if is_bare and shared and array.elements * width < shared.size_bytes:
            shared = None  # a zip has no views of storages
        if (key := (id(shared or array), array.dtype)) not in self.records:
            elements = shared.size_bytes // width if shared else array.elements
            size_bytes = elements * dtypes.lookup(target).size_bytes
            self.records[key] = _Record(str(len(self.records)), array, target, size_bytes)
        if shared and isinstance(array, Tensor):
            self.records[key].views.append(array)
        return self.records[key]


def _with_state(tensor: Call, kind: Global, state: Any) -> Call:
    if tensor.path == values.REBUILD_PARAMETER and kind.path == "torch.Tensor":
        return call(f"{tensor.path}_with_state", *tensor.args, state)
    return call(values.REBUILD_FROM_TYPE, tensor.callee, kind, tensor.args, state)


def _persistent_id(record: _Record) -> tuple[Any, ...]:
    if name := _STORAGE_CLASSES.get(record.dtype):
        cls = Global("torch", name, 0)
        count = record.size_bytes // dtypes.lookup(record.dtype).size_bytes
    else:
        cls, count = Global("torch.storage", "UntypedStorage", 0), record.size_bytes
    return "storage", cls, record.key, "cpu", count
