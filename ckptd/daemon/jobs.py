"""The functions that run in a checking worker."""

from pathlib import Path

from ckptd.store import outlines
from ckptd.store.mirrors import examine_into
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.errors import CkptdError

__all__ = ["examine_into", "outline", "scrub"]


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
