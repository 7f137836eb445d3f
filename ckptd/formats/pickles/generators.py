"""A pickled `torch.Generator` of a GPU, whose state no generator on the CPU accepts."""

import pickle as op
import struct
from collections.abc import Iterator

from ckptd.formats.pickles.nodes import Call, Pickle
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.types.text import listing

_CLASSES = ("torch._C.Generator", "torch.Generator")


def on_a_gpu(pickle: Pickle) -> Iterator[tuple[int, int]]:
    """Yield for each GPU generator the offset of the BUILD that sets its state, and its seed."""
    for target, state, at in pickle.builds:
        if type(target) is not Call or target.path not in _CLASSES or not target.args:
            continue
        device = target.args[0]
        kind = device.args[0] if type(device) is Call and device.args else None
        seed = state[0] if type(state) is tuple and state else None
        if isinstance(kind, str) and kind != "cpu" and type(seed) is int and 0 <= seed < 1 << 64:
            yield at, seed


def reseeding(seed: int) -> bytes:
    """Opcodes that swap the state on the stack for that of a new generator with this seed."""
    number = op.LONG1 + b"\x09" + seed.to_bytes(9, "little")

    def call(owner: bytes, method: bytes, arguments: bytes) -> bytes:
        name = op.BINUNICODE + struct.pack("<I", len(method)) + method
        bound = op.GLOBAL + b"builtins\ngetattr\n" + owner + name + op.TUPLE2 + op.REDUCE
        return bound + arguments + op.REDUCE

    new = op.GLOBAL + b"torch._C\nGenerator\n" + op.EMPTY_TUPLE + op.REDUCE
    state = call(call(new, b"manual_seed", number + op.TUPLE1), b"get_state", op.EMPTY_TUPLE)
    return op.POP + number + op.NONE + state + op.TUPLE3


def notes(pickle: Pickle) -> list[Finding]:
    if not (seeds := [str(seed) for _, seed in on_a_gpu(pickle)]):
        return []
    message = (
        "A GPU's torch.Generator cannot be loaded on the CPU. In the mirror it is a CPU generator "
        f"that starts afresh from the same seed: {listing(seeds)}."
    )
    hint = "To continue its stream, resume from the source, or save generator.get_state() instead."
    return [finding("cuda_in_code", message, hint=hint)]
