"""Opening the gRPC and HTTP ports."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import socket
from collections.abc import AsyncIterator
from typing import NamedTuple

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client.exposition import choose_encoder

from ckptd.server.metrics import Metrics
from ckptd.server.service import Service
from ckptd.types.errors import CkptdError, reason
from ckptd.v1 import ckptd_pb2, ckptd_pb2_grpc

_SERVICE = ckptd_pb2.DESCRIPTOR.services_by_name["Checkpoints"].full_name
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two daemons would silently share the port
    ("grpc.keepalive_time_ms", 60_000),  # to notice clients that have vanished
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # and let them do the same
]


class Address(NamedTuple):
    flag: str
    host: str
    port: int

    @classmethod
    def parse(cls, flag: str, text: str, *, insecure: bool) -> Address:
        host, colon, port = text.rpartition(":")
        if not (colon and port.isascii() and port.isdecimal() and int(port) < 1 << 16):
            raise CkptdError(f"{flag} takes HOST:PORT, such as 127.0.0.1:7420, not '{text}'.")
        try:
            found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise CkptdError(f"Cannot listen on {text} ({flag}): {reason(error)}.") from None
        ip = str(min(found)[4][0])  # IPv4 if there is a choice
        if not (insecure or ipaddress.ip_address(ip).is_loopback):
            raise CkptdError(
                f"{flag} {text} would be open to other hosts, with no encryption and no login. "
                "Add --insecure if the network is private."
            )
        return cls(flag, ip, int(port))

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
async def grpc_server(address: Address, service: Service) -> AsyncIterator[str]:
    """Yields the address, with the port that the system chose if it was 0."""
    address.bind().close()  # grpc would not say why a port cannot be had
    server = grpc.aio.server(options=_GRPC_OPTIONS)
    ckptd_pb2_grpc.add_CheckpointsServicer_to_server(service, server)
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    await status.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise address.refusal("it is in use") from None
    await server.start()
    try:
        yield str(address._replace(port=port))
    finally:
        await server.stop(0)


@contextlib.asynccontextmanager
async def http_server(
    address: Address, metrics: Metrics, ready: asyncio.Event
) -> AsyncIterator[str]:
    async def scrape(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = await asyncio.to_thread(encode, metrics.snapshot())
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        return (
            web.Response(text="ok\n")
            if ready.is_set()
            else web.Response(text="starting\n", status=503)
        )

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", scrape), web.get("/healthz", healthz), web.get("/readyz", readyz)]
    )
    with address.bind() as listener:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield str(address._replace(port=listener.getsockname()[1]))
        finally:
            await runner.cleanup()
