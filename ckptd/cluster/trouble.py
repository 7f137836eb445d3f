"""What is wrong with a service that the cluster relies on, or with a job that is tried again."""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

log = logging.getLogger(__name__)


class Trouble(NamedTuple):
    """It lasts until the service works again."""

    service: str  # "etcd", or the object store's URL
    reason: str  # the latest
    since: float  # seconds since the epoch


def noted(before: Trouble | None, service: str, reason: str) -> Trouble:
    return Trouble(service, reason, before.since if before else time.time())


class Complaints:
    """Warns once of each job that keeps failing in the same way."""

    def __init__(self) -> None:
        self._said: dict[str, str] = {}

    def log(self, job: str, words: str) -> None:
        if self._said.get(job) != words:
            log.warning("%s", words)
        self._said[job] = words

    def keep_only(self, jobs: Iterable[str]) -> None:
        self._said = {job: self._said[job] for job in jobs if job in self._said}
