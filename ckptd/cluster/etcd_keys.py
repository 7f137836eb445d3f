"""Reading and writing single keys in etcd, for a command that has no event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import aiohttp

from ckptd.cluster.etcd import Entry, Etcd, EtcdError, EtcdSettings, Span
from ckptd.types.errors import Unavailable

_T = TypeVar("_T")


class EtcdKeys:
    """Each method blocks, and raises `Unavailable` if no endpoint will do what it asks."""

    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings

    def get(self, key: str) -> Entry | None:
        return next(iter(self.within(Span(key, f"{key}\0"))), None)

    def within(self, span: Span) -> list[Entry]:
        return self._ask(lambda etcd: etcd.everything(span))[0]

    def put(self, key: str, value: bytes | None, *, unchanged_since: int | None = None) -> bool:
        """Set a key for good, or delete it. Returns False if it has changed since that revision.

        A key that does not exist is at revision 0.
        """
        changes = {key: value}
        return bool(self._ask(lambda etcd: etcd.write(changes, unchanged_since=unchanged_since)))

    def _ask(self, call: Callable[[Etcd], Awaitable[_T]]) -> _T:
        async def each_in_turn() -> _T:
            async with aiohttp.ClientSession() as http:
                for url in self._settings.urls:
                    try:
                        await (etcd := Etcd(self._settings, url, http)).log_in()
                        return await call(etcd)
                    except EtcdError as error:
                        why = f"Cannot use etcd at {url}: {error}."
            raise Unavailable(why)

        return asyncio.run(each_in_turn())
