"""A node of a cluster."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Node:
    """One daemon, as `ckptd nodes` lists it."""

    id: str
    address: str
    release: str
    roots: list[str] = field(default_factory=list)
    mirrors: int = 0
    mirror_bytes: int = 0
