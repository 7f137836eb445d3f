"""The directory layouts. Several can apply to one directory; the first gives it its format."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import (
    dcp,
    dcp_safetensors,
    deepspeed,
    megatron,
    pipeline,
    pretrained,
    ranks,
    snapshot,
    trainers,
)
from ckptd.layouts.save import Save


class Kind(NamedTuple):
    """How one layout is recognised and checked."""

    name: str
    claims: Callable[[Folder], bool]  # by names, and at most a look into a small file
    check: Callable[[Save, Folder], None]
    owns: Callable[[Folder, str], bool]  # whether a file or subdirectory is the layout's own


def _named(pattern: re.Pattern[str]) -> Callable[[Folder, str], bool]:
    return lambda folder, name: pattern.fullmatch(name) is not None


KINDS = [
    Kind("torchsnapshot", snapshot.claims, snapshot.check, snapshot.owns),
    Kind("trainer", trainers.is_trainers, trainers.check_trainer, _named(trainers.OWN)),
    Kind("accelerate", trainers.is_accelerates, trainers.check_accelerate, _named(trainers.OWN)),
    Kind("diffusers", pipeline.claims, pipeline.check, pipeline.owns),
    Kind("megatron", megatron.claims, megatron.check, _named(megatron.OWN)),
    Kind("dcp", dcp.claims, dcp.check, _named(dcp.OWN)),
    Kind(
        "dcp-safetensors",
        dcp_safetensors.claims,
        dcp_safetensors.check,
        _named(dcp_safetensors.OWN),
    ),
    Kind("deepspeed", deepspeed.claims, deepspeed.check, _named(deepspeed.OWN)),
    Kind("peft", pretrained.is_adapter, pretrained.check_adapter, pretrained.owns),
    Kind("pretrained", pretrained.is_model, pretrained.check_model, pretrained.owns),
    Kind("ranks", ranks.claims, ranks.check, ranks.owns),
]


def is_claimed(folder: Folder) -> bool:
    return any(kind.claims(folder) for kind in KINDS)
