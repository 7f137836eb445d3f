"""Posting each bad save and each recovery to a URL, at least once and in order.

A post is on disk before its verdict is, so a crash can repeat one but cannot lose one. The URL
is a secret, as Slack's are, and appears in no log.
"""

import asyncio
import contextlib
import html
import ipaddress
import json
import logging
import time
from collections import deque
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from blake3 import blake3

from ckptd.judge import messages
from ckptd.metrics import Metrics
from ckptd.store.disk import Disk, read_all
from ckptd.store.record import Record
from ckptd.system.waiting import Backoff, until_set
from ckptd.types import links
from ckptd.types.errors import CkptdError
from ckptd.types.report import ALARMS
from ckptd.types.text import printable

_FOLDER = "outbox"
_MOST_DUE = 1000
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 60
_POST_SECONDS = 15
_REFUSALS, _MOST_REFUSED = (400, 413, 422), 5  # answers that blame the post itself

log = logging.getLogger(__name__)


def require_url(url: str) -> None:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    raise CkptdError("--webhook takes a URL that starts with http:// or https://.")


def _decode(data: bytes) -> dict[str, Any]:
    post = dict(json.loads(data))
    if not (type(post.get("id")) is str and type(post.get("time")) is float):
        raise ValueError("it lacks an id or a time")
    return post


def new_post(identity: str, event: str, text: str, url: str | None) -> dict[str, Any]:
    """The fields that every post has."""
    words = f"ckptd: {printable(text)} {url or ''}".rstrip()
    escaped = html.escape(words, quote=False)  # as Slack asks
    return {"id": identity, "event": event, "time": time.time(), "text": escaped, "url": url}


class Poster:
    """Owns the posts that are due, and delivers them in order. Event loop only."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.failure: str | None = None  # why the last try failed
        self.due: deque[dict[str, Any]] = deque()
        self._added, self._hurry = asyncio.Event(), asyncio.Event()

    def send(self, post: dict[str, Any]) -> None:
        if all(other["id"] != post["id"] for other in self.due):
            self.due.append(post)
        if len(self.due) > _MOST_DUE:  # the first may be on its way
            log.error("Dropping a webhook post, since %d are due.", _MOST_DUE)
            self._forget(self.due[1])
        self._added.set()

    def _forget(self, post: dict[str, Any]) -> None:
        self.due.remove(post)

    def _failed(self, why: str, pause_seconds: float | None) -> None:
        """Tell of a failure. There is no pause if the post is dropped."""
        raise NotImplementedError

    def hurry(self) -> None:
        """Try again each second from now on, since the process is stopping."""
        self._hurry.set()

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=_POST_SECONDS)
        use_proxy = not _is_loopback(urlsplit(self._url).hostname or "")
        async with aiohttp.ClientSession(timeout=timeout, trust_env=use_proxy) as session:
            while True:
                self._added.clear()
                while self.due:
                    await self._deliver(session, self.due[0])
                    self._forget(self.due[0])
                await self._added.wait()

    async def _deliver(self, session: aiohttp.ClientSession, post: dict[str, Any]) -> None:
        backoff, refused = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS), 0
        while True:
            try:
                async with session.post(self._url, json=post, allow_redirects=False) as response:
                    if response.status < 300:
                        self.failure = None
                        return
                    why = f"it answered {response.status}"
                    refused += response.status in _REFUSALS
            except (aiohttp.ClientError, OSError, ValueError) as error:
                why = type(error).__name__  # its text would have the URL
            self.failure = why
            if refused == _MOST_REFUSED:
                self._failed(why, None)
                return
            self._failed(why, backoff.failed())
            if await until_set(self._hurry, backoff.seconds):
                await asyncio.sleep(1)


class Webhook(Poster):
    """A daemon's posts, which are in the store's outbox too."""

    def __init__(self, url: str, disk: Disk, metrics: Metrics) -> None:
        super().__init__(url)
        self._disk = disk
        self._metrics = metrics
        self._page_url = ""
        stored, _ = read_all(disk.path, _FOLDER, _decode)
        self.due.extend(sorted(stored, key=lambda post: post["time"]))
        metrics.webhook_backlog.set_function(lambda: len(self.due))

    def link_to(self, page_url: str) -> None:
        """Set the page's address for the links in posts. It is known once its port is open."""
        self._page_url = page_url

    async def prepare(self, record: Record) -> dict[str, Any]:
        """Make the post for a verdict, and store it in the outbox."""
        report = record.report
        is_bad = report.status in ALARMS
        text = (
            messages.describe(report)
            if is_bad
            else f"{report.name} is valid. Saves are good again."
        )
        identity = repr((record.name, record.save, record.stamp, report.status))
        url = self._page_url + links.to_save(record.name, record.save)
        event = "bad_save" if is_bad else "recovered"
        post = new_post(blake3(identity.encode()).hexdigest(16), event, text, url)
        return await self._keep(post | {"report": report.to_dict()})

    async def tell(self, event: str, identity: str, text: str, link: str = "", **more: str) -> None:
        """Post news that is about no one save. `link` is relative to the page."""
        identity = blake3(repr((event, identity)).encode()).hexdigest(16)
        self.send(await self._keep(new_post(identity, event, text, self._page_url + link) | more))

    async def _keep(self, post: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(OSError):  # a full store must not silence it
            await asyncio.to_thread(self._disk.put, _FOLDER, post["id"], json.dumps(post).encode())
        return post

    def _forget(self, post: dict[str, Any]) -> None:
        super()._forget(post)
        with contextlib.suppress(OSError):
            self._disk.delete(_FOLDER, post["id"])

    def _failed(self, why: str, pause_seconds: float | None) -> None:
        self._metrics.webhook_failures.inc()
        if pause_seconds is None:
            log.error("Dropping a post that the webhook keeps refusing (%s).", why)
        else:
            log.warning("The webhook failed (%s). Trying again in %g s.", why, pause_seconds)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
