"""Who follows what, and whose turn it is to reload.

A group's turns need no lock, even across daemons. A follower takes a ticket by saying `QUEUED`, and
may go when fewer than `at_once` of its group have a turn or an earlier ticket. Of any followers
that go together, the one with the last ticket has seen all the others, so they are at most
`at_once`. A halt is noted before the failed follower's turn is freed, so the next one sees it.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from ckptd.cluster import keys
from ckptd.cluster.etcd import Entry, Etcd, EtcdError
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.metrics import Metrics
from ckptd.system.durable import new_file
from ckptd.types.errors import reason
from ckptd.types.fleet import (
    HEARTBEAT_SECONDS,
    SILENT_SECONDS,
    Answer,
    FollowerStatus,
    Heartbeat,
    State,
)
from ckptd.v1.status import Busy

MOST_FOLLOWERS = 2000
MOST_HALTS = 1000  # past this the oldest goes: its group has most likely ended
_NEXT_IN_LINE_SECONDS = 0.2  # those further back ask less often
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # what decoding may raise
_ECHO_SECONDS = 3  # for a write to come back through the watch

log = logging.getLogger(__name__)


class FollowerEntry(NamedTuple):
    """A follower as it last spoke."""

    status: FollowerStatus
    serial: int
    ticket: int = 0  # later changes have higher ones

    @property
    def is_in_line(self) -> bool:
        status = self.status
        return bool(status.group) and (status.has_turn or status.state is State.QUEUED)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.status), "serial": self.serial}

    @classmethod
    def from_json(cls, content: dict[str, Any], ticket: int) -> FollowerEntry:
        texts = ("host", "dest", "ref", "group", "name", "version", "wanted", "error")
        status = FollowerStatus(
            state=State(content["state"]),
            at_once=max(1, int(content["at_once"])),
            **{key: str(content[key]) for key in texts},
        )
        return cls(status, int(content["serial"]), ticket)


class Halt(NamedTuple):
    """The order that a group must not take a version. It outlasts the follower that failed."""

    ref: str
    cause: str
    made_at: float

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Halt:
        return cls(str(content["ref"]), str(content["cause"]), float(content["made_at"]))


def halt_key(group: str, version: str) -> str:
    return blake3(f"{group}\0{version}".encode()).hexdigest(12)


class FleetState:
    """Where followers and their groups' halts are noted. Only it writes them. Event loop only.

    When a change returns, they show it and every change before it, and it outlasts this daemon.
    """

    def __init__(self) -> None:
        self.followers: dict[str, FollowerEntry] = {}  # by follower id
        self.halts: dict[str, Halt] = {}  # by `halt_key`

    async def run(self) -> None:
        """Keep it up to date, for as long as the daemon runs."""

    async def require_fresh(self) -> None:
        """Raise `Busy` while it cannot be trusted."""

    async def put_follower(self, id: str, status: FollowerStatus, serial: int) -> None:
        """Keep a follower for `SILENT_SECONDS` more. Its ticket stays unless it has changed."""
        raise NotImplementedError

    async def remove_follower(self, id: str) -> None:
        raise NotImplementedError

    async def set_halt(self, key: str, halt: Halt | None) -> None:
        raise NotImplementedError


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


class LocalFleetState(FleetState):
    """Keeps halts, turns and the queues for them in a file. Other followers soon speak again."""

    def __init__(self, store: Path) -> None:
        super().__init__()
        self._path = store / "fleet.json"
        self._writing = asyncio.Lock()
        self._tickets = 0
        try:
            content = json.loads(self._path.read_bytes())
            self.halts = {key: Halt.from_json(halt) for key, halt in content["halts"].items()}
            for id, each in content["seats"].items():
                self._tickets += 1
                self.followers[id] = FollowerEntry.from_json(each, self._tickets)
        except FileNotFoundError:
            pass
        except (OSError, *_UNREADABLE) as error:
            log.error("Cannot read %s: %s. Groups start afresh.", self._path, reason(error))
        self._heard_at = dict.fromkeys(self.followers, time.monotonic())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SILENT_SECONDS / 20)
            await self.drop_silent(time.monotonic())

    async def drop_silent(self, now: float) -> None:
        for id in list(self._heard_at):
            if self._heard_at.get(id, now) + SILENT_SECONDS < now:
                await self.remove_follower(id)

    async def put_follower(self, id: str, status: FollowerStatus, serial: int) -> None:
        self._heard_at[id], old = time.monotonic(), self.followers.get(id)
        if old is None or (old.status, old.serial) != (status, serial):
            self._tickets += 1
            self.followers[id] = new = FollowerEntry(status, serial, self._tickets)
            if new.is_in_line or (old and old.is_in_line):
                await self._save()

    async def remove_follower(self, id: str) -> None:
        self._heard_at.pop(id, None)
        if (old := self.followers.pop(id, None)) and old.is_in_line:
            await self._save()

    async def set_halt(self, key: str, halt: Halt | None) -> None:
        self.halts.pop(key, None)
        if halt:
            self.halts[key] = halt
        await self._save()

    async def _save(self) -> None:
        await asyncio.shield(self._save_in_turn())  # a caller that leaves must not free the lock

    async def _save_in_turn(self) -> None:
        async with self._writing:
            in_order = sorted(self.followers.items(), key=lambda item: item[1].ticket)
            line = {id: each for id, each in in_order if each.is_in_line}
            await asyncio.to_thread(self._write, line, dict(self.halts))

    def _write(self, line: dict[str, FollowerEntry], halts: dict[str, Halt]) -> None:
        """Write the file. A failure is only logged, since a full disk must not stop a rollback."""
        content = {
            "seats": {id: each.to_json() for id, each in line.items()},
            "halts": {key: halt._asdict() for key, halt in halts.items()},
        }
        try:
            with new_file(self._path.with_suffix(".new"), self._path) as file:
                file.write(json.dumps(content).encode())
        except OSError as error:
            why = reason(error)
            log.warning("Cannot write %s: %s. A restart would forget turns.", self._path, why)


class EtcdFleetState(FleetState):
    """Keeps them below `~fleet/` in etcd, for all of a cluster's daemons.

    A follower's key is on a lease of its own, which any daemon renews for it. So the key outlasts a
    daemon and not the follower, no clocks are compared, and a quiet fleet adds no revisions. The
    key's revision is its ticket. Only the watch on those keys changes `followers` and `halts`.
    """

    def __init__(self, member: EtcdMember) -> None:
        super().__init__()
        self._member, member.listeners[keys.FLEET] = member, self._take
        self._leases: dict[str, tuple[str, float]] = {}  # by follower; when this daemon renewed it

    def _take(self, entries: list[Entry]) -> None:
        for path, value, revision in entries:
            kind, _, key = path.removeprefix(keys.FLEET.start).partition("/")
            try:
                if kind == "halts":
                    self.halts.pop(key, None)
                    if value:
                        self.halts[key] = Halt.from_json(json.loads(value))
                elif kind == "followers":
                    self.followers.pop(key, None)
                    self._leases.pop(key, None)
                    if value:
                        lease = str((content := json.loads(value))["lease"])
                        self.followers[key] = FollowerEntry.from_json(content, revision)
                        self._leases[key] = lease, -SILENT_SECONDS
            except _UNREADABLE as error:
                log.warning("Ignoring the key %s in etcd: %s.", path, error)

    async def require_fresh(self) -> None:
        async with self._session():
            pass

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[Etcd]:
        await self._member.first_try.wait()
        try:
            if self._member.etcd is None:
                raise EtcdError("it cannot be reached")
            yield self._member.etcd
        except EtcdError as error:
            raise Busy(f"The daemon keeps its followers in etcd, which failed: {error}.") from None

    async def put_follower(self, id: str, status: FollowerStatus, serial: int) -> None:
        async with self._session() as etcd:
            old, (lease, renewed_at) = self.followers.get(id), self._leases.get(id, ("", 0))
            if lease and time.monotonic() > renewed_at + HEARTBEAT_SECONDS / 2:
                await etcd.renew(lease)  # if it has run out, the watch is about to say so
                if self.followers.get(id) is old:
                    self._leases[id] = lease, time.monotonic()
            if old and (old.status, old.serial) == (status, serial):
                return
            lease = lease or await etcd.grant(SILENT_SECONDS)
            value = json.dumps(FollowerEntry(status, serial).to_json() | {"lease": lease}).encode()
            # The comparison keeps a late call through another daemon from undoing a newer one.
            since = old.ticket if old else 0
            revision = await etcd.write({keys.follower(id): value}, lease, unchanged_since=since)
            if revision is None:
                raise EtcdError("another daemon has just changed this one")
            if not await self._member.catch_up(keys.FLEET, revision, _ECHO_SECONDS):
                raise EtcdError("it is slow to answer")

    async def remove_follower(self, id: str) -> None:
        async with self._session() as etcd:
            await etcd.write({keys.follower(id): None})

    async def set_halt(self, key: str, halt: Halt | None) -> None:
        async with self._session() as etcd:
            value = json.dumps(halt._asdict()).encode() if halt else None
            await etcd.write({keys.halt(key): value})
            # Not by its revision, since a delete of what is gone raises no event.
            heard = self._member.heard
            if not await heard.until(lambda: (key in self.halts) == bool(halt), _ECHO_SECONDS):
                raise EtcdError("it is slow to answer")
