"""Opening the checkpoint that a tool works on."""

import contextlib
from collections.abc import Iterator

from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Save
from ckptd.layouts.survey import Surveyor
from ckptd.types.errors import BadCheckpoint, CkptdError, reason
from ckptd.types.report import SERVABLE, Finding, Report, Status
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
    if report.status not in SERVABLE or is_backwards:
        error = BadCheckpoint if report.status in (Status.INVALID, Status.SUSPECT) else CkptdError
        raise error(describe(report, report.findings[0]))


def describe(report: Report, item: Finding) -> str:
    return f"{report.path} is {report.status}: {item.code}: {item.message} {item.hint}"
