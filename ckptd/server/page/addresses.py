"""The addresses at which others reach this daemon."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass

from aiohttp import web

_EVERYWHERE = ("0.0.0.0", "[::]")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Prefix")


@dataclass(frozen=True)
class Addresses:
    """The daemon's own addresses, and the files that a client needs to connect.

    `files` are the daemon's certificates and tokens, by the names of their settings.
    """

    grpc: str
    http: str
    advertised: str | None
    external_url: str | None
    files: Mapping[str, str]

    @property
    def page_url(self) -> str:
        scheme = "https" if "tls_cert" in self.files else "http"
        return (self.external_url or f"{scheme}://{_named(self.http)}").rstrip("/") + "/"

    def server(self, request: web.Request) -> str:
        """Return the gRPC address to put in the commands that this request is shown.

        It has the host name that the browser used, if it can, since the certificate has that name
        too.
        """
        host, _, port = self.grpc.rpartition(":")
        asked, _, asked_port = request.host.rpartition(":")
        own, _, own_port = self.http.rpartition(":")
        is_direct = asked_port == own_port and not any(h in request.headers for h in _PROXY_HEADERS)
        if is_direct and own == host and not self.advertised:
            return f"{asked}:{port}"
        return self.advertised or _named(self.grpc)


def _named(address: str) -> str:
    host, _, port = address.rpartition(":")
    return f"{socket.gethostname()}:{port}" if host in _EVERYWHERE else address
