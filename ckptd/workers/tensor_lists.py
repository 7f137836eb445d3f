"""Listing the tensors of a save that has no mirror. It parses the save, so it runs in a worker."""

from ckptd.formats.description import OtherFormat
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import FileSystem
from ckptd.layouts.opening import open_save
from ckptd.types.manifest import TensorEntry


def entries_of(checkpoint: Checkpoint, fs: FileSystem) -> list[TensorEntry]:
    """As far as a damaged save names them. Offsets are in its own files."""
    try:
        with open_save(checkpoint, fs=fs, lenient=True) as save:
            return [
                t.entry(
                    file,
                    t.storage.offset + t.offset_bytes if t.storage and t.storage.offset else None,
                    description.big_endian,
                )
                for file, (_, description) in enumerate(save.described)
                for t in description.tensors
            ]
    except (OSError, OtherFormat, SourceChanged):
        return []
