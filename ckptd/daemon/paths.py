"""From the paths and links that clients give to the names of saves."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptd.layouts.candidates import Candidates
from ckptd.store import refs
from ckptd.system import places
from ckptd.types.errors import NoMatch
from ckptd.types.text import listing
from ckptd.watch.root import Root

_T = TypeVar("_T")


class Paths:
    """Looks at each path on the threads of its own root, so a dead mount holds up no other."""

    def __init__(self, roots: Sequence[Root], candidates: Candidates) -> None:
        self._roots, self._candidates = {root.name: root for root in roots}, candidates
        self._elsewhere = Root("", "")  # lends its threads to the paths of no root

    def root_of(self, name: str) -> Root | None:
        return self._roots.get(name.partition("/")[0])

    async def ask(self, question: Callable[[str], _T], path: str) -> _T:
        return await (self._written_in(path) or self._elsewhere).call(question, path)

    def _written_in(self, path: str) -> Root | None:
        return next((r for r in self._roots.values() if f"{path}/".startswith(f"{r.path}/")), None)

    async def locate(self, path: str) -> str | None:
        """The name of whatever a path leads to, if that is in a watched directory."""
        if (root := self._written_in(path)) and (name := await root.call(root.locate, path)):
            return name
        real = await self.ask(places.real, path)
        asked = [asyncio.create_task(root.call(root.locate, real)) for root in self._roots.values()]
        try:
            for answer in asyncio.as_completed(asked):
                if name := await answer:
                    return name
            return None
        finally:
            for task in asked:
                task.cancel()

    async def follow_links(self, ref: str) -> str:
        """Replace a path, or a link in a watched directory, by the name that it leads to."""
        base, pin = refs.split(ref)
        if refs.is_by_score(pin):  # the score's name may look like more of a path
            return f"{await self.follow_links(base)}@{pin}"
        if (root := self.root_of(ref)) is None:
            if not places.is_absolute(ref):
                return ref
            is_link = pin and "/" not in pin and await self.ask(os.path.islink, base)
            path = base if is_link and not await self.ask(os.path.lexists, ref) else ref
            return (await self.locate(path) or path) + ref[len(path) :]
        for name in dict.fromkeys((ref, base or ref)):
            if await root.call(os.path.lexists, path := root.path_of(name)):
                return (await self.locate(path) or name) + ref[len(name) :]
        return await self.locate(root.path_of(ref)) or ref

    async def identify(self, name: str, path: str) -> str:
        """The name of what a client has called `name`, which is at `path` on its own host."""
        named = root.path_of(name) if (root := self.root_of(name)) else ""
        path = places.without_file_scheme(name) if places.is_url(name) else path
        paths = [p for p in (named, path) if places.is_absolute(p) and "\0" not in p]
        present = [p for p in reversed(paths) if await self.ask(os.path.exists, p)]
        for option in dict.fromkeys(present + paths):
            if located := await self.locate(option):
                if self._candidates.barred(located):
                    raise NoMatch(
                        f"{located} has a temporary name or is excluded, so it is not judged."
                    )
                return located
        for option in present:
            if (real := await self.ask(os.path.realpath, option)) != option:
                name = f"{name}, which leads to {real},"
                break
        watched = listing([f"{root.name} ({root.path})" for root in self._roots.values()])
        raise NoMatch(
            f"{name or path} is not in a watched directory. "
            f"This daemon watches {watched or 'nothing'}."
        )
