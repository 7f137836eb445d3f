"""The channel to a daemon, and its failures as ckptd's own errors."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import grpc

from ckptd.system import secrets
from ckptd.system.secrets import FilePath
from ckptd.types.errors import AmbiguousRef, CkptdError, Denied, NoMatch, Timeout, Unavailable

if TYPE_CHECKING:
    import ssl

OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # or even loopback would go through $http_proxy
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit an old one's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # despite its name, the time limit for connecting
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.keepalive_time_ms", 10_000),  # to notice a daemon whose host has vanished
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_TRIAL_SECONDS = 5
_SERVICE = "/ckptd.v1.Checkpoints/"

_T = TypeVar("_T")


class Rotted(CkptdError):
    """The daemon has withdrawn this version's mirror. The ref may give another."""


class Closed(CkptdError):
    """The call was ended by `close`, or made after it."""

    def __init__(self) -> None:
        super().__init__("The client has been closed.")


_ERRORS = {
    grpc.StatusCode.NOT_FOUND: NoMatch,
    grpc.StatusCode.INVALID_ARGUMENT: AmbiguousRef,
    grpc.StatusCode.FAILED_PRECONDITION: CkptdError,
    grpc.StatusCode.DATA_LOSS: Rotted,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Unavailable,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
}


class _Tls(NamedTuple):
    """Whom to trust and which certificate to show, in the forms that the two ports need."""

    grpc: grpc.ChannelCredentials
    https: ssl.SSLContext | None  # None if a file is a pipe, which cannot be read twice


class _Snapshot(NamedTuple):
    """The credentials as their files were at one time."""

    tls: _Tls | None
    metadata: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Credentials:
    """The TLS files and token that a client shows to a daemon.

    They are read again when their files change. `extra` is more metadata for each call.
    """

    _tls: secrets.Renewable[_Tls] | None = None
    _token: secrets.Renewable[str] | None = field(default=None, repr=False)
    extra: tuple[tuple[str, str], ...] = ()

    @classmethod
    def load(
        cls,
        ca: FilePath | None,
        token: FilePath | None,
        cert: FilePath | None,
        key: FilePath | None,
    ) -> Credentials:
        if bool(cert) != bool(key):
            raise CkptdError("Mutual TLS needs both a client certificate and its key.")
        wants_tls = ca or cert
        # The process may change its directory before they are read again.
        # `abspath` would take `link/..` for the link's own directory.
        ca, token, cert, key = (
            Path(os.path.expanduser(path)).absolute() if path else None
            for path in (None if ca == "system" else ca, token, cert, key)
        )
        make_tls = partial(_read_tls, ca, cert, key)
        return cls(
            secrets.Renewable("certificate", (ca, cert, key), make_tls) if wants_tls else None,
            secrets.Renewable("token", [token], partial(secrets.read_token, token))
            if token
            else None,
        )

    @property
    def tls(self) -> grpc.ChannelCredentials | None:
        return self._tls.renew().grpc if self._tls else None

    def now(self) -> _Snapshot:
        return _Snapshot(self._tls.renew() if self._tls else None, self.metadata)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        if self._token is None:
            return self.extra
        return *self.extra, ("authorization", f"Bearer {self._token.renew()}")


def _read_tls(ca: FilePath | None, cert: FilePath | None, key: FilePath | None) -> _Tls:
    roots = secrets.read(ca, "CA") if ca else None
    if roots is not None and b"-----BEGIN" not in roots:
        raise CkptdError(f"{ca} holds no PEM certificate.")
    pair = [secrets.read(key, "key"), secrets.read(cert, "certificate")] if cert and key else []
    files = [path if path and os.path.isfile(path) else None for path in (cert, key, ca)]
    https = secrets.tls_context(*files, for_client=True)  # gRPC finds a broken file only later
    if not ca:
        https.load_default_certs()
    has_all = files == [cert, key, ca]
    return _Tls(grpc.ssl_channel_credentials(roots, *pair), https if has_all else None)


class Connection:
    """The channel to one daemon, and the calls under way on it. Any thread may use it."""

    def __init__(self, server: str, credentials: Credentials) -> None:
        host, _, port = server.rpartition(":")
        is_port = port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16
        if not host or "/" in host or not is_port or not server.isprintable():
            raise CkptdError(f"A server is HOST:PORT, such as 127.0.0.1:7420, not '{server}'.")
        self.server = server
        self.closed = False
        self.bulk_port: int | None = None  # as the daemon last gave it; 0 once it has failed
        self._credentials = credentials
        self._shown: _Snapshot | None = None
        self._channel: grpc.Channel | None = None
        self._calls: set[Any] = set()
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self.closed, calls = True, list(self._calls)
        for call in calls:
            call.cancel()
        if self._channel:
            self._channel.close()

    @contextlib.contextmanager
    def stream(
        self, method: str, request: Any, response: Any = None, timeout: float | None = None
    ) -> Iterator[Any]:
        """Make a call, and yield its responses. Without a `response` type they are bytes.

        A failure of gRPC is raised as one of ckptd's own errors.
        """
        self._take_renewal()
        with self._lock:
            if self.closed:
                raise Closed
            assert self._shown
            channel = self._channel = self._channel or self._connect(self._shown)
            call = channel.unary_stream(
                method if method.startswith("/") else _SERVICE + method,
                type(request).SerializeToString,
                response and response.FromString,
            )(request, timeout=timeout, metadata=self._shown.metadata)
            self._calls.add(call)
        try:
            yield call
        except grpc.RpcError as failure:
            error = self._translate(failure.code(), failure.details() or "")
            if failure.code() is grpc.StatusCode.UNAVAILABLE and self._channel is channel:
                self._channel = None  # it would fail the next call too, without trying to connect
            raise error from None
        finally:
            call.cancel()
            self._calls.discard(call)

    def _take_renewal(self) -> _Snapshot:
        """Return the credentials to use, switching to renewed ones if the daemon takes them.

        A client's files may be renewed before the daemon's, so a trial call comes first.
        """
        renewed = self._credentials.now()
        if self._shown is None:
            self._shown = renewed
        if renewed == self._shown or self.closed:
            return self._shown
        with self._connect(renewed) as channel, contextlib.suppress(grpc.RpcError):
            trial: Any = channel.unary_unary(_SERVICE + "Nodes")
            trial(b"", timeout=_TRIAL_SECONDS, metadata=renewed.metadata)
            with self._lock:
                self._shown, self._channel = renewed, None  # calls under way keep the old channel
        return self._shown

    def all(
        self, method: str, request: Any, response: Any, timeout: float | None = None
    ) -> list[Any]:
        """Make a call, and return all its responses."""
        with self.stream(method, request, response, timeout) as answers:
            return list(answers)

    def offer_bulk(self, grpc_port: int, bulk_port: int) -> None:
        """Take note of the daemon's port for bulk reads.

        It is ignored if the daemon's gRPC port is not the one dialled: a proxy is then in the way,
        and must not be gone around.
        """
        if self.server.endswith(f":{grpc_port}") and bulk_port and self.bulk_port != 0:
            self.bulk_port = bulk_port

    @contextlib.contextmanager
    def bulk(self, request: Any) -> Iterator[Any]:
        """Make a `Read` over the HTTP port, and yield its body.

        After a failure, this connection stops using that port.
        """
        from ckptd.client import bulk  # most commands do without http.client and ssl

        shown, host = self._take_renewal(), self.server.rpartition(":")[0].strip("[]")
        https, body = shown.tls and shown.tls.https, request.SerializeToString()
        try:
            if not self.bulk_port or (shown.tls and not https):
                raise ConnectionError
            with bulk.post(host, self.bulk_port, https, body, dict(shown.metadata)) as response:
                if response.status != 200:
                    raise Unavailable("The daemon refused a bulk read.")
                yield response
        except OSError:
            self.bulk_port = 0
            raise Unavailable(f"A bulk read from {self.server} failed.") from None

    def _connect(self, shown: _Snapshot) -> grpc.Channel:
        if shown.tls:
            return grpc.secure_channel(self.server, shown.tls.grpc, OPTIONS)
        return grpc.insecure_channel(self.server, OPTIONS)

    def _translate(self, code: grpc.StatusCode, details: str) -> CkptdError:
        if self.closed:
            return Closed()
        if code in _ERRORS:
            return _ERRORS[code](details)
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return Timeout(f"ckptd at {self.server} gave no answer in time.")
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            if "certificate" in details.lower() or "Peer name" in details:
                return Unavailable(
                    f"Cannot reach ckptd at {self.server}: a TLS certificate was not accepted. "
                    "Check the CA, and that the daemon's certificate has this host's name."
                )
            return Unavailable(
                f"Cannot reach ckptd at {self.server}: check that `ckptd serve` is running, "
                "that this is its gRPC address, and that both sides use TLS or neither does."
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return CkptdError(f"The daemon at {self.server} is too old for that. Upgrade it.")
        if code is grpc.StatusCode.INTERNAL:  # as when bytes are garbled in transit
            return Unavailable(f"The connection to {self.server} broke: {details}")
        return CkptdError(f"The call to {self.server} failed with {code.name}: {details}")


class Connections:
    """Connections to the daemons that the user named, and to any that those refer to.

    Any of the user's daemons will do, and the one that answered last is asked first.
    """

    def __init__(self, servers: str, credentials: Credentials) -> None:
        self.closed = False
        self._credentials = credentials
        self._by_server: dict[str, Connection] = {}
        self._named = [self.to(server.strip()) for server in servers.split(",")]

    def clone(self) -> Connections:
        """Return new connections, with the same credentials and order of daemons."""
        return Connections(",".join(each.server for each in self._named), self._credentials)

    def to(self, server: str) -> Connection:
        connection = self._by_server.setdefault(server, Connection(server, self._credentials))
        if self.closed:
            connection.close()
        return connection

    def close(self) -> None:
        self.closed = True
        for connection in list(self._by_server.values()):
            connection.close()

    def in_turn(self) -> list[Connection]:
        """Return the user's daemons, in the order in which to try them."""
        return list(self._named)

    def prefer(self, connection: Connection) -> None:
        """Ask this daemon first from now on."""
        self._named = sorted(self._named, key=lambda other: other is not connection)

    def ask(
        self, question: Callable[[Connection], _T], passing: type[CkptdError] = Unavailable
    ) -> _T:
        """Return the answer of the first daemon that does not fail with a `passing` error."""
        failure = None
        for connection in self.in_turn():
            try:
                answer = question(connection)
            except passing as error:
                failure = error
            else:
                if failure:  # else a watch may have chosen another daemon meanwhile
                    self.prefer(connection)
                return answer
        raise failure or AssertionError
