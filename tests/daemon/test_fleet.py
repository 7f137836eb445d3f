"""Turns and halts, on a daemon's own store and on a real etcd."""

import asyncio
import contextlib
import random
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from ckptd.cluster.etcd import EtcdSettings
from ckptd.cluster.etcd_member import EtcdMember
from ckptd.daemon import fleet
from ckptd.daemon.fleet import EtcdFleetState, LocalFleetState
from ckptd.types.fleet import SILENT_SECONDS, FollowerStatus, Heartbeat, State
from ckptd.v1 import fleet_pb2 as pb
from ckptd.v1 import fleet_wire
from ckptd.v1.status import BadRequest, Busy


class Caller:
    """A follower that calls any of the daemons, again until one has heard."""

    def __init__(self, daemons, number, **fields):
        self.daemons, self.id, self.serial = daemons, f"{number:032x}", 0
        usual = {"host": f"h{number}", "dest": "/m", "ref": "runs", "group": "g", "wanted": "v1"}
        self.status, self.random = FollowerStatus(**usual | fields), random.Random(number)

    async def say(self, state=None, superseded="", is_leaving=False, **changes):
        if state:
            self.status, self.serial = replace(self.status, state=state, **changes), self.serial + 1
        beat = Heartbeat(self.id, self.serial, self.status, superseded, is_leaving)
        while True:
            with contextlib.suppress(Busy):
                return await self.random.choice(self.daemons).hear(beat)
            await asyncio.sleep(0.02)

    async def turn(self):
        answer = await self.say(State.QUEUED)
        while not (answer.may_go or answer.halted_by):
            await asyncio.sleep(0.01)
            answer = await self.say()
        return answer


@pytest.fixture(params=["alone", "etcd"])
def play(request, tmp_path):
    """Runs a story, which gets the daemons and a function that restarts them."""
    if request.param == "etcd":
        address = request.getfixturevalue("etcd").address
        settings = EtcdSettings.load(address, "/ckptd", None, None, None, None)

    def new_states():
        """Each with the function that keeps it up to date."""
        if request.param == "alone":
            return {(state := LocalFleetState(tmp_path)): state.run}
        members = [EtcdMember(settings, node, lambda entries: None) for node in "ab"]
        return {EtcdFleetState(member): member.run for member in members}

    async def main(story):
        def restart():
            for task in tasks:
                task.cancel()
            states = new_states()
            daemons[:] = [fleet.Fleet(state, Mock()) for state in states]
            tasks[:] = [asyncio.create_task(run()) for run in states.values()]

        daemons, tasks = [], []
        restart()
        await asyncio.wait_for(story(daemons, restart), 100)

    return lambda story: asyncio.run(main(story))


def test_turns_and_halts_hold_across_daemons_and_their_restarts(play):
    async def crowd(daemons):
        async def work(caller):
            for _ in range(3):
                assert (await caller.turn()).may_go
                busy.add(caller)
                counts.append(len(busy))
                await asyncio.sleep(caller.random.random() / 50)  # as yet, it has not said so
                await caller.say(State.RELOADING)
                busy.remove(caller)
                await caller.say(State.CURRENT)

        busy, counts = set(), []
        await asyncio.gather(*(work(Caller(daemons, 10 + n, at_once=2)) for n in range(6)))
        assert len(counts) == 18 and max(counts) == 2

    async def story(daemons, restart):
        await crowd(daemons)
        first, second = Caller(daemons, 1), Caller(daemons, 2)
        assert (await first.turn()).may_go
        await first.say(State.GATING)
        restart()
        assert not (await second.say(State.QUEUED)).may_go
        assert (await Caller(daemons, 3, group="other").turn()).may_go

        await first.say(State.FAILED, error="It is bad.", is_leaving=True)
        restart()
        assert (await second.turn()).halted_by == "h1: It is bad."
        await Caller(daemons, 4, ref="runs@canary").say(State.FETCHING, superseded="v1")
        assert (await second.turn()).halted_by

        await second.say(State.FETCHING, wanted="v2", superseded="v1")
        assert (await second.turn()).may_go
        await second.say(State.FETCHING, wanted="v1", superseded="v2")
        assert (await second.turn()).may_go
        assert "h1" not in [status.host for status in await daemons[0].fresh_followers()]

    play(story)


def test_a_silent_follower_loses_its_turn(play, monkeypatch):
    async def story(daemons, _):
        dead, next_one = Caller(daemons, 1), Caller(daemons, 2)
        await dead.say(State.RELOADING)
        assert not (await next_one.say(State.QUEUED)).may_go
        assert (await next_one.turn()).may_go

    assert SILENT_SECONDS < 60
    monkeypatch.setattr(fleet, "SILENT_SECONDS", 2)  # etcd's shortest lease
    monkeypatch.setattr(fleet, "HEARTBEAT_SECONDS", 0.5)
    play(story)


def test_followers_and_halts_are_bounded_and_a_damaged_file_is_no_obstacle(tmp_path, monkeypatch):
    async def story():
        daemon = fleet.Fleet(state := LocalFleetState(tmp_path), Mock())
        known = Caller([daemon], 1)
        for version in ("v1", "v2", "v3"):
            await known.say(State.FAILED, wanted=version, error=version)
        assert [halt.cause for halt in state.halts.values()] == ["h1: v2", "h1: v3"]
        with pytest.raises(Busy, match="takes no more"):
            await daemon.hear(Heartbeat("f" * 32, 0, known.status))
        await state.drop_silent(time.monotonic() + SILENT_SECONDS + 1)
        assert daemon.followers() == []

    monkeypatch.setattr(fleet, "MOST_FOLLOWERS", 1)
    monkeypatch.setattr(fleet, "MOST_HALTS", 2)
    (tmp_path / "fleet.json").write_text('{"halts": [1]}')
    asyncio.run(story())


def test_a_followers_text_arrives_short_and_printable():
    follower = pb.Follower(host="a\n\x1b[2Jb", ref="\\xff", error="e" * 10**6, state=99)
    status = fleet_wire.decode_heartbeat(pb.HeartbeatRequest(id="0" * 32, follower=follower)).status
    assert (status.host, status.ref, len(status.error)) == ("a\\n\\x1b[2Jb", "\\xff", 800)
    assert status.has_turn and status.at_once == 1
    assert fleet_wire.decode_status(fleet_wire.encode_status(status)) == status
    for request in (
        pb.HeartbeatRequest(id="../x", follower=follower),
        pb.HeartbeatRequest(id="0" * 32),
    ):
        with pytest.raises(BadRequest):
            fleet_wire.decode_heartbeat(request)
