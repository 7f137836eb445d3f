"""What a daemon is told about the other machines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ckptd.client.connection import Connection, Credentials
from ckptd.cluster.etcd import EtcdSettings
from ckptd.types.errors import CkptdError


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The flags for etcd, the other daemons and the object store, checked against each other."""

    etcd: EtcdSettings | None
    advertise: str | None
    credentials: Credentials  # for calls to the other daemons
    tls_files: tuple[str | None, str | None, str | None] = None, None, None  # theirs, for a worker
    replicas: int
    pull: Sequence[str]
    remote: str | None
    remote_keep_last: int
    # By root: why its name is another directory's in the object store. See `job/names.py`.
    objections: Mapping[str, Callable[[bool], str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.advertise:
            Connection(self.advertise, self.credentials)  # refuses what is not an address
        if self.replicas > 1 and not self.etcd:
            raise CkptdError("--replicas needs --etcd.")
        if self.pull and not (self.etcd or self.remote):
            raise CkptdError("--pull needs --etcd or --remote.")
