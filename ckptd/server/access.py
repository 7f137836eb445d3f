"""Who may connect: what each token allows, and whom a daemon with no token serves."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hmac
import inspect
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc

from ckptd.store import privacy
from ckptd.system import places, secrets, users
from ckptd.types.errors import CkptdError
from ckptd.types.text import printable

_RENEWAL_SECONDS = 0.5  # files count as renewed once they have been still for so long
_NOT_ADMIN = "This call needs the admin token, from the daemon's --admin-token-file."
_NO_ADMIN = (
    "This call needs an admin token, and the daemon has none. To allow it, start `ckptd serve` "
    "with --admin-token-file FILE, and give the same file here as --token-file."
)


class Role(IntEnum):
    """What a token allows. Each role may do all that the ones before it may."""

    NOBODY = 0
    READER = 1
    ADMIN = 2


_NEEDED = {  # by service, where it is not a reader
    "grpc.health.v1.Health": Role.NOBODY,
    "ckptd.v1.Admin": Role.ADMIN,
    "ckptd.v1.Scores": Role.ADMIN,
}


@dataclass(frozen=True)
class _Certificate:
    """The daemon's certificate, in the forms that the gRPC and HTTP servers need."""

    grpc: grpc.ServerCertificateConfiguration
    http: ssl.SSLContext

    @classmethod
    def load(cls, cert: str, key: str, client_ca: str | None) -> _Certificate:
        pair = secrets.read(key, "key"), secrets.read(cert, "certificate")
        authority = secrets.read(client_ca, "CA") if client_ca else None
        context = secrets.tls_context(cert, key, client_ca)
        if client_ca:
            context.verify_mode = ssl.CERT_OPTIONAL  # probes have none; other routes insist
        return cls(grpc.ssl_server_certificate_configuration([pair], authority), context)


class Tls:
    """Gives each new connection, on either port, the certificate that was last renewed."""

    def __init__(self, cert: str | None, key: str | None, client_ca: str | None) -> None:
        if not (cert and key):
            raise CkptdError("TLS needs both --tls-cert and --tls-key.")
        self.is_mutual = bool(client_ca)
        self.certificate = secrets.Renewable(
            "certificate", (cert, key, client_ca), lambda: _Certificate.load(cert, key, client_ca)
        )

    def for_grpc(self) -> grpc.ServerCredentials:
        given = self.certificate.value

        def news() -> Any:  # None stands for no change, which the stubs do not know
            nonlocal given
            before, given = given, self.certificate.value
            return None if given is before else given.grpc

        return grpc.dynamic_ssl_server_credentials(given.grpc, news, self.is_mutual)

    def for_http(self) -> ssl.SSLContext:
        certificate = self.certificate

        class Current(ssl.SSLContext):
            """Hands each connection to the newest context. asyncio calls only `wrap_bio`."""

            def wrap_bio(self, incoming: Any, outgoing: Any, *more: Any, **options: Any) -> Any:
                session: Any = certificate.value.http.wrap_bio(incoming, outgoing, *more, **options)
                session.outgoing = outgoing  # for a `Sender`
                return session

        return Current(ssl.PROTOCOL_TLS_SERVER)


class Access:
    """The certificates and tokens that both ports use. Only `keep_renewing` changes them."""

    def __init__(
        self,
        *,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        tls_client_ca: str | None = None,
        token_file: str | None = None,
        admin_token_file: str | None = None,
    ) -> None:
        tls_files = tls_cert, tls_key, tls_client_ca
        self.tls = Tls(*tls_files) if any(tls_files) else None
        given = dict(zip(("tls_cert", "tls_key", "tls_client_ca"), tls_files, strict=True))
        given |= {"token_file": token_file, "admin_token_file": admin_token_file}
        self.files = {k: places.local(v) for k, v in given.items() if v}
        self._tokens: dict[Role, secrets.Renewable[str]] = {}
        for role, what, path in (
            (Role.READER, "token", token_file),
            (Role.ADMIN, "admin token", admin_token_file),
        ):
            if path:
                self._tokens[role] = secrets.Renewable(
                    what, [path], partial(self._read, role, path)
                )

    def _read(self, role: Role, path: str) -> str:
        token = secrets.read_token(path)
        if any(other.value == token for its, other in self._tokens.items() if its is not role):
            raise CkptdError("The admin token must differ from the token that readers have.")
        return token

    async def keep_renewing(self) -> None:
        watched: list[secrets.Renewable[Any]] = [*self._tokens.values()]
        watched += [self.tls.certificate] if self.tls else []
        while watched:
            await asyncio.sleep(_RENEWAL_SECONDS)
            for secret in watched:
                await asyncio.to_thread(secret.renew, once_settled=True)

    @property
    def has_admin_token(self) -> bool:
        return Role.ADMIN in self._tokens

    @property
    def is_fit_for_a_network(self) -> bool:
        return bool(self.tls) and Role.READER in self._tokens

    @property
    def needs_no_credentials(self) -> bool:
        return Role.READER not in self._tokens and not (self.tls and self.tls.is_mutual)

    def is_admin_token(self, authorization: str) -> bool:
        return self.has_admin_token and self.role(authorization) is Role.ADMIN

    def role(self, authorization: str) -> Role:
        offered = _token_in(authorization)
        for role, token in self._tokens.items():
            if hmac.compare_digest(offered, token.value.encode()):
                return role
        if Role.READER in self._tokens:
            return Role.NOBODY
        return Role.READER if self.has_admin_token else Role.ADMIN


def _token_in(authorization: str) -> bytes:
    """Return the token in an Authorization header.

    A browser cannot send a bearer token, so the password of a basic login counts too.
    """
    scheme, _, value = authorization.strip().partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
        return value.strip().encode() if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""


class Locals:
    """Stands in for a token where a daemon has none, on loopback.

    Any user of the host can connect there, and so can any site that is open in a browser, by making
    its own name lead to 127.0.0.1. So the kernel is asked for the user, and the name must be ours.
    """

    def __init__(
        self, access: Access, store: Path, *, insecure: bool, addresses: Iterable[str | None]
    ) -> None:
        """`addresses` are those that the settings give for this daemon, as URLs or HOST:PORT."""
        self._access, self._store, self._insecure = access, store, insecure
        self._names = {"localhost", socket.gethostname().lower()}
        self._names |= {_host_in(address) for address in addresses if address}

    def is_foreign(self, host_header: str) -> bool:
        """The port is not compared, since a tunnel has its own."""
        if not (self._access.needs_no_credentials and host_header):
            return False
        host = _host_in(host_header)
        with contextlib.suppress(ValueError):
            if (ip := ipaddress.ip_address(host)).is_loopback or ip.is_unspecified:
                return False
        return not (host and (host in self._names or host.endswith(".localhost")))

    async def objection(
        self, needed: Role, authorization: str, client: users.Endpoint, server: users.Endpoint
    ) -> str | None:
        """Say why the user at the other end of a connection may not act in this role."""
        access = self._access
        if (
            self._insecure
            or not access.needs_no_credentials
            or access.is_admin_token(authorization)
        ):
            return None
        if (user := users.holder_of(client, server)) is None:
            user = await asyncio.to_thread(users.holder_in_proc, client, server)
        if user in (0, os.geteuid()):
            return None
        return await asyncio.to_thread(self._objection_to, user, needed)

    def _objection_to(self, user: int | None, needed: Role) -> str | None:
        flags = "with --token-file to serve whoever has the token, or --insecure to serve everyone."
        if user is None:
            return f"This daemon cannot tell which user has connected. Start it {flags}"
        bits = os.R_OK | os.X_OK | (os.W_OK if needed is Role.ADMIN else 0)
        with contextlib.suppress(OSError):
            if not privacy.is_open(self._store) and users.rights(user, self._store) & bits == bits:
                return None
        return (
            f"This daemon is user {users.name_of(os.geteuid())}'s, and has no token, so it refuses "
            f"user {users.name_of(user)}, who may not {'write' if bits & os.W_OK else 'read'} its "
            f"store. {privacy.how_to_share(self._store)} Or start it {flags}"
        )


def _host_in(address: str) -> str:
    url = address if "://" in address else f"//{address}"
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return ""


class Gate(grpc.aio.ServerInterceptor):
    """Refuses a gRPC call whose token or user is not enough for its service."""

    def __init__(self, access: Access, local: Locals) -> None:
        self._access, self._locals = access, local
        self.server: users.Endpoint = ("", 0)  # set before the first call, once the port is known

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        service = details.method.split("/")[1:2]
        needed = _NEEDED.get("".join(service), Role.READER)
        authorization = dict(details.invocation_metadata or ()).get("authorization", "")
        if (role := self._access.role(authorization)) >= needed:
            handler = await continuation(details)
            if handler is None or needed is Role.NOBODY:
                return handler
            # Only the call itself is told its peer.
            kinds = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
            kind = next(kind for kind in kinds if getattr(handler, kind))
            call = partial(self._call, getattr(handler, kind), needed, authorization)
            return handler._replace(**{kind: call})
        code, reasons = grpc.StatusCode.PERMISSION_DENIED, []
        if role is Role.NOBODY:
            code, reasons = grpc.StatusCode.UNAUTHENTICATED, ["The token is missing or wrong."]
        if needed is Role.ADMIN:
            reasons.append(_NOT_ADMIN if self._access.has_admin_token else _NO_ADMIN)

        async def refuse(_: Any, context: Any) -> None:
            await context.abort(code, " ".join(reasons))

        return grpc.stream_stream_rpc_method_handler(refuse)

    async def _call(
        self, function: Any, needed: Role, authorization: str, request: Any, context: Any
    ) -> Any:
        ip, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
        client = ip.strip("[]"), int(port)
        if why := await self._locals.objection(needed, authorization, client, self.server):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, printable(why))
        if not inspect.isasyncgenfunction(function):
            return await function(request, context)
        async for message in function(request, context):
            await context.write(message)
        return None
