"""A followed link, and the versions behind it.

They live in a hidden directory beside the link, each under its own digits. The one that the link
had before is kept too, for whoever is still reading it.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from ckptd.client.fetch import as_plain_error
from ckptd.client.following.commands import LocalVersion
from ckptd.system.durable import move_into_place, new_file, swap_into_place, sync_directory
from ckptd.types.errors import CkptdError
from ckptd.types.report import Report


class VersionFolder:
    """The followed link, and the hidden directory of versions beside it.

    A file lock makes this their only writer. It keeps nothing in memory.
    """

    def __init__(self, dest: str) -> None:
        self.link = Path(os.path.abspath(dest))
        self.home = self.link.with_name(f".{self.link.name}.ckptd")
        self._taken = self.home / "taken"

    @contextlib.contextmanager
    def ownership(self) -> Iterator[str]:
        """Lock the directory, and yield the follower's id.

        The id outlasts a restart, but not a copy of the directory to another host.
        """
        link = self.link
        with contextlib.ExitStack() as stack:
            with as_plain_error(str(link)):
                is_empty = link.is_dir() and not link.is_symlink() and not os.listdir(link)
                if os.path.lexists(link) and not link.is_symlink() and not is_empty:
                    raise CkptdError(f"{link} is in the way. `follow` makes a symlink there.")
                if is_empty:
                    link.rmdir()
                self.home.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(self.home / "lock", "a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CkptdError(f"Another `follow` is keeping {link}.") from None
            except OSError:  # some network file systems have no locks
                pass
            if not (secret := self._read("id")):
                self._note("id", secret := uuid.uuid4().hex)
            yield blake3(os.fsencode(f"{secret} {socket.gethostname()} {link}")).hexdigest(16)

    @property
    def current(self) -> Path | None:
        """The path that the link points to, if there is a link."""
        return _target_of(self.link)

    @property
    def taken(self) -> LocalVersion | None:
        """The last version that every engine and command took."""
        if (path := _target_of(self._taken)) is None or not path.exists():
            return None
        name = self._read("name")  # after a crash, it may be that of the version before
        return LocalVersion(name if _leaf_of(name) == path.name else path.name, path)

    def place_for(self, report: Report) -> LocalVersion:
        """Return where a report's version belongs in the directory."""
        name, version = report.name or "", report.version or ""
        leaf = _leaf_of(name)
        if leaf in ("", ".", "..") or not version.isalnum():
            raise CkptdError(f"The daemon announced the impossible name {name}.")
        return LocalVersion(name, self.home / version / leaf)

    def make_room_for(self, copy: LocalVersion, *, may_go_back: bool) -> None:
        """Delete the other versions, but for the link's and any that it may go back to."""
        taken = _target_of(self._taken) if may_go_back else None
        kept = {path.parent for path in (copy.path, self.current, taken) if path}
        for directory in self.home.iterdir():
            if directory not in kept and directory.is_dir() and not directory.is_symlink():
                shutil.rmtree(directory, ignore_errors=True)

    @contextlib.contextmanager
    def receiving(self, copy: LocalVersion) -> Iterator[Path]:
        """Yields the path to write the version at, which then replaces any copy that is here."""
        if not copy.path.exists():
            yield copy.path
        else:
            spare = self.home / "spare"
            try:
                yield spare / "new"
                _replace(copy.path, spare / "new")
            finally:
                shutil.rmtree(spare, ignore_errors=True)
        sync_directory(self.home)

    def point_at(self, path: Path) -> None:
        self._point(self.link, path)

    def mark_taken(self, copy: LocalVersion) -> None:
        self._point(self._taken, copy.path)
        self._note("name", copy.name)

    def hand_over(self, copy: LocalVersion, form: str) -> None:
        """Tell the next follower that this copy has just been verified."""
        self._note("verified", _stamp(copy, form))

    def take_over(self, copy: LocalVersion, form: str) -> bool:
        """Whether the copy is as it was handed over. That holds for one start."""
        stamp = self._read("verified")
        (self.home / "verified").unlink(missing_ok=True)
        return bool(stamp) and copy.path.exists() and stamp == _stamp(copy, form)

    def _point(self, link: Path, path: Path) -> None:
        (new := self.home / "new").unlink(missing_ok=True)
        new.symlink_to(os.path.relpath(path, link.parent))
        move_into_place(new, link)

    def _read(self, note: str) -> str:
        try:
            return os.fsdecode((self.home / note).read_bytes())
        except OSError:
            return ""

    def _note(self, note: str, text: str) -> None:
        """Write a small file, if that is possible.

        Nothing that is served depends on these files, so a full disk is no reason to stop.
        """
        with contextlib.suppress(OSError), new_file(self.home / "note", self.home / note) as file:
            file.write(os.fsencode(text))


def _replace(old: Path, new: Path) -> None:
    """Put a newly fetched copy of a version in place of the old one.

    What a command has added to a directory stays, unless the version now has another form.
    """
    if old.is_dir() and new.is_dir():
        there, written = set(os.listdir(old)), set(os.listdir(new))
        if written <= there:
            for name in there - written:
                os.rename(old / name, new / name)
        swap_into_place(new, old)
        return
    if old.is_dir() or new.is_dir():  # `--to pretrained` was added or dropped
        os.rename(old, new.with_name("old"))
    move_into_place(new, old)


def _stamp(copy: LocalVersion, form: str) -> str:
    paths = sorted(path for path in copy.path.parent.rglob("*") if path.is_file())
    files = [(str(p.relative_to(copy.path.parent)), p.stat()) for p in paths]
    facts = copy.version, form, [(name, s.st_size, s.st_mtime_ns) for name, s in files]
    return blake3(ascii(facts).encode()).hexdigest(16)


def _leaf_of(name: str) -> str:
    return name.removesuffix("/.").rpartition("/")[2]


def _target_of(link: Path) -> Path | None:
    return Path(os.path.normpath(link.parent / os.readlink(link))) if link.is_symlink() else None
