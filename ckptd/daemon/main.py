"""Wiring the daemon together, and starting and stopping it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ckptd._version import __version__
from ckptd.cluster.cluster import Cluster
from ckptd.daemon import stopping
from ckptd.daemon.marking import Marking
from ckptd.daemon.outliner import Outliner
from ckptd.daemon.queries import Queries
from ckptd.daemon.settings import Root, Settings
from ckptd.daemon.upkeep import Upkeep
from ckptd.judge.judge import Judge
from ckptd.judge.publisher import Publisher
from ckptd.judge.tracker import Tracker
from ckptd.judge.watcher import RootWatcher
from ckptd.judge.webhook import Webhook
from ckptd.metrics import Metrics
from ckptd.node_local.assembly import Assembler
from ckptd.server import http, listen
from ckptd.server.admin import Admin
from ckptd.server.bulk import Bulk
from ckptd.server.hub import Hub
from ckptd.server.page import Page
from ckptd.server.reads import MirrorReads
from ckptd.server.service import Service
from ckptd.store.disk import Disk
from ckptd.store.ledger import Ledger
from ckptd.store.space import Space
from ckptd.system import memory
from ckptd.watch.timing import Patience
from ckptd.workers.examiner import Examiner
from ckptd.workers.throttle import ReadRate

_THREADS = 32
_JOIN_SECONDS = 4

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Run until SIGINT or SIGTERM, then end the process: a thread may hang on a file system."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    memory.reuse_buffers()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS, "ckptd"))

    def on_signal() -> None:
        if stop.is_set():  # the store is safe at any moment
            os._exit(1)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    may_be_public = settings.insecure or settings.access.is_fit_for_a_network
    grpc_address = listen.Address.parse("--grpc", settings.grpc, may_be_public=may_be_public)
    http_address = listen.Address.parse("--http", settings.http, may_be_public=may_be_public)
    with contextlib.closing(Disk(settings.store)) as disk:
        try:
            async with asyncio.TaskGroup() as tasks:
                await Daemon(settings, disk, tasks).run(grpc_address, http_address, stop)
                log.info("Stopped.")
                os._exit(0)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


class Daemon:
    def __init__(self, settings: Settings, disk: Disk, tasks: asyncio.TaskGroup) -> None:
        self.settings, self.tasks = settings, tasks
        self.ledger = ledger = Ledger(disk, settings.policy)
        space = Space(ledger, settings.min_free_bytes)
        self.cluster = cluster = (
            Cluster(settings.cluster, ledger, space) if settings.cluster else None
        )
        catalog = cluster.holdings.catalog if cluster else ledger.catalog
        self.roots = [root.name for root in settings.roots]
        self.metrics = metrics = Metrics(ledger, catalog, self.roots, self._backlog)
        patience = Patience(settings.settle_seconds, settings.stall_seconds)
        self.tracker = tracker = Tracker(ledger.catalog, patience, ledger.set_fate, metrics.skipped)
        self.webhook = Webhook(settings.webhook, disk, metrics) if settings.webhook else None
        publisher = Publisher(ledger, catalog, metrics, self.webhook)
        self.examiner = examiner = Examiner(
            space, settings.read_seconds, ReadRate(disk.path / "pace", settings.max_read_rate)
        )
        self.judge = judge = Judge(
            settings, ledger, tracker, metrics, examiner, publisher, cluster, tasks
        )
        self.watchers = [self._new_watcher(root) for root in settings.roots]
        self.queries = queries = Queries(settings, ledger, tracker, judge, self.watchers, cluster)
        self.upkeep = upkeep = Upkeep(ledger, examiner, queries, metrics, cluster)
        self.reads = MirrorReads(ledger, queries, upkeep.mend, cluster)
        self.service = Service(
            queries, self.reads, ledger, metrics, Outliner(ledger, examiner, upkeep)
        )
        self.assembler = None
        if cluster and cluster.member and settings.node_local:
            self.assembler = Assembler(settings, cluster, examiner, publisher, queries.mirror_now)
        metrics.transfers.set_function(lambda: self.reads.transfers)

    def _new_watcher(self, root: Root) -> RootWatcher:
        def on_change(series: set[str]) -> None:
            self.judge.consider(series, watcher)

        watcher = RootWatcher(
            root, self.settings, self.ledger, self.tracker, self.metrics, self.cluster, on_change
        )
        return watcher

    def _backlog(self) -> tuple[int, int]:
        awake = [pending for pending in self.tracker.awake() if not pending.is_recheck]
        due = sum(self.tracker.due_at(pending) <= time.monotonic() for pending in awake)
        return due, len(awake) - due

    async def run(self, grpc: listen.Address, web: listen.Address, stop: asyncio.Event) -> None:
        settings, access, ready = self.settings, self.settings.access, asyncio.Event()
        admin = Admin(Marking(self.ledger, self.queries, self.upkeep, self.cluster), self.metrics)
        routes = Page(self.queries, self.ledger, lambda: grpc_at, self.cluster).routes()
        routes += Hub(self.queries, self.reads, self.metrics).routes()
        routes += [] if access.tls else Bulk(self.reads, self.metrics).routes()
        app = http.application(access, self.metrics, ready, routes)
        async with (
            listen.grpc_server(grpc, access, self.service, admin) as grpc_at,
            listen.http_server(web, access, app) as http_at,
        ):
            if not access.tls and grpc.host == web.host:
                self.service.ports = (
                    int(grpc_at.rpartition(":")[2]),
                    int(http_at.rpartition(":")[2]),
                )
            with contextlib.closing(self.examiner):
                log.info(
                    "ckptd %s: gRPC on %s, status and metrics on %s://%s/, store in %s.",
                    *(
                        __version__,
                        grpc_at,
                        "https" if access.tls else "http",
                        http_at,
                        settings.store,
                    ),
                    extra={"fields": {"event": "listening", "grpc": grpc_at, "http": http_at}},
                )
                self._start(self.ledger.run(), self._get_ready(ready))
                if self.cluster:
                    self._join(self.cluster, grpc_at)
                if self.webhook:
                    self._start(self.webhook.run())
                await stop.wait()
                await stopping.stop(self)

    def _start(self, *jobs: Coroutine[Any, Any, None]) -> None:
        for job in jobs:
            self.tasks.create_task(job)

    def _join(self, cluster: Cluster, grpc_at: str) -> None:
        metrics, (host, _, port) = self.metrics, grpc_at.rpartition(":")
        address = f"{socket.getfqdn()}:{port}" if host in ("0.0.0.0", "[::]") else grpc_at
        address = cluster.settings.advertise or address
        cluster.introduce(address, self.roots, is_node_local=self.settings.node_local)
        self._start(cluster.copies.run())
        if cluster.member:
            self._start(cluster.member.run(), cluster.keep_storing_marks())
            metrics.add_gauge("etcd_up", "1 while etcd answers.", lambda: cluster.is_connected)
            metrics.add_gauge(
                "cluster_nodes", "Members last heard of.", lambda: len(cluster.members)
            )
            metrics.add_gauge(
                "under_replicated",
                "Kept versions with too few copies.",
                cluster.copies.under_replicated,
            )
        if uploads := cluster.uploads:
            metrics.add_gauge(
                "upload_lag_seconds", "For how long an upload has been due.", uploads.lag_seconds
            )
            failures = metrics.add_counter("upload_failures", "Failures to use the object store.")
            interval = max(1, self.settings.scan_seconds)
            self._start(
                uploads.run(interval, cluster.is_my_turn_to_upload, self.upkeep.mend, failures.inc)
            )
        if self.assembler:
            self._start(
                self.assembler.run(),
                self.assembler.tell_of_writes(self.tracker, self.judge.progressed),
            )

    async def _get_ready(self, ready: asyncio.Event) -> None:
        warming = self.tasks.create_task(self.examiner.warm_up(loader=bool(self.roots)))
        if cluster := self.cluster:  # so that a shared directory is not judged twice
            tries = [part.first_try.wait() for part in (cluster.member, cluster.uploads) if part]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*tries), _JOIN_SECONDS)
        self.queries.informed.set()
        self._start(*(watcher.run() for watcher in self.watchers))
        await warming
        for watcher in self.watchers:
            await watcher.surveyed.wait()
        ready.set()
        watched = ", ".join(f"{root.path} as {root.name}" for root in self.settings.roots)
        log.info("Ready. Watching %s.", watched or "nothing", extra={"fields": {"event": "ready"}})
        self._start(
            self.upkeep.keep_scrubbing(self.settings.scrub_seconds),
            self.upkeep.keep_mirroring(self.settings.scan_seconds),
        )
