"""Megatron-LM: a subdirectory for each model-parallel rank, or DCP."""

import re
from collections.abc import Sequence
from itertools import product

from ckptd.formats import dcp_metadata, limits
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import dcp, ranks
from ckptd.layouts.save import Save

_RANK = re.compile(r"mp_rank_(\d\d)(_\d\d\d)?(_\d\d\d)?")
OWN = re.compile(rf"{_RANK.pattern}|common\.pt")
_MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt")
_COMMON = ("args", "checkpoint_version", "iteration")


def claims(folder: Folder) -> bool:
    if any(map(_RANK.fullmatch, folder.subdirectories)):
        return True
    is_iteration = re.fullmatch(r"iter_\d{7}", folder.name)
    return bool(is_iteration and ("common.pt" in folder.files or dcp.claims(folder)))


def check(save: Save, folder: Folder) -> None:
    present = sorted(filter(_RANK.fullmatch, folder.subdirectories))
    if not present:
        if not dcp.claims(folder):
            save.require(folder.prefix + ".metadata", "there is only common.pt")
        elif not _is_plain_dcp(save, folder):
            save.require(folder.prefix + "metadata.json", "Megatron writes it after the shards")
        return

    def model_file(rank: str) -> str:
        options = [f"{folder.prefix}{rank}/{name}" for name in _MODEL_FILES]
        return next((path for path in options if path in save.members), options[0])

    paths = [path for path in map(model_file, present) if path in save.members]
    described = {path: description for path in paths if (description := save.weights(path))}
    arguments = next((tree.lookup(d.root, "args") for d in described.values()), None)
    axes = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
    expected = _expected_ranks(present, *(tree.lookup(arguments, axis) for axis in axes))
    has_optimizer = any(
        f"{folder.prefix}{rank}/distrib_optim.pt" in save.members for rank in present
    )
    for rank in sorted({*present, *expected}):
        if (
            save.require(
                model_file(rank), f"it is rank {rank.removeprefix('mp_rank_')}'s share of the model"
            )
            and has_optimizer
        ):
            save.require(f"{folder.prefix}{rank}/distrib_optim.pt", "the other ranks have one")
    for path in (f"{folder.prefix}{rank}/distrib_optim.pt" for rank in present):
        if path in save.members and len(present) > 1:
            save.members[path].is_vouched_for = True
    ranks.agree_on_step(save, {path: description.step for path, description in described.items()})


def _is_plain_dcp(save: Save, folder: Folder) -> bool:
    """Whether it is one of Megatron's DCP formats that write no `metadata.json`.

    Those are `torch_dcp` and `fsdp_dtensor`. They keep the common items in DCP itself, and
    `torch_dist` keeps them elsewhere.
    """
    if "common.pt" in folder.files:
        return False
    if ".metadata" not in folder.files:
        return True  # or it cannot be told, and DCP's own check says what is missing
    description = save.describe(folder.prefix + ".metadata", dcp_metadata.describe)
    entries = description.root.entries.values() if description else ()
    return description is None or any(entry.path[0] in _COMMON for entry in entries)


def _expected_ranks(present: list[str], *stated: object) -> list[str]:
    """List the rank directories that the stated sizes call for.

    A name has the tensor rank, then the pipeline and expert ranks if there are several.
    """
    tensor, pipeline, expert = (
        size if isinstance(size, int) and is_count(size) else 0 for size in stated
    )
    numbers = [[int(number) for number in name.split("_")[2:]] for name in present]
    if expert > 1 or len({len(n) for n in numbers}) > 1 or len(numbers[0]) > 2:
        # Experts may be split otherwise than the rest, so only each axis by itself is known.
        axes = [tensor, pipeline, expert] if pipeline > 1 else [tensor, expert]
        return _by_axis(present, numbers, axes)
    sizes = [
        max(size, max(column) + 1)
        for size, column in zip((tensor, pipeline), zip(*numbers, strict=True), strict=False)
    ]
    limits.enforce("The number of ranks", sizes[0] * sizes[-1] ** (len(sizes) - 1), limits.FILES)
    return [_name(rank) for rank in product(*map(range, sizes))]


def _by_axis(present: list[str], numbers: list[list[int]], sizes: list[int]) -> list[str]:
    if any(len(rank) != len(sizes) for rank in numbers):
        return present
    limits.enforce("The number of ranks", max(sizes), limits.FILES)
    absent = (
        (axis, n)
        for axis, size in enumerate(sizes)
        for n in sorted(set(range(size)) - {rank[axis] for rank in numbers})
    )
    return [_name([n if i == axis else 0 for i in range(len(sizes))]) for axis, n in absent]


def _name(rank: Sequence[int]) -> str:
    return f"mp_rank_{rank[0]:02}" + "".join(f"_{number:03}" for number in rank[1:])
