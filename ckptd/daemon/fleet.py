"""Who follows what, and whose turn it is to reload.

A group's turns need no lock, even across daemons. A follower takes a ticket by saying `QUEUED`, and
may go when fewer than `at_once` of its group have a turn or an earlier ticket. Of any followers
that go together, the one with the last ticket has seen all the others, so they are at most
`at_once`. A halt is noted before the failed follower's turn is freed, so the next one sees it.
"""

import logging
import time
from collections.abc import Iterable

from ckptd.daemon.fleet_state import FleetState, FollowerEntry, Halt, halt_key
from ckptd.metrics import Metrics
from ckptd.types.fleet import HEARTBEAT_SECONDS, Answer, FollowerStatus, Heartbeat, State
from ckptd.v1.status import Busy

MOST_FOLLOWERS = 2000
MOST_HALTS = 1000  # past this the oldest goes: its group has most likely ended
_NEXT_IN_LINE_SECONDS = 0.2  # those further back ask less often

log = logging.getLogger(__name__)


class Fleet:
    """Answers the followers' heartbeats, and keeps no state of its own. Event loop only."""

    def __init__(self, state: FleetState, metrics: Metrics) -> None:
        self._state, self.run = state, state.run
        metrics.add_gauge("followers", "Followers that are alive.", lambda: len(state.followers))
        metrics.add_gauge(
            "followers_behind",
            "Followers that lack their ref's version.",
            lambda: sum(each.status.is_behind for each in state.followers.values()),
        )
        metrics.add_gauge(
            "followers_failing",
            "Followers that have an error.",
            lambda: sum(each.status.is_failing for each in state.followers.values()),
        )

    def followers(self) -> list[FollowerStatus]:
        """List them as last heard of, even while etcd is away. Their text is not to be trusted."""
        statuses = (each.status for each in self._state.followers.values())
        return sorted(statuses, key=lambda status: (status.group, status.host, status.dest))

    async def fresh_followers(self) -> list[FollowerStatus]:
        await self._state.require_fresh()
        return self.followers()

    async def hear(self, beat: Heartbeat) -> Answer:
        state, status = self._state, beat.status
        await state.require_fresh()
        if (old := state.followers.get(beat.id)) is None and len(state.followers) >= MOST_FOLLOWERS:
            raise Busy(f"The daemon has {MOST_FOLLOWERS:,} followers, and takes no more.")
        if status.group:
            await self._note_halts(status, beat.superseded)
        if status.error and not (old and old.status.error == status.error):
            fields = {"event": "follower_failed", "host": status.host, "ref": status.ref}
            text = "The follower of %s on %s says: %s"
            log.warning(text, status.ref, status.host, status.error, extra={"fields": fields})
        if beat.is_leaving:
            await state.remove_follower(beat.id)
            return Answer()
        await state.put_follower(beat.id, status, beat.serial)
        if status.state is not State.QUEUED:
            return Answer()
        if halt := state.halts.get(halt_key(status.group, status.wanted)):
            return Answer(halted_by=halt.cause)
        if (own := state.followers.get(beat.id)) is None or own.serial != beat.serial:
            return Answer(again_seconds=_NEXT_IN_LINE_SECONDS)  # it lapsed just now
        rounds = ahead_of(own, state.followers.values()) // status.at_once
        if rounds == 0:
            return Answer(may_go=True)
        return Answer(again_seconds=min(rounds * _NEXT_IN_LINE_SECONDS, HEARTBEAT_SECONDS))

    async def _note_halts(self, status: FollowerStatus, superseded: str) -> None:
        state = self._state
        halt = state.halts.get(key := halt_key(status.group, superseded))
        if halt and halt.ref == status.ref:
            await state.set_halt(key, None)
        key = halt_key(status.group, status.wanted)
        if status.state is State.FAILED and key not in state.halts:
            if len(state.halts) >= MOST_HALTS:
                await state.set_halt(min(state.halts, key=lambda k: state.halts[k].made_at), None)
            cause = f"{status.host}: {status.error}"
            await state.set_halt(key, Halt(status.ref, cause, time.time()))
            log.warning("The group %s is halted on %s.", status.group, status.wanted[:12])


def ahead_of(own: FollowerEntry, followers: Iterable[FollowerEntry]) -> int:
    """Count the followers of its group that have a turn, or an earlier ticket."""
    return sum(
        other.status.group == own.status.group
        and other.is_in_line
        and (other.status.has_turn or other.ticket < own.ticket)
        for other in followers
    )
