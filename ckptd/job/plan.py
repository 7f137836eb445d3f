"""What the user asked of `ckptd run`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptd.cluster.etcd import EtcdSettings


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Paths are absolute."""

    directory: str
    linked: Sequence[str]  # the links in it that lead to its saves
    store: Path
    usual_store: Path  # where all jobs in the directory find each other, whatever their --store
    may_lose_store: bool  # DIR is a volume, and its default store is not on it
    command: Sequence[str]
    variables: Mapping[str, str]  # the command's environment, less those that a job sets
    credentials: Mapping[str, str]  # by `Client`'s keywords
    server: str | None  # in place of a daemon of the job's own
    has_peers: bool  # its own daemon knows saves that its store does not
    is_node_local: bool
    job: str
    requeues: int | None  # set if the job's id is Slurm's
    name: str | None
    start: str | None  # --from
    is_fresh: bool
    restarts: int
    stop_on_bad: bool
    grace_seconds: float
    hang_seconds: float = 0  # 0 for never
    webhook: str | None = None
    external_url: str | None = None  # these five as its own daemon has them
    admin_token_file: str | None = None
    has_tls: bool = False
    remote: str | None = None
    etcd: "EtcdSettings | None" = None

    @property
    def run_name(self) -> str:
        """What its own daemon calls the directory."""
        return self.name or os.path.basename(self.directory)

    @property
    def roots(self) -> dict[str, str]:
        """The directories that its daemon watches, by their names."""
        return roots_of(self.directory, self.name, self.linked)

    @property
    def directories(self) -> list[str]:
        return [self.directory, *self.linked]


def roots_of(directory: str, name: str | None, linked: Sequence[str]) -> dict[str, str]:
    name = name or os.path.basename(directory)
    stem = name.replace("=", "_")
    links = {f"{stem}-{os.path.basename(link)}": os.path.realpath(link) for link in linked}
    return {name: directory, **links}
