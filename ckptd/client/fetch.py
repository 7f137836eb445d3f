"""Putting a mirror at a path: whole and verified, or not at all.

Chunks gather in a hidden directory beside the target, which stays after an interruption. The next
fetch keeps whatever in it matches the manifest, so no record of progress is needed.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from blake3 import blake3

from ckptd.client import writing
from ckptd.client.connection import Closed
from ckptd.client.versions import Version
from ckptd.system.durable import move_into_place, swap_into_place, sync_tree
from ckptd.types.errors import CkptdError, Unavailable, reason
from ckptd.types.manifest import Manifest

_SIGNATURE = "user.ckptd.files"


def fetch(
    version: Version,
    dest: str,
    *,
    progress: bool,
    earlier: Path | None = None,
    sync: bool = False,
    only: Collection[str] | None = None,
) -> Path:
    """Put the version's files at `dest`, or only those with these paths. Returns the target.

    `earlier` is a version to take chunks from; by default, what is at `dest` now.
    Whatever replaces something is synced first, so that not even a power cut loses both.
    """
    manifest = version.manifest
    names = {file.path for file in manifest.files}
    wanted = names if only is None else set(only)
    chunks = [chunk for chunk in manifest.chunks if manifest.files[chunk.file].path in wanted]
    with as_plain_error(dest):
        target = _target(dest, manifest)
        # Looking for earlier chunks hashes every file that is there, wanted or not.
        bases = writing.earlier_paths(earlier or target, manifest) if only is None else []
        sync = sync or target.exists()
        bar = writing.progress_bar(version, chunks, progress)
        with part_directory(target) as part, bar as advance:
            for stale in _files_in(part) - names:
                (part / stale).unlink()
            writing.fill(part, version, chunks, advance, bases, to_sync=sync)
            if only is not None:
                _keep_only(part, wanted)
            writing.seal(part, Manifest([f for f in manifest.files if f.path in wanted]), sync=sync)
            if manifest.is_directory:
                require_replaceable(target, names)
                sign(part)
            new = part if manifest.is_directory else part / manifest.files[0].path
            if not sync:
                os.rename(new, target)
            elif manifest.is_directory:
                sync_tree(new)
                swap_into_place(new, target)
            else:
                move_into_place(new, target)
    return target


@contextlib.contextmanager
def as_plain_error(dest: str) -> Iterator[None]:
    """Turn an OSError into a `CkptdError` that says that `dest` cannot be written."""
    try:
        yield
    except CkptdError:
        raise
    except OSError as error:
        raise CkptdError(f"Cannot write {dest}: {reason(error)}.") from None


def _target(dest: str, manifest: Manifest) -> Path:
    """Return the path to write, or raise if that would replace something else."""
    target, file_name = Path(dest), manifest.files[0].path
    if manifest.is_directory or not dest:
        require_replaceable(target := directory_target(dest), {f.path for f in manifest.files})
        return target
    if target.is_dir() or dest.endswith("/"):
        ours = {file_name, _part_name(target / file_name)}
        if target.is_dir() and set(os.listdir(target)) - ours:
            raise CkptdError(
                f"{dest} is a directory that holds other things. "
                f"Name the file to write, such as {target / file_name}."
            )
        target /= file_name
    if target.exists() and not target.is_file():
        raise CkptdError(f"{target} is not a regular file, so it cannot be replaced.")
    return target


def directory_target(dest: str) -> Path:
    if not dest:
        raise CkptdError("The destination is empty. Give the path to write to.")
    target = Path(dest)
    return target.resolve() if target.is_symlink() or target.name in ("", "..") else target


def require_replaceable(target: Path, names: set[str]) -> None:
    """Raise unless the target is absent, or is a directory that may be replaced.

    It may be if it holds only files of these names, or is as a fetch left it.
    """
    if not target.is_dir():
        if os.path.lexists(target):
            raise CkptdError(f"{target} is a file, but this checkpoint is a directory.")
        return
    if os.path.ismount(target) or target.samefile("."):
        raise CkptdError(
            f"{target} cannot be replaced. Give a path inside it, such as {target}/model."
        )
    if others := _files_in(target) - names:
        with contextlib.suppress(OSError, AttributeError):
            if os.getxattr(target, _SIGNATURE) == _signature(target):
                return
        raise CkptdError(
            f"{target} holds other things, such as {min(others)}. Give a new or empty directory."
        )


def _files_in(top: Path) -> set[str]:
    return {
        str(path.relative_to(top))
        for path in top.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def _keep_only(top: Path, paths: Collection[str]) -> None:
    for path in sorted(top.rglob("*"), reverse=True):  # a directory comes after what it holds
        if not path.is_dir() and str(path.relative_to(top)) not in paths:
            path.unlink()
        elif path.is_dir() and not os.listdir(path):
            path.rmdir()


def _signature(top: Path) -> bytes:
    return blake3(b"\0".join(sorted(map(os.fsencode, _files_in(top))))).digest(16)


def sign(top: Path) -> None:
    """Record a digest of the directory's file names, so that a later fetch may replace it."""
    with contextlib.suppress(OSError, AttributeError):  # not every file system has attributes
        os.setxattr(top, _SIGNATURE, _signature(top))


def _part_name(target: Path) -> str:
    return f".ckptd-{blake3(os.fsencode(target.name)).hexdigest(8)}.part"


@contextlib.contextmanager
def part_directory(target: Path) -> Iterator[Path]:
    """Yield a hidden directory beside the target, in which its files gather.

    It is locked, so two fetches to one target take turns. It is removed afterwards, unless the
    fetch was interrupted and can go on later.
    """
    top = target.with_name(_part_name(target))
    while True:
        top.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(open(top / "lock", "a"))
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                    continue
            except FileNotFoundError:  # the other fetch has finished and cleared up
                continue
            keep = False
            try:
                yield top / "files"
            except (KeyboardInterrupt, SystemExit, Unavailable, Closed):
                keep = True
                raise
            finally:
                if not keep:
                    shutil.rmtree(top / "files", ignore_errors=True)
                    with contextlib.suppress(OSError):
                        os.unlink(lock.name)
                        top.rmdir()
            return
