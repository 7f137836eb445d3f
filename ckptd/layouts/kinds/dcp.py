"""torch.distributed.checkpoint, as FSDP, torchtitan and Megatron use it."""

import posixpath
import re
from collections import defaultdict
from functools import partial
from typing import Any

from ckptd.formats import dcp_metadata, dcp_shard, zip_read
from ckptd.formats.dcp_metadata import Entry, Item, Metadata
from ckptd.formats.description import Description, Sliced, Tensor, opaque, truncated
from ckptd.formats.pickles import tree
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

    by_file: dict[str, list[Item]] = defaultdict(list)
    for item in metadata.items:
        by_file[item.file].append(item)
    held: dict[Item, Description] = {}
    paths = []
    for file, items in sorted(by_file.items()):
        path = folder.prefix + posixpath.normpath(file)
        if posixpath.isabs(file) or ".." in file.split("/"):
            save.report(
                "malformed",
                f"The metadata points outside its directory, at {shorten(file)}.",
                sources[0],
            )
        elif save.require(
            path, f"{_whose(file)}the metadata puts {listing([i.key for i in items], 2)} in it"
        ):
            if save.members[path].description or save.members[path].refusal:
                save.report(
                    "malformed",
                    f"The metadata names {path}, which is not a shard of its own.",
                    sources[0],
                )
                continue
            paths.append(path)
            save.members[path].is_vouched_for = True
            if description := save.describe(path, partial(dcp_shard.describe, items)):
                held |= description.root
    save.ignore(sorted(set(shards) - set(paths)), "which the metadata does not name")

    items_by_key: dict[str, list[Item]] = defaultdict(list)
    for item in metadata.items:
        items_by_key[item.key].append(item)
    branches = [
        (entry.path, _leaf(save, sources, key, entry, items_by_key[key], held))
        for key, entry in metadata.entries.items()
    ]
    root, members = tree.nest(branches), [save.members[path] for path in paths]
    save.parts[folder.steps] = Part(root, members)
    if len(sources) == 1:
        save.markers.append((save.members[sources[0]], members))
    if save.step is None:
        save.step = tree.saved_step(root)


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
    merged = Metadata({}, [item for metadata in each for item in metadata.items])
    for metadata in each:
        for key, entry in metadata.entries.items():
            first = merged.entries.setdefault(key, entry)
            if (first.dtype, first.shape) != (entry.dtype, entry.shape):
                first.is_local = True  # each rank saved a tensor of its own under this key
            elif first.slices is not None and entry.slices:
                first.slices |= entry.slices
    return merged


def _leaf(
    save: Save,
    sources: list[str],
    key: str,
    entry: Entry,
    items: list[Item],
    held: dict[Item, Description],
) -> Any:
    name = join_name(map(str, entry.path))
    parts = [(item, held[item]) for item in items if item in held]
    if entry.slices is None or entry.is_local:
        for index, (_, part) in enumerate(parts):
            for inner in part.tensors:
                inner.name = f"{name}/{inner.name}" if inner.name else name
                inner.part = inner.part or ("copy" if index else "")
        if not items:
            save.report("missing_data", f"The metadata gives no place for '{name}'.", sources[0])
        if entry.is_local and parts:
            return _apart(parts)
        return parts[0][1].root if parts else Sliced("unknown", (1,), [])

    sliced, placed = Sliced(entry.dtype, entry.shape, []), {item.origin for item in items}
    firsts: dict[slices.Shape, Tensor] = {}
    for item, part in parts:
        origin, tensor = item.origin or (), part.tensors[0] if part.tensors else None
        expected = entry.slices.get(origin)
        if tensor and tensor.elements == 0:
            tensor.name, tensor.part = name, "empty slice"
        elif tensor is None or (tensor.dtype, tensor.shape) != (entry.dtype, expected):
            found = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "no tensor"
            message = (
                f"The metadata has '{name}' as {entry.dtype} {list(expected or ())}, but "
                f"{item.file} holds {found}."
            )
            save.mixed(message, posixpath.join(posixpath.dirname(sources[0]), item.file), name)
        else:
            slices.add(sliced, name, origin, tensor)
            # With no collectives, each rank saves its own copy of what is not sharded.
            if not slices.are_equal(save.arrays, firsts.setdefault(origin, tensor), tensor):
                tensor.part = slices.DIFFERING
    boxes = {origin: shape for origin, shape in entry.slices.items() if origin in placed}
    if problem := slices.gap(entry.shape, boxes):
        code = (
            "missing_file"
            if _RANK_METADATA.fullmatch(posixpath.basename(sources[0]))
            else "missing_data"
        )
        save.report(code, f"The slices of tensor '{name}' {problem}.", sources[0], tensor=name)
    if any(tensor.part == slices.DIFFERING for _, tensor in sliced.slices):
        return _apart(parts)
    return slices.simplest(sliced)


def _apart(parts: list[tuple[Item, Description]]) -> Any:
    """Keep each rank's own value, and a list of them where a rank has several."""
    held: dict[int, list[Any]] = defaultdict(list)
    for item, part in parts:
        held[int(match[1]) if (match := _SHARD.fullmatch(item.file)) else 0].append(part.root)
    return by_rank({rank: own if len(own) > 1 else own[0] for rank, own in held.items()})
