"""Opening the checkpoint that a tool works on, and picking a part of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Mapping
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Save
from ckptd.layouts.survey import Surveyor
from ckptd.types.errors import BadCheckpoint, CkptdError, NoMatch, reason
from ckptd.types.report import Report, Status
from ckptd.types.text import listing
from ckptd.verify.examine import Request, examine_open


@contextlib.contextmanager
def opened(path: str, *, swap: bool = False, lenient: bool = False) -> Iterator[Save]:
    with contextlib.ExitStack() as stack:
        try:
            try:
                checkpoint = Surveyor().at(path)
                if checkpoint is None:
                    raise CkptdError(
                        f"{path} is a directory, but not one checkpoint. `ckptd check` lists "
                        "those in it."
                    )
                save = stack.enter_context(open_save(checkpoint, swap=swap, lenient=lenient))
            except (OSError, ValueError) as error:
                raise CkptdError(f"Cannot read {path}: {reason(error)}.") from None
            yield save
            save.ensure_unchanged()
        except SourceChanged:
            raise CkptdError(f"{path} changed while it was being read. Try again.") from None
        except (OtherFormat, Refusal) as stop:
            raise CkptdError(f"Cannot read {path}. {stop.finding.message}") from None


def require_sound(save: Save) -> Report:
    """Check every byte, and refuse what would give wrong numbers."""
    report = examine_open(save, Request(checkpoint=save.checkpoint)).report
    refuse_unless_sound(report)
    return report


def refuse_unless_sound(report: Report) -> None:
    is_backwards = any(item.code == "byte_order" for item in report.findings)
    if report.status not in (Status.VALID, Status.SUSPECT) or is_backwards:
        first = report.findings[0]
        error = BadCheckpoint if report.status in (Status.INVALID, Status.SUSPECT) else CkptdError
        raise error(f"{report.path} is {report.status}: {first.code}: {first.message} {first.hint}")


def select(root: Any, key: str | None) -> Any:
    """The node that a prefix of tensor names leads to. Its last step may be a dotted prefix too."""
    node, steps = root, key.removesuffix("/").split("/") if key else []
    for depth, step in enumerate(steps):
        below = tree.entries(node)
        exact = [child for name, child in below if name == step]
        dotted = [(name, child) for name, child in below if name and name.startswith(f"{step}.")]
        if len(exact) > 1:
            raise CkptdError(
                f"Several keys are spelt '{step}', so '{key}' cannot choose between them."
            )
        if exact:
            node = exact[0]
        elif dotted:
            node = Mapping(
                [
                    x
                    for name, child in dotted
                    for x in (tree.unescape_key(name[len(step) + 1 :]), child)
                ]
            )
        elif step or depth:  # else it is the slash that starts a JSON Pointer
            where = f"'{'/'.join(steps[:depth])}'" if depth else "The top"
            keys = listing([name or "" for name, _ in below], 12) or "nothing"
            raise NoMatch(f"There is no '{key}' in the checkpoint. {where} holds {keys}.")
    return node
