"""What lets a converted directory be the base of the next version's deltas.

A delta is taken against the save's own bytes. Most of them lie unchanged in the directory's shards,
and a list says where. The rest, such as all that was cast, are kept in one file beside the list.
Each is checked against its digest when it is used, so a damaged or missing base costs only bytes.
"""

import bisect
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ckptd.client.transfer import Base
from ckptd.formats import dtypes
from ckptd.formats.description import Storage, Tensor, contiguous_strides
from ckptd.models import shards
from ckptd.models.directory import Plan
from ckptd.objects.flatten import Weight
from ckptd.objects.outline import StorageMap
from ckptd.types.manifest import Chunk, Manifest

FILES = _LIST, _REST = ".ckptd/pieces", ".ckptd/rest"

_Run = tuple[int, int, str, int]  # its start and end in a save's file; a shard, and the start there


def labelled(planned: Plan, chunks: list[Chunk]) -> dict[Chunk, str]:
    """Label each chunk that holds weights, so that its counterpart in any version is found."""
    numbers: dict[Storage, int] = {}
    for weight in planned.weights:
        for tensor in weight.tensors:
            assert tensor.storage
            numbers.setdefault(tensor.storage, len(numbers))
    storage_map = StorageMap(numbers)
    return {
        chunk: f"{numbers[storage]}+{max(0, chunk.offset - (storage.offset or 0))}"
        for chunk in chunks
        for storage in storage_map.storages_in(chunk)[:1]
    }


def bases(earlier: Path, labels: dict[Chunk, str]) -> dict[Chunk, Base]:
    """Find a base for each chunk in a directory that `record` has written to.

    That is a range with the same digest, or else the one with the same label.
    """
    try:
        held = {
            label: Base(str(earlier / name), int(offset), int(size), bytes.fromhex(digest))
            for label, name, offset, size, digest in json.loads((earlier / _LIST).read_bytes())
        }
    except (OSError, ValueError, TypeError):
        return {}
    by_digest = {base.digest: base for base in held.values()}
    found = ((p, by_digest.get(p.digest, held.get(label))) for p, label in labels.items())
    return {chunk: base for chunk, base in found if base and base.size_bytes == chunk.size_bytes}


def record(
    top: Path, planned: Plan, labels: dict[Chunk, str], source: Path, manifest: Manifest
) -> None:
    """Write the list, and the chunks that the shards lack, into the new directory `top`.

    `source` holds the save's files, from which that directory was written.
    """
    runs, rows = _runs(top, planned), []
    places: dict[bytes, tuple[str, int]] = {}
    for chunk in labels:
        before = bisect.bisect(runs[chunk.file], chunk.offset, key=lambda run: run[0])
        for start, end, name, at in runs[chunk.file][max(0, before - 1) : before]:
            if chunk.offset + chunk.size_bytes <= end:
                places[chunk.digest] = name, at + chunk.offset - start
    (top / _LIST).parent.mkdir()
    with open(top / _REST, "wb") as rest:
        for chunk, label in labels.items():
            if chunk.digest not in places:
                places[chunk.digest] = _REST, rest.tell()
                rest.write(Base(str(source / manifest.files[chunk.file].path), *chunk[1:]).read())
            rows.append([label, *places[chunk.digest], chunk.size_bytes, chunk.digest.hex()])
    (top / _LIST).write_text(json.dumps(rows, separators=(",", ":")))


def _runs(top: Path, planned: Plan) -> dict[int, list[_Run]]:
    """Find the ranges of each of the save's files that the shards hold unchanged, in order."""
    runs: dict[int, list[_Run]] = defaultdict(list)
    for name, weights in planned.shards.items():
        for key, at in shards.offsets_in(top / name).items():
            width = dtypes.lookup(weights[key].dtype).size_bytes
            for first, tensor in _unchanged(weights[key]):
                if tensor.storage and tensor.storage.offset is not None:
                    start = tensor.storage.offset + tensor.offset_bytes
                    run = start, start + tensor.elements * width, name, at + first * width
                    runs[tensor.storage.file].append(run)
    for each in runs.values():
        each.sort()
    return runs


def _unchanged(weight: Weight) -> Iterator[tuple[int, Tensor]]:
    """Yield each stored tensor that is a run of the weight's elements, after its start."""
    first = 0
    for array in () if weight.compute else weight.sources:
        for origin, tensor in [((), array)] if isinstance(array, Tensor) else array.slices:
            is_rows = tensor.shape[1:] == array.shape[1:]
            if is_rows and tensor.strides == contiguous_strides(tensor.shape):
                yield first + sum(origin[:1]) * math.prod(array.shape[1:]), tensor
        first += array.elements
