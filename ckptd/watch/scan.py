"""The periodic scan, which makes up for lost events and sees other hosts' writes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptd.system.directories import scanned
from ckptd.system.prefixes import Listings
from ckptd.watch.blocking import BlockingCalls


@dataclass
class Scan:
    """What one walk of the tree found."""

    changed: list[str] = field(default_factory=list)  # directories that are new, altered or gone
    errors: dict[str, OSError] = field(default_factory=dict)  # by directory
    newest_ctime_ns: int = 0
    cpu_seconds: float = 0
    intervals: float = 1  # until the next scan
    is_empty: bool = False  # a prefix with no objects, which is as near as it comes to not existing
    listings: Listings | None = None  # what it has learnt of a prefix, to spare the first survey


class _Glance(NamedTuple):
    fingerprint: int | None  # 0 if the directory is gone
    below: list[str]
    newest_ctime_ns: int = 0
    error: OSError | None = None


class Scanner:
    """Remembers one number for each directory. Paths are relative to the root, which is ""."""

    def __init__(self, root: str, enter: Callable[[str], bool], patience_seconds: float) -> None:
        self._root = root
        self._enter = enter
        self._patience_seconds = patience_seconds
        self._fingerprints: dict[str, int | None] = {}
        self._late: dict[str, _Glance] = {}  # of slow directories, for the next scan
        self._calls = BlockingCalls(self._late.__setitem__)

    async def scan(self) -> Scan:
        scan, todo = Scan(), [""]

        def visit(directory: str) -> _Glance:
            started = time.thread_time()
            glance = self._late.pop(directory, None) or self._glance(directory)
            todo.extend(glance.below)
            scan.cpu_seconds += time.thread_time() - started
            return glance

        glances = await self._calls.run(todo, visit)
        before, stuck = self._fingerprints, self._calls.stuck
        found = {d: glance.fingerprint for d, glance in glances.items() if glance.fingerprint != 0}
        if unseen := tuple(os.path.join(d, "") for d in (*stuck, *self._late)):
            found = {d: f for d, f in before.items() if f"{d}/".startswith(unseen)} | found
        self._fingerprints = found
        scan.changed = [d for d in {*found, *before} if found.get(d, 0) != before.get(d, 0)]
        scan.errors = {d: glance.error for d, glance in glances.items() if glance.error}
        scan.errors |= self._calls.overdue(self._patience_seconds)
        scan.newest_ctime_ns = max((g.newest_ctime_ns for g in glances.values()), default=0)
        return scan

    def _glance(self, directory: str) -> _Glance:
        total, below, newest_ns = 1, [], 0
        try:
            with scanned(os.path.join(self._root, directory)) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        total += hash(entry.name)
                        if self._enter(child := os.path.join(directory, entry.name)):
                            below.append(child)
                        continue
                    try:
                        s = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    total += hash((entry.name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))
                    newest_ns = max(newest_ns, s.st_ctime_ns)
        except (FileNotFoundError, NotADirectoryError):
            return _Glance(0, [])
        except OSError as error:
            return _Glance(None, below, error=error)
        return _Glance(total, below, newest_ns)
