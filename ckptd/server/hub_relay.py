"""Passing a request for an unknown repo on to another Hub.

A client sends the daemon's token wherever an answer leads it. So no answer leads anywhere: the
daemon follows redirects and pages itself, and only the headers named here pass, either way.
"""

import asyncio
import contextlib
import json
import uuid
from typing import Any
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from ckptd.server.calls import STALL_SECONDS
from ckptd.server.hub_protocol import not_found, refusal, size_for_head
from ckptd.types.errors import CkptdError

_ASKED_WITH = ("Range", "If-Range", "User-Agent")
_ANSWERED_WITH = (
    *("Content-Type", "Content-Range", "Accept-Ranges", "ETag", "Retry-After"),
    *("X-Repo-Commit", "X-Error-Code", "X-Error-Message"),
)
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_MOST_PAGES, _LARGEST_LIST_BYTES = 100, 32 << 20
_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=STALL_SECONDS)


def require_url(text: str) -> None:
    with contextlib.suppress(ValueError):
        url = URL(text)
        is_plain = not (url.user or url.password or url.query_string or url.fragment)
        if url.scheme in ("http", "https") and url.host and is_plain:
            return
    raise CkptdError("--hub-upstream takes an http:// or https:// URL, with no login or query.")


class _Anonymous(aiohttp.ClientRequest):
    """A request with no Authorization header.

    `trust_env` finds the proxy, but also the daemon's own logins in ~/.netrc.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.headers.pop("Authorization", None)


class Relay:
    """Passes requests on to the upstream hub. It keeps no connection, cookie or file."""

    def __init__(self, upstream: str) -> None:
        self._upstream = URL(upstream)
        self._via = f"1.1 ckptd-{uuid.uuid4().hex}"

    async def answer(self, request: web.Request, *, is_file: bool) -> web.StreamResponse:
        if ".." in unquote(request.rel_url.raw_path).split("/"):
            raise not_found("EntryNotFound", "A path may not contain `..`.")
        if self._via in (via := request.headers.get("Via", "")):
            raise not_found("RepoNotFound", "--hub-upstream leads back to this daemon.")
        headers = {name: request.headers[name] for name in _ASKED_WITH if name in request.headers}
        headers |= {"Accept-Encoding": "identity", "Via": f"{via}, {self._via}".lstrip(", ")}
        url = URL(str(self._upstream).rstrip("/") + request.rel_url.raw_path_qs, encoded=True)
        try:
            async with aiohttp.ClientSession(
                headers=headers,
                timeout=_TIMEOUT,
                cookie_jar=aiohttp.DummyCookieJar(),
                request_class=_Anonymous,
                trust_env=self._upstream.host not in ("localhost", "127.0.0.1", "::1"),  # a proxy
            ) as session:
                if is_file:
                    return await _file(request, session, url)
                return await _listing(request, session, url)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            why = str(error) or type(error).__name__
            raise refusal(
                web.HTTPBadGateway, f"The upstream hub {self._upstream} failed: {why}."
            ) from None


def _passed(answer: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: answer.headers[name] for name in _ANSWERED_WITH if name in answer.headers}


async def _listing(request: web.Request, session: aiohttp.ClientSession, url: URL) -> web.Response:
    """Relay an API answer, joining the pages of a list into one.

    `xetHash` is removed, so that a client asks here for the bytes too.
    """
    entries: list[Any] = []
    size_bytes, method = 0, "POST" if request.method == "POST" else "GET"
    options: dict[str, Any] = {"max_redirects": _MOST_REDIRECTS}
    if method == "POST":
        options |= {"data": await request.read(), "headers": {"Content-Type": request.content_type}}
    for _ in range(_MOST_PAGES):
        async with session.request(method, url, **options) as answer:
            body = bytearray()
            async for data in answer.content.iter_any():
                if (size_bytes := size_bytes + len(data)) > _LARGEST_LIST_BYTES:
                    raise ValueError(f"its answer has over {_LARGEST_LIST_BYTES:,} bytes")
                body += data
        is_list = answer.status == 200 and body.lstrip().startswith(b"[")  # or JSON at all
        page = await asyncio.to_thread(json.loads, body) if is_list else None
        if not isinstance(page, list):
            return web.Response(status=answer.status, body=bytes(body), headers=_passed(answer))
        for entry in page:
            if isinstance(entry, dict):
                entry.pop("xetHash", None)
        entries += page
        if "next" not in answer.links:
            return web.json_response(entries)
        url = URL(answer.links["next"]["url"])
    raise ValueError(f"its list has over {_MOST_PAGES} pages")


async def _file(
    request: web.Request, session: aiohttp.ClientSession, url: URL
) -> web.StreamResponse:
    """Relay a file, following redirects and keeping the commit and ETag that they state.

    The Hub describes a large file in its redirect, and the storage behind that does not.
    """
    described: dict[str, str] = {}
    for _ in range(_MOST_REDIRECTS):
        async with session.request(request.method, url, allow_redirects=False) as answer:
            for theirs, ours in (("X-Repo-Commit", "X-Repo-Commit"), ("X-Linked-Etag", "ETag")):
                if theirs in answer.headers:
                    described[ours] = answer.headers[theirs]
            if answer.status not in _REDIRECTS:
                headers = _passed(answer) | (described if answer.ok else {})
                # An answer that came compressed, though that was not asked for, is unpacked.
                length = None if "Content-Encoding" in answer.headers else answer.content_length
                if request.method == "HEAD":
                    return _head(request, answer.status, headers, length)
                return await _body(request, answer, headers, length)
            if request.method == "HEAD" and (size := answer.headers.get("X-Linked-Size")):
                return _head(request, 200, described | {"Accept-Ranges": "bytes"}, int(size))
            url = url.join(URL(answer.headers.get("Location", ""), encoded=True))
    raise ValueError(f"it redirected {_MOST_REDIRECTS} times")


def _head(
    request: web.Request, status: int, headers: dict[str, str], length: int | None
) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = length and size_for_head(request, length)
    return response


async def _body(
    request: web.Request,
    answer: aiohttp.ClientResponse,
    headers: dict[str, str],
    length: int | None,
) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=headers)
    response.content_length = length
    await response.prepare(request)
    try:
        async for data in answer.content.iter_any():
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(data)
    except (aiohttp.ClientError, OSError):
        if request.transport:  # so that the client does not take a part for the whole
            request.transport.abort()
    return response
