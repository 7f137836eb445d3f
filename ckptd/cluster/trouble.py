"""What is wrong with a service that the cluster relies on."""

import time
from typing import NamedTuple


class Trouble(NamedTuple):
    """It lasts until the service works again."""

    service: str  # "etcd", or the object store's URL
    reason: str  # the latest
    since: float  # seconds since the epoch


def noted(before: Trouble | None, service: str, reason: str) -> Trouble:
    return Trouble(service, reason, before.since if before else time.time())
