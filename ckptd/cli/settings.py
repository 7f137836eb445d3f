"""Where a setting comes from: its flag, then its `CKPTD_*` variable, then the TOML file."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ckptd.cli.output import note
from ckptd.types.errors import CkptdError, reason
from ckptd.types.findings import SUSPECT_CODES, Allowance

if TYPE_CHECKING:
    _Type = click.ParamType[Any]
else:
    _Type = click.ParamType  # not generic in older releases

_Command = TypeVar("_Command", bound=Callable[..., Any])
_OTHER_VARIABLES = {"CKPTD_CONFIG", "CKPTD_TRACEBACK"}
_LARGEST_FILE_BYTES = 1 << 20


def setting(flag: str, **options: Any) -> Callable[[_Command], _Command]:
    """An option that a variable or the file can set too."""
    variable = "CKPTD_" + flag.partition("/")[0].strip("-").replace("-", "_").upper()
    return click.option(
        flag, envvar=variable, **{"show_default": not options.get("is_flag"), **options}
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


class Seconds(_Type):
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
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(
            r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgtp])(i?))?b?", str(value).strip().lower()
        )
        if not match:
            self.fail(f"'{value}' is not a size, such as 500MB or 20GiB.", param, ctx)
        power = "kmgtp".index(match[2]) + 1 if match[2] else 0
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


class AllowRule(_Type):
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
    envvar_list_splitter = os.pathsep

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value or "\0" in value:
            self.fail("a directory cannot have an empty name.", param, ctx)
        return str(value)


def _anchored(text: str, base: Path, *, named: bool) -> str:
    name, equals, path = text.partition("=")
    if not (named and equals) or "/" in name or (base / text).is_dir():
        name, equals, path = "", "", text
    return name + equals + str(base / os.path.expanduser(path))


def _load(context: click.Context, _: click.Parameter, path: str | None) -> None:
    group = context.find_root().command
    assert isinstance(group, click.Group)
    every = (param for command in group.commands.values() for param in command.params)
    known = {str(p.envvar).removeprefix("CKPTD_").lower(): p for p in every if p.envvar}
    del known["config"]
    variables = {str(param.envvar) for param in known.values()} | _OTHER_VARIABLES
    for variable in os.environ.keys() - variables:
        # Only near misses: Kubernetes makes up such names for a Service that is called ckptd.
        if variable.startswith("CKPTD_") and (
            near := difflib.get_close_matches(variable, variables, 1, 0.88)
        ):
            note(f"{variable} is not a setting, and is ignored. Did you mean {near[0]}?")
    if path is None:
        return
    context.default_map = {}
    for key, value in _read(path).items():
        param = known.get(key.replace("-", "_"))
        if param is None:
            advice = " Settings go at the top, in no table." if isinstance(value, dict) else ""
            raise CkptdError(
                f"{path} has the unknown key '{key}'.{advice or suggestion(key, known)}"
            )
        if param.name in context.default_map:
            raise CkptdError(f"{path} sets '{key}' twice.")
        context.default_map[str(param.name)] = _checked(path, key, value, param)


def _read(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
        if len(data) > _LARGEST_FILE_BYTES:
            raise CkptdError(f"{path} is over 1 MiB, too large for a config file.")
        return tomllib.loads(
            data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except OSError as error:
        raise CkptdError(f"Cannot read the config file {path}: {reason(error)}.") from None
    except UnicodeDecodeError as error:
        raise CkptdError(f"{path} is not UTF-8 text, at byte {error.start:,}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CkptdError(f"{path} is not valid TOML: {error}.") from None


def _checked(path: str, key: str, value: Any, param: click.Parameter) -> str | list[str]:
    """The value as it would be typed on the command line."""
    several = param.multiple or param.nargs == -1
    items = value if several and isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise CkptdError(
            f"'{key}' in {path} takes {'a list of strings' if several else 'one value'}."
        )
    takes_text = isinstance(param.type, Directory | AllowRule) or param.type is click.STRING
    if takes_text and not all(isinstance(item, str) for item in items):
        raise CkptdError(f"'{key}' in {path} takes text, in quotes.")
    texts = [str(item) for item in items]
    try:
        for text in texts:
            param.type.convert(text, None, None)
    except click.BadParameter as error:
        raise CkptdError(f"'{key}' in {path} is wrong: {error.message}") from None
    if isinstance(param.type, Directory):
        texts = [_anchored(text, Path(path).absolute().parent, named=several) for text in texts]
    return texts if several else texts[0]


config = click.option(
    "--config",
    envvar="CKPTD_CONFIG",
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A TOML file of settings.",
)


def judging(command: _Command) -> _Command:
    """The settings that `serve` and `check` share."""
    for option in (
        setting(
            "--allow",
            type=AllowRule(),
            multiple=True,
            help="Accept a suspect finding in the runs and tensors that these globs match.",
        ),
        setting("--exclude", metavar="GLOB", multiple=True, help="Never judge these names."),
        setting(
            "--include",
            metavar="GLOB",
            multiple=True,
            help="Judge these names, whatever they look like.",
        ),
    ):
        command = option(command)
    return command
