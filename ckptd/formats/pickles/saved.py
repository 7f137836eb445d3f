"""What the torch formats share: from a pickle to its tensors, storages and notes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ckptd.formats import dtypes, limits
from ckptd.formats.description import Refusal, Storage, Tensor, damage, truncated
from ckptd.formats.pickles import generators, machine, opcodes, retag, safety, tree
from ckptd.formats.pickles.nodes import Global, Pickle, class_of
from ckptd.formats.pickles.tensors import TensorReader, View, device_name, is_count, is_storage_id
from ckptd.formats.reader import Reader
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.types.text import listing, shorten

_UNTYPED = ("UntypedStorage", "_UntypedStorage")
_ALWAYS_THERE = sys.stdlib_module_names | {"torch", "__torch__", "numpy"}
_FIRST_READ_BYTES = 256 << 10
_WIDTHS = {name: dtype.size_bytes for name, dtype in dtypes.DTYPES.items()}


@dataclass
class SavedObject:
    """What one pickle holds, before its storages are found in the file."""

    root: Any
    tensors: list[Tensor]
    storages: dict[str, View]  # in the order of first use; their offsets are not yet known
    notes: list[Finding]
    step: int | None


def interpret(pickle: Pickle, *, legacy: bool, base: int = 0) -> SavedObject:
    """Bind a pickle's persistent ids to storages, and find its tensors.

    `base` is the offset in the file at which `pickle.data` starts.
    """
    return summarise(pickle, _bind_storages(pickle, legacy, base), base)


def summarise(pickle: Pickle, storages: dict[str, View], base: int) -> SavedObject:
    """Find the tensors, notes and step of a pickle whose persistent ids are bound."""
    tensors = tree.find_tensors(pickle.root, base)
    notes = retag.embedded_gpu_notes(pickle) + generators.notes(pickle)
    foreign = {g.path for g in pickle.globals if g.path.partition(".")[0] not in _ALWAYS_THERE}
    if foreign:
        message = f"The file pickles code that is not torch's: {listing(sorted(foreign))}."
        notes.append(finding("needs_classes", message))
    return SavedObject(pickle.root, tensors, storages, notes, tree.saved_step(pickle.root))


def storage_dtype(cls: Any) -> str | None:
    name = cls.name if type(cls) is Global else ""
    prefix = name.removesuffix("Storage")
    # libtorch names the class of a newer dtype after that dtype.
    newer = prefix.lower() if prefix != name and prefix.lower() in dtypes.DTYPES else None
    return "uint8" if name in _UNTYPED else dtypes.CLASS_PREFIXES.get(prefix, newer)


def _bind_storages(pickle: Pickle, legacy: bool, base: int) -> dict[str, View]:
    storages: dict[str, View] = {}
    malformed = TensorReader(base).malformed
    dtype_of, name_of = cache(storage_dtype), cache(device_name)
    for reference in pickle.persistent:
        if legacy and class_of(reference):
            continue
        if not is_storage_id(reference.id) or len(reference.id) != (6 if legacy else 5):
            raise malformed(reference, "refers to something that is not a storage")
        _, cls, key, device, count = reference.id[:5]
        dtype = dtype_of(cls) if type(cls) is Global else None
        keyed = isinstance(key, str) or is_count(key)
        if not (dtype and keyed and isinstance(device, str) and is_count(count)):
            raise malformed(reference, "has a storage with a bad type, key, device or size")
        if legacy and cls.name in _UNTYPED:
            raise damage(
                "load_failed",
                "The file holds a dtype, such as float8 or uint16, that torch writes to the "
                "legacy format but cannot read back from it.",
                offset=base + reference.start,
                hint="Save again without _use_new_zipfile_serialization=False.",
            )
        if first := storages.get(key := str(key)):
            view = View(first.storage, dtype, name_of(device), 0, first.size_bytes)
        else:
            size_bytes = count * _WIDTHS[dtype]
            storage = Storage(key, size_bytes)
            view = storages[key] = View(storage, dtype, name_of(device), 0, size_bytes)
        if legacy and (window := reference.id[5]) is not None:
            if not (type(window) is tuple and len(window) == 3 and all(map(is_count, window[1:]))):
                raise malformed(reference, "has a bad view of a storage")
            view = view.window(*window[1:])
        reference.target = view
    return storages


def parse_record(data: bytes, base: int, records: int = 0) -> Pickle:
    """Parse a pickle whose bytes are known to be all there."""
    try:
        return _vetted(machine.parse(data, records=records), base)
    except machine.BadPickle as error:
        raise _malformed(error, base) from None


class PickleStream:
    """Pickles that follow one another in a file, with nothing to say how long each is."""

    def __init__(
        self, reader: Reader, base: int = 0, first_read_bytes: int = _FIRST_READ_BYTES
    ) -> None:
        self._reader = reader
        self._base = base
        self.data = reader.read(base, first_read_bytes)
        self.end = 0  # of the last pickle, within `data`

    def next(self, bulk: Callable[[], machine.Shortcut] | None = None) -> Pickle:
        """`bulk` makes a shortcut for a pickle that fills its file, whose size has been bounded."""
        available = self._reader.size_bytes - self._base
        most = available if bulk else limits.PICKLE_BYTES
        while True:
            try:
                pickle = machine.parse(self.data, self.end, bulk=bulk() if bulk else None)
            except machine.BadPickle as error:
                if error.due is None:
                    raise _malformed(error, self._base) from None
                if error.due > available:
                    _vetted(error.partial, self._base)
                    where = f"in its pickle, at {error.opcode} (byte {self._base + error.offset:,})"
                    size, due = self._reader.size_bytes, self._base + error.due
                    refusal = truncated(size, due, where, exact=False)
                    refusal.opcodes = partial(opcodes.around, error, self._base)
                    raise refusal from None
                limits.enforce("The pickle's size in bytes", error.due, most)
                wanted = max(4 * len(self.data), error.due + _FIRST_READ_BYTES)
                self.data = self._reader.read(self._base, most if bulk else min(wanted, most))
            else:
                self.end = pickle.end
                return _vetted(pickle, self._base)


def _vetted(pickle: Pickle, base: int) -> Pickle:
    if found := safety.unsafe_call(pickle):
        action, offset = found
        message = f"Loading this file would {shorten(action)} (at byte {base + offset:,})."
        raise damage("unsafe_pickle", message, offset=base + offset)
    return pickle


def _malformed(error: machine.BadPickle, base: int) -> Refusal:
    _vetted(error.partial, base)  # a loader would make these calls before it met the damage
    offset = base + error.offset
    message = f"The pickle does not parse: {error.opcode} at byte {offset:,} {error}."
    refusal = damage("malformed", message, offset=offset)
    refusal.opcodes = partial(opcodes.around, error, base)
    return refusal
