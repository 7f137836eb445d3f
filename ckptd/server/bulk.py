"""`Read` over plain HTTP, with `sendfile`. gRPC in Python costs several copies of every byte."""

import asyncio
import contextlib
import os
import select
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from google.protobuf.message import DecodeError

from ckptd.metrics import Metrics
from ckptd.server.calls import STALL_SECONDS, is_copying
from ckptd.server.reads import MOST_TRANSFERS, MirrorReads, Range, require_within
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.errors import CkptdError
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import COPYING

_STRETCH_BYTES = 32 << 20  # the lease is renewed after each


class Bulk:
    """Owns the threads that send. Each writes to its own copy of a request's socket."""

    def __init__(self, reads: MirrorReads, metrics: Metrics) -> None:
        self._reads, self._metrics = reads, metrics
        self._threads = ThreadPoolExecutor(MOST_TRANSFERS, "ckptd-bulk")  # a cold disk blocks them

    def routes(self) -> list[web.RouteDef]:
        return [web.post(wire.BULK_ROUTE, self._answer)]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        is_copying.set(COPYING in request.headers)
        try:
            asked = pb.ReadRequest.FromString(await request.read())
            if not asked.unchecked:
                raise CkptdError("Only unchecked reads come this way.")
            with self._reads.transfer():
                mirror = await self._reads.open(asked.version)
                require_within(asked.ranges, mirror.files)
                return await self._send(request, mirror, asked)
        except (DecodeError, CkptdError) as error:
            raise web.HTTPConflict(text=f"{error}\n") from None

    async def _send(
        self, request: web.Request, mirror: Mirror, asked: pb.ReadRequest
    ) -> web.StreamResponse:
        response, transport = web.StreamResponse(), request.transport
        response.content_length = sum(wanted.size_bytes for wanted in asked.ranges)
        await response.prepare(request)
        await response.write(b"")  # the headers go out now
        assert transport
        own = transport.get_extra_info("socket").dup()  # the thread may outlive the request
        try:
            for stretch in _stretches(asked.ranges):
                self._reads.lease(asked.version)
                await asyncio.get_running_loop().run_in_executor(
                    self._threads, _send_file, own, mirror, stretch
                )
                self._metrics.served(stretch[2])
        except BaseException as error:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
            if not isinstance(error, OSError | Rotten):
                raise
        else:
            own.close()
        return response


def _stretches(ranges: Iterable[pb.Range]) -> Iterator[Range]:
    """Ranges that follow each other are sent as one."""
    runs: list[list[int]] = []
    for wanted in ranges:
        if runs and runs[-1][0] == wanted.file and runs[-1][2] == wanted.offset:
            runs[-1][2] += wanted.size_bytes
        else:
            runs.append([wanted.file, wanted.offset, wanted.offset + wanted.size_bytes])
    for file, start, end in runs:
        for at in range(start, end, _STRETCH_BYTES):
            yield file, at, min(_STRETCH_BYTES, end - at)


def _send_file(connection: socket.socket, mirror: Mirror, stretch: Range) -> None:
    file, at, left = stretch
    writable = select.poll()
    writable.register(connection, select.POLLOUT)
    while left:
        if not writable.poll(1000 * STALL_SECONDS):
            raise TimeoutError
        with contextlib.suppress(BlockingIOError):
            if not (sent := os.sendfile(connection.fileno(), mirror.descriptor(file), at, left)):
                raise Rotten("a file has been cut short")
            at, left = at + sent, left - sent
