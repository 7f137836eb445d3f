"""The Hugging Face Hub's download routes, so that stock clients need no ckptd.

A repo id is a name's first part, or its first two. A revision is `main` for the newest, the rest
of a ref, a tag or a version.
"""

import contextlib
import re
import time
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import web

from ckptd.metrics import Metrics
from ckptd.server.calls import Backend
from ckptd.server.hub_files import HubFiles
from ckptd.server.hub_protocol import not_found, refusal
from ckptd.server.hub_relay import Relay
from ckptd.server.reads import MirrorReads
from ckptd.store import refs
from ckptd.store.marks import TAG
from ckptd.store.reading import Mirror
from ckptd.store.record import Fate, Record
from ckptd.types.errors import AmbiguousRef, CkptdError, NoMatch
from ckptd.v1.status import Busy

_REPO = r"(?P<repo>[^/]+(/[^/]+)??)"
_ROUTES = {
    "tree": re.compile(rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<path>.*))?"),
    "info": re.compile(rf"/api/models/{_REPO}(/revision/(?P<revision>.+))?"),
    "refs": re.compile(rf"/api/models/{_REPO}/refs"),
    "commits": re.compile(rf"/api/models/{_REPO}/commits/(?P<revision>.+)"),
    "paths": re.compile(rf"/api/models/{_REPO}/paths-info/(?P<revision>.+)"),
    "access": re.compile(rf"/api/models/{_REPO}/auth-check(/(?P<path>write))?"),
    "file": re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
}
_VERSION = re.compile(r"[0-9a-f]{40}")
_SHORT_VERSION = re.compile(r"[0-9a-fA-F]{6,40}")  # a shorter one could be a step that is gone


class _Asked(NamedTuple):
    route: str
    repo: str
    revision: str = ""
    path: str = ""


def _readings(raw_path: str) -> list[_Asked]:
    """List the ways to read a URL's path. There may be several, as a run may be called `refs`."""
    found = []
    for route, pattern in _ROUTES.items():
        if match := pattern.fullmatch(raw_path):
            parts = match.groupdict("").items()
            found.append(
                _Asked(route, **{k: unquote(v, errors="surrogateescape") for k, v in parts})
            )
    return found


class Hub:
    """Works out which version a request means. Event loop only."""

    def __init__(
        self,
        backend: Backend,
        reads: MirrorReads,
        metrics: Metrics,
        roots: Collection[str] = (),
        upstream: str | None = None,
    ) -> None:
        self._backend, self._reads, self._roots = backend, reads, roots
        self._files = HubFiles(reads, metrics)
        self._relay = Relay(upstream) if upstream else None

    def routes(self) -> list[web.RouteDef]:
        paths = web.post(r"/api/models/{repo:.+}/paths-info/{revision:.+}", self._answer)
        return [web.get(r"/{rest:[\s\S]+}", self._answer), paths]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        is_post, every = request.method == "POST", _readings(request.rel_url.raw_path)
        if not (readings := [asked for asked in every if (asked.route == "paths") == is_post]):
            raise web.HTTPNotFound(text="There is no such page.\n")
        try:
            for asked in readings:
                if self._has(asked.repo):
                    return await self._from_the_store(request, asked)
            asked = readings[0]
            if self._relay and not await self._is_ours(asked.repo.partition("/")[0]):
                with self._reads.transfer():
                    return await self._relay.answer(request, is_file=asked.route == "file")
            raise not_found("RepoNotFound", f"No checkpoint's name starts with {asked.repo}.")
        except (NoMatch, AmbiguousRef) as error:
            raise not_found("RevisionNotFound", str(error)) from None
        except CkptdError as error:
            retry = {"Retry-After": "1"} if isinstance(error, Busy) else {}
            raise refusal(web.HTTPServiceUnavailable, str(error), **retry) from None

    def _has(self, repo: str) -> bool:
        return any(f"{home}/".startswith(f"{repo}/") for home in self._backend.catalog.by_home)

    async def _is_ours(self, root: str) -> bool:
        """Whether a root is known here. A mistyped run must not become a stranger's model."""
        return root in self._roots or bool(await self._backend.list(root))

    async def _from_the_store(self, request: web.Request, asked: _Asked) -> web.StreamResponse:
        if asked.route == "access":
            if asked.path:
                raise refusal(web.HTTPForbidden, "Nothing can be uploaded to ckptd.")
            return web.Response(text="OK")
        if asked.route == "refs":
            return web.json_response(self._refs(asked.repo))
        ref = await self._ref(asked.repo, asked.revision or "main")
        if asked.route == "commits":
            history = self._history(await self._backend.resolve(ref))
            return web.json_response([_commit(record) for record in history])
        record = await self._reads.resolve(ref, asked.path if asked.route == "file" else None)
        mirror = await self._reads.consult(record.version, Mirror.with_table)
        if asked.route == "info":
            return await self._info(request, mirror, asked.repo)
        if asked.route == "paths":
            return await self._files.paths(mirror, await _paths_in(request))
        answer = self._files.tree if asked.route == "tree" else self._files.file
        return await answer(request, mirror, asked.path)

    async def _ref(self, repo: str, revision: str) -> str:
        """Turn a revision into a ref. A name goes before a tag or version of the same spelling."""
        if _VERSION.fullmatch(revision) or revision.startswith("refs/tags/"):
            return f"{repo}@{revision.removeprefix('refs/tags/')}"
        if refs.is_by_score(revision):
            return f"{repo}@{revision}"
        if revision in ("main", "refs/heads/main"):
            return repo
        if revision.startswith(("main@", "@")):
            return repo + revision.removeprefix("main")
        name = f"{repo}/{revision}"
        may_be_pin = TAG.match(revision) or _SHORT_VERSION.fullmatch(revision)
        if may_be_pin and not await self._backend.list(name):
            return f"{repo}@{revision}"
        return name

    async def _info(self, request: web.Request, mirror: Mirror, repo: str) -> web.Response:
        siblings: list[dict[str, Any]]
        siblings = [{"rfilename": file.path, "size": file.size_bytes} for file in mirror.files]
        if request.query.get("blobs", "").lower() in ("true", "1"):
            entries = await self._files.describe(mirror, list(range(len(siblings))))
            for sibling, entry in zip(siblings, entries, strict=True):
                sibling["blobId"] = entry["oid"]
                if lfs := entry.get("lfs"):
                    sibling["lfs"] = {"sha256": lfs.pop("oid"), **lfs}
        return web.json_response({"id": repo, "sha": mirror.directory.name, "siblings": siblings})

    def _refs(self, repo: str) -> dict[str, list[dict[str, str]]]:
        """List the branch and the tags that lead to a version now."""
        catalog = self._backend.catalog
        tags = sorted({tag for record in refs.matching(catalog, repo)[0] for tag in record.tags})
        wanted = [("branches", "main", "refs/heads/main", repo)]
        wanted += [("tags", tag, f"refs/tags/{tag}", f"{repo}@{tag}") for tag in tags]
        found: dict[str, list[dict[str, str]]]
        found = {"branches": [], "tags": [], "converts": [], "pullRequests": []}
        for kind, name, git_ref, ref in wanted:
            with contextlib.suppress(NoMatch, AmbiguousRef):
                version = refs.choices(catalog, ref)[0].version
                found[kind].append({"name": name, "ref": git_ref, "targetCommit": version})
        return found

    def _history(self, head: Record) -> list[Record]:
        """List a version, and the good saves before it that could stand in for it."""
        by_version = {head.version: head}
        for record in self._backend.catalog.by_run[head.run]:
            is_earlier = record.rank < head.rank and refs.kind_of(record) == refs.kind_of(head)
            if is_earlier and record.is_good and record.source is not Fate.ABSORBED:
                by_version.setdefault(record.version, record)
        return list(by_version.values())


async def _paths_in(request: web.Request) -> list[str]:
    """Read the paths that are asked about. The Python client sends a form, and others JSON."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if request.content_type == "application/json":
            given = (await request.json())["paths"]
        else:
            given = (await request.post()).getall("paths", [])
        paths = given if isinstance(given, list) else [given]
        if all(isinstance(path, str) for path in paths):
            return paths
    raise refusal(web.HTTPBadRequest, "The body must give `paths`, as a form or as JSON.")


def _commit(record: Record) -> dict[str, Any]:
    return {
        "id": record.version,
        "authors": [],
        "date": time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(record.report.saved_at or 0)),
        "title": record.name,
        "message": "",
    }
