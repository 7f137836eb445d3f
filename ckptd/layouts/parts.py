"""The parts of a directory checkpoint, and which of them the next save must have.

A save's parts are the files that were written together. What comes long after, such as an export or
an evaluation, is mirrored with it, but says nothing of when it was made or of the saves to come.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from ckptd.layouts import candidates, membership, side_files
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.kinds import pretrained
from ckptd.layouts.save import Save
from ckptd.types.stamp import Stamp

_LATE_NS, _SLOW_NS_PER_BYTE = 60 * 10**9, 100  # a minute, and the time to write it at 10 MB/s
_TICK_NS = 500_000_000  # a copy writes several saves' files in any order, but faster than this
_REMNANT_SHARE = 0.25  # weights alone are a third of a save with Adam, and can be resumed from
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{8,}\b|\d+(\.\d+)?")
FOR_PEOPLE = re.compile(
    r"\.(md|png|jpe?g|gif|svg|pdf|html|wav|mp4)\Z|(\A|/)(eval|score|sample)[^/]*(\.(json|txt)\Z|/)"
)
OPTIMIZER_OR_RANK = r"(\A|[-_/])(optim(?!i[sz]ed|al|um)|opt([-_./]|\Z)|rank[-_]?\d)"
_TO_RESUME = re.compile(rf"{OPTIMIZER_OR_RANK}|(\A|[-_/])(rng|scheduler|scaler)")  # however late
_OPEN_LAYOUTS = ("pretrained", "peft", "ranks")  # a trainer's own files may lie beside theirs


def written_together(checkpoint: Checkpoint) -> list[File]:
    """The files that are a save's parts, oldest first.

    A gap before the first weights does not end them, since a config may be an old file.
    """
    kept: list[File] = []
    has_weights = False
    for file in sorted(checkpoint.members, key=lambda file: file.stamp.made_ns):
        allowed_ns = _LATE_NS + file.stamp.size_bytes * _SLOW_NS_PER_BYTE
        is_late = has_weights and file.stamp.made_ns - kept[-1].stamp.made_ns > allowed_ns
        is_a_part = not (FOR_PEOPLE.search(file.path) or membership.is_incidental(file.path))
        if is_a_part and (not is_late or _TO_RESUME.search(file.path)):
            kept.append(file)
            has_weights |= membership.looks_like_weights(file.path)
    return kept


def was_saved_with(checkpoint: Checkpoint, file: File) -> bool:
    """Whether a file near a checkpoint is the trainer's, and no note or later evaluation."""
    saved_ns = max((member.stamp.made_ns for member in checkpoint.members), default=0)
    allowed_ns = _LATE_NS + file.stamp.size_bytes * _SLOW_NS_PER_BYTE
    is_in_time = file.stamp.made_ns - saved_ns <= allowed_ns or membership.is_state(file.path)
    return is_in_time and not FOR_PEOPLE.search(file.path)


def of(checkpoint: Checkpoint) -> frozenset[str]:
    """Their paths in the step directory."""
    if not checkpoint.is_directory:
        return frozenset(filter(None, [_in_its_step(checkpoint, "")]))
    return frozenset(_in_its_step(checkpoint, file.path) for file in written_together(checkpoint))


def of_earlier(checkpoint: Checkpoint, recorded: frozenset[str]) -> set[str]:
    """The files that are parts of a save which may be a mirror, given those in its record.

    A mirror's times fall short, since a file that is equal to an older one has its mtime.
    """
    known = recorded | of(checkpoint)
    return {path for path in checkpoint.paths if _in_its_step(checkpoint, path) in known}


def _in_its_step(checkpoint: Checkpoint, path: str) -> str:
    return f"{checkpoint.name[len(checkpoint.step_directory) + 1 :]}/{path}".strip("/")


def before(checkpoint: Checkpoint, later: Checkpoint) -> frozenset[str]:
    """Its parts, less what was put into it after a later save had been made."""
    files = written_together(checkpoint)
    since_ns = min((file.stamp.made_ns for file in later.members), default=0)
    for count, (last, file) in enumerate(pairwise(files), 1):
        if last.stamp.made_ns + last.stamp.rounding_ns + _TICK_NS < since_ns <= file.stamp.made_ns:
            return of(checkpoint._replace(files=tuple(files[:count])))
    return of(checkpoint)


def lacking(wanted: Iterable[str], has: Iterable[str]) -> list[str]:
    """The wanted parts that are missing.

    A new name may take the place of one old one that differs in its numbers alone. So `ema_100.pt`
    gives way to `ema_200.pt`, but nothing takes the place of a lost rank's file.
    """
    old, new = set(wanted), set(has)
    successors, gone = Counter(map(family_of, new - old)), []
    for path in sorted(old - new):
        successors[family := family_of(path)] -= 1
        if successors[family] < 0:
            gone.append(path)
    return gone


def beside_the_model(paths: frozenset[str]) -> set[str]:
    """The parts that lie outside the one folder with a step's weights, and are not named as state.

    A trainer may write such a file in its first step alone, or in every other one.
    """
    homes = {path.rpartition("/")[0] for path in paths if membership.looks_like_weights(path)}
    if len(homes) != 1 or not (home := homes.pop()):
        return set()
    outside = (path for path in paths if not path.startswith((f"{home}/", ".")))
    return {path for path in outside if not (membership.is_state(path) or _TO_RESUME.search(path))}


def and_size(checkpoint: Checkpoint) -> tuple[frozenset[str], int]:
    return of(checkpoint), checkpoint.stamp.size_bytes


def is_remnant(save: Checkpoint, later_parts: frozenset[str], later_bytes: int) -> bool:
    """Whether it is what rotation leaves of a step: some parts of a later one, but not the bulk."""
    if not save.is_plain or save.stamp.size_bytes > later_bytes * _REMNANT_SHARE:
        return False
    return bool(lacking(later_parts, own := of(save))) and not lacking(own, later_parts)


def was_only_added_to(save: Checkpoint, parts: frozenset[str], stamp: Stamp) -> bool:
    """Whether the parts that it had at that stamp are all there, untouched."""
    untouched = (file.path for file in save.members if file.stamp.ctime_ns <= stamp.ctime_ns)
    is_whole = save.is_directory and parts and not save.depth
    return bool(is_whole) and parts.issubset([*untouched, *save.left_out])


def check(save: Save) -> None:
    """Report what the user's --require, or the series, asks for and the save lacks."""
    checkpoint = save.checkpoint
    for glob in checkpoint.required:
        if not any(candidates.matches(file.path, [glob]) for file in checkpoint.members):
            save.report("missing_file", f"Nothing matches {glob}, which --require asks for.", None)
    said = {item.file for item in save.findings if item.code == "missing_file"}
    families = {family_of(file.path) for file in checkpoint.members}
    for path in _lost(save):
        is_extra = membership.looks_like_weights(path) and not pretrained.WEIGHTS.fullmatch(path)
        is_extra = is_extra and family_of(path) not in families
        is_needed = save.format == "directory" or (save.format in _OPEN_LAYOUTS and is_extra)
        if is_needed and path not in said and not path.endswith(side_files.TRAINING_ARGS):
            save.report("missing_file", f"{path} is missing: the last valid save had it.", path)


def _lost(save: Save) -> Iterator[str]:
    """A layout that states its number of ranks or shards speaks for all files of their kind."""
    checkpoint = save.checkpoint
    vouched = {family_of(member.path) for member in save.members.values() if member.is_vouched_for}
    if not checkpoint.depth:
        gone = lacking(checkpoint.expected or (), checkpoint.paths)
        yield from (path for path in gone if family_of(path) not in vouched)


def family_of(path: str) -> str:
    return _ID.sub("*", path)
