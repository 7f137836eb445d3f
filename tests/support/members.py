"""Many members of a cluster in one process, around a real etcd.

Each has a real store, and the real cluster code. It has no watcher, workers or ports, so its saves
are made up, and a transfer works out its sources and then writes the bytes itself.
"""

import asyncio
import contextlib
import http.client
import time

from blake3 import blake3

from ckptd.client.connection import Credentials
from ckptd.cluster.claims import Claims
from ckptd.cluster.cluster import Cluster
from ckptd.cluster.etcd import EtcdSettings
from ckptd.cluster.roster import in_order_for
from ckptd.cluster.settings import ClusterSettings
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.node_local import evidence, joining
from ckptd.node_local.exchange import Exchange
from ckptd.series.order import Rank
from ckptd.store import mirrors, share
from ckptd.store.disk import Disk
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Policy, Rule
from ckptd.store.space import Space
from ckptd.types.manifest import Chunk, Manifest, MirrorFile
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp


def traffic(address):
    """The events and the bytes that etcd has sent so far."""
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    names = "etcd_debugging_mvcc_events_total ", "etcd_network_client_grpc_sent_bytes_total "
    return [float(next(x for x in lines if x.startswith(name)).split()[1]) for name in names]


async def eventually(condition, seconds=300):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)


async def has_source(record):
    return True


def _fill(staging):
    (staging / mirrors.FILES).mkdir(exist_ok=True)
    (staging / mirrors.FILES / "x").write_bytes(b"x")
    return Manifest([MirrorFile("x", 1)], [Chunk(0, 0, 1, blake3(b"x").digest())])


class Member:
    def __init__(self, top, etcd_address, number, *, pull=(), is_node_local=False, remote=None):
        self.number, self.address, self.sources = number, f"127.0.0.1:{number + 1}", {}
        settings = ClusterSettings(
            etcd=etcd_address and EtcdSettings.load(etcd_address, "/ckptd", None, None, None, None),
            advertise=None,
            credentials=Credentials(),
            replicas=1,
            pull=pull,
            remote=remote,
            remote_keep_last=10,
        )
        self.ledger = Ledger(Disk(top / str(number)), Policy(Rule(keep_last=1)), has_source)
        self.cluster = cluster = Cluster(settings, self.ledger, Space(self.ledger, 0))
        self.catalog, self.claims = cluster.holdings.catalog, Claims(cluster)
        cluster.pulls._from_peers = self._from_peers
        cluster.introduce(self.address, [] if pull else ["runs"], is_node_local=is_node_local)
        jobs = []
        if cluster.member:
            self.exchange = Exchange(cluster, lambda name: asyncio.sleep(0))
            jobs += [cluster.member.run(), cluster.keep_storing_marks(), self.exchange.run()]
        if cluster.uploads:
            jobs += [
                cluster.uploads.run(1, cluster.roster.is_my_turn_to_upload, None, lambda: None)
            ]
        jobs += [cluster.copies.run(lambda: cluster.is_connected), self.ledger.run()]
        self.tasks = list(map(asyncio.create_task, jobs))

    def _from_peers(self, record, arrival, staging, near, far, earlier):
        self.sources[record.version] = near
        arrival.manifest = _fill(staging)

    async def stop(self):
        if self.cluster.member:
            await self.cluster.member.leave()
        while not all(task.done() for task in self.tasks):  # a task group's error may hide one
            for task in self.tasks:
                task.cancel()
            await asyncio.wait(self.tasks, timeout=0.1)
        ends = await asyncio.gather(*self.tasks, return_exceptions=True)
        self.tasks = []
        self.ledger.disk.close()
        assert not [end for end in ends if isinstance(end, Exception)]

    async def _publish(self, record):
        staging = self.ledger.disk.new_staging()
        mirrors.seal(staging, _fill(staging), lambda _: 0)
        await self.ledger.publish(record, staging)
        return record

    def _record(self, name, status, stamp, **more):
        version = blake3(f"{name} {status} {self.number}".encode()).hexdigest(20)
        report = Report(status=status, name=name, version=version, bytes=1, saved_at=time.time())
        return Record(
            report, Rank(time.time_ns(), (), stamp.mtime_ns, name), stamp, "", True, **more
        )

    async def save(self, name, status=Status.VALID, mtime_ns=None):
        """As the judge does it: with a claim, and for a share with word that it is coming."""
        stamp = Stamp(self.number, 1, mtime_ns := mtime_ns or time.time_ns(), mtime_ns)
        files = [File(f"rank_{self.number}.pt", "", stamp)]
        checkpoint = Checkpoint.of_directory(name, "", files, [])
        record = self._record(name, status, checkpoint.stamp)
        if status is Status.PARTIAL:
            share.describe(record, checkpoint, None, self.cluster.node)
            self.exchange.note_writing({name})
        async with self.claims.claim(checkpoint) as answer:
            assert answer is True
            await self._publish(record)
        if status is Status.PARTIAL:
            self.exchange.note_writing(set())
        return record

    def shares(self, name):
        return [h for h in self.cluster.holdings.named(name) if h.record.is_open_share]

    async def gather(self, name):
        """Its part as the gatherer, but for moving and checking the bytes."""

        def may_join():
            heard = [
                self.exchange.holding_of(h.record) if h.node == self.cluster.node else h
                for h in self.shares(name)
            ]
            ruling = joining.rule(list(map(evidence.share_of, heard)), 300 * 10**9)
            if ruling.unconfirmed:
                self.exchange.ask(name, ruling.sure_at_ns)
            return ruling.may_join

        await eventually(may_join)
        ids = sorted(h.record.shares[0] for h in self.shares(name))
        more = {"source": Fate.SPREAD, "is_foreign": True, "shares": ids}
        stamp = Stamp(time.time_ns(), 1, time.time_ns(), 0)
        return await self._publish(self._record(name, Status.VALID, stamp, **more))

    def delete(self, name):
        for record in self.ledger.catalog.by_name[name]:
            if record.source is Fate.PRESENT:
                self.ledger.set_fate(record, Fate.DELETED)


@contextlib.asynccontextmanager
async def joined(top, etcd_address, options):
    """A member for each dict of options, once all have heard of each other."""
    members = []
    try:
        members += (Member(top, etcd_address, n, **each) for n, each in enumerate(options))
        await eventually(
            lambda: all(len(m.cluster.roster.members) == len(members) for m in members)
        )
        yield members
    finally:
        for member in members:
            await member.stop() if member.tasks else None


async def save_in_shares(members, step, spread_seconds=0):
    """One save with --node-local, and the removal of the one before."""
    name, now_ns = f"runs/a/step-{step}", time.time_ns()
    times = [now_ns - int(spread_seconds * 1e9), *[now_ns] * (len(members) - 1)]
    await asyncio.gather(
        *(m.save(name, Status.PARTIAL, at) for m, at in zip(members, times, strict=True))
    )
    series = members[0].ledger.catalog.latest(name).series
    by_id = {member.cluster.node: member for member in members}
    gatherer = by_id[in_order_for(series, set(by_id))[0]]
    await eventually(lambda: len(gatherer.shares(name)) == len(members))
    await gatherer.gather(name)
    for member in members:
        member.delete(f"runs/a/step-{step - 1}")
    await eventually(lambda: not any(member.shares(name) for member in members))


async def save_and_pull(members, step):
    """The first member saves, and removes the save before. The others have --pull."""
    record = await members[0].save(f"runs/a/step-{step}")
    members[0].delete(f"runs/a/step-{step - 1}")
    await eventually(lambda: all(member.ledger.catalog.is_mirrored(record) for member in members))
    return record


async def cost_of(etcd_address, members, save):
    """The events and bytes of a series' second save, with the clean-up of the first."""

    async def at_rest():
        await eventually(lambda: all(len(m.ledger.catalog.mirror_bytes) <= 1 for m in members))
        counts = None
        while counts is None or counts[0] != (await asyncio.to_thread(traffic, etcd_address))[0]:
            await asyncio.gather(*(member.cluster.flush() for member in members))
            counts = await asyncio.to_thread(traffic, etcd_address)
            await asyncio.sleep(0.01 * len(members))
        return counts

    await save(members, 1)
    before = await at_rest()
    await save(members, 2)
    return [after - was for after, was in zip(await at_rest(), before, strict=True)]
