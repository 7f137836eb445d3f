"""torch.distributed.checkpoint, as FSDP, torchtitan and Megatron use it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from ckptd.formats import dcp_metadata, dcp_shard, zip_read
from ckptd.formats.dcp_likeness import Likenesses
from ckptd.formats.dcp_metadata import Entry, Metadata
from ckptd.formats.dcp_shard import Held
from ckptd.formats.description import Description, Sliced, Tensor, opaque, truncated
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.dcp_slices import Chunk, Shape
from ckptd.formats.reader import Reader
from ckptd.layouts import slices
from ckptd.layouts.folder import Folder
from ckptd.layouts.joining import by_rank
from ckptd.layouts.kinds import ranks
from ckptd.layouts.save import Part, Save, join_name
from ckptd.types.text import listing, shorten

_SHARD = re.compile(r"__(\d{1,6})_\d+\.distcp")
_RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")
OWN = re.compile(r".*\.(distcp|metadata)")
_ITEMS_AHEAD = 8192


def claims(folder: Folder) -> bool:
    if folder.has(_SHARD) or folder.has(_RANK_METADATA):
        return True
    return ".metadata" in folder.files and b"torch.distributed" in folder.head(".metadata")[:200]


def check(save: Save, folder: Folder) -> None:
    shards = [folder.prefix + match[0] for match in folder.matching(_SHARD)]
    sources = _metadata_files(save, folder)
    described = [save.describe(path, dcp_metadata.describe) for path in sources]
    if not sources or None in described:
        for path in shards:
            save.describe(path, _describe_alone)
        return
    for path, description in zip(sources, described, strict=True):
        assert description
        description.loader, save.members[path].is_vouched_for = "dcp", True
    metadata = _merge([d.root for d in described if d])

    keys, likenesses = metadata.columns.keys, Likenesses()
    held: list[Tensor | Held | None] = [None] * len(keys)  # by row
    paths = []
    for file, rows in _announced(save, folder, metadata):
        path = folder.prefix + posixpath.normpath(file)
        if posixpath.isabs(file) or ".." in file.split("/"):
            save.report(
                "malformed",
                f"The metadata points outside its directory, at {shorten(file)}.",
                sources[0],
            )
        elif path not in save.members:
            names = listing([keys[row] for row in rows], 2)
            save.require(path, f"{_whose(file)}the metadata puts {names} in it")
        else:
            if save.members[path].description or save.members[path].refusal:
                save.report(
                    "malformed",
                    f"The metadata names {path}, which is not a shard of its own.",
                    sources[0],
                )
                continue
            paths.append(path)
            save.members[path].is_vouched_for = True
            items = {row: metadata.item(row) for row in rows}
            if description := save.describe(path, partial(dcp_shard.describe, items, likenesses)):
                for row, part in description.root.items():
                    held[row] = part
                description.root.clear()
    save.ignore(sorted(set(shards) - set(paths)), "which the metadata does not name")

    by_key = metadata.rows_by(keys)
    joiner = _Joiner(save, sources[0], metadata, held)
    branches = [(e.path, joiner.leaf(e, by_key[key])) for key, e in metadata.entries.items()]
    root, members = tree.nest(branches), [save.members[path] for path in paths]
    save.parts[folder.steps] = Part(root, members)
    if len(sources) == 1:
        save.markers.append((save.members[sources[0]], members))
    if save.step is None:
        save.step = tree.saved_step(root)


def _announced(
    save: Save, folder: Folder, metadata: Metadata
) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield each file with its items' rows. The reads of some files at a time are announced."""
    batch, count = list[tuple[str, Sequence[int]]](), 0
    for file, rows in sorted(metadata.rows_by(metadata.columns.files).items()):
        if member := save.members.get(folder.prefix + file):
            save.expect(member.file, dcp_shard.frames(map(metadata.item, rows)))
        batch.append((file, rows))
        if (count := count + len(rows)) >= _ITEMS_AHEAD:
            yield from batch
            batch, count = [], 0
    yield from batch


def _describe_alone(reader: Reader, file_name: str) -> Description:
    """Describe a shard that has no metadata. It can only be seen to end with an item."""
    size = reader.size_bytes
    is_of_zips = reader.read(0, 4) == zip_read.LOCAL_MAGIC and size >= zip_read.END.size
    if is_of_zips and reader.read(size - zip_read.END.size, 4) != zip_read.END_MAGIC:
        raise truncated(size, size + 1, "within an item", exact=False)
    return opaque(size)


def _whose(file: str) -> str:
    match = _SHARD.fullmatch(file)
    return f"it is rank {match[1]}'s, and " if match else ""


def _metadata_files(save: Save, folder: Folder) -> list[str]:
    """List the metadata files: one, or one for each rank if there were no collectives."""
    by_rank = {int(m[1]): folder.prefix + m[0] for m in folder.matching(_RANK_METADATA)}
    if ".metadata" in folder.files:
        save.ignore(by_rank.values(), "since there is a .metadata")
        return [folder.prefix + ".metadata"]
    if not by_rank:
        if "metadata.pkl" not in folder.files:  # another backend's, which ckptd cannot read
            save.require(folder.prefix + ".metadata", "it is written last")
        return []
    writers = max((int(match[1]) + 1 for match in folder.matching(_SHARD)), default=0)
    ranks.require_all(save, by_rank, writers, lambda rank: f"{folder.prefix}__{rank}.metadata")
    return [by_rank[rank] for rank in sorted(by_rank)]


def _merge(each: list[Metadata]) -> Metadata:
    merged, *others = each
    for metadata in others:
        for row in metadata.rows:
            merged.add(metadata.item(row))
        for key, entry in metadata.entries.items():
            first = merged.entries.setdefault(key, entry)
            if (first.dtype, first.shape) != (entry.dtype, entry.shape):
                first.is_local = True  # each rank saved a tensor of its own under this key
            elif first is not entry and first.chunks is not None and entry.chunks:
                first.chunks += entry.chunks
    return merged


class _Joiner:
    """Makes the value of each key from its items. Most tensors are cut as some other is."""

    def __init__(
        self, save: Save, source: str, metadata: Metadata, held: list[Tensor | Held | None]
    ) -> None:
        self._save, self._source, self._held, self._columns = save, source, held, metadata.columns
        self._tiling = lru_cache(64)(_tiling)

    def leaf(self, entry: Entry, rows: Sequence[int]) -> Any:
        save, source, name = self._save, self._source, join_name(map(str, entry.path))
        parts = [
            (row, part if isinstance(part, Held) else Held(part, [part]))
            for row in rows
            if (part := self._held[row])
        ]
        if entry.chunks is None or entry.is_local:
            for index, (_, part) in enumerate(parts):
                for inner in part.tensors:
                    inner.name = f"{name}/{inner.name}" if inner.name else name
                    inner.part = inner.part or ("copy" if index else "")
            if not rows:
                save.report("missing_data", f"The metadata gives no place for '{name}'.", source)
            if entry.is_local and parts:
                return self._apart(parts)
            return parts[0][1].root if parts else Sliced("unknown", (1,), [])

        origins = self._columns.origins
        placed = tuple(map(origins.__getitem__, rows))
        boxes, problem = self._tiling(entry.shape, tuple(entry.chunks), placed)
        sliced, firsts = Sliced(entry.dtype, entry.shape, []), dict[Shape, Tensor]()
        for row, part in parts:
            origin, tensor = origins[row] or (), part.tensors[0] if part.tensors else None
            expected = boxes.get(origin)
            if tensor and tensor.elements == 0:
                tensor.name, tensor.part = name, "empty slice"
            elif tensor is None or (tensor.dtype, tensor.shape) != (entry.dtype, expected):
                found = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "no tensor"
                file = self._columns.files[row]
                message = (
                    f"The metadata has '{name}' as {entry.dtype} {list(expected or ())}, but "
                    f"{file} holds {found}."
                )
                save.mixed(message, posixpath.join(posixpath.dirname(source), file), name)
            else:
                slices.add(sliced, name, origin, tensor)
                # With no collectives, each rank saves its own copy of what is not sharded.
                first = firsts.setdefault(origin, tensor)
                if first is not tensor and not slices.are_equal(save.arrays, first, tensor):
                    tensor.part = slices.DIFFERING
        if problem:
            is_one_ranks = _RANK_METADATA.fullmatch(posixpath.basename(source))
            code = "missing_file" if is_one_ranks else "missing_data"
            save.report(code, f"The slices of tensor '{name}' {problem}.", source, tensor=name)
        if any(tensor.part == slices.DIFFERING for _, tensor in sliced.slices):
            return self._apart(parts)
        return slices.simplest(sliced)

    def _apart(self, parts: list[tuple[int, Held]]) -> Any:
        """Keep each rank's own value, and a list of them where a rank has several."""
        held: dict[int, list[Any]] = defaultdict(list)
        for row, part in parts:
            match = _SHARD.fullmatch(self._columns.files[row])
            held[int(match[1]) if match else 0].append(part.root)
        return by_rank({rank: own if len(own) > 1 else own[0] for rank, own in held.items()})


def _tiling(
    shape: Shape, chunks: tuple[Chunk, ...], placed: tuple[Shape | None, ...]
) -> tuple[dict[Shape, Shape], str | None]:
    """The shape of each slice by its origin, and why those with a place do not tile the tensor."""
    boxes, origins = dcp_metadata.boxes(chunks), set(placed)
    return boxes, slices.gap(shape, {at: sizes for at, sizes in boxes.items() if at in origins})
