"""torchsnapshot's `.snapshot_metadata`: JSON that lists each value, or where its bytes lie."""

import base64
import struct
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptd.formats import json_file, limits
from ckptd.formats.description import Description, OtherFormat, damage
from ckptd.formats.pickles.tensors import as_counts
from ckptd.formats.reader import Reader
from ckptd.types.text import shorten

Shape = tuple[int, ...]

_PRIMITIVES: dict[str, Any] = {
    "int": int,
    "str": str,
    "bool": lambda text: text == "True",
    "bytes": base64.b64decode,
    "float": lambda text: struct.unpack("<d", base64.b64decode(text))[0],
}


class Payload(NamedTuple):
    """Where a tensor, a slice of one or any other object lies."""

    file: str
    span: tuple[int, int] | None  # a start and an end in a slab; None for the whole file
    serializer: str
    dtype: str  # empty for an object
    shape: Shape
    origin: Shape | None  # set for a slice


@dataclass
class Entry:
    """One value of one rank."""

    rank: int
    path: tuple[str, ...]  # its keys, in which `%` and `/` are escaped
    kind: str
    is_shared: bool  # the same on every rank, or sharded among them
    keys: list[Any] = field(default_factory=list)  # a dict's
    value: Any = None  # a number's or a string's
    payloads: list[Payload] = field(default_factory=list)


def describe(reader: Reader, file_name: str) -> Description:
    """Parse the metadata. The description's `root` is a list of `Entry`."""
    if reader.read(0, 8) == b"version:":
        raise OtherFormat("torchsnapshot", "an early torchsnapshot, whose metadata is YAML")
    description = json_file.describe(reader, file_name)
    manifest = description.root.get("manifest") if type(description.root) is dict else None
    if type(manifest) is not dict:
        raise damage("malformed", f"{file_name} has no manifest.")
    limits.enforce("The number of tensors", len(manifest), limits.TENSORS)
    entries = []
    for name, fields in manifest.items():
        limits.enforce("The length of a tensor's name", len(name), limits.NAME_CHARS)
        try:
            entries.append(_entry(name, fields))
        except (LookupError, TypeError, ValueError, AttributeError, struct.error):
            message = f"The manifest's entry for '{shorten(name)}' cannot be read."
            raise damage("malformed", message) from None
    return replace(description, root=entries)


def _entry(name: str, fields: dict[str, Any]) -> Entry:
    rank, *path = name.split("/")
    kind = str(fields["type"])
    entry = Entry(
        int(rank), tuple(path), kind, bool(fields.get("replicated") or "shards" in fields)
    )
    limits.enforce("The depth of nesting", len(path), limits.NESTING)
    if not path:
        raise ValueError
    if kind in _PRIMITIVES:
        entry.value = _PRIMITIVES[kind](fields["serialized_value"])
    elif "location" in fields:
        entry.payloads = [_payload(fields, None)]
    elif "keys" in fields:
        entry.keys = [key for key in fields["keys"] if isinstance(key, str | int)]
    else:
        parts = fields.get("chunks") or fields.get("shards") or []
        entry.payloads = [_payload(p["tensor"], _shape(p["offsets"])) for p in parts]
    return entry


def _payload(fields: dict[str, Any], origin: Shape | None) -> Payload:
    shape, span = _shape(fields.get("shape", [])), None
    if fields.get("byte_range") is not None:
        start, end = _shape(fields["byte_range"])
        span = start, end
    if type(fields["location"]) is not str or (origin is not None and len(origin) != len(shape)):
        raise ValueError
    dtype = fields.get("dtype", "").removeprefix("torch.")
    return Payload(fields["location"], span, str(fields["serializer"]), dtype, shape, origin)


def _shape(value: Any) -> Shape:
    if (counts := as_counts(value)) is None:
        raise ValueError
    limits.enforce("A tensor's number of dimensions", len(counts), limits.DIMENSIONS)
    return counts
