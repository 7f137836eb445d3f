"""What the daemon finishes before it exits.

An incomplete save is `invalid` after a third of the grace time without a change, unless its writer
is known to have it open.
"""

import asyncio
import contextlib
import logging
import time

from ckptd.daemon.wiring import Parts
from ckptd.system.waiting import poll_until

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
            await parts.ledger.others.leave()


async def _drain(parts: Parts, grace_seconds: float) -> None:
    tracker, reads, started = parts.tracker, parts.reads, time.monotonic()
    if parts.webhook:
        parts.webhook.hurry()
    parts.judge.hurry(grace_seconds)
    watchers = parts.judge.watchers.values()
    await asyncio.gather(*(watcher.look_everywhere() for watcher in watchers))

    def has_no_saves() -> bool:
        """Whether no new or changed save is due. An open one is awaited while it keeps changing."""
        horizon = time.monotonic() - grace_seconds / 3
        return not any(
            p.busy or p.quiet_since > horizon or tracker.due_at(p) < time.monotonic() + 1
            for p in tracker.awake()
            if not (p.is_preexisting or p.attempts)
        )

    await poll_until(has_no_saves)
    await asyncio.gather(*(watcher.take_late_files() for watcher in watchers))
    await poll_until(has_no_saves)
    await parts.ledger.others.flush()
    await poll_until(lambda: not (parts.assembler and parts.assembler.is_awaited()))
    await parts.ledger.others.hand_over()
    await poll_until(lambda: not (parts.webhook and parts.webhook.due))
    await poll_until(lambda: not parts.metrics.owes_a_scrape)
    if parts.service.watches and parts.ledger.published.fired_at > started - _LINGER_SECONDS:
        reads.note_use()
        await poll_until(
            lambda: not reads.transfers and time.monotonic() > reads.last_used_at + _LINGER_SECONDS
        )
    await poll_until(lambda: not reads.transfers)
