"""The zip that Stable-Baselines3 saves: `data`, which is JSON, and a torch file for each state."""

import bisect
import re
from collections.abc import Iterator
from dataclasses import replace

from zlib_ng import zlib_ng

from ckptd.formats import content, foreign, json_file, nested, zip_read, zip_write
from ckptd.formats.description import (
    Copy,
    Description,
    OtherFormat,
    Plan,
    Storage,
    damage,
    truncated,
)
from ckptd.formats.inflated import Inflated
from ckptd.formats.pickles.tensors import is_count
from ckptd.formats.reader import Chain, Reader, Window
from ckptd.formats.zip_read import Record
from ckptd.types.findings import finding

_VERSION = "_stable_baselines3_version"
_OWN_NAME = re.compile(rf"(pytorch_variables|policy|\w+\.optimizer)\.pth|{_VERSION}")
_OWN_DATA = re.compile(rb'\{.*"(policy_class|:type:)"|\{\s*("[a-z_]*)?\Z|\Z', re.DOTALL)
_ALIGNMENT = 64  # torch's, so that a member's storages stay aligned in the archive


def matches(head: bytes) -> bool:
    """Recognise the zip by its first record, since one that is cut has no directory."""
    if not head.startswith(zip_read.LOCAL_MAGIC) or len(head) < zip_read.LOCAL.size:
        return False
    _, _, _, method, *_, name_bytes, extra_bytes = zip_read.LOCAL.unpack_from(head)
    rest = head[zip_read.LOCAL.size :]
    name, data = zip_read.decode_name(rest[:name_bytes]), rest[name_bytes + extra_bytes :]
    if name != "data" or name_bytes != len(name):
        return _OWN_NAME.fullmatch(name) is not None
    try:
        return bool(
            _OWN_DATA.match(zlib_ng.decompressobj(-15).decompress(data) if method else data)
        )
    except zlib_ng.error:  # type: ignore[misc]  # its stub is wrong
        return False


def describe(describe_member: nested.Describe, reader: Reader, file_name: str) -> Description:
    directory = zip_read.read_directory(reader)
    if directory is None:
        size = reader.size_bytes
        raise truncated(size, size + 1, "before its zip directory is complete", exact=False)
    records = directory[0]
    names = {record.name for record in records}
    if "parameters" in names:
        raise OtherFormat("zip", "a save of the Stable Baselines that used TensorFlow")
    if not names & {"data", "pytorch_variables.pth", _VERSION}:
        raise foreign.explain_zip(sorted(names), file_name)
    for _, refusal in zip_read.locate(reader, *directory):
        raise refusal
    # An exception in the middle of a save closes the zip properly. The first releases, which had
    # `tensors.pth`, wrote no version.
    for due in ["policy.pth"] if "tensors.pth" in names else ["policy.pth", _VERSION]:
        if due not in names:
            raise damage("missing_data", f"The zip was closed properly, but '{due}' is absent.")
    if not any(record.deflated_bytes is not None for record in records):
        return _describe_stored(describe_member, reader, records)
    unpacked, records = _stored(reader, records)
    return replace(_describe_stored(describe_member, unpacked, records), unpacked=unpacked)


def _stored(reader: Reader, records: list[Record]) -> tuple[Reader, list[Record]]:
    """Present a zip that another tool has compressed as the same zip uncompressed."""
    layout, stored, at = zip_write.Layout(_ALIGNMENT), [], 0
    segments: list[bytes | Reader] = []
    for record in records:
        data: Reader = Window(reader, record.offset, record.packed_bytes)
        if record.deflated_bytes is not None:
            data = Inflated(data, is_gzip=False)
        size = data.size_bytes
        header = layout.header(record.name, size)
        segments += [header, data, trailer := layout.trailer(record.name, size, record.crc)]
        stored.append(Record(record.name, record.crc, size, size, 0, 0, at, at + len(header)))
        at += len(header) + size + len(trailer)
    return Chain([*segments, layout.ending()]), stored


def _describe_stored(
    describe_member: nested.Describe, reader: Reader, records: list[Record]
) -> Description:
    inners = {
        r.offset: nested.inner(describe_member, reader, r.name, r.offset, r.size_bytes)
        for r in records
        if r.name.endswith(".pth")
    }

    def new_records() -> Iterator[zip_write.NewRecord]:
        for record in records:
            own, crc = Plan([Copy(record.offset, record.size_bytes)]), record.crc
            if (inner := inners.get(record.offset)) and (retagged := inner.plan()) != own:
                own, crc = retagged, _crc(reader, retagged, inner.description.storages)
            yield zip_write.NewRecord(record.name, crc, own)

    def plan() -> Plan:
        return zip_write.lay_out(new_records(), _ALIGNMENT)

    whole = nested.joined(list(inners.values()), plan)
    whole.checksummed = True
    for record in records:
        if (inner := inners.get(record.offset)) is None:
            whole.storages.append(
                Storage(record.name, record.size_bytes, record.offset, record.crc)
            )
            continue
        crc = _crc(reader, [Copy(record.offset, record.size_bytes)], inner.description.storages)
        if crc != record.crc:
            message = f"{record.name!r} has CRC-32 {crc:08x}, but was saved with {record.crc:08x}."
            whole.findings.append(finding("checksum_mismatch", message, offset=record.offset))
    if data := next((record for record in records if record.name == "data"), None):
        fields = nested.inner(json_file.describe, reader, "data", data.offset, data.size_bytes)
        root = fields.description.root
        counts = {k: n for k, n in root.items() if is_count(n)} if type(root) is dict else {}
        whole.step, whole.updates = counts.get("num_timesteps"), counts.get("_n_updates")
    return whole


def _crc(reader: Reader, plan: Plan, storages: list[Storage]) -> int:
    """Return the CRC of what a plan writes.

    A storage's stated CRC stands for its bytes, since the pass checks those.
    """
    stated = sorted(
        (s.offset, s.size_bytes, s.crc)
        for s in storages
        if s.offset is not None and s.crc is not None and s.packed_bytes is None
    )
    packed = {s.offset: s for s in storages if s.packed_bytes is not None}

    def with_bytes(crc: int, start: int, end: int) -> int:
        for block in content.blocks(reader, Storage("", end - start, start)):
            crc = zlib_ng.crc32(block, crc)
        return crc

    crc = 0
    for segment in plan:
        if not isinstance(segment, Copy):
            crc = zlib_ng.crc32(segment, crc)
        elif segment.deflated:
            own = packed[segment.offset].crc or 0
            crc = zlib_ng.crc32_combine(crc, own, segment.size_bytes)
        else:
            at, end = segment.offset, segment.offset + segment.size_bytes
            first, last = bisect.bisect(stated, (at,)), bisect.bisect(stated, (end,))
            for offset, size, own in stated[first:last]:
                crc = zlib_ng.crc32_combine(with_bytes(crc, at, offset), own, size)
                at = offset + size
            crc = with_bytes(crc, at, end)
    return crc
