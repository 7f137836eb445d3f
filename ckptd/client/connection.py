"""The channel to a daemon, and its failures as ckptd's own errors."""

import contextlib
from collections.abc import Iterator

import grpc

from ckptd.types.errors import AmbiguousRef, CkptdError, NoMatch, Timeout, Unavailable
from ckptd.v1 import ckptd_pb2_grpc

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # or even loopback would go through $http_proxy
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit an old one's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.keepalive_time_ms", 20_000),  # to notice a daemon whose host has vanished
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_ERRORS = {
    grpc.StatusCode.NOT_FOUND: NoMatch,
    grpc.StatusCode.INVALID_ARGUMENT: AmbiguousRef,
    grpc.StatusCode.FAILED_PRECONDITION: CkptdError,
}


class Connection:
    def __init__(self, server: str) -> None:
        host, _, port = server.rpartition(":")
        if (
            not host
            or "/" in host
            or not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16)
            or not server.isprintable()
        ):
            raise CkptdError(f"A server is HOST:PORT, such as 127.0.0.1:7420, not '{server}'.")
        self.server = server
        self.closed = False
        self._channel: grpc.Channel | None = None

    def close(self) -> None:
        self.closed = True
        if self._channel:
            self._channel.close()

    @contextlib.contextmanager
    def calling(self) -> Iterator[ckptd_pb2_grpc.CheckpointsStub]:
        if self.closed:
            raise CkptdError("The client has been closed.")
        channel = self._channel = self._channel or grpc.insecure_channel(self.server, _OPTIONS)
        try:
            yield ckptd_pb2_grpc.CheckpointsStub(channel)
        except grpc.RpcError as failure:
            error = self._translate(failure.code(), failure.details() or "")
            if isinstance(error, Unavailable) and self._channel is channel:
                self._channel = None  # it would fail the next call too, without trying to connect
            raise error from None

    def _translate(self, code: grpc.StatusCode, details: str) -> CkptdError:
        if code in _ERRORS:
            return _ERRORS[code](details)
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return Timeout(f"ckptd at {self.server} gave no answer in time.")
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Unavailable(
                f"Cannot reach ckptd at {self.server}: check that `ckptd serve` is running "
                "and that this is its gRPC address."
            )
        return CkptdError(f"The call to {self.server} failed with {code.name}: {details}")
