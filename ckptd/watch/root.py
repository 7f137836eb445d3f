"""A watched directory, and how its paths and names map to each other."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ckptd.system import places
from ckptd.system.object_store import ObjectStore
from ckptd.types.errors import CkptdError

_THREADS = 8

_T = TypeVar("_T")


@dataclass(frozen=True)
class Root:
    """A watched directory or prefix in an object store, and the first part of the names in it."""

    name: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Root:
        """`[NAME=]DIR` or `[NAME=]URL`. A directory that exists may have `=` in its own name."""
        name, equals, path = text.partition("=")
        if is_unnamed := not equals or "/" in name or os.path.isdir(text):
            path = text
        if places.is_url(path):
            ObjectStore(path, create=False)  # refuses other schemes, and credentials
        place = places.absolute(os.path.expanduser(places.without_file_scheme(path)))
        name = os.path.basename(place) if is_unnamed else name
        if not path or name in ("", ".", ".."):
            raise CkptdError(f"'{text}' lacks a name or a directory. Write it as NAME=DIR.")
        return cls(name, place)

    @property
    def is_prefix(self) -> bool:
        return places.is_url(self.path)

    def name_of(self, relative_path: str) -> str:
        return f"{self.name}/{relative_path}" if relative_path else self.name

    def path_of(self, name: str) -> str:
        return self.path + name.removeprefix(self.name)

    def locate(self, path: str) -> str | None:
        """The name of whatever a path leads to, if that is in this directory."""
        below = places.below(self.path, path)
        return None if below is None else self.name_of(below)

    async def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Make a call on its file system. That may hang, so each root has threads of its own."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "ckptd-root")
