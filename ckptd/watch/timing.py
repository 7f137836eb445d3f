"""When a save gets its verdict.

Nobody tells ckptd that a save has failed. A file that ends early may be dead, or its writer may
be slow, and only time separates the two. How much time depends on two things: what is known of
the writer, and what the file looks like. The table gives, for each pair, how long the file must
have stayed unchanged. Any change starts the wait again, and reopens a verdict already given.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum


class Writer(Enum):
    """What is known of a save's writer."""

    DONE = "said that it is done"
    CLOSED = "closed the file, or renamed it into place"
    APPEARED = "created the file, and was not seen writing to it"  # as in a brand-new directory
    UNKNOWN = "raised no event"
    OPEN = "wrote to the file, and was not seen closing it"


class Completeness(IntEnum):
    """How finished a save looks."""

    PROVEN = 0  # whole, and its checksums agree
    WHOLE = 1  # nothing is missing, but it could be a file that was sized first and filled later
    DOUBTFUL = 2  # damaged or blank in places, as such a file would be
    INCOMPLETE = 3


# A file's times advance in ticks, so a write in the tick of the last look would not show in them.
_AT_ONCE_SECONDS = 0.02
_MOMENT_SECONDS = 0.25
_LEAST_STALL_SECONDS = 30  # a busy file system can hold up any save for several seconds


@dataclass(frozen=True)
class Patience:
    """The table of waits, for one daemon's settings."""

    settle_seconds: float
    stall_seconds: float
    learns: bool = False  # the user gave no stall timeout, so a series' own pauses may set it
    grace_seconds: float | None = None  # set once the daemon is stopping

    def quiet_seconds(
        self, writer: Writer, completeness: Completeness, pause_seconds: float | None = None
    ) -> float:
        """`pause_seconds` is the longest pause in the series' recent saves, if any was seen."""
        now, settle = _AT_ONCE_SECONDS, max(self.settle_seconds, _AT_ONCE_SECONDS)
        moment, stall = min(_MOMENT_SECONDS, settle), max(self.stall_seconds, _AT_ONCE_SECONDS)
        if self.learns and pause_seconds is not None:
            stall = max(_LEAST_STALL_SECONDS, 2 * pause_seconds + settle)
        table = {
            # proven, whole, doubtful, incomplete
            Writer.DONE: (now, now, now, now),
            Writer.CLOSED: (now, now, now, settle),
            Writer.APPEARED: (moment, settle, settle, stall),
            Writer.UNKNOWN: (settle, settle, settle, stall),
            Writer.OPEN: (settle, settle, stall, stall),
        }
        seconds = table[writer][completeness]
        if self.grace_seconds is None or (
            writer is Writer.OPEN and completeness >= Completeness.DOUBTFUL
        ):
            return seconds  # a writer that is known to be alive is never given up on early
        is_whole = completeness <= Completeness.WHOLE
        return min(seconds, max(now, self.grace_seconds / 3), 1 if is_whole else seconds)
