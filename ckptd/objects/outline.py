"""A saved object without its tensors' bytes, as it travels to a client. The proto defines it."""

from __future__ import annotations

import base64
import bisect
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import zstandard

from ckptd.formats import dtypes, recursion
from ckptd.formats.description import Sliced, Storage, Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call, Global, Mapping, Persistent
from ckptd.formats.pickles.tensors import View
from ckptd.objects import values
from ckptd.objects.values import BareStorage
from ckptd.types.manifest import Chunk

_LARGEST_BYTES = 4 << 30


class Encoder:
    """Encodes a saved object as an outline.

    Once it is made, `tensors` lists those whose storages `finish` must be given places for.
    """

    def __init__(self, root: Any) -> None:
        self.tensors: list[tuple[Tensor, list[Any]]] = []  # each with its row, to set its device
        self.storages: dict[Storage, int] = {}
        self._rows: list[Any] = []
        self._indices: dict[int, tuple[int, Any]] = {}  # holds each node, to keep its id unique
        self._pending: list[tuple[int, Any]] = []
        self._root = self._refer(root)
        while self._pending:
            index, node = self._pending.pop()
            self._rows[index] = self._row(values.with_attributes(node))

    def _refer(self, node: Any) -> Any:
        if node is None or isinstance(node, str | float):
            return node
        if isinstance(node, int) and node.bit_length() < 53:
            return node
        if id(node) not in self._indices:
            self._indices[id(node)] = len(self._rows), node
            self._pending.append((len(self._rows), node))
            self._rows.append(None)
        return [self._indices[id(node)][0]]

    def _row(self, node: Any) -> list[Any]:
        def each(kind: str, items: Iterable[Any]) -> list[Any]:
            return [kind, *map(self._refer, items)]

        if type(node) is Tensor:
            return self._tensor("tensor", node)
        if type(node) is BareStorage:
            return self._tensor("storage", node.tensor)
        if type(node) is Sliced:
            slices = [[origin, self._tensor("tensor", t)] for origin, t in node.slices]
            return ["sliced", node.dtype, node.shape, slices]
        if type(node) is Mapping:
            return each("dict", node.flat)
        if type(node) in (list, tuple):
            return each(type(node).__name__, node)
        if type(node) is Global:
            return ["global", node.module, node.name]
        if type(node) is Call:
            parts = node.callee, node.args, node.keywords, node.state, node.items, node.entries
            return each("new" if node.allocates_only else "call", parts)
        if isinstance(node, bytes):
            return ["bytes", base64.b64encode(node).decode()]
        if type(node) is int and node.bit_length() >= 53:
            return ["int", hex(node)]
        return ["value", self._refer(node)]

    def _tensor(self, kind: str, t: Tensor) -> list[Any]:
        assert t.storage
        storage = self.storages.setdefault(t.storage, len(self.storages))
        flags = [*t.lazy, "requires_grad"] if t.requires_grad else t.lazy
        row = [kind, t.dtype, t.shape, t.strides, storage, t.offset_bytes, flags, t.device or "cpu"]
        self.tensors.append((t, row))
        return row

    def finish(
        self,
        places: Iterable[list[Any]],
        chunks: list[Chunk],
        metadata: dict[str, str],
        left_behind: list[str],
    ) -> bytes:
        document = {
            "root": self._root,
            "nodes": self._rows,
            "storages": list(places),
            "pieces": [[*chunk[:3], base64.b64encode(chunk.digest).decode()] for chunk in chunks],
            "xxh3": [base64.b64encode(chunk.fast_sum).decode() for chunk in chunks],
            "metadata": metadata,
            "left_behind": left_behind,
        }
        text = json.dumps(document, separators=(",", ":")).encode()
        return zstandard.ZstdCompressor(3, write_checksum=True).compress(text)


@dataclass
class Outline:
    """A saved object, and the chunks that hold its tensors' bytes.

    Each storage's `file` is an index into the manifest's files.
    """

    chunks: list[Chunk]
    metadata: dict[str, str]
    left_behind: list[str]  # as `selection.left_behind` gives it
    root: Any = None
    arrays: list[Tensor | Sliced] = field(default_factory=list)
    big_endian: set[Storage] = field(default_factory=set)
    raw: set[Storage] = field(default_factory=set)  # those that a sparse or quantized tensor uses

    def chunks_of(self, storages: Iterable[Storage]) -> list[Chunk]:
        storage_map = StorageMap(storages := list(storages))
        return (
            [chunk for chunk in self.chunks if storage_map.storages_in(chunk)] if storages else []
        )


class StorageMap:
    """Finds the storages that a chunk of a mirror overlaps."""

    def __init__(self, storages: Iterable[Storage]) -> None:
        placed = (s for s in storages if s.offset is not None and s.size_bytes)
        self._storages = sorted(placed, key=lambda storage: (storage.file, storage.offset))
        self._ends = [(s.file, (s.offset or 0) + s.size_bytes) for s in self._storages]
        self._starts = [(s.file, s.offset or 0) for s in self._storages]

    def storages_in(self, chunk: Chunk) -> list[Storage]:
        first = bisect.bisect(self._ends, (chunk.file, chunk.offset))
        last = bisect.bisect_left(self._starts, (chunk.file, chunk.offset + chunk.size_bytes))
        return self._storages[first:last]


def decode(data: bytes) -> Outline:
    """Read an outline, or raise ValueError if the bytes are not one."""
    try:
        if not 0 <= zstandard.frame_content_size(data) <= _LARGEST_BYTES:
            raise ValueError("it is too large")
        return _Decoder(json.loads(zstandard.decompress(data))).outline
    except (zstandard.ZstdError, LookupError, TypeError) as error:
        raise ValueError(str(error)) from None


class _Decoder:
    def __init__(self, document: dict[str, Any]) -> None:
        pieces = document["pieces"]
        rows = zip(pieces, document.get("xxh3") or [""] * len(pieces), strict=True)
        chunks = [Chunk(f, at, n, *map(base64.b64decode, (d, s))) for (f, at, n, d), s in rows]
        self.outline = Outline(chunks, document["metadata"], document.get("left_behind", []))
        self._storages = [self._storage(*place) for place in document["storages"]]
        self._rows = document["nodes"]
        self._nodes: dict[int, Any] = {}
        self._composites = 0
        self.outline.root = recursion.run(self._node(document["root"]))
        for node in filter(values.is_packed, self._nodes.values()):
            held = (tensor for _, _, arrays, _ in tree.walk(node) for tensor in arrays)
            self.outline.raw.update(tensor.storage for tensor in held if tensor.storage)

    def _storage(
        self, size: int, file: int | str, offset: int = 0, is_big: bool = False
    ) -> Storage:
        if isinstance(file, str):
            return Storage("", size, inline=base64.b64decode(file))
        storage = Storage("", size, offset, file=file)
        if is_big:
            self.outline.big_endian.add(storage)
        return storage

    def _tensor(self, row: list[Any]) -> Tensor:
        _, dtype, shape, strides, index, offset_bytes, flags, device = row
        storage = self._storages[index]
        tensor = Tensor("", dtype, tuple(shape), tuple(strides), storage, offset_bytes, device)
        tensor.requires_grad = "requires_grad" in flags
        tensor.lazy = tuple(flag for flag in flags if flag in ("conj", "neg"))
        storage.tensors.append(tensor)
        if self._composites:
            self.outline.raw.add(storage)
        return tensor

    def _all(self, target: list[Any], references: list[Any]) -> recursion.Task:
        for reference in references:
            target.append((yield self._node(reference)) if type(reference) is list else reference)
        return target

    def _node(self, reference: Any) -> recursion.Task:
        if type(reference) is not list:
            return reference
        if (index := reference[0]) in self._nodes:
            return self._nodes[index]
        kind, *rest = row = self._rows[index]
        node: Any
        if kind in ("list", "dict"):
            node = self._nodes[index] = [] if kind == "list" else Mapping()
            yield self._all(node if kind == "list" else node.flat, rest)
        elif kind in ("call", "new"):
            node = self._nodes[index] = Call(None, (), 0, allocates_only=kind == "new")
            node.callee = yield self._node(rest[0])
            self._composites += node.path in values.COMPOSITE
            parts = yield self._all([], rest[1:])
            node.args, node.keywords, node.state, node.items, node.entries = parts
            self._composites -= node.path in values.COMPOSITE
        elif kind == "tuple":
            node = tuple((yield self._all([], rest)))
        else:
            node = self._leaf(kind, rest, row)
        return self._nodes.setdefault(index, node)

    def _leaf(self, kind: str, rest: list[Any], row: list[Any]) -> Any:
        if kind == "sliced":
            slices = [(tuple(origin), self._tensor(tensor)) for origin, tensor in rest[2]]
            self.outline.arrays.append(Sliced(rest[0], tuple(rest[1]), slices))
            return self.outline.arrays[-1]
        if kind in ("tensor", "storage"):
            self.outline.arrays.append(t := self._tensor(row))
            if kind == "tensor":
                return t
            assert t.storage
            size_bytes = t.elements * dtypes.lookup(t.dtype).size_bytes
            return Persistent(
                None, 0, View(t.storage, t.dtype, t.device or "cpu", t.offset_bytes, size_bytes)
            )
        if kind == "global":
            return Global(rest[0], rest[1], 0)
        if kind == "bytes":
            return base64.b64decode(rest[0])
        return int(rest[0], 16) if kind == "int" else rest[0]
