"""The periodic scan, which makes up for lost events and sees other hosts' writes."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Scan:
    changed: list[str] = field(default_factory=list)  # directories that are new, altered or gone
    errors: dict[str, OSError] = field(default_factory=dict)  # by directory
    newest_ctime_ns: int = 0


class Scanner:
    """Remembers one number for each directory. Paths are relative to the root, which is ""."""

    def __init__(self, root: str, enter: Callable[[str], bool]) -> None:
        self._root = root
        self._enter = enter
        self._fingerprints: dict[str, int | None] = {}

    def scan(self) -> Scan:
        scan, pending = Scan(), [""]
        found: dict[str, int | None] = {}
        while pending:
            directory = pending.pop()
            try:
                found[directory] = self._fingerprint(directory, pending, scan)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                found[directory], scan.errors[directory] = None, error
        before, self._fingerprints = self._fingerprints, found
        scan.changed = [
            d for d in found.keys() | before.keys() if found.get(d, 0) != before.get(d, 0)
        ]
        return scan

    def _fingerprint(self, directory: str, pending: list[str], scan: Scan) -> int:
        total = 1
        with os.scandir(os.path.join(self._root, directory)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    total += hash(entry.name)
                    if self._enter(child := os.path.join(directory, entry.name)):
                        pending.append(child)
                    continue
                try:
                    s = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                total += hash((entry.name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))
                scan.newest_ctime_ns = max(scan.newest_ctime_ns, s.st_ctime_ns)
        return total
