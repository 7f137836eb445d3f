"""How ckptd tells that a file changed without reading it."""

from __future__ import annotations

import os
from typing import NamedTuple


class Stamp(NamedTuple):
    """The parts of a file's `stat` that change when it does.

    The device number is left out, since it can change when a volume is mounted again.
    """

    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> Stamp:
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def just_written(self) -> bool:
        """Whether the last change was a write.

        A write sets both times alike; chmod, utime and rename set them apart.
        """
        return self.mtime_ns == self.ctime_ns

    @property
    def made_ns(self) -> int:
        """When it was made: its mtime, unless that was set to a time that had not yet come."""
        return min(self.mtime_ns, self.ctime_ns or self.mtime_ns)

    @property
    def rounding_ns(self) -> int:
        """How much its times may have been rounded.

        An object store, like some file systems, keeps whole seconds only.
        """
        return 10**9 if self.just_written and not self.mtime_ns % 10**9 else 0

    @property
    def identity(self) -> str:
        return f"{self.inode} {self.size_bytes} {self.mtime_ns}"

    def same_save(self, other: Stamp) -> bool:
        """True if only the name, owner or mode can differ between the two."""
        return self[:3] == other[:3]

    def is_clearly_after(self, other: Stamp) -> bool:
        """Whether it is later than the other by more than a copy of it could explain."""
        return self.mtime_ns - other.mtime_ns > self.copy_ns

    @property
    def copy_ns(self) -> int:
        """How long a copy of it may seem to take: under a second, and its bytes at 100 MB/s."""
        return 900_000_000 + self.size_bytes * 10 + self.rounding_ns


class Span(NamedTuple):
    """The time for which one start of a job's command ran."""

    began_ns: int
    ended_ns: int | None  # None while it runs, and if it was killed

    def holds(self, stamp: Stamp) -> bool:
        return self.began_ns <= stamp.mtime_ns <= (self.ended_ns or stamp.mtime_ns)
