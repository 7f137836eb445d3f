"""One request to a daemon's HTTP port, with its answer read in few and large system calls.

An ordinary socket returns to Python for each packet, and with TLS it makes two system calls for
each record of 16 KiB. Each time, the threads of a transfer also queue for the interpreter's lock.
"""

import contextlib
import http.client
import io
import socket
import ssl
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from ckptd.v1 import wire

_CONNECT_SECONDS, _STALL_SECONDS = 1, 10
_LONG_READ_BYTES = 256 << 10  # more than http.client ever reads ahead


@contextlib.contextmanager
def post(
    host: str, port: int, tls: ssl.SSLContext | None, body: bytes, headers: Mapping[str, str]
) -> Iterator[http.client.HTTPResponse]:
    """Send a bulk read, and yield the response.

    Any failure, also while the answer is read, is an `OSError`.
    """
    with socket.create_connection((host, port), _CONNECT_SECONDS) as opened:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened.settimeout(None)  # Python's own timeout would undo MSG_WAITALL
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            opened.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _STALL_SECONDS, 0))
        stream: Any = _Encrypted(opened, tls, host) if tls else _Plain(opened)
        connection = http.client.HTTPConnection(host, port)
        connection.sock = stream
        try:
            connection.request("POST", wire.BULK_ROUTE, body, headers)
            with http.client.HTTPResponse(stream) as response:
                response.begin()
                yield response
        except http.client.HTTPException as error:
            raise ConnectionError from error


class _Plain(io.RawIOBase):
    """Wraps a socket in as much of the socket interface as http.client uses."""

    def __init__(self, opened: socket.socket) -> None:
        self._socket = opened

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, io.DEFAULT_BUFFER_SIZE)

    def readable(self) -> bool:
        return True

    def readinto(self, view: Any) -> int:
        is_long = len(view) >= _LONG_READ_BYTES
        return self._socket.recv_into(view, 0, socket.MSG_WAITALL if is_long else 0)


class _Encrypted(_Plain):
    """Adds TLS, which it drives through buffers so that the socket's reads stay large."""

    def __init__(self, opened: socket.socket, context: ssl.SSLContext, host: str) -> None:
        super().__init__(opened)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._received = memoryview(bytearray(_LONG_READ_BYTES))
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return self._tls.do_handshake()
            self._exchange()

    def sendall(self, data: bytes) -> None:
        self._tls.write(data)
        self._socket.sendall(self._outgoing.read())

    def readinto(self, view: Any) -> int:
        read: Any = self._tls.read
        at, size_bytes = 0, len(view)
        while True:
            try:
                while at < size_bytes and (count := read(size_bytes, view[at:])):
                    at += count
                return at
            except ssl.SSLWantReadError:
                if at:
                    return at
            self._exchange()

    def _exchange(self) -> None:
        """Send what TLS has to say, and wait for more from the daemon."""
        if self._outgoing.pending:
            self._socket.sendall(self._outgoing.read())
        if not (count := self._socket.recv_into(self._received)):
            raise ConnectionError
        self._incoming.write(self._received[:count])
