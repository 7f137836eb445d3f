"""The `.metadata` of torch.distributed.checkpoint: a pickle that says where each slice lies."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptd.formats import limits
from ckptd.formats.description import Copy, Description, Refusal, damage
from ckptd.formats.pickles.nodes import Call, Global, Mapping
from ckptd.formats.pickles.saved import PickleStream
from ckptd.formats.pickles.tensors import as_counts, is_count
from ckptd.formats.reader import Reader
from ckptd.types.text import shorten

Shape = tuple[int, ...]


class Item(NamedTuple):
    """One byte range of a `.distcp` file: a slice of a tensor, or any other object."""

    key: str
    origin: Shape | None  # None for an object
    file: str
    offset: int
    size_bytes: int
    is_transformed: bool  # compressed or encrypted by an extension


@dataclass
class Entry:
    """One key of the state dict: a tensor and its slices, or an object."""

    path: tuple[str | int, ...]  # its keys in the state dict before that was flattened
    dtype: str = ""  # empty for an object
    shape: Shape = ()
    slices: dict[Shape, Shape] | None = None  # the shape of each, by its origin
    is_local: bool = False  # the ranks disagree on its shape


@dataclass
class Metadata:
    """What was saved, and where each item lies."""

    entries: dict[str, Entry]
    items: list[Item]


def describe(reader: Reader, file_name: str) -> Description:
    """Parse the metadata. The description's `root` is a `Metadata`."""
    if not reader.size_bytes:
        raise damage("empty", f"{file_name} has no bytes.")
    top = _fields(PickleStream(reader).next().root)
    table, places, paths = (
        top.get(name) for name in ("state_dict_metadata", "storage_data", "planner_data")
    )
    if type(table) is not Mapping or type(places) is not Mapping:
        raise _bad("is not DCP's metadata")
    limits.enforce("The number of tensors", len(places.flat) // 2, limits.TENSORS)
    nested = _by_text(paths)
    entries = {_key(key): _entry(_key(key), value, nested.get(key)) for key, value in table.pairs()}
    metadata = Metadata(entries, [_item(index, place) for index, place in places.pairs()])
    return Description([], [], lambda: [Copy(0, reader.size_bytes)], root=metadata)


def _bad(problem: str) -> Refusal:
    return damage("malformed", f"The metadata {problem}.")


def _key(value: Any) -> str:
    if not isinstance(value, str):
        raise _bad("has a key that is not text")
    limits.enforce("The length of a tensor's name", len(value), limits.NAME_CHARS)
    return str(value)


def _fields(node: Any) -> dict[str, Any]:
    state = node.state if type(node) is Call else None
    state = state[1] if type(state) is tuple and len(state) == 2 else state  # a class with slots
    return _by_text(state)


def _by_text(table: Any) -> dict[str, Any]:
    return {k: v for k, v in table.pairs() if isinstance(k, str)} if type(table) is Mapping else {}


def _entry(key: str, node: Any, path: Any) -> Entry:
    is_path = (
        type(path) is tuple
        and 0 < len(path) <= limits.NESTING
        and all(isinstance(s, str) or is_count(s) for s in path)
    )
    entry, fields = Entry(path if is_path else (key,)), _fields(node)
    if "size" not in fields:
        return entry
    properties = fields.get("properties")
    state = properties.state if type(properties) is Call else None
    dtype = state[0] if type(state) is tuple and state else _fields(properties).get("dtype")
    shape, chunks = as_counts(fields["size"]), fields.get("chunks")
    if type(dtype) is not Global or shape is None or type(chunks) is not list:
        raise _bad(f"has no dtype, shape or slices for '{shorten(key)}'")
    limits.enforce("A tensor's number of dimensions", len(shape), limits.DIMENSIONS)
    entry.dtype, entry.shape, entry.slices = str(dtype.name), shape, {}
    for chunk in map(_fields, chunks):
        origin, sizes = as_counts(chunk.get("offsets")), as_counts(chunk.get("sizes"))
        if origin is None or sizes is None or not len(origin) == len(sizes) == len(shape):
            raise _bad(f"has a slice of '{shorten(key)}' that does not fit its shape")
        if 0 not in sizes or origin not in entry.slices:
            entry.slices[origin] = sizes
    return entry


def _item(index: Any, place: Any) -> Item:
    index, place = _fields(index), _fields(place)
    key = _key(index.get("fqn"))
    file, offset, size = (place.get(name) for name in ("relative_path", "offset", "length"))
    if not (isinstance(file, str) and is_count(offset) and is_count(size)):
        raise _bad(f"has no file or byte range for '{shorten(key)}'")
    transforms = place.get("transform_descriptors")
    is_transformed = type(transforms) is list and bool(transforms)
    return Item(key, as_counts(index.get("offset")), str(file), offset, size, is_transformed)
