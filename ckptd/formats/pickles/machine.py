"""A stack machine that runs a pickle's opcodes on inert nodes.

The opcodes that make up a state dict are decoded inline, because a large model has millions of
them, and a whole tensor's by `shortcut`. `pickletools` decodes the rest.
"""

from __future__ import annotations

import codecs
import io
import pickle as op
import pickletools
import struct
from collections.abc import Callable
from typing import Any

from ckptd.formats import limits
from ckptd.formats.pickles import costs, shortcut
from ckptd.formats.pickles.nodes import (
    Call,
    Global,
    Mapping,
    Persistent,
    Pickle,
    Text,
    class_of,
    recall,
    use_of,
)

OPCODES = {ord(info.code): info for info in pickletools.opcodes}
_U32 = struct.Struct("<I").unpack_from
_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}

(_BINPUT, _LONG_BINPUT, _MEMOIZE, _BINGET, _LONG_BINGET, _BININT1, _BINUNICODE) = (
    op.BINPUT + op.LONG_BINPUT + op.MEMOIZE + op.BINGET + op.LONG_BINGET + op.BININT1
) + op.BINUNICODE
(_MARK, _TUPLE, _EMPTY_TUPLE, _TUPLE1, _TUPLE3, _REDUCE, _BINPERSID, _NEWFALSE, _STOP) = (
    op.MARK + op.TUPLE + op.EMPTY_TUPLE + op.TUPLE1 + op.TUPLE3 + op.REDUCE + op.BINPERSID
) + (op.NEWFALSE + op.STOP)
_GETS = {_BINGET, _LONG_BINGET}

# Runs opcodes from an offset, on the memo and the stack. Returns the next offset and the room left.
Shortcut = Callable[[Pickle, list[Any], list[Any], int, int], tuple[int, int]]


class BadPickle(Exception):
    """Parsing stopped at `offset`. `due` is set if it stopped for want of bytes."""

    def __init__(self, problem: str, offset: int, due: int | None, partial: Pickle) -> None:
        super().__init__(problem)
        self.offset = offset
        self.due = due
        self.partial = partial

    @property
    def opcode(self) -> str:
        data = self.partial.data
        if self.offset >= len(data):
            return "the next opcode"
        info = OPCODES.get(data[self.offset])
        return f"opcode {info.name}" if info else f"opcode 0x{data[self.offset]:02x}"


class _Fault(Exception):
    pass


def parse(data: bytes, start: int = 0, *, records: int = 0, bulk: Shortcut | None = None) -> Pickle:
    """Parse the pickle that begins at `start`, or raise `BadPickle`, or `Refusal` past the limit.

    `records` is the number of records in the zip that holds it. `bulk` takes the place of the
    usual shortcut, for a pickle whose size its caller has bounded.
    """
    most = limits.OBJECT_BYTES + records * limits.OBJECT_BYTES_PER_RECORD
    # The data is there twice, since its strings are copied.
    pickle = _Machine(data, start, most if bulk else most - 2 * len(data), bulk).run()
    if pickle is None:  # raised from here, so that no traceback keeps the objects alive
        raise limits.exceeded("The memory in bytes for the pickle's objects", most + 1, most)
    return pickle


class _Machine:
    def __init__(
        self, data: bytes, start: int, room_bytes: int, bulk: Shortcut | None = None
    ) -> None:
        self.shortcut: Shortcut = bulk or shortcut.build_tensors
        self.out = Pickle(data, start)
        self.room_bytes = room_bytes
        self.stream = io.BytesIO(data)
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        # Picklers number the memo from 0, and a list takes far less memory. It stops growing once
        # a number is skipped.
        self.memo: list[Any] = []
        self.far_memo: dict[int, Any] = {}

    def run(self) -> Pickle | None:
        """Run the opcodes up to STOP. Returns None if the objects outgrow their memory."""
        out, memo, far, stack = self.out, self.memo, self.far_memo, self.stack
        data, at = out.data, out.start
        try:
            while self.room_bytes > 0:
                if data[at] in _GETS and not far:
                    at, room_bytes = self.shortcut(out, memo, stack, at, self.room_bytes)
                    self.room_bytes = room_bytes
                    if room_bytes <= 0:
                        break
                code = data[at]
                self.room_bytes -= costs.OF_OPCODE[code]
                if code == _LONG_BINPUT:
                    if (index := _U32(data, at + 1)[0]) == len(memo) and not far:
                        memo.append(stack[-1])
                    else:
                        self.put(index)
                    at += 5
                elif code == _BINUNICODE:
                    end = at + 5 + _U32(data, at + 1)[0]
                    if end > len(data):
                        raise EOFError
                    stack.append(use_of(str(data[at + 5 : end], "utf-8", "surrogatepass"), at, end))
                    at = end
                elif code == _BININT1:
                    stack.append(data[at + 1])
                    at += 2
                elif code == _BINGET:
                    stack.append(self.get(data[at + 1], at, at + 2))
                    at += 2
                elif code == _MARK:
                    self.below_marks.append(stack)
                    stack = self.stack = []
                    at += 1
                elif code == _TUPLE:
                    items = tuple(stack)
                    stack = self.stack = self.below_marks.pop()
                    stack.append(items)
                    at += 1
                elif _TUPLE1 <= code <= _TUPLE3:
                    count = code - _TUPLE1 + 1
                    if len(stack) < count:
                        raise IndexError
                    stack[-count:] = [tuple(stack[-count:])]
                    at += 1
                elif code == _REDUCE:
                    args = stack.pop()
                    stack[-1] = self.call(stack[-1], args, at)
                    at += 1
                elif code == _EMPTY_TUPLE:
                    stack.append(())
                    at += 1
                elif code == _NEWFALSE:
                    stack.append(False)
                    at += 1
                elif code == _BINPERSID:
                    stack[-1] = Persistent(stack[-1], at)
                    out.persistent.append(stack[-1])
                    at += 1
                elif code == _BINPUT:
                    self.put(data[at + 1])
                    at += 2
                elif code == _MEMOIZE:
                    self.put(len(memo) + len(far))
                    at += 1
                elif code == _LONG_BINGET:
                    stack.append(self.get(_U32(data, at + 1)[0], at, at + 5))
                    at += 5
                elif code == _STOP:
                    out.root, out.end = stack.pop(), at + 1
                    return out
                else:
                    at = self.step(at)
                    stack = self.stack
        except (_Fault, EOFError, LookupError, ValueError, struct.error) as error:
            raise self.explain(error, at) from None
        return None

    def explain(self, error: Exception, at: int) -> BadPickle:
        due = self.bytes_due(at)
        if due > len(self.out.data):
            return BadPickle("runs past the end of the pickle", at, due, self.out)
        if isinstance(error, _Fault):
            problem = str(error)
        elif isinstance(error, KeyError):
            problem = f"recalls memo entry {error}, which was never stored"
        elif isinstance(error, IndexError):
            problem = "finds too few objects on the stack"
        else:
            problem = "has an operand that cannot be decoded"
        return BadPickle(problem, at, None, self.out)

    def bytes_due(self, at: int) -> int:
        """Where the opcode at `at` ends, going by its own length field."""
        data = self.out.data
        info = OPCODES.get(data[at]) if at < len(data) else None
        if info is None or info.arg is None:
            return at + 1
        if info.arg.n >= 0:
            return at + 1 + info.arg.n
        if width := _COUNT_BYTES.get(info.arg.n):
            return at + 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        for _ in range(2 if info.name in ("GLOBAL", "INST") else 1):
            at = data.find(b"\n", at + 1)
            if at < 0:
                return len(data) + 1
        return at + 1

    def put(self, index: int) -> None:
        if index == len(self.memo) and not self.far_memo:
            self.memo.append(self.stack[-1])
        elif 0 <= index < len(self.memo):
            self.memo[index] = self.stack[-1]
            self.shortcut = shortcut.build_tensors  # another may remember what was there
        else:
            self.far_memo[index] = self.stack[-1]

    def get(self, index: int, start: int, end: int) -> Any:
        value = self.memo[index] if 0 <= index < len(self.memo) else self.far_memo[index]
        return self.recall(value, start, end) if type(value) is Text else value

    def recall(self, value: Any, start: int, end: int) -> Any:
        if type(value) is not Text:
            return value
        text, cost = recall(self.out, value, start, end)
        self.room_bytes -= cost
        return text

    def call(self, callee: Any, args: Any, at: int, *, allocates_only: bool = False) -> Call:
        if type(callee) is Persistent:
            callee = class_of(callee) or callee
        if type(callee) not in (Global, Call, Persistent):
            raise _Fault("calls something that cannot be called")
        if (
            type(args) is not tuple
            and type(callee) is Global
            and callee.module.startswith("__torch__")
        ):
            args = (args,)  # TorchScript gives an enum its bare value
        if type(args) is not tuple:
            raise _Fault("has arguments that are not a tuple")
        call = Call(callee, args, at, allocates_only)
        self.out.calls.append(call)
        return call

    def name(self, module: Any, name: Any, at: int) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise _Fault("names a global with something other than text")
        self.out.globals.append(Global(module, name, at))
        return self.out.globals[-1]

    def pop_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.below_marks.pop()
        return items

    def operand(self, info: pickletools.OpcodeInfo, at: int) -> tuple[Any, int]:
        if info.arg is None:
            return None, at + 1
        data, end = self.out.data, self.bytes_due(at)
        if end > len(data):
            raise EOFError
        # pickletools wants ASCII in these, where the real unpickler takes more.
        if info.name in ("GLOBAL", "INST"):
            return data[at + 1 : end - 1].decode().split("\n"), end
        if info.name == "STRING":
            return codecs.decode(data[at + 2 : end - 2], "unicode_escape"), end
        self.stream.seek(at + 1)
        return info.arg.reader(self.stream), end

    def step(self, at: int) -> int:
        """Run one of the less common opcodes, and return the offset of the next."""
        info = OPCODES.get(self.out.data[at])
        if info is None:
            raise _Fault("is not a pickle opcode")
        value, end = self.operand(info, at)
        stack = self.stack
        match info.name:
            case "PROTO":
                if value > op.HIGHEST_PROTOCOL:
                    raise _Fault(f"asks for protocol {value}, which does not exist")
            case "FRAME":
                self.out.frames.append((at, value))
            case "NONE" | "NEWTRUE" | "NEWFALSE":
                stack.append(_CONSTANTS[info.name])
            case "PUT":
                self.put(value)
            case "GET":
                stack.append(self.get(value, at, end))
            case "DUP":
                stack.append(self.recall(stack[-1], at, end))
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self.pop_mark()
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_SET":
                stack.append(Call(Global("builtins", "set", at), ([],), at))
            case "EMPTY_DICT":
                stack.append(Mapping())
            case "LIST":
                items = self.pop_mark()
                self.stack.append(items)
            case "FROZENSET":
                items = self.pop_mark()
                self.stack.append(Call(Global("builtins", "frozenset", at), (items,), at))
            case "DICT":
                items = self.pop_mark()
                self.stack.append(Mapping())
                self.set_items(items)
            case "APPEND":
                self.append([stack.pop()])
            case "APPENDS" | "ADDITEMS":
                self.append(self.pop_mark())
            case "SETITEM":
                self.set_items([stack.pop(-2), stack.pop()])
            case "SETITEMS":
                self.set_items(self.pop_mark())
            case "GLOBAL":
                stack.append(self.name(value[0], value[1], at))
            case "STACK_GLOBAL":
                stack.append(self.name(stack.pop(-2), stack.pop(), at))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(self.name("<copyreg extension>", str(value), at))
            case "NEWOBJ" | "NEWOBJ_EX":
                keywords = stack.pop() if info.name == "NEWOBJ_EX" else None
                stack.append(self.call(stack.pop(-2), stack.pop(), at, allocates_only=True))
                stack[-1].keywords = keywords
            case "INST" | "OBJ":
                items = self.pop_mark()
                callee = self.name(value[0], value[1], at) if value else items.pop(0)
                self.stack.append(self.call(callee, tuple(items), at))
            case "BUILD":
                state = stack.pop()
                self.out.builds.append((stack[-1], state, at))
                if type(stack[-1]) is Call:
                    stack[-1].state = state
            case "PERSID":
                stack.append(Persistent(value, at))
                self.out.persistent.append(stack[-1])
            case "NEXT_BUFFER" | "READONLY_BUFFER":
                raise _Fault("needs a buffer from outside the file")
            case _ if isinstance(value, str):
                stack.append(use_of(value, at, end))
            case _ if isinstance(value, bytes | bytearray):
                stack.append(bytes(value))
                self.out.blobs.append(stack[-1])
            case _:
                stack.append(value)  # only numbers are left
        return end

    def append(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call and target.path == "builtins.set" and target.args:
            target = target.args[0]
        elif type(target) is Call:
            target.items = target.items or []
            target = target.items
        if type(target) is not list:
            raise _Fault("appends to something that is not a list")
        target += items

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.entries = target.entries or Mapping()
            target = target.entries
        if type(target) is not Mapping:
            raise _Fault("sets items on something that is not a dict")
        if len(flat) % 2:
            raise _Fault("has a key with no value")
        target.flat += flat
