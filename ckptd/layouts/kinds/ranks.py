"""One plain file for each rank, such as `rank_0.pt`; and what all per-rank layouts share."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ckptd.formats import limits
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts.folder import Folder
from ckptd.layouts.joining import Joining, holds_dtensors
from ckptd.layouts.save import Part, Save
from ckptd.types.text import listing

_FILE = re.compile(
    r"(?P<before>(.*[-_.])?(rank[-_=.]?|consolidated\.))(?P<rank>\d{1,6})(?P<after>([-_.].*)?\.(pt|pth|ckpt|bin|safetensors))"
)
_WORLD_SIZE = re.compile(r"(?:world_size[-_]?|[-_]of[-_])(\d{1,6})")
_SAVE = re.compile(r"last|latest|best|final")
_NOT_A_PROCESS = re.compile(r"lora|mp_rank_", re.IGNORECASE)
_RANK = re.compile(r"rank[-_=.]?\d")
_OF_ONE_AXIS = re.compile(r"(?<![a-z])[a-z]p[-_]?rank")  # such as tp_rank
CONFIGS = "huggingface"  # where verl puts the model's config and tokenizer, beside the shards


def _is_a_ranks(folder: Folder, match: re.Match[str]) -> bool:
    """Whether a name that has a rank in it is really one rank's file.

    Outside a save's own directory, a name with another number in it is one of a series.
    """
    rest = _WORLD_SIZE.sub("", f"{match['before']} {match['after']}")
    return not _NOT_A_PROCESS.search(rest) and (folder.is_step or not re.search(r"\d", rest))


def _groups(folder: Folder) -> dict[tuple[str, str], dict[int, str]]:
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in folder.matching(_FILE):
        if _is_a_ranks(folder, match):
            groups[match["before"], match["after"]][int(match["rank"])] = match[0]
    return groups


def claims(folder: Folder) -> bool:
    return any(
        folder.is_step
        or _SAVE.fullmatch(folder.name)
        or _WORLD_SIZE.search("".join(key))
        or (folder.prefix and min(files) <= 1)
        or _are_counted(files)
        for key, files in _groups(folder).items()
    )


def _are_counted(ranks: Collection[int]) -> bool:
    """Whether these numbers look like the ranks of processes.

    Ranks that only double, as 1, 2, 4 and 8 do, are those of low-rank models.
    """
    if len(ranks) > 2 and all(rank.bit_count() == 1 for rank in ranks):
        return False
    return len(ranks) > 1 and (min(ranks) <= 1 or min(ranks) + 1 in ranks)


def owns(folder: Folder, name: str) -> bool:
    if name in folder.subdirectories:
        return name == CONFIGS
    return (match := _FILE.fullmatch(name)) is not None and _is_a_ranks(folder, match)


def check(save: Save, folder: Folder) -> None:
    for (before, after), files in _groups(folder).items():
        paths = {rank: folder.prefix + file for rank, file in files.items()}
        described = {rank: d for rank, path in paths.items() if (d := save.weights(path))}
        sizes = [int(size) for size in _WORLD_SIZE.findall(before + after)]
        sizes += [
            size for d in described.values() if is_count(size := tree.lookup(d.root, "world_size"))
        ]
        gaps = {}
        # With a second rank in the names, these files are only one row of the mesh.
        if any(map(holds_dtensors, described.values())) and not _RANK.search(f"{before} {after}"):
            joined = Joining(described, save.arrays)
            if size := joined.world_size(are_global=not _OF_ONE_AXIS.search(before)):
                sizes.append(size)
            members, gaps = [save.members[path] for path in paths.values()], joined.gaps
            save.parts[_steps(save, folder, before, after)] = Part(joined.root, members)
        digits = min(len(file) for file in files.values()) - len(before + after)

        def name(rank: int, before: str = before, after: str = after, digits: int = digits) -> str:
            return f"{folder.prefix}{before}{rank:0{digits}}{after}"

        require_all(save, paths, max(sizes, default=0), name, vouch=bool(sizes))
        agree_on_step(save, {paths[rank]: d.step for rank, d in described.items()})
        if len(described) >= max(sizes, default=0):  # else the cause has been reported
            for tensor, problem in gaps.items():
                message = f"A rank's share is missing: the slices of tensor '{tensor}' {problem}."
                save.report("missing_file", message, paths[min(paths)], tensor=tensor)


def _steps(save: Save, folder: Folder, before: str, after: str) -> tuple[str, ...]:
    """The joined files' branch: `model` for `model_world_size_8_rank_0.pt`, at any world size."""
    words = re.sub(r"rank[-_=.]?\Z", "", before), after.rpartition(".")[0]
    stem = "_".join(filter(None, (_WORLD_SIZE.sub("", word).strip("-_.") for word in words)))
    steps = (*folder.steps, stem) if stem else folder.steps
    is_taken = steps in save.parts or stem in folder.subdirectories
    return (*folder.steps, f"{before}*{after}") if is_taken else steps


def require_all(
    save: Save,
    paths: Mapping[int, str],
    world_size: int,
    name: Callable[[int], str],
    *,
    vouch: bool = True,
) -> None:
    """Report the ranks whose files are missing.

    Ranks count from 0, with no gaps. `vouch` says that a lost last rank would be noticed.
    """
    count = max(world_size, max(paths, default=-1) + 1)
    limits.enforce("The number of ranks", count, limits.FILES)
    save.is_open_ended |= not vouch
    for path in paths.values():
        save.members[path].is_vouched_for = vouch
    if absent := [rank for rank in range(count) if rank not in paths]:
        which = f"{'ranks' if len(absent) > 1 else 'rank'} {listing(list(map(str, absent)), 16)}"
        message = (
            f"Of {count:,}, nothing is here from {which}: "
            f"{listing([name(rank) for rank in absent[:4]], 4)}."
        )
        hint = (
            "If each node writes to its own disk, gather the files in one place. Else the save "
            "did not finish."
        )
        save.report("missing_file", message, name(absent[0]), hint=hint)


def agree_on_step(save: Save, steps: Mapping[str, Any], *, is_the_saves: bool = True) -> None:
    known = [(path, step) for path, step in steps.items() if step is not None]
    for path, step in known[1:]:
        if step != known[0][1]:
            other = f"{known[0][0]} is from step {known[0][1]:,.0f}"
            save.mixed(f"{path} is from step {step:,.0f}, but {other}.", path)
            return
    if known and is_the_saves and save.step is None:
        save.step = known[0][1]
