"""The `.metadata` of torch.distributed.checkpoint: a pickle that says where each slice lies."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ckptd.formats import limits
from ckptd.formats.description import Copy, Description, Refusal, damage
from ckptd.formats.pickles.dcp_slices import Chunk, Columns, Row, Shape, Slices
from ckptd.formats.pickles.nodes import Call, Global, Mapping
from ckptd.formats.pickles.saved import PickleStream
from ckptd.formats.pickles.tensors import as_counts, is_count
from ckptd.formats.reader import Reader
from ckptd.types.text import shorten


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
    chunks: list[Chunk] | None = None  # None for an object
    is_local: bool = False  # the ranks disagree on its shape


@dataclass
class Metadata:
    """What was saved, and where each item lies. An item is known by its row in the columns."""

    entries: dict[str, Entry]
    columns: Columns
    rows: "array[int]"  # those that count, in the metadata's order

    def item(self, row: int) -> Item:
        c = self.columns
        place = c.files[row], c.offsets[row], c.sizes[row], bool(c.transformed[row])
        return Item(c.keys[row], c.origins[row], *place)

    def add(self, item: Item) -> None:
        self.rows.append(len(self.columns.keys))
        for column, value in zip(vars(self.columns).values(), item, strict=True):
            column.append(value)

    def rows_by(self, column: list[str]) -> "dict[str, array[int]]":
        groups: dict[str, array[int]] = defaultdict(partial(array, "I"))
        for row in self.rows:
            groups[column[row]].append(row)
        return groups


def describe(reader: Reader, file_name: str) -> Description:
    """Parse the metadata. The description's `root` is a `Metadata`."""
    if not reader.size_bytes:
        raise damage("empty", f"{file_name} has no bytes.")
    limits.enforce("The metadata's size in bytes", reader.size_bytes, limits.DCP_METADATA_BYTES)
    shortcuts: list[Slices] = []

    def new_shortcut() -> Slices:
        shortcuts[:] = [Slices()]
        return shortcuts[0]

    top = _fields(PickleStream(reader).next(new_shortcut).root)
    table, places, paths = (
        top.get(name) for name in ("state_dict_metadata", "storage_data", "planner_data")
    )
    if type(table) is not Mapping or type(places) is not Mapping:
        raise _bad("is not DCP's metadata")
    nested = _by_text(paths)
    entries = {_key(key): _entry(_key(key), value, nested.get(key)) for key, value in table.pairs()}
    metadata = Metadata(entries, shortcuts.pop().columns, array("I"))
    for index, place in places.pairs():
        if index is place and type(index) is Row:
            metadata.rows.append(index)
        else:
            metadata.add(_item(metadata, index, place))
    return Description([], [], lambda: [Copy(0, reader.size_bytes)], root=metadata)


def memory_for(files: Iterable[tuple[str, int]]) -> int:
    """The most memory that the slices of a save may take, by its files' paths and sizes.

    A slice has 130 bytes of metadata, and takes over 1 KiB in a load test or a comparison.
    """
    return 24 * sum(size_bytes for path, size_bytes in files if path.endswith(".metadata"))


def boxes(chunks: Iterable[Chunk]) -> dict[Shape, Shape]:
    """The shape of each slice, by its origin. An empty slice may have another's origin."""
    found: dict[Shape, Shape] = {}
    for origin, sizes in chunks:
        if 0 not in sizes or origin not in found:
            found[origin] = sizes
    return found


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
    if "size" not in fields and "chunks" not in fields:
        return entry
    properties = fields.get("properties")
    state = properties.state if type(properties) is Call else None
    dtype = state[0] if type(state) is tuple and state else _fields(properties).get("dtype")
    shape, chunks = as_counts(fields.get("size")), fields.get("chunks")
    if type(dtype) is not Global or shape is None or type(chunks) is not list:
        raise _bad(f"has no dtype, shape or slices for '{shorten(key)}'")
    limits.enforce("A tensor's number of dimensions", len(shape), limits.DIMENSIONS)
    entry.dtype, entry.shape = str(dtype.name), shape
    entry.chunks = [c if type(c) is Chunk else _chunk(key, _fields(c)) for c in chunks]
    if not set(map(len, chain.from_iterable(entry.chunks))) <= {len(shape)}:
        raise _misfit(key)
    return entry


def _chunk(key: str, fields: dict[str, Any]) -> Chunk:
    origin, sizes = as_counts(fields.get("offsets")), as_counts(fields.get("sizes"))
    if origin is None or sizes is None:
        raise _misfit(key)
    return Chunk(origin, sizes)


def _misfit(key: str) -> Refusal:
    return _bad(f"has a slice of '{shorten(key)}' that does not fit its shape")


def _item(metadata: Metadata, index: Any, place: Any) -> Item:
    if type(index) is Row:
        key, origin = metadata.item(index)[:2]
    else:
        index = _fields(index)
        key, origin = _key(index.get("fqn")), as_counts(index.get("offset"))
    if type(place) is Row:
        return metadata.item(place)._replace(key=key, origin=origin)
    place = _fields(place)
    file, offset, size = (place.get(name) for name in ("relative_path", "offset", "length"))
    if not (isinstance(file, str) and is_count(offset) and is_count(size)):
        raise _bad(f"has no file or byte range for '{shorten(key)}'")
    transforms = place.get("transform_descriptors")
    return Item(key, origin, str(file), offset, size, type(transforms) is list and bool(transforms))
