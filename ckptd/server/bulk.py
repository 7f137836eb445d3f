"""`Read` over the HTTP port. gRPC in Python costs several copies of every byte."""

import asyncio
import contextlib
import os
import socket
import struct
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
_ENCRYPTED_BYTES = 256 << 10  # at a time, so that the copies of them stay in the CPU's cache


class Sender:
    """A connection that is taken from the event loop, so that threads can send a mirror on it.

    The loop would copy each byte twice more, and encrypt for every reader on its one core. One
    thread at a time may call `send`.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        """Take the socket and its TLS session from the transport.

        The loop lets go of the session on its next turn. Only then may `send` be called.
        """
        self._socket: socket.socket = transport.get_extra_info("socket").dup()
        self._tls = transport.get_extra_info("ssl_object")
        transport.abort()  # the copy of the socket keeps the connection open
        # With the kernel's own timeout, a send returns to Python only when it is done or stalled.
        self._socket.setblocking(True)
        self._socket.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", STALL_SECONDS, 0)
        )
        # That one starts again with each call, so a stall could last several times as long.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)

    def send(self, mirror: Mirror, stretch: list[Range]) -> None:
        for file, start, size_bytes in stretch:
            self._send_range(mirror, file, start, start + size_bytes)

    def _send_range(self, mirror: Mirror, file: int, start: int, end: int) -> None:
        if self._tls is None:
            while start < end:
                arguments = self._socket.fileno(), mirror.descriptor(file), start, end - start
                if not (sent := os.sendfile(*arguments)):
                    raise Rotten("a file has been cut short")
                start += sent
            return
        for at in range(start, end, _ENCRYPTED_BYTES):
            self._tls.write(mirror.read_unchecked(file, at, min(_ENCRYPTED_BYTES, end - at)))
            self._socket.sendall(self._tls.outgoing.read())

    def interrupt(self) -> None:
        """End a `send` that may be under way. The socket is closed once that has let go of it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class Bulk:
    """The route for bulk reads, with the threads that send their bodies."""

    def __init__(self, reads: MirrorReads, metrics: Metrics) -> None:
        self._reads, self._metrics = reads, metrics
        self._threads = ThreadPoolExecutor(MOST_TRANSFERS, "ckptd-bulk")  # a cold disk blocks them
        self._sending: set[asyncio.Task[None]] = set()

    def routes(self) -> list[web.RouteDef]:
        return [web.post(wire.BULK_ROUTE, self._answer)]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        is_copying.set(COPYING in request.headers)
        with contextlib.ExitStack() as counted:
            try:
                asked = pb.ReadRequest.FromString(await request.read())
                if not asked.unchecked:
                    raise CkptdError("Only unchecked reads come this way.")
                counted.enter_context(self._reads.transfer())
                mirror = await self._reads.open(asked.version)
                require_within(asked.ranges, mirror.files)
            except (DecodeError, CkptdError) as error:
                raise web.HTTPConflict(text=f"{error}\n") from None
            response = web.StreamResponse(headers={"Connection": "close"})
            response.content_length = sum(wanted.size_bytes for wanted in asked.ranges)
            await response.prepare(request)
            await response.write(b"")  # the headers go out now
            if (transport := request.transport) and not transport.is_closing():
                body = self._send(Sender(transport), mirror, asked, counted.pop_all())
                self._sending.add(task := asyncio.create_task(body))
                task.add_done_callback(self._sending.discard)
        return response

    async def _send(
        self, sender: Sender, mirror: Mirror, asked: pb.ReadRequest, counted: contextlib.ExitStack
    ) -> None:
        """Send the body. It runs as a task of its own, since aiohttp sees a lost connection."""
        loop = asyncio.get_running_loop()
        with counted:
            try:
                for stretch in _stretches(asked.ranges):
                    self._reads.lease(asked.version)
                    await loop.run_in_executor(self._threads, sender.send, mirror, stretch)
                    self._metrics.served(sum(size_bytes for _, _, size_bytes in stretch))
            except (OSError, Rotten):  # a short body tells the client
                pass
            except BaseException:
                sender.interrupt()
                raise
            sender.close()


def _stretches(ranges: Iterable[pb.Range]) -> Iterator[list[Range]]:
    """Cut and gather the ranges into stretches of one size, since each costs a change of thread."""
    stretch, room_bytes = list[Range](), _STRETCH_BYTES
    for file, at, left_bytes in wire.joined((r.file, r.offset, r.size_bytes) for r in ranges):
        while size_bytes := min(left_bytes, room_bytes):
            stretch.append((file, at, size_bytes))
            at, left_bytes = at + size_bytes, left_bytes - size_bytes
            if not (room_bytes := room_bytes - size_bytes):
                yield stretch
                stretch, room_bytes = [], _STRETCH_BYTES
    if stretch:
        yield stretch
