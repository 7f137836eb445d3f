"""Making the directory tell the truth, for trainers that choose a save by themselves.

It runs only while no command does. The steps come in an order that may be cut at any point: the
chosen save is put in place, pointers go to it, and only then do the newer saves leave.
"""

import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ckptd.layouts import membership, names
from ckptd.store import privacy, set_aside
from ckptd.system.durable import move_into_place
from ckptd.types.errors import CkptdError

_STAGING = ".ckptd-restoring.tmp"
_TRACKER = "latest_checkpointed_iteration.txt"  # Megatron's and verl's
_NEWEST = re.compile(r"(checkpoint[-_])?(latest|last)([-_](checkpoint|ckpt|model))?(\..*)?")
_LONGEST_POINTER_BYTES = 4096
_QUIET_SECONDS = 1


@dataclass(eq=False)
class Rollback:
    """Changes one directory, and says what it does. Any method may raise OSError."""

    _directory: Path
    _store: Path
    _note: Callable[[str], None]
    changes: list[str] = field(default_factory=list)  # what was done, until the job clears it

    def tell(self, words: str) -> None:
        self.changes.append(words)
        self._note(words)

    def set_aside(
        self, saves: Mapping[Path, tuple[str, int | None]], told: Collection[str] = ()
    ) -> None:
        """Each comes with the reason and its step. A reason that was `told` is not said again."""
        for path, (why, step) in saves.items():
            if os.path.lexists(path):  # or it has gone with its directory
                place = set_aside.set_aside(self._store, path, why, step).path
                self.changes.append(f"Moved {path} to {place}. It is {why}")
                self._note(f"Moved {path} to {place}." if why in told else self.changes[-1])

    def restore(self, path: Path, bring: Callable[[Path], object], step: int | None) -> None:
        """Put a mirror where its save was. What is there leaves only once the copy is whole."""
        with self._brought(path.parent, bring, path) as new:
            self._replace([path], step)
            move_into_place(new, path)
        self.tell(f"Restored {path} from its mirror.")

    def restore_files(
        self,
        directory: Path,
        bring: Callable[[Path], object],
        old: Collection[Path],
        step: int | None,
    ) -> None:
        """Restore a save that has its directory in common with other files.

        All of its `old` entries leave before the first new one comes, and the weights come last.
        """
        with self._brought(directory, bring, directory) as new:
            entries = sorted(os.listdir(new), key=membership.looks_like_weights)
            self._replace(sorted({*old, *(directory / name for name in entries)}), step)
            for name in entries:
                move_into_place(new / name, directory / name)

    @contextlib.contextmanager
    def _brought(self, folder: Path, bring: Callable[[Path], object], old: Path) -> Iterator[Path]:
        """A whole and synced copy of a mirror, that a rename can put into a folder."""

        def write(to: Path) -> None:
            bring(to)
            privacy.hand_over(to, old, self._store)

        shutil.rmtree(staging := folder / _STAGING, ignore_errors=True)
        staging.mkdir(stat.S_IRWXU, parents=True)
        try:
            set_aside.put_in_place(staging / "save", write)
            yield staging / "save"
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _replace(self, paths: Collection[Path], step: int | None) -> None:
        require_finished(there := [path for path in paths if os.path.lexists(path)])
        self.set_aside(dict.fromkeys(there, ("damaged, or not all of the chosen save.", step)))

    def repoint(self, chosen: Path | None, leaving: Collection[Path]) -> None:
        """Have `latest` files, links and Megatron's tracker give the chosen step, or go too."""
        beside = {path.parent for path in leaving} | ({chosen.parent} if chosen else set())
        for folder in sorted({self._directory, *beside}):
            for scratch in (set_aside.SCRATCH, _STAGING):  # of a rollback that was killed
                shutil.rmtree(folder / scratch, ignore_errors=True)
            for path in sorted(folder.iterdir()) if folder.is_dir() else ():
                if path.name != _TRACKER:
                    self._repoint(path, chosen, leaving)
                elif chosen and chosen.parent == folder:
                    number = names.step_of(chosen.name)  # its folders are `iter_N` and `release`
                    text = chosen.name if number is None else str(number)
                    is_known = number is not None or chosen.name == "release"
                    if is_known and path.read_bytes().strip() != text.encode():
                        self._rewrite(path, text, chosen)
                elif any(each.parent == folder for each in leaving):
                    self.set_aside({path: ("the pointer to a save that was set aside.", None)})

    def _repoint(self, path: Path, chosen: Path | None, leaving: Collection[Path]) -> None:
        is_newest = _NEWEST.fullmatch(path.name) is not None
        if path == chosen or (text := _pointer_in(path, is_newest)) is None:
            return
        target = Path(os.path.realpath(path.parent / text))
        if chosen and is_newest:
            series, real = names.series_of(chosen.name), os.path.realpath(chosen)
            gone = {each.name for each in leaving}
            steps = (
                chosen.name if step in gone or names.series_of(step) == series else step
                for step in text.split("/")
            )
            new = "/".join(steps)
            if new != text and Path(os.path.realpath(path.parent / new)).is_relative_to(real):
                self._rewrite(path, new, chosen)
                return
        if any(target.is_relative_to(os.path.realpath(each)) for each in leaving):
            self.set_aside({path: ("the pointer to a save that was set aside.", None)})

    def _rewrite(self, path: Path, text: str, chosen: Path) -> None:
        def write(to: Path) -> None:
            if path.is_symlink():
                to.symlink_to(text)
            else:
                to.write_bytes(os.fsencode(text))
                shutil.copymode(path, to)

        set_aside.keep_copy(self._store, path, "a pointer, as it was before it was rewritten.")
        set_aside.put_in_place(path, write)
        self.tell(f"Pointed {path} at {chosen.name}.")


def _pointer_in(path: Path, is_newest: bool) -> str | None:
    """The path that a link, or a small file with a name like `latest`, gives."""
    if path.is_symlink():
        return os.readlink(path)
    if is_newest and path.is_file() and path.stat().st_size < _LONGEST_POINTER_BYTES:
        text = os.fsdecode(path.read_bytes()).strip()
        return text if text and text.isprintable() else None
    return None


def require_finished(paths: Collection[Path]) -> None:
    """Refuse to move what a process here has open for writing, or what is still changing."""
    if not paths:
        return
    before, tops = _states(paths), [os.path.realpath(path) for path in paths]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            for file in process.open_files():
                if file.mode != "r" and any(Path(file.path).is_relative_to(top) for top in tops):
                    raise CkptdError(
                        f"{file.path} must be set aside, but process {process.pid} is writing it."
                    )
    newest = max((mtime_ns for _, mtime_ns in before.values()), default=0) / 1e9
    if abs(time.time() - newest) < 60:  # a writer on another host shows only by its changes
        time.sleep(_QUIET_SECONDS)
    if changed := _states(paths).items() ^ before.items():
        raise CkptdError(f"{min(changed)[0]} must be set aside, but something is still writing it.")


def _states(paths: Collection[Path]) -> dict[Path, tuple[int, int]]:
    found = {}
    for file in (each for path in paths for each in (path, *path.rglob("*"))):
        with contextlib.suppress(FileNotFoundError):
            found[file] = (status := file.lstat()).st_size, status.st_mtime_ns
    return found
