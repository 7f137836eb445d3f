"""Waking whoever waits for something that happens again and again."""

import asyncio
import contextlib
import time


class Broadcast:
    """Take `next` before looking at the state, and no change after the look is missed."""

    def __init__(self) -> None:
        self.next = asyncio.Event()
        self.fired_at = 0.0

    def fire(self) -> None:
        self.fired_at = time.monotonic()
        self.next.set()
        self.next = asyncio.Event()


async def until_set(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait for at most so long, and say whether the event is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
