"""Opening the gRPC and HTTP ports."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ckptd.metrics import Metrics
from ckptd.server import calls
from ckptd.server.access import Access, Gate, Locals
from ckptd.types.errors import CkptdError, reason
from ckptd.v1 import ckptd_pb2, fleet_pb2, history_pb2, scores_pb2

_PROTOS = ckptd_pb2.DESCRIPTOR, fleet_pb2.DESCRIPTOR, history_pb2.DESCRIPTOR, scores_pb2.DESCRIPTOR
_SERVICES = {s.full_name: s for proto in _PROTOS for s in proto.services_by_name.values()}
_MOST_CALLS = 4096
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two daemons would silently share the port
    ("grpc.keepalive_time_ms", 60_000),  # to notice clients that have vanished
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # and let them do the same
    ("grpc.max_concurrent_streams", 256),  # on one connection
    ("grpc.max_receive_message_length", 4 << 20),
]


class Address(NamedTuple):
    """Where to listen, with the flag that said so."""

    flag: str
    host: str
    port: int

    @classmethod
    def parse(cls, flag: str, text: str, *, may_be_public: bool) -> Address:
        host, colon, port = text.rpartition(":")
        if not (colon and port.isascii() and port.isdecimal() and int(port) < 1 << 16):
            raise CkptdError(f"{flag} takes HOST:PORT, such as 127.0.0.1:7420, not '{text}'.")
        try:
            found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise CkptdError(f"Cannot listen on {text} ({flag}): {reason(error)}.") from None
        ip = str(min(found)[4][0])  # IPv4 if there is a choice
        address = cls(flag, ip, int(port))
        if not (may_be_public or address.is_loopback):
            raise CkptdError(
                f"{flag} {text} is open to other hosts, so it needs --tls-cert, --tls-key and "
                "--token-file. Or add --insecure if the network is private."
            )
        return address

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise self.refusal(os.strerror(error.errno or 0)) from None

    def refusal(self, why: str) -> CkptdError:
        return CkptdError(
            f"Cannot listen on {self} ({why}), so choose another address with {self.flag}."
        )


@contextlib.asynccontextmanager
async def grpc_server(
    address: Address, access: Access, local: Locals, metrics: Metrics, servicers: Sequence[object]
) -> AsyncIterator[str]:
    """Serve gRPC. Yields the address, with the port that the system chose if it was 0."""
    address.bind().close()  # grpc would not say why a port cannot be had
    gate = Gate(access, local)
    server = grpc.aio.server(
        interceptors=[gate], options=_GRPC_OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS
    )
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    for name, service in _SERVICES.items():
        server.add_generic_rpc_handlers([calls.handlers(service, servicers, metrics)])
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        if access.tls:
            port = server.add_secure_port(str(address), access.tls.for_grpc())
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise address.refusal("it is in use") from None
    gate.server = address.host, port
    await server.start()
    try:
        yield str(address._replace(port=port))
    finally:
        await server.stop(0)


@contextlib.asynccontextmanager
async def http_server(address: Address, access: Access, app: web.Application) -> AsyncIterator[str]:
    with address.bind() as listener:
        runner = web.AppRunner(
            app,
            access_log=None,
            shutdown_timeout=0.2,
            handler_cancellation=True,
            keepalive_timeout=75,
        )
        await runner.setup()
        try:
            await web.SockSite(
                runner, listener, ssl_context=access.tls.for_http() if access.tls else None
            ).start()
            yield str(address._replace(port=listener.getsockname()[1]))
        finally:
            await runner.cleanup()
