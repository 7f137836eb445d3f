"""Remembering the saves that a store finds at its first start, most of which it never judges.

A judged save that is touched shows by its version that it is the same. These have no version, so
a few of their bytes stand in for one. Else a `touch` would look like a run that has rolled back.
"""

import asyncio
import contextlib
import json
from collections.abc import Sequence

from blake3 import blake3

from ckptd.formats.reader import SourceChanged
from ckptd.judge.pending import Pending
from ckptd.layouts import membership
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import Files
from ckptd.series.order import Rank
from ckptd.store.disk import Disk

_FOLDER = "preexisting"
_MOST_SAVES = 10_000  # of one watched directory
_FILES, _PLACES, _BYTES = 2, 4, 1024  # a save's largest weights, and what is read of each


class Fingerprints:
    """Owns the fingerprint and moment of each such save of one root. Event loop only."""

    def __init__(self, disk: Disk, root: str) -> None:
        self._disk, self._root = disk, root
        self._moments: dict[str, int] = {}  # by fingerprint
        self._names: set[str] = set()

    def load(self) -> bool:
        """Blocks. False if the store remembers nothing."""
        try:
            content = json.loads(self._disk.get(_FOLDER, self._root))
            self._moments, self._names = dict(content["moments"]), set(content["names"])
        except (OSError, ValueError, LookupError, TypeError):
            return False
        return True

    async def remember(self, saves: Sequence[Pending]) -> None:
        fs = Files()
        for pending in saves[:_MOST_SAVES]:
            found = await asyncio.to_thread(_fingerprint, pending.checkpoint, fs)
            if found and pending.rank:
                self._moments[found] = pending.rank.moment_ns
                self._names.add(pending.checkpoint.name)
        data = json.dumps({"moments": self._moments, "names": sorted(self._names)}).encode()
        with contextlib.suppress(OSError):  # it is tried again at the next start
            await asyncio.to_thread(self._disk.put, _FOLDER, self._root, data)

    async def rank_of(self, pending: Pending) -> Rank | None:
        if pending.is_preexisting or pending.checkpoint.name not in self._names:
            return None
        found = await asyncio.to_thread(_fingerprint, pending.checkpoint, Files())
        moment_ns = self._moments.get(found)
        return None if moment_ns is None else pending.sighting.own._replace(moment_ns=moment_ns)


def _fingerprint(checkpoint: Checkpoint, fs: Files) -> str:
    """Empty if it cannot be read."""
    largest = sorted(weights_of(checkpoint), key=lambda file: -file.stamp.size_bytes)[:_FILES]
    samples = [sample(file, file.stamp.size_bytes, fs) for file in largest]
    if None in samples:
        return ""
    return blake3(b"".join([ascii(checkpoint.name).encode(), *filter(None, samples)])).hexdigest(12)


def weights_of(checkpoint: Checkpoint) -> Sequence[File]:
    files = [file for file in checkpoint.members if membership.looks_like_weights(file.path)]
    return files or checkpoint.members


def sample(file: File, size_bytes: int, fs: Files) -> bytes | None:
    """Read a few places in a file's first bytes. None if it has changed, or cannot be read."""
    try:
        with contextlib.closing(fs.open(file.location)) as reader:
            if not reader.stamp.same_save(file.stamp):
                return None
            ends = (size_bytes * place // _PLACES for place in range(1, _PLACES + 1))
            return b"".join(reader.read(max(0, end - _BYTES), min(end, _BYTES)) for end in ends)
    except (OSError, SourceChanged):
        return None
