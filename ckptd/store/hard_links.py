"""Files that several mirrors have alike are stored once, as hard links."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptd.store import mirrors
from ckptd.system.durable import sync_tree
from ckptd.types.manifest import CHUNK_BYTES, MirrorFile

_MOST_TRIES = 8  # for each file
# A later save is compared with the mtimes of these, and links have only one between them.
_MARKER = re.compile(r".*(index\.json|\.metadata|trainer_state\.json)")

Inodes = dict[int, int]  # the size of each of a mirror's files, by inode


def link(staged: Path, files: Sequence[MirrorFile], others: Iterable[Path]) -> None:
    """Replace each file of a new mirror with a link to the first equal file in the other mirrors.

    Every byte is compared, so a file that has rotted is never linked to. The links are synced.
    """
    by_size: dict[int, list[Path]] = defaultdict(list)
    by_path: dict[MirrorFile, list[Path]] = defaultdict(list)
    for other in others:
        with contextlib.suppress(OSError, ValueError):
            for file in mirrors.list_files(other):
                by_size[file.size_bytes].append(path := other / mirrors.FILES / file.path)
                by_path[file].append(path)
    has_linked = False
    for file in files:
        path = staged / mirrors.FILES / file.path
        if not file.size_bytes or _MARKER.fullmatch(file.path):
            continue
        tries = dict.fromkeys(by_path[file][:_MOST_TRIES] + by_size[file.size_bytes][:_MOST_TRIES])
        for candidate in tries:
            with contextlib.suppress(OSError):  # it has gone, or the file system has no links
                if _are_alike(path, candidate, file.size_bytes):
                    os.link(candidate, scratch := staged / "link")
                    os.replace(scratch, path)
                    has_linked = True
                    break
        by_size[file.size_bytes].append(path)
    if has_linked:
        sync_tree(staged / mirrors.FILES)


def _are_alike(one: Path, other: Path, size_bytes: int) -> bool:
    """Compare two files from the end, where checksums are, and where a fine-tune differs."""
    with open(one, "rb", buffering=0) as a, open(other, "rb", buffering=0) as b:
        starts = reversed(range(0, size_bytes, CHUNK_BYTES))
        ranges = ((4096, max(0, size_bytes - 4096)), *((CHUNK_BYTES, at) for at in starts))
        return all(os.pread(a.fileno(), *each) == os.pread(b.fileno(), *each) for each in ranges)


def inodes_of(mirror: Path) -> Inodes:
    """List a mirror's inodes, or none if it cannot be read. It blocks."""
    try:
        found = [(mirror / mirrors.FILES / f.path).stat() for f in mirrors.list_files(mirror)]
    except (OSError, ValueError):
        return {}
    return {status.st_ino: status.st_size for status in found}


class Room:
    """Owns the count of the bytes that mirrors take, with each file once. Event loop only."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._inodes: dict[str, Inodes] = {}  # by version
        self._users: Counter[int] = Counter()

    def add(self, version: str, inodes: Inodes) -> None:
        self._inodes[version] = inodes
        self.total_bytes += sum(size for inode, size in inodes.items() if not self._users[inode])
        self._users.update(inodes.keys())

    def remove(self, version: str) -> None:
        for inode, size_bytes in self._inodes.pop(version, {}).items():
            self._users[inode] -= 1
            if not self._users[inode]:
                del self._users[inode]
                self.total_bytes -= size_bytes

    def taken_by(self, versions: Iterable[str]) -> int:
        return sum({i: n for v in versions for i, n in self._inodes.get(v, {}).items()}.values())

    def freed_by(self, versions: Iterable[str]) -> int:
        mirrors = [self._inodes.get(version, {}) for version in versions]
        going = Counter(inode for inodes in mirrors for inode in inodes)
        sizes = {inode: size for inodes in mirrors for inode, size in inodes.items()}
        return sum(sizes[inode] for inode, count in going.items() if count == self._users[inode])
