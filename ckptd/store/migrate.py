"""Bringing a store of format 1 to format 2, once, under the store's lock.

Each step can be repeated, so the daemon may be killed at any point. Meanwhile the store's format
reads `1-2`, which older releases refuse. Nothing is deleted.
"""

import logging
from dataclasses import replace

from ckptd.store import mirrors
from ckptd.store.catalog import Catalog
from ckptd.store.disk import FORMAT, MIGRATING, Disk, format_of, read_watched
from ckptd.store.journal import Journal, event_of
from ckptd.store.record import Record
from ckptd.types.errors import reason

log = logging.getLogger(__name__)


def migrate(disk: Disk, catalog: Catalog) -> list[Record]:
    """Complete the records of a store that has just been loaded, and write them back. Blocks.

    Returns those records, or none if the store was of format 2 already.
    """
    if format_of(disk.path) == FORMAT:
        return []
    records = [record for name in catalog.by_name for record in catalog.by_name[name]]
    completed = [_completed(record, catalog, disk) for record in records]
    for old, new in zip(records, completed, strict=True):
        catalog.remove(old)
        catalog.add(new)
    if disk.is_read_only:
        return completed
    try:
        if (disk.path / "history").is_dir() and not (disk.path / "preexisting").exists():
            (disk.path / "history").rename(disk.path / "preexisting")  # even a full disk allows it
        disk.set_format(MIGRATING)
        for record in completed:
            disk.write(record)
        Journal(disk).seed(map(event_of, sorted(catalog.marks.values())))
        _count_as_preexisting(disk, [record for record in completed if record.is_kept])
        disk.set_format(FORMAT)
        log.info("The store now has format %s, which older releases refuse.", FORMAT)
    except OSError as error:  # a full store must still raise alarms
        log.warning("The store's upgrade is left for the next start: %s.", reason(error))
    return completed


def _completed(record: Record, catalog: Catalog, disk: Disk) -> Record:
    content, step = record.content, catalog.step_of(record)
    if not content and catalog.is_mirrored(record):
        content = mirrors.read_content(disk.mirror(record.version))
    return replace(record, content=content, of_step=step.save if step else "")


def _count_as_preexisting(disk: Disk, kept: list[Record]) -> None:
    """The first release judged a step's files one by one. Such a step is no new save."""
    for name, watched in read_watched(disk.path).items():
        times = (r.stamp.ctime_ns for r in kept if r.name.partition("/")[0] == name)
        disk.watch(watched._replace(history_ends_ns=max([watched.history_ends_ns, *times])))
