"""Who may connect, and what each token allows."""

from __future__ import annotations

import base64
import hmac
import ssl
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import grpc

from ckptd.system import secrets
from ckptd.types.errors import CkptdError


class Role(IntEnum):
    """Each may do all that the ones before it may."""

    NOBODY = 0
    READER = 1
    ADMIN = 2


@dataclass(frozen=True)
class Tls:
    """One certificate, in the forms that the two servers need."""

    grpc: grpc.ServerCredentials
    http: ssl.SSLContext
    is_mutual: bool

    @classmethod
    def load(cls, cert: str | None, key: str | None, client_ca: str | None) -> Tls | None:
        if not (cert or key or client_ca):
            return None
        if not (cert and key):
            raise CkptdError("TLS needs both --tls-cert and --tls-key.")
        pair = secrets.read(key, "key"), secrets.read(cert, "certificate")
        authority = secrets.read(client_ca, "CA") if client_ca else None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")
        except ssl.SSLError:
            raise CkptdError(
                f"{cert} and {key} are not a PEM certificate and its unencrypted key."
            ) from None
        if client_ca:
            try:
                context.load_verify_locations(client_ca)
            except ssl.SSLError:
                raise CkptdError(f"{client_ca} holds no PEM certificate.") from None
            context.verify_mode = ssl.CERT_OPTIONAL  # probes have none; other routes insist
        credentials = grpc.ssl_server_credentials([pair], authority, authority is not None)
        return cls(credentials, context, authority is not None)


@dataclass(frozen=True)
class Access:
    """The certificates and tokens that both ports use."""

    tls: Tls | None = None
    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token and self.token == self.admin_token:
            raise CkptdError("The admin token must differ from the token that readers have.")

    @property
    def is_fit_for_a_network(self) -> bool:
        return bool(self.tls and self.token)

    def role(self, authorization: str) -> Role:
        offered = _token_in(authorization)
        if self.admin_token and hmac.compare_digest(offered, self.admin_token.encode()):
            return Role.ADMIN
        if self.token is None:
            return Role.READER if self.admin_token else Role.ADMIN
        return Role.READER if hmac.compare_digest(offered, self.token.encode()) else Role.NOBODY


def _token_in(authorization: str) -> bytes:
    """A browser cannot send a bearer token, so the password of a basic login counts too."""
    scheme, _, value = authorization.strip().partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
        return value.strip().encode() if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""


class Gate(grpc.aio.ServerInterceptor):
    """Refuses a gRPC call whose token is not enough for its service."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        service = details.method.split("/")[1:2]
        needed = {"grpc.health.v1.Health": Role.NOBODY, "ckptd.v1.Admin": Role.ADMIN}.get(
            "".join(service), Role.READER
        )
        role = self._access.role(dict(details.invocation_metadata or ()).get("authorization", ""))
        if role >= needed:
            return await continuation(details)
        if role is Role.NOBODY:
            refusal = grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong."
        elif self._access.admin_token:
            refusal = grpc.StatusCode.PERMISSION_DENIED, "This call needs the admin token."
        else:
            why = "This call needs an admin token, and the daemon has no --admin-token-file."
            refusal = grpc.StatusCode.PERMISSION_DENIED, why

        async def refuse(_: Any, context: Any) -> None:
            await context.abort(*refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)
