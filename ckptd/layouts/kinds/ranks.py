"""One plain file for each rank, such as `rank_0.pt`; and what all per-rank layouts share."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ckptd.formats import limits
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts.folder import Folder
from ckptd.layouts.save import Save
from ckptd.types.text import listing

_FILE = re.compile(
    r"(?P<before>(.*[-_.])?(rank[-_=.]?|consolidated\.))(?P<rank>\d{1,6})(?P<after>([-_.].*)?\.(pt|pth|ckpt|bin|safetensors))"
)
_WORLD_SIZE = re.compile(r"(?:world_size[-_]?|[-_]of[-_])(\d{1,6})")
_SAVE = re.compile(r"last|latest|best|final")
_NOT_A_PROCESS = re.compile(r"lora|mp_rank_", re.IGNORECASE)


def _groups(folder: Folder) -> dict[tuple[str, str], dict[int, str]]:
    """Outside a save's own directory, a name with another number in it is one of a series."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in folder.matching(_FILE):
        rest = _WORLD_SIZE.sub("", f"{match['before']} {match['after']}")
        if not _NOT_A_PROCESS.search(rest) and (folder.is_step or not re.search(r"\d", rest)):
            groups[match["before"], match["after"]][int(match["rank"])] = match[0]
    return groups


def claims(folder: Folder) -> bool:
    return any(
        folder.is_step
        or _SAVE.fullmatch(folder.name)
        or _WORLD_SIZE.search("".join(key))
        or (len(files) > 1 and (min(files) <= 1 or min(files) + 1 in files))
        for key, files in _groups(folder).items()
    )


def owns(folder: Folder, name: str) -> bool:
    return _FILE.fullmatch(name) is not None and any(
        name in files.values() for files in _groups(folder).values()
    )


def check(save: Save, folder: Folder) -> None:
    for (before, after), files in _groups(folder).items():
        paths = {rank: folder.prefix + file for rank, file in files.items()}
        described = {
            path: description for path in paths.values() if (description := save.weights(path))
        }
        sizes = [int(size) for size in _WORLD_SIZE.findall(before + after)]
        sizes += [
            size for d in described.values() if is_count(size := tree.lookup(d.root, "world_size"))
        ]
        digits = min(len(file) for file in files.values()) - len(before + after)

        def name(rank: int, before: str = before, after: str = after, digits: int = digits) -> str:
            return f"{folder.prefix}{before}{rank:0{digits}}{after}"

        require_all(save, paths, max(sizes, default=0), name, vouch=bool(sizes))
        agree_on_step(save, {path: description.step for path, description in described.items()})


def require_all(
    save: Save,
    paths: Mapping[int, str],
    world_size: int,
    name: Callable[[int], str],
    *,
    vouch: bool = True,
) -> None:
    """Ranks count from 0, with no gaps. Unless `vouch`, a lost last rank would not be noticed."""
    count = max(world_size, max(paths, default=-1) + 1)
    limits.enforce("The number of ranks", count, limits.FILES)
    save.is_open_ended |= not vouch
    for path in paths.values():
        save.members[path].is_vouched_for = vouch
    if absent := [rank for rank in range(count) if rank not in paths]:
        which = f"rank{'s' * (len(absent) > 1)} {listing([str(rank) for rank in absent], 16)}"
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
            save.mixed(
                f"{path} is from step {step:g}, but {known[0][0]} is from step {known[0][1]:g}.",
                path,
            )
            return
    if known and is_the_saves and save.step is None:
        save.step = known[0][1]
