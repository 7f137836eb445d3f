"""What a daemon is told to do, checked before it does any of it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from urllib.parse import unquote

from ckptd.cluster.settings import ClusterSettings
from ckptd.judge.settings import JudgeSettings
from ckptd.server import hub_relay
from ckptd.server.access import Access
from ckptd.server.page import views
from ckptd.store.last_settings import LastSettings
from ckptd.store.retention import Policy
from ckptd.system import places
from ckptd.types.errors import CkptdError
from ckptd.watch.root import Root


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Once it is built, nothing that the daemon writes lies in a watched directory."""

    roots: Sequence[Root]
    store: Path
    grpc: str
    http: str
    access: Access
    cluster: ClusterSettings | None = None
    judging: JudgeSettings
    insecure: bool = False
    grace_seconds: float
    scrub_seconds: float
    forget_seconds: float
    policy: Policy
    webhook: str | None = field(default=None, repr=False)
    external_url: str | None = None
    advertise: str | None = None
    hub_upstream: str | None = None
    max_read_rate: int | None = None  # in bytes a second
    min_free_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.external_url:
            views.prefix_of(self.external_url)
        if self.hub_upstream:
            hub_relay.require_url(self.hub_upstream)
        for root in self.roots:
            if os.path.exists(root.path) and not os.path.isdir(root.path):
                raise CkptdError(f"{root.path} is not a directory. Give the one that saves go to.")
            if root.locate(str(self.store)):
                raise CkptdError(
                    f"The store {self.store} is inside the watched directory {root.path}, "
                    "where ckptd never writes. Choose another --store."
                )
            if self.cluster and self.cluster.remote:
                self._require_apart(self.cluster.remote, root)
            if any(
                Root("", str(self.store / own)).locate(root.path) is not None
                for own in ("mirrors", "staging")
            ):
                raise CkptdError(f"{root.path} is a part of the store, and cannot be watched.")
        for one, other in permutations(self.roots, 2):
            if one.locate(other.path):
                raise CkptdError(f"{other.path} is inside {one.path}. Watch only one of them.")
            if one.name == other.name:
                raise CkptdError(
                    f"Two directories are named '{one.name}'. Name them with NAME=DIR."
                )

    def to_keep(self) -> LastSettings:
        """Return what a command needs in order to stand in for this daemon."""
        return LastSettings(
            roots=[root.name for root in self.roots],
            candidates=self.judging.candidates,
            allowances=self.judging.allowances,
            policy=self.policy,
            min_free_bytes=self.min_free_bytes,
            node_local=self.judging.node_local,
            has_peers=self.cluster is not None,
        )

    def _require_apart(self, remote: str, root: Root) -> None:
        """Uploads go below the remote, under each root's name."""
        top = places.without_file_scheme(remote) if remote.startswith("file:") else unquote(remote)
        if root.locate(top):
            raise CkptdError(f"{remote} is inside {root.path}, where ckptd never writes.")
        for name in (each.name for each in self.roots):
            if places.below(f"{top}/{name}", root.path) is not None:
                raise CkptdError(
                    f"Uploads to {remote} would go into {root.path}, where ckptd never writes. "
                    "Give --remote a prefix of its own."
                )
