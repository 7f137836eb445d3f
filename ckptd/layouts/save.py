"""A checkpoint that has been opened: its members described, and joined into one object."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from ckptd.formats import json_file, object_reader, registry
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Description, OtherFormat, Refusal, Storage, Tensor
from ckptd.formats.pickles.tree import escape_key
from ckptd.formats.reader import Reader, SourceChanged
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.layouts.filesystem import FileSystem, OpenFile
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity

_OPEN_FILES = 64

Describe = Callable[[Reader, str], Description]


@dataclass(eq=False)
class Member:
    """One file of a save: described, refused, or not yet looked at."""

    file: File
    description: Description | None = None
    refusal: Refusal | None = None
    is_vouched_for: bool = False  # its layout would notice if it were missing

    @property
    def path(self) -> str:
        return self.file.path


@dataclass
class Part:
    """A branch of the joined object, such as the model, whatever number of files holds it."""

    root: Any
    members: list[Member]


@dataclass(eq=False)
class Save:
    """An opened checkpoint, with its members' descriptions and open files.

    One thread opens and uses it. Reading any member raises `SourceChanged` if it is no longer what
    was listed.
    """

    checkpoint: Checkpoint
    fs: FileSystem
    lenient: bool = False  # take what remains of a damaged member
    format: str | None = None
    root: Any = None
    is_joined: bool = False  # the root has a branch for each part, which tensor names start with
    is_open_ended: bool = False  # nothing states its number of ranks
    step: int | None = None  # as the contents state it
    findings: list[Finding] = field(default_factory=list)  # other than its members' own
    parts: dict[tuple[str, ...], Part] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # tensors that only an index still names
    # The file that is written last, and the files that it closes.
    markers: list[tuple[Member, list[Member]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.members = {file.path: Member(file) for file in self.checkpoint.members}
        self._readers: LRUCache[File, OpenFile] = LRUCache(_OPEN_FILES)
        self.arrays = Arrays(self._locate)

    def __enter__(self) -> Save:
        return self

    def __exit__(self, *_: object) -> None:
        self.arrays.close()
        while self._readers:
            self._readers.popitem()[1].close()

    def dismantle(self) -> None:
        """Break its cycles, so that its objects are freed with no pass of the collector."""
        for member, description in self.described:
            for storage in description.storages:
                storage.tensors.clear()
            member.description = None
        self.root = None
        self.parts.clear()

    def reader(self, file: File) -> Reader:
        """Return the bytes that the file's description refers to, unpacked if need be."""
        member = self.members.get(file.path)
        unpacked = member.description.unpacked if member and member.description else None
        opened = self.open(file)  # before a pass's threads ask for it
        return unpacked or opened

    def open(self, file: File) -> OpenFile:
        """Open a file, or reuse it. It stays open until some dozens of others have been used."""
        if file not in self._readers:
            if len(self._readers) >= _OPEN_FILES:  # the cache would drop one without closing it
                with closing(self._readers.popitem()[1]) as oldest:
                    oldest.ensure_unchanged()
            try:
                self._readers[file] = self.fs.open(file.location)
            except (FileNotFoundError, NotADirectoryError):
                raise SourceChanged from None
            if not file.stamp.same_save(self._readers[file].stamp):
                raise SourceChanged
        return self._readers[file]

    def expect(self, file: File, ranges: Iterable[tuple[int, int]]) -> None:
        """Announce small reads well ahead. Files on other nodes are then read in few calls."""
        if announce := getattr(self.fs, "expect", None):
            announce(file.location, ranges)

    def _locate(self, storage: Storage) -> tuple[Reader, bool]:
        return self.reader(storage.file.file), storage.file.description.big_endian

    def ensure_unchanged(self) -> None:
        for reader in self._readers.values():
            reader.ensure_unchanged()

    def describe(self, path: str, how: Describe = registry.describe) -> Description | None:
        """Describe a member, once. Returns None if it is damaged, and may raise `OtherFormat`."""
        member = self.members[path]
        if member.description is None and member.refusal is None:
            try:
                member.description = how(_Reopening(self, member.file), posixpath.basename(path))
            except Refusal as refusal:
                member.refusal = refusal
                if self.lenient:
                    member.description = _remains(refusal)
            for storage in member.description.storages if member.description else ():
                storage.file = member
        return member.description

    def weights(self, path: str) -> Description | None:
        """Describe a member that has to be a checkpoint file. Any other format is a fault."""
        self.members[path].is_vouched_for = True
        try:
            return self.describe(path)
        except OtherFormat as other:
            message = f"{path} should hold tensors, but is {other}."
            self.members[path].refusal = Refusal(finding("not_a_checkpoint", message))
            return None

    def json(self, path: str) -> dict[str, Any] | None:
        description = self.describe(path, json_file.describe)
        return description.root if description and type(description.root) is dict else None

    def report(self, code: str, message: str, path: str | None, **details: Any) -> None:
        self.findings.append(finding(code, message, file=path, **details))

    def require(self, path: str, why: str) -> bool:
        """Report a member as missing, with the reason, unless it is there. Returns which."""
        if path not in self.members:
            self.report("missing_file", f"{path} is missing: {why}.", path)
        return path in self.members

    def ignore(self, paths: Iterable[str], why: str) -> None:
        """Drop members that loaders would not read, with a note for each."""
        for path in paths:
            del self.members[path]
            self.report("ignored_file", f"Loaders ignore {path}, {why}.", path)

    def mixed(self, message: str, path: str, tensor: str | None = None) -> None:
        self.report("mixed_save", message, path, severity=Severity.INVALID, tensor=tensor)

    @property
    def described(self) -> list[tuple[Member, Description]]:
        return [(m, m.description) for m in self.members.values() if m.description]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, description in self.described for tensor in description.tensors]

    def all_findings(self) -> list[Finding]:
        found = list(self.findings)
        for member in self.members.values():
            own = [member.refusal.finding] if member.refusal else []
            own += member.description.findings if member.description else []
            found += [replace(item, file=member.path) for item in own]
        return found


class _Reopening:
    """A reader that opens its file again when it has to.

    A description reads on when it plans its mirror, by when its file may have been closed.
    """

    def __init__(self, save: Save, file: File) -> None:
        self._open = partial(save.open, file)
        self.size_bytes = self._open().size_bytes

    def read(self, offset: int, size_bytes: int) -> bytes:
        return self._open().read(offset, size_bytes)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._open().read_into(offset, buffer)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        object_reader.expect(self._open(), ranges)


def _remains(refusal: Refusal) -> Description | None:
    try:
        return refusal.remains() if refusal.remains else None
    except Refusal:
        return None


def join_name(steps: Iterable[str], rest: str = "") -> str:
    return "/".join([*map(escape_key, steps), *([rest] if rest else [])])
