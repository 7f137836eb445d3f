"""`Read` over the HTTP port. gRPC in Python costs several copies of every byte."""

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
_READ_BYTES = 2 << 20  # with TLS, what one transfer holds
_ENCRYPTED_BYTES = 256 << 10  # at a time, so that asyncio's copies of them stay in the CPU's cache


class Bulk:
    """Owns the threads that read mirrors. Without TLS, each also sends, on a copy of the socket."""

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
        try:
            if request.secure:
                await self._send_encrypted(response, mirror, asked)
            else:
                await self._send_plain(transport, mirror, asked)
        except (OSError, Rotten):  # a short body tells the client
            transport.abort()
        return response

    async def _send_encrypted(
        self, response: web.StreamResponse, mirror: Mirror, asked: pb.ReadRequest
    ) -> None:
        for stretch in _stretches(asked.ranges, _READ_BYTES):
            self._reads.lease(asked.version)
            data = await asyncio.get_running_loop().run_in_executor(
                self._threads, mirror.read_unchecked, *stretch
            )
            async with asyncio.timeout(STALL_SECONDS):
                for at in range(0, len(data), _ENCRYPTED_BYTES):
                    await response.write(memoryview(data)[at : at + _ENCRYPTED_BYTES])
            self._metrics.served(len(data))

    async def _send_plain(
        self, transport: asyncio.Transport, mirror: Mirror, asked: pb.ReadRequest
    ) -> None:
        own = transport.get_extra_info("socket").dup()  # the thread may outlive the request
        try:
            for stretch in _stretches(asked.ranges, _STRETCH_BYTES):
                self._reads.lease(asked.version)
                await asyncio.get_running_loop().run_in_executor(
                    self._threads, _send_file, own, mirror, stretch
                )
                self._metrics.served(stretch[2])
        except BaseException:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
            raise
        own.close()


def _stretches(ranges: Iterable[pb.Range], most_bytes: int) -> Iterator[Range]:
    """Ranges that follow each other are sent as one."""
    runs: list[list[int]] = []
    for wanted in ranges:
        if runs and runs[-1][0] == wanted.file and runs[-1][2] == wanted.offset:
            runs[-1][2] += wanted.size_bytes
        else:
            runs.append([wanted.file, wanted.offset, wanted.offset + wanted.size_bytes])
    for file, start, end in runs:
        for at in range(start, end, most_bytes):
            yield file, at, min(most_bytes, end - at)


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
