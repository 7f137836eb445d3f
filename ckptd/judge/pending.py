"""A save that awaits its verdict, and what is known when it is listed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from ckptd.layouts import names, parts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.series.order import Rank, Sighting
from ckptd.store.record import Fate, Record
from ckptd.types.stamp import Stamp
from ckptd.watch.events import Hint
from ckptd.watch.timing import Completeness, Writer


@dataclass
class Activity:
    """The events on one file since its directory was last listed."""

    writer: Writer | None = None
    modified_since: bool = False
    closes: int = 0

    def add(self, hint: Hint) -> None:
        if hint is Hint.MODIFIED:
            self.modified_since = True
        else:
            self.writer = {Hint.CREATED: Writer.APPEARED, Hint.CLOSED: Writer.CLOSED}.get(hint)
            self.modified_since = False
            self.closes += hint is Hint.CLOSED

    def writer_now(self, stamp: Stamp) -> Writer | None:
        """Setting the mtime raises the same event as a write, and often follows the close."""
        return Writer.OPEN if self.modified_since and stamp.just_written else self.writer


class Kind(Enum):
    """Why a save awaits a verdict."""

    NEW = auto()  # it has had none
    RECHECK = auto()  # it has one, and probably the same weights
    REMNANT = auto()  # parts have been removed from it, as rotation does to old steps


@dataclass(eq=False)
class Pending:
    """One state of one save. A change to its files makes a new one. Only `Tracker` writes it."""

    checkpoint: Checkpoint
    writer: Writer
    quiet_since: float
    sighting: Sighting
    kind: Kind = Kind.NEW
    is_preexisting: bool = False  # it was there before this store first watched its directory
    former: Record | None = None  # a verdict on these same files, perhaps under another name
    completeness: Completeness = Completeness.PROVEN  # the best case, until it has been examined
    not_before: float = -math.inf
    attempts: int = 0
    rank: Rank | None = None
    pause_seconds: float = 0  # the longest so far between two changes to a directory
    busy: bool = False
    fate: Fate = Fate.PRESENT
    is_forgotten: bool = False  # so it gets no verdict, even if it is being read
    was_a_save: bool = False  # with a fate: it was not just an earlier stage of its successor
    result: Record | None = None
    series: str = field(init=False)
    home: str = field(init=False)

    def __post_init__(self) -> None:
        self.series = self.checkpoint.series
        self.home = names.home_of(self.checkpoint.name, self.checkpoint.is_directory)

    @cached_property
    def parts(self) -> frozenset[str]:
        return parts.of(self.checkpoint)

    @property
    def counts(self) -> bool:
        """Whether it is a save that the trainer has made under this store's watch."""
        return not self.is_preexisting and self.kind is not Kind.RECHECK


@dataclass(frozen=True)
class Clocks:
    """The times at which a listing is taken in."""

    now: float  # monotonic
    wall: float
    preexisting_until_ns: int
    is_first: bool = False  # the daemon has only just started
    inherits: bool = False  # the store knows this root's name from another directory
    moment_ns: int | None = None  # in a cluster, for a save that is seen as it is made
    skew_ns: int = 0  # of this host's clock against the cluster's
