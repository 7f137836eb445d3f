"""A `.distcp` file: torch zips end to end, at the byte ranges that the metadata gives."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptd.formats import chunks, safetensors, torch_zip
from ckptd.formats.dcp_likeness import Likenesses
from ckptd.formats.dcp_metadata import Item
from ckptd.formats.description import (
    Copy,
    Description,
    OtherFormat,
    Plan,
    Refusal,
    Storage,
    Tensor,
    plan_bytes,
    shifted,
    spliced,
    truncated,
)
from ckptd.formats.pickles.tree import unescape_key
from ckptd.formats.reader import Reader, Window
from ckptd.types.findings import finding
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.report import Finding, Severity

_FRAME_BYTES = 1536


class Held(NamedTuple):
    """What an item holds, unless that is just one tensor."""

    root: Any
    tensors: list[Tensor]


def describe(
    items: Mapping[int, Item], likenesses: Likenesses, reader: Reader, file_name: str
) -> Description:
    """Describe a shard by the items that the metadata puts in it, which are given by row.

    The description's `root` has a `Tensor` or a `Held` for the row of each that could be read.
    """
    parts: dict[int, Tensor | Held] = {}
    whole = Description([], [], lambda: [Copy(0, reader.size_bytes)], root=parts, checksummed=True)
    if safetensors.matches(reader.read(0, 64)):  # the writer's other serialization_format
        return _describe_safetensors(items, reader, file_name)

    replaced: list[tuple[int, int, Plan]] = []
    checked: list[tuple[int, list[chunks.Range]]] = []  # small records, by their item's offset
    at = 0
    for row, item in sorted(items.items(), key=lambda pair: pair[1].offset):
        end = item.offset + item.size_bytes
        if item.offset < at:
            whole.findings.append(_stale(item, "they overlap another item's"))
        elif end <= reader.size_bytes:
            like = likenesses.recognise(reader, item)
            part = None if like else _describe_item(item, reader, whole.findings)
            # The first of its kind is described as the rest are, whichever file a node starts with.
            if like := like or (part and likenesses.learn(reader, item, part)) or None:
                tensor, storage, records = like
                parts[row] = tensor
                whole.tensors.append(tensor)
                whole.storages.append(storage)
                checked.append((item.offset, records))
            elif part:
                is_on_a_gpu = any(tensor.device not in (None, "cpu") for tensor in part.tensors)
                if is_on_a_gpu and (plan := _retagged(item, part, whole.findings)):
                    replaced.append((item.offset, end, plan))
                for each in part.storages:
                    each.offset = None if each.offset is None else each.offset + item.offset
                parts[row] = Held(part.root, part.tensors)
                whole.tensors += part.tensors
                whole.storages += part.storages
                whole.checksummed &= part.checksummed
        at = max(at, end)
    if checked and reader.size_bytes > CHUNK_BYTES:
        whole.storages += _at_cuts(checked, whole.storages, reader.size_bytes)
    if replaced:
        whole.plan = lambda: spliced(reader.size_bytes, replaced)
    if at > reader.size_bytes:
        first = min(
            (i for i in items.values() if i.offset + i.size_bytes > reader.size_bytes),
            key=lambda i: i.offset,
        )
        refusal = truncated(reader.size_bytes, at, f"in '{first.key}'", exact=True)
        refusal.remains = lambda: whole
        raise refusal
    return whole


def _describe_safetensors(items: Mapping[int, Item], reader: Reader, file_name: str) -> Description:
    def by_row(whole: Description) -> Description:
        by_key = {unescape_key(tensor.name): tensor for tensor in whole.tensors}
        whole.root = {row: t for row, item in items.items() if (t := by_key.get(item.key))}
        return whole

    try:
        return by_row(safetensors.describe(reader, file_name))
    except Refusal as refusal:
        if remains := refusal.remains:
            refusal.remains = lambda: by_row(remains())
        raise


def frames(items: Iterable[Item]) -> Iterator[chunks.Range]:
    """The ranges that describing these slices reads: what lies before and after their data."""
    for item in items:
        size_bytes = min(item.size_bytes, _FRAME_BYTES)
        yield item.offset, size_bytes
        yield item.offset + item.size_bytes - size_bytes, size_bytes


def _at_cuts(
    checked: list[tuple[int, list[chunks.Range]]], storages: list[Storage], size_bytes: int
) -> list[Storage]:
    """Make storages of the few checked records at which a chunk starts, as versions follow cuts."""
    records = {start + at: size for start, ranges in checked for at, size in ranges}
    plain = (s for s in storages if s.size_bytes and s.packed_bytes is None)
    spans = sorted([*records.items(), *((s.offset, s.size_bytes) for s in plain if s.offset)])
    starts = (start for start, _ in chunks.cut(spans, size_bytes))
    return [Storage("setting", records[start], start) for start in starts if start in records]


def _describe_item(item: Item, reader: Reader, findings: list[Finding]) -> Description | None:
    window = Window(reader, item.offset, item.size_bytes)
    head = window.read(0, 64)
    if item.is_transformed or (item.origin is None and _is_pickle(head)):
        findings.append(
            finding(
                "no_checksum",
                f"'{item.key}' is not stored as a torch zip, so only its place is checked.",
            )
        )
        return None
    try:
        part = torch_zip.describe(window, "item.pt") if torch_zip.matches(head) else None
    except (Refusal, OtherFormat) as stop:
        part, cause = None, stop.finding
        if cause.code not in ("truncated", "not_a_checkpoint", "other_format"):
            findings.append(
                _moved(replace(cause, message=f"In '{item.key}': {cause.message}"), item)
            )
            return None
    if part is None:
        blank = finding(
            "missing_data", f"The bytes of '{item.key}' start with zeros.", offset=item.offset
        )
        findings.append(_stale(item, "they are not one whole item") if any(head) else blank)
        return None
    findings += [_moved(note, item) for note in part.findings]
    return part


def _is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in b"\2\3\4\5"


def _moved(cause: Finding, item: Item) -> Finding:
    return replace(cause, offset=item.offset + (cause.offset or 0))


def _stale(item: Item, problem: str) -> Finding:
    message = (
        f"The metadata puts '{item.key}' in {item.size_bytes:,} bytes from byte {item.offset:,}, "
        f"but {problem}."
    )
    return finding("mixed_save", message, severity=Severity.INVALID, offset=item.offset)


def _retagged(item: Item, part: Description, findings: list[Finding]) -> Plan | None:
    """Plan an item's CPU form, or add a note and return None if that does not fit.

    The item keeps its byte range, so that the metadata holds. A zip may have zeros after it.
    """
    plan = shifted(part.plan(), item.offset)
    spare = item.size_bytes - plan_bytes(plan)
    if 0 <= spare < 1 << 15:
        return [*plan, bytes(spare)]
    findings.append(
        finding("cuda_in_code", f"The object '{item.key}' holds tensors that stay on a GPU.")
    )
    return None
