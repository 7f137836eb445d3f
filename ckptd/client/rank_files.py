"""Which of a checkpoint's files a rank needs, by their names alone."""

import re
from collections.abc import Collection, Sequence

from ckptd.types.errors import CkptdError

_MEGATRON = re.compile(r"(?:^|/)mp_rank_(\d{2}(?:_\d{3}){0,2})/")
_MODEL_PARALLEL = re.compile(r"mp_rank_(\d{1,6})_")
_DATA_PARALLEL = re.compile(r"zero_pp_rank_(\d{1,6})_")
_PROCESS = re.compile(
    r"(?:^|/)__(\d{1,6})(?:_\d+\.distcp|\.metadata)$"
    r"|(?:^|[-_./])(?<!lora[-_.])rank[-_=.]?(\d{1,6})(?!\d)"
    r"|(?:^|/)(?:consolidated\.|rng_state_|random_states_)(\d{1,6})\.\w+$"
)
_FROM_ONE = re.compile(r"(?:^|/)shard-(\d{1,6})-model-")


def select(paths: Sequence[str], ranks: Collection[int]) -> list[str]:
    """Return the files of these ranks, and those that belong to no rank.

    DeepSpeed's model-parallel rank varies fastest. Megatron's directories count in the same way.
    """
    width, owners = _width(paths), _owners(paths)

    def is_needed(path: str) -> bool:
        if owners[path] is not None:
            return owners[path] in ranks
        column = _MODEL_PARALLEL.search(path)
        return not column or int(column[1]) in {rank % width for rank in ranks}

    known = {rank for rank in owners.values() if rank is not None}
    if known and (absent := set(ranks) - known):
        raise CkptdError(
            f"No file is of rank {min(absent)}. The ranks go from {min(known)} to {max(known)}."
        )
    return list(filter(is_needed, paths))


def is_enough(paths: Sequence[str], own: Collection[str]) -> bool:
    """Whether the ranks that wrote some of the files can resume from those alone.

    DCP saves what all ranks have only once, and Megatron's data-parallel ranks save nothing.
    """
    if any(path.endswith(".distcp") or _MEGATRON.search(path) for path in paths):
        return False
    ranks = {rank for path, rank in _owners(paths).items() if rank is not None and path in own}
    return bool(ranks) and set(select(paths, ranks)) <= set(own)


def _width(paths: Sequence[str]) -> int:
    """Count DeepSpeed's model-parallel ranks."""
    return 1 + max((int(m[1]) for p in paths if (m := _MODEL_PARALLEL.search(p))), default=0)


def _owners(paths: Sequence[str]) -> dict[str, int | None]:
    width = _width(paths)
    folders = sorted({m[1] for p in paths if (m := _MEGATRON.search(p))}, key=_slowest_first)
    numbers = {folder: number for number, folder in enumerate(folders)}

    def owner(path: str) -> int | None:
        if match := _MEGATRON.search(path):
            return numbers[match[1]]
        if match := _MODEL_PARALLEL.search(path):
            row = _DATA_PARALLEL.search(path)
            return int(row[1]) * width + int(match[1]) if row else None
        if match := _FROM_ONE.search(path):
            return int(match[1]) - 1
        return int("".join(match.groups(""))) if (match := _PROCESS.search(path)) else None

    return {path: owner(path) for path in paths}


def _slowest_first(folder: str) -> list[int]:
    """Return the sort key of a Megatron directory.

    Its name has the tensor, pipeline and expert ranks, of which the pipeline's varies last.
    """
    tensor, *rest = map(int, folder.split("_"))
    return [*rest, tensor]
