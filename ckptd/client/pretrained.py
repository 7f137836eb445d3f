"""Fetching a version as a directory that engines open, without its optimizer.

The directory is also the base of the next version's deltas.
A delta is taken against the save's own bytes. Most of them lie unchanged in the directory's shards,
and a list says where. The rest, such as all that was cast, are kept in one file beside the list.
Each is checked against its digest when it is used, so a damaged or missing base costs only bytes.
"""

import bisect
import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from ckptd.client import export, fetch, writing
from ckptd.client.transfer import Base
from ckptd.client.versions import Version, outline_of
from ckptd.formats import dtypes
from ckptd.formats.description import Storage, Tensor, contiguous_strides
from ckptd.formats.pickles import tree
from ckptd.models import directory, shards
from ckptd.models.directory import Plan
from ckptd.objects import values
from ckptd.objects.flatten import Weight, tensors_of
from ckptd.objects.options import Options
from ckptd.objects.outline import Outline, StorageMap
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk, Manifest

_BASE_FILES = _LIST, _REST = ".ckptd/pieces", ".ckptd/rest"

_Run = tuple[int, int, str, int]  # its start and end in a save's file; a shard, and the start there


def put(
    version: Version,
    dest: str,
    options: Options,
    *,
    progress: bool,
    earlier: Path | None,
    force: bool = False,
) -> list[str]:
    """Put a checked model at `dest`, synced, or leave that as it was. Returns notes for the user.

    The version must have been resolved with its chunks. `earlier` is a directory that this function
    wrote, to take deltas against; by default, what is at `dest` now.
    """
    manifest = version.manifest
    paths = [file.path for file in manifest.files] if manifest.is_directory else []
    outline = outline_of(version, options.select)
    with fetch.as_plain_error(dest):
        target = fetch.directory_target(dest)
        if options.base and target.exists() and target.samefile(options.base):
            raise CkptdError(f"{dest} is the base itself. Give another directory to write to.")
        earlier = earlier or target
        planned = directory.plan(
            outline.root, paths, lambda wanted: export.read_files(version, wanted, earlier), options
        )
        names = {*planned.shards, *planned.files, *_BASE_FILES}
        if not planned.merge:  # whose files are not known yet
            fetch.require_replaceable(target, names)
        labels = _labelled(planned, _chunks(version, outline, planned, options.select))
        bar = writing.progress_bar(version, list(labels), progress)
        with fetch.part_directory(target) as part, bar as advance:
            source, new = part / "source", part / "new"
            shutil.rmtree(new, ignore_errors=True)
            writing.fill(source, version, list(labels), advance, bases=_bases(earlier, labels))
            with export.arrays_in(source, version, outline) as arrays:
                directory.write(new, planned, arrays)
            if not version.local_path:  # else the next version will not cross a network either
                _record(new, planned, labels, source, manifest)
            fetch.require_replaceable(target, names | {path.name for path in new.iterdir()})
            fetch.place(new, target, force=force)
    return planned.notes


def _chunks(version: Version, outline: Outline, planned: Plan, select: str | None) -> list[Chunk]:
    """Return the chunks that hold the planned weights.

    Small tensors share chunks with their neighbours, so the daemon is asked for an outline of the
    weights' branch alone.
    """
    wanted = {tensor.storage for weight in planned.weights for tensor in weight.tensors}
    branches = [
        name.split("/")[:-1]
        for name, node, *_ in tree.walk(outline.root)
        if (array := values.plain_array(node)) is not None
        and any(tensor.storage in wanted for tensor in tensors_of(array))
    ]
    shared = takewhile(lambda steps: len(set(steps)) == 1, zip(*branches, strict=False))
    if not (branch := [steps[0] for steps in shared]):
        return outline.chunks
    above = (select or "").strip("/")
    return outline_of(version, "/".join([above, *branch] if above else branch)).chunks


def _labelled(planned: Plan, chunks: list[Chunk]) -> dict[Chunk, str]:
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


def _bases(earlier: Path, labels: dict[Chunk, str]) -> dict[Chunk, Base]:
    """Find a base for each chunk in a directory that `_record` has written to.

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


def _record(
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
                rest.write(Base(str(source / manifest.files[chunk.file].path), *chunk[1:4]).read())
            rows.append([label, *places[chunk.digest], chunk.size_bytes, chunk.digest.hex()])
    (top / _LIST).write_text(json.dumps(rows, separators=(",", ":")))


def _runs(top: Path, planned: Plan) -> dict[int, list[_Run]]:
    """Find the ranges of each of the save's files that the shards hold unchanged, in order."""
    runs: dict[int, list[_Run]] = defaultdict(list)
    for name, weights in () if planned.merge else planned.shards.items():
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
