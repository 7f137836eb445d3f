"""`{latest}`, `{step}` and `{name}` in the user's command. Pure."""

import os
import re
from collections.abc import Mapping, Sequence

from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

_PLACEHOLDER = re.compile(r"\{latest\}|(?<![${])\{(?:step|name)\}(?!\})")  # a shell has ${name}
_ESCAPED = re.compile(r"\{(\{(?:step|name)\})\}")
_TEMPLATE = re.compile(r"(?<![${])\{(?!(?:latest|step|name)\})\w+(:[^{}]*)?\}")  # as {epoch} is
_PYTHON = re.compile(r"""\bf['"]|\.format\(""")
_OPTION = re.compile(r"--?[^\W\d][^=]*")  # and so not `--`, `-1` or `--lr=3`
_SEPARATOR = re.compile(r"[\s,;&|]")
_MAX_RESTARTS = re.compile(r"--max[-_]restarts[= ]0*[1-9]")


def _found_in(argument: str) -> list[str]:
    """In Python, or a trainer's own template such as `{epoch}-{step}`, only `{latest}` counts."""
    is_template = _TEMPLATE.search(argument) or _PYTHON.search(argument)
    return [
        word for word in _PLACEHOLDER.findall(argument) if word == "{latest}" or not is_template
    ]


def has_placeholder(command: Sequence[str]) -> bool:
    return any(map(_found_in, command))


def require_usable(command: Sequence[str]) -> None:
    """Refuse a command that would get a wrong save, before anything is started."""
    if found := _found_in(command[0]):
        raise CkptdError(f"The command's first word cannot hold {found[0]}.")
    words = [os.path.basename(word) for argument in command for word in argument.split()]
    is_torchrun = {"torchrun", "torch.distributed.run", "torch.distributed.launch"} & {*words}
    if is_torchrun and has_placeholder(command) and _MAX_RESTARTS.search(" ".join(command)):
        raise CkptdError(
            "Under torchrun's --max-restarts, a worker that is restarted gets the save of the "
            "first start again. Leave that out, and use `ckptd run --restarts N`."
        )


def filled(command: Sequence[str], values: Mapping[str, object] | None) -> list[str]:
    """Put in the chosen save's values. With no save, leave out the arguments that ask for one."""
    kept = []
    for argument, following in zip(command, [*command[1:], ""], strict=True):
        found = _found_in(argument)
        if values is not None:
            kept.append(_fill(argument, found, values))
        elif found and _SEPARATOR.search(argument):
            raise CkptdError(
                f"There is no save yet, and '{shorten(argument, 80)}' holds more than {found[0]}, "
                "so it cannot be left out. Give that setting an argument of its own, or read "
                "$CKPTD_LATEST in a script."
            )
        elif not (found or (_found_in(following) and _takes(argument, following))):
            kept.append(_ESCAPED.sub(r"\1", argument))
    return kept


def _takes(option: str, value: str) -> bool:
    return bool(_OPTION.fullmatch(option)) and not (value.startswith("-") or "=" in value)


def _fill(argument: str, found: Sequence[str], values: Mapping[str, object]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        if match[0] in found and values[match[0]] is None:
            raise CkptdError(
                f"Neither the name nor the contents of {values['{latest}']} give a step."
            )
        return str(values[match[0]]) if match[0] in found else match[0]

    return re.sub(f"{_ESCAPED.pattern}|{_PLACEHOLDER.pattern}", value, argument)
