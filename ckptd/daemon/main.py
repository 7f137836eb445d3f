"""Starting and stopping the daemon."""

import asyncio
import contextlib
import logging
import os
import signal
import time

from ckptd._version import __version__
from ckptd.daemon.judge import Judge
from ckptd.daemon.lookout import Lookout
from ckptd.daemon.requests import Requests
from ckptd.daemon.settings import Root, Settings
from ckptd.daemon.tracker import Tracker
from ckptd.server import listen
from ckptd.server.metrics import Metrics
from ckptd.server.service import Service
from ckptd.store.disk import Disk
from ckptd.store.ledger import Ledger
from ckptd.watch.timing import Patience

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Run until SIGINT or SIGTERM."""
    task = asyncio.current_task()
    assert task

    def stop() -> None:
        if task.cancelling():  # the second signal; the store is safe at any moment
            os._exit(1)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    grpc_address = listen.Address.parse("--grpc", settings.grpc, insecure=settings.insecure)
    http_address = listen.Address.parse("--http", settings.http, insecure=settings.insecure)
    with contextlib.closing(Disk(settings.store)) as disk:
        ledger = Ledger(disk, settings.keep_last)
        try:
            async with asyncio.TaskGroup() as tasks:
                await _run(settings, ledger, tasks, grpc_address, http_address)
        except asyncio.CancelledError:
            await ledger.tidy()
            log.info("Stopped.")
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


async def _run(
    settings: Settings,
    ledger: Ledger,
    tasks: asyncio.TaskGroup,
    grpc_address: listen.Address,
    http_address: listen.Address,
) -> None:
    def backlog() -> tuple[int, int]:
        awake = [pending for pending in tracker.awake() if not pending.is_recheck]
        due = sum(tracker.due_at(pending) <= time.monotonic() for pending in awake)
        return due, len(awake) - due

    def new_lookout(root: Root) -> Lookout:
        def on_change(series: set[str]) -> None:
            judge.consider(series, lookout)

        lookout = Lookout(root, settings, ledger, tracker, metrics, on_change)
        return lookout

    metrics = Metrics(ledger, [root.name for root in settings.roots], backlog)
    patience = Patience(settings.settle_seconds, settings.stall_seconds)
    tracker = Tracker(ledger.catalog, patience, ledger.mark, metrics.skipped)
    judge = Judge(settings, ledger, tracker, metrics, tasks)
    lookouts = [new_lookout(root) for root in settings.roots]
    service = Service(Requests(settings, ledger, tracker, judge, lookouts), ledger, metrics)
    ready = asyncio.Event()

    async with (
        listen.grpc_server(grpc_address, service) as grpc_at,
        listen.http_server(http_address, metrics, ready) as http_at,
    ):
        with contextlib.closing(judge.examiner):
            log.info(
                "ckptd %s: gRPC on %s, metrics on http://%s/metrics, store in %s.",
                *(__version__, grpc_at, http_at, settings.store),
                extra={"fields": {"event": "listening", "grpc": grpc_at, "http": http_at}},
            )
            tasks.create_task(ledger.run())
            for lookout in lookouts:
                tasks.create_task(lookout.run())
            await judge.examiner.warm_up()
            for lookout in lookouts:
                await lookout.surveyed.wait()
            ready.set()
            watched = ", ".join(f"{root.path} as {root.name}" for root in settings.roots)
            log.info("Ready. Watching %s.", watched, extra={"fields": {"event": "ready"}})
            await asyncio.Future()
