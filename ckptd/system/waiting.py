"""Ways to wait on the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any


class Broadcast:
    """Wakes every task that waits for a change.

    Take `next` before looking at the state, and no change after the look is missed.
    """

    def __init__(self) -> None:
        self.next = asyncio.Event()
        self.fired_at = 0.0

    def fire(self) -> None:
        self.fired_at = time.monotonic()
        self.next.set()
        self.next = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """Wait for at most so long for a change to make the condition hold, and say if it does."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.next.wait()
        return bool(condition())


@dataclass
class Backoff:
    """The pause before the next try, which doubles at each failure."""

    first_seconds: float
    longest_seconds: float
    seconds: float = 0  # while the last try went well

    def failed(self) -> float:
        """Lengthen the pause, and return it."""
        self.seconds = min(2 * self.seconds or self.first_seconds, self.longest_seconds)
        return self.seconds

    def reset(self) -> None:
        self.seconds = 0


async def until_set(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait for at most so long, and say whether the event is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def poll_until(condition: Callable[[], object]) -> None:
    """Wait for a condition of whose changes no event tells."""
    while not condition():
        await asyncio.sleep(0.05)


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
