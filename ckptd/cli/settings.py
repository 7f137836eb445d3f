"""Where a setting comes from: its flag, then its `CKPTD_*` variable, then the TOML file."""

import difflib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ckptd.cli.output import note
from ckptd.cli.values import AllowRule, Directory, File, Seconds
from ckptd.system import places
from ckptd.types.errors import CkptdError, reason

if TYPE_CHECKING:
    from ckptd.layouts.candidates import Candidates

_Command = TypeVar("_Command", bound=Callable[..., Any])
_OTHER_VARIABLES = {"CKPTD_CONFIG", "CKPTD_SAVE_MEMORY", "CKPTD_TRACEBACK"}
_LARGEST_FILE_BYTES = 1 << 20
_RUNS = "runs"
RETENTION_KEYS, _LAYOUT_KEYS = ("keep_last", "keep_every", "keep_best"), ("checkpoint", "require")
_RULE_KEYS = RETENTION_KEYS + _LAYOUT_KEYS
CREDENTIALS = ("tls_ca", "token_file", "client_cert", "client_key")  # in `Credentials.load`'s order


def setting(flag: str, **options: Any) -> Callable[[_Command], _Command]:
    """Return an option that a `CKPTD_*` variable or the config file can set too."""
    variable = "CKPTD_" + flag.partition("/")[0].strip("-").replace("-", "_").upper()
    return click.option(
        flag, envvar=variable, **{"show_default": not options.get("is_flag"), **options}
    )


def seconds(flag: str, default: int, help: str, least: float = 0) -> Callable[[_Command], _Command]:
    return setting(flag, type=Seconds(least), default=default, help=help)


def count(flag: str, default: int, help: str, least: int = 1) -> Callable[[_Command], _Command]:
    return setting(flag, type=click.IntRange(least), metavar="N", default=default, help=help)


def suggestion(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


def _anchored(text: str, base: Path, *, named: bool) -> str:
    """Make a path from the config file start at `base`, keeping any `NAME=` before it."""
    name, equals, path = text.partition("=")
    if not (named and equals) or "/" in name or (base / text).is_dir():
        name, equals, path = "", "", text
    return text if places.is_url(path) else name + equals + str(base / os.path.expanduser(path))


def _load(context: click.Context, _: click.Parameter, path: str | None) -> None:
    """Warn of misspelt variables, and make the config file's values the command's defaults."""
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
    content = _read(path)
    context.meta[_RUNS] = _rules(path, content.pop(_RUNS, {}), known)
    for key, value in content.items():
        param = known.get(key.replace("-", "_"))
        if param is None:
            advice = " Settings go at the top, in no table." if isinstance(value, dict) else ""
            raise CkptdError(
                f"{path} has the unknown key '{key}'.{advice or suggestion(key, known)}"
            )
        if param.name in context.default_map:
            raise CkptdError(f"{path} sets '{key}' twice.")
        context.default_map[str(param.name)] = _checked(path, key, value, param)


def _rules(
    path: str, tables: Any, known: dict[str, click.Parameter]
) -> list[tuple[str, dict[str, Any]]]:
    if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise CkptdError(
            f"'{_RUNS}' in {path} takes a table for each glob, such as [{_RUNS}.\"runs/gpt\"]."
        )
    rules = []
    for glob, table in tables.items():
        rule = {}
        for key, value in table.items():
            if (name := key.replace("-", "_")) not in _RULE_KEYS:
                advice = suggestion(key, _RULE_KEYS) or f" It takes {', '.join(_RULE_KEYS)}."
                raise CkptdError(
                    f"The table for {glob} in {path} has the unknown key '{key}'.{advice}"
                )
            param = known[name]
            text = _checked(path, key, value, param)
            rule[name] = text if param.multiple else param.type.convert(text, None, None)
        rules.append((glob.rstrip("/"), rule))
    return rules


def rules_by_run(keys: Iterable[str]) -> list[tuple[str, dict[str, Any]]]:
    """Return each glob of the config file's `runs` tables, with these of its keys."""
    rules = click.get_current_context().meta.get(_RUNS, [])
    return [(glob, {key: rule[key] for key in keys if key in rule}) for glob, rule in rules]


def candidates(options: dict[str, Any]) -> "Candidates":
    from ckptd.layouts.candidates import Candidates

    globs = {key: options[key] for key in ("include", "exclude", *_LAYOUT_KEYS)}
    node_local = bool(options.get("node_local"))
    return Candidates(**globs, by_run=rules_by_run(_LAYOUT_KEYS), node_local=node_local)


def _read(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
        if len(data) > _LARGEST_FILE_BYTES:
            raise CkptdError(f"{path} is over 1 MiB, too large for a config file.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise CkptdError(f"Cannot read the config file {path}: {reason(error)}.") from None
    except UnicodeDecodeError as error:
        raise CkptdError(f"{path} is not UTF-8 text, at byte {error.start:,}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CkptdError(f"{path} is not valid TOML: {error}.") from None


def _checked(path: str, key: str, value: Any, param: click.Parameter) -> str | list[str]:
    """Check a value from the config file, and return it as it would be typed."""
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
        base = Path(path).absolute().parent
        is_word = param.name == "tls_ca" and texts == ["system"]
        texts = texts if is_word else [_anchored(text, base, named=several) for text in texts]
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


def credentials(command: _Command) -> _Command:
    """Add the options for the files that a client shows to a daemon, or checks it by."""
    for option in (
        setting("--client-key", type=File(), help="Its key."),
        setting("--client-cert", type=File(), help="A certificate, for mutual TLS."),
        setting("--token-file", type=File(), help="Holds the token to send."),
        setting("--tls-ca", type=File(), help="Use TLS, and trust this CA; or `system`."),
    ):
        command = option(command)
    return command


def judging(command: _Command) -> _Command:
    """Add the settings that `serve` and `check` share."""
    allow = "Accept a suspect finding in the runs and tensors that these globs match."
    include = "Judge these names, whatever they look like."
    checkpoint = "Each directory that matches is one checkpoint."
    require = "A directory checkpoint is not whole without a match below it."
    for option in (
        setting("--allow", type=AllowRule(), multiple=True, help=allow),
        setting("--exclude", metavar="GLOB", multiple=True, help="Never judge these names."),
        setting("--include", metavar="GLOB", multiple=True, help=include),
        setting("--require", metavar="GLOB", multiple=True, help=require),
        setting("--checkpoint", metavar="GLOB", multiple=True, help=checkpoint),
    ):
        command = option(command)
    return command
