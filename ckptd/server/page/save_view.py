"""A save: its findings, its files, what changed since the one before, and its tensors."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web

from ckptd.layouts import names
from ckptd.server.page import heat, saves, tensors
from ckptd.server.page.paging import Page, Query, searchable
from ckptd.server.page.run_view import layers_of
from ckptd.server.page.saves import RunSaves, Save
from ckptd.server.page.source import Original, Source
from ckptd.server.page.tensors import Contents, JoinedTensor, LocalMirror, Statistics
from ckptd.types.manifest import MirrorFile
from ckptd.types.report import SERVABLE, Finding
from ckptd.types.text import human_size, printable

_TENSORS_A_PAGE = 100
_FILES_A_PAGE = 50
_MOST_BRANCHES = 96


class FileRow(NamedTuple):
    path: str
    size_bytes: int | None  # None if it is not there, or no longer known
    faults: list[Finding]


class SaveView:
    """The view of a save, for one request. Event loop only, but for `finish`."""

    template = "save.html"

    def __init__(self, source: Source, runs: RunSaves, query: Query) -> None:
        self._source, self._runs, self._query = source, runs, query
        self._records = source.catalog.by_name[query["name"]]
        self._run = self._records[0].run if self._records else _run_above(source, query["name"])

    def state(self) -> object:
        return saves.fingerprint(self._source.catalog, self._run)

    async def values(self) -> dict[str, Any]:
        source, name, version = self._source, self._query["name"], self._query["version"]
        found = await self._runs.whole(self._run)
        members = (saves.of_record(source.catalog, r, self._run, None) for r in self._records)
        named = [*(save for save in found.listed if save.name == name), *members]
        if (save := next((s for s in named if s.key.startswith(version)), None)) is None:
            raise web.HTTPNotFound(text=f"The daemon knows of no such save of {printable(name)}.")
        series = [each for each in found.listed if each.series == save.series]
        older = [each for each in series if each.rank < save.rank]
        newer = [each for each in series if each.rank > save.rank]
        before = next((each for each in older if each.report.status in SERVABLE), None)
        record = next((each for each in self._records if each.save == save.key), None)
        self._save, self._directories = save, [self._mirror_of(each) for each in (save, before)]
        self._original = Original()
        if record and not self._directories[0]:
            self._original = await source.original(record)
        return {
            "is_provisional": self._original.is_being_read,
            "run": self._run,
            "save": save,
            "before": before,
            "older": older[0] if older else None,
            "newer": newer[-1] if newer else None,
            "way_back": next((s for s in older if s.is_good and s.can_be_fetched), None),
            "path": source.path_of(record) if record else None,
            "layers": heat.most_moved((await layers_of(source, [save]))[0]),
        }

    def _mirror_of(self, save: Save | None) -> Path | None:
        ledger = self._source.ledger
        is_here = save and save.key in ledger.catalog.mirror_bytes
        return ledger.disk.mirror(save.key) if save and is_here else None

    def finish(self) -> dict[str, Any]:
        mirror, before = map(_opened, self._directories)
        contents = mirror.contents if mirror else self._original.contents
        files = contents.files if contents else self._original.files
        by_remedy = groupby(self._save.report.findings, lambda item: (item.code, item.hint))
        values: dict[str, Any] = {
            "files": Page(_file_rows(self._save, files), _FILES_A_PAGE, self._query, "files"),
            "findings": [list(alike) for _, alike in by_remedy],
            "has_listing": bool(files),
            "contents": contents,
            "differences": None,
        }
        if contents and before and self._save.report.status in SERVABLE:
            values["differences"] = tensors.differences(before.contents, contents)
        return values | (self._tree(contents, mirror, before) if contents else {})

    def _tree(
        self, contents: Contents, mirror: LocalMirror | None, before: LocalMirror | None
    ) -> dict[str, Any]:
        query, under = self._query, self._query["under"]
        chosen = [tensor for tensor in contents.in_order if tensor.name.startswith(under)]
        lost = Counter(tensor.name for tensor in contents.tensors if tensor.why_lost)
        blamed = {f.tensor: f for f in reversed(self._save.faults) if f.tensor not in lost}

        def is_found(tensor: JoinedTensor) -> bool:
            mark = blamed[tensor.name].code if tensor.name in blamed else tensor.why_lost and "lost"
            size = [human_size(tensor.size_bytes)] if tensor.form else []
            return query.finds(searchable([tensor.name, tensor.form, mark], amounts=size))

        if query["q"]:
            chosen = list(filter(is_found, chosen))
        page, (stem, branches) = Page(chosen, _TENSORS_A_PAGE, query), tensors.branches(chosen)
        return {
            "page": page,
            "rows": [
                (tensor, mirror and _statistics(tensor, mirror, before)) for tensor in page.items
            ],
            "stem": stem,
            "trail": list(tensors.trail(stem or under)),
            "branches": branches[:_MOST_BRANCHES],
            "branch_count": len(branches),
            "chosen_bytes": sum(tensor.own_bytes for tensor in chosen),
            "blamed": blamed,
            "lost_count": lost.total(),
            "has_statistics": mirror is not None,
            "is_compared": bool(mirror and before),
        }


def _run_above(source: Source, name: str) -> str:
    """Guess the run of a save that only the history knows. It may lie in a step directory."""
    run = above = names.run_of(name)
    while above and not source.catalog.by_run[above]:
        above = above.rpartition("/")[0]
    return above or run


def _opened(directory: Path | None) -> LocalMirror | None:
    """Read a mirror's contents, or return None: retention may take it at any time."""
    with contextlib.suppress(OSError, ValueError):
        return LocalMirror(directory, tensors.of_mirror(directory)) if directory else None
    return None


def _statistics(
    tensor: JoinedTensor, mirror: LocalMirror, before: LocalMirror | None
) -> Statistics | None:
    with contextlib.suppress(OSError):
        return tensors.statistics(tensor, mirror, before)
    return None


def _file_rows(save: Save, files: Sequence[MirrorFile]) -> list[FileRow]:
    """List a save's files. Those with a fault come first, whether or not they are there."""
    faults: dict[str, list[Finding]] = defaultdict(list)
    for item in save.faults:
        if item.file:
            faults[item.file].append(item)
    sizes = dict.fromkeys(faults) | dict(files)
    return [FileRow(path, size, faults.get(path, [])) for path, size in sizes.items()]
