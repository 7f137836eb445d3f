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
_HOOKS_FROM_END, _TENSOR_FROM_END = 18, 6  # where their REDUCE opcodes lie
_PACK_INDICES = [struct.Struct(f"<{count}I").pack for count in range(9)]
_FIXED_COST = sum(costs.OF_OPCODE[code] for code in b"h((hhXtQ\x89h)RtR")
_PUT_COST, _GET_COST, _TEXT_COST = (costs.OF_OPCODE[code] for code in b"rhX")


def build_tensor(out: Pickle, memo: list[Any], stack: list[Any], at: int) -> tuple[int, int] | None:
    """Where its opcodes end, and their cost. If that is None, nothing has been changed."""
    match = _TENSOR.match(out.data, at)
    if not match:
        return None
    (head, key_size, key, key_put, device_get, device_size, spelt,
     device_put, count, id_put, offset, shape, shape_put, strides, strides_put,
     requires_grad, hooks_get, hooks_put, args_put, tensor_put) = match.groups(b"")  # fmt: skip
    decoded = _decode(head, device_get, hooks_get, count, offset, shape, strides)
    if decoded is None:
        return None
    rebuild_at, tag_at, class_at, device_at, hooks_at, count, offset, shape, strides, cost = decoded
    try:
        rebuild, tag, cls = memo[rebuild_at], memo[tag_at], memo[class_at]
        device, hooks = memo[device_at], memo[hooks_at]
    except IndexError:
        return None
    puts = (key_put, device_put, id_put, shape_put, strides_put, hooks_put, args_put, tensor_put)
    indices = b"".join(puts)
    stored, first = len(indices) // 4, len(memo)
    if not (
        key_size[0] == len(key)
        and (device_size[0] == len(spelt) if spelt else type(device) is Text)
        and type(tag) is str
        and type(rebuild) is type(cls) is type(hooks) is Global
        and indices == _PACK_INDICES[stored](*range(first, first + stored))
    ):
        return None

    end, name, device_start = match.end(), key.decode(), match.end("key") + 5
    if spelt:
        device, device_cost = use_of(spelt.decode(), device_start, match.end("device")), 0
    else:
        device, device_cost = recall(out, device, device_start, device_start + len(device_get))
    storage = Persistent(storage_id := (tag, cls, name, device, count), match.end("id"))
    no_hooks = Call(hooks, (), end - _HOOKS_FROM_END)
    args = (storage, offset, shape, strides, requires_grad == op.NEWTRUE, no_hooks)
    stack.append(tensor := Call(rebuild, args, end - _TENSOR_FROM_END))
    out.persistent.append(storage)
    out.calls += (no_hooks, tensor)
    nodes = (name, device, storage_id, shape, strides, no_hooks, args, tensor)
    memo += compress(nodes, puts)
    return end, cost + device_cost + _PUT_COST * stored


@lru_cache(1024)
def _decode(head: bytes, *spellings: bytes) -> tuple[Any, ...] | None:
    """What like tensors have in common: five places in the memo, four values, and a cost."""
    *gets, count, offset, shape, strides = *re.findall(_GET, head, re.DOTALL), *spellings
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
