"""How the files and tensors of a save differ from those of an earlier one."""

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from ckptd.formats.description import Tensor
from ckptd.layouts import names, parts
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing
from ckptd.verify import roles

_WRAPPER = re.compile(
    r"(^|(?<=[/.]))(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)[./]"
)
_RANK = re.compile(r"rank|states?_\d|consolidated\.\d")
_NUMBER, _IS_RANK = re.compile(r"(\d+)"), re.compile(r"(rank|states?|consolidated)[-_.]?\Z")
_STEP_IN_PATH = re.compile(r"(step|iter|epoch)[-_=]?\d+")


def steady_name(name: str) -> str:
    """Strip a name of what may change between saves for no reason: wrappers, and a step."""
    return (
        _STEP_IN_PATH.sub(r"\1", _WRAPPER.sub("", name))
        if "mod" in name or "step" in name or "iter" in name or "epoch" in name
        else name
    )


def changes(
    before: Save, recorded: frozenset[str], after: Save, *, is_another_run: bool = False
) -> list[Finding]:
    """`recorded` has the earlier save's parts, if they are known.

    Of a save that begins another run, only tensors that were emptied or flattened count.
    """
    if before.checkpoint.is_directory != after.checkpoint.is_directory:
        return []
    found = [
        finding("structure_changed", f"{path} was in the last valid save, and is gone.", file=path)
        for path in _lost_files(before, recorded, after)
    ]
    old, new = _tensors(before, after), _tensors(after, before)
    if before.is_joined != after.is_joined:  # every name has gained or lost its file's
        return found
    if _is_unrelated(old, new, after, is_another_run):
        return []
    differing = [
        name
        for name, tensor in old.items()
        if name not in new or _outline(tensor) != _outline(new[name])
    ]
    model = roles.model_names(list(old.values())) if differing else set()
    model -= {old[name].name for name in _not_lost(old, new)} if model else set()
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


def _tensors(save: Save, other: Save) -> dict[str, Tensor]:
    """Return the tensors of a save that are compared with the other's, by steady name.

    A file that only one of two directories has is for the check of parts to judge.
    """
    alone, name_of = set(parts.lacking(save.members, other.members)), steady_names(save)
    folders = set(map(posixpath.dirname, other.members))

    def counts(member: Member) -> bool:
        is_shard = member.is_vouched_for and not _RANK.search(member.path)
        is_compared = is_shard and posixpath.dirname(member.path) in folders
        return is_compared or not save.is_joined or member.path not in alone

    return {
        name_of(tensor.name): tensor
        for member, description in save.described
        if counts(member)
        for tensor in description.tensors
        if not tensor.part
    }


def steady_names(save: Save) -> Callable[[str], str]:
    """Return a function that gives the steady name of each of this save's tensors.

    In a joined save, a tensor's name starts with its file's, which may hold the step. A number that
    tells two files of one save apart, or that is a rank, is no step.
    """
    families: dict[str, set[str]] = defaultdict(set)
    for path in save.members if save.is_joined else ():
        file = posixpath.splitext(path)[0].partition("/")[0]
        families[parts.family_of(file)].add(file)
    steady = {}
    for files in families.values():
        columns = zip(*(_NUMBER.split(file) for file in files), strict=False)
        same = {at for at, column in enumerate(columns) if at % 2 and len(set(column)) == 1}
        for file in files:
            words = _NUMBER.split(file)
            is_step = (
                at in same and not _IS_RANK.search(words[at - 1]) for at in range(len(words))
            )
            steady[file] = "".join(p for p, goes in zip(words, is_step, strict=True) if not goes)

    def name_of(name: str) -> str:
        file, slash, rest = name.partition("/")
        return steady_name(steady.get(file, file) + slash + rest)

    return name_of


def _lost_files(before: Save, recorded: frozenset[str], after: Save) -> list[str]:
    """List the files of the earlier save that are gone, and that the series still expects."""
    new = after.checkpoint
    if not new.is_directory or after.format == "directory":
        return []
    was = parts.of_earlier(before.checkpoint, recorded)
    has = new.paths
    if new.depth and before.format == "directory":  # that step had files beside this folder
        folder = new.name.removeprefix(f"{new.step_directory}/")
        was -= parts.beside_the_model(frozenset(was))
        has = [f"{folder}/{path}" for path in has]
    gone = [path for path in parts.lacking(was, has) if path in before.members]
    if new.expected is not None and not new.depth:
        wanted = set(map(parts.family_of, parts.lacking(new.expected, has)))
        gone = [path for path in gone if parts.family_of(path) in wanted]
    return [path for path in gone if not before.members[path].is_vouched_for]


def _is_unrelated(
    old: dict[str, Tensor], new: dict[str, Tensor], after: Save, is_another_run: bool
) -> bool:
    """Whether the two saves look like different models, and so are not compared.

    Models that share no tensor, as `model_1.pt` and `model_2.pt` may, are not of one run.
    """
    said = names.parse(after.checkpoint.step_directory.rpartition("/")[2])
    says_its_step = after.step is not None or said.states_progress
    shared = [name for name in old if name in new]
    alike = sum(_outline(old[name]) == _outline(new[name]) for name in shared)
    is_damage = any(_kind(old[name], new[name]) in ("emptied", "flattened") for name in shared)
    is_whole = any(tensor.storage and tensor.elements for tensor in new.values())
    is_unlike = not says_its_step and 2 * alike < min(len(old), len(new))
    return is_whole and not is_damage and (is_another_run or is_unlike)


def _not_lost(old: dict[str, Tensor], new: dict[str, Tensor]) -> Iterator[str]:
    """Yield the names that are gone, though no parameter went with them.

    A new tensor has taken the place of each, in its module or with its shape, as in pruning or
    quantization. Or the save was stripped: its optimizer went too, and some model is left whole.
    """
    own = {name: t for name, t in new.items() if not (roles.is_optimizers(t) or t.is_placeholder)}
    changed = (n for n, t in own.items() if n not in old or _outline(t)[1] != _outline(old[n])[1])
    added = [name for name in changed if "flat_param" not in name]
    modules = {n[:at] for n in added if n not in old for at, char in enumerate(n) if char == "."}
    shapes = Counter(_outline(own[name])[1] for name in added if roles.is_a_parameter(own[name]))
    lost: dict[str, list[str]] = defaultdict(list)
    models = roles.model_names(list(old.values()))
    for name, tensor in ((n, t) for n, t in old.items() if n not in new and t.name in models):
        module = (
            name.partition(".parametrizations")[0]
            if "izations." in name
            else name.rpartition(".")[0]
        )
        if not roles.is_a_parameter(tensor) or module in modules:
            yield name
        elif shapes[shape := _outline(tensor)[1]]:
            shapes[shape] -= 1
            yield name
        else:
            lost[roles.branch_of(name)].append(name)
    whole = {roles.branch_of(n) for n, t in old.items() if t.name in models} - lost.keys()
    had, has = (any(map(roles.is_optimizers, each.values())) for each in (old, new))
    if had and whole and not has:
        left = set(map(roles.branch_of, new))
        yield from (name for branch in lost.keys() - left for name in lost[branch])


def _outline(tensor: Tensor) -> tuple[str, tuple[int, ...], bool]:
    return tensor.dtype, tensor.whole_shape or tensor.shape, tensor.storage is None


def _shape(tensor: Tensor) -> str:
    shape = str(list(_outline(tensor)[1]))
    return f"{shape} on the meta device" if tensor.storage is None else shape


def _kind(was: Tensor, now: Tensor | None) -> str:
    if now is None:
        return "lost"
    old, new = _outline(was)[1], _outline(now)[1]
    if (now.storage is None and was.storage) or (math.prod(old) and not math.prod(new)):
        return "emptied"
    if len(new) == 1 and sum(size > 1 for size in old) > 1:
        return "flattened"
    return "retyped" if old == new else "reshaped"
