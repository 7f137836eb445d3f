"""The few calls that ckptd makes to etcd, through its JSON gateway.

No client library will do: the asyncio one has no TLS, and the one with TLS blocks, and knows only
one endpoint.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import math
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import aiohttp

from ckptd.system import secrets
from ckptd.types.errors import CkptdError, reason
from ckptd.types.text import shorten

_CALL_SECONDS = 3
_PAGE_KEYS = 2000
_PROGRESS_SECONDS = 4  # between requests for a sign of life on a watch
_SILENCE_SECONDS = 3 * _PROGRESS_SECONDS
_ENDPOINT = re.compile(r"(https?://)?([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}/?")


class EtcdError(Exception):
    """etcd did not answer, or refused. The text says which."""


class EtcdFull(EtcdError):
    """etcd's quota is used up. It takes no key or lease until an operator has made room."""


class _LoginLapsed(EtcdError):
    """The token is no longer good. By default etcd drops one after five idle minutes."""


_ERRORS = {
    "database space exceeded": EtcdFull,
    "invalid auth token": _LoginLapsed,
    "revision of auth store is old": _LoginLapsed,
}


class Span(NamedTuple):
    """The keys from `start` up to, but without, `end`. Both are without the prefix."""

    start: str
    end: str


class Entry(NamedTuple):
    """One key as etcd has it, or its deletion."""

    key: str  # without the prefix
    value: bytes | None  # None if it has been deleted
    modified: int  # a revision


@dataclass(frozen=True)
class EtcdSettings:
    """Where etcd is, and how to log in."""

    urls: Sequence[str]
    prefix: str
    tls: ssl.SSLContext | None
    login: tuple[str, str] | None = field(repr=False)

    @classmethod
    def load(
        cls,
        endpoints: str,
        prefix: str,
        ca: str | None,
        cert: str | None,
        key: str | None,
        login_file: str | None,
    ) -> EtcdSettings:
        texts = [text.strip() for text in endpoints.split(",")]
        if not all(map(_ENDPOINT.fullmatch, texts)):
            raise CkptdError("--etcd takes HOST:PORT, or several with commas between them.")
        tls, login = None, None
        if ca or cert or any(text.startswith("https") for text in texts):
            try:
                tls = ssl.create_default_context(cafile=ca)
                if cert:
                    tls.load_cert_chain(cert, key, password="")
            except OSError as error:
                raise CkptdError(f"Cannot use the TLS files for etcd: {reason(error)}.") from None
        if login_file:
            text = secrets.read(login_file, "etcd login").decode("utf-8-sig", "replace")
            name, colon, password = text.strip().partition(":")
            if not colon:
                raise CkptdError(f"{login_file} must hold USER:PASSWORD.")
            login = name, password
        scheme = "https" if tls else "http"
        urls = [text.rstrip("/") if "//" in text else f"{scheme}://{text}" for text in texts]
        return cls(urls, f"{prefix.rstrip('/')}/v1/", tls, login)


class ClockOffset:
    """How far this host's clock is from etcd's, which states its time only to the second.

    Each answer bounds the offset within a second and a round trip. Answers come at different
    fractions of a second, so together they bound it more closely, and a slow one does no harm.
    """

    def __init__(self) -> None:
        self._least, self._most = -math.inf, math.inf

    def take(self, asked_at: float, stated: float, answered_at: float) -> None:
        least, most = asked_at - stated - 1, answered_at - stated
        if least > self._most or most < self._least:  # a clock has been set, or has drifted
            self._least, self._most = least, most
        self._least, self._most = max(least, self._least), min(most, self._most)

    @property
    def seconds(self) -> float:
        """How far ahead it is: the least offset that fits, so exactly 0 for clocks that agree."""
        return min(max(0.0, self._least), self._most)


class Etcd:
    """Talks to one endpoint. After an error, make another."""

    def __init__(self, settings: EtcdSettings, url: str, session: aiohttp.ClientSession) -> None:
        self.clock = ClockOffset()
        self._settings, self._url, self._session = settings, url, session
        self._token = ""

    def _key(self, key: str) -> str:
        return _text((self._settings.prefix + key).encode())

    def _range(self, span: Span) -> dict[str, str]:
        return {"key": self._key(span.start), "range_end": self._key(span.end)}

    def _entry(self, kv: dict[str, Any], *, is_deleted: bool = False) -> Entry:
        key = base64.b64decode(kv["key"]).decode(errors="replace")
        value = None if is_deleted else base64.b64decode(kv.get("value", ""))
        return Entry(key.removeprefix(self._settings.prefix), value, int(kv["mod_revision"]))

    def _post(self, route: str, body: Any, seconds: float | None, **headers: str) -> Any:
        headers["Grpc-Metadata-Hasleader"] = "true"  # a member that is cut off says so
        if self._token and route != "auth/authenticate":  # a lapsed one would spoil the login
            headers["Authorization"] = self._token
        return self._session.post(
            f"{self._url}/v3/{route}",
            data=body,
            headers={"Content-Type": "application/json", **headers},
            ssl=self._settings.tls or True,
            timeout=aiohttp.ClientTimeout(total=seconds),
            allow_redirects=False,
        )

    async def _call(self, route: str, seconds: float | None = None, **body: Any) -> Any:
        try:
            return await self._call_once(route, seconds, **body)
        except _LoginLapsed:
            await self.log_in()
            return await self._call_once(route, seconds, **body)

    async def _call_once(self, route: str, seconds: float | None = None, **body: Any) -> Any:
        asked_at = time.time()
        with _as_etcd_error():
            async with self._post(route, _line(body), seconds or _CALL_SECONDS) as response:
                if date := response.headers.get("Date"):
                    self.clock.take(asked_at, parsedate_to_datetime(date).timestamp(), time.time())
                return _result(await response.read())

    async def log_in(self) -> None:
        if login := self._settings.login:
            answer = await self._call_once("auth/authenticate", name=login[0], password=login[1])
            self._token = answer["token"]

    async def grant(self, seconds: int) -> str:
        return str((await self._call("lease/grant", TTL=seconds))["ID"])

    async def renew(self, lease: str) -> None:
        if not int((await self._call("lease/keepalive", ID=lease)).get("TTL", 0)):
            raise EtcdError("the lease has run out")

    async def revoke(self, lease: str) -> None:
        await self._call("lease/revoke", ID=lease)

    async def everything(self, span: Span) -> tuple[list[Entry], int]:
        """Return the entries in a span, and the revision that they are from."""
        entries, body = list[Entry](), {**self._range(span), "limit": _PAGE_KEYS}
        while True:
            page = await self._call("kv/range", 5 * _CALL_SECONDS, **body)
            entries += map(self._entry, page.get("kvs", ()))
            revision = int(str(body.setdefault("revision", page["header"]["revision"])))
            if not page.get("more"):
                return entries, revision
            body["key"] = self._key(entries[-1].key + "\0")

    async def write(
        self,
        changes: dict[str, bytes | None],
        lease: str = "0",
        *,
        unchanged_since: int | None = None,
        unleased: Container[str] = (),
    ) -> int | None:
        """Put and delete keys in one transaction.

        Returns its revision, or None if a key is not at `unchanged_since`.
        """

        def put(key: str, value: bytes) -> dict[str, str]:
            held_by = "0" if key in unleased else lease
            return {"key": self._key(key), "value": _text(value), "lease": held_by}

        operations = [
            {"request_delete_range": {"key": self._key(key)}}
            if value is None
            else {"request_put": put(key, value)}
            for key, value in changes.items()
        ]
        compare = [
            {"key": self._key(key), "target": "MOD", "mod_revision": unchanged_since}
            for key in changes
            if unchanged_since is not None
        ]
        answer = await self._call("kv/txn", compare=compare, success=operations)
        return int(answer["header"]["revision"]) if answer.get("succeeded") else None

    async def changes(self, after: int, span: Span) -> AsyncIterator[list[Entry]]:
        """Yield the changes to a span after a revision.

        It raises `EtcdError` too if the connection goes silent, as when a NAT has forgotten it.
        """

        async def requests() -> AsyncIterator[bytes]:
            # Not from `after + 1`: etcd need not report progress on a revision that is yet to come.
            yield _line({"create_request": {**self._range(span), "start_revision": after}})
            while True:
                await asyncio.sleep(_PROGRESS_SECONDS)
                yield _line({"progress_request": {}})

        with _as_etcd_error():
            # Go's HTTP server answers before a request has ended only with `Connection: close`.
            response = await _soon(self._post("watch", requests(), None, Connection="close"))
            with contextlib.closing(response):
                pending = b""
                while data := await _soon(response.content.readany()):
                    *lines, pending = (pending + data).split(b"\n")
                    for result in map(_result, lines):
                        if result.get("canceled"):
                            raise EtcdError(result.get("cancel_reason") or "the watch fell behind")
                        entries = (
                            self._entry(event["kv"], is_deleted=event.get("type") == "DELETE")
                            for event in result.get("events", ())
                        )
                        if news := [entry for entry in entries if entry.modified > after]:
                            yield news
        raise EtcdError("the watch ended")


async def _soon(answer: Awaitable[Any]) -> Any:
    async with asyncio.timeout(_SILENCE_SECONDS):  # Python 3.11's wait_for can lose a cancellation
        return await answer


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _result(data: bytes) -> Any:
    answer = json.loads(data.partition(b"\n")[0])
    if "error" in answer or "code" in answer:
        error = answer.get("error") or answer
        message = shorten(str(error.get("message") if isinstance(error, dict) else error))
        kind = next((kind for words, kind in _ERRORS.items() if words in message), EtcdError)
        raise kind(message)
    return answer.get("result", answer)


@contextlib.contextmanager
def _as_etcd_error() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise EtcdError("it does not answer") from None
    except (aiohttp.ClientError, OSError) as error:
        raise EtcdError(shorten(reason(error))) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EtcdError("its answer is not etcd's") from None
