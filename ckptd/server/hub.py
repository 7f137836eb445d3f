"""The Hugging Face Hub's download routes, so that stock clients need no ckptd.

A repo id is a name's first part. A revision is the rest of a ref, `main` for none, or a version.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from ckptd.metrics import Metrics
from ckptd.server.calls import STALL_SECONDS, Backend
from ckptd.server.reads import MirrorReads
from ckptd.store.reading import Mirror
from ckptd.types.errors import AmbiguousRef, CkptdError, NoMatch
from ckptd.types.text import printable, shorten
from ckptd.v1.status import Busy

_REPO = r"(?P<repo>[^/]+(/[^/]+)??)"
_INFO = re.compile(rf"/api/models/{_REPO}(/revision/(?P<revision>.+))?")
_TREE = re.compile(rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<path>.*))?")
_FILE = re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_VERSION = re.compile(r"[0-9a-f]{40}")


def _refusal(code: str, message: str, version: str = "") -> web.HTTPException:
    """The code picks the exception that a Hub client raises."""
    line = shorten(printable(message), 500).encode("ascii", "backslashreplace").decode()
    headers = {"X-Error-Code": code, "X-Error-Message": line}
    return web.HTTPNotFound(
        text=f"{line}\n", headers=headers | ({"X-Repo-Commit": version} if version else {})
    )


class Hub:
    """Answers from the mirrors, and keeps no state."""

    def __init__(self, backend: Backend, reads: MirrorReads, metrics: Metrics) -> None:
        self._backend = backend
        self._reads = reads
        self._metrics = metrics

    def routes(self) -> list[web.RouteDef]:
        return [web.get(r"/{rest:[\s\S]+}", self._answer)]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        handlers: dict[re.Pattern[str], Callable[..., Awaitable[web.StreamResponse]]]
        handlers = {_TREE: self._tree, _INFO: self._info, _FILE: self._file}
        for pattern, handler in handlers.items():
            if match := pattern.fullmatch(request.rel_url.raw_path):  # a revision may hold %2F
                parts = {
                    k: unquote(v or "", errors="surrogateescape")
                    for k, v in match.groupdict().items()
                }
                try:
                    version = await self._resolve(parts["repo"], parts["revision"] or "main")
                    mirror = await self._reads.consult(version, Mirror.with_table)
                    return await handler(request, mirror, parts)
                except (NoMatch, AmbiguousRef) as error:
                    raise _refusal("RevisionNotFound", str(error)) from None
                except CkptdError as error:
                    retry = {"Retry-After": "1"} if isinstance(error, Busy) else {}
                    raise web.HTTPServiceUnavailable(text=f"{error}\n", headers=retry) from None
        raise web.HTTPNotFound(text="There is no such page.\n")

    async def _resolve(self, repo: str, revision: str) -> str:
        if not any(f"{run}/".startswith(f"{repo}/") for run in self._backend.catalog.by_home):
            raise _refusal("RepoNotFound", f"No checkpoint's name starts with {repo}.")
        if _VERSION.fullmatch(revision):
            ref = f"{repo}@{revision}"
        elif revision == "main" or revision.startswith(("main@", "@")):
            ref = repo + revision.removeprefix("main")
        else:
            ref = f"{repo}/{revision}"
        return (await self._reads.resolve(ref)).version

    async def _info(self, _: web.Request, mirror: Mirror, parts: dict[str, str]) -> web.Response:
        siblings = [{"rfilename": file.path, "size": file.size_bytes} for file in mirror.files]
        return web.json_response(
            {"id": parts["repo"], "sha": mirror.directory.name, "siblings": siblings}
        )

    async def _tree(
        self, request: web.Request, mirror: Mirror, parts: dict[str, str]
    ) -> web.Response:
        prefix = f"{parts['path'].strip('/')}/".lstrip("/")
        is_recursive = request.query.get("recursive", "").lower() in ("true", "1")
        entries: dict[str, dict[str, Any]] = {}
        for index, (path, size_bytes) in enumerate(mirror.files):
            if path.startswith(prefix):
                step, slash, _ = path.removeprefix(prefix).partition("/")
                kind, path = (
                    ("directory", prefix + step) if slash and not is_recursive else ("file", path)
                )
                entries[path] = {
                    "type": kind,
                    "path": path,
                    "size": size_bytes,
                    "oid": _tag(mirror, index),
                }
        if not entries:
            raise _refusal("EntryNotFound", f"There is no {prefix} in this version.")
        return web.json_response(list(entries.values()))

    async def _file(
        self, request: web.Request, mirror: Mirror, parts: dict[str, str]
    ) -> web.StreamResponse:
        version = mirror.directory.name
        index = next((n for n, file in enumerate(mirror.files) if file.path == parts["path"]), None)
        if index is None:
            raise _refusal(
                "EntryNotFound", f"There is no {parts['path']} in this version.", version
            )
        size_bytes, tag = mirror.files[index].size_bytes, f'"{_tag(mirror, index)}"'
        headers = {"X-Repo-Commit": version, "ETag": tag, "Accept-Ranges": "bytes"}
        start, end, status = 0, size_bytes, 200
        if request.headers.get("If-Range", tag) == tag and (wanted := _range(request, size_bytes)):
            (start, end), status = wanted, 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size_bytes}"
        response = web.StreamResponse(status=status, headers=headers)
        response.content_type, response.content_length = "application/octet-stream", end - start
        if request.method == "HEAD":
            return response
        ranges = (
            (index, max(start, c.offset), min(end, c.offset + c.size_bytes) - max(start, c.offset))
            for c in mirror.chunks(index, start, end)
        )
        with self._reads.transfer():
            try:
                async for data in self._reads.stream(mirror, ranges, lambda m, r: m.read(*r)):
                    async with asyncio.timeout(STALL_SECONDS):
                        await response.prepare(request)
                        await response.write(data)
                    self._metrics.served(len(data))
            except (CkptdError, OSError):
                if not response.prepared:
                    raise
                if request.transport:  # the body stays shorter than its Content-Length
                    request.transport.abort()
        return response


def _tag(mirror: Mirror, file: int) -> str:
    return mirror.file_digest(file)[:40]


def _range(request: web.Request, size_bytes: int) -> tuple[int, int] | None:
    """A Range header of a kind that is not understood is ignored, as HTTP allows."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", request.headers.get("Range", ""))
    if not match or not any(match.groups()):
        return None
    start = int(match[1]) if match[1] else max(0, size_bytes - int(match[2]))
    end = min(int(match[2]) + 1, size_bytes) if all(match.groups()) else size_bytes
    if start >= end:
        raise web.HTTPRequestRangeNotSatisfiable(headers={"Content-Range": f"bytes */{size_bytes}"})
    return start, end
