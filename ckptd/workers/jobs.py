"""The functions that run in a checking worker."""

from pathlib import Path

from ckptd.formats.reader import FileReader
from ckptd.store import mirrors
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.errors import CkptdError
from ckptd.verify.examine import Outcome, Request
from ckptd.workers import outlines
from ckptd.workers.throttle import ReadRate, Throttle


def examine_into(
    request: Request, directory: Path | None, rate: ReadRate
) -> tuple[Outcome | None, bool]:
    FileReader.after_read = Throttle(rate)
    try:
        return mirrors.examine_into(request, directory)
    finally:
        FileReader.after_read = None


def scrub(directory: Path) -> str:
    """What is wrong with a mirror, if anything."""
    try:
        Mirror(directory).verify()
    except Rotten as rot:
        return str(rot)
    return ""


def outline(directory: Path, name: str, select: str) -> bytes | Rotten | CkptdError:
    try:
        return outlines.outline(Mirror(directory), name, select)
    except (Rotten, CkptdError) as error:
        return error
