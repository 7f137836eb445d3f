"""What a daemon is told to do, checked before it does any of it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ckptd.cluster.settings import ClusterSettings
from ckptd.layouts.candidates import Candidates
from ckptd.server.access import Access
from ckptd.store.retention import Policy
from ckptd.types.errors import CkptdError
from ckptd.types.findings import Allowance


@dataclass(frozen=True)
class Root:
    """A watched directory, and the first part of the names in it."""

    name: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Root:
        """`DIR` or `NAME=DIR`. A directory that exists may have `=` in its own name."""
        name, equals, path = text.partition("=")
        if not equals or "/" in name or os.path.isdir(text):
            name, path = os.path.basename(os.path.abspath(os.path.expanduser(text))), text
        if not path or name in ("", ".", ".."):
            raise CkptdError(f"'{text}' lacks a name or a directory. Write it as NAME=DIR.")
        return cls(name, os.path.abspath(os.path.expanduser(path)))

    def name_of(self, relative_path: str) -> str:
        return f"{self.name}/{relative_path}" if relative_path else self.name

    def path_of(self, name: str) -> str:
        return self.path + name.removeprefix(self.name)

    def locate(self, path: str) -> str | None:
        """The name of whatever a path leads to, if that is in this directory."""
        real, top = Path(os.path.realpath(path)), os.path.realpath(self.path)
        return (
            "/".join((self.name, *real.relative_to(top).parts))
            if real.is_relative_to(top)
            else None
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    roots: Sequence[Root]
    store: Path
    grpc: str
    http: str
    access: Access
    cluster: ClusterSettings | None = None
    node_local: bool = False
    insecure: bool = False
    settle_seconds: float
    stall_seconds: float
    scan_seconds: float
    poll: bool = False
    read_seconds: float
    grace_seconds: float
    scrub_seconds: float
    policy: Policy
    webhook: str | None = field(default=None, repr=False)
    max_read_rate: int | None = None  # in bytes a second
    min_free_bytes: int | None = None
    candidates: Candidates = field(default_factory=Candidates)
    allowances: Sequence[Allowance] = ()

    def __post_init__(self) -> None:
        for root in self.roots:
            if os.path.exists(root.path) and not os.path.isdir(root.path):
                raise CkptdError(f"{root.path} is not a directory. Give the one that saves go to.")
            if root.locate(str(self.store)):
                raise CkptdError(
                    f"The store {self.store} is inside the watched directory {root.path}, "
                    "where ckptd never writes. Choose another --store."
                )
            remote = (self.cluster and self.cluster.remote) or ""
            if remote.startswith("file://") and root.locate(unquote(urlsplit(remote).path)):
                raise CkptdError(f"{remote} is inside {root.path}, where ckptd never writes.")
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
