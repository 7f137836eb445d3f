"""A job's own posts to the webhook. It has no daemon when it is refused, nor after its end."""

import asyncio
import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Callable
from typing import Any

from ckptd.job.plan import Plan
from ckptd.judge.webhook import Poster, new_post
from ckptd.store import attempts
from ckptd.store.attempts import Attempt
from ckptd.system import users
from ckptd.system.waiting import poll_until
from ckptd.types.text import plural

_LAST_SECONDS = 10  # for which a job that has ended waits for the webhook, unless --grace is less


class Posts(Poster):
    """Delivers on a thread of its own, so that only `close` takes any of the main thread's time."""

    def __init__(self, url: str, plan: Plan, note: Callable[[str], None]) -> None:
        super().__init__(url)
        self._plan, self._note = plan, note
        self._posted = attempts.folder_of(plan.store, plan.directory) / "posted"
        self._loop = asyncio.new_event_loop()
        self._running = self._loop.create_task(self.run())
        self._thread = threading.Thread(target=self._keep_posting, name="posts", daemon=True)
        self._thread.start()

    def _keep_posting(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._running)

    def tell(
        self, event: str, text: str, attempt: Attempt | None, status: int | None, page: str | None
    ) -> None:
        plan, host = self._plan, socket.gethostname()
        words = f"Job {plan.job} in {plan.directory} on {host}: {text}"
        is_served = event not in ("refusal", "end")
        post = new_post(uuid.uuid4().hex, event, words, page if is_served else None)
        post |= {"job": plan.job, "user": users.name_of(os.geteuid()), "host": host}
        post |= {"directory": plan.directory, "attempt": attempt and attempt.number}
        self._loop.call_soon_threadsafe(self._send_once, post | {"status": status})

    def _send_once(self, post: dict[str, Any]) -> None:
        """Of the nodes that share an attempt, the first to have the same news posts it."""
        if post["attempt"]:
            news = f"{post['attempt']}-{post['event']}-{'bad' if post['status'] else 'good'}"
            with contextlib.suppress(OSError):  # a full store must not silence it
                self._posted.mkdir(exist_ok=True)
                try:
                    (self._posted / news).touch(exist_ok=False)
                except FileExistsError:
                    return
        self.send(post)

    def _failed(self, why: str, pause_seconds: float | None) -> None:
        if pause_seconds is None:
            self._note(f"Dropping a post that the webhook keeps refusing ({why}).")

    def close(self) -> None:
        """Give the last posts some time, and say if any is lost."""
        seconds = max(1, min(_LAST_SECONDS, self._plan.grace_seconds))
        asyncio.run_coroutine_threadsafe(self._finish(seconds), self._loop)
        self._thread.join(seconds + 1)
        if not self._thread.is_alive():
            self._loop.close()
        if self.due or self._thread.is_alive():
            why = self.failure or "it does not answer"
            self._note(f"The webhook has not taken {plural(len(self.due) or 1, 'post')} ({why}).")

    async def _finish(self, seconds: float) -> None:
        self.hurry()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await poll_until(lambda: not self.due)
        self._running.cancel()
