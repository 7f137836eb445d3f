"""The Hub's routes that list a mirror's files and send them, with the digests that they need."""

import asyncio
import contextlib
import math
import re
from pathlib import Path
from typing import Any

from aiohttp import web
from cachetools import LRUCache

from ckptd.metrics import Metrics
from ckptd.server import digests
from ckptd.server.calls import STALL_SECONDS
from ckptd.server.hub_protocol import not_found, size_for_head
from ckptd.server.reads import MirrorReads
from ckptd.store.reading import Mirror
from ckptd.system.process import WorkerFailed
from ckptd.system.waiting import SingleFlight
from ckptd.types.errors import CkptdError
from ckptd.workers.pool import Pool

# After 10 s the stock client gives up on a `HEAD`, and uses whatever version it has cached.
_DIGEST_SECONDS = {"HEAD": 7, "GET": 2}
_FILES_AT_ONCE = 8  # so that a listing does not take every thread
_SMALL_BYTES = 4 << 20  # hashing so much takes less time than starting a worker
_PATIENCE_SECONDS = 60
_MEMORY_BYTES = 4 << 30
_MOST_REMEMBERED = 16_384


class Hashing:
    """Computes and caches the Hub digests of mirrors' files. Event loop only.

    It has workers of its own, so that no verdict waits for a digest. It keeps the latest digests in
    memory too, since a store that is full cannot keep them.
    """

    def __init__(self, reads: MirrorReads) -> None:
        self._reads = reads
        self._pool = Pool(digests.__name__, _PATIENCE_SECONDS)  # none starts until it is needed
        self._under_way = SingleFlight()
        self._remembered: LRUCache[tuple[str, int], str] = LRUCache(_MOST_REMEMBERED)

    async def known(self, mirror: Mirror, file: int) -> str | None:
        """Return the file's digest if it is in memory or in the store, and else None."""
        key = mirror.directory.name, file
        return self._remembered.get(key) or await self._reads.consult(
            key[0], lambda mirror: digests.kept(mirror, file)
        )

    async def digest(self, mirror: Mirror, file: int) -> str:
        """Return the file's digest. Callers share one computation, which goes on if they leave."""
        version = mirror.directory.name
        while (version, file) not in self._remembered:
            await self._under_way.run(f"{version}/{file}", lambda: self._work_out(mirror, file))
        return self._remembered[version, file]

    async def _work_out(self, mirror: Mirror, file: int) -> None:
        version, size_bytes = mirror.directory.name, mirror.files[file].size_bytes
        if known := await self.known(mirror, file):
            digest = known
        elif size_bytes <= _SMALL_BYTES:
            digest = await self._reads.consult(version, lambda m: digests.compute(m, file))
        else:
            digest = await self._reads.attempt(
                version, lambda directory: self._in_worker(directory, file, size_bytes)
            )
        self._remembered[version, file] = digest

    async def _in_worker(self, directory: Path, file: int, size_bytes: int) -> str:
        async with self._pool.turn((size_bytes,)) as worker:  # the smallest first
            self._reads.lease(directory.name)
            try:
                result: str | Exception = await asyncio.to_thread(
                    worker.call,
                    digests.compute_in_worker.__name__,
                    directory,
                    file,
                    seconds=math.inf,
                    memory_bytes=_MEMORY_BYTES,
                )
            except WorkerFailed as failure:
                raise CkptdError(f"The daemon's worker {failure}.") from None
        if isinstance(result, Exception):
            raise result
        return result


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
        files, folders = [], []
        for number, file in enumerate(mirror.files):
            if file.path.startswith(prefix):
                step, slash, _ = file.path.removeprefix(prefix).partition("/")
                if slash and not is_recursive:
                    folders.append(prefix + step)
                else:
                    files.append(number)
        if not (files or folders):
            raise not_found("EntryNotFound", f"There is no {prefix} in this version.")
        entries = [_folder(mirror, folder) for folder in dict.fromkeys(folders)]
        return web.json_response(entries + await self.describe(mirror, files))

    async def paths(self, mirror: Mirror, paths: list[str]) -> web.Response:
        """Describe those of the paths that exist, in the order asked for."""
        wanted = dict.fromkeys(path.strip("/") for path in paths)
        files = [number for number, file in enumerate(mirror.files) if file.path in wanted]
        found = {entry["path"]: entry for entry in await self.describe(mirror, files)}
        folders = {str(above) for file in mirror.files for above in Path(file.path).parents[:-1]}
        found |= {folder: _folder(mirror, folder) for folder in folders & wanted.keys()}
        return web.json_response([found[path] for path in wanted if path in found])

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
        is_large = mirror.files[file].size_bytes > _SMALL_BYTES
        if is_large and "Range" in request.headers and not resumes:  # a part must stay cheap
            return await self._hashing.known(mirror, file) or interim
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DIGEST_SECONDS[request.method]):
                return await self._hashing.digest(mirror, file)
        return interim


def _folder(mirror: Mirror, path: str) -> dict[str, Any]:
    oid = _blob_hash(f"{mirror.directory.name}/{path}")
    return {"type": "directory", "path": path, "size": 0, "oid": oid}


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
