"""What a node fetches unasked, it keeps: or it would fetch it again and again."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import members
import pytest
from members import eventually, joined

from ckptd.cluster import cluster
from ckptd.cluster.settings import ClusterSettings
from ckptd.types.findings import finding
from ckptd.types.report import Severity, Status
from ckptd.types.stamp import Stamp


async def until_copied(record, member):
    await eventually(lambda: record.version in member.ledger.catalog.mirror_bytes, 20)


async def fetches_again(member):
    member.sources.clear()
    for series in member.ledger.catalog.by_series:
        member.ledger.review(series)
    await asyncio.sleep(0.3)
    return bool(member.sources)


@pytest.mark.parametrize("has_room", [True, False])
def test_an_older_save_that_is_pulled_by_name_is_fetched_once(etcd, tmp_path, caplog, has_room):
    async def main():
        options = [{}, {"pull": ["runs/a", "runs/a/step-1"]}]
        async with joined(tmp_path, etcd.address, options) as (origin, puller):
            await until_copied(old := await origin.save("runs/a/step-1"), puller)
            if not has_room:
                puller.ledger.policy = replace(puller.ledger.policy, most_bytes=1)
            origin.ledger.leases.renew(old.version)
            await until_copied(await origin.save("runs/a/step-2"), puller)
            assert not await fetches_again(puller)
            assert puller.ledger.catalog.is_mirrored(old) == has_room
            assert caplog.text.count("no room") == (not has_room)

    asyncio.run(main())


def test_replicas_and_pullers_of_different_refs_form_one_tree(etcd, tmp_path, monkeypatch):
    monkeypatch.setattr(
        members, "ClusterSettings", lambda **usual: ClusterSettings(**usual | {"replicas": 5})
    )

    async def main():
        options = [{}, {}, {}, {"pull": ["runs"]}, {"pull": ["runs/a"]}]
        async with joined(tmp_path, etcd.address, options) as (origin, *others):
            record = await origin.save("runs/a/step-1")
            for member in others:
                await until_copied(record, member)
            sources = [address for m in others for address in m.sources[record.version]]
            assert sources.count(origin.address) == 1

    asyncio.run(main())


def test_the_replica_of_the_last_save_before_a_divergence_stays(etcd, tmp_path, monkeypatch):
    """The node with the replica has no record of the bad save."""
    monkeypatch.setattr(
        members, "ClusterSettings", lambda **usual: ClusterSettings(**usual | {"replicas": 2})
    )

    async def main():
        async with joined(tmp_path, etcd.address, [{}, {}]) as (origin, other):
            await until_copied(way_back := await origin.save("runs/a/step-1"), other)
            bad = origin._record("runs/a/step-2", Status.SUSPECT, Stamp(0, 1, time.time_ns(), 0))
            bad.report.findings.append(finding("diverged", "It has.", severity=Severity.SUSPECT))
            await origin._publish(bad)
            await until_copied(await origin.save("runs/a/step-3"), other)
            assert not await fetches_again(other)
            assert other.ledger.catalog.is_mirrored(way_back)

    asyncio.run(main())


def test_reads_wait_only_once_for_a_version_that_does_not_arrive(monkeypatch):
    async def wait(condition, seconds):
        waits.append(seconds)
        now[0] += seconds

    async def relay(*_):
        yield b"bytes"

    async def read():
        return [message async for message in node.forward("Read", None, "v")]

    waits, now, node = [], [0.0], object.__new__(cluster.Cluster)
    monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=lambda: now[0]))
    node.pulls, node.peers = SimpleNamespace(arrivals={}), SimpleNamespace(forward=relay)
    node.roster = SimpleNamespace(changed=SimpleNamespace(until=wait))
    node.addresses, node._may_soon_fetch, node._awaited = lambda _: [], lambda _: True, {}
    assert [asyncio.run(read()) for _ in range(3)] == [[b"bytes"]] * 3 and len(waits) == 1
