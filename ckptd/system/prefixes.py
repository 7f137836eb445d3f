"""An object store seen as a tree of directories, which is only ever read. Every call blocks.

All that is known of an object comes from a listing. A service's other answers may round its time
or quote its tag differently, and an object that seems to change at each look is never judged.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from blake3 import blake3

from ckptd.system import places
from ckptd.types.errors import CkptdError

if TYPE_CHECKING:
    from ckptd.system.object_store import ObjectSource


class Entry(NamedTuple):
    """An object or a prefix, with the methods of `os.DirEntry`."""

    path: str
    size_bytes: int | None = None  # None for a prefix
    second: int = 0
    tag: str | None = None
    nanosecond: int = 0  # an object store states none

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self.size_bytes is None

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.size_bytes is not None

    def is_symlink(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Make up a `stat` from the listing.

        The tag stands in for an inode, and so tells apart two objects of the same second.
        """
        inode = int.from_bytes(blake3(ascii((self.path, self.tag)).encode()).digest(7), "little")
        mode = stat.S_IFDIR if self.is_dir() else stat.S_IFREG
        fields = (mode, inode, 0, 1, 0, 0, self.size_bytes or 0, *[self.second] * 3)
        at_ns = self.second * 10**9 + self.nanosecond
        return os.stat_result(fields, {"st_mtime_ns": at_ns, "st_ctime_ns": at_ns})


@functools.cache
def _bucket(url: str) -> ObjectSource:
    from ckptd.system.object_store import ObjectSource  # it would slow down a local check

    try:
        return ObjectSource(url, create=False)
    except CkptdError as error:
        raise OSError(errno.EINVAL, str(error).rstrip("."), url) from None


def _entries(bucket: str, items: Iterable[dict[str, Any]]) -> Iterator[Entry]:
    for item in items:
        second = int(item["last_modified"].timestamp())
        yield Entry(f"{bucket}/{item['path']}", item["size"], second, item["e_tag"])


def objects_below(url: str) -> Iterator[Entry]:
    """List the objects at any depth below a URL, at the cost of one request a page."""
    bucket, prefix = places.split(url)
    return (e for e in _entries(bucket, _bucket(bucket).all_below(prefix)) if e.path != url)


def _children(url: str) -> dict[str, Entry]:
    bucket, prefix = places.split(url)
    items, below = _bucket(bucket).just_below(prefix)
    found = (*_entries(bucket, items), *(Entry(f"{bucket}/{each}") for each in below))
    # A console marks a folder with an empty object, which is listed as the prefix itself.
    return {entry.name: entry for entry in found if entry.path != url}


def read(entry: Entry, start: int, end: int) -> memoryview | None:
    """A range of an object, or None if that is no longer the one that was listed."""
    bucket, key = places.split(entry.path)
    return _bucket(bucket).range_of(key, entry.tag, start, end)


class Listings:
    """Caches what one pass has listed, failures included, so nothing is asked for twice.

    Any thread may use it: at worst, two ask for the same.
    """

    def __init__(self) -> None:
        self.failures: dict[str, OSError] = {}  # by prefix
        self._children: dict[str, dict[str, Entry]] = {}
        self._trees: list[str] = []  # below which all is known

    def take_tree(self, top: str, objects: Iterable[Entry]) -> None:
        """Cache all that `objects_below` has found below `top`, as directories."""
        tree: dict[str, dict[str, Entry]] = {top: {}}
        for entry in objects:
            while entry.path != top:
                above = entry.path.rpartition("/")[0]
                is_known, children = above in tree, tree.setdefault(above, {})
                if entry.is_dir() or entry.name not in children:
                    children[entry.name] = entry
                if is_known:
                    break
                entry = Entry(above)
        self._children |= tree
        self._trees.append(f"{top}/")

    def children(self, url: str) -> dict[str, Entry]:
        url = places.absolute(url)
        if url in self.failures:
            raise self.failures[url]
        if url not in self._children and not url.startswith(tuple(self._trees)):
            try:
                self._children[url] = _children(url)
            except OSError as error:
                self.failures[url] = error
                raise
        return self._children.get(url, {})

    def entry(self, url: str, *, is_object: bool = False) -> Entry:
        """Look up an object or a prefix, or raise FileNotFoundError.

        The prefix above is listed only if need be: a policy may allow no more than this one.
        """
        url = places.absolute(url)
        above, _, name = url.rpartition("/")
        is_bucket = not places.split(url)[1]
        if is_bucket or (not is_object and above not in self._children and self.children(url)):
            return Entry(url)
        with contextlib.suppress(KeyError, *([] if is_object else [PermissionError])):
            return self.children(above)[name]
        raise FileNotFoundError(errno.ENOENT, "No such object", url)
