"""`inspect`: what a checkpoint holds, as far as it can be read."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptd.formats import dtypes
from ckptd.formats.description import Sliced, Storage, Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call
from ckptd.layouts.save import Save
from ckptd.objects import selection, values
from ckptd.tools import source
from ckptd.types.report import SERVABLE, Report
from ckptd.types.text import human_size, printable, shorten
from ckptd.verify.offline import check

_REMARKS = {
    "value": "= {}",
    "slices": "in {} slices",
    "shares_storage_with": "shares storage with {}",
}


@dataclass
class Inspection:
    """A verdict, and a row for each thing in the saved object."""

    report: Report
    entries: list[dict[str, Any]] = field(default_factory=list)  # depth first
    bytes_by_device: dict[str, int] = field(default_factory=dict)
    opcodes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict() | {
            "bytes_by_device": self.bytes_by_device,
            "entries": self.entries,
            "opcodes": self.opcodes,
        }


def inspect(path: str, select: str | None) -> Inspection:
    result = Inspection(check(path))
    if "structure" not in result.report.checks or result.report.status == "unsupported":
        return result
    with source.opened(path, lenient=True) as save:
        result.opcodes = next(
            (lines for m in save.members.values() if m.refusal and (lines := m.refusal.opcodes())),
            [],
        )
        if save.root is None and result.report.status not in SERVABLE:
            return result
        sharers: dict[Storage, list[dict[str, Any]]] = defaultdict(list)
        devices: dict[Storage, str] = {}
        for name, node, arrays, _ in selection.walk(save.root, select):
            tensors = [tensor for _, tensor in node.slices] if type(node) is Sliced else arrays
            if arrays or type(node) is Sliced:
                entry = {"name": name, **_tensor(node, tensors)}
                is_sound = arrays and result.report.status in SERVABLE
                if is_sound and (value := _scalar(save, arrays[0])) is not None:
                    entry["value"] = _json_value(value)
                for tensor in tensors:
                    if tensor.storage and tensor.storage.size_bytes:
                        sharers[tensor.storage].append(entry)
                        devices[tensor.storage] = tensor.device or "cpu"
            elif values.is_value(node):
                entry = {
                    "name": name,
                    "kind": "value",
                    "value": _json_value(node),
                    "text": values.show(node),
                }
            elif (
                type(node) is Call
                and node.path not in tree.DICT_CLASSES
                and not node.path.startswith(tree.JIT_WRAPPERS)
            ):
                entry = {"name": name, "kind": "object", "class": values.class_name(node)}
            else:
                continue
            result.entries.append(entry)
    for first, *others in sharers.values():
        for entry in others:
            if entry is not first:
                entry["shares_storage_with"] = first["name"]
    totals: Counter[str] = Counter()
    for storage, device in devices.items():
        totals[device] += storage.size_bytes
    result.bytes_by_device = dict(sorted(totals.items()))
    return result


def _tensor(node: Any, tensors: list[Tensor]) -> dict[str, Any]:
    array = node if type(node) is Sliced else tensors[0]
    entry = {
        "kind": "tensor",
        "dtype": array.dtype,
        "shape": list(array.shape),
        "device": tensors[0].device if tensors else None,
        "bytes": array.elements * dtypes.lookup(array.dtype).bits // 8,
    }
    if type(node) is Sliced:
        entry["slices"] = len(tensors)
    elif values.plain_array(node) is None:
        entry["layout"] = values.composite_kind(node)
    return entry


def _scalar(save: Save, tensor: Tensor) -> float | None:
    """Return the value of a tensor of one element, unless it is complex.

    A 64-bit integer, such as a seed, is read exactly, since a float would round it.
    """
    if "complex" in tensor.dtype or (value := save.arrays.scalar(tensor)) is None:
        return None
    if tensor.dtype in ("int64", "uint64"):
        data = next(save.arrays.blocks(tensor))
        return int.from_bytes(data, "little", signed=tensor.dtype == "int64")
    return value if "float" in tensor.dtype else int(value)


def _json_value(node: Any) -> Any:
    """The value itself where JSON can hold it; else its text."""
    if type(node) in (list, tuple):
        return [_json_value(item) for item in node]
    if node is None or isinstance(node, str) or (values.is_number(node) and math.isfinite(node)):
        return node
    return values.show(node)


def lines(inspection: Inspection) -> Iterator[str]:
    """The entries as an indented tree, then the totals."""
    above: list[str] = []
    for entry in inspection.entries:
        steps = entry["name"].split("/") if entry["name"] else []
        shared = next(
            (i for i, (a, b) in enumerate(zip(above, steps[:-1], strict=False)) if a != b),
            min(len(above), max(0, len(steps) - 1)),
        )
        for depth, step in enumerate(steps[shared:-1], shared):
            yield f"{'  ' * depth}{_label(step)}/"
        label = "  " * max(0, len(steps) - 1) + (_label(steps[-1]) if steps else "(top)")
        yield f"{label:<40}  {_summary(entry)}"
        above = steps
    if inspection.bytes_by_device:
        yield "Storage: " + ", ".join(
            f"{human_size(n)} on {device}" for device, n in inspection.bytes_by_device.items()
        )
    if inspection.opcodes:
        yield "The pickle's opcodes up to the fault, by offset:"
        yield from map(printable, inspection.opcodes)


def _label(step: str) -> str:
    return shorten(printable(step))


def _summary(entry: dict[str, Any]) -> str:
    if entry["kind"] != "tensor":
        return printable(entry.get("text") or f"<{entry['class']}>")
    size = human_size(entry["bytes"])
    words = [entry.get("layout"), entry["dtype"], str(entry["shape"]), entry["device"], size]
    words += [text.format(entry[key]) for key, text in _REMARKS.items() if key in entry]
    return printable("  ".join(filter(None, words)))
