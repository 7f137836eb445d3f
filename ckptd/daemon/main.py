"""Starting the daemon, and running it until a signal comes."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ckptd._version import __version__
from ckptd.cluster.cluster import Cluster
from ckptd.daemon import stopping
from ckptd.daemon.page_source import PageSource
from ckptd.daemon.settings import Settings
from ckptd.daemon.wiring import Parts
from ckptd.server import http, listen
from ckptd.server.access import Locals
from ckptd.server.bulk import Bulk
from ckptd.server.hub import Hub
from ckptd.server.page.views import StatusPage
from ckptd.store import holder, privacy
from ckptd.store.disk import Disk
from ckptd.system import memory

_THREADS = 32  # most of them wait for a disk or a peer, so the cores do not set their number
_JOIN_SECONDS = 4  # more than one call to etcd may take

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
        if privacy.is_open(disk.path):  # the directory itself could not be closed
            os.umask(privacy.withheld(disk.path))
        settings.to_keep().write(disk.path)
        try:
            async with asyncio.TaskGroup() as tasks:
                await Daemon(Parts(settings, disk, tasks), tasks).run(
                    grpc_address, http_address, stop
                )
                holder.withdraw(disk.path)
                log.info("Stopped.")
                os._exit(0)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


class Daemon:
    """Opens the ports, and starts each part's tasks in the order that they need."""

    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup) -> None:
        self._parts, self._tasks = parts, tasks

    async def run(self, grpc: listen.Address, web: listen.Address, stop: asyncio.Event) -> None:
        parts, ready = self._parts, asyncio.Event()
        access, store = parts.settings.access, parts.settings.store
        page = StatusPage(source := PageSource(parts, ready))
        upstream = parts.settings.hub_upstream
        hub = Hub(parts.queries, parts.reads, parts.metrics, parts.roots, upstream)
        routes = page.routes(parts.settings.external_url) + hub.routes()
        routes += Bulk(parts.reads, parts.metrics).routes()
        await parts.history.load()
        names = parts.settings.http, parts.settings.advertise, parts.settings.external_url
        local = Locals(access, store, insecure=parts.settings.insecure, addresses=names)
        app = http.application(
            access, local, parts.metrics, ready, routes, is_loopback=web.is_loopback
        )
        async with (
            listen.grpc_server(grpc, access, local, parts.metrics, parts.servicers) as grpc_at,
            listen.http_server(web, access, app) as http_at,
        ):
            source.listening(grpc_at, http_at)
            address = parts.settings.advertise or grpc_at
            await asyncio.to_thread(holder.announce, store, address)
            announcing = self._tasks.create_task(self._keep_announcing(address))
            if grpc.host == web.host:
                parts.service.offer_bulk(*(int(at.rpartition(":")[2]) for at in (grpc_at, http_at)))
            with contextlib.closing(parts.examiner):
                log.info(
                    f"ckptd {__version__}: gRPC on %s, status and metrics on %s, store in %s.",
                    grpc_at,
                    f"{'https' if access.tls else 'http'}://{http_at}/",
                    store,
                    extra={"fields": {"event": "listening", "grpc": grpc_at, "http": http_at}},
                )
                self._start(parts.ledger.run(), self._get_ready(ready), access.keep_renewing())
                self._start(parts.fleet.run(), parts.interests.run())
                if parts.cluster:
                    self._join(parts.cluster, grpc_at)
                if parts.webhook:
                    parts.webhook.link_to(source.addresses.page_url)
                    self._start(parts.webhook.run())
                await stop.wait()
                if parts.cluster and parts.cluster.member:  # so a kill from here on is no death
                    parts.cluster.member.retire()
                await stopping.stop(parts)
                announcing.cancel()

    def _start(self, *jobs: Coroutine[Any, Any, None]) -> None:
        for job in jobs:
            self._tasks.create_task(job)

    async def _keep_announcing(self, address: str) -> None:
        while True:
            await asyncio.sleep(holder.RENEWAL_SECONDS)
            await asyncio.to_thread(holder.announce, self._parts.settings.store, address)

    def _join(self, cluster: Cluster, grpc_at: str) -> None:
        parts, (host, _, port) = self._parts, grpc_at.rpartition(":")
        judging = parts.settings.judging
        address = cluster.settings.advertise or (
            f"{socket.getfqdn()}:{port}" if host in ("0.0.0.0", "[::]") else grpc_at
        )
        cluster.introduce(address, parts.roots, is_node_local=judging.node_local)
        if parts.absences:
            parts.absences.introduce(address, parts.roots)
            self._start(parts.absences.run())
        cluster.add_metrics(parts.metrics)
        self._start(*cluster.jobs(max(1, judging.scan_seconds), parts.upkeep.mend))
        if parts.assembler:
            self._start(parts.assembler.run())

    async def _get_ready(self, ready: asyncio.Event) -> None:
        parts = self._parts
        warming = self._tasks.create_task(parts.examiner.warm_up(loader=bool(parts.roots)))
        with contextlib.suppress(TimeoutError):  # so that a shared directory is not judged twice
            async with asyncio.timeout(_JOIN_SECONDS):
                await parts.ledger.others.until_tried()
        parts.queries.informed.set()
        self._start(*(watcher.run() for watcher in parts.judge.watchers.values()))
        for watcher in parts.judge.watchers.values():
            await watcher.surveyed.wait()
        ready.set()  # mirrors can be served before any worker is up
        await warming
        watched = ", ".join(f"{root.path} as {root.name}" for root in parts.settings.roots)
        log.info("Ready. Watching %s.", watched or "nothing", extra={"fields": {"event": "ready"}})
        self._start(
            parts.headroom.run(),
            parts.forgetting.keep_forgetting(parts.settings.forget_seconds),
            parts.upkeep.keep_scrubbing(parts.settings.scrub_seconds),
            parts.upkeep.keep_mirroring(parts.settings.judging.scan_seconds),
        )
