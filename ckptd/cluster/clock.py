"""How far this host's clock is from etcd's, which states its time only to the second."""

import math


class ClockOffset:
    """Owns the bounds that etcd's answers have put on the offset. Event loop only.

    Each answer bounds it within a second and a round trip. Answers come at different fractions of
    a second, so together they bound it more closely, and a slow one does no harm.
    """

    def __init__(self) -> None:
        self._least, self._most = -math.inf, math.inf

    def take(self, asked_at: float, stated: float, answered_at: float) -> None:
        least, most = asked_at - stated - 1, answered_at - stated
        if least > self._most or most < self._least:  # a clock has been set, or has drifted
            self._least, self._most = least, most
        self._least, self._most = max(least, self._least), min(most, self._most)

    @property
    def seconds(self) -> float:
        """Ahead of etcd's: the least offset that fits, so exactly 0 for clocks that agree."""
        return min(max(0.0, self._least), self._most)
