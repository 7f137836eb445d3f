"""A connection that is taken from the event loop, so that threads can send a mirror's bytes on it.

The loop would copy each byte twice more, and encrypt for every reader on its one core.
"""

import asyncio
import contextlib
import os
import select
import socket
from collections.abc import Callable
from functools import partial

from ckptd.server.calls import STALL_SECONDS
from ckptd.server.reads import Range
from ckptd.store.reading import Mirror, Rotten

_ENCRYPTED_BYTES = 256 << 10  # at a time, so that the copies of them stay in the CPU's cache


class Sender:
    """Sends a mirror's bytes on a socket that it owns. One thread at a time may call `send`."""

    def __init__(self, transport: asyncio.Transport) -> None:
        """Take the socket and its TLS session from the transport.

        The loop lets go of the session on its next turn. Only then may `send` be called.
        """
        self._socket: socket.socket = transport.get_extra_info("socket").dup()
        self._tls = transport.get_extra_info("ssl_object")
        transport.abort()  # the copy of the socket keeps the connection open

    def send(self, mirror: Mirror, stretch: Range) -> None:
        file, start, size_bytes = stretch
        end = start + size_bytes
        if self._tls is None:
            while start < end:
                arguments = self._socket.fileno(), mirror.descriptor(file), start, end - start
                if not (sent := self._when_writable(partial(os.sendfile, *arguments))):
                    raise Rotten("a file has been cut short")
                start += sent
            return
        for at in range(start, end, _ENCRYPTED_BYTES):
            self._tls.write(mirror.read_unchecked(file, at, min(_ENCRYPTED_BYTES, end - at)))
            records = memoryview(self._tls.outgoing.read())
            while records:
                records = records[self._when_writable(partial(self._socket.send, records)) :]

    def _when_writable(self, write: Callable[[], int]) -> int:
        while True:
            with contextlib.suppress(BlockingIOError):
                return write()
            writable = select.poll()
            writable.register(self._socket, select.POLLOUT)
            if not writable.poll(1000 * STALL_SECONDS):
                raise TimeoutError

    def interrupt(self) -> None:
        """End a `send` that may be under way. The socket is closed once that has let go of it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
