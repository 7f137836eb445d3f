"""torchsnapshot: payloads of raw tensors or pickled objects, and `.snapshot_metadata` last."""

import math
import os
import posixpath
import re
from collections import defaultdict
from functools import partial
from typing import Any
from urllib.parse import unquote

from ckptd.formats import dtypes, snapshot_metadata
from ckptd.formats.description import (
    Description,
    Sliced,
    Storage,
    Tensor,
    contiguous_strides,
    damage,
    opaque,
    truncated,
)
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Mapping
from ckptd.formats.reader import Reader
from ckptd.formats.snapshot_metadata import Entry, Payload
from ckptd.layouts import slices
from ckptd.layouts.folder import Folder
from ckptd.layouts.save import Part, Save, join_name
from ckptd.types.findings import finding
from ckptd.types.text import listing, shorten

METADATA = ".snapshot_metadata"
_SHARED = frozenset({"batched", "replicated", "replicated_sharded", "sharded"})
_SLAB = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CONTAINERS = ("dict", "OrderedDict", "list")

Path = tuple[str, ...]


def holds_payloads(subdirectory: str) -> bool:
    return subdirectory in _SHARED or subdirectory.isdecimal()


def owns(folder: Folder, name: str) -> bool:
    """Whether a name is the snapshot's own.

    A numbered directory is a rank's only in a snapshot. Elsewhere it may be a step.
    """
    is_snapshot = METADATA in folder.files or folder.is_step or "batched" in folder.subdirectories
    return name == METADATA or (is_snapshot and holds_payloads(name))


def claims(folder: Folder) -> bool:
    if METADATA in folder.files:
        return True
    if not (folder.subdirectories and all(map(holds_payloads, folder.subdirectories))):
        return False
    if "batched" not in folder.subdirectories:
        return folder.a_sibling_has(METADATA)
    try:
        slabs = folder.fs.entries(os.path.join(folder.path, "batched"))
    except OSError:
        return False
    return any(_SLAB.fullmatch(slab.name) for slab in slabs)


def check(save: Save, folder: Folder) -> None:
    marker = folder.prefix + METADATA
    if not save.require(marker, "torchsnapshot writes it last"):
        return
    save.members[marker].is_vouched_for = True
    if (metadata := save.describe(marker, snapshot_metadata.describe)) is None:
        return
    entries = _by_path(metadata.root)
    by_file: dict[str, dict[Payload, str]] = defaultdict(dict)
    for path, entry in entries.items():
        for payload in entry.payloads:
            by_file[posixpath.normpath(payload.file)][payload] = join_name(map(unquote, path))

    held: dict[Payload, Any] = {}
    members = []
    for file, names in sorted(by_file.items()):
        if posixpath.isabs(file) or ".." in file.split("/") or file == METADATA:
            message = f"The metadata points outside its payloads, at {shorten(file)}."
            save.report("malformed", message, marker)
        elif save.require(
            folder.prefix + file, f"the metadata puts {listing(list(names.values()), 2)} in it"
        ):
            members.append(member := save.members[folder.prefix + file])
            member.is_vouched_for = True
            held |= _read(save, member.path, names)
    stale = (
        path
        for path in save.members
        if path.startswith(folder.prefix + "batched/")
        and path.removeprefix(folder.prefix) not in by_file
    )
    save.ignore(list(stale), "which the metadata does not name")

    leaves = {path: _leaf(save, marker, path, entry, held) for path, entry in entries.items()}
    root = _nest(entries, leaves)
    save.parts[folder.steps] = Part(root, members)
    save.markers.append((save.members[marker], members))
    if save.step is None:
        steps = (tree.saved_step(node) for node in (root, *root.flat[1::2]))
        save.step = next((step for step in steps if step is not None), None)


def _by_path(entries: list[Entry]) -> dict[Path, Entry]:
    """Key the entries by their paths in the joined object.

    What is rank 0's or shared is at the top. Each other rank's own is under `rank_R`.
    """
    found: dict[Path, Entry] = {}
    for entry in entries:
        if entry.rank and not entry.is_shared:
            found[f"rank_{entry.rank}", *entry.path] = entry
        elif (first := found.setdefault(entry.path, entry)) is not entry:
            first.payloads += entry.payloads
    return found


def _read(save: Save, path: str, names: dict[Payload, str]) -> dict[Payload, Any]:
    """The node for each payload in one file."""
    payload, name = next(iter(names.items()))
    if save.members[path].description or save.members[path].refusal:
        return {}  # another layout has claimed it
    if payload.serializer != "torch_save" or payload.span:
        description = save.describe(path, partial(_describe_raw, names))
        return description.root if description else {}
    if (description := save.weights(path)) is None:
        return {}
    for tensor in description.tensors:
        tensor.name = f"{name}/{tensor.name}".removesuffix("/")
    is_plain = payload.origin is not None and len(description.tensors) == 1
    return {payload: description.tensors[0] if is_plain else description.root}


def _describe_raw(names: dict[Payload, str], reader: Reader, file_name: str) -> Description:
    """Describe a file of raw payloads.

    The description's `root` maps each payload that is a plain tensor to that tensor.
    """
    whole, at = opaque(reader.size_bytes), 0
    whole.root = {}
    whole.findings.append(finding("no_checksum", "torchsnapshot stores no checksums of tensors."))
    for payload in sorted(names, key=lambda payload: payload.span or (0, 0)):
        is_plain = payload.serializer == "buffer_protocol" and payload.dtype in dtypes.DTYPES
        size = math.prod(payload.shape) * dtypes.lookup(payload.dtype).size_bytes
        name = names[payload]
        start, end = payload.span or (0, size if is_plain else reader.size_bytes)
        if end > reader.size_bytes:
            due = max(end, *(other.span[1] for other in names if other.span), 0)
            cut = truncated(reader.size_bytes, due, f"in tensor '{name}'", exact=True, tensor=name)
            cut.remains = lambda: whole
            raise cut
        if (start < at and end > start) or end < start or (is_plain and end - start != size):
            message = f"The metadata puts '{name}' in bytes {start:,} to {end:,}, which do not fit."
            raise damage("malformed", message, offset=start, tensor=name)
        at = max(at, end)
        if is_plain:
            storage, strides = Storage(name, size, start), contiguous_strides(payload.shape)
            storage.tensors.append(Tensor(name, payload.dtype, payload.shape, strides, storage))
            whole.root[payload] = storage.tensors[0]
            whole.storages.append(storage)
            whole.tensors += storage.tensors
    return whole


def _leaf(save: Save, marker: str, path: Path, entry: Entry, held: dict[Payload, Any]) -> Any:
    if entry.kind in _CONTAINERS:
        return [] if entry.kind == "list" else Mapping()
    if not entry.payloads:
        return entry.value
    first, name = entry.payloads[0], join_name(map(unquote, path))
    boxes = {p.origin: p.shape for p in entry.payloads if p.origin is not None}
    if not boxes or (first in held and type(held[first]) is not Tensor):
        return held.get(first, Sliced("unknown", (1,), []))
    if len({(p.dtype, len(p.shape), p.origin is None) for p in entry.payloads}) > 1:
        save.mixed(f"The slices of tensor '{name}' differ in dtype or in dimensions.", marker, name)
        return None
    ends = ([at + n for at, n in zip(*box, strict=True)] for box in boxes.items())
    sliced = Sliced(first.dtype, tuple(map(max, zip(*ends, strict=True))), [])
    if problem := slices.gap(sliced.shape, boxes):
        save.report(
            "missing_data", f"The slices of tensor '{name}' {problem}.", marker, tensor=name
        )
    for payload in dict.fromkeys(entry.payloads):
        if type(tensor := held.get(payload)) is not Tensor:
            continue
        if (tensor.dtype, tensor.shape) == (payload.dtype, payload.shape):
            slices.add(sliced, name, payload.origin or (), tensor)
        else:
            save.mixed(f"{payload.file} is not the slice of '{name}' that is listed.", marker, name)
    return slices.simplest(sliced)


def _nest(entries: dict[Path, Entry], leaves: dict[Path, Any]) -> Mapping:
    """Build the saved object from its entries.

    A dict's entry lists its keys, which tells the key 0 from the key "0".
    """
    root = Mapping()
    nodes: dict[Path, Any] = {(): root}
    keys = {path: {str(key): key for key in entry.keys} for path, entry in entries.items()}
    listed: dict[Path, dict[str, Any]] = defaultdict(dict)
    for whole in entries:
        for path in (whole[:depth] for depth in range(1, len(whole) + 1)):
            if path in nodes:
                continue
            node = nodes[path] = leaves[path] if path in leaves else Mapping()
            step, parent = unquote(path[-1]), nodes[path[:-1]]
            if type(parent) is Mapping:
                parent.flat += [keys.get(path[:-1], {}).get(step, step), node]
            elif type(parent) is list:
                listed[path[:-1]][step] = node
    for path, items in listed.items():
        nodes[path] += [items[step] for step in sorted(items, key=lambda step: (len(step), step))]
    return root
