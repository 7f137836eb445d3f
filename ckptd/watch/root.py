"""A watched directory, and how its paths and names map to each other."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ckptd.types.errors import CkptdError


@dataclass(frozen=True)
class Root:
    """A watched directory, and the first part of the names in it."""

    name: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Root:
        """`DIR` or `NAME=DIR`. A directory that exists may have `=` in its own name."""
        name, equals, path = text.partition("=")
        if not equals or "/" in name or os.path.isdir(text):
            name, path = os.path.basename(os.path.abspath(os.path.expanduser(text))), text
        if not path or name in ("", ".", ".."):
            raise CkptdError(f"'{text}' lacks a name or a directory. Write it as NAME=DIR.")
        return cls(name, os.path.abspath(os.path.expanduser(path)))

    def name_of(self, relative_path: str) -> str:
        return f"{self.name}/{relative_path}" if relative_path else self.name

    def path_of(self, name: str) -> str:
        return self.path + name.removeprefix(self.name)

    def locate(self, path: str) -> str | None:
        """The name of whatever a path leads to, if that is in this directory."""
        real, top = Path(os.path.realpath(path)), os.path.realpath(self.path)
        return (
            "/".join((self.name, *real.relative_to(top).parts))
            if real.is_relative_to(top)
            else None
        )
