"""Which attempt of which job wrote a save: the one that was running at the save's mtime.

A job's own daemon finds the attempts in its store's `attempts/`, even those that began while it was
down. A daemon that a job reaches with `--server` is told of them, and keeps them in `authors/`.
"""

import asyncio
import contextlib
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckptd.store import attempts, disk
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.types.errors import reason
from ckptd.types.report import Status

_FOLDER = "authors"
_MOST_KEPT = 2000

log = logging.getLogger(__name__)


class Author(NamedTuple):
    """An attempt, and one directory that it saves to."""

    began: float
    ended: float | None  # None while it runs, and if it was killed
    directory: str
    job: str
    attempt: int

    @property
    def key(self) -> str:
        return f"{self.began} {self.directory}"

    def had_begun_in(self, path: str, at: float) -> bool:
        """Some file systems keep whole seconds only, so such a time may be up to one too early."""
        began = math.floor(self.began) if at.is_integer() else self.began
        return began <= at and f"{path}/".startswith(f"{self.directory}/")


class Authors:
    """Owns the attempts that jobs have told of. Event loop only."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._disk = ledger, ledger.disk
        told = disk.read_all(self._disk.path, _FOLDER, lambda data: Author(*json.loads(data)))[0]
        self._told = {author.key: author for author in sorted(told, key=lambda each: each.began)}
        self._writing = asyncio.Lock()

    async def hear(self, author: Author) -> None:
        """Take in that an attempt has begun, or ended."""
        self._told[author.key] = author
        async with self._writing:
            try:
                data = json.dumps(author).encode()
                await asyncio.to_thread(self._disk.put, _FOLDER, author.key, data)
            except OSError as error:
                log.warning("Cannot store an attempt of job %s: %s.", author.job, reason(error))
            for key in list(self._told)[:-_MOST_KEPT]:
                del self._told[key]
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._disk.delete, _FOLDER, key)

    async def sign(self, record: Record, path: str) -> None:
        """Put the job and the attempt in a new record, whose save is at that path.

        A save that was only touched or restored keeps those that it had. A share does not: the
        same bytes, written again, must fit the other nodes' new shares.
        """
        is_share = record.report.status is Status.PARTIAL
        written = (mtime_ns / 1e9 for _, mtime_ns, _ in record.written.values())
        at = max(written, default=record.report.saved_at or 0.0)
        found = [author for author in self._told.values() if author.had_begun_in(path, at)]
        found += await asyncio.to_thread(lambda: list(self._recorded(path, at)))
        author = max(found, key=lambda each: each.began, default=None)
        if author and (author.ended is None or at <= author.ended):
            record.report = replace(record.report, job=author.job, attempt=author.attempt)
            record.attempt_began_ns = int(author.began * 1e9)
        elif record.version and not is_share:
            same = self._ledger.others.catalog.find(record.name, record.version)
            copy_author(same or record, record)

    def _recorded(self, path: str, at: float) -> Iterator[Author]:
        """Yield the last attempt to begin in time, of each directory that holds the path."""
        for folder in self._disk.path.glob("attempts/*"):
            for each in attempts.newest_first(folder):
                if each.began:
                    authors = (
                        Author(each.began, each.ended, directory, each.job, each.number)
                        for directory in (each.directory, *each.linked)
                    )
                    yield from (author for author in authors if author.had_begun_in(path, at))
                    if each.began <= at:
                        break


def copy_author(source: Record, record: Record) -> None:
    record.report = replace(record.report, job=source.report.job, attempt=source.report.attempt)
    record.attempt_began_ns = source.attempt_began_ns
