"""The page's routes, and how a view is made without holding up a verdict.

A tab asks for its own URL again and again, with the ETag that it has. A view's `state` is quick to
take and makes the ETag, so most answers are a 304. Otherwise `values` gathers from the daemon on
the event loop, and `finish` and the template run on the page's one thread, one view at a time.
"""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from typing import Any, Protocol

import jinja2
from aiohttp import web
from blake3 import blake3

from ckptd._version import __version__
from ckptd.metrics import OTHER_RUNS
from ckptd.server.page import heat, saves, tensors, words
from ckptd.server.page.commands import Commands
from ckptd.server.page.overview import ALARMS_IN_FULL, MESSAGE_LENGTH, Overview, RunOrder
from ckptd.server.page.paging import Query
from ckptd.server.page.run_view import RunView
from ckptd.server.page.save_view import SaveView
from ckptd.server.page.source import Source
from ckptd.server.page.unjudged_view import UnjudgedView
from ckptd.types import links
from ckptd.types.errors import CkptdError
from ckptd.types.text import human_size, plural, printable, shorten

_FILES = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
)
_URL = re.compile(r"https?://(?:[\w.-]+|\[[\w:.]+\])(?::\d+)?((?:/[\w~-][\w.~-]*)*)/?", re.ASCII)

Handler = Callable[[web.Request], Awaitable[web.Response]]


class View(Protocol):
    """One view of the page, for one request."""

    template: str

    def state(self) -> object:
        """Return a quick summary, whose repr changes when the view does."""

    async def values(self) -> dict[str, Any]:
        """Gather the template's values from the daemon, or raise `web.HTTPNotFound`.

        If they include `is_provisional`, a tab asks for the view afresh.
        """

    def finish(self) -> dict[str, Any]:
        """Work out further values. It may block, and must touch nothing of the daemon's."""


class StatusPage:
    """Serves the page, and owns the thread that renders it. Event loop only."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._runs = saves.RunSaves(source)
        self._run_order = RunOrder(source, self._runs)
        self._thread, self._turn = ThreadPoolExecutor(1, "ckptd-page"), asyncio.Lock()
        static = resources.files(__package__) / "static"
        self._files = {name: (static / name).read_bytes() for name in _FILES}
        self._start = os.urandom(8)  # no ETag outlasts a restart
        self._templates = _environment(blake3(b"".join(self._files.values())).hexdigest(4))

    def routes(self, external_url: str | None) -> list[web.RouteDef]:
        """Return the routes, at the top and under the prefix of the external URL.

        Every link is relative, so a proxy may strip its prefix or pass it on.
        """
        prefix = prefix_of(external_url) if external_url else ""

        async def to_the_top(request: web.Request) -> web.Response:
            query = request.rel_url.raw_query_string
            top = f"./{prefix.rpartition('/')[2]}/"
            raise web.HTTPFound(f"{top}?{query}" if query else top)

        handlers: dict[str, Handler] = {"": self._front, "save": self._save}
        handlers |= {name: partial(self._file, name) for name in _FILES}
        routes = [
            web.get(f"{top}/{path}", h) for top in {"", prefix} for path, h in handlers.items()
        ]
        return routes + ([web.get(prefix, to_the_top)] if prefix else [])

    async def _file(self, name: str, request: web.Request) -> web.Response:
        headers = {"Cache-Control": "private, max-age=86400"}  # its URL has a digest
        return web.Response(body=self._files[name], content_type=_FILES[name], headers=headers)

    async def _front(self, request: web.Request) -> web.Response:
        source, query = self._source, Query(request, "./")
        if query["run"] not in ("", OTHER_RUNS):  # an alert may stand for many runs
            return await self._answer(request, query, RunView(source, self._runs, query))
        every = await self._run_order.all()
        found = await self._run_order.matching(query) if query["q"] else set()
        return await self._answer(request, query, Overview(source, self._runs, query, every, found))

    async def _save(self, request: web.Request) -> web.Response:
        query = Query(request, "save")
        view = UnjudgedView.of(self._source, query) or SaveView(self._source, self._runs, query)
        return await self._answer(request, query, view)

    async def _answer(self, request: web.Request, query: Query, view: View) -> web.Response:
        addresses, troubles = self._source.addresses, self._source.troubles()
        etag = f'"{blake3(self._start + ascii((view.state(), troubles)).encode()).hexdigest(8)}"'
        headers = {"ETag": etag, "Cache-Control": "no-store", "Content-Security-Policy": _POLICY}
        if request.headers.get("If-None-Match") == etag:
            return web.Response(status=304, headers=headers)
        commands = Commands(addresses.server(request), addresses.files)
        values = {"query": query, "troubles": troubles, "etag": etag, "commands": commands}
        status, template, finish = 200, view.template, view.finish
        async with self._turn:
            try:
                values |= await view.values()
            except web.HTTPNotFound as absence:
                status, template, finish = 404, "missing.html", dict
                values["reason"] = absence.text
            if values.get("is_provisional"):
                values["etag"] = headers["ETag"] = '"provisional"'
            html = await asyncio.get_running_loop().run_in_executor(
                self._thread,
                lambda: self._templates.get_template(template).render(values | finish()),
            )
        return web.Response(text=html, content_type="text/html", status=status, headers=headers)


def prefix_of(external_url: str) -> str:
    if not (match := _URL.fullmatch(external_url)):
        raise CkptdError(
            "--external-url takes the page's URL, such as https://proxy.example/ckptd/, with no "
            "password or query, and a path of letters, digits and '-_.~'."
        )
    return match[1]


def _environment(files_digest: str) -> jinja2.Environment:
    """Set up templates that escape all that they are given, even what is not printable."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": human_size,
        "short": shorten,
        "thousands": "{:,}".format,
        "number": words.number,
        "seconds": words.seconds,
        "moment": words.moment,
    }
    environment.globals |= {
        "release": __version__,
        "files_digest": files_digest,
        "plural": plural,
        "change": words.change,
        "label_in": words.label_in,
        "link": links.view,
        "is_broken": heat.is_broken,
        "ALARMS_IN_FULL": ALARMS_IN_FULL,
        "HEAT_MEASURES": heat.MEASURES,
        "HEAT_LEVELS": heat.LEVELS,
        "MESSAGE_LENGTH": MESSAGE_LENGTH,
        "RECENT": saves.RECENT,
        "SAMPLED": tensors.SAMPLED,
    }
    return environment
