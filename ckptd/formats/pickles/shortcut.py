"""The thirty opcodes with which `torch.save` builds a dense tensor, run as one.

They make up nearly all of a large state dict. The nodes, the memo and the cost come out exactly as
if the machine had run each opcode. Whatever is spelt otherwise, or would fail, is left to it.
"""

import pickle as op
import re
import struct
from functools import lru_cache
from itertools import compress
from typing import Any

from ckptd.formats.pickles import costs
from ckptd.formats.pickles.nodes import Call, Global, Persistent, Pickle, Text, recall, use_of

_GET, _INT = rb"h.|j....", rb"K.|M..|J...."
_COUNTS = rb"\)|\(?(?:%b){1,16}+[t\x85-\x87]" % _INT
_TENSOR = re.compile(
    rb"""(?P<head> (?:GET) \(\( (?:GET) (?:GET) )
    X (.)\0\0\0 (?P<key>\d{1,20}) r(....)
    (?: (?P<recalled>GET) | X (.)\0\0\0 (?P<device>[a-z]{1,16}:\d{1,4}) r(....) )
    (?P<count>INT) t r(?P<id>....) Q (?P<offset>INT)
    (?P<shape>COUNTS) (?:r(....))?+ (?P<strides>COUNTS) (?:r(....))?+
    (?P<requires_grad>[\x88\x89]) (?P<hooks>GET) \)R r(....) t r(....) R r(....)
    """.replace(b"GET", _GET).replace(b"COUNTS", _COUNTS).replace(b"INT", _INT),
    re.DOTALL | re.VERBOSE,
)  # fmt: skip
_NEXT_KEY = re.compile(rb"X(.)\0\0\0([ -~]{0,255})r(....)(?=[hj])", re.DOTALL)
_HOOKS_FROM_END, _TENSOR_FROM_END = 18, 6  # where their REDUCE opcodes lie
_PACK_INDICES = [struct.Struct(f"<{count}I").pack for count in range(9)]
_FIXED_COST = sum(costs.OF_OPCODE[code] for code in b"h((hhXtQ\x89h)RtR")
_PUT_COST, _GET_COST, _TEXT_COST = (costs.OF_OPCODE[code] for code in b"rhX")


def build_tensors(
    out: Pickle, memo: list[Any], stack: list[Any], at: int, room_bytes: int
) -> tuple[int, int]:
    """Build as many tensors as follow one another, with their keys, while there is room.

    Returns where the machine is to go on, and the room that is left.
    """
    data, previous = out.data, None
    while room_bytes > 0 and (match := _TENSOR.match(data, at)):
        (head, key_size, key, key_put, device_get, device_size, spelt, device_put,
         count, id_put, offset, shape_as, shape_put, strides_as, strides_put,
         requires_grad, hooks_get, hooks_put, args_put, last_put) = match.groups(b"")  # fmt: skip
        spelling = head, device_get, hooks_get, count, offset, shape_as, strides_as
        if spelling != previous:
            if (form := _form(memo, previous := spelling)) is None:
                break
            rebuild, tag, cls, recalled, hooks, elements, start, shape, strides, cost = form
        puts = key_put, device_put, id_put, shape_put, strides_put, hooks_put, args_put, last_put
        indices, first = b"".join(puts), len(memo)
        stored = len(indices) // 4
        if key_size[0] != len(key) or (spelt and device_size[0] != len(spelt)):
            break
        if indices != _PACK_INDICES[stored](*range(first, first + stored)):
            break

        at, name, device_start = match.end(), key.decode(), match.end("key") + 5
        if spelt:
            device, device_cost = use_of(spelt.decode(), device_start, match.end("device")), 0
        else:
            device_end = device_start + len(device_get)
            device, device_cost = recall(out, recalled, device_start, device_end)
        storage_id = tag, cls, name, device, elements
        out.persistent.append(storage := Persistent(storage_id, match.end("id")))
        no_hooks = Call(hooks, (), at - _HOOKS_FROM_END)
        args = (storage, start, shape, strides, requires_grad == op.NEWTRUE, no_hooks)
        stack.append(tensor := Call(rebuild, args, at - _TENSOR_FROM_END))
        out.calls += (no_hooks, tensor)
        memo += compress((name, device, storage_id, shape, strides, no_hooks, args, tensor), puts)
        room_bytes -= cost + device_cost + _PUT_COST * stored

        if room_bytes > _TEXT_COST and (text := _NEXT_KEY.match(data, at)):
            size, word, put = text.groups()
            if size[0] == len(word) and put == _PACK_INDICES[1](first + stored):
                stack.append(use_of(word.decode(), at, at + 5 + len(word)))
                memo.append(stack[-1])
                at, room_bytes = text.end(), room_bytes - _TEXT_COST - _PUT_COST
    return at, room_bytes


def _form(memo: list[Any], spelling: tuple[bytes, ...]) -> tuple[Any, ...] | None:
    """What like tensors have in common: five nodes from the memo, four values, and a cost."""
    if (decoded := _decode(*spelling)) is None or max(decoded[:5]) >= len(memo):
        return None
    rebuild, tag, cls, device, hooks = map(memo.__getitem__, decoded[:5])
    is_usual = type(tag) is str and type(rebuild) is type(cls) is type(hooks) is Global
    if not is_usual or (spelling[1] and type(device) is not Text):
        return None
    return rebuild, tag, cls, device, hooks, *decoded[5:]


@lru_cache(1024)
def _decode(head: bytes, *spellings: bytes) -> tuple[Any, ...] | None:
    """Decode what `_form` returns, with places in the memo instead of the nodes."""
    *gets, count, offset, shape, strides = re.findall(_GET, head, re.DOTALL) + list(spellings)
    values: list[Any] = [_operand(each) for each in (*gets, count, offset)]
    opcodes = [count[0], offset[0]]
    for spelling in (shape, strides):
        is_marked, closer = spelling.startswith(op.MARK), spelling[-1]
        items = re.findall(_INT, spelling[is_marked:-1], re.DOTALL)
        if items and closer != (op.TUPLE[0] if is_marked else op.TUPLE1[0] + len(items) - 1):
            return None
        values.append(tuple(map(_operand, items)))
        opcodes += [*spelling[:is_marked], *(item[0] for item in items), closer]
    device_cost = _GET_COST if gets[3] else _TEXT_COST
    return *values, _FIXED_COST + device_cost + sum(costs.OF_OPCODE[code] for code in opcodes)


def _operand(opcode: bytes) -> int:
    return int.from_bytes(opcode[1:], "little", signed=opcode.startswith(op.BININT))
