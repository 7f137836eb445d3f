"""What the record of a node-local share must know of itself. Pure.

`Record.written` has, for each file that a rank wrote: its size, its mtime, and the mtime of the
file that it was saved over, or 0. `node_local.joining` decides by those.
"""

import re

from blake3 import blake3

from ckptd.layouts import membership
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.store.record import Record
from ckptd.types.report import Status


def describe(record: Record, checkpoint: Checkpoint, before: Record | None, node: str) -> None:
    """Complete a new record. `before` is this node's last on the name."""
    weights = [f for f in checkpoint.members if membership.looks_like_weights(f.path)]
    files = weights or list(checkpoint.members)
    # A file that is added later, such as a log of results, does not make it another save.
    stamps = ascii((checkpoint.name, [(file.path, *file.stamp[:3]) for file in files]))
    record.shares = [f"{node}/{blake3(stamps.encode()).hexdigest(6)}"]
    is_rewrite = False
    if before:
        has_same_bytes = before.version == record.version
        if before.shares == record.shares or (has_same_bytes and before.is_assembled):
            record.shares, record.is_assembled = before.shares, before.is_assembled
        elif before.report.status is not Status.UNREADABLE and not has_same_bytes:
            is_rewrite = all(f.stamp.mtime_ns > before.stamp.mtime_ns for f in files)

    # A file with no number may be a copy, such as of frozen weights, with its original's mtime.
    numbered = [file for file in files if re.search(r"\d", file.path)]
    for file in numbered or [max(files, key=lambda file: file.stamp.mtime_ns)]:
        replaced_ns = _replaced_ns(file, record, before, is_rewrite) if before else 0
        record.written[file.path] = [file.stamp.size_bytes, file.stamp.mtime_ns, replaced_ns]


def replaces_another(record: Record) -> bool:
    """Whether all of a share's files were saved over those of an earlier one."""
    return all(replaced_ns for _, _, replaced_ns in record.written.values())


def restored_ns(whole: Record) -> int:
    """The mtime that `ckptd run` gives the files of a share that it puts back.

    It is the whole's own, cut to the second, which every file system can keep.
    """
    return int(whole.report.saved_at or 0) * 10**9


def is_restored(record: Record, whole: Record) -> bool:
    """Whether a share was put back from this whole, and so waits for no other node's."""
    times = {mtime_ns for _, mtime_ns, _ in record.written.values()}
    return whole.is_good and bool(whole.shares) and times == {restored_ns(whole)}


def _replaced_ns(file: File, record: Record, before: Record, is_rewrite: bool) -> int:
    if file.path not in before.written:
        is_more = before.written and not before.is_gone and not before.is_assembled
        return before.stamp.mtime_ns if is_rewrite and not is_more else 0
    size_bytes, mtime_ns, replaced_ns = before.written[file.path]
    if mtime_ns == file.stamp.mtime_ns:
        return replaced_ns
    if before.version == record.version:  # the same bytes fit the earlier save as well
        return 0
    # A DCP shard looks whole whenever its writer pauses between two items.
    has_grown = file.stamp.size_bytes > size_bytes and not (before.is_gone or before.is_assembled)
    return replaced_ns if has_grown else mtime_ns
