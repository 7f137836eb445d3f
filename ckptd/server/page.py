"""The status page. It has no script, and the template escapes everything that it is given."""

import asyncio
import contextlib
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote

import jinja2
from aiohttp import web

from ckptd._version import __version__
from ckptd.formats import dtypes
from ckptd.layouts import names
from ckptd.server.calls import Backend, ClusterBackend
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.space import Usage
from ckptd.types.manifest import TensorEntry
from ckptd.types.report import SERVABLE, Report
from ckptd.types.text import human_size, plural, printable, shorten

_RUNS_A_PAGE = 25
_SAVES_A_RUN = 8  # on the front page
_MOST_SAVES = 500
_MOST_TENSORS = 5000
_DEEPEST = 8


class Run(NamedTuple):
    """One run's rows on the front page."""

    name: str
    reports: list[Report]  # newest first
    is_alarmed: bool

    @property
    def timeline(self) -> list[tuple[float, Report]]:
        """Each save's place, in percent. A bad one is drawn last, so that nothing hides it."""
        shown = self.reports[:_MOST_SAVES]
        times = [report.saved_at or 0 for report in shown]
        first, span = min(times), max(times) - min(times)
        placed = [(100 * (at - first) / span if span else 100.0) for at in times]
        return sorted(zip(placed, shown, strict=True), key=lambda p: p[1].status != "valid")


class Branch:
    """A level of the tree of tensor names."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.branches: dict[str, Branch] = {}
        self.leaves: list[tuple[str, TensorEntry, int]] = []


@dataclass(eq=False)
class Page:
    """Gathers a view's values on the event loop, and renders it on a thread."""

    _backend: Backend
    _ledger: Ledger
    _usage: Callable[[], Usage]
    _server: Callable[[], str]
    _elsewhere: ClusterBackend | None

    def __post_init__(self) -> None:
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            finalize=lambda value: shorten(printable(value), 4000) if type(value) is str else value,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"size": human_size, "when": _when, "url": _url}
        self._templates.globals |= {"version": __version__, "plural": plural, "SERVABLE": SERVABLE}

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/", self._front), web.get("/save", self._save)]

    async def _front(self, request: web.Request) -> web.Response:
        query, catalog = _query(request), self._backend.catalog
        by_run: dict[str, list[Report]] = {}
        for report in await self._backend.list(""):
            by_run.setdefault(names.run_of(report.name or ""), []).append(report)
        runs = [Run(run, reports, bool(catalog.alarms(run))) for run, reports in by_run.items()]
        runs.sort(key=lambda run: not run.is_alarmed)
        chosen = [run for run in runs if run.name == query.get("run", run.name)]
        page = int(query["page"]) if re.fullmatch("[0-9]{1,6}", query.get("page", "")) else 0
        page = min(page, (len(chosen) - 1) // _RUNS_A_PAGE) if chosen else 0
        return await self._render(
            request,
            "front.html",
            runs=chosen[page * _RUNS_A_PAGE :][:_RUNS_A_PAGE],
            run_count=len(runs),
            alarms=sum(run.is_alarmed for run in runs),
            page=page,
            has_more=len(chosen) > (page + 1) * _RUNS_A_PAGE,
            shown=_MOST_SAVES if "run" in query else _SAVES_A_RUN,
            usage=self._usage(),
            nodes=self._elsewhere.nodes() if self._elsewhere else [],
        )

    async def _save(self, request: web.Request) -> web.Response:
        query, catalog = _query(request), self._backend.catalog
        records = catalog.by_name[query.get("name", "")]
        record = next((r for r in records if r.version == query.get("version", "")), None)
        if record is None:
            raise web.HTTPNotFound(text="There is no such save.\n")
        tree, devices = Branch(), Counter[str]()
        with contextlib.suppress(Rotten, OSError):
            if self._ledger.catalog.is_mirrored(record):
                directory = self._ledger.disk.mirror(record.version)
                await asyncio.to_thread(lambda: _grow(tree, devices, Mirror(directory)))
        return await self._render(
            request,
            "save.html",
            report=catalog.report(record),
            run=names.run_of(record.name),
            tree=tree,
            devices=devices,
            most=_MOST_TENSORS,
        )

    async def _render(self, request: web.Request, template: str, **values: Any) -> web.Response:
        host, _, port = self._server().rpartition(":")
        if host in ("0.0.0.0", "[::]"):
            host = request.host.rpartition(":")[0] or request.host

        def command(report: Report) -> str:
            ref = f"{report.name}@{(report.version or '')[:12]}"
            leaf = names.leaf_of(report.name or "")
            words = ["--server", f"{host}:{port}", *["--"] * ref.startswith("-"), ref, f"./{leaf}"]
            return "ckptd fetch " + " ".join(map(_for_a_shell, words))

        render = self._templates.get_template(template).render
        html = await asyncio.to_thread(render, command=command, **values)
        return web.Response(text=html, content_type="text/html")


def _grow(tree: Branch, devices: Counter[str], mirror: Mirror) -> None:
    def sized() -> Iterator[tuple[TensorEntry, int]]:
        for tensor in (t for page in mirror.pages() for t in page.tensors):
            size_bytes = dtypes.lookup(tensor.dtype).bits * math.prod(tensor.shape) // 8
            devices[tensor.device or "not recorded"] += size_bytes
            yield tensor, size_bytes

    tensors = sized()
    for tensor, size_bytes in islice(tensors, _MOST_TENSORS):
        *steps, leaf = tensor.name.split("/", _DEEPEST)
        branch = tree
        for step in steps:
            branch = branch.branches.setdefault(step, Branch())
            branch.size_bytes += size_bytes
        branch.leaves.append((leaf, tensor, size_bytes))
    for _ in tensors:  # the totals count them all
        pass


def _query(request: web.Request) -> dict[str, str]:
    fields = parse_qs(request.rel_url.raw_query_string, errors="surrogateescape")
    return {key: values[0] for key, values in fields.items()}


def _url(text: str | None) -> str:
    return quote(os.fsencode(text or ""), safe="/")


def _when(seconds: float | None) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds or 0, UTC):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):
        return "?"


def _for_a_shell(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in os.fsencode(word)
    )
    return f"$'{''.join(spelt)}'"
