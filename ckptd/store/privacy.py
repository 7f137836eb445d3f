"""Who may enter a store. It holds copies of saves, and these may be private.

The mode of the store's own directory decides. It is its owner's alone, unless that gives the group
access and others none. A directory that is not ours to close, such as a volume or one with other
files, stays as it is, and each thing of the store's in it is closed instead.
"""

import contextlib
import logging
import os
import re
import stat
from pathlib import Path

_OTHERS, _ALL_BUT_THE_OWNER = stat.S_IRWXO, stat.S_IRWXG | stat.S_IRWXO
_MARK = "private"  # the mode is the owner's choice. Earlier releases took it from the run or umask
_OWN = re.compile(
    r"(attempts|authors|evaluating|figures|fleet|forgotten|format|gathered|gone|history|hosts"
    r"|interests|job|lock|log|marks|mirrors|names|node|outbox|pace|preexisting|private|resume"
    r"|rotten|scores|server|set-aside|settings|staging|turn|verdicts|watched)(\.(json|jsonl|log|server))?(\.new|\.1)?"
)

log = logging.getLogger(__name__)


def make_private(store: Path) -> None:
    """Make a store's directory, or close one that is there. Raises OSError if it cannot be made."""
    store.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    mode, names = store.stat().st_mode, set(os.listdir(store)) - {".gitignore", "lost+found"}
    own, is_store = set(filter(_OWN.fullmatch, names)), "format" in names
    unchosen = _ALL_BUT_THE_OWNER if is_store and _MARK not in names else _OTHERS
    with contextlib.suppress(OSError):
        if mode & unchosen and own == names and not mode & stat.S_ISVTX:
            _close(store)
        if not is_open(store) and _MARK not in names and os.geteuid() in (0, store.stat().st_uid):
            (store / _MARK).touch()
    if is_store and is_open(store):
        for name in own:
            with contextlib.suppress(OSError):
                _close(store / name)
        if "mirrors" in own and is_open(store / "mirrors"):
            log.warning("Other users can read the store %s, whose mode cannot be set.", store)


def is_own(name: str) -> bool:
    """Whether a store makes such a thing at its top."""
    return _OWN.fullmatch(name) is not None


def _close(path: Path) -> None:
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_ALL_BUT_THE_OWNER)


def is_open(store: Path) -> bool:
    return bool(store.stat().st_mode & _OTHERS)


def withheld(store: Path) -> int:
    """Return the bits to leave out of a mode, for something that is as private as the store."""
    is_shared = store.stat().st_mode & stat.S_IRWXG and not is_open(store)
    return _OTHERS if is_shared else _ALL_BUT_THE_OWNER


def hand_over(copy: Path, origin: Path, store: Path) -> None:
    """Make a mirror's copy writable, and no less private than the save at `origin` was.

    A mirror does not say who could read its source. So each part takes after what is still in its
    place, or else is as private as the store. What root restores belongs to the folder's owner.
    """
    for path in (*copy.rglob("*"), copy):
        own, model = path.stat(), (origin if origin.is_dir() else origin.parent).stat()
        mode = stat.S_IMODE(own.st_mode) & ~withheld(store)
        with contextlib.suppress(OSError):
            there = (origin / path.relative_to(copy)).stat()
            if stat.S_IFMT(there.st_mode) == stat.S_IFMT(own.st_mode):
                model, mode = there, stat.S_IMODE(there.st_mode)
        try:
            os.chown(path, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
        except OSError:  # then its group is not the one that the mode was meant for
            mode &= ~stat.S_IRWXG
        path.chmod(mode | own.st_mode & stat.S_IRWXU | stat.S_IWUSR)


def how_to_share(store: Path) -> str:
    return (
        f"Its owner can let a group in with `chgrp -R GROUP {store}` and `chmod -R g+rX {store}`, "
        "or g+rwX to let it change things."
    )
