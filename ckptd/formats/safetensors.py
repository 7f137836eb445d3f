"""safetensors: the header's length as 8 bytes, a JSON header, then the tensors with no gaps."""

import json
import math
import re
from typing import Any

from ckptd.formats import dtypes, limits
from ckptd.formats.description import (
    Copy,
    Description,
    Refusal,
    Storage,
    Tensor,
    contiguous_strides,
    damage,
    truncated,
)
from ckptd.formats.pickles.nodes import Mapping
from ckptd.formats.pickles.tree import STEP_KEYS, escape_key
from ckptd.formats.reader import Reader
from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit
_OPENING = re.compile(rb'\s*\{\s*("|\}|$)')
DTYPES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


_CODES = {name: code for code, name in DTYPES.items()} | {"float4_e2m1fn_x2": "F4"}


def can_hold(key: str = "", dtype: str = "bool") -> bool:
    is_text = key.encode(errors="replace").decode() == key
    return dtype in _CODES and is_text and key != "__metadata__"


def header_of(
    forms: dict[str, tuple[str, tuple[int, ...]]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The start of a file of tensors with these dtypes and shapes, and where each lies after it."""
    widths = {key: dtypes.lookup(dtype).size_bytes for key, (dtype, _) in forms.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    starts, at = {}, 0
    for key in sorted(widths, key=lambda key: -widths[key]):  # so that each is aligned
        dtype, shape = forms[key][0], list(forms[key][1])
        starts[key], at = at, at + math.prod(shape) * widths[key]
        if dtype == "float4_e2m1fn_x2":
            shape[-1:] = [2 * size for size in shape[-1:] or [1]]
        header[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [starts[key], at]}
    raw = json.dumps(header, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    if len(raw) > LARGEST_HEADER_BYTES:
        raise CkptdError("These tensors are too many for a safetensors header.")
    return len(raw).to_bytes(8, "little") + raw, starts


def matches(head: bytes) -> bool:
    return head[4:8] == bytes(4) and any(head[:4]) and _OPENING.match(head, 8) is not None


def describe(reader: Reader, file_name: str) -> Description:
    prefix = reader.read(0, 8)
    length = int.from_bytes(prefix, "little")
    if length > LARGEST_HEADER_BYTES:
        message = f"The header claims {length:,} bytes; the format allows {LARGEST_HEADER_BYTES:,}."
        raise damage("malformed", message, offset=0)
    start = 8 + length
    if start > reader.size_bytes:
        raise truncated(reader.size_bytes, start, "in its header", exact=False)
    raw = reader.read(8, length)
    header = _decode(raw)
    metadata = header.pop("__metadata__", None) or {}
    if not (type(metadata) is dict and all(type(value) is str for value in metadata.values())):
        raise damage("malformed", "The header's __metadata__ is not a map of strings.", offset=8)

    storages = [_entry(key, entry, start) for key, entry in header.items()]
    tensors = [storage.tensors[0] for storage in storages]
    counts = {k: int(v) for k, v in metadata.items() if re.fullmatch(r"[0-9]{1,18}", v)}
    description = Description(
        tensors,
        storages,
        lambda: [prefix + raw, Copy(start, reader.size_bytes - start)],
        step=next((counts[key] for key in STEP_KEYS if key in counts), None),
        root=Mapping.of(zip(header, tensors, strict=True)),
        metadata=metadata,
    )
    try:
        _require_tiling(storages, start, reader.size_bytes)
    except Refusal as refusal:
        if refusal.finding.tensor is None or refusal.finding.code == "truncated":  # a sound header
            refusal.remains = lambda: description
        raise
    return description


def _decode(raw: bytes) -> dict[str, Any]:
    try:
        header = json.loads(raw.decode())
    except UnicodeDecodeError as error:
        problem, at = "is not UTF-8", error.start
    except json.JSONDecodeError as error:
        problem, at = f"is not JSON ({error.msg})", len(error.doc[: error.pos].encode())
    except (RecursionError, ValueError):
        problem, at = "holds a number or a nesting that no tensor needs", 0
    else:
        if type(header) is dict:
            return header
        problem, at = "is not a JSON object", 0
    raise damage("malformed", f"The header {problem}, at byte {8 + at:,}.", offset=8 + at)


def _entry(key: str, entry: Any, start: int) -> Storage:
    name = escape_key(key)
    limits.enforce("The length of a tensor's name", len(name), limits.NAME_CHARS)

    def bad(problem: str) -> Refusal:
        message = f"The header's entry for tensor '{name}' {problem}."
        return damage("malformed", message, offset=8, tensor=name)

    fields = entry if type(entry) is dict else {}
    code, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (type(code) is str and _are_counts(shape) and _are_counts(offsets)):
        raise bad("lacks a dtype, a shape or data_offsets")
    shape, offsets = tuple(fields["shape"]), fields["data_offsets"]
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise bad("has data_offsets that are not a range")
    if code not in DTYPES:
        raise bad(f"has the unknown dtype '{shorten(code)}'")
    limits.enforce("A tensor's number of dimensions", len(shape), limits.DIMENSIONS)

    storage = Storage(name, offsets[1] - offsets[0], start + offsets[0])
    tensor = Tensor(name, DTYPES[code], shape, contiguous_strides(shape), storage)
    if tensor.elements * dtypes.lookup(tensor.dtype).bits != 8 * storage.size_bytes:
        raise bad(f"has {storage.size_bytes:,} bytes, which does not fit its shape and dtype")
    storage.tensors.append(tensor)
    return storage


def _are_counts(value: Any) -> bool:
    return type(value) is list and all(type(n) is int and 0 <= n < 1 << 63 for n in value)


def _require_tiling(storages: list[Storage], at: int, size_bytes: int) -> None:
    storages.sort(key=lambda storage: (storage.offset, storage.size_bytes))
    first_cut = None
    for storage in storages:
        if storage.offset != at:
            message = f"The data of {storage.label} starts at byte {storage.offset:,}, not {at:,}."
            raise damage("malformed", message, offset=at, tensor=storage.tensor_name)
        at += storage.size_bytes
        if at > size_bytes and first_cut is None:
            first_cut = storage
    if first_cut:
        where = f"in {first_cut.label}"
        raise truncated(size_bytes, at, where, exact=True, tensor=first_cut.tensor_name)
    if at < size_bytes:
        message = f"{size_bytes - at:,} bytes follow the last tensor, which the format forbids."
        raise damage("malformed", message, offset=at)
