"""Copying the nodes' shares of one checkpoint into one directory."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3

from ckptd.client import writing
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.holdings import Holding
from ckptd.layouts import membership
from ckptd.store.space import Space
from ckptd.types.errors import CkptdError
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity


class Gathering:
    """Owns a staging directory, and knows which share each file came from. Event loop only."""

    def __init__(self, directory: Path, cluster: Cluster, space: Space) -> None:
        self.directory, self._cluster, self._space = directory, cluster, space
        self.shares: dict[tuple[str, str], Holding] = {}  # by node and version
        self.files: dict[str, tuple[str, bytes]] = {}  # the address, and digests
        self.clashes: list[Finding] = []
        self.due_at = self.changed_at = 0.0
        self.ids: set[str] = set()

    def note(self, ids: Iterable[str]) -> None:
        """Of every share under the name. A change calls for a new look, whatever the bytes."""
        if (ids := set(ids)) != self.ids:
            self.ids = ids
            self.touch()

    def touch(self) -> None:
        self.due_at = self.changed_at = time.monotonic()

    def postpone(self, until: float) -> None:
        self.due_at = until

    async def add(self, share: Holding) -> None:
        if share.size_bytes is not None:  # else another node has the same files
            await self._gather(share.node, share.record.version, share.size_bytes)
        self.shares[share.node, share.record.version] = share
        self.touch()

    async def _gather(self, node: str, version: str, size_bytes: int) -> None:
        if (member := self._cluster.roster.members.get(node)) is None:
            raise CkptdError("one of its nodes has left.")
        async with self._space.staging(size_bytes) as (scratch, why_not):
            if scratch is None:
                raise CkptdError(f"{why_not}.")
            files = await asyncio.to_thread(self._copy, version, member.address, scratch)
        for path, digests in files.items():
            first, same = self.files.setdefault(path, (member.address, digests))
            if same != digests and membership.looks_like_weights(path) and "args" not in path:
                message = f"{first} and {member.address} each have a {path}, and they differ."
                self.clashes.append(
                    finding("mixed_save", message, severity=Severity.INVALID, file=path)
                )

    def _copy(self, version: str, address: str, scratch: Path) -> dict[str, bytes]:
        top = self.directory
        with contextlib.ExitStack() as stack:
            found = self._cluster.pulls.describe(version, [address], [], stack)
            found.local_path = str(self._cluster.ledger.disk.mirror(version) / "files")
            writing.fill(scratch, found, found.manifest.chunks, lambda chunk: None)
        digests: dict[int, bytes] = defaultdict(bytes)
        for chunk in found.manifest.chunks:
            digests[chunk.file] = blake3(digests[chunk.file] + chunk.digest).digest()
        for file in found.manifest.files:
            if not (target := top / "files" / file.path).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                os.rename(scratch / file.path, target)
                os.utime(target, (0, top.stat().st_mtime))  # the nodes' clocks say nothing
        return {file.path: digests[index] for index, file in enumerate(found.manifest.files)}
