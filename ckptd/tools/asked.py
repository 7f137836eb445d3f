"""Whether the part of a save that was asked for is whole, whatever has become of the rest.

A save that has lost its optimizer cannot be resumed from, but its model can still be exported. Each
fault is held against the tensors and files that the part is made of. If none touches them, the save
is judged again without what is damaged, so that the part's values are checked too.
"""

import contextlib
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ckptd.formats.arrays import Array
from ckptd.formats.description import Sliced
from ckptd.formats.pickles import dtensors, tree
from ckptd.layouts import parts
from ckptd.layouts.lone_shards import is_a_shard
from ckptd.layouts.save import Save
from ckptd.objects import selection
from ckptd.objects.flatten import Weight, tensors_of
from ckptd.tools import source
from ckptd.types.errors import BadCheckpoint, CkptdError, NoMatch
from ckptd.types.findings import condense
from ckptd.types.report import Finding, Report, Severity, Status, status_of
from ckptd.verify import roles
from ckptd.verify.examine import Request, conclude, examine_open, observe_member

_ONLY_TO_RESUME = re.compile(
    r"(?<!model_)(?<![a-z])(opt|optim(izer)?s?|(?<!optim_)rng|random|scheduler|scaler|sampler|ema"
    r"|data(loader)?|(extra|train|trainer|training)_(state|args))(?![a-z])",
    re.I,
)
_DEEPSPEEDS = re.compile(r"global_step\d+/")  # beside a Trainer's own weights
_LISTS_FILES = re.compile(r"index\.|metadata")
_SPARED = "What was asked for does not depend on this, and is whole."


def whole_part(save: Save, select: str | None, *, lossy: bool) -> tuple[Any, Report]:
    """Return the selected node and the save's report, or raise if that node is not whole."""
    if not (select or "").strip("/"):
        return save.root, source.require_sound(save)
    with blaming_the_save(save):
        root = selected(save, select, lossy=lossy)
    arrays: list[Array] = []
    has_shards = False
    for _, node, own, _ in tree.walk(root, is_value=lambda node: type(node) in (int, float, str)):
        arrays += [node] if type(node) is Sliced else own
        has_shards |= dtensors.is_distributed(node)
    key = (select or "").strip("/.")
    # A plain value has no storage to tell which file it is from.
    holders = [
        member.path
        for steps, part in save.parts.items()
        if f"{key}/".startswith("/".join((*steps, ""))) or not (save.is_joined or arrays)
        for member in part.members
    ]

    def may_hold_some(path: str) -> bool:
        return re.match(rf"{re.escape(key)}(/|\.|[-_](rank|world|\d))", path) is not None

    return root, _require_whole(save, arrays, holders, may_hold_some, has_shards=has_shards)


def require_whole_model(save: Save, select: str | None, weights: Iterable[Weight]) -> Report:
    """Return the save's report, or raise if these weights or what goes with them is not whole.

    The model was found among what is left. So any lost file may have held a better one, unless its
    name says otherwise.
    """
    top = (select or "").strip("/.").partition("/")[0]

    def may_hold_some(path: str) -> bool:
        folder, slash, _ = path.partition("/")
        is_elsewhere = top and slash and folder != top and top in {s[0] for s in save.parts if s}
        is_a_copy = _DEEPSPEEDS.match(path) and ("model",) in save.parts
        return not (is_elsewhere or is_a_copy or _ONLY_TO_RESUME.search(path))

    arrays = [array for weight in weights for array in weight.sources]
    has_shards = any(is_a_shard(t) and not roles.is_optimizers(t) for t in save.tensors)
    return _require_whole(save, arrays, [], may_hold_some, has_shards=has_shards)


def selected(save: Save, select: str | None, *, lossy: bool) -> Any:
    """Select by the names that the save had when it was whole.

    Where only one part with tensors is left, the root has no branch for it.
    """
    if select and not save.is_joined and any(map(_is_a_fault, save.all_findings())):
        branches = [(steps, part.root) for steps, part in save.parts.items() if steps]
        with contextlib.suppress(NoMatch):
            return selection.whole(tree.nest(branches), select, lossy=lossy)
    return selection.whole(save.root, select, lossy=lossy)


@contextlib.contextmanager
def blaming_the_save(save: Save) -> Iterator[None]:
    """If what was asked for cannot be found, name the fault of the save that may be the cause."""
    try:
        yield
    except CkptdError as error:
        report = examine_open(save, Request(checkpoint=save.checkpoint)).report
        for item in report.findings:
            if _is_a_fault(item) or (item.code == "diverged" and item.severity is Severity.SUSPECT):
                kind = CkptdError if report.status is Status.UNREADABLE else BadCheckpoint
                raise kind(f"{source.describe(report, item)} {error}") from None
        raise


def _is_a_fault(item: Finding) -> bool:
    return item.severity in (Severity.INVALID, Severity.UNREADABLE)


def _require_whole(
    save: Save,
    arrays: list[Array],
    holders: list[str],
    may_hold_some: Callable[[str], bool],
    *,
    has_shards: bool,
) -> Report:
    storages = {t.storage for array in arrays for t in tensors_of(array) if t.storage}
    paths = {*holders, *(storage.file.path for storage in storages if storage.file)}
    families = set(map(parts.family_of, paths))
    folders = {posixpath.dirname(path) for path in paths}
    has_gap = has_shards or any(map(_has_gap, arrays))

    def touches(item: Finding) -> bool:
        path = item.file
        if path is None or item.code == "mixed_save":
            return True
        description = save.members[path].description if path in save.members else None
        if item.code == "checksum_mismatch" and description:
            at = [s for s in description.storages if s.offset == item.offset and s.size_bytes]
            if at and all(storage.tensors for storage in at):
                return not storages.isdisjoint(at)
        if item.tensor and item.offset is None and item.code in ("missing_file", "missing_data"):
            return has_gap or (
                path in paths and description is not None and bool(description.findings)
            )
        if path.endswith(".distcp") and not description:  # the metadata names all that it held
            return has_gap or (may_hold_some(path) and posixpath.dirname(path) not in folders)
        is_an_index = _LISTS_FILES.search(path) and posixpath.dirname(path) in folders
        return parts.family_of(path) in families or bool(is_an_index) or may_hold_some(path)

    faults = list(filter(_is_a_fault, save.all_findings()))
    _refuse(save, filter(touches, faults))
    seen = {m: observe_member(save, m, digest=False, mirror=None) for m, _ in save.described}
    faults += (item for each in seen.values() for item in each.findings if _is_a_fault(item))
    _refuse(save, filter(touches, faults))

    save.findings = [item for item in save.findings if not _is_a_fault(item)]
    for path in {item.file for item in faults if item.file in save.members} - paths:
        if (member := save.members[path]).refusal or any(
            map(_is_a_fault, member.description.findings if member.description else ())
        ):
            seen.pop(save.members.pop(path), None)
    for each in seen.values():
        each.findings = [item for item in each.findings if not _is_a_fault(item)]
    report = conclude(save, seen, Request(checkpoint=save.checkpoint)).report
    source.refuse_unless_sound(report)
    findings = [*condense(replace(item, hint=_SPARED) for item in faults), *report.findings]
    return replace(report, status=status_of(findings), findings=findings)


def _has_gap(array: Array) -> bool:
    if not isinstance(array, Sliced):
        return False
    return (
        sum(math.prod(s) for s in {o: t.shape for o, t in array.slices}.values()) < array.elements
    )


def _refuse(save: Save, faults: Iterable[Finding]) -> None:
    if findings := condense(faults):
        path = save.checkpoint.path
        source.refuse_unless_sound(Report(status=status_of(findings), path=path, findings=findings))
