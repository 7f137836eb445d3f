"""Which attempt of which job wrote a save: the one that was running at the save's mtime.

A job's own daemon finds the attempts in its store's `attempts/`, even those that began while it was
down. A daemon that a job reaches with `--server` is told of them, and keeps them in `authors/`.
"""

import asyncio
import contextlib
import json
import logging
from dataclasses import replace

from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store import attempts, disk
from ckptd.store.attempts import Author
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.types.errors import reason
from ckptd.types.report import Status
from ckptd.types.stamp import Span

_FOLDER = "authors"
_MOST_KEPT = 2000

log = logging.getLogger(__name__)


class Authors:
    """Owns the attempts that jobs have told of. Event loop only."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._disk = ledger, ledger.disk
        told = disk.read_all(self._disk.path, _FOLDER, lambda data: Author(*json.loads(data)))[0]
        self._told = {_key(author): author for author in sorted(told, key=lambda each: each.began)}
        self._writing = asyncio.Lock()

    async def hear(self, author: Author) -> None:
        """Take in that an attempt has begun, or ended."""
        self._told[_key(author)] = author
        async with self._writing:
            try:
                data = json.dumps(author).encode()
                await asyncio.to_thread(self._disk.put, _FOLDER, _key(author), data)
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
        written = (mtime_ns for _, mtime_ns, _ in record.written.values())
        at_ns = max(written, default=int((record.report.saved_at or 0) * 1e9))
        found = (a for a in await self._since(path, at_ns) if a.began_ns(at_ns) <= at_ns)
        author = max(found, key=lambda each: each.began, default=None)
        if author and (author.ended is None or at_ns <= author.ended * 1e9):
            record.report = replace(record.report, job=author.job, attempt=author.attempt)
            record.attempt_began_ns = int(author.began * 1e9)
        elif record.version and not is_share:
            same = self._ledger.others.catalog.find(record.name, record.version)
            copy_author(same or record, record)

    async def spans(self, save: Checkpoint) -> list[Span]:
        """The attempts that may have written some of a save's files, oldest first."""
        return attempts.spans_of(await self._since(save.path, attempts.oldest_ns(save)), save)

    async def have_ended(self, path: str, at_ns: int) -> bool:
        """Whether the last attempt to save to a path, of those since a time, has ended."""
        last = max(await self._since(path, at_ns), key=lambda each: each.began, default=None)
        return bool(last and last.ended is not None)

    async def _since(self, path: str, at_ns: int) -> list[Author]:
        recorded = attempts.authors_since(self._disk.path, path, at_ns)
        told = [author for author in self._told.values() if author.saves_to(path)]
        return told + await asyncio.to_thread(lambda: list(recorded))


def _key(author: Author) -> str:
    return f"{author.began} {author.directory}"


def copy_author(source: Record, record: Record) -> None:
    record.report = replace(record.report, job=source.report.job, attempt=source.report.attempt)
    record.attempt_began_ns = source.attempt_began_ns
