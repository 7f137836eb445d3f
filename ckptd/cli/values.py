"""The kinds of value that settings take."""

import math
import os
import re
from typing import TYPE_CHECKING, Any

import click

from ckptd.system import places
from ckptd.types.findings import SUSPECT_CODES, Allowance
from ckptd.types.text import size_in

if TYPE_CHECKING:
    _Type = click.ParamType[Any]
else:
    _Type = click.ParamType  # not generic in older releases


class Seconds(_Type):
    """A duration, with a floor."""

    name = "seconds"

    def __init__(self, least: float = 0) -> None:
        self._least = least

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = float(value)
        except ValueError:
            seconds = math.nan
        if not self._least <= seconds <= 1e9:
            self.fail(f"'{value}' is not a number of seconds, {self._least:g} or more.", param, ctx)
        return seconds


class Size(_Type):
    """Bytes, with or without a decimal or binary unit."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if (size := size_in(str(value))) is None:
            self.fail(f"'{value}' is not a size, such as 500MB or 20GiB.", param, ctx)
        return size


class AllowRule(_Type):
    """A suspect code, then globs for the runs and tensors that it is accepted in."""

    name = "code[:run[:tensor]]"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Allowance:
        code, *globs = str(value).split(":", 2)
        if code not in SUSPECT_CODES:
            self.fail(f"'{code}' is not one of {', '.join(SUSPECT_CODES)}.", param, ctx)
        return Allowance(code, *(glob or "*" for glob in globs))


class Directory(_Type):
    """A directory, or NAME=DIR. In the file, a relative one starts where the file is."""

    name = "dir"

    def split_envvar_value(self, rv: str) -> list[str]:
        """Split a list of directories as PATH is split, but not after a URL's scheme."""
        return re.split(f"{os.pathsep}(?!//)", rv)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value or "\0" in value:
            self.fail("a path cannot be empty.", param, ctx)
        if param and param.name != "watch" and places.is_url(value):
            self.fail(f"'{value}' is a URL, and only a path will do here.", param, ctx)
        return str(value)


class File(Directory):
    """A file. In the config file, a relative one starts where that is."""

    name = "file"


class KeepBest(_Type):
    """How many saves to keep, by which number, and whether higher is better."""

    name = "n:key[:max]"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, str, bool]:
        match = re.fullmatch(r"([0-9]{1,9}):(.+?)(?::(min|max))?", str(value))
        if not match:
            self.fail(f"'{value}' is not like 3:eval_loss or 3:accuracy:max.", param, ctx)
        return int(match[1]), match[2], match[3] == "max"
