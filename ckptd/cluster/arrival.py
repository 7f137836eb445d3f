"""A mirror on its way into the store, whose chunks can be passed on as they come."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from ckptd.store import mirrors
from ckptd.system.waiting import Broadcast, until_set
from ckptd.types.errors import Unavailable
from ckptd.types.manifest import Chunk, Manifest
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_PATIENCE_SECONDS = 20


class Arrival:
    """Its copying thread says which chunks are here; readers wait for them on the event loop."""

    def __init__(self, published_at: Path) -> None:
        self.manifest = Manifest()
        self.staging: Path | None = None
        self._published_at = published_at
        self._here: set[tuple[int, int, int]] = set()
        self._has_ended = False
        self._moved = Broadcast()
        self._loop = asyncio.get_running_loop()

    def have(self, chunk: Chunk) -> None:
        """Any thread may call it."""
        self._here.add(chunk[:3])
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._moved.fire)

    def end(self) -> None:
        self._has_ended = True
        self._moved.fire()

    async def read(self, ranges: Sequence[pb.Range]) -> AsyncIterator[bytes]:
        """Only whole chunks. A client that asks for anything else is told to try again."""
        for wanted in ranges:
            while (place := (wanted.file, wanted.offset, wanted.size_bytes)) not in self._here:
                if self._has_ended or not await until_set(self._moved.next, _PATIENCE_SECONDS):
                    raise Unavailable("This node is still fetching that version.")
            yield await asyncio.to_thread(self._read, *place)

    def _read(self, file: int, offset: int, size_bytes: int) -> bytes:
        for directory in filter(None, (self.staging, self._published_at)):
            path = directory / mirrors.FILES / self.manifest.files[file].path
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as opened:
                return wire.frame(os.pread(opened.fileno(), size_bytes, offset))
        raise Unavailable("This node has given up fetching that version.")
