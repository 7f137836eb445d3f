"""`ckptd.AsyncClient`: the calls of `Client`, for asyncio.

Hashing and copying are work for threads, so each call runs a `Client` of its own on one. Cancelling
the call closes that client, and returns once the thread has stopped touching files and models.
The thread is given the caller's CUDA device and streams, which are otherwise each thread's own.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ckptd.client.client import Client
from ckptd.client.connection import Closed
from ckptd.types.report import Report

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _on_a_thread(
    method: Callable[Concatenate[Client, _P], _T],
) -> Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, _T]]:
    async def finish(self: AsyncClient, work: Callable[[Client], _T], cuda: _Cuda | None) -> _T:
        with self._own_client() as (client, run):
            if cuda:
                await run(cuda.adopt)
            result: _T = await run(partial(work, client))
            return result

    @wraps(method)
    def call(
        self: AsyncClient, /, *arguments: _P.args, **options: _P.kwargs
    ) -> Coroutine[Any, Any, _T]:
        # A task starts later, when the caller may have left its `with torch.cuda.stream(...)`.
        cuda = _Cuda.current() if method in (Client.load, Client.load_into) else None
        return finish(self, lambda client: method(client, *arguments, **options), cuda)

    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(call)
    return call


class _Cuda(NamedTuple):
    """A thread's current CUDA device, and its streams that are not their device's default.

    Selecting a device or one of its streams makes a context there, so only these are selected.
    """

    device: int
    streams: list[Any]

    @classmethod
    def current(cls) -> _Cuda | None:
        cuda = sys.modules.get("torch.cuda")
        if cuda is None or not cuda.is_initialized():
            return None
        streams = map(cuda.current_stream, range(cuda.device_count()))
        chosen = [stream for stream in streams if stream != cuda.default_stream(stream.device)]
        return cls(cuda.current_device(), chosen)

    def adopt(self) -> None:
        cuda = sys.modules["torch.cuda"]
        for stream in self.streams:
            cuda.set_stream(stream)  # which selects its device too
        if cuda.current_device() != self.device:
            cuda.set_device(self.device)


class AsyncClient:
    """The calls of `Client`, with its arguments, for asyncio."""

    def __init__(self, server: str | None = None, **options: Any) -> None:
        self._latest = Client(server, **options)  # it knows which daemon answered last
        self._clients: set[Client] = set()
        self._closed = False

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        for client in list(self._clients):
            client.close()

    @contextlib.contextmanager
    def _own_client(self) -> Iterator[tuple[Client, Callable[[Callable[[], Any]], Awaitable[Any]]]]:
        """Yield a new client, and a function that runs work for it on a thread of its own."""

        async def run(function: Callable[[], Any]) -> Any:
            work = asyncio.get_running_loop().run_in_executor(thread, function)
            try:
                return await asyncio.shield(work)
            except asyncio.CancelledError:
                client.close()
                await asyncio.gather(work, return_exceptions=True)
                raise

        if self._closed:
            raise Closed
        thread = ThreadPoolExecutor(1, "ckptd-client")
        self._clients.add(client := self._latest._clone())
        try:
            yield client, run
        finally:
            self._clients.discard(client)
            self._latest = client
            client.close()
            thread.shutdown(wait=False)

    ls = _on_a_thread(Client.ls)
    wait = _on_a_thread(Client.wait)
    fetch = _on_a_thread(Client.fetch)
    load = _on_a_thread(Client.load)
    load_into = _on_a_thread(Client.load_into)
    history = _on_a_thread(Client.history)
    nodes = _on_a_thread(Client.nodes)
    tag = _on_a_thread(Client.tag)
    reject = _on_a_thread(Client.reject)
    accept = _on_a_thread(Client.accept)
    score = _on_a_thread(Client.score)
    forget = _on_a_thread(Client.forget)
    runs = _on_a_thread(Client.runs)
    log = _on_a_thread(Client.log)
    scrub = _on_a_thread(Client.scrub)

    async def watch(self, ref: str) -> AsyncIterator[Report]:
        with self._own_client() as (client, run):
            reports = client.watch(ref)
            while report := await run(partial(next, reports, None)):
                yield report
