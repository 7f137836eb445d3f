"""What every format makes of a file: tensors, storages as byte ranges, and a CPU plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptd.formats.reader import Reader
from ckptd.types.findings import finding
from ckptd.types.manifest import TensorEntry
from ckptd.types.report import Finding


class Refusal(Exception):
    """The file cannot be described: it is damaged, unsafe or past a limit."""

    def __init__(self, cause: Finding) -> None:
        super().__init__(cause.message)
        self.finding = cause
        self.format: str | None = None
        # Describes what is left. Its storages may be absent, or reach past the end of the file.
        self.remains: Callable[[], Description] | None = None
        self.opcodes: Callable[[], list[str]] = list  # those around a fault in a pickle


class OtherFormat(Exception):
    """The file is something that ckptd does not check, which is no fault."""

    def __init__(self, format: str | None, what: str) -> None:
        super().__init__(what)
        self.format = format
        self.finding = finding("other_format", f"This is {what}.")


def damage(
    code: str,
    message: str,
    *,
    offset: int | None = None,
    tensor: str | None = None,
    hint: str | None = None,
) -> Refusal:
    return Refusal(finding(code, message, offset=offset, tensor=tensor, hint=hint))


def truncated(
    size_bytes: int, due_bytes: int, where: str, *, exact: bool, tensor: str | None = None
) -> Refusal:
    due = (
        f"{due_bytes:,}, so it lacks {due_bytes - size_bytes:,}"
        if exact
        else f"at least {due_bytes:,}"
    )
    message = f"The file ends {where}: it has {size_bytes:,} bytes of {due}."
    return damage("truncated", message, offset=size_bytes, tensor=tensor)


@dataclass(slots=True, eq=False)
class Storage:
    """A run of bytes that tensors look into, or any other record that has a checksum."""

    key: str
    size_bytes: int
    offset: int | None = None  # in the source; None if it is absent, or held in `inline`
    crc: int | None = None
    packed_bytes: int | None = None  # its length in the source, if it is deflated or text there
    text_dtype: str | None = None  # set if it is written as decimal numbers
    file: Any = None  # the member of the checkpoint that holds it
    inline: bytes | None = None
    tensors: list[Tensor] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.tensors[0].label if self.tensors else f"record '{self.key}'"

    @property
    def tensor_name(self) -> str | None:
        return self.tensors[0].name if self.tensors else None


@dataclass(slots=True, eq=False)
class Tensor:
    """A view of a storage, under the name that it has in the saved object."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    storage: Storage | None  # None on the meta device
    offset_bytes: int = 0  # into the storage
    device: str | None = None
    part: str = ""  # names a helper array of a sparse, nested or quantized tensor
    in_optimizer: bool = False
    is_scratch: bool = False  # a work buffer, which may never have been initialised
    requires_grad: bool = False
    lazy: tuple[str, ...] = ()  # "conj" and "neg", which torch applies when the tensor is used
    whole_shape: tuple[int, ...] = ()  # set, with `origin`, if this is a slice that one rank saved
    origin: tuple[int, ...] = ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def entry(self, file: int, offset: int | None, big_endian: bool) -> TensorEntry:
        """Its row in a manifest, if it lies at this offset of this file."""
        form = self.name, self.part, self.dtype, self.shape, self.strides, self.device or ""
        return TensorEntry(*form, file, offset, big_endian, self.whole_shape, self.origin)

    @property
    def is_placeholder(self) -> bool:
        return self.storage is None or (self.shape == (0,) and not (self.part or self.is_scratch))

    @property
    def span_elements(self) -> int:
        """The distance from the first element to just past the last one."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def label(self) -> str:
        return f"tensor '{self.name}'" if self.name else "the saved tensor"


@dataclass(eq=False)
class Sliced:
    """A tensor whose slices were saved apart, each with its starting index in every dimension."""

    dtype: str
    shape: tuple[int, ...]
    slices: list[tuple[tuple[int, ...], Tensor]]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Copy(NamedTuple):
    """A range of the source that goes into the mirror, inflated or swapped if need be."""

    offset: int
    size_bytes: int
    deflated: bool = False
    swap_bytes: int = 1  # the width of the words whose bytes are reversed


Plan = list[bytes | Copy]


def plan_bytes(plan: Plan) -> int:
    return sum(
        segment.size_bytes if isinstance(segment, Copy) else len(segment) for segment in plan
    )


def shifted(plan: Plan, offset: int) -> Plan:
    """Return the plan of a file that lies at this offset within the source."""
    return [s._replace(offset=s.offset + offset) if isinstance(s, Copy) else s for s in plan]


def spliced(size_bytes: int, edits: Iterable[tuple[int, int, Plan]]) -> Plan:
    """Return a plan that copies a file, but for each edit's start to end. Edits come in order."""
    plan, at = Plan(), 0
    for start, end, replacement in edits:
        plan += [Copy(at, start - at), *replacement]
        at = end
    return [*plan, Copy(at, size_bytes - at)]


@dataclass
class Description:
    """One file's structure. Its format builds it; then a layout may rename its tensors."""

    tensors: list[Tensor]
    storages: list[Storage]  # those with an offset never overlap
    plan: Callable[[], Plan]  # the CPU mirror; worked out only when one is wanted
    findings: list[Finding] = field(default_factory=list)
    step: int | None = None
    root: Any = None  # the saved object, as the nodes of a pickle with `Tensor`s among them
    metadata: dict[str, str] = field(default_factory=dict)
    checksummed: bool = False
    big_endian: bool = False
    order_is_known: bool = True
    format: str = ""  # filled in by the registry; empty for a file that is not a checkpoint
    loader: str = ""  # for the load test, if that is not the format's
    unpacked: Reader | None = None  # what the offsets count in, if the file is compressed whole
    updates: int | None = None  # of the weights, if the file counts them outside its object


def opaque(size_bytes: int) -> Description:
    """Describe a file that is only copied."""
    return Description([], [], lambda: [Copy(0, size_bytes)])


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))
