"""Ways to wait on the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any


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


class SingleFlight:
    """Callers with the same key share one task, which goes on if they leave. Event loop only."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def run(self, key: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if key not in self._tasks:
            self._tasks[key] = task = asyncio.create_task(work())
            # Taking the exception keeps asyncio from logging one that no caller stayed for.
            task.add_done_callback(lambda _: self._tasks.pop(key).cancelled() or task.exception())
        await asyncio.shield(self._tasks[key])
