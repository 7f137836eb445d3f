"""Reading a pickled DTensor or ShardedTensor: its rank's shard, and where that lies."""

import math
from typing import Any, NamedTuple

from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tensors, tree
from ckptd.formats.pickles.nodes import Call, Global
from ckptd.formats.pickles.tensors import TensorReader, as_counts, is_count

Shape = tuple[int, ...]

_MOST_AXES = 16


class Mesh(NamedTuple):
    """A device mesh, as one rank saw it."""

    shape: Shape
    coordinate: Shape
    rank: int | None
    world_size: int  # of the mesh that it was cut from, where that is stated


class Shard(NamedTuple):
    """One rank's part of a DTensor."""

    local: Tensor
    whole_shape: Shape
    mesh: Mesh
    cuts: dict[int, list[int]] | None  # None unless a shard is a box, as a partial sum is not

    def origin(self, coordinate: Shape) -> Shape | None:
        """Return where the shard starts, if it fits this place in the mesh.

        Each cut is made as `torch.chunk` makes it.
        """
        if self.cuts is None:
            return None
        origin, sizes = [0] * len(self.whole_shape), list(self.whole_shape)
        for dimension, axes in self.cuts.items():
            for axis in axes:
                step = -(-sizes[dimension] // self.mesh.shape[axis])
                start = min(step * coordinate[axis], sizes[dimension])
                origin[dimension] += start
                sizes[dimension] = min(step, sizes[dimension] - start)
        fits = self.local.shape == tuple(sizes) or (0 in sizes and not self.local.elements)
        return tuple(origin) if fits else None


class Share(NamedTuple):
    """How much of a distributed tensor one file holds."""

    elements: int
    whole_elements: int
    ranks: set[int]  # the numbers that its writer may go by


def is_dtensor(node: Any) -> bool:
    return _class_name(node) == "DTensor"


def is_distributed(node: Any) -> bool:
    return _class_name(node) in ("DTensor", "ShardedTensor")


def _class_name(node: Any) -> str | None:
    if type(node) is not Call or tensors.attributes(node) is None:
        return None
    return node.args[1].name if type(node.args[1]) is Global else None


class ShardReader:
    """Reads DTensors, and caches their meshes, of which a file has only a few."""

    def __init__(self) -> None:
        self._meshes: dict[int, Mesh | None] = {}

    def read(self, node: Any) -> Shard | None:
        """Return a DTensor's shard, or None unless that is plain and its mesh can be read."""
        if not is_dtensor(node):
            return None
        state = tensors.attributes(node)
        held = _fields(state[-1] if type(state) is tuple and state else state)  # its slots
        spec, arguments = _fields(held.get("_spec")), tensors.unwrap(node)[1]
        if id(mesh_node := spec.get("mesh")) not in self._meshes:
            self._meshes[id(mesh_node)] = _mesh(_fields(mesh_node))
        mesh = self._meshes[id(mesh_node)]
        arrays = TensorReader().read(held.get("_local_tensor"), "")
        shape = as_counts(arguments[2]) if len(arguments) > 2 else None
        if mesh is None or shape is None or len(arrays) != 1 or arrays[0].storage is None:
            return None
        return Shard(arrays[0], shape, mesh, _cuts(len(shape), mesh, spec))

    def share(self, node: Any) -> Share | None:
        """Measure a DTensor or a ShardedTensor. Returns None for anything else."""
        if shard := self.read(node):
            ranks = {*shard.mesh.coordinate, shard.mesh.rank or shard.mesh.coordinate[0]}
            return Share(shard.local.elements, math.prod(shard.whole_shape), ranks)
        state = tensors.attributes(node) if _class_name(node) == "ShardedTensor" else None
        if type(state) is not tuple or len(state) < 3:
            return None
        shards, metadata, group = state[:3]
        if (shape := as_counts(_fields(metadata).get("size"))) is None:
            return None
        places = (_fields(_fields(each).get("metadata")) for each in _items(shards))
        held = sum(math.prod(as_counts(place.get("shard_sizes")) or shape) for place in places)
        stated = (_fields(group).get(key, 0) for key in ("local_rank", "global_rank"))
        return Share(held, math.prod(shape), {n for n in stated if is_count(n)})


def _fields(node: Any) -> dict[str | None, Any]:
    return dict(tree.children(node))


def _items(node: Any) -> list[Any]:
    return list(node) if type(node) in (list, tuple) else []


def _mesh(fields: dict[str | None, Any]) -> Mesh | None:
    """Read a pickled mesh, or return None if that cannot be done.

    Older meshes are a tensor of ranks. Newer ones are a layout over their root's ranks.
    """
    layout = _fields(fields.get("_layout"))
    if ranks := TensorReader().read(fields.get("mesh", fields.get("_mesh")), ""):
        shape = ranks[0].shape
    else:
        axes = [_fields(axis).get("shape") for axis in _items(layout.get("axes"))]
        factors = (as_counts((n,)) or as_counts(n) for n in axes or _items(layout.get("shape")))
        shape = tuple(0 if f is None else math.prod(f[:_MOST_AXES]) for f in factors)
    coordinate = as_counts(fields.get("_coordinate_on_dim"))
    if not coordinate or not len(coordinate) == len(shape) <= _MOST_AXES:
        return None
    if any(at >= size for at, size in zip(coordinate, shape, strict=True)):
        return None
    rank, everyone = fields.get("_rank"), _items(fields.get("_flatten_rank_map"))
    return Mesh(shape, coordinate, rank if is_count(rank) else None, len(everyone))


def _cuts(dimensions: int, mesh: Mesh, spec: dict[str | None, Any]) -> dict[int, list[int]] | None:
    """The mesh's axes that cut each dimension, in the order in which they do.

    That is from left to right, but FSDP cuts after tensor parallelism, and says so by a strided
    shard whose factor is the number of parts that there were by then.
    """
    placements = _items(spec.get("placements"))
    if len(placements) != len(mesh.shape):
        return None
    cuts: dict[int, list[int]] = {}
    for axis, placement in reversed(list(enumerate(placements))):
        kind = placement.path.rpartition(".")[2] if type(placement) is Call else ""
        if kind == "Replicate":
            continue
        fields = _fields(placement)
        dimension, factor = fields.get("dim"), fields.get("split_factor", 1)
        if kind not in ("Shard", "_StridedShard") or type(dimension) is not int:
            return None
        if not -dimensions <= dimension < dimensions:
            return None
        axes = cuts.setdefault(dimension % dimensions, [])
        counts = [math.prod(mesh.shape[a] for a in axes[:n]) for n in range(len(axes) + 1)]
        if not is_count(factor) or factor not in counts:
            return None
        axes.insert(counts.index(factor), axis)
    for entry in _items(spec.get("shard_order")):  # newer versions may state another order
        if type(entry) is Call and len(entry.args) == 2 and is_count(entry.args[0]):
            stated = list(as_counts(entry.args[1]) or ())
            if sorted(stated) == cuts.get(entry.args[0]):
                cuts[entry.args[0]] = stated
    return cuts
