"""A save's tensors, whole and counted once, and statistics of the few that a view shows.

Reading a manifest blocks, and so do the small reads of a mirror that the statistics take.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from operator import attrgetter, mul
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptd.formats import arrays, content, dtypes
from ckptd.server.page import words
from ckptd.store import mirrors
from ckptd.system import memory
from ckptd.types.manifest import LostTensor, MirrorFile, TensorEntry

_NUMBER = re.compile(r"[0-9]+")
_STEP = re.compile(r"[^./]*[./]")
_READS, _RUN = 16, 256  # for each tensor, and the elements in each
SAMPLED = _READS * _RUN
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall in step with no row length

Values = NDArray[np.float64]


@dataclass(slots=True, eq=False)
class JoinedTensor:
    """A tensor with its slices or helper arrays. `joined` makes it, and nothing changes it."""

    name: str
    entries: list[TensorEntry] = field(default_factory=list)  # of many slices, an even sample
    count: int = 0  # of all its entries
    size_bytes: int = 0
    own_bytes: int = 0  # those that no other tensor has been charged for
    shares_with: str | None = None
    why_lost: str = ""
    _stride: int = 1

    def add(self, entry: TensorEntry, size_bytes: int) -> None:
        if not entry.part:
            self.entries.insert(0, entry)
        elif self.count % self._stride == 0:
            self.entries.append(entry)
        if len(self.entries) > 2 * _READS:
            self.entries, self._stride = self.entries[::2], 2 * self._stride
        self.count += 1
        self.size_bytes += size_bytes

    @property
    def first(self) -> TensorEntry:
        return self.entries[0]

    @property
    def shape(self) -> list[int]:
        return list(self.first.whole_shape or self.first.shape)

    @property
    def form(self) -> str:
        return f"{self.first.dtype} {self.shape}" if self.first.dtype else ""


@dataclass(eq=False)
class Contents:
    """A save's files and tensors. It never changes once it is made."""

    files: list[MirrorFile]
    tensors: list[JoinedTensor]  # in the order in which they were saved
    by_name: dict[str, JoinedTensor]
    bytes_by_device: Counter[str]

    @cached_property
    def in_order(self) -> list[JoinedTensor]:
        """The tensors sorted by name, with layer 2 before layer 10."""
        return sorted(self.tensors, key=lambda w: _NUMBER.sub(lambda n: n[0].zfill(12), w.name))


class Branch(NamedTuple):
    """The tensors whose names start alike."""

    prefix: str
    label: str
    tensors: int
    size_bytes: int


def size_of(entry: TensorEntry) -> int:
    return dtypes.lookup(entry.dtype).bits * math.prod(entry.shape) // 8


def is_dense(entry: TensorEntry) -> bool:
    """Whether its elements fill one range of bytes, in whatever order."""
    span = 1 + sum(map(mul, entry.shape, entry.strides)) - sum(entry.strides)
    return entry.offset is not None and span == math.prod(entry.shape)


@lru_cache(4)  # a mirror never changes, and a view needs two
def of_mirror(directory: Path) -> Contents:
    """Read a mirror's files and tensors from its manifest.

    Raises OSError, or ValueError if the manifest is damaged.
    """
    with memory.without_collection(), open(directory / mirrors.MANIFEST, "rb") as lines:
        pages = (mirrors.parse_page(line) for line in lines if not line.startswith(b'{"chunks"'))
        return joined(mirrors.list_files(directory), (e for page in pages for e in page.tensors))


def joined(
    files: list[MirrorFile], entries: Iterable[TensorEntry], lost: Sequence[LostTensor] = ()
) -> Contents:
    """Group a manifest's entries into whole tensors, and count each byte once.

    They come file by file, and only one file's are held at a time: a large job has millions.
    """
    contents = Contents(files, [], {}, Counter())
    boxes: dict[tuple[int, ...], dict[tuple[int, ...], int]] = defaultdict(dict)  # by whole shape
    seen: dict[str, int] = {}  # by name, a bit for each of those boxes
    for _, of_a_file in groupby(entries, attrgetter("file")):
        sized = []
        for entry in of_a_file:
            if entry.whole_shape:
                numbers = boxes[tuple(entry.whole_shape)]
                bit = 1 << numbers.setdefault((*entry.origin, *entry.shape), len(numbers))
                if (bits := seen.get(entry.name, 0)) & bit:
                    continue  # several ranks have saved this slice
                seen[entry.name] = bits | bit
            tensor = contents.by_name.get(entry.name)
            if tensor is None or not (entry.part or tensor.first.part or entry.whole_shape):
                contents.by_name[entry.name] = tensor = JoinedTensor(entry.name)
                contents.tensors.append(tensor)
            tensor.add(entry, size := size_of(entry))
            sized.append((entry, size, tensor))
        contents.bytes_by_device.update(_charge(sized))
    by_file = {(each.name, each.first.file): each for each in contents.tensors if lost}
    for each in lost:
        _add_lost(contents, each, by_file.get((each.name, each.file)))
    return contents


def _add_lost(contents: Contents, lost: LostTensor, tensor: JoinedTensor | None) -> None:
    """Mark a tensor as lost, and give it the size that it should have."""
    whole = TensorEntry(lost.name, "", lost.dtype, lost.shape, (), "", 0, None, False, (), ())
    if (tensor := tensor or contents.by_name.get(lost.name)) is None:
        contents.by_name[lost.name] = tensor = JoinedTensor(lost.name, [whole])
        contents.tensors.append(tensor)
    tensor.why_lost = tensor.why_lost or lost.why
    if lost.dtype:
        lacking_bytes = size_of(whole) - tensor.size_bytes
        tensor.size_bytes += lacking_bytes
        tensor.own_bytes += lacking_bytes
        contents.bytes_by_device[tensor.first.device] += lacking_bytes


def _charge(sized: list[tuple[TensorEntry, int, JoinedTensor]]) -> Counter[str]:
    """Add one file's entries to `own_bytes` and `shares_with`, and return the bytes by device.

    Each byte counts once, for the first and largest of the tensors that hold it.
    """
    by_device: Counter[str] = Counter()
    sized.sort(key=lambda item: (item[0].offset or 0, -item[1]))
    end, last = 0, None  # how far the dense ones reach, and which reaches so far
    views: dict[tuple[object, ...], JoinedTensor] = {}
    for entry, size, tensor in sized:
        holder, start = tensor, entry.offset or 0
        if entry.device == "meta":
            size = 0
        elif is_dense(entry):
            holder = last if last and start < end else tensor
            if size := max(0, start + size - max(start, end)):
                end, last = max(start, end) + size, tensor
        elif entry.offset is not None:
            key = start, tuple(entry.shape), tuple(entry.strides)
            holder = last if last and start < end else views.setdefault(key, tensor)
            held = math.prod(n for n, step in zip(entry.shape, entry.strides, strict=True) if step)
            size = dtypes.lookup(entry.dtype).bits * held // 8 if holder is tensor else 0
        tensor.own_bytes += size
        by_device[entry.device] += size
        if holder is not tensor:
            tensor.shares_with = holder.name
    return by_device


def branches(tensors: Sequence[JoinedTensor]) -> tuple[str, list[Branch]]:
    """Return the prefix of all the names, and each branch below it with several tensors."""
    stem = words.common_branch([tensor.name for tensor in tensors])
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if step := _STEP.match(tensor.name, len(stem)):
            counts[step[0]] += 1
            sizes[step[0]] += tensor.own_bytes
    several = ((label, count) for label, count in counts.items() if count > 1)
    return stem, [Branch(stem + label, label, count, sizes[label]) for label, count in several]


def trail(prefix: str) -> Iterator[tuple[str, str]]:
    """Each step of a prefix, with the prefix up to it."""
    return ((step[0], prefix[: step.end()]) for step in _STEP.finditer(prefix))


def differences(before: Contents, after: Contents) -> list[tuple[str, str]]:
    """The name of each tensor that came, went or changed its form, and what happened to it."""
    old, new = before.by_name, after.by_name
    found = [(name, f"removed; it was {old[name].form}") for name in old if name not in new]
    for name, tensor in new.items():
        if name not in old:
            found.append((name, f"added, as {tensor.form}"))
        elif (old[name].first.dtype, old[name].shape) != (tensor.first.dtype, tensor.shape):
            found.append((name, f"was {old[name].form}, and is {tensor.form}"))
    return found


class LocalMirror(NamedTuple):
    """A mirror on this node."""

    directory: Path
    contents: Contents


class Statistics(NamedTuple):
    """A summary of a tensor's sampled values.

    The RMS, the extremes and the update ratio are of the finite values. They are None where there
    are none, or nothing to compare them with.
    """

    rms: float | None
    least: float | None
    most: float | None
    zero_fraction: float
    non_finite_fraction: float
    update_ratio: float | None


def statistics(
    tensor: JoinedTensor, mirror: LocalMirror, before: LocalMirror | None
) -> Statistics | None:
    """Sample a tensor, and compare it with the save before. Raises OSError.

    Returns None for a tensor that is no plain range of numbers.
    """
    if (values := _sample(tensor, mirror)) is None:
        return None
    old, earlier = before.contents.by_name.get(tensor.name) if before else None, None
    if before and old and _layout(old) == _layout(tensor):
        earlier = _sample(old, before)
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        moved = None
        if earlier is not None and len(earlier) == len(values):
            both = np.isfinite(values) & np.isfinite(earlier)
            if size := _rms(earlier[both]):
                moved = (_rms(values[both] - earlier[both]) or 0) / size
        return Statistics(
            _rms(finite),
            float(finite.min()) if len(finite) else None,
            float(finite.max()) if len(finite) else None,
            float((values == 0).mean()),
            1 - len(finite) / len(values),
            moved,
        )


def _layout(tensor: JoinedTensor) -> list[object]:
    return [(entry.shape, entry.strides, entry.origin) for entry in tensor.entries]


def _rms(values: Values) -> float | None:
    return math.sqrt(values.dot(values) / len(values)) if len(values) else None


def _sample(tensor: JoinedTensor, mirror: LocalMirror) -> Values | None:
    slices = tensor.entries if tensor.first.whole_shape else tensor.entries[:1]
    entries = [entry for entry in slices if is_dense(entry)]
    entries = entries[:: math.ceil(len(entries) / _READS) or 1]
    dtype, data = dtypes.lookup(tensor.first.dtype), bytearray()
    for entry in entries:
        path = mirror.directory / mirrors.FILES / mirror.contents.files[entry.file].path
        with open(path, "rb", buffering=0) as file:
            for first, count in _runs(math.prod(entry.shape), _READS // len(entries)):
                start = (entry.offset or 0) + first * dtype.size_bytes
                size = count * dtype.size_bytes
                if len(run := os.pread(file.fileno(), size, start)) < size:
                    return None
                data += content.swapped(run, dtype.word_bytes) if entry.big_endian else run
    values: Values | None = arrays.to_numbers(bytes(data), tensor.first.dtype) if data else None
    return values


def _runs(elements: int, reads: int) -> Iterator[tuple[int, int]]:
    if elements <= reads * _RUN:
        yield 0, elements
        return
    stretch = elements / reads
    for index in range(reads):
        yield int(index * stretch + (index * _GOLDEN) % 1 * (stretch - _RUN)), _RUN
