"""What a store, a daemon or a bucket knows of some saves, and the copies that it has of them."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.layouts.checkpoint import Checkpoint
from ckptd.resume.candidate import Candidate
from ckptd.store import attempts, disk, refs
from ckptd.store.catalog import Catalog
from ckptd.store.marks import Mark
from ckptd.store.reading import Rotten
from ckptd.store.record import Fate, Record
from ckptd.system import places
from ckptd.types.errors import CkptdError, Denied, Timeout, Unavailable, reason
from ckptd.types.findings import finding
from ckptd.types.report import SERVABLE, Status
from ckptd.verify.offline import Checker

if TYPE_CHECKING:  # a plain `latest` imports no network library
    from ckptd.client.client import Client
    from ckptd.cluster.bucket import Bucket

UNANSWERED = (Unavailable, Timeout, Denied)


class Known:
    """The verdicts that bear on a search, with their marks."""

    catalog: Catalog
    paths: dict[Record, str]  # of each one's source; its name, if no directory is searched
    rejected_steps: Sequence[tuple[Record, str]] = ()  # with their paths. A search may reach in

    def copy_of(self, record: Record) -> str | None:
        """What to call its copy of a save, if it has one."""
        raise NotImplementedError

    def check(self, copy: Candidate, record: Record, checker: Checker) -> Candidate:
        """Make sure that the copy can be had."""
        raise NotImplementedError

    def bring(self, record: Record, to: Path) -> None:
        """Make a directory with all the files of the copy."""
        raise NotImplementedError

    def authors(self, save: Checkpoint) -> Iterable[attempts.Author]:
        """The attempts that may have written some of a save's files."""
        return []


class KnownToStore(Known):
    """Reads a store without its lock, so it works on any node that sees it."""

    def __init__(self, store: Path, where: str, *, offers_copies: bool = True) -> None:
        self._store, self.catalog, self.paths = store, Catalog(), {}
        self._offers_copies = offers_copies
        if not (store / "format").exists():  # the daemon may not have run yet
            return
        try:
            disk.format_of(store)
            self.catalog, watched = disk.read_catalog(store)[0], disk.read_watched(store)
        except OSError as error:
            raise CkptdError(f"Cannot read the store {store}: {reason(error)}.") from None
        tops = {root: places.real(each.directory) for root, each in watched.items()}
        by_path: dict[str, list[Record]] = {}  # a directory may have had several names
        for name in self.catalog.by_name:
            if (root := name.partition("/")[0]) in tops:
                path = tops[root] + name.removeprefix(root)
                by_path.setdefault(path, []).extend(self.catalog.by_name[name])
        named = ((record, path) for path in by_path for record in by_path[path])
        self.rejected_steps = [(r, path) for r, path in named if r.is_rejected and r.is_directory]
        top = places.real(where)
        for path in refs.select(glob.escape(top) if os.path.lexists(where) else top, by_path):
            for record in by_path[path]:
                # Only a daemon knows what has become of the other shares of a save.
                is_part = record.is_selection or record.report.status is Status.PARTIAL
                if not is_part or (record.is_selection and path == top):
                    self.paths[record] = path

    def copy_of(self, record: Record) -> str | None:
        has_files = self._offers_copies and self.catalog.has_files(record.version)
        return str(disk.mirror_path(self._store, record)) if has_files else None

    def check(self, copy: Candidate, record: Record, checker: Checker) -> Candidate:
        outcome = checker.examine(copy.where, copy_of=record.name)
        if outcome.report.status not in SERVABLE:
            return copy._replace(save=copy.save._replace(report=outcome.report))
        return copy._replace(has_optimizer=outcome.has_optimizer, has_weights=outcome.has_weights)

    def bring(self, record: Record, to: Path) -> None:
        path = disk.mirror_path(self._store, record)
        shutil.copytree(path if record.is_directory else path.parent, to)

    def authors(self, save: Checkpoint) -> Iterable[attempts.Author]:
        path = os.path.abspath(save.path)
        return attempts.authors_since(self._store, path, attempts.oldest_ns(save))


class KnownToDaemon(Known):
    """A daemon speaks for its cluster and its bucket too."""

    def __init__(self, client: Client, ref: str, *, is_directory: bool, to_resume: bool) -> None:
        self._client, self.catalog, self.paths = client, Catalog(), {}
        first, *answers = client._verdicts(ref, to_resume=to_resume)
        for mark in (mark for answer in (first, *answers) for mark in answer.marks):
            self.catalog.take_mark(Mark.decode(mark))
        top, name = os.path.realpath(ref), os.fsdecode(first.name)
        for answer in answers:
            self.catalog.add(record := Record.decode(answer.record))
            if answer.mirrored:
                self.catalog.mirror_bytes[record.version] = record.report.bytes
            if not is_directory:
                self.paths[record] = record.name
            elif f"{record.name}/".startswith(f"{name}/"):
                self.paths[record] = top + record.name.removeprefix(name)

    def copy_of(self, record: Record) -> str | None:
        """Its name, if the daemon has its mirror, or the source to make that from."""
        has_source = record.source is Fate.PRESENT
        return record.name if has_source or self.catalog.is_mirrored(record) else None

    def check(self, copy: Candidate, record: Record, checker: Checker) -> Candidate:
        ref = f"{record.name}@{record.version}"
        try:
            self._client._with_version(ref, lambda version: None)
        except UNANSWERED:
            raise
        except CkptdError as error:
            if any(report.mirrored and not report.rejected for report in self._client.ls(ref)):
                raise  # a passing trouble must not send a job back to an older save
            return copy._replace(lack=str(error))
        return copy

    def bring(self, record: Record, to: Path) -> None:
        """The files get the save's own time, by which a job's records know it."""
        self._client.fetch(f"{record.name}@{record.version}", f"{to}/", progress=False)
        for path in (to, *to.rglob("*")):
            os.utime(path, ns=(record.stamp.mtime_ns,) * 2)


class KnownToBucket(Known):
    """The uploads of `--remote`. Their objects are counted and measured, not read."""

    def __init__(self, bucket: Bucket, catalog: Catalog, ref: str) -> None:
        self._bucket, self.catalog = bucket, catalog
        self.paths = {record: record.name for record in refs.to_resume(catalog, ref)}

    def copy_of(self, record: Record) -> str:
        return self._bucket.url_of(record)

    def check(self, copy: Candidate, record: Record, checker: Checker) -> Candidate:
        try:
            self._bucket.require_files(record, self._bucket.manifest_of(record))
        except Rotten as rot:
            findings = [finding("missing_file", f"It is not as it was uploaded: {rot}.")]
            report = replace(record.report, status=Status.INVALID, findings=findings)
            return copy._replace(save=copy.save._replace(report=report))
        return copy
