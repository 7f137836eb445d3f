"""A `.distcp` file: torch zips end to end, at the byte ranges that the metadata gives."""

from collections.abc import Sequence
from dataclasses import replace

from ckptd.formats import safetensors, torch_zip
from ckptd.formats.dcp_metadata import Item
from ckptd.formats.description import (
    Copy,
    Description,
    OtherFormat,
    Plan,
    Refusal,
    plan_bytes,
    shifted,
    spliced,
    truncated,
)
from ckptd.formats.pickles.tree import unescape_key
from ckptd.formats.reader import Reader, Window
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity


def describe(items: Sequence[Item], reader: Reader, file_name: str) -> Description:
    """Describe a shard by the items that the metadata puts in it.

    The description's `root` maps each item that could be read to a description of its own.
    """
    parts: dict[Item, Description] = {}
    whole = Description([], [], lambda: [Copy(0, reader.size_bytes)], root=parts, checksummed=True)
    if safetensors.matches(reader.read(0, 64)):  # the writer's other serialization_format
        whole = safetensors.describe(reader, file_name)
        by_key = {unescape_key(tensor.name): tensor for tensor in whole.tensors}
        whole.root = {
            i: Description([t], [], list, root=t) for i in items if (t := by_key.get(i.key))
        }
        return whole

    replaced: list[tuple[int, int, Plan]] = []
    at = 0
    for item in sorted(items, key=lambda item: item.offset):
        end = item.offset + item.size_bytes
        if item.offset < at:
            whole.findings.append(_stale(item, "they overlap another item's"))
        elif end <= reader.size_bytes and (part := _describe_item(item, reader, whole.findings)):
            is_on_a_gpu = any(tensor.device not in (None, "cpu") for tensor in part.tensors)
            if is_on_a_gpu and (plan := _retagged(item, part, whole.findings)):
                replaced.append((item.offset, end, plan))
            for storage in part.storages:
                storage.offset = None if storage.offset is None else storage.offset + item.offset
            parts[item] = part
            whole.tensors += part.tensors
            whole.storages += part.storages
            whole.checksummed &= part.checksummed
        at = max(at, end)
    if replaced:
        whole.plan = lambda: spliced(reader.size_bytes, replaced)
    if at > reader.size_bytes:
        first = min(
            (i for i in items if i.offset + i.size_bytes > reader.size_bytes),
            key=lambda i: i.offset,
        )
        refusal = truncated(reader.size_bytes, at, f"in '{first.key}'", exact=True)
        refusal.remains = lambda: whole
        raise refusal
    return whole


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
