"""The Hub's routes that list a mirror's files and send them."""

import asyncio
import contextlib
import re
from typing import Any

from aiohttp import web

from ckptd.metrics import Metrics
from ckptd.server import digests
from ckptd.server.calls import STALL_SECONDS
from ckptd.server.hashing import SMALL_BYTES, Hashing
from ckptd.server.hub_protocol import not_found, size_for_head
from ckptd.server.reads import MirrorReads
from ckptd.store.reading import Mirror
from ckptd.types.errors import CkptdError

# After 10 s the stock client gives up on a `HEAD`, and uses whatever version it has cached.
_DIGEST_SECONDS = {"HEAD": 7, "GET": 2}
_FILES_AT_ONCE = 8  # so that a listing does not take every thread


class HubFiles:
    """Answers the Hub's requests for trees and files from the mirrors. Event loop only."""

    def __init__(self, reads: MirrorReads, metrics: Metrics) -> None:
        self._reads, self._metrics = reads, metrics
        self._hashing = Hashing(reads)

    async def describe(self, mirror: Mirror, files: list[int]) -> list[dict[str, Any]]:
        """Return these files' entries in a tree. It waits for their digests, as clients do."""
        turn = asyncio.Semaphore(_FILES_AT_ONCE)

        async def entry(file: int) -> dict[str, Any]:
            async with turn:
                return _entry(mirror, file, await self._hashing.digest(mirror, file))

        return await asyncio.gather(*map(entry, files))

    async def tree(self, request: web.Request, mirror: Mirror, path: str) -> web.Response:
        prefix = f"{path.strip('/')}/".lstrip("/")
        is_recursive = request.query.get("recursive", "").lower() in ("true", "1")
        files, folders = [], {}
        for number, file in enumerate(mirror.files):
            if file.path.startswith(prefix):
                step, slash, _ = file.path.removeprefix(prefix).partition("/")
                if slash and not is_recursive:
                    folders[prefix + step] = _blob_hash(f"{mirror.directory.name}/{prefix}{step}")
                else:
                    files.append(number)
        if not (files or folders):
            raise not_found("EntryNotFound", f"There is no {prefix} in this version.")
        entries = [
            {"type": "directory", "path": path, "size": 0, "oid": oid}
            for path, oid in folders.items()
        ]
        return web.json_response(entries + await self.describe(mirror, files))

    async def file(self, request: web.Request, mirror: Mirror, path: str) -> web.StreamResponse:
        version, file = mirror.directory.name, mirror.number_of(path)
        if file is None:
            raise not_found("EntryNotFound", f"There is no {path} in this version.", version)
        size_bytes = mirror.files[file].size_bytes
        length = size_for_head(request, size_bytes) if request.method == "HEAD" else size_bytes
        tag = f'"{await self._tag(request, mirror, file)}"'
        headers = {"X-Repo-Commit": version, "ETag": tag, "Accept-Ranges": "bytes"}
        start, end, status = 0, size_bytes, 200
        if request.headers.get("If-Range", tag) == tag and (wanted := _range(request, size_bytes)):
            (start, end), status = wanted, 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size_bytes}"
            length = end - start
        response = web.StreamResponse(status=status, headers=headers)
        response.content_type, response.content_length = "application/octet-stream", length
        if request.method == "HEAD":
            return response
        ranges = (
            (file, max(start, c.offset), min(end, c.offset + c.size_bytes) - max(start, c.offset))
            for c in mirror.chunks(file, start, end)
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

    async def _tag(self, request: web.Request, mirror: Mirror, file: int) -> str:
        """Return a file's ETag, which is its Hub digest.

        While that is not known, it is an interim one that the manifest gives at once.
        """
        interim, resumes = mirror.file_digest(file)[:40], request.headers.get("If-Range")
        if resumes == f'"{interim}"':
            return interim
        is_large = mirror.files[file].size_bytes > SMALL_BYTES
        if is_large and "Range" in request.headers and not resumes:  # a part must stay cheap
            return await self._hashing.known(mirror, file) or interim
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DIGEST_SECONDS[request.method]):
                return await self._hashing.digest(mirror, file)
        return interim


def _entry(mirror: Mirror, file: int, digest: str) -> dict[str, Any]:
    path, size_bytes = mirror.files[file]
    entry = {"type": "file", "path": path, "size": size_bytes, "oid": digest}
    if not digests.is_lfs(mirror.files[file]):
        return entry
    pointer = (
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {size_bytes}\n"
    )
    lfs = {"oid": digest, "size": size_bytes, "pointerSize": len(pointer)}
    return entry | {"oid": _blob_hash(pointer), "lfs": lfs}


def _blob_hash(text: str) -> str:
    state = digests.git_hash(len(data := text.encode(errors="surrogateescape")))
    state.update(data)
    return state.hexdigest()


def _range(request: web.Request, size_bytes: int) -> tuple[int, int] | None:
    """Return the start and end that the Range header asks for, or None for the whole file.

    A Range header of a kind that is not understood is ignored, as HTTP allows.
    """
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", request.headers.get("Range", ""))
    if not match or not any(match.groups()):
        return None
    start = int(match[1]) if match[1] else max(0, size_bytes - int(match[2]))
    end = min(int(match[2]) + 1, size_bytes) if all(match.groups()) else size_bytes
    if start >= end:
        raise web.HTTPRequestRangeNotSatisfiable(headers={"Content-Range": f"bytes */{size_bytes}"})
    return start, end
