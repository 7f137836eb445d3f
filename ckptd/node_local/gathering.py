"""The lists of files of one checkpoint's shares, put together. No file is copied."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from blake3 import blake3

from ckptd.cluster.cluster import Cluster
from ckptd.cluster.holdings import Holding
from ckptd.layouts import membership
from ckptd.types.errors import CkptdError
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity


class Held(NamedTuple):
    """A file in a share."""

    size_bytes: int
    digest: bytes
    share: Holding
    address: str


class Gathering:
    """Owns the shares' lists, and knows which share each file is taken from. Event loop only."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.shares: dict[tuple[str, str], Holding] = {}  # by node and version
        self.lists: dict[str, dict[str, Held]] = {}  # by node, for each share that has a mirror
        self.files: dict[str, Held] = {}
        self.clashes: list[Finding] = []
        self.due_at = self.changed_at = 0.0
        self.ids: set[str] = set()

    def note(self, ids: Iterable[str]) -> None:
        """Take the ids of the name's shares. A change calls for a new look, whatever the bytes."""
        if (ids := set(ids)) != self.ids:
            self.ids = ids
            self.touch()

    def touch(self) -> None:
        self.due_at = self.changed_at = time.monotonic()

    def postpone(self, until: float) -> None:
        self.due_at = until

    async def add(self, share: Holding) -> None:
        if share.size_bytes is not None:  # else another node has the same files
            await self._gather(share)
        self.shares[share.node, share.record.version] = share
        self.touch()

    async def _gather(self, share: Holding) -> None:
        if (member := self._cluster.roster.members.get(share.node)) is None:
            raise CkptdError("one of its nodes has left.")
        self.lists[share.node] = await asyncio.to_thread(self._list, share, member.address)
        for path, held in self.lists[share.node].items():
            first = self.files.setdefault(path, held)
            differs = first.digest != held.digest
            if differs and membership.looks_like_weights(path) and "args" not in path:
                message = f"{first.address} and {held.address} each have a {path}, and they differ."
                self.clashes.append(
                    finding("mixed_save", message, severity=Severity.INVALID, file=path)
                )

    def _list(self, share: Holding, address: str) -> dict[str, Held]:
        manifest = self._cluster.peers.manifest(share.record.version, [address])
        digests: dict[int, bytes] = defaultdict(bytes)
        for chunk in manifest.chunks:
            digests[chunk.file] = blake3(digests[chunk.file] + chunk.digest).digest()
        return {
            file.path: Held(file.size_bytes, digests[index], share, address)
            for index, file in enumerate(manifest.files)
        }
