"""What the transformers Trainer and accelerate's `save_state` add to a model, to resume from."""

import re

from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import pretrained, ranks
from ckptd.layouts.save import Save

_COMPONENT = re.compile(r"(unet|transformer|controlnet|text_encoder)\w*")
OWN = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|model)(_\d+)?\.(pt|pth|safetensors)|rank\d+-of-\d+-\w+\.pt"
    rf"|global_step\d+|pytorch_model(_fsdp)?(_\d+)?|optimizer_\d+|{_COMPONENT.pattern}"
)
_STATE = "trainer_state.json"
_RNG = re.compile(r"rng_state(?:_(\d{1,9}))?\.pth")
_RANDOM_STATES = re.compile(r"random_states_(\d{1,9})\.pkl")
_OPTIMIZER = re.compile(r".*optimizer.*|global_step\d+")
_WEIGHTS_ELSEWHERE = re.compile(
    r"global_step\d+|pytorch_model.*|.*model.*\.(safetensors|bin|pt)|.*weights.*"
)


def is_trainers(folder: Folder) -> bool:
    """Whether the Trainer wrote it. A model merely saved as `checkpoint-5` does not count."""
    has_state, has_rng = _STATE in folder.files, folder.has(_RNG)
    if folder.prefix or folder.has(_RANDOM_STATES):
        return False
    if not re.fullmatch(r"checkpoint-\d+", folder.name):
        return has_state and (has_rng or "scheduler.pt" in folder.files)
    if has_state or has_rng or "training_args.bin" in folder.files:
        return True
    return bool(folder.files) and folder.a_sibling_has(_STATE)


def check_trainer(save: Save, folder: Folder) -> None:
    entries = folder.files | folder.subdirectories
    if "checkpoint-is-incomplete.txt" in entries:
        save.report(
            "missing_file",
            "checkpoint-is-incomplete.txt says that the save has not finished.",
            None,
        )
    if save.require(_STATE, "the Trainer writes it last"):
        step = (save.json(_STATE) or {}).get("global_step")
        save.step = step if is_count(step) else None
        closed = [
            m
            for p, m in save.members.items()
            if pretrained.WEIGHTS.fullmatch(p) or p == "optimizer.pt"
        ]
        save.markers.append((save.members[_STATE], closed))
    if (
        not any(map(_WEIGHTS_ELSEWHERE.fullmatch, entries))
        and not pretrained.is_model(folder)
        and not pretrained.is_adapter(folder)
        and not any(path.endswith("/adapter_config.json") for path in save.members)
    ):
        save.require("model.safetensors", "the checkpoint has no weights")

    description = save.weights("training_args.bin") if "training_args.bin" in entries else None
    arguments = description.root if description else None
    only_model = tree.lookup(arguments, "save_only_model")
    has_optimizer = any(map(_OPTIMIZER.fullmatch, entries))
    has_some = has_optimizer or "scheduler.pt" in entries or folder.has(_RNG)
    if only_model is not False and not (has_some and only_model is None and folder.has(_RNG)):
        return
    why = "the Trainer needs it to resume"
    if not has_optimizer:
        save.require("optimizer.pt", why)
    # DeepSpeed keeps its own scheduler.
    if not any(name.startswith("global_step") for name in folder.subdirectories):
        save.require("scheduler.pt", why)
    numbered = {int(match[1]): match[0] for match in folder.matching(_RNG) if match[1]}
    processes = tree.lookup(arguments, "distributed_state", "num_processes")
    processes = (
        processes
        if is_count(processes) and tree.lookup(arguments, "save_on_each_node") is not True
        else 0
    )
    if numbered or processes > 1:
        ranks.require_all(save, numbered, processes, lambda rank: f"rng_state_{rank}.pth")
    else:
        save.require("rng_state.pth", why)


def is_accelerates(folder: Folder) -> bool:
    if folder.prefix:
        return False
    if folder.has(_RANDOM_STATES):
        return True
    has_weights = folder.has(pretrained.WEIGHTS)
    if has_weights and "optimizer.bin" in folder.files and not is_trainers(folder):
        return True
    return (has_weights or "optimizer.bin" in folder.files) and folder.a_sibling_has(
        "random_states_0.pkl"
    )


def check_accelerate(save: Save, folder: Folder) -> None:
    """Require the files of a `save_state`.

    accelerate leaves no marker, but writes every rank's random state after the model and optimizer.
    """
    numbered = {int(match[1]): match[0] for match in folder.matching(_RANDOM_STATES)}
    ranks.require_all(save, numbered, 1, lambda rank: f"random_states_{rank}.pkl", vouch=False)
    if not (folder.subdirectories or any(map(_WEIGHTS_ELSEWHERE.fullmatch, folder.files))):
        save.require("model.safetensors", "the checkpoint has no weights")
    if "model_1.safetensors" in folder.files:
        save.require("model.safetensors", "there is a second model, but no first")
    for name in sorted(filter(_COMPONENT.fullmatch, folder.subdirectories)):
        if [path for path in save.members if path.startswith(f"{name}/")] == [
            f"{name}/config.json"
        ]:
            save.report("missing_file", f"{name} has a config, but no weights.", f"{name}/")
