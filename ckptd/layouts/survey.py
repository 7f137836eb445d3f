"""Listing a directory as the checkpoints that it holds, itself among them if it is one."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ckptd.layouts import crowds, kinds, membership, names, parts, steps
from ckptd.layouts.candidates import Candidates, is_store, matches
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.layouts.data_sets import DataSets
from ckptd.layouts.filesystem import DirEntry, Files, FileSystem
from ckptd.layouts.folder import Folder
from ckptd.layouts.steps import StepDirectories
from ckptd.system import places
from ckptd.types.stamp import Stamp

Entries = Sequence[DirEntry]

HURRIED_SECONDS = 1
_PEEKS = 64  # subdirectories that are looked into, to learn whether there are other checkpoints
_MANY_FILES = 1000  # in a longer series of images or the like, the first file speaks for all


@dataclass
class Surveyor:
    """Finds the checkpoints in directories.

    It remembers what it learns of their neighbours, so it serves one pass over a tree.
    `top` is the watched directory. Without one, a link may lead to any weights.
    """

    candidates: Candidates = field(default_factory=Candidates)
    top: str | None = None
    fs: FileSystem = field(default_factory=Files)
    joins_steps: bool = True
    has_parts: Mapping[str, bool] = field(default_factory=dict)  # by step, where verdicts tell
    is_hurried: bool = False  # the daemon is stopping, so a late table joins its save sooner
    crowded: dict[str, Entries] = field(default_factory=dict)  # listings that were thinned, by path

    def __post_init__(self) -> None:
        self._data_sets = DataSets(self.fs)
        self._steps = StepDirectories(
            self.fs, self._names, self._below, self._whole, self._has_more
        )

    def listing(
        self, path: str, name: str, known: Collection[str] = (), wanted: Collection[str] = ()
    ) -> Listing:
        """List a directory. One that is gone is empty; one that cannot be read raises OSError.

        A `known` name stays a checkpoint whatever its first bytes, or its other files, have become.
        One that is `wanted` too stays one among the samples of a data set.
        """
        entries, is_thinned = self._few(path, name, known)
        listing, files = Listing(), []
        if _is_store(path, entries):
            return listing
        own = self._own_entries(path, name, entries, known)
        if own is not None and is_thinned:  # all of a checkpoint's files count
            own = self._own_entries(path, name, entries := self.fs.entries(path), known)
        for entry in entries:
            child = f"{name}/{entry.name}"
            if own is not None and entry.name in own:
                continue
            if entry.is_dir(follow_symlinks=False):
                if self.candidates.worth_entering(child):
                    listing.subdirectories.append(entry.name)
                elif self.candidates.may_be_a_run(child):
                    listing.passed_over.append(entry.path)
            elif self.candidates.barred(child):
                continue
            elif entry.is_file(follow_symlinks=False):
                files.append(entry)
            elif os.path.isdir(entry.path) or self.candidates.named_like_one(child):
                listing.links.append(entry.path)
        self._add_files(listing, path, name, files, known, wanted)
        if own is not None:
            is_alone = not (
                listing.checkpoints or self._hold_checkpoints(path, listing.subdirectories)
            )
            suffix = "" if is_alone and not self._is_root(name) else "/."
            listing.checkpoints.append(self._directory(name + suffix, path + suffix, entries, own))
        if len(listing.checkpoints) == 1:
            listing.checkpoints = [self._placed(listing.checkpoints[0])]
        self._ensure_answered(path)
        return listing

    def owns(self, path: str, name: str, known: Collection[str]) -> set[str]:
        """The entries of a directory that are parts of it, if it is a checkpoint or a store."""
        entries, is_thinned = self._few(path, name, known)
        if _is_store(path, entries):
            return {entry.name for entry in self.fs.entries(path)}
        own = self._own_entries(path, name, entries, known)
        if own and is_thinned:
            own = self._own_entries(path, name, self.fs.entries(path), known)
        if own is None and self._has_lone_file(path, name):
            own = {entry.name for entry in entries}
        self._ensure_answered(path)
        return own or set()

    def _has_lone_file(self, path: str, name: str) -> bool:
        """Whether it is a step whose only checkpoint is a file, which brings the folders in it."""
        if self._is_root(name) or not names.begins_as_step(names.leaf_of(name)):
            return False
        held = self._steps.held(places.absolute(path)) or []
        return len(held) == 1 and not _home_of(held[0])

    def at(self, path: str, *, copy_of: str | None = None) -> Checkpoint | None:
        """The checkpoint that a user means by a path. All that is in a copy belongs to it."""
        status = self.fs.stat(path)
        name = copy_of or os.path.basename(places.absolute(path))
        if not stat.S_ISDIR(status.st_mode):
            return Checkpoint(name, path, Stamp.of(status))
        entries = self.fs.entries(path)
        if copy_of:
            return self._directory(name, path, entries, is_copy=True)
        own = self._own_entries(path, name, entries, ())
        self._ensure_answered(path)
        return None if own is None else self._directory(name, path, entries, own)

    def in_its_series(self, checkpoint: Checkpoint) -> Checkpoint:
        """Name a checkpoint by its real path, as without a daemon, and find its step directory."""
        path = places.real(checkpoint.path) + ("/." if checkpoint.path.endswith("/.") else "")
        return self._placed(checkpoint._replace(name=path))

    def walk(self, top: str) -> Iterator[tuple[str, Listing | OSError]]:
        """Yield the path and the listing of each directory in a tree."""
        pending = [(top.rstrip("/") or "/", os.path.basename(places.absolute(top)))]
        while pending:
            path, name = pending.pop()
            try:
                listing = self.listing(path, name)
            except OSError as error:
                yield path, error
            else:
                yield path, listing
                pending += [(os.path.join(path, s), f"{name}/{s}") for s in listing.subdirectories]

    def _few(self, path: str, run: str, known: Collection[str] = ()) -> tuple[Entries, bool]:
        """List a directory with one file for each crowd. Also says whether it has any crowd."""

        def is_wanted(file: DirEntry) -> bool:
            return (name := f"{run}/{file.name}") in known or self.candidates.forced(name)

        def is_a_save(file: DirEntry) -> bool:
            return self.candidates.accepts(f"./{file.name}", file.path, self.fs)

        is_asked = known or self.candidates.include
        if path in self.crowded and not is_asked:
            return self.crowded[path], True
        entries = self.fs.entries(path)
        few = crowds.thinned(entries, is_wanted if is_asked else None, is_a_save)
        if len(few) < len(entries) and not is_asked:
            self.crowded[path] = few
        return few, len(few) < len(entries)

    def _names(self, path: str) -> list[str]:
        return [entry.name for entry in self._few(path, ".")[0]]

    def _ensure_answered(self, path: str) -> None:
        """Raise any failure to read in a directory; for a step, at any depth, since all counts."""
        self.fs.ensure_answered(path, deep=names.may_be_step(os.path.basename(path)))

    def _below(self, path: str) -> Iterator[Listing | OSError]:
        return (listing for _, listing in replace(self, joins_steps=False).walk(path))

    def _whole(self, path: str) -> Checkpoint:
        return self._directory(os.path.basename(path), path, self.fs.entries(path))

    def _is_root(self, name: str) -> bool:
        return self.top is not None and "/" not in name

    def _own_entries(
        self, path: str, name: str, entries: Entries, known: Collection[str]
    ) -> set[str] | None:
        entries = [e for e in entries if not self.candidates.excluded(f"{name}/{e.name}")]
        everything, folder = {entry.name for entry in entries}, self._folder(path, entries)
        required = self.candidates.required(name, path)
        if self.joins_steps and self._is_declared(path, name, folder):
            return everything or None
        was_one = name in known or f"{name}/." in known
        said = names.parse(folder.name)
        may_be_step = self.joins_steps and (said.may_be_step or said.is_alias)
        if may_be_step and not (self._is_root(name) or kinds.is_claimed(folder)):
            is_likely = True if was_one or required else self.has_parts.get(name)
            is_one = self._steps.is_one_checkpoint(places.absolute(path), is_likely)
            is_one = is_one and not self._holds_samples(path, name, entries)
            if is_one and not required:
                everything = {e.name for e in self._with_lone(places.absolute(path), entries)}
            return everything if is_one and everything else None
        own = membership.own_entries(folder, was_one=was_one)
        asked_for = self._asked_for(name, path)
        return own and own | {entry for entry in everything if matches(entry, asked_for)}

    def _holds_samples(self, path: str, name: str, entries: Entries) -> bool:
        """Whether it is one of the numbered folders of a data set, which has one a sample."""
        files = [entry for entry in entries if entry.is_file(follow_symlinks=False)]
        if not names.leaf_of(name).isdecimal() or self.candidates.forced(name):
            return False
        if any(names.is_like_a_save(file.name) for file in files):
            return False
        return bool(self._data_sets.among(path, files, name.count("/"))[0])

    def _is_declared(self, path: str, name: str, folder: Folder) -> bool:
        """Whether --checkpoint makes it one checkpoint.

        The glob `*` means each directory in the one that was given, and not that one.
        """
        if not self.candidates.declared(name, path) or self._is_root(name):
            return False
        below = ((f"{name}/{s}", os.path.join(path, s)) for s in folder.subdirectories)
        return "/" in name or not any(self.candidates.declared(*each) for each in below)

    def _placed(self, checkpoint: Checkpoint) -> Checkpoint:
        """Put the only checkpoint below a step directory into that directory's series."""
        name, path = checkpoint.name, places.real(checkpoint.path)
        is_own_step = checkpoint.is_directory and (
            checkpoint.pattern or names.may_be_step(names.leaf_of(name))
        )
        if not self.joins_steps or is_own_step or name.endswith("/."):
            return checkpoint
        deepest = min(name.count("/") - bool(self.top), steps.DEEPEST)
        above = path.split("/")[-2 : -2 - deepest : -1] if deepest > 0 else []
        depth = next((at for at, leaf in enumerate(above, 1) if names.may_be_step(leaf)), 0)
        levels = depth or int(bool(above) and names.is_alias(above[0]))  # `last` has no series
        if not (levels and (held := self._steps.held(path := path.rsplit("/", levels)[0]))):
            return checkpoint
        step, own, *_ = name.rsplit("/", levels)
        if len(held) == 1 and not checkpoint.is_directory:
            checkpoint = self._with_side_files(checkpoint, os.path.basename(path))
        beside = (*(file.path for file in checkpoint.beside), *checkpoint.links)
        taken = {own, *(each.partition("/")[0] for each in beside if levels == 1)}
        rest = self._unread(step, [e for e in self.fs.entries(path) if e.name not in taken])
        left_out = {*checkpoint.left_out, *(f"{names.leaf_of(step)}/{n}" for n in rest)}
        return checkpoint._replace(depth=depth, left_out=tuple(sorted(left_out)))

    def _with_side_files(self, checkpoint: Checkpoint, step: str) -> Checkpoint:
        """Give a step's only checkpoint file what was saved beside it."""
        folder, own = os.path.split(places.real(checkpoint.path))
        entries = [
            entry
            for entry in self.fs.entries(folder)
            if entry.name == own or membership.is_saved_in(step, entry, is_beside_a_file=True)
        ]
        if len(entries) < 2:
            return checkpoint
        found = self._directory(checkpoint.name.rpartition("/")[0], folder, entries)
        beside = tuple(file for file in found.members if file.path != own)
        # The stamp must grow with each new one, even if that is made in the same tick, or comes
        # with its old times in a folder that is renamed into place.
        times = [file.stamp.ctime_ns + len(beside) for file in beside]
        ctime_ns = max([(found if found.links else checkpoint).stamp.ctime_ns, *times])
        ctime_ns += sum("/" in file.path for file in beside) + len(found.links)
        return checkpoint._replace(
            stamp=checkpoint.stamp._replace(ctime_ns=ctime_ns),
            beside=beside,
            left_out=tuple(path for path in found.left_out if "/" in path),
            links=found.links,
            grows_in_seconds=found.grows_in_seconds,
        )

    def _with_lone(self, path: str, entries: Entries) -> Entries:
        """The entries of a step, less any that are not saved with a lone checkpoint in a folder."""
        held, step = self._steps.held(path) or [], os.path.basename(path)
        if len(held) != 1 or not (home := _home_of(held[0]).partition("/")[0]):
            return entries
        is_saved = partial(membership.is_saved_in, step, is_beside_a_file=False)
        return [entry for entry in entries if entry.name == home or is_saved(entry)]

    def _has_more(self, path: str) -> bool:
        """Whether the trainer saved more in a step than its only checkpoint's folder can mirror.

        The step is then one checkpoint. Not so with --node-local, since some nodes lack such files,
        and all must give a save one name.
        """
        (lone,), step = self._steps.held(path) or [], os.path.basename(path)
        if not (home := _home_of(lone)) or self.candidates.node_local:
            return False
        entries = self._with_lone(path, self.fs.entries(path))
        whole = self._gather(step, path, entries, is_copy=False, quiet_ns=0)
        own = {f"{home}/{each}" for each in (*(file.path for file in lone.members), *lone.links)}
        more = [file for file in whole.members if file.path not in own]
        inside = {file.path for file in more if file.path.startswith(f"{home}/")}
        if inside and not names.begins_as_step(step):
            return False  # the folder may be a run's, and hold secrets
        # A file brings all that is in its folder, and a directory takes its late tables itself.
        late = {f"{home}/{each}" for each in lone.left_out if lone.grows_in_seconds}
        brought = set(filter(membership.is_side_file, late)) if lone.is_directory else inside
        return any(not link.startswith(f"{home}/") for link in whole.links) or any(
            parts.was_saved_with(lone, file) for file in more if file.path not in brought
        )

    def _add_files(
        self,
        listing: Listing,
        path: str,
        run: str,
        files: Entries,
        known: Collection[str],
        wanted: Collection[str],
    ) -> None:
        free = [file for file in files if not self.candidates.forced(f"{run}/{file.name}")]
        listing.data_set, samples = self._data_sets.among(path, free, run.count("/"))
        skipped = {file.name for file in samples}
        series: dict[str, list[DirEntry]] = defaultdict(list)
        for file in files:
            if file.name not in skipped or f"{run}/{file.name}" in wanted:
                series[names.series_of(file.name)].append(file)
        for group in series.values():
            is_other = len(group) > _MANY_FILES and not self.candidates.accepts(
                f"{run}/{group[0].name}", group[0].path, self.fs
            )
            for entry in group:
                name = f"{run}/{entry.name}"
                if (
                    name in known
                    or self.candidates.forced(name)
                    or (not is_other and self.candidates.accepts(name, entry.path, self.fs))
                ):
                    with contextlib.suppress(FileNotFoundError):
                        stamp = Stamp.of(entry.stat(follow_symlinks=False))
                        listing.checkpoints.append(Checkpoint(name, entry.path, stamp))

    def _directory(
        self,
        name: str,
        path: str,
        entries: Entries,
        own: Collection[str] | None = None,
        *,
        is_copy: bool = False,
    ) -> Checkpoint:
        """Make a checkpoint of a directory's `own` entries, or of all."""
        required = () if name.endswith("/.") else self.candidates.required(name, path)
        others = [entry for entry in entries if own is not None and entry.name not in own]
        entries = [entry for entry in entries if own is None or entry.name in own]
        quiet_ns = HURRIED_SECONDS * 10**9 if self.is_hurried else None
        found = self._gather(name, path, entries, is_copy=is_copy, quiet_ns=quiet_ns)
        glob, leaf = self.candidates.declared(name, path), names.leaf_of(name)
        folder = replace(self._folder(path, entries), known_as=leaf)
        return found._replace(
            is_plain=not kinds.is_claimed(folder),
            pattern=glob.rpartition("/")[2] if names.series_of(leaf) == leaf else "",
            required=required,
            left_out=(*self._unread(name, others), *found.left_out),
        )

    def _gather(
        self, name: str, path: str, entries: Entries, *, is_copy: bool, quiet_ns: int | None
    ) -> Checkpoint:
        rules = self.candidates, self.top, self._asked_for(name, path)
        return membership.gather(
            self.fs, name, path, entries, *rules, is_copy=is_copy, quiet_ns=quiet_ns
        )

    def _asked_for(self, name: str, path: str) -> list[str]:
        """The user's globs for members. An --include that may mean a checkpoint is not one."""
        included = filter(membership.is_side_file, self.candidates.include)
        return [*self.candidates.required(name.removesuffix("/."), path), *included]

    def _unread(self, name: str, entries: Entries) -> list[str]:
        """Name those of a directory's entries that are neither logs nor other saves."""
        return sorted(
            entry.name
            for entry in entries
            if names.parse(entry.name).certainty < names.Certainty.WORDED
            and not (membership.is_log(entry.name) or self.candidates.named_like_one(entry.name))
            and not self.candidates.excluded(f"{name}/{entry.name}")
        )

    def _folder(self, path: str, entries: Entries) -> Folder:
        below = frozenset(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return Folder(self.fs, path, frozenset(entry.name for entry in entries) - below, below)

    def _hold_checkpoints(self, path: str, subdirectories: list[str]) -> bool:
        if any(names.parse(name).is_step_directory for name in subdirectories):
            return True
        for name in sorted(subdirectories)[:_PEEKS]:
            with contextlib.suppress(OSError):
                folder = self._folder(below := os.path.join(path, name), self.fs.entries(below))
                has_weights = any(map(membership.looks_like_weights, folder.files))
                if has_weights or kinds.is_claimed(folder):
                    return True
        return False


def _home_of(held: Checkpoint) -> str:
    """The folder of a step that a checkpoint is, or lies in. Empty for the step itself."""
    return "" if held.name == "." else names.home_of(held.name, held.is_directory)


def _is_store(path: str, entries: Entries) -> bool:
    return is_store(os.path.basename(path), {entry.name for entry in entries})
