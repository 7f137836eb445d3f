"""What the archives that hold checkpoint files share: one description of all their members."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptd.formats.description import Description, OtherFormat, Plan, Refusal, damage, shifted
from ckptd.formats.pickles.nodes import Mapping
from ckptd.formats.pickles.tree import escape_key
from ckptd.formats.reader import Reader, Window
from ckptd.types.report import Finding

Describe = Callable[[Reader, str], Description]


class Inner(NamedTuple):
    """A checkpoint file in an archive. Its storages' offsets count from the archive's start."""

    name: str
    offset: int
    size_bytes: int
    description: Description

    def plan(self) -> Plan:
        return shifted(self.description.plan(), self.offset)


def inner(describe: Describe, reader: Reader, name: str, offset: int, size_bytes: int) -> Inner:
    """Describe one member of an archive, or raise a `Refusal` that names it."""
    try:
        description = describe(Window(reader, offset, size_bytes), posixpath.basename(name))
    except OtherFormat as other:
        message = f"'{name}' should hold tensors, but is {other}."
        raise damage("not_a_checkpoint", message, offset=offset) from None
    except Refusal as refusal:
        raise Refusal(_within(refusal.finding, name, offset)) from None
    for storage in description.storages:
        storage.offset = None if storage.offset is None else storage.offset + offset
    description.findings = [_within(item, name, offset) for item in description.findings]
    return Inner(name, offset, size_bytes, description)


def _within(cause: Finding, name: str, offset: int) -> Finding:
    place = None if cause.offset is None else offset + cause.offset
    return replace(cause, message=f"In {name!r}: {cause.message}", offset=place)


def joined(members: Sequence[Inner], plan: Callable[[], Plan]) -> Description:
    """Make one description of an archive's members.

    A lone member is the whole object. Of several, each is a branch named after it.
    """
    parts = [member.description for member in members]
    if len({part.big_endian for part in parts}) > 1:
        raise damage("malformed", "The archive's members differ in byte order.")
    root = parts[0].root
    if len(members) > 1:
        root = Mapping()
        for member in members:
            stem = posixpath.splitext(member.name)[0]
            root.flat += [stem, member.description.root]
            for tensor in member.description.tensors:
                tensor.name = f"{escape_key(stem)}/{tensor.name}".removesuffix("/")
    return Description(
        [tensor for part in parts for tensor in part.tensors],
        [storage for part in parts for storage in part.storages],
        plan,
        [item for part in parts for item in part.findings if item.code != "no_checksum"],
        next((part.step for part in parts if part.step is not None), None),
        root,
        checksummed=all(part.checksummed for part in parts),
        big_endian=parts[0].big_endian,
    )
