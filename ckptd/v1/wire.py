"""Reports and manifests as protobuf messages, and back."""

import re
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from blake3 import blake3

from ckptd.types.event import Event
from ckptd.types.manifest import Chunk, Manifest, MirrorFile, TensorEntry
from ckptd.types.node import Node
from ckptd.types.report import Finding, Report, Severity, Status
from ckptd.types.run import KeptMirror, Run
from ckptd.v1 import ckptd_pb2 as pb

_ESCAPE = r"x5c|x[89a-f][0-9a-f]|ud[89a-f][0-9a-f]{2}"
_NEEDS_ESCAPE = re.compile(rf"[\ud800-\udfff]|\\(?={_ESCAPE})")
_ESCAPED = re.compile(rf"\\({_ESCAPE})")

BULK_ROUTE = "/ckptd.v1/read"
_DATA_TAG, _DELTA_TAG = b"\x0a", b"\x12"  # fields 1 and 2, each with a length
_STATUSES = {pb.Status.Value(f"STATUS_{status.name}"): status for status in Status}
_SEVERITIES = {pb.Severity.Value(f"SEVERITY_{level.name}"): level for level in Severity}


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


def encode_report(report: Report) -> pb.Report:
    findings = [
        _with_names(vars(item), escape) | {"severity": f"SEVERITY_{item.severity.name}"}
        for item in report.findings
    ]
    values = _with_names(vars(report), escape) | {"status": f"STATUS_{report.status.name}"}
    del values["path"]
    return pb.Report(**values | {"findings": findings})


def decode_report(message: pb.Report) -> Report:
    findings = [
        Finding(**values_of(item) | {"severity": _SEVERITIES.get(item.severity, Severity.NOTE)})
        for item in message.findings
    ]
    status = _STATUSES.get(message.status, Status.UNSUPPORTED)
    return Report(**values_of(message) | {"status": status, "findings": findings})


def values_of(message: Any) -> dict[str, Any]:
    """Return a message's fields by name, with names unescaped.

    An optional field that is absent is None, and a repeated one is a list.
    """
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            values[field.name] = None
        else:
            value = getattr(message, field.name)
            values[field.name] = value if isinstance(value, str | int | float) else list(value)
    return _with_names(values, unescape)


def _with_names(values: dict[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    return values | {k: spell(values[k]) for k in ("name", "file", "tensor") if values.get(k)}


def encode_node(node: Node) -> pb.Node:
    return pb.Node(**asdict(node) | {"roots": list(map(escape, node.roots))})


def decode_node(message: pb.Node) -> Node:
    return Node(**values_of(message) | {"roots": list(map(unescape, message.roots))})


def encode_run(run: Run) -> pb.RunsResponse:
    reports = {
        "newest": encode_report(run.newest),
        "last_good": run.last_good and encode_report(run.last_good),
        "bad": [encode_report(replace(bad, findings=bad.findings[:1])) for bad in run.bad],
        "mirrors": [_with_names(vars(mirror), escape) for mirror in run.mirrors],
    }
    return pb.RunsResponse(**_with_names(vars(run), escape) | reports)


def decode_run(message: pb.RunsResponse) -> Run:
    return Run(
        name=unescape(message.name),
        saves=message.saves,
        newest=decode_report(message.newest),
        last_good=decode_report(message.last_good) if message.HasField("last_good") else None,
        bad=list(map(decode_report, message.bad)),
        bytes=message.bytes,
        mirrors=[KeptMirror(**values_of(mirror)) for mirror in message.mirrors],
    )


def encode_event(event: Event) -> pb.LogResponse:
    return pb.LogResponse(**_with_names(vars(event), escape))


def decode_event(message: pb.LogResponse) -> Event:
    return Event(**values_of(message))


def encode_page(page: Manifest) -> pb.ResolveResponse:
    return pb.ResolveResponse(
        files=[pb.File(path=escape(f.path), size_bytes=f.size_bytes) for f in page.files],
        chunks=[
            pb.Chunk(file=c.file, offset=c.offset, size_bytes=c.size_bytes, blake3=c.digest)
            for c in page.chunks
        ],
        tensors=[_encode_tensor(tensor) for tensor in page.tensors],
        is_directory=page.is_directory,
        files_blake3=files_digest(page.files) if page.files else b"",
    )


def files_digest(files: list[MirrorFile]) -> bytes:
    return blake3("".join(f"{escape(f.path)}\0{f.size_bytes}\0" for f in files).encode()).digest()


def _encode_tensor(tensor: TensorEntry) -> pb.Tensor:
    return pb.Tensor(**tensor._replace(name=escape(tensor.name))._asdict())


def append_page(manifest: Manifest, page: pb.ResolveResponse) -> None:
    """Add a page's files, chunks and tensors."""
    manifest.is_directory |= page.is_directory
    manifest.files += [MirrorFile(unescape(f.path), f.size_bytes) for f in page.files]
    manifest.chunks += [Chunk(c.file, c.offset, c.size_bytes, c.blake3) for c in page.chunks]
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
