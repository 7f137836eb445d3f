"""Rewriting a pickle's devices to the CPU, opcode by opcode.

Only opcodes that push a device, or give a GPU's generator its state, are replaced, and none that
touches the memo is added or removed. So unknown classes pass through untouched, memo numbering
holds under every protocol, and a file that `weights_only=True` accepted stays acceptable.

The memo can make one string both a device and the user's data. Each use is rewritten by itself:
a recalled device becomes a literal "cpu", and where the first, memoised use changes, its other
uses get the old text spelt out.
"""

import bisect
import io
import pickle as op
import pickletools
import re
import struct
from typing import Any

from ckptd.formats.pickles import generators
from ckptd.formats.pickles.nodes import Global, Pickle, Text, as_bytes
from ckptd.formats.pickles.tensors import DEVICE_ARGUMENT, is_storage_id, unwrap
from ckptd.types.findings import finding
from ckptd.types.report import Finding

Edit = tuple[int, int, bytes]  # start, end, replacement

_CUDA_CLASS = re.compile(r"torch\.cuda\.(sparse\.)?\w+(Tensor|Storage)$")
_PICKLED_GPU = re.compile(rb"(X.\0\0\0|[\x8cU].)(cuda|mps|xpu|xla)(:\d+)?[qr\x94]", re.DOTALL)
_TRANSPARENT = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME"})


def to_cpu(pickle: Pickle, *more: Any) -> bytes:
    """The pickle's bytes with every device made the CPU, and these further devices or classes."""
    texts: dict[int, tuple[Text, str]] = {}
    edits: dict[int, Edit] = {}

    def rewrite(use: Any, new: str) -> None:
        if type(use) is Text and use != new:
            texts[use.start] = (use, new)

    def rewrite_class(cls: Any) -> None:
        if type(cls) is Global and _CUDA_CLASS.match(cls.path):
            module = cls.module.replace(".cuda", "")
            if type(cls.module) is Text:
                rewrite(cls.module, module)
            else:
                start = cls.start + 1
                edits[start] = (start, start + len(cls.module), module.encode())

    for node in more:
        rewrite(node, "cpu")
        rewrite_class(node)
    for reference in pickle.persistent:
        if is_storage_id(reference.id):
            rewrite_class(reference.id[1])
            rewrite(reference.id[3], "cpu")
    for call in pickle.calls:
        path, args = unwrap(call)
        if path == "torch.device" and args and type(args[0]) is Text:
            rewrite(args[0], "cpu")
            if len(args) == 2:
                edits.update((edit[0], edit) for edit in _drop_index(pickle.data, args[0].end))
        elif path in DEVICE_ARGUMENT and len(args) > DEVICE_ARGUMENT[path]:
            rewrite(args[DEVICE_ARGUMENT[path]], "cpu")
        elif path.startswith("torch.cuda."):
            rewrite_class(call.callee)
    for at, seed in generators.on_a_gpu(pickle):
        edits[at] = (at, at + 1, generators.reseeding(seed) + op.BUILD)

    for use in pickle.recalled:
        memoised = texts.get(use.literal.start) if use.literal is not None else None
        in_memo = memoised[1] if memoised else use
        wanted = texts[use.start][1] if use.start in texts else use
        if wanted != in_memo:
            edits[use.start] = (use.start, use.end, push_text(wanted))
    for use, new in texts.values():
        if use.literal is None:
            edits[use.start] = (use.start, use.end, push_text(new))
    return _apply(pickle, sorted(edits.values()))


def push_text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return op.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _drop_index(data: bytes, at: int) -> list[Edit]:
    """Turn the arguments `(type, index)` into `(type,)`; `at` is just past the type."""
    stream = io.BytesIO(data)
    stream.seek(at)
    steps = (
        (info.name, value, start or 0, stream.tell())
        for info, value, start in pickletools.genops(stream)
        if info.name not in _TRANSPARENT
    )
    try:
        (_, index, start, end), (closer, _, closer_start, closer_end) = next(steps), next(steps)
    except (StopIteration, ValueError):
        return []
    if type(index) is not int or closer not in ("TUPLE", "TUPLE2"):
        return []  # no pickler writes this; "cpu" with an index still loads
    return [
        (start, end, b""),
        (closer_start, closer_end, op.TUPLE if closer == "TUPLE" else op.TUPLE1),
    ]


def _apply(pickle: Pickle, edits: list[Edit]) -> bytes:
    frame_starts = [start for start, _ in pickle.frames]
    growth: dict[int, int] = {}
    for start, end, new in edits:
        index = bisect.bisect(frame_starts, start) - 1
        if index >= 0 and start < frame_starts[index] + 9 + pickle.frames[index][1]:
            growth[index] = growth.get(index, 0) + len(new) - (end - start)
    for index, change in growth.items():
        start, length = pickle.frames[index]
        edits.append((start + 1, start + 9, struct.pack("<Q", max(0, length + change) % 2**64)))

    parts, at = [], pickle.start
    for start, end, new in sorted(edits):
        parts += [pickle.data[at:start], new]
        at = end
    return b"".join([*parts, pickle.data[at : pickle.end]])


def embedded_gpu_notes(pickle: Pickle) -> list[Finding]:
    """Note an archive or pickle, held as bytes, whose devices `to_cpu` cannot reach."""
    encoders = {each for each in pickle.globals if each.path == "_codecs.encode"}
    encoded = [call for call in pickle.calls if call.callee in encoders] if encoders else []
    for blob in map(as_bytes, [*pickle.blobs, *encoded]):
        if blob and blob.startswith((b"PK\x03\x04", b"\x80")) and _PICKLED_GPU.search(blob):
            message = "An object holds, as bytes, an archive or pickle of its own that names a GPU."
            return [finding("cuda_in_code", message)]
    return []
