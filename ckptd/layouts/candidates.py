"""Which files in a directory tree are worth judging."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from ckptd.formats import foreign, registry
from ckptd.layouts import filesystem, names
from ckptd.layouts.filesystem import FileSystem
from ckptd.system import places

STORE_SUFFIX = ".ckptd"  # a job's default store is its directory's name with this at the end

_TEMPORARY = re.compile(
    r"\A(\.|tmp-checkpoint-|tmp[a-z0-9_]{8}\Z)"
    r"|[._-](tmp|temp)\Z|\.tmp(?![a-z])|\.temp\.|\.tmp\w{6,8}\Z"
    r"|(\.(part|partial|incomplete|crdownload|filepart)|~|\._COPYING_)\Z",
    re.IGNORECASE,
)
_TEMPORARY_WORD = re.compile(r"([^.].*)[_-]te?mp", re.IGNORECASE)
# Each is several torch zips end to end, and would look like one damaged zip.
_FRAGMENTS = (".distcp",)
_STORE_PARTS = ("format", "verdicts", "mirrors")

Roots = Sequence[tuple[str, str]]  # the name and the path of each directory that a daemon watches


@dataclass(frozen=True)
class Candidates:
    """The rules, with the user's globs. Each method takes a name: `runs/gpt/step-100.pt`."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    checkpoint: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    by_run: Sequence[tuple[str, Mapping[str, Sequence[str]]]] = ()  # either of the last two
    roots: Roots = ()
    node_local: bool = False  # other nodes hold the rest of each directory

    def declared(self, name: str, path: str) -> str:
        """The --checkpoint glob that makes this directory one checkpoint, if there is one."""
        globs = (glob.strip("/") for glob in self._for_run("checkpoint", name, path))
        forms = PurePosixPath(name), PurePosixPath(places.absolute(path))
        return next((g for g in globs if g.strip("./") and any(p.match(g) for p in forms)), "")

    def required(self, name: str, path: str) -> tuple[str, ...]:
        return tuple(self._for_run("require", name, path))

    def _for_run(self, key: str, name: str, path: str) -> Sequence[str]:
        globs: Sequence[str] = getattr(self, key)
        for run, rule in self.by_run:
            if key in rule and table_applies(run, name, places.absolute(path), self.roots):
                globs = rule[key]
        return globs

    def forced(self, name: str) -> bool:
        return matches(name, self.include)

    def excluded(self, name: str) -> bool:
        is_stored = STORE_SUFFIX in name and any(map(is_store_name, name.split("/")[1:]))
        return is_stored or matches(name, self.exclude)

    def barred(self, name: str) -> bool:
        if self.excluded(name):
            return True
        temporary = any(is_temporary(part) for part in name.split("/")[1:] if part != ".")
        return (temporary or name.endswith(_FRAGMENTS)) and not self.forced(name)

    def named_like_one(self, name: str) -> bool:
        return foreign.is_checkpoint_name(name) or self.forced(name)

    def accepts(self, name: str, path: str, fs: FileSystem) -> bool:
        return not self.barred(name) and (
            self.named_like_one(name)
            or registry.looks_like_checkpoint(filesystem.head(fs, path, registry.HEAD_BYTES), name)
        )

    def worth_entering(self, directory: str) -> bool:
        """An --include glob may match a file below a directory that has a temporary name."""
        return not (self.excluded(directory) if self.include else self.barred(directory))

    def may_be_a_run(self, directory: str) -> bool:
        """Of one that is not entered, since `high_temp` is called like a temporary copy."""
        stem = _TEMPORARY_WORD.fullmatch(names.leaf_of(directory))
        is_a_save = stem and (names.may_be_step(stem[1]) or names.is_like_a_save(stem[1]))
        return bool(stem and not is_a_save and not self.excluded(directory))


def is_store_name(leaf: str) -> bool:
    """Whether it is named as a job's store. The hidden folder of `follow` has that suffix too."""
    return leaf.endswith(STORE_SUFFIX) and not leaf.startswith(".")


def is_store(leaf: str, entries: Collection[str]) -> bool:
    """Whether a directory with these entries is a store, whose copies are no saves of a trainer.

    A job's store may hold what was set aside before any daemon has opened it.
    """
    is_a_jobs = is_store_name(leaf) and ".gitignore" in entries
    return is_a_jobs or all(part in entries for part in _STORE_PARTS)


def is_temporary(leaf: str) -> bool:
    return _TEMPORARY.search(leaf) is not None


def table_applies(glob: str, name: str, path: str, roots: Roots) -> bool:
    """Whether a `[runs."GLOB"]` table is for this save, whatever the key.

    Without a daemon a run has no name, so the glob may match in its path too, though not merely
    in what lies above the watched directory.
    """
    leaf = names.leaf_of(name)
    if names.may_be_step(leaf) or foreign.is_checkpoint_name(leaf):  # it is no run's name
        name, path = names.run_of(name), names.run_of(path)
    above = (names.run_of(top) for _, top in roots if f"{path}/".startswith(f"{top}/"))
    return matches(name, [glob]) or (
        matches(path, [glob]) and not any(matches(each, [glob]) for each in above)
    )


def matches(name: str, globs: Sequence[str]) -> bool:
    """A glob may match any run of the name's parts, such as the file or a directory above it."""
    return bool(globs) and any(fnmatchcase(f"/{name}/", f"*/{g.strip('/')}/*") for g in globs)
