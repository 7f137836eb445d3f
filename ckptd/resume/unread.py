"""Finding files that may be saves, though a search does not list them.

A job that is told of no save starts from scratch, and writes over them. So this is asked before
the answer "none yet". It goes by names and first bytes, and passes data, tokenizers and logs.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from ckptd.layouts import crowds, filesystem, labels, membership, names
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import DirEntry, Files
from ckptd.resume.choose import UnreadSaves, unknown_kind
from ckptd.system import places

# Only other frameworks' saves have these names: Keras, Paddle, Equinox, TensorFlow, Caffe, orbax.
_OF_A_FRAMEWORK = re.compile(
    r".*\.(keras|weights\.h5|pdparams|pdopt|eqx|flax|data-\d+-of-\d+|caffemodel|solverstate)"
    r"|_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt",
)
# These hold data as often as saves.
_CONTAINER = re.compile(
    r"[^.]*|.*\.(h5|hdf5|pkl|pickle|dill|joblib|msgpack|np[yz]|bin|dat|state|params|ubj|\d+"
    r"|zip|tar|tgz|gz|bz2|xz|zst|7z)",
    re.IGNORECASE,
)
_FOR_SAVES = re.compile(rf"\.?({names.SAVES}|checkpoint|ckpt)", re.IGNORECASE)
_NO_SAVE = re.compile(r"core(\.\d+)?|((class|sample|loss)_weights?|(random|rng)_states?)\.\w+")
_KERAS_KEY = re.compile(rb"keras_version|layer_names|model_weights")
_HEAD_BYTES = 1 << 14


def require_none(where: str, candidates: Candidates, listed: Iterable[Checkpoint] = ()) -> None:
    """Raise `UnreadSaves` if a file in a directory, glob or prefix may be a save of its own."""
    fs = Files()
    members = (file for save in listed if save.is_directory for file in save.members)
    parts = {places.absolute(file.location) for file in members}
    for path, name, skipped in _files(fs, where, candidates):
        if places.absolute(path) in parts:
            continue
        if skipped and candidates.accepts(f"./{names.leaf_of(name)}", path, fs):
            if labels.says_data(names.leaf_of(name)):
                continue
            glob = shlex.quote(skipped)
            raise UnreadSaves(
                f"{path} may be a checkpoint, but is passed over, since the name {skipped} looks "
                f"temporary. If it is one, add --include {glob}. If not, add --exclude {glob}."
            )
        if _is_of_another_kind(fs, path, name):
            raise unknown_kind(path)


def _files(fs: Files, where: str, candidates: Candidates) -> Iterator[tuple[str, str, str]]:
    """Yield each file's path, its name, and the directory above it that a search skips, if any."""
    pending, seen = [], set()
    for path in filesystem.matching(fs, where):
        name = f"./{os.path.basename(path.rstrip('/'))}"
        if filesystem.is_directory(fs, path):
            if path == where or not candidates.barred(name):
                pending.append((path, "." if path == where else name, ""))
        elif not candidates.barred(name):
            yield path, name, ""
    while pending:
        path, above, skipped = pending.pop()
        if (real := places.real(path)) in seen:  # links are followed, and may go round
            continue
        seen.add(real)
        with suppress(OSError):
            may_be_one = partial(_may_be_a_save, fs, candidates, above)
            few = crowds.thinned(fs.entries(path), None, may_be_one)
            for entry in sorted(few, key=lambda entry: entry.name):
                name = f"{above}/{entry.name}"
                if candidates.excluded(name):
                    continue
                is_barred = candidates.barred(f"./{entry.name}") and not candidates.forced(name)
                if not entry.is_dir():
                    if entry.is_file() and not is_barred:
                        yield entry.path, name, skipped
                elif not is_barred:
                    pending.append((entry.path, name, skipped))
                elif candidates.may_be_a_run(name) or _FOR_SAVES.fullmatch(entry.name):
                    pending.append((entry.path, name, skipped or entry.name))


def _may_be_a_save(fs: Files, candidates: Candidates, above: str, file: DirEntry) -> bool:
    return _is_of_another_kind(fs, file.path, f"{above}/{file.name}") or candidates.accepts(
        f"./{file.name}", file.path, fs
    )


def _is_of_another_kind(fs: Files, path: str, name: str) -> bool:
    *folders, leaf = name.split("/")
    if _OF_A_FRAMEWORK.fullmatch(leaf):
        return True
    if not _CONTAINER.fullmatch(leaf) or membership.is_clutter(leaf) or labels.says_result(leaf):
        return False
    if _NO_SAVE.fullmatch(leaf) or any(_holds_data(folder) for folder in folders):
        return False
    is_in_a_step = any(names.parse(f).certainty >= names.Certainty.WORDED for f in folders)
    is_among_saves = bool(folders and _FOR_SAVES.fullmatch(folders[-1]))
    is_named = (labels.says_state(leaf) or is_among_saves) and not labels.says_data(leaf)
    if is_in_a_step or is_named:
        head = filesystem.head(fs, path, _HEAD_BYTES)
        is_text = head.decode("utf-8", "replace")[:-4].count("\ufffd") == 0 and b"\0" not in head
        return bool(head) and (not is_text or leaf.endswith((".pkl", ".gz", ".zst")))
    is_hdf5 = leaf.endswith((".h5", ".hdf5")) and not labels.says_data(leaf)
    return is_hdf5 and _KERAS_KEY.search(filesystem.head(fs, path, _HEAD_BYTES)) is not None


def _holds_data(folder: str) -> bool:
    """Whether it is called `data`, `wandb` or the like. A run may be called `more_data`."""
    is_one_word = len(labels.words_of(folder)) == 1
    is_for_runs = folder.lower().startswith(("log", "result", "train"))  # saves are put there too
    return folder == "wandb" or (is_one_word and labels.says_data(folder) and not is_for_runs)
