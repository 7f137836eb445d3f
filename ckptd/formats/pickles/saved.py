"""What the torch formats share: from a pickle to its tensors, storages and notes."""

import sys
from dataclasses import dataclass

from ckptd.formats import limits
from ckptd.formats.description import Refusal, Storage, Tensor, damage, truncated
from ckptd.formats.pickles import machine, retag, safety, tree
from ckptd.formats.pickles.nodes import Pickle
from ckptd.formats.pickles.tensors import TensorReader
from ckptd.formats.reader import Reader
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.types.text import listing, shorten

STEP_KEYS = ("global_step", "step", "iteration", "iter_num", "iter", "steps", "num_updates")
_ALWAYS_THERE = sys.stdlib_module_names | {"torch", "numpy"}
_FIRST_READ_BYTES = 256 << 10


@dataclass
class SavedObject:
    tensors: list[Tensor]
    storages: dict[str, Storage]  # in the order of first use; their offsets are not yet known
    element_bytes: dict[str, int]
    notes: list[Finding]
    step: int | None


def interpret(pickle: Pickle, *, legacy: bool, base: int = 0) -> SavedObject:
    """`base` is the offset in the file at which `pickle.data` starts."""
    reader = TensorReader(pickle, legacy=legacy, base=base)
    tensors = tree.find_tensors(pickle, reader)
    notes = retag.embedded_gpu_notes(pickle)
    foreign = {g.path for g in pickle.globals if g.path.partition(".")[0] not in _ALWAYS_THERE}
    if foreign:
        message = f"The file pickles code that is not torch's: {listing(sorted(foreign))}."
        notes.append(finding("needs_classes", message))
    step = tree.top_level_count(pickle.root, STEP_KEYS)
    return SavedObject(tensors, reader.storages, reader.element_bytes, notes, step)


def parse_record(data: bytes, base: int) -> Pickle:
    """Parse a pickle whose bytes are known to be all there."""
    try:
        return _vetted(machine.parse(data), base)
    except machine.BadPickle as error:
        raise _malformed(error, base) from None


class PickleStream:
    """Pickles that follow one another in a file, with nothing to say how long each is."""

    def __init__(self, reader: Reader, base: int = 0) -> None:
        self._reader = reader
        self._base = base
        self.data = reader.read(base, _FIRST_READ_BYTES)
        self.end = 0  # of the last pickle, within `data`

    def next(self) -> Pickle:
        available = self._reader.size_bytes - self._base
        while True:
            try:
                pickle = machine.parse(self.data, self.end)
            except machine.BadPickle as error:
                if error.due is None:
                    raise _malformed(error, self._base) from None
                if error.due > available:
                    _vetted(error.partial, self._base)
                    where = f"in its pickle, at {error.opcode} (byte {self._base + error.offset:,})"
                    size, due = self._reader.size_bytes, self._base + error.due
                    raise truncated(size, due, where, exact=False) from None
                limits.enforce("The pickle's size in bytes", error.due, limits.PICKLE_BYTES)
                wanted = max(4 * len(self.data), error.due + _FIRST_READ_BYTES)
                self.data = self._reader.read(self._base, min(wanted, limits.PICKLE_BYTES))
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
    return damage("malformed", message, offset=offset)
