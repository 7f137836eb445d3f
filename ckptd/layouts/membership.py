"""Which entries of a directory belong to the checkpoint that it is, and collecting their files.

A directory that is named as a step belongs to its save, with all but its logs. Any other may be a
run's output directory too, so only its layout's files and what their loaders read do.

No name tells `labels.csv` from a log that grows for as long as the run lasts. So a table or a text
that is written well after the rest is left out, until it has been quiet for as long as it was late.
A log then holds up no verdict, and changes the save only once or twice, however slowly it grows.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Sequence

from ckptd.formats import foreign, registry
from ckptd.layouts import filesystem, kinds, links, names, side_files
from ckptd.layouts.candidates import Candidates, is_temporary, matches
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import DirEntry, FileSystem
from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import snapshot
from ckptd.system import places
from ckptd.types.stamp import Stamp

_LOG = re.compile(
    r".*\.(log|out|err|lock|pid|pyc)(\.\d+)?|events\.out\..*|.*\.(jsonl|csv)\.\d+"
    r"|(.*[-_.])?(logs?|stdout|stderr)([-_.].*)?\.(txt|jsonl?|csv)"
    r"|runs|logs?|wandb|mlruns|tensorboard|tb|__pycache__|\.DS_Store",
    re.IGNORECASE,
)
_SCORES = re.compile(r"(.*[-_.])?(results?|metrics|predictions)([-_.].*)?\.(txt|json)", re.I)
_TABLE = re.compile(r".*\.(jsonl|ndjson|csv|tsv)", re.IGNORECASE)
_SAYS_LOG = re.compile(r"metric|result|predict|progress|history|loss|event|stats|monitor", re.I)
_SAYS_STATE = re.compile(r"state|loader|sampler|rng|meta", re.IGNORECASE)
_UNFINISHED = re.compile(r"\.tmp\w{6}|.*\.(tmp|part|partial|incomplete)")
_MARKER = re.compile(
    r"\.([a-z]+[-_])*(metadata|state|done|completed?|success|finished|ready|commit(ted)?|checkpoint"
    r"|ok)([-_][a-z]+)?(\.(json|txt|ya?ml))?",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r".*\.(json|txt|py|jinja|ya?ml|toml|md|pkl)")
_PICKLE = re.compile(r"(?!(train|val|test|data)\w*(?<!_args)\.).*\.bin|.*\.pkl")
_ARRAYS = re.compile(r".*\.np[yz]")
_MAY_BE_A_JOB = re.compile(rf"model.*|\D*{names.DATE.pattern}", re.IGNORECASE)
_RAW_WEIGHTS = re.compile(r".*\.(bin|distcp)")
_MODELS = ("pretrained", "peft", "diffusers")  # the layouts that hold no state of training

_LATE_NS, _LATE_LINK_NS = 10 * 10**9, 60 * 10**9
_LATE_NS_BY_NAME = ((_SAYS_LOG, 10**9), (_SAYS_STATE, 60 * 10**9))
_UPLOAD_NS_PER_BYTE = 100


def is_unfinished(name: str) -> bool:
    is_a_copy = is_temporary(name) and not name.startswith(".")
    return is_a_copy or _UNFINISHED.fullmatch(name) is not None


def is_clutter(name: str) -> bool:
    """Whether it is a log, or a dot file that is no marker."""
    if name.startswith("."):
        return not (_MARKER.fullmatch(name) or is_unfinished(name))
    return is_log(name)


def is_log(name: str) -> bool:
    return _LOG.fullmatch(name) is not None


def is_incidental(path: str) -> bool:
    """Whether it is a table or scores, which one save may have and the next lack."""
    name = path.rpartition("/")[2]
    return bool(_SCORES.fullmatch(name) or (_TABLE.fullmatch(name) and not is_state(name)))


def is_side_file(name: str) -> bool:
    """Whether it is named as settings, a text or a table."""
    return bool(_SETTINGS.fullmatch(name) or _TABLE.fullmatch(name))


def is_state(name: str) -> bool:
    return bool(_SAYS_STATE.search(name)) and not _SAYS_LOG.search(name)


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
    steps = {name for name in folder.subdirectories - own if names.parse(name).is_step_directory}
    is_a_run = _is_a_run(folder, steps)
    if folder.is_step and not is_a_run:
        return own | folder.files | (folder.subdirectories - steps)
    is_a_save = not is_a_run and _is_named_as_a_save(folder)
    has_state = any(kind.name not in _MODELS for kind in claimants)

    def is_saved(name: str) -> bool:
        if is_unfinished(name) or _MARKER.fullmatch(name):
            return True
        if is_side_file(name) and (
            is_a_save or (has_state and is_state(name) and not name.endswith(".py"))
        ):
            return True
        if not _PICKLE.fullmatch(name):
            return False
        path = os.path.join(folder.path, name)  # or it would be a checkpoint of its own
        return is_a_save or registry.looks_like_checkpoint(
            filesystem.head(folder.fs, path, registry.HEAD_BYTES), name
        )

    others = {name for name in (folder.files | folder.subdirectories) - own if not is_clutter(name)}
    own |= side_files.read_by_loaders(folder, others)
    return own | set(filter(is_saved, folder.files - own))


def _is_a_run(folder: Folder, steps: set[str]) -> bool:
    """Whether it holds steps, though it may be named like one, as a job's number is."""
    certainties = (names.parse(name).certainty for name in steps)
    is_sure = names.parse(folder.name).certainty is names.Certainty.SURE
    return not is_sure and names.Certainty.SURE in certainties


def _is_named_as_a_save(folder: Folder) -> bool:
    """As `last`, `round_5` and `step_5/actor` are. A date may as well be a job's."""
    said = names.parse(folder.name)
    above = names.parse(os.path.basename(os.path.dirname(places.absolute(folder.path))))
    is_counted = said.may_be_step and not names.DATE.fullmatch(folder.name)
    return said.is_alias or is_counted or above.certainty is names.Certainty.SURE


def is_saved_in(step: str, entry: DirEntry, *, is_beside_a_file: bool) -> bool:
    """Whether an entry of a step directory was saved with the step's only checkpoint.

    A job's directory holds anything, so the likelier the name is to be a job's, the fewer count.
    """
    if names.begins_as_step(step):
        return True
    name, said = entry.name, names.parse(step)
    if entry.is_dir(follow_symlinks=False) or not (is_side_file(name) or _ARRAYS.fullmatch(name)):
        return False
    return (
        said.is_alias
        or (said.certainty is names.Certainty.POSSIBLE and not _MAY_BE_A_JOB.fullmatch(step))
        or (said.certainty is names.Certainty.WORDED and is_beside_a_file)
        or (is_state(name) and not name.endswith(".py"))
    )


def gather(
    fs: FileSystem,
    name: str,
    path: str,
    entries: Sequence[DirEntry],
    candidates: Candidates,
    top: str | None,
    asked_for: Sequence[str],
    *,
    is_copy: bool,
    quiet_ns: int | None,
) -> Checkpoint:
    """Collect the files below a directory's entries. Those that are `asked_for` always count.

    A copy holds what was chosen when it was made, so only its logs and dot files are left out.
    `quiet_ns` shortens the wait for a late table or text, unless it is named like a log.
    """
    files: list[File] = []
    temporary: list[Stamp] = []
    left_out: list[str] = []
    unfollowed: dict[str, Stamp] = {}
    snapshots: list[str] = []
    pending = [("", entries)]
    while pending:
        prefix, entries = pending.pop()
        if _is_snapshot(prefix, {entry.name for entry in entries}, candidates):
            snapshots.append(prefix)
        for entry in entries:
            relative, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            if candidates.excluded(f"{name}/{relative}"):
                continue
            is_asked_for = matches(relative, asked_for)
            is_private = not (is_copy or is_folder) and _is_private(relative, snapshots)
            if (is_clutter(entry.name) or is_private) and not is_asked_for:
                left_out += [] if is_log(entry.name) else [relative]
            elif is_folder:
                pending.append((f"{relative}/", fs.entries(entry.path)))
            elif entry.is_symlink() and links.adds_nothing(entry, path):
                left_out.append(relative)
            else:
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_symlink() and not links.may_follow(entry, path, top, is_asked_for):
                        unfollowed[relative] = Stamp.of(entry.stat(follow_symlinks=False))
                    elif not stat.S_ISREG((status := entry.stat()).st_mode):
                        continue
                    elif any(map(is_unfinished, relative.split("/"))):
                        temporary.append(Stamp.of(status))
                    else:
                        files.append(File(relative, entry.path, Stamp.of(status)))

    texts = {
        f for f in files if not is_copy and _may_grow(f.path) and not matches(f.path, asked_for)
    }
    saved_ns = max((_written_ns(file) for file in files if file not in texts), default=0)
    waits = {f: wait for f in texts if saved_ns and (wait := _wait_ns(f, saved_ns, quiet_ns)) > 0}
    saved_links = {p: s for p, s in unfollowed.items() if s.mtime_ns < saved_ns + _LATE_LINK_NS}
    found = Checkpoint.of_directory(name, path, [f for f in files if f not in waits], temporary)
    # The stamp must change with such a link, even one that is made in the last file's tick.
    ctime_ns = max(stamp.ctime_ns for stamp in (found.stamp, *saved_links.values()))
    return found._replace(
        stamp=found.stamp._replace(ctime_ns=ctime_ns + len(saved_links)),
        left_out=tuple(sorted({*left_out, *(f.path for f in waits), *unfollowed} - {*saved_links})),
        links=tuple(sorted(saved_links)),
        grows_in_seconds=min(waits.values(), default=0) / 1e9,
    )


def _is_snapshot(prefix: str, held: set[str], candidates: Candidates) -> bool:
    """Under --node-local, only the first rank's node has the metadata."""
    is_share = "batched" in held or (not prefix and all(map(snapshot.holds_payloads, held)))
    return snapshot.METADATA in held or (candidates.node_local and is_share)


def _is_private(path: str, snapshots: Sequence[str]) -> bool:
    """Weights, and the payloads in a snapshot's folders, are named after what a model has."""
    if not side_files.is_credential(name := path.rpartition("/")[2]):
        return False
    below = (path.removeprefix(top) for top in snapshots if path.startswith(top))
    is_payload = any(snapshot.holds_payloads(each.partition("/")[0]) for each in below)
    return is_side_file(name) or not (is_payload or looks_like_weights(name))


def _may_grow(path: str) -> bool:
    name = path.rpartition("/")[2]
    is_text = name.endswith(".txt") or _TABLE.fullmatch(name) or _SCORES.fullmatch(name)
    return bool(is_text) and not (name.startswith(".") or side_files.is_known(name))


def _written_ns(file: File) -> int:
    """An object's time is that at which its upload began."""
    is_object = places.is_url(file.location)
    return file.stamp.ctime_ns + is_object * file.stamp.size_bytes * _UPLOAD_NS_PER_BYTE


def _wait_ns(file: File, saved_ns: int, quiet_ns: int | None) -> int:
    """How much longer a file that may be a log must stay as it is, to count as a member."""
    late_ns = file.stamp.made_ns - saved_ns
    name = file.path.rpartition("/")[2]
    if late_ns <= next((ns for says, ns in _LATE_NS_BY_NAME if says.search(name)), _LATE_NS):
        return 0
    if quiet_ns is not None and not _SAYS_LOG.search(name):
        late_ns = min(late_ns, quiet_ns)
    return file.stamp.made_ns + late_ns - time.time_ns()


def is_within(path: str, top: str) -> bool:
    return places.below(top, path) is not None
