"""Putting a mirror at a path: whole and verified, or not at all.

Chunks gather in a hidden directory beside the target, which stays after an interruption. The next
fetch keeps whatever in it matches the manifest, so no record of progress is needed.

A fetch *signs* what it writes with a digest of the files' names, sizes and times. It replaces only
what is still as it was signed, or has the same bytes, so a trainer's own save is never lost to it.
"""

import contextlib
import fcntl
import filecmp
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from blake3 import blake3

from ckptd.client import transfer, writing
from ckptd.client.versions import INTERRUPTIONS, Version
from ckptd.system.durable import move_into_place, swap_into_place, sync_tree
from ckptd.types.errors import CkptdError, reason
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
    force: bool = False,
    brings_others: bool = False,
) -> Path:
    """Put the version's files at `dest`, or only those with these paths. Returns the target.

    `earlier` is a version to take chunks from; by default, what is at `dest` now.
    Whatever replaces something is synced first, so that not even a power cut loses both.
    A file that was saved with others brings them, if `dest` is a directory or with `brings_others`.
    """
    manifest = version.manifest
    names = {file.path for file in manifest.files}
    wanted = names if only is None else set(only)
    with as_plain_error(dest):
        target = _target(dest, manifest)
        if not (manifest.is_directory or brings_others) and target == Path(dest):
            wanted = {manifest.files[0].path}
        chunks = [chunk for chunk in manifest.chunks if manifest.files[chunk.file].path in wanted]
        # Looking for earlier chunks hashes every file that is there, wanted or not.
        bases = writing.earlier_paths(earlier or target, manifest) if only is None else []
        sync = sync or target.exists()
        bar = writing.progress_bar(version, chunks, progress)
        with part_directory(target) as part, bar as advance:
            if not (force or _is_expendable(target)) and _has_already(target, manifest, wanted):
                return target
            for stale in _files_in(part) - names:
                (part / stale).unlink()
            writing.fill(part, version, chunks, advance, bases, to_sync=sync)
            if only is not None:
                _keep_only(part, wanted)
            writing.seal(part, Manifest([f for f in manifest.files if f.path in wanted]), sync=sync)
            new = part if manifest.is_directory else part / manifest.files[0].path
            if manifest.is_directory:
                require_replaceable(target, names)
            if sync:
                sync_tree(new if manifest.is_directory else part)
            others = set() if manifest.is_directory else _tops(wanted) - {new.name}
            for name in filter(lambda name: (part / name).is_dir(), others):
                require_replaceable(target.with_name(name), _files_in(part / name))
            for name in others:
                place(part / name, target.with_name(name), force=force, sync=sync)
            place(new, target, force=force, sync=sync)
    return target


def place(new: Path, target: Path, *, force: bool, sync: bool = True) -> None:
    """Sign a finished file or directory and move it to the target, unless that would lose anything.

    A target that is the same already stays as it is, and unsigned: it may be a trainer's.
    """
    if not (force or _is_expendable(target)):
        held = _files_in(target)
        for path in held:
            if not ((new / path).is_file() and filecmp.cmp(new / path, target / path, False)):
                raise _refusal(target / path)
        if held == _files_in(new):
            return
    signature = _signature(new)
    try:
        os.setxattr(new, _SIGNATURE, signature)
    except (OSError, AttributeError):  # not every file system has attributes
        if target.exists() and _is_expendable(target):  # it stays so if the move fails
            signature += _signature(target)
        _hidden(target, "fetched").write_bytes(signature)
    with contextlib.suppress(OSError):  # it lets in no one whom the target kept out
        new.chmod(new.stat().st_mode & (target.stat().st_mode | 0o7700))
    if not sync:
        os.rename(new, target)
    else:
        (swap_into_place if new.is_dir() else move_into_place)(new, target)


def _has_already(target: Path, manifest: Manifest, wanted: Collection[str]) -> bool:
    """Whether the target is the wanted files. Raises, before any download, if one is different."""
    paths = [(target if manifest.is_directory else target.parent) / f.path for f in manifest.files]
    paths[0] = paths[0] if manifest.is_directory else target
    asked = (i for i, f in enumerate(manifest.files) if manifest.is_directory or f.path in wanted)
    there = {index for index in asked if paths[index].exists()}
    differing = [i for i in there if paths[i].stat().st_size != manifest.files[i].size_bytes]
    if not differing:
        chunks = [chunk for chunk in manifest.chunks if chunk.file in there]
        missing = transfer.from_files(list(map(str, paths)), chunks, lambda *_: None)
        differing = [chunk.file for chunk in missing]
    if differing:
        raise _refusal(paths[differing[0]])
    return {manifest.files[index].path for index in there} == set(wanted)


def _refusal(path: Path) -> CkptdError:
    return CkptdError(
        f"{path} is not as a fetch left it, and may be a trainer's own save. "
        "Give another name, or replace it with --force."
    )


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
        ours = _tops([file.path for file in manifest.files])
        ours |= {_hidden(target / name, end).name for name in ours for end in ("part", "fetched")}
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
    """Raise unless the target is absent, or is a directory that may be replaced by force.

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
    if (others := _files_in(target) - names) and not _is_expendable(target):
        raise CkptdError(
            f"{target} holds other things, such as {min(others)}. Give a new or empty directory."
        )


def _files_in(top: Path) -> set[str]:
    """List the paths below a directory. A file has one, which is empty."""
    if top.is_file():
        return {""}
    return {
        str(path.relative_to(top))
        for path in top.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def _tops(paths: Collection[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths}


def _keep_only(top: Path, paths: Collection[str]) -> None:
    for path in sorted(top.rglob("*"), reverse=True):  # a directory comes after what it holds
        if not path.is_dir() and str(path.relative_to(top)) not in paths:
            path.unlink()
        elif path.is_dir() and not os.listdir(path):
            path.rmdir()


def _signature(top: Path) -> bytes:
    stats = ((path, os.lstat(top / path)) for path in sorted(_files_in(top)))
    return blake3(ascii([(p, s.st_size, s.st_mtime_ns) for p, s in stats]).encode()).digest(16)


def _is_expendable(target: Path) -> bool:
    """Whether a target holds nothing, is as a fetch signed it, or is a new file of `mktemp`."""
    if not _files_in(target):
        return True
    if target.is_file() and target.name.startswith("tmp") and not target.stat().st_size:
        return True
    signed = b""
    with contextlib.suppress(OSError, AttributeError):
        signed += os.getxattr(target, _SIGNATURE)
    with contextlib.suppress(OSError):
        signed += _hidden(target, "fetched").read_bytes()
    return _signature(target) in signed


def _hidden(target: Path, ending: str) -> Path:
    return target.with_name(f".ckptd-{blake3(os.fsencode(target.name)).hexdigest(8)}.{ending}")


@contextlib.contextmanager
def part_directory(target: Path) -> Iterator[Path]:
    """Yield a hidden directory beside the target, in which its files gather.

    It is locked, so two fetches to one target take turns. It is removed afterwards, unless the
    fetch was interrupted and can go on later.
    """
    top = _hidden(target, "part")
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
            except INTERRUPTIONS:
                keep = True
                raise
            finally:
                if not keep:
                    shutil.rmtree(top / "files", ignore_errors=True)
                    with contextlib.suppress(OSError):
                        os.unlink(lock.name)
                        top.rmdir()
            return
