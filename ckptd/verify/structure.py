"""How the files and tensors of a save differ from those of an earlier one."""

import math
import re

from ckptd.formats.description import Tensor
from ckptd.layouts import names
from ckptd.layouts.save import Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing
from ckptd.verify import roles

_WRAPPER = re.compile(
    r"(^|(?<=[/.]))(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)[./]"
)
_STEP_IN_PATH = re.compile(r"(step|iter|epoch)[-_=]?\d+")


def steady_name(name: str) -> str:
    """Without what changes from save to save for no reason: wrappers, and a step in a path."""
    return (
        _STEP_IN_PATH.sub(r"\1", _WRAPPER.sub("", name))
        if re.search("mod|step|iter|epoch", name)
        else name
    )


def changes(before: Save, after: Save) -> list[Finding]:
    if before.checkpoint.is_directory != after.checkpoint.is_directory:
        return []
    found = [
        finding("structure_changed", f"{path} was in the last valid save, and is gone.", file=path)
        for path in _lost_files(before, after)
    ]
    old, new = (
        {steady_name(t.name): t for t in save.tensors if not t.part} for save in (before, after)
    )
    if before.is_joined != after.is_joined:  # every name has gained or lost its file's
        return found
    differing = [
        name
        for name, tensor in old.items()
        if name not in new or _outline(tensor) != _outline(new[name])
    ]
    model = roles.model_names(list(old.values())) if differing else set()
    mild: dict[str, list[str]] = {"added": [new[name].name for name in new if name not in old]}
    for name in differing:
        was, now = old[name], new.get(name)
        kind = _kind(was, now)
        if kind in ("lost", "emptied", "flattened") and was.name in model and was.elements:
            state = "is gone" if now is None else f"was {kind} to {_shape(now)}"
            message = (
                f"Tensor '{was.name}', of shape {_shape(was)} in the last valid save, {state}."
            )
            found.append(finding("structure_changed", message, tensor=was.name))
        else:
            mild.setdefault(kind, []).append(was.name)
    if parts := [f"{kind}: {listing(items, 3)}" for kind, items in mild.items() if items]:
        message = f"Tensors differ from the last valid save's; {'; '.join(parts)}."
        hint = "Check that the change is meant."
        found.append(finding("structure_changed", message, severity=Severity.NOTE, hint=hint))
    return found


def _lost_files(before: Save, after: Save) -> list[str]:
    def steady(path: str) -> str:
        return _STEP_IN_PATH.sub(r"\1", path)

    if not after.checkpoint.is_directory:
        return []
    now = {steady(file.path) for file in after.checkpoint.members}
    numbered = {names.series_of(path) for path in now}
    gone = (
        m for m in before.members.values() if not m.is_vouched_for and steady(m.path) not in now
    )
    # ema_100.pt gives way to ema_200.pt, but nothing takes the place of a rank's file.
    return [
        member.path
        for member in gone
        if not member.path.endswith(".md")
        and not (
            str(before.step or names.step_of(before.checkpoint.name)) in member.path
            and names.series_of(steady(member.path)) in numbered
        )
    ]


def _outline(tensor: Tensor) -> tuple[str, tuple[int, ...], bool]:
    return tensor.dtype, tensor.whole_shape or tensor.shape, tensor.storage is None


def _shape(tensor: Tensor) -> str:
    return str(list(_outline(tensor)[1])) + " on the meta device" * (tensor.storage is None)


def _kind(was: Tensor, now: Tensor | None) -> str:
    if now is None:
        return "lost"
    old, new = _outline(was)[1], _outline(now)[1]
    if (now.storage is None and was.storage) or (math.prod(old) and not math.prod(new)):
        return "emptied"
    if len(new) == 1 and sum(size > 1 for size in old) > 1:
        return "flattened"
    return "retyped" if old == new else "reshaped"
