"""What an earlier version on this host has in common with the one that is wanted.

Nothing is recorded about the earlier one. Its files are cut as the daemon would cut them and then
hashed, so a damaged or edited part simply matches nothing.
"""

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Sequence

from blake3 import blake3

from ckptd.client.transfer import Base, in_parallel
from ckptd.formats import chunks
from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.reader import FileReader, SourceChanged
from ckptd.types.manifest import Chunk, Manifest


def match(manifest: Manifest, paths: Sequence[str]) -> dict[Chunk, Base]:
    """Find a base for each chunk in the earlier version's files.

    That is a range with the same digest, or else the one that the chunk has probably grown out of.
    `paths` has a path for each of the manifest's files, which need not exist.
    """
    wanted: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in manifest.chunks:
        wanted[chunk.file].append(chunk)
    held = {file: _hashed(paths[file], theirs) for file, theirs in wanted.items()}
    by_digest = {base.digest: base for bases in held.values() for base in bases}
    found = {}
    for file, theirs in wanted.items():
        by_size: dict[int, deque[Base]] = defaultdict(deque)
        for base in held[file]:
            by_size[base.size_bytes].append(base)
        for chunk in theirs:  # the nth chunk of a size is the same tensor's in both
            alike = by_size[chunk.size_bytes]
            counterpart = alike.popleft() if alike else None
            if best := by_digest.get(chunk.digest, counterpart):
                found[chunk] = best
    return found


def _hashed(path: str, theirs: list[Chunk]) -> list[Base]:
    def work(batch: Sequence[Chunk]) -> list[Base]:
        return [
            Base(path, at, size, blake3(reader.read(at, size)).digest())
            for _, at, size, *_ in batch
        ]

    with contextlib.suppress(OSError, SourceChanged), FileReader(path) as reader:
        return in_parallel(_cuts(reader, path, theirs), work)
    return []


def _cuts(reader: FileReader, path: str, theirs: list[Chunk]) -> list[Chunk]:
    """Cut a local file as the daemon would. `theirs` are the chunks of the wanted file."""
    shift = reader.size_bytes - theirs[-1].offset - theirs[-1].size_bytes
    if shift and not path.endswith(".distcp"):
        from ckptd.formats import registry

        with contextlib.suppress(Refusal, OtherFormat):
            storages = registry.describe(reader, os.path.basename(path)).storages
            plain = (s for s in storages if s.size_bytes and s.packed_bytes is None)
            spans = sorted((s.offset, s.size_bytes) for s in plain if s.offset is not None)
            return [Chunk(0, *span, b"") for span in chunks.cut(spans, reader.size_bytes)]
        return [chunk for chunk in theirs if chunk.offset + chunk.size_bytes <= reader.size_bytes]
    # DCP writes the plain values, whose size varies, before the tensors.
    return [c._replace(offset=c.offset + shift) for c in theirs if c.offset + shift >= 0]
