"""Lua Torch7's `torch.save`: one recursive object, with no magic number and no checksum.

Tables become `Mapping`s, or lists where their keys are 1 to n. Objects become `Call`s of a global
in the made-up package `lua`. The mirror differs from the source only in class names.
"""

import re
from typing import Any

from ckptd.formats import dtypes, foreign, limits, recursion
from ckptd.formats.description import (
    Description,
    OtherFormat,
    Plan,
    Refusal,
    Storage,
    Tensor,
    damage,
    spliced,
    truncated,
)
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call, Global, Mapping
from ckptd.formats.pickles.tensors import View
from ckptd.formats.reader import Reader
from ckptd.formats.recursion import Task
from ckptd.formats.torch7_fields import Ascii, Binary
from ckptd.types.findings import finding
from ckptd.types.text import listing

PACKAGE = "lua"
MAGICS = (b"3\n1\n", b"4\n1\n")

_NIL, _NUMBER, _STRING, _TABLE, _OBJECT, _BOOLEAN, _OLD_FUNCTION, *_FUNCTIONS = range(9)
_ARRAY_CLASS = re.compile(
    r"torch\.(Cuda)?(Byte|Char|Short|Int|Long|Half|Float|Double|(?<=Cuda))(Tensor|Storage)"
)
_GPU_CLASS = re.compile(
    r"(cudnn|cunn|cutorch|cunnx|ccn2|fbcunn|nccl)\.|.*\.(Cuda|Cl[A-Z]|GPU$|DataParallelTable$)"
)
_TABLE_CODE = re.compile(rb"\x03\0\0\0|3\n")
_STATE = re.compile(r"weight|bias|running_")

_OPENING = re.compile(
    rb"[\x03\x04\x07\x08]\0\0\0\x01\0\0\0|[3478]\n1\n|\x06\0\0\0...\0\x1bL", re.DOTALL
)
_LONE_VALUE = re.compile(rb"(\x01\0\0\0.{8}|\x05\0\0\0[\0\1]\0\0\0)\Z", re.DOTALL)
# Any file of small integers starts as a table does, so a first key has to make sense too.
_ANNOUNCEMENT = re.compile(
    rb"\x04\0\0\0\x01\0\0\0.\0\0\0(V \d|\w+\.\w)|4\n1\n\d+\n(V \d|[a-zA-Z]\w*\.[A-Z])"
    rb"|\x03\0\0\0\x01\0\0\0...\0"
    rb"(\x02\0\0\0[\x01-\x7f]\0\0\0[A-Za-z_]([\w .]|[\0-\x08]\0\0\0)|\x01\0{9}\xf0\x3f)"
    rb"|3\n1\n\d+\n(2\n\d+\n[A-Za-z_]|1\n1\n4\n2\n3\nV )|[\x07\x08]\0\0\0\x01\0\0\0...\0\x1bL",
    re.DOTALL,
)
_UNREAD = object()


def matches(head: bytes) -> bool:
    return bool(_OPENING.match(head) or _LONE_VALUE.match(head))


def announces(head: bytes) -> bool:
    return _ANNOUNCEMENT.match(head) is not None


def describe(reader: Reader, file_name: str) -> Description:
    head = reader.read(0, 64)
    # Nothing records whether a long has 8 bytes or 4. Only the right guess ends with the file.
    spellings = [Ascii(reader)] if head[1:2] == b"\n" else [Binary(reader, 8), Binary(reader, 4)]
    failures = []
    for fields in spellings:
        parser = _Parser(fields)
        try:
            return parser.parse()
        except Refusal as refusal:
            failures.append((parser, refusal))
    parser, failure = max(failures, key=lambda item: item[0].fields.at)
    if not (announces(head) or foreign.is_checkpoint_name(file_name)):
        raise OtherFormat(None, "not in a format that ckptd knows")
    if parser.own_writer and failure.finding.code != "limit_exceeded":
        raise OtherFormat(
            "torch7", f"a Torch7 file whose class {parser.own_writer} has its own writer"
        )
    if failure.finding.code == "truncated" and (storage := parser.reading):
        due = (storage.offset or 0) + storage.size_bytes
        where = f"in a storage of {storage.size_bytes:,} bytes"
        failure = truncated(reader.size_bytes, max(due, reader.size_bytes + 1), where, exact=False)
    failure.remains = parser.description
    raise failure


class _Parser:
    def __init__(self, fields: Binary) -> None:
        self.fields = fields
        # A class whose payload is not a table, and may not be an object at all.
        self.own_writer = ""
        self.reading: Storage | None = None
        self._top = Mapping()  # each object is put in its place before it is read, to outlast a cut
        self._indexed: dict[int, Any] = {}
        self._holders: list[Mapping] = [self._top]
        self._instances: list[tuple[Call, Mapping]] = []  # each with a slot for its payload
        self._storages: list[Storage] = []
        self._edits: list[tuple[int, int, Plan]] = []
        self._gpu_classes: set[str] = set()

    def parse(self) -> Description:
        self._top.flat += ["", None]
        recursion.run(self._object(self._top, 1))
        fields = self.fields
        if (extra := fields.reader.size_bytes - fields.at) and not (
            isinstance(fields, Ascii) and extra < 9 and fields.peek(extra).isspace()
        ):
            raise fields.malformed(f"has {extra:,} more bytes after its object")
        return self.description()

    def description(self) -> Description:
        for table in self._holders:
            if table.flat and table.flat[-1] is _UNREAD:  # the file was cut in this pair
                del table.flat[-2:]
        for instance, payload in self._instances:
            instance.state = payload.flat[0]
            if type(instance.state) is Mapping:
                _mark_scratch(instance.state)
        root = self._with_lists()
        notes = []
        if self._gpu_classes:
            message = f"These classes run only on a GPU: {listing(sorted(self._gpu_classes), 20)}."
            hint = "Their weights are on the CPU. In Lua, cudnn.convert(model, nn) replaces most."
            notes.append(finding("cuda_in_code", message, hint=hint))
        return Description(
            tree.find_tensors(root), self._storages, self._plan, notes, tree.saved_step(root), root
        )

    def _plan(self) -> Plan:
        return spliced(self.fields.reader.size_bytes, self._edits)

    def _with_lists(self) -> Any:
        lists: dict[int, list[Any]] = {}
        for table in self._holders[1:]:
            keys = table.flat[::2]
            if (
                keys
                and all(type(key) is int for key in keys)
                and sorted(keys) == list(range(1, len(keys) + 1))
            ):
                lists[id(table)] = [
                    value for _, value in sorted(table.pairs(), key=lambda pair: pair[0])
                ]
        for items in (*(holder.flat for holder in self._holders), *lists.values()):
            items[:] = [lists.get(id(item), item) for item in items]
        return self._top.flat[1]

    def _object(self, holder: Mapping, slot: int, *, is_type: bool = False) -> Task:
        """Read one object into a slot of a table."""
        fields, flat = self.fields, holder.flat
        code = fields.integer()
        if code == _NUMBER:
            number = fields.double()
            flat[slot] = int(number) if number.is_integer() and abs(number) < 2**53 else number
        elif code == _STRING:
            flat[slot] = self._text(is_class=is_type)
        elif code == _BOOLEAN:
            flat[slot] = fields.integer() == 1
        elif code == _OLD_FUNCTION:
            flat[slot] = yield self._function()
        elif code not in (_NIL, _TABLE, _OBJECT, *_FUNCTIONS):
            raise fields.malformed(f"has the unknown type code {code}")
        elif code == _NIL:
            flat[slot] = None
        elif (index := fields.integer()) in self._indexed:
            flat[slot] = self._indexed[index]
        elif code == _TABLE:
            flat[slot] = self._indexed[index] = table = self._new_table()
            yield self._pairs(table, fields.integer())
        elif code == _OBJECT:
            yield self._instance(index, flat, slot)
        else:
            flat[slot] = self._indexed[index] = _lua("function")
            yield self._function()

    def _new_table(self) -> Mapping:
        self._holders.append(Mapping(named_once=True))
        return self._holders[-1]

    def _pairs(self, table: Mapping, count: int, *, keyed: bool = True) -> Task:
        self.fields.require(min(count, 1 << 31))  # no pair takes less than a byte
        for number in range(count):
            table.flat += [number + 1, _UNREAD]
            slot = len(table.flat) - 1
            if keyed:
                yield self._object(table, slot - 1)
            key = table.flat[slot - 1]
            yield self._object(table, slot, is_type=type(key) is str and key == "_type")

    def _function(self) -> Task:
        self.fields.string()  # bytecode, which is never looked at
        yield self._object(Mapping([None]), 0)
        return _lua("function")

    def _text(self, *, is_class: bool) -> str:
        start = self.fields.at
        text = self.fields.string().decode("utf-8", "surrogateescape")
        if is_class and (match := _ARRAY_CLASS.fullmatch(text)) and match[1]:
            on_cpu = f"torch.{match[2] or 'Float'}{match[3]}"
            self._edits.append((start, self.fields.at, [self.fields.spell(on_cpu.encode())]))
        return text

    def _instance(self, index: int, flat: list[Any], slot: int) -> Task:
        fields = self.fields
        if re.fullmatch(r"V \d+", name := self._text(is_class=True)):
            name = self._text(is_class=True)
        if array := _ARRAY_CLASS.fullmatch(name):
            dtype = dtypes.CLASS_PREFIXES[array[2] or "Float"]
            dtype = "int32" if dtype == "int64" and fields.long_bytes == 4 else dtype
            device = "cuda" if array[1] else "cpu"
            if array[3] == "Storage":
                flat[slot] = self._indexed[index] = self._storage(index, dtype, device)
            else:
                flat[slot] = self._indexed[index] = yield self._tensor(dtype, device, flat, slot)
            return
        if not (name.isprintable() and 0 < len(name) < 1000):
            raise fields.malformed("has a class name that is not text")
        if _GPU_CLASS.match(name):
            self._gpu_classes.add(name)
        flat[slot] = self._indexed[index] = instance = _lua(name)
        if name in ("tds.Hash", "tds.Vec"):
            instance.state = self._new_table()
            yield self._pairs(instance.state, fields.longs(1)[0], keyed=name == "tds.Hash")
            return
        if not (_TABLE_CODE.match(fields.peek(4)) or fields.at + 4 > fields.reader.size_bytes):
            self.own_writer = name
        payload = Mapping([None])
        self._instances.append((instance, payload))
        yield self._object(payload, 0)

    def _storage(self, index: int, dtype: str, device: str) -> Tensor:
        (count,) = self.fields.longs(1)
        if count < 0:
            raise self.fields.malformed("has a storage of negative size")
        self.reading = storage = Storage(str(index), count * dtypes.lookup(dtype).size_bytes)
        self.fields.skip_array(storage, dtype)
        self.reading = None
        self._storages.append(storage)
        is_size = dtype.startswith("int") and device == "cpu"  # even a GPU model keeps these here
        return Tensor("", dtype, (count,), (1,), storage, device=None if is_size else device)

    def _tensor(self, dtype: str, device: str, flat: list[Any], slot: int) -> Task:
        fields, at = self.fields, self.fields.at
        if not 0 <= (ndim := fields.integer()) <= limits.DIMENSIONS:
            raise fields.malformed(f"has a tensor of {ndim:,} dimensions")
        shape, strides, (start,) = fields.longs(ndim), fields.longs(ndim), fields.longs(1)
        if min(*shape, *strides, start - 1, 0) < 0:
            raise fields.malformed("has a tensor with a negative size, stride or offset")
        flat[slot] = Tensor("", dtype, shape, strides, Storage("", 0), device=device)  # if cut here
        holder = Mapping([None])
        yield self._object(holder, 0)
        whole = holder.flat[0]
        if ndim == 0 or (whole is None and 0 in shape):
            return Tensor(
                "",
                dtype,
                shape or (0,),
                strides or (1,),
                Storage("", 0, inline=b""),
                device=device,
                is_scratch=True,
            )
        if type(whole) is not Tensor or whole.storage is None or whole.dtype != dtype:
            raise damage(
                "malformed", f"The tensor at byte {at:,} has no storage of its type.", offset=at
            )
        view = View(whole.storage, dtype, device, 0, whole.storage.size_bytes)
        return view.tensor("", start - 1, shape, strides, at)


def _lua(class_name: str) -> Call:
    return Call(Global(PACKAGE, class_name, 0), (), 0)


def _mark_scratch(state: Mapping) -> None:
    """Mark a module's gradients and buffers, which are allocated without being cleared."""
    named = {key: value for key, value in state.pairs() if type(key) is str}
    if "gradInput" in named or "output" in named or "gradWeight" in named:
        for key, value in named.items():
            if not _STATE.search(key):
                for node in value.flat[1::2] if type(value) is Mapping else [value]:
                    if type(node) is Tensor:
                        node.is_scratch = True
