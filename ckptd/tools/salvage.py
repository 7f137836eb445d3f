"""`salvage`: the tensors that survived in a damaged checkpoint.

A tensor survives if all its bytes are there and nothing speaks against them. Nothing stands in
for one that did not: its key is dropped, or its place in a sequence holds None.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from ckptd.formats import dtypes, recursion
from ckptd.formats.description import Description, Sliced, Storage, Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call, Mapping
from ckptd.formats.pickles.tensors import TensorReader, attributes
from ckptd.formats.reader import Reader, Window
from ckptd.formats.recursion import Task
from ckptd.layouts import slices
from ckptd.layouts.save import Save
from ckptd.objects import to_safetensors, to_torch
from ckptd.tools import convert, source, target
from ckptd.types.errors import BadCheckpoint
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.report import Finding, Severity
from ckptd.verify import byte_order, rules, single_pass

_LOST = object()


@dataclass
class Salvaged:
    """What was written and what was lost, as `salvage --json` prints it."""

    kept: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # why, by name
    unverified: list[str] = field(default_factory=list)  # kept, with no checksum to vouch for them
    findings: list[Finding] = field(default_factory=list)  # the damage, which may have taken more


def salvage(src: str, dst: str, *, lossy: bool = False) -> Salvaged:
    with target.new_file(dst, src) as file, source.opened(src, lenient=True) as save:
        result = Salvaged(
            findings=[f for f in save.all_findings() if f.severity is not Severity.NOTE]
        )
        damage = _Damage(save, result.findings)
        for name, node, arrays, _ in tree.walk(save.root):
            if any(name[:at] in result.lost for at, letter in enumerate(name) if letter == "/"):
                result.lost[name] = "it is an attribute of a lost tensor"
            elif why := damage.of(node, arrays):
                result.lost[name] = why
            else:
                result.kept.append(name)
                held = [tensor for _, tensor in node.slices] if type(node) is Sliced else arrays
                if any(
                    t.storage and t.storage.crc is None and t.storage.inline is None for t in held
                ):
                    result.unverified.append(name)
        seen = {name.rpartition("/")[2] for name in (*result.kept, *result.lost)}
        result.lost |= {name: why for name, why in save.absent.items() if name not in seen}
        if not result.kept:
            cause = "".join(f" {item.message}" for item in result.findings[:1])
            raise BadCheckpoint(f"No tensor can be recovered from {src}.{cause}")
        root = recursion.run(_Pruner(damage).prune(save.root))
        if convert.natural_format(save, dst) == "torch":
            left_out = to_torch.write(
                file, root, save.arrays, None, lambda s: s not in damage.bad, lossy=lossy
            )
        else:
            metadata = convert.metadata_of(save)
            left_out = to_safetensors.write(
                file, root, save.arrays, None, metadata, "tensor", lossy=lossy
            )
    result.lost |= {
        name: f"it is {left_out[name]}, which {dst} cannot hold"
        for name in result.kept
        if name in left_out
    }
    result.kept = [name for name in result.kept if name not in left_out]
    result.unverified = [name for name in result.unverified if name not in left_out]
    return result


class _Damage:
    """Finds the damaged ranges of each storage of a save."""

    def __init__(self, save: Save, findings: list[Finding]) -> None:
        self.bad: dict[Storage, list[tuple[int, int, str]]] = {}  # ranges of each, with the reason
        for member, description in save.described:
            reader = save.reader(member.file)
            if not description.order_is_known and (
                backwards := byte_order.findings(reader, description)
            ):
                raise BadCheckpoint(f"{backwards[0].message} {backwards[0].hint}")
            findings += [
                replace(item, file=member.path)
                for item in self._survey(reader, description, member.refusal is not None)
            ]

    def _survey(self, reader: Reader, description: Description, is_cut: bool) -> list[Finding]:
        # Space that was set aside and never filled reads as zeros.
        end = _end_of_content(reader) if is_cut else reader.size_bytes
        whole = []
        for storage in description.storages:
            if storage.offset is None:
                continue
            stored_bytes = (
                storage.size_bytes if storage.packed_bytes is None else storage.packed_bytes
            )
            if storage.offset + stored_bytes <= (end if storage.crc is None else reader.size_bytes):
                whole.append(storage)
            else:
                start = end - storage.offset if storage.packed_bytes is None else 0
                self._mark(storage, start, storage.size_bytes, "cut off")
        if not description.checksummed and any(s.offset is None for s in description.storages):
            self._mark_zeros_beside_lost_labels(reader, whole)
        intact = replace(
            description, storages=whole, tensors=[t for storage in whole for t in storage.tensors]
        )
        seen = single_pass.observe(reader, intact)
        found = [*rules.checksum_findings(intact, seen)]
        for storage in whole:
            if storage in seen.undecodable or storage.crc not in (None, seen.crcs.get(storage, 0)):
                self._mark(storage, 0, storage.size_bytes, "its checksum does not match")
        for item in rules.zeroed(intact, seen):
            found.append(item)
            holes = [hole[:2] for hole in seen.holes if hole.start == item.offset]
            for start, stop in holes or [(0, reader.size_bytes)]:
                for storage in description.storages:
                    at = storage.offset or 0
                    self._mark(storage, start - at, stop - at, "overwritten with zeros")
        return found

    def _mark_zeros_beside_lost_labels(self, reader: Reader, storages: list[Storage]) -> None:
        """Mark the zeros at the end of a storage as damage, if the next label is zeros too.

        A hole that took the label between two storages took their ends too, however short.
        """
        for storage in storages:
            start, size = storage.offset or 0, storage.size_bytes
            if storage.packed_bytes is None and reader.read(start + size, 8) == bytes(8):
                tail = Window(reader, start, size)
                if (kept := _end_of_content(tail, least_zeros=4)) < size:
                    self._mark(storage, kept, size, "overwritten with zeros")

    def _mark(self, storage: Storage, start: int, end: int, why: str) -> None:
        if start < storage.size_bytes and end > 0:
            self.bad.setdefault(storage, []).append((start, end, why))

    def of(self, node: Any, arrays: list[Tensor]) -> str | None:
        """Say why a tensor is lost, or return None if it survived."""
        if type(node) is Sliced:
            if slices.gap(node.shape, {origin: tensor.shape for origin, tensor in node.slices}):
                return "some of its slices are missing"
            arrays = [tensor for _, tensor in node.slices]
        for tensor in arrays:
            if (storage := tensor.storage) and tensor.elements and storage.inline is None:
                if storage.offset is None:
                    return "its data is missing"
                size = -(-tensor.span_elements * dtypes.lookup(tensor.dtype).bits // 8)
                for start, end, why in self.bad.get(storage, ()):
                    if start < tensor.offset_bytes + size and tensor.offset_bytes < end:
                        return why
            elif storage and storage.offset is None and storage.inline is None:
                self.bad.setdefault(storage, [])  # an empty tensor needs none of it
        return None


def _end_of_content(reader: Reader, least_zeros: int = 4096) -> int:
    """Return where the content ends: before its last zeros, if there are so many."""
    end = reader.size_bytes
    while end and not (
        kept := reader.read(start := max(0, end - CHUNK_BYTES), end - start).rstrip(b"\0")
    ):
        end = start
    end = start + len(kept) if end else 0
    return end if reader.size_bytes - end >= least_zeros else reader.size_bytes


class _Pruner:
    """Takes the lost tensors out. Lists, dicts and objects are changed in place."""

    def __init__(self, damage: _Damage) -> None:
        self._damage = damage
        self._done: dict[int, tuple[Any, Any]] = {}

    def prune(self, node: Any) -> Task:
        if id(node) in self._done:
            return self._done[id(node)][1]
        if (arrays := TensorReader().read(node, "")) or type(node) is Sliced:
            if self._damage.of(node, arrays):
                return _LOST
            if type(node) is Call and (state := attributes(node)) is not None:
                self._done[id(node)] = node, node
                node.args = (
                    *node.args[:3],
                    None if (kept := (yield self.prune(state))) is _LOST else kept,
                )
            return node
        if type(node) not in (Mapping, list, tuple, Call):
            return node
        self._done[id(node)] = node, node
        is_call = type(node) is Call
        below = node.flat if type(node) is Mapping else node
        items = []
        for item in [node.args, node.state, node.items, node.entries] if is_call else below:
            items.append((yield self.prune(item)))
        if type(node) is Mapping:
            pairs = zip(items[::2], items[1::2], strict=True)
            kept = (pair for pair in pairs if pair[0] is not _LOST and pair[1] is not _LOST)
            node.flat = Mapping.of(kept).flat
            return node
        items = [None if item is _LOST else item for item in items]
        if is_call:
            node.args, node.state, node.items, node.entries = items
        elif type(node) is list:
            node[:] = items
        else:
            self._done[id(node)] = node, tuple(items)
        return self._done[id(node)][1]
