"""What the daemon finishes before it exits."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from ckptd.cluster.cluster import Cluster
from ckptd.daemon.wiring import Parts

_LINGER_SECONDS = 2  # for a watcher to come and fetch what it has just been told of
_LAST_WRITES_SECONDS = 2

log = logging.getLogger(__name__)


async def stop(parts: Parts) -> None:
    """Judge, mirror and announce the job's last saves, within the grace time."""
    grace_seconds = parts.settings.grace_seconds
    log.info("Stopping, within %g s. A second signal stops at once.", grace_seconds)
    try:
        async with asyncio.timeout(grace_seconds):
            await _drain(parts, grace_seconds)
    except TimeoutError:
        log.warning("The grace time is over. Whatever is still due goes on at the next start.")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LAST_WRITES_SECONDS):
            await parts.ledger.tidy()
            if parts.cluster and parts.cluster.member:
                await parts.cluster.member.leave()


async def _drain(parts: Parts, grace_seconds: float) -> None:
    tracker, reads, started = parts.tracker, parts.reads, time.monotonic()
    if parts.webhook:
        parts.webhook.hurry()
    parts.judge.hurry(grace_seconds)
    await asyncio.gather(*(watcher.look_everywhere() for watcher in parts.judge.watchers.values()))

    def has_no_saves() -> bool:
        """One whose writer has it open is awaited only for as long as it keeps changing."""
        horizon = time.monotonic() - grace_seconds / 3
        return not any(
            p.busy or p.quiet_since > horizon or tracker.due_at(p) < time.monotonic() + 1
            for p in tracker.awake()
            if p.counts
        )

    await _until(has_no_saves)
    if cluster := parts.cluster:
        await _hand_over(parts, cluster)
    await _until(lambda: not (parts.webhook and parts.webhook.due))
    await _until(lambda: not parts.metrics.owes_a_scrape)
    if parts.service.watches and parts.ledger.published.fired_at > started - _LINGER_SECONDS:
        reads.note_use()
        await _until(
            lambda: not reads.transfers and time.monotonic() > reads.last_used_at + _LINGER_SECONDS
        )
    await _until(lambda: not reads.transfers)


async def _hand_over(parts: Parts, cluster: Cluster) -> None:
    """This node's disk may go with it."""
    assembler, uploads = parts.assembler, cluster.uploads
    await cluster.flush()
    if assembler:
        await _until(lambda: not (cluster.is_connected and assembler.is_awaited()))
    if uploads:
        uploads.wake(hurry=True)
        await _until(lambda: not (uploads.due or uploads.unsent_marks()))
    await _until(lambda: not (cluster.is_connected and cluster.copies.awaits_others()))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.05)
