"""A save against the files of earlier ones."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptd.formats import dtypes
from ckptd.formats.description import Tensor
from ckptd.layouts.save import Save
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.report import Finding, Status, status_of
from ckptd.verify import rules, single_pass, structure
from ckptd.verify.earlier import TROUBLE, EarlierSaves

_GLANCE_BYTES = 256
_VERSION = re.compile(r"-v(\d+)\.ckpt\Z")


class Comparison:
    """Compares a save with the last valid one, and with any since that have no verdict."""

    def __init__(self, save: Save, earlier: EarlierSaves) -> None:
        self._save, self._earlier = save, earlier

    def findings(self) -> Iterator[Finding]:
        if not (opened := self._earlier.nearest):
            return
        baseline: tuple[Save, frozenset[str]] | None = None
        for entry, save in reversed(opened):
            if entry.is_deleted or entry.is_rejected:  # either accepts a change of structure
                baseline = None
            elif baseline is None or status_of(structure.changes(*baseline, save)) is Status.VALID:
                baseline = save, entry.parts
        if baseline:
            is_another_run = self._begins_another_run(baseline[0])
            yield from structure.changes(*baseline, self._save, is_another_run=is_another_run)

    def _begins_another_run(self, last: Save) -> bool:
        """Lightning adds `-v1` to a name that is taken. Other runs show by counting anew."""
        old, new = last.checkpoint.name, self._save.checkpoint.name
        if _VERSION.findall(old) != _VERSION.findall(new):
            return True
        sketches = filter(None, map(self._earlier.sketch, self._earlier.entries[:1]))
        first, step = next((each.step for each in sketches), None), self._save.step
        return old != new and first is not None and step is not None and step <= first

    def finite_before(self, tensor_names: set[str]) -> set[str]:
        """Which of these tensors were finite in an earlier save. Reads only their bytes."""
        finite: set[str] = set()
        for _, save in self._earlier.nearest if tensor_names else ():
            with contextlib.suppress(*TROUBLE):
                finite |= _finite(save, tensor_names - finite)
        return finite


def _finite(save: Save, names: set[str]) -> set[str]:
    finite, not_finite = set(), set()
    for member, description in save.described:
        if tensors := [
            t for t in description.tensors if t.name in names and t.storage and t.elements
        ]:
            storages = list({tensor.storage: None for tensor in tensors if tensor.storage})
            part = replace(description, tensors=tensors, storages=storages)
            seen = single_pass.observe(save.reader(member.file), part)
            if any(rules.checksum_findings(part, seen)):
                return set()
            finite |= {tensor.name for tensor in tensors}
            not_finite |= {tensor.name for tensor in seen.non_finite}
    return finite - not_finite


def are_same(before: Save, old: Sequence[Tensor], after: Save, new: Sequence[Tensor]) -> bool:
    """Whether two saves' tensors, in this order, are bit for bit the same."""
    return len(old) == len(new) and all(
        _same(before, a, after, b, most)
        for most in (_GLANCE_BYTES, None)
        for a, b in zip(reversed(old), reversed(new), strict=True)
    )


def _same(before: Save, a: Tensor, after: Save, b: Tensor, most_bytes: int | None) -> bool:
    if not (a.storage and b.storage):
        return a.storage is b.storage
    if (a.dtype, a.shape, a.strides) != (b.dtype, b.shape, b.strides):
        return False
    size = a.span_elements * dtypes.lookup(a.dtype).bits // 8
    if (
        a.storage.crc is not None
        and b.storage.crc is not None
        and size == a.storage.size_bytes == b.storage.size_bytes
    ):
        return a.storage.crc == b.storage.crc
    size = min(size, most_bytes or size)
    return all(
        before.arrays.read(a, a.offset_bytes + at, n)
        == after.arrays.read(b, b.offset_bytes + at, n)
        for at, n in ((at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))
    )
