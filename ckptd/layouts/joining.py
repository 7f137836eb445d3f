"""Making one object of the objects that the ranks saved, where those hold DTensors.

A DTensor's shards become one sliced tensor. Whatever else all ranks agree on stands once. What they
do not agree on, or what cannot be joined, becomes a dict by rank, so that nothing is lost. That
holds for replicas that differ too, so no reader of the object can take one for all.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import product
from typing import Any

from ckptd.formats import recursion
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Description, Sliced, Tensor
from ckptd.formats.pickles import nodes, tree
from ckptd.formats.pickles.dtensors import Mesh, Shape, Shard, ShardReader
from ckptd.formats.pickles.nodes import Call, Global, Persistent
from ckptd.layouts import slices

ByRank = dict[int, Any]

# What a shard's name has after its DTensor's, as that is pickled with slots or without.
_LOCAL = ("1/_local_tensor", "_local_tensor")


def holds_dtensors(description: Description) -> bool:
    return any(tensor.name.endswith(_LOCAL) for tensor in description.tensors)


class Joining:
    """Joins the ranks' objects into `root`, and renames their tensors to match."""

    def __init__(self, described: Mapping[int, Description], arrays: Arrays) -> None:
        self._arrays = arrays
        self.meshes: set[tuple[int, Mesh]] = set()  # each with the number of its file
        self.gaps: dict[str, str] = {}  # by tensor name; each ends a sentence about its slices
        self._reader = ShardReader()
        self._unplaced = {rank: {t.name: t for t in d.tensors} for rank, d in described.items()}
        self._done: dict[tuple[int, ...], Any] = {}
        self._once: dict[str, int] = {}  # the rank whose value stands for all, by name
        self._apart: set[str] = set()
        self._joined: set[str] = set()
        self._differing: set[str] = set()  # joined, but with replicas that are not equal
        weights = (
            tuple(
                _signature(t) for t in d.tensors if t.name.endswith(_LOCAL) and not t.in_optimizer
            )
            for d in described.values()
        )
        self._has_copied_file = max(Counter(filter(None, weights)).values(), default=0) > 1
        roots = {rank: described[rank].root for rank in sorted(described)}
        self.root = recursion.run(self._join("", roots))
        for rank, tensors in self._unplaced.items():
            for tensor in tensors.values():
                self._rename(rank, tensor)

    def _join(self, name: str, held: ByRank) -> recursion.Task:
        if (key := (*held, *map(id, held.values()))) in self._done:
            return self._done[key]
        first = next(iter(held.values()))
        if all(_table(node) is not None for node in held.values()):
            table = nodes.Mapping()
            is_ordered = type(first) is Call
            self._done[key] = Call(first.callee, (), 0, state=first.state) if is_ordered else table
            if is_ordered:
                self._done[key].entries = table
            for step, (own_key, below) in _by_key(held).items():
                table.flat += [own_key, (yield self._join(_below(name, step), below))]
        elif _are_sequences_of_branches(held):
            items = self._done[key] = []
            for index in range(len(first)):
                below = {rank: node[index] for rank, node in held.items()}
                items.append((yield self._join(_below(name, str(index)), below)))
            self._done[key] = type(first)(items) if type(first) is tuple else items
        else:
            self._done[key] = self._leaf(name, held)
        return self._done[key]

    def _leaf(self, name: str, held: ByRank) -> Any:
        shards = {rank: shard for rank, node in held.items() if (shard := self._reader.read(node))}
        self.meshes |= {(rank, shard.mesh) for rank, shard in shards.items()}
        if len(shards) == len(held) and (whole := self._whole(name, shards)):
            self._joined.add(name)
            return by_rank(held) if name in self._differing else whole
        if not shards and self._agree(held):
            self._once[name] = min(held)
            return held[min(held)]
        self._apart.add(name)
        return by_rank(held)

    def _agree(self, held: ByRank) -> bool:
        (outline, tensors), *others = map(_contents, held.values())
        return all(
            outline == theirs
            and all(
                slices.are_equal(self._arrays, a, b) for a, b in zip(tensors, copies, strict=True)
            )
            for theirs, copies in others
        )

    def _whole(self, name: str, shards: dict[int, Shard]) -> Sliced | Tensor | None:
        first = next(iter(shards.values()))
        if len({(s.local.dtype, s.whole_shape, s.mesh.shape) for s in shards.values()}) > 1:
            return None
        origins: dict[int, Shape] = {}
        placed: dict[Shape, Tensor] = {}
        for rank, coordinate in self._coordinates(shards).items():
            origin, local = shards[rank].origin(coordinate), shards[rank].local
            first_there = placed.setdefault(coordinate, local)
            # Two ranks at one place are of different meshes, and need not hold the same tensor.
            if origin is None or not slices.are_equal(self._arrays, first_there, local):
                return None
            origins[rank] = origin
        boxes = {origins[rank]: s.local.shape for rank, s in shards.items() if s.local.elements}
        if problem := slices.gap(first.whole_shape, boxes):
            self.gaps[name] = problem
        sliced = Sliced(first.local.dtype, first.whole_shape, [])
        firsts: dict[Shape, Tensor] = {}
        for rank, shard in shards.items():
            named = (self._unplaced[rank].pop(_below(name, rest), None) for rest in _LOCAL)
            tensor = next(filter(None, named), shard.local)
            if not tensor.elements:
                tensor.name, tensor.part = name, "empty slice"
            elif firsts.setdefault(origins[rank], tensor) is tensor:
                slices.add(sliced, name, origins[rank], tensor)
            elif slices.are_equal(self._arrays, firsts[origins[rank]], tensor):
                tensor.name, tensor.part = name, "copy"
            else:
                tensor.name, tensor.part = name, slices.DIFFERING
                self._differing.add(name)
        return slices.simplest(sliced)

    def _coordinates(self, shards: dict[int, Shard]) -> dict[int, Shape]:
        """Return each rank's place in the mesh.

        torch takes equal meshes for the same, so a shard can carry another rank's place. A rank
        resumes from the file with its number, whatever that says. So if the stated places collide,
        the numbers decide, unless one file is only a copy of another.
        """
        stated = {rank: shard.mesh.coordinate for rank, shard in shards.items()}
        shape = next(iter(shards.values())).mesh.shape
        is_full = len(shards) == max(shards) + 1 == math.prod(shape)
        if len(set(stated.values())) == len(stated) or self._has_copied_file or not is_full:
            return stated
        return dict(enumerate(product(*map(range, shape))))

    def _rename(self, rank: int, tensor: Tensor) -> None:
        owner = tensor.name
        while owner and not (owner in self._joined or owner in self._apart or owner in self._once):
            owner = owner.rpartition("/")[0]
        if owner in self._joined:
            tensor.name, tensor.part = owner, "mesh"
        elif owner in self._apart:
            rest = tensor.name[len(owner) :].removeprefix("/")
            tensor.name = _below(owner, f"rank_{rank}/{rest}".removesuffix("/"))
        elif self._once.get(owner, rank) != rank:
            tensor.part = tensor.part or "copy"

    def world_size(self, *, are_global: bool) -> int:
        """How many files the meshes call for. With `are_global`, a number may be a global rank."""
        sizes = [math.prod(mesh.shape) for _, mesh in self.meshes]
        if are_global and all(number == mesh.rank for number, mesh in self.meshes):
            sizes += [mesh.world_size for _, mesh in self.meshes]
        return max(sizes, default=0)


def by_rank(held: ByRank) -> nodes.Mapping:
    return nodes.Mapping.of((f"rank_{rank}", node) for rank, node in held.items())


def _below(name: str, step: str) -> str:
    return f"{name}/{step}" if name else step


def _table(node: Any) -> nodes.Mapping | None:
    if type(node) is Call and node.path == "collections.OrderedDict" and not node.args:
        return node.entries or nodes.Mapping()
    return node if type(node) is nodes.Mapping else None


def _by_key(held: ByRank) -> dict[str, tuple[Any, ByRank]]:
    """Group the ranks' values by their key's name, each group with the key itself.

    The stages of a pipeline differ in their keys.
    """
    found: dict[str, tuple[Any, ByRank]] = {}
    for rank, node in held.items():
        table = _table(node) or nodes.Mapping()
        for key, (step, value) in zip(table.flat[::2], tree.children(table), strict=True):
            step = step or ""
            while rank in found.setdefault(step, (key, {}))[1]:  # 1 and "1" have one name
                step += "'"
            found[step][1][rank] = value
    return found


def _are_sequences_of_branches(held: ByRank) -> bool:
    first = next(iter(held.values()))
    return (
        type(first) in (list, tuple)
        and all(type(node) is type(first) and len(node) == len(first) for node in held.values())
        and any(type(item) in (Call, nodes.Mapping, list, tuple) for item in first)
    )


def _signature(tensor: Tensor) -> Hashable:
    """Return a value that two tensors share only if their checksums or bytes are equal."""
    storage = tensor.storage
    content = storage and (storage.inline or (storage if storage.crc is None else storage.crc))
    return tensor.dtype, tensor.shape, tensor.strides, tensor.offset_bytes, content


def _contents(root: Any) -> tuple[list[Any], list[Tensor]]:
    """Part a value into its tensors and all else, so that each can be compared in its own way."""

    def is_plain(node: Any) -> bool:
        return type(node) not in (Call, Persistent, Tensor, nodes.Mapping, list, tuple)

    def signature(node: Any) -> Any:
        if type(node) in (Call, Global):
            return node.path
        if type(node) is float:
            return node.hex()  # NaN does not equal itself
        return node if is_plain(node) else None

    visits = list(tree.walk(root, is_value=is_plain))
    outline = [(name, signature(node), len(arrays)) for name, node, arrays, _ in visits]
    return outline, [tensor for _, _, arrays, _ in visits for tensor in arrays]
