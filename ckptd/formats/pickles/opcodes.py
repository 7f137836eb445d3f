"""Pickles as lists of opcodes: to show a fault, and to mend a big-endian one."""

import contextlib
import io
import pickletools
from collections import deque

from ckptd.formats.pickles.machine import OPCODES, BadPickle
from ckptd.types.text import shorten

_BEFORE = 8


def around(fault: BadPickle, base: int) -> list[str]:
    """The opcodes that lead up to a fault, then the bytes at it."""
    data = fault.partial.data
    stream = io.BytesIO(data[: fault.offset])
    stream.seek(fault.partial.start)
    lines: deque[str] = deque(maxlen=_BEFORE)
    with contextlib.suppress(ValueError):  # it always ends so, for want of a STOP
        for info, operand, at in pickletools.genops(stream):
            shown = "" if operand is None else shorten(_show(operand), 60)
            lines.append(f"  {base + (at or 0):>8}  {info.name:<16} {shown}".rstrip())
    here = data[fault.offset : fault.offset + 12].hex(" ")
    name = fault.opcode.removeprefix("opcode ")
    return [*lines, f"> {base + fault.offset:>8}  {name:<16} {fault} [{here}]"]


def _show(operand: object) -> str:
    if isinstance(operand, int) and operand.bit_length() > 256:
        return "a very large integer"
    return repr(operand[:100] if isinstance(operand, str | bytes) else operand)


def swap_operands(data: bytes) -> bytes | None:
    """Undo libtorch's writing of operands in a big-endian order. None if that is not the fault."""
    out, at = bytearray(data), 0
    while at < len(out) and (info := OPCODES.get(out[at])):
        at += 1
        if info.name == "STOP":
            return bytes(out) if at == len(out) else None
        if info.name == "GLOBAL":
            at = data.find(b"\n", data.find(b"\n", at) + 1) + 1 or len(data)
        elif info.name == "LONG1" and at < len(out):
            start, at = at + 1, at + 1 + out[at]
            out[start:at] = out[start:at][::-1]
        elif info.arg:
            width = 4 if info.name == "BINUNICODE" else info.arg.n
            if width < 0:
                return None  # libtorch writes no other operand of varying length
            operand = out[at : at + width] = out[at : at + width][::-1]
            at += width + (int.from_bytes(operand, "little") if info.name == "BINUNICODE" else 0)
    return None
