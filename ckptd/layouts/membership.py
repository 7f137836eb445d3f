"""Which entries of a directory belong to the checkpoint that it is, and collecting their files.

A directory that is named as a step belongs to its save, with all but its logs. Any other may be a
run's output directory too, so only its layout's files and the usual configs and tokenizers do.
"""

import contextlib
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from ckptd.formats import foreign
from ckptd.layouts import kinds, names
from ckptd.layouts.candidates import Candidates, is_temporary, matches
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import DirEntry, FileSystem
from ckptd.layouts.folder import Folder
from ckptd.system import places
from ckptd.types.stamp import Stamp

_LOG = re.compile(
    r".*\.(log|out|err|jsonl|csv|lock|pid|pyc)(\.\d+)?|events\.out\..*|(.*[-_.])?(logs?|stdout|stderr|results?|metrics|predictions)([-_.].*)?\.(txt|json)"
    r"|runs|logs?|wandb|mlruns|tensorboard|tb|__pycache__",
    re.IGNORECASE,
)
_UNFINISHED = re.compile(r"\.tmp\w{6}|.*\.(tmp|part|partial|incomplete)")
_MARKER = re.compile(
    r"\.([a-z]+[-_])*(metadata|done|completed?|success|finished|ready|commit(ted)?|checkpoint|ok)"
    r"([-_][a-z]+)?(\.(json|txt|ya?ml))?",
    re.IGNORECASE,
)
_SUPPORTING = re.compile(
    r".*\.(json|txt|model|py|jinja|ya?ml|toml|md|tiktoken|vocab|bpe|spm|codes|pkl)|(?!(train|val|test|data)\w*(?<!_args)\.).*\.bin|latest|LICENSE"
)
_RAW_WEIGHTS = re.compile(r".*\.(bin|distcp)")


def is_unfinished(name: str) -> bool:
    is_a_copy = is_temporary(name) and not name.startswith(".")
    return is_a_copy or _UNFINISHED.fullmatch(name) is not None


def is_clutter(name: str) -> bool:
    """Whether it is a log, or a dot file that is no marker."""
    if name.startswith("."):
        return not (_MARKER.fullmatch(name) or is_unfinished(name))
    return _LOG.fullmatch(name) is not None


def looks_like_weights(name: str) -> bool:
    return foreign.is_checkpoint_name(name) or _RAW_WEIGHTS.fullmatch(name) is not None


def own_entries(folder: Folder, *, was_one: bool) -> set[str] | None:
    """Return the names that belong to the checkpoint that a directory is, or None if it is none.

    One that `was_one` stays one while it is being deleted, or its files would each count as a save.
    """
    claimants = [kind for kind in kinds.KINDS if kind.claims(folder)]
    if not (claimants or was_one):
        return None

    def is_layouts(name: str) -> bool:
        return any(kind.owns(folder, name) for kind in claimants or kinds.KINDS)

    own = {name for name in folder.files | folder.subdirectories if is_layouts(name)}
    if not (claimants or own or (folder.is_step and any(map(looks_like_weights, folder.files)))):
        return None
    if folder.is_step:
        steps = {name for name in folder.subdirectories if names.parse(name).is_step_directory}
        return own | folder.files | (folder.subdirectories - steps)
    return own | {
        name
        for name in folder.files
        if _SUPPORTING.fullmatch(name) or is_unfinished(name) or _MARKER.fullmatch(name)
    }


def gather(
    fs: FileSystem,
    name: str,
    path: str,
    entries: Sequence[DirEntry],
    candidates: Candidates,
    top: str | None,
    required: Sequence[str],
) -> Checkpoint:
    """Collect the files below a directory's entries, but for logs that are not `required`."""
    files: list[File] = []
    temporary: list[Stamp] = []
    pending = [("", entries)]
    while pending:
        prefix, entries = pending.pop()
        for entry in entries:
            relative = prefix + entry.name
            is_left_out = is_clutter(entry.name) and not matches(relative, required)
            if is_left_out or candidates.excluded(f"{name}/{relative}"):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append((f"{relative}/", fs.entries(entry.path)))
            elif not entry.is_symlink() or _may_follow(entry, path, top):
                with contextlib.suppress(FileNotFoundError):
                    if not stat.S_ISREG((status := entry.stat()).st_mode):
                        continue
                    if any(map(is_unfinished, relative.split("/"))):
                        temporary.append(Stamp.of(status))
                    else:
                        files.append(File(relative, entry.path, Stamp.of(status)))
    return Checkpoint.of_directory(name, path, files, temporary)


def _may_follow(link: DirEntry, directory: str, top: str | None) -> bool:
    if not os.path.isfile(link.path):
        return False
    if top:
        return is_within(link.path, top)
    in_hub_cache = Path(os.path.realpath(link.path)).parent.name == "blobs"
    return in_hub_cache or is_within(link.path, directory) or looks_like_weights(link.name)


def is_within(path: str, top: str) -> bool:
    return places.below(top, path) is not None
