"""The HTTP routes, and who may use them."""

import asyncio
from typing import Any

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from ckptd.metrics import Metrics
from ckptd.server.access import Access, Locals, Role
from ckptd.server.hub_protocol import refusal

_PROBES = ("/healthz", "/readyz")
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}
_ONLY_DATA = "default-src 'none'; sandbox"  # a file from a checkpoint may hold HTML


def application(
    access: Access,
    local: Locals,
    metrics: Metrics,
    ready: asyncio.Event,
    more: list[web.RouteDef],
    *,
    is_loopback: bool,
) -> web.Application:
    async def require_local(request: web.Request, authorization: str) -> None:
        if is_loopback and local.is_foreign(host := request.headers.get("Host", "")):
            raise refusal(
                web.HTTPForbidden,
                "This daemon has no token, so it answers only to its own names, such as localhost. "
                f"If {host} is a proxy or an alias for it, start it with --external-url.",
            )
        ends = request.get_extra_info("peername"), request.get_extra_info("sockname")
        if not all(ends):  # the client has gone
            raise web.HTTPForbidden
        if why := await local.objection(Role.READER, authorization, ends[0][:2], ends[1][:2]):
            raise refusal(web.HTTPForbidden, why)

    @web.middleware
    async def guard(request: web.Request, handler: Any) -> Any:
        authorization = request.headers.get("Authorization", "")
        if request.path not in _PROBES:
            if access.tls and access.tls.is_mutual and not request.get_extra_info("peercert"):
                raise web.HTTPForbidden(text="This needs a client certificate.\n")
            if access.role(authorization) is Role.NOBODY:
                raise web.HTTPUnauthorized(
                    text="The token is missing or wrong. In a browser, it is the password.\n",
                    headers={"WWW-Authenticate": 'Basic realm="ckptd"'},
                )
            if request.path != "/metrics":
                await require_local(request, authorization)
        return await handler(request)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Content-Security-Policy", _ONLY_DATA)

    async def scrape(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        snapshot = metrics.snapshot()
        if request.headers.get("User-Agent", "").startswith("Prometheus"):
            metrics.note_scrape()
        body = await asyncio.to_thread(encode, snapshot)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        if ready.is_set():
            return web.Response(text="ok\n")
        return web.Response(text="starting\n", status=503)

    app = web.Application(middlewares=[guard], client_max_size=1 << 20)
    app.on_response_prepare.append(add_headers)
    own = [web.get("/metrics", scrape), web.get("/healthz", healthz), web.get("/readyz", readyz)]
    app.add_routes([*own, *more])
    return app
