"""The cluster code against a real etcd, in this process: its traffic, and etcd's own faults."""

import asyncio
import json
from collections import Counter

import aiohttp
import members
import pytest
from hypothesis import given
from hypothesis import strategies as st
from members import eventually, joined
from servers import Relay
from services import Etcd

import ckptd
from ckptd.cluster import etcd as etcd_module
from ckptd.cluster import keys
from ckptd.cluster.etcd import ClockOffset
from ckptd.cluster.roster import Roster, in_order_for
from ckptd.types.report import Status

LOCAL, PULL = {"is_node_local": True}, {"pull": ["runs/a"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "rest", "save"),
    [(LOCAL, LOCAL, members.save_in_shares), ({}, PULL, members.save_and_pull)],
    ids=["node-local", "pull"],
)
def test_a_save_costs_each_of_many_members_only_a_few_events(etcd, tmp_path, first, rest, save):
    async def main():
        async with joined(tmp_path, etcd.address, [first] + [rest] * 23) as everyone:
            return await members.cost_of(etcd.address, everyone, save)

    events, _ = asyncio.run(main())
    assert 24 <= events < 20 * 24  # if all heard of all, each would get 24 for every key's change


def test_quiet_pullers_form_a_tree_and_speak_up_when_the_known_copies_are_gone(etcd, tmp_path):
    async def main():
        async with joined(tmp_path, etcd.address, [{}] + [PULL] * 8 + [{}]) as everyone:
            *holders, onlooker = everyone
            record = await members.save_and_pull(holders, 1)

            def known():
                return set(onlooker.cluster.addresses(record.version))

            by_id = {member.cluster.node: member for member in holders[1:]}
            order = [by_id[node] for node in in_order_for(record.series, set(by_id))]
            await eventually(lambda: known() == {m.address for m in (holders[0], *order[:2])})
            parents = Counter(address for m in order[2:] for address in m.sources[record.version])
            assert max(parents.values()) == 2 and holders[0].address not in parents
            for member in (holders[0], *order[:2]):
                await member.stop()
            await eventually(lambda: known() >= {member.address for member in order[2:4]})

    asyncio.run(main())


def test_shares_find_another_gatherer_and_outlast_a_wipe(etcd, tmp_path):
    async def main():
        async with joined(tmp_path, etcd.address, [LOCAL] * 5) as everyone:
            name, by_id = "runs/a/step-1", {member.cluster.node: member for member in everyone}
            idle, *savers = (by_id[node] for node in in_order_for("runs/a/step-*", set(by_id)))
            for member in savers:
                await member.save(name, Status.PARTIAL)

            def gatherer():
                return next((m for m in savers if len(m.shares(name)) == len(savers)), None)

            await eventually(lambda: gatherer() and len(idle.shares(name)) == 1)
            savers.remove(lost := gatherer())
            await lost.stop()
            await eventually(gatherer)

            def shares_in_etcd():
                return etcd.control("get", "--prefix", "--keys-only", "/").stdout.count("/saves/")

            etcd.control("del", "--prefix", "/ckptd")
            await eventually(lambda: shares_in_etcd() == len(savers) and gatherer())

    asyncio.run(main())


def test_an_idle_watch_lives_on_and_a_silent_one_is_noticed(etcd, monkeypatch):
    monkeypatch.setattr(etcd_module, "_PROGRESS_SECONDS", 0.05)
    monkeypatch.setattr(etcd_module, "_SILENCE_SECONDS", 1.5)
    settings = etcd_module.EtcdSettings.load(etcd.address, "/ckptd", None, None, None, None)

    async def main(relay):
        async with aiohttp.ClientSession() as http:
            near = etcd_module.Etcd(settings, etcd.url, http)
            far = etcd_module.Etcd(settings, f"http://{relay.address}", http)
            changes = far.changes(await near.write({"old": b"1"}), keys.PUBLIC)
            news = asyncio.ensure_future(anext(changes))
            assert not (await asyncio.wait([news], timeout=2))[0]
            await near.write({"new": b"1"})
            assert [entry.key for entry in await news] == ["new"]
            with etcd.paused(), pytest.raises(etcd_module.EtcdError, match="does not answer"):
                await anext(changes)

    with Relay(etcd.address) as relay:
        asyncio.run(main(relay))


def test_a_full_etcd_is_reported_and_tried_less_and_less_often(tmp_path, monkeypatch):
    async def main(etcd):
        async with joined(tmp_path, etcd.address, [{}]) as (member,):
            assert member.cluster.troubles() == []
            while not etcd.control("put", "/other", "x" * 100_000).returncode:
                pass
            pauses, sleep = [], asyncio.sleep

            def hurried(seconds):
                if asyncio.current_task() is not member.tasks[0]:
                    return sleep(seconds)
                pauses.append(seconds)
                return sleep(0.01)

            monkeypatch.setattr(asyncio, "sleep", hurried)
            await member.save("runs/a/step-1")
            await eventually(lambda: len(pauses) >= 8)
            assert pauses[:6] == sorted(pauses[:6]) and 20 < pauses[7] <= 30
            (trouble,) = member.cluster.troubles()
            assert member.cluster.member.is_full and "space exceeded" in trouble.reason

            revision = etcd.control("del", "/other", "-w", "fields").stdout.split('"Revision" : ')
            for words in (f"compact --physical {revision[1].split()[0]}", "defrag", "alarm disarm"):
                assert etcd.control(*words.split()).returncode == 0
            await eventually(lambda: "/saves/" in etcd.control("get", "--prefix", "/ckptd").stdout)
            assert not member.cluster.member.is_full and member.cluster.troubles() == []

    with Etcd(tmp_path / "etcd", quota_bytes=1 << 20) as etcd:
        asyncio.run(main(etcd))


@given(st.floats(-1000, 1000), st.randoms(use_true_random=True))
def test_the_offset_of_a_clock_is_found_within_a_fraction_of_a_second_and_follows_a_step(
    offset, random
):
    clock, now = ClockOffset(), 1e6
    for true in (offset, 0, offset):
        for _ in range(200):
            now += random.uniform(1.5, 2.5)
            delay = 5 if random.random() < 0.1 else 0.002  # as when the daemon was paused
            clock.take(now + true - 0.002, now // 1, now + true + delay)
        assert clock.seconds == pytest.approx(true, abs=0.15)


def test_a_login_that_has_lapsed_is_made_again(etcd, tmp_path):
    for words in ("user add root:s3cret", "user grant-role root root", "auth enable"):
        assert etcd.control(*words.split()).returncode == 0
    (login := tmp_path / "login").write_text("root:s3cret")
    settings = etcd_module.EtcdSettings.load(etcd.address, "/ckptd", None, None, None, str(login))

    async def main():
        async with aiohttp.ClientSession() as http:
            await (client := etcd_module.Etcd(settings, etcd.url, http)).log_in()
            client._token = "dropped.1"
            assert await client.write({"key": b"1"})

    asyncio.run(main())


def test_two_nodes_with_one_address_are_warned_of(caplog):
    roster = Roster("own", None, None, lambda: True)
    for node, port in (("early", 1), ("apart", 2), ("own", 1), ("late", 1)):
        told = {"address": f"127.0.0.1:{port}", "roots": [], "release": ckptd.__version__}
        roster.hear(node, json.dumps(told).encode())
    assert [message.split()[2] for message in caplog.messages] == ["early", "late"]
