"""Reports, manifests and the other shared values as protobuf messages, and back."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from blake3 import blake3
from google.protobuf.message import DecodeError

from ckptd.types.event import Event
from ckptd.types.history import HistoryRow, Layer
from ckptd.types.manifest import Chunk, Manifest, MirrorFile, TensorEntry
from ckptd.types.node import Node
from ckptd.types.report import Finding, Report, Severity, Status
from ckptd.types.run import Hazard, KeptMirror, Run
from ckptd.v1 import ckptd_pb2 as pb

_ESCAPE = r"x5c|x[89a-f][0-9a-f]|ud[89a-f][0-9a-f]{2}"
_NEEDS_ESCAPE = re.compile(rf"[\ud800-\udfff]|\\(?={_ESCAPE})")
_ESCAPED = re.compile(rf"\\({_ESCAPE})")

BULK_ROUTE = "/ckptd.v1/read"
_DATA_TAG, _DELTA_TAG, _DELTAS_TAG = b"\x0a", b"\x12", b"\x1a"  # fields 1 to 3, each with a length
_STATUSES = {pb.Status.Value(f"STATUS_{status.name}"): status for status in Status}
_SEVERITIES = {pb.Severity.Value(f"SEVERITY_{level.name}"): level for level in Severity}
# The values of each enum, and what stands for one that only a later release knows.
_ENUMS: dict[str, tuple[dict[int, Any], Any]] = {
    "Status": (_STATUSES, Status.UNSUPPORTED),
    "Severity": (_SEVERITIES, Severity.NOTE),
}
# The dataclass of each message, by the message's name.
_KINDS: dict[str, type] = {
    **{kind.__name__: kind for kind in (Report, Finding, Node, KeptMirror, Hazard, Layer)},
    "RunsResponse": Run,
    "LogResponse": Event,
    "RowsResponse": HistoryRow,
}
_NAMES = {"name", "file", "tensor", "series", "roots", "job"}  # the fields that need not be UTF-8


def escape(text: str) -> str:
    """Spell a name so that it is valid UTF-8, as the proto's preamble defines.

    A protobuf string must be UTF-8, which a file name need not be.
    """

    def spell(match: re.Match[str]) -> str:
        code = ord(match[0])
        return (
            f"\\x{code & 0xFF:02x}" if code == 0x5C or 0xDC80 <= code <= 0xDCFF else f"\\u{code:x}"
        )

    return _NEEDS_ESCAPE.sub(spell, text)


def unescape(text: str) -> str:
    def read(match: re.Match[str]) -> str:
        code = int(match[1][1:], 16)
        return chr(0xDC00 + code if 0x80 <= code <= 0xFF else code)

    return _ESCAPED.sub(read, text)


def fields_of(value: Any) -> dict[str, Any]:
    """Return a dataclass as the arguments of its message, whose fields have the same names."""

    def written(key: str, item: Any) -> Any:
        if (kind := type(item)) in (list, tuple):
            return [written(key, each) for each in item]
        if kind in (Status, Severity):
            return f"{kind.__name__}_{item.name}".upper()
        if kind in _KINDS.values():
            return fields_of(item)
        return escape(item) if key in _NAMES and item else item

    # A report's path belongs to a check without a daemon.
    return {key: written(key, item) for key, item in vars(value).items() if key != "path"}


def decode(message: Any) -> Any:
    """Return the dataclass that a message stands for. An absent optional field is None."""

    def read(field: Any, item: Any) -> Any:
        if isinstance(item, str):
            return unescape(item) if field.name in _NAMES else item
        if isinstance(item, Mapping):
            return dict(sorted(item.items()))
        if isinstance(item, Sequence):
            return [read(field, each) for each in item]
        if field.enum_type:
            known, otherwise = _ENUMS[field.enum_type.name]
            return known.get(item, otherwise)
        return decode(item) if field.message_type else item

    values = {}
    for field in message.DESCRIPTOR.fields:
        is_absent = field.has_presence and not message.HasField(field.name)
        values[field.name] = None if is_absent else read(field, getattr(message, field.name))
    return _KINDS[message.DESCRIPTOR.name](**values)


decode_report: Callable[[pb.Report], Report] = decode


def encode_report(report: Report) -> pb.Report:
    return pb.Report(**fields_of(report))


def encode_run(run: Run) -> pb.RunsResponse:
    bad = [replace(report, findings=report.findings[:1]) for report in run.bad]
    return pb.RunsResponse(**fields_of(replace(run, bad=bad)))


def encode_page(page: Manifest) -> pb.ResolveResponse:
    return pb.ResolveResponse(
        files=[pb.File(path=escape(f.path), size_bytes=f.size_bytes) for f in page.files],
        chunks=[
            pb.Chunk(
                file=c.file,
                offset=c.offset,
                size_bytes=c.size_bytes,
                blake3=c.digest,
                xxh3=c.fast_sum,
            )
            for c in page.chunks
        ],
        tensors=[pb.Tensor(**t._replace(name=escape(t.name))._asdict()) for t in page.tensors],
        is_directory=page.is_directory,
        files_blake3=files_digest(page.files) if page.files else b"",
    )


def files_digest(files: list[MirrorFile]) -> bytes:
    return blake3("".join(f"{escape(f.path)}\0{f.size_bytes}\0" for f in files).encode()).digest()


def append_page(manifest: Manifest, page: pb.ResolveResponse) -> None:
    """Add a page's files, chunks and tensors."""
    manifest.is_directory |= page.is_directory
    manifest.files += [MirrorFile(unescape(f.path), f.size_bytes) for f in page.files]
    manifest.chunks += [
        Chunk(c.file, c.offset, c.size_bytes, c.blake3, c.xxh3) for c in page.chunks
    ]
    manifest.tensors += map(_decode_tensor, page.tensors)


def _decode_tensor(t: pb.Tensor) -> TensorEntry:
    return TensorEntry(
        name=unescape(t.name),
        part=t.part,
        dtype=t.dtype,
        shape=tuple(t.shape),
        strides=tuple(t.strides),
        device=t.device,
        file=t.file,
        offset=t.offset if t.HasField("offset") else None,
        big_endian=t.big_endian,
        whole_shape=tuple(t.whole_shape),
        origin=tuple(t.origin),
    )


def joined(ranges: Iterable[tuple[int, int, int]]) -> list[list[int]]:
    """Join the ranges that follow each other. Each is a file, an offset and a size."""
    runs: list[list[int]] = []
    for file, offset, size_bytes in ranges:
        if runs and runs[-1][0] == file and runs[-1][1] + runs[-1][2] == offset:
            runs[-1][2] += size_bytes
        else:
            runs.append([file, offset, size_bytes])
    return runs


def frame(payload: bytes, *, is_delta: bool = False) -> bytes:
    """Serialize a `ReadResponse`, without the two copies that protobuf would make."""
    header, length = bytearray(_DELTA_TAG if is_delta else _DATA_TAG), len(payload)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return b"".join((header, bytes([length]), payload))


def _payload_start(message: bytes) -> int:
    return next((at + 1 for at in range(1, min(5, len(message))) if message[at] < 0x80), 0)


def payload_bytes(message: bytes) -> int:
    return len(message) - _payload_start(message)


def unframe(message: bytes) -> tuple[memoryview, bool]:
    """The payload of a `ReadResponse`, with no copy, and whether it is a delta."""
    return memoryview(message)[_payload_start(message) :], message[:1] == _DELTA_TAG


def payloads(messages: Iterable[bytes]) -> Iterator[tuple[memoryview, bool]]:
    """Like `unframe`, for each range that these messages answer. A garbled pack answers none."""
    for message in messages:
        if message[:1] != _DELTAS_TAG:
            yield unframe(message)
            continue
        with contextlib.suppress(DecodeError):
            yield from ((memoryview(d), True) for d in pb.ReadResponse.FromString(message).deltas)
