"""DeepSpeed: model states for each model-parallel rank, and ZeRO's optimizer shards."""

import re
from collections import defaultdict
from functools import partial
from itertools import product
from typing import Any

from ckptd.formats import limits
from ckptd.formats.description import Description
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import ranks
from ckptd.layouts.save import Save

_STATES = re.compile(
    r"(?P<bf16>bf16_)?(zero_pp_rank_(?P<dp>\d{1,6})_)?mp_rank_(?P<mp>\d{1,6})_(?P<kind>model|optim)_states\.pt"
)
_EXPERT = re.compile(r"(?P<expert>(?P<layer>layer_\d+_)?expert_\d+)_mp_rank_\d+_model_states\.pt")
_LAYER = re.compile(r"layer_\d+(?P<ending>(-\w+)*-model_states\.pt)")
_OF_A_LAYER = re.compile(r"(\d{1,6})\.")
OWN = re.compile(r".*_(model|optim)_states\.pt|layer_\d+-.*\.pt|checkpoint")


def claims(folder: Folder) -> bool:
    """Whether it holds DeepSpeed's states, or is Lightning's `NAME.ckpt` with `checkpoint/`."""
    return folder.has(_STATES) or (
        folder.name.endswith(".ckpt") and "checkpoint" in folder.subdirectories
    )


def check(save: Save, folder: Folder) -> None:
    found = folder.matching(_STATES)
    if not found:
        return
    described = {m[0]: d for m in found if (d := save.weights(folder.prefix + m[0]))}
    models = [d for name, d in described.items() if name.endswith("model_states.pt")]
    optimizers = {name: d for name, d in described.items() if name.endswith("optim_states.pt")}
    model = models[0].root if models else None
    partitions = [
        _count(d.root, "optimizer_state_dict", "partition_count") for d in optimizers.values()
    ]
    dp = max(partitions, default=0) or _count(model, "dp_world_size")
    mp = max(_count(model, "mp_world_size"), *(int(match["mp"]) + 1 for match in found))
    limits.enforce("The number of ranks", mp * max(dp, 1), limits.FILES)
    stage = _count(model, "ds_config", "zero_optimization", "stage")
    has_shards = any(m["kind"] == "optim" for m in found) or (
        stage and tree.lookup(model, "param_shapes") is not None
    )
    models_are_sharded = any(m["kind"] == "model" and m["dp"] for m in found)
    bf16 = "bf16_" if any(match["bf16"] for match in found) else ""

    shards: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for m in found:
        if m["dp"]:
            shards[m["kind"], int(m["mp"])][int(m["dp"])] = folder.prefix + m[0]
    for index in range(mp):
        if not models_are_sharded:
            save.require(f"{folder.prefix}mp_rank_{index:02}_model_states.pt", "it holds the model")
        for kind, is_due, lead in (("model", models_are_sharded, ""), ("optim", has_shards, bf16)):
            if is_due:
                name = partial(_file_name, folder.prefix + lead, index, kind)
                ranks.require_all(save, shards[kind, index], max(dp, 1), name)
    _require_experts(save, folder, model)
    _require_layers(save, folder, models)
    ranks.agree_on_step(
        save, {folder.prefix + n: d.step for n, d in described.items() if n not in optimizers}
    )
    steps = {folder.prefix + name: _optimizer_step(save, d) for name, d in optimizers.items()}
    ranks.agree_on_step(save, steps, is_the_saves=False)  # it leaves out the steps that overflowed


def _require_experts(save: Save, folder: Folder, model: Any) -> None:
    """Require a file for each expert that the model counts.

    `num_experts` has a count for each MoE layer. Old saves have one file for all layers.
    """
    stated = tree.lookup(model, "num_experts")
    counts = [n for n in (stated if type(stated) is list else [stated]) if is_count(n)]
    limits.enforce("The number of files", sum(counts), limits.FILES)
    found = folder.matching(_EXPERT)
    is_old = type(stated) is not list or any(match["layer"] is None for match in found)
    layers = (
        {"": max(counts, default=0)} if is_old else {f"layer_{i}_": n for i, n in enumerate(counts)}
    )
    due = {f"{layer}expert_{n}": None for layer, count in layers.items() for n in range(count)}
    here = {match["expert"] for match in found}
    for expert in due:
        if expert not in here:
            path = f"{folder.prefix}{expert}_mp_rank_00_model_states.pt"
            save.require(path, "the model's num_experts counts this expert")
    # Which tensor-parallel ranks save an expert is not stated.
    for match in found if len(found) == len(here) else ():
        if match["expert"] in due:
            save.weights(folder.prefix + match[0])


def _require_layers(save: Save, folder: Folder, models: list[Description]) -> None:
    """Require a file for each trained layer of a pipeline.

    A pipeline's stage saves no `module`. Under ZeRO, `param_shapes` names its trained layers.
    """
    layers: set[int] = set()
    for model in models:
        fields = dict(tree.entries(model.root))
        groups = fields.get("param_shapes") if fields.get("module", ()) is None else None
        for group in groups if type(groups) is list else ():
            matches = (_OF_A_LAYER.match(name or "") for name, _ in tree.children(group))
            layers |= {int(match[1]) for match in matches if match}
    # With tensor parallelism, each layer has a file for each rank.
    endings = sorted({match["ending"] for match in folder.matching(_LAYER)}) or ["-model_states.pt"]
    limits.enforce("The number of files", len(layers) * len(endings), limits.FILES)
    for layer, ending in product(sorted(layers), endings):
        path = f"{folder.prefix}layer_{layer:02}{ending}"
        # They are not vouched for: a frozen layer is not named, and only an earlier save shows it.
        save.require(path, "a stage's param_shapes names this layer")


def _file_name(prefix: str, mp: int, kind: str, dp: int) -> str:
    return f"{prefix}zero_pp_rank_{dp}_mp_rank_{mp:02}_{kind}_states.pt"


def _count(root: Any, *steps: str) -> int:
    """A number, or the largest of a list with one for each parameter group; else 0."""
    value = tree.lookup(root, *steps)
    return max(filter(is_count, value if type(value) is list else [value]), default=0)


def _optimizer_step(save: Save, description: Description) -> float | None:
    for inner in ("base_optimizer_state", "optimizer_state_dict"):  # its Adams count in ints
        step = tree.lookup(description.root, "optimizer_state_dict", inner, "state", "0", "step")
        if is_count(step):
            return float(step)
    counters = (t for t in description.tensors if t.name.endswith("/state/0/step"))
    return next((save.arrays.scalar(tensor) for tensor in counters), None)
