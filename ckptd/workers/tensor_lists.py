"""Listing the tensors of a save that has no mirror. It parses the save, so it runs in a worker."""

from collections.abc import Iterator

from ckptd.formats import dtypes
from ckptd.formats.description import OtherFormat, Sliced
from ckptd.formats.pickles import tree
from ckptd.formats.reader import SourceChanged
from ckptd.layouts import slices
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import FileSystem
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Save
from ckptd.types.manifest import LostTensor, TensorEntry
from ckptd.types.report import Severity


def entries_of(
    checkpoint: Checkpoint, fs: FileSystem
) -> tuple[list[TensorEntry], list[LostTensor]]:
    """List the tensors as far as a damaged save names them, and those that it has lost.

    Offsets are in its own files.
    """
    try:
        with open_save(checkpoint, fs=fs, lenient=True) as save:
            entries = [
                t.entry(
                    file,
                    t.storage.offset + t.offset_bytes if t.storage and t.storage.offset else None,
                    description.big_endian,
                )
                for file, (_, description) in enumerate(save.described)
                for t in description.tensors
            ]
            is_damaged = any(item.severity is Severity.INVALID for item in save.all_findings())
            return entries, [*_cut_off(save), *_absent(save)] if is_damaged else []
    except (OSError, OtherFormat, SourceChanged):
        return [], []


def _cut_off(save: Save) -> Iterator[LostTensor]:
    """Yield the tensors whose bytes are not all in their file. No values are read."""
    for file, (member, description) in enumerate(save.described):
        end = save.reader(member.file).size_bytes
        for tensor in description.tensors:
            if not ((storage := tensor.storage) and tensor.elements and storage.inline is None):
                continue
            span_bytes = -(-tensor.span_elements * dtypes.lookup(tensor.dtype).bits // 8)
            if storage.offset is None:
                yield LostTensor(tensor.name, f"its data is missing from {member.path}", file=file)
            elif storage.offset + (storage.packed_bytes or tensor.offset_bytes + span_bytes) > end:
                yield LostTensor(tensor.name, f"cut off in {member.path}", file=file)


def _absent(save: Save) -> Iterator[LostTensor]:
    """Yield the tensors of which only the metadata or an index has the whole."""
    for name, node, *_ in tree.walk(save.root):
        if type(node) is Sliced:
            boxes = {origin: tensor.shape for origin, tensor in node.slices}
            name = node.slices[0][1].name if node.slices else name
            if node.dtype == "unknown":  # an item that is no tensor
                yield LostTensor(name, "its data is missing")
            elif gap := slices.gap(node.shape, boxes):
                why = f"its slices {gap}" if boxes else "its data is missing"
                yield LostTensor(name, why, node.dtype, node.shape)
    listed = {tensor.name.rpartition("/")[2] for tensor in save.tensors}
    yield from (LostTensor(name, why) for name, why in save.absent.items() if name not in listed)
