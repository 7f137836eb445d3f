"""Saying what a file is when it is in none of ckptd's formats.

Another tool's format is no alarm. Anything else is one only under a checkpoint's name.
"""

import re

from ckptd.formats.description import OtherFormat, Refusal, damage, truncated
from ckptd.formats.pickles.saved import PickleStream
from ckptd.formats.reader import Reader
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.text import listing, shorten

_CHECKPOINT_NAME = re.compile(
    r"(\.(pt|pth|pth\.tar|ckpt|safetensors|t7|ot|nemo)|(pytorch|adapter)_model[-\w]*\.bin)\Z", re.I
)
# Names that weights often have, and other things too. A data set is no checkpoint.
_LIKELY_NAME = re.compile(r"(?!(train|val|test|data)\w*(?<!_args)\.).*\.(bin|pkl|pickle)", re.I)
_LFS_POINTER = re.compile(r"version https://(git-lfs|hawser)")
_OTHER_FORMATS = [
    (rb"GGUF", "gguf", "a GGUF model"),
    (rb"\x89HDF\r\n", "hdf5", "an HDF5 file"),
    (rb"\x93NUMPY", "npy", "a numpy array"),
    (rb"\x08[\x01-\x10][\x12\x1a\x22\x28\x3a]", "onnx", "an ONNX model"),
    (rb"....TFL3", "tflite", "a TensorFlow Lite model"),
    (rb"....(ET\d\d|PTMF)", "torch-mobile", "a PyTorch mobile model"),
    (rb"[\x81-\x8f][\xa3-\xbf][a-zA-Z_]{3}", "msgpack", "a MessagePack file, as Flax writes"),
]
_TENSORFLOW_FOOTER = bytes.fromhex("57fb808b247547db")
_WRAPPERS = [
    (rb"\x1f\x8b", "gzip"),
    (rb"BZh\d", "bzip2"),
    (rb"\xfd7zXZ", "xz"),
    (rb"\x28\xb5\x2f\xfd", "zstd"),
    (rb"\x04\x22\x4d\x18", "lz4"),
    (rb"7z\xbc\xaf", "7z"),
    (rb"Rar!", "rar"),
    (rb".{257}ustar", "tar"),
]
_UNPACK = "Unpack it, and use the checkpoint inside."
_PICKLE_OPENING = re.compile(rb"\x80[\x02-\x05]|\(?c[\w.]+\n[\w.]+\n")
_SITE_LINE = re.compile(r"$|#|import[ \t]|(\.{0,2}/|[A-Za-z]:[\\/])|[\w.\\/+-]+$")
_ERROR_WORD = re.compile(r"(error|forbidden|unauthori[sz]ed|denied|null|\d+)$", re.I)
_SHORTEST_CHECKPOINT_BYTES = 16


def is_checkpoint_name(file_name: str) -> bool:
    return _CHECKPOINT_NAME.search(file_name) is not None


def is_pointer_to_weights(head: bytes, file_name: str) -> bool:
    """Whether it is a Git LFS pointer under a name that weights often have.

    Such a name is not enough by itself to make a file a checkpoint.
    """
    is_pointer = _LFS_POINTER.match(head[:64].decode("latin-1"))
    return bool(is_pointer and _LIKELY_NAME.fullmatch(file_name.rpartition("/")[2]))


def explain(reader: Reader, head: bytes, file_name: str) -> Refusal | OtherFormat:
    size = reader.size_bytes
    if not any(head) and _is_all_zeros(reader):
        return damage(
            "empty", f"All {size:,} bytes are zero." if size else "The file has no bytes."
        )
    for pattern, format, what in _OTHER_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return OtherFormat(format, what)
    if reader.read(max(0, size - 8), 8) == _TENSORFLOW_FOOTER:
        return OtherFormat("tensorflow", "a TensorFlow checkpoint")
    named = is_checkpoint_name(file_name) or is_pointer_to_weights(head, file_name)
    if _PICKLE_OPENING.match(head):
        return _explain_pickle(reader, named)
    if not named:
        return OtherFormat(None, "not in a format that ckptd knows")

    for pattern, kind in _WRAPPERS:
        if re.match(pattern, head, re.DOTALL):
            message = f"This is a {kind} archive, not a file that a checkpoint loader opens."
            return damage("not_a_checkpoint", message, offset=0, hint=_UNPACK)
    text = head.decode("utf-8-sig", "ignore" if size > len(head) else "surrogateescape")
    if text.strip() and re.sub(r"\s", "", text).isprintable() and b"\0" not in head and size > 1:
        return explain_text(text, file_name)
    if size < _SHORTEST_CHECKPOINT_BYTES:
        return truncated(size, _SHORTEST_CHECKPOINT_BYTES, "in its first bytes", exact=False)
    message = f"The file starts with bytes that no checkpoint has: {head[:12].hex(' ')}."
    return damage("malformed", message, offset=0)


def explain_zip(members: list[str], file_name: str) -> Refusal | OtherFormat:
    if members and all(member.endswith(".npy") for member in members):
        return OtherFormat("npz", "a numpy npz archive")
    if "model.weights.h5" in members:
        return OtherFormat("keras", "a Keras model")
    if not is_checkpoint_name(file_name):
        return OtherFormat("zip", "a zip archive that torch did not write")
    message = f"This is an ordinary zip archive that holds {listing(members, 3) or 'nothing'}."
    return damage("not_a_checkpoint", message, offset=0, hint=_UNPACK)


def _is_all_zeros(reader: Reader) -> bool:
    blocks = (reader.read(at, CHUNK_BYTES) for at in range(0, reader.size_bytes, CHUNK_BYTES))
    return all(block == bytes(len(block)) for block in blocks)


def _explain_pickle(reader: Reader, named: bool) -> Refusal | OtherFormat:
    """Say what a plain pickle is, and refuse it if it is unsafe.

    `torch.load` runs a plain pickle before it notices that the file is not torch's.
    """
    try:
        pickle = PickleStream(reader).next()
    except Refusal as refusal:
        code = refusal.finding.code
        written_by_joblib = b"joblib" in reader.read(0, CHUNK_BYTES)  # raw arrays amid the opcodes
        if code == "unsafe_pickle" or (
            named and code != "limit_exceeded" and not written_by_joblib
        ):
            return refusal
    else:
        if named and type(pickle.root) is int and pickle.end < reader.size_bytes:
            return damage("malformed", "The file's magic number is not torch's.", offset=0)
    return OtherFormat("pickle", "a plain pickle, not a file that torch.save wrote")


def explain_text(text: str, file_name: str) -> Refusal | OtherFormat:
    lines = [line.strip() for line in text.strip().splitlines()]
    if _LFS_POINTER.match(lines[0]):
        message = "This is a Git LFS pointer, not the file that it points to."
        return damage("not_a_checkpoint", message, offset=0, hint="Run `git lfs pull`.")
    site_file = file_name.endswith(".pth") and all(map(_SITE_LINE.match, lines))
    if site_file and not _ERROR_WORD.match(lines[0]):
        return OtherFormat("site-pth", "a Python site .pth file")
    what = "a web page" if re.match(r"<(!doctype|html|head|body)", lines[0], re.I) else "text"
    message = f"This is {what}, which begins: {shorten(lines[0], 80)}"
    return damage("not_a_checkpoint", message, offset=0)
