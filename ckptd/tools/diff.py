"""`diff`: what changed between two checkpoints, of whatever formats."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckptd.formats import arrays, dtypes
from ckptd.formats.arrays import Array
from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tensors
from ckptd.formats.pickles.nodes import as_bytes
from ckptd.layouts.save import Save
from ckptd.objects import selection, values
from ckptd.tools import source
from ckptd.types.text import plural, printable

_BLOCK_ELEMENTS = 1 << 20


@dataclass
class Diff:
    """What differs between two checkpoints, as `diff --json` prints it."""

    changes: list[dict[str, Any]] = field(default_factory=list)
    unchanged: int = 0  # tensors


def diff(path_a: str, path_b: str, select: str | None) -> Diff:
    with source.opened(path_a) as a, source.opened(path_b) as b:
        (old, old_values), (new, new_values) = (_contents(save, select) for save in (a, b))
        result = Diff()
        for name in old | new:
            before, after = old.get(name), new.get(name)
            if (change := _change(a, before, b, after)) is None:
                result.unchanged += 1
                continue
            for side, array in (("before", before), ("after", after)):
                if array:
                    change[side] = {"dtype": array.dtype, "shape": list(array.shape)}
            result.changes.append({"name": name, **change})
        for name in old_values | new_values:
            was, now = old_values.get(name), new_values.get(name)
            if was is None or now is None or was[1] != now[1]:
                shown = {"before": was and was[0], "after": now and now[0]}
                result.changes.append({"name": name, "change": "value", **shown})
        return result


def _change(a: Save, before: Array | None, b: Save, after: Array | None) -> dict[str, Any] | None:
    """Say how one tensor has changed, and by how much. Returns None if it has not."""
    if before is None or after is None:
        return {"change": "added" if after else "removed"}
    if before.shape != after.shape:
        return {"change": "reshaped"}
    if _is_meta(before) or _is_meta(after):
        amounts, differs = {}, _is_meta(before) != _is_meta(after)
    else:
        amounts = _measure(a, before, b, after)
        differs = amounts["elements_changed"] > 0
    if before.dtype != after.dtype:
        return {"change": "retyped", **amounts}
    return {"change": "changed", **amounts} if differs else None


def _is_meta(array: Array) -> bool:
    return isinstance(array, Tensor) and array.storage is None


def _contents(
    save: Save, select: str | None
) -> tuple[dict[str, Array], dict[str, tuple[str, Any]]]:
    """Return a save's arrays, and its plain values both as shown and as compared, by name."""
    source.require_sound(save)
    found: dict[str, Array] = {}
    plain: dict[str, tuple[str, Any]] = {}
    for name, node, parts, _ in selection.walk(save.root, select):
        if (array := values.plain_array(node)) is not None:
            found[_unused(name, found)] = array
        elif parts:
            found |= {f"{name} ({t.part})" if t.part else name: t for t in parts}
            if scheme := _quantization(values.canonical(node)):
                plain[f"{name} (scale, zero point)"] = values.show(scheme), scheme
        elif values.is_value(node):
            plain[_unused(name, plain)] = values.show(node), _in_full(node)
    return found, plain


def _quantization(node: Any) -> tuple[float, ...]:
    is_quantized = values.composite_kind(node) == "quantized" and len(node.args) > 4
    scheme = node.args[4] if is_quantized and type(node.args[4]) is tuple else ()
    return tuple(item for item in scheme if type(item) in (int, float))


def _unused(name: str, taken: dict[str, Any]) -> str:
    """Add to a name until it is free. The keys 1 and "1" would have the same name."""
    while name in taken:
        name += " (again)"
    return name


def _in_full(node: Any) -> Any:
    if type(node) in (list, tuple):
        return [_in_full(item) for item in node]
    if isinstance(node, str | bytes | int):
        return node
    numpy = tensors.from_numpy(node, "")
    data = numpy[0].storage.inline if numpy and numpy[0].storage else as_bytes(node)
    return values.show(node), data


def _measure(a: Save, before: Array, b: Save, after: Array) -> dict[str, Any]:
    """Measure how two tensors differ, reading a block at a time.

    The amounts leave out elements that are not finite in both.
    """
    changed, largest, squares, base = 0, 0.0, 0.0, 0.0
    width, is_numeric = dtypes.lookup(before.dtype).size_bytes, True
    for one, other in zip(
        a.arrays.blocks(before, _BLOCK_ELEMENTS),
        b.arrays.blocks(after, _BLOCK_ELEMENTS),
        strict=True,
    ):
        x, y = arrays.to_numbers(one, before.dtype), arrays.to_numbers(other, after.dtype)
        is_numeric = x is not None and y is not None and len(x) == len(y)
        count = len(one) // width
        if before.dtype == after.dtype:
            differs = np.frombuffer(one, np.uint8) != np.frombuffer(other, np.uint8)
        else:
            differs = (
                (x != y) & ~(np.isnan(x) & np.isnan(y)) if is_numeric else np.ones(count, bool)
            )
        changed += int(differs.reshape(count, -1).any(axis=1).sum()) if differs.any() else 0
        if is_numeric:
            finite = np.isfinite(x) & np.isfinite(y)
            with np.errstate(over="ignore"):
                x, delta = x[finite], np.abs(y[finite] - x[finite])
                largest = max(largest, float(delta.max(initial=0)))
                squares, base = squares + float(delta @ delta), base + float(x @ x)
    relative = math.sqrt(squares / base) if base else math.inf
    return {
        "elements": before.elements,
        "elements_changed": changed,
        "max_abs_difference": largest if is_numeric and 0 < largest < math.inf else None,
        "relative_difference": relative if is_numeric and math.isfinite(relative) else None,
    }


def lines(result: Diff) -> Iterator[str]:
    for change in result.changes:
        kind, before, after = change["change"], change.get("before"), change.get("after")
        if kind == "value":
            detail = f"{before or '(absent)'} -> {after or '(absent)'}"
        else:
            shown = [f"{side['dtype']} {side['shape']}" for side in (before, after) if side]
            detail = " -> ".join(dict.fromkeys(shown))
        if "elements" in change:
            detail += (
                f", {change['elements_changed']:,} of {plural(change['elements'], 'element')} "
                "differ"
            )
            if (largest := change["max_abs_difference"]) is not None:
                detail += f", by at most {largest:.4g}"
            if (relative := change["relative_difference"]) is not None:
                detail += f", relative L2 {relative:.3g}"
        yield printable(f"{kind:<9} {change['name'] or '(top)'}: {detail}")
    count = sum(change["change"] != "value" for change in result.changes)
    yield f"Tensors: {count:,} different, {result.unchanged:,} the same."
