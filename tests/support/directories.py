"""Small directory checkpoints, laid out as their real writers lay them out."""

import argparse
import json
import os
import warnings

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from saves import save, weights


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))
    return path


def config(directory):
    write_json(directory / "config.json", {"model_type": "tiny", "transformers_version": "5.0"})
    return directory


def pretrained(directory, seed=0, file="model.safetensors", state=None):
    format = "safetensors" if file.endswith("safetensors") else "torch-zip"
    save(weights(seed) if state is None else state, config(directory) / file, format, "cuda:0")
    return directory


def sharded(directory, seed=0, stem="model", suffix="safetensors"):
    weight_map = {}
    for number, (key, tensor) in enumerate(weights(seed).items(), 1):
        weight_map[key] = f"{stem}-{number:05}-of-00003.{suffix}"
        pretrained(directory, file=weight_map[key], state={key: tensor})
    write_json(
        directory / f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": weight_map}
    )
    return directory


def adam(seed=0, step=1):
    moments = {"step": torch.tensor(float(step)), "exp_avg": weights(seed + 99)["fc.weight"]}
    return {"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def trainer(directory, seed=0, step=None, only_model=False):
    pretrained(directory, seed)
    save(argparse.Namespace(save_only_model=only_model), directory / "training_args.bin")
    if not only_model:
        save(adam(seed), directory / "optimizer.pt", device="cuda:0")
        save({"last_epoch": 1}, directory / "scheduler.pt")
        save({"cpu": torch.get_rng_state()}, directory / "rng_state.pth")
    write_json(
        directory / "trainer_state.json", {"global_step": step or int(directory.name.split("-")[1])}
    )
    return directory


def distributed(directory, seed=0, step=1, state=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = state or {"model": weights(seed), "optimizer": adam(seed), "step": step}
        dcp.save(
            state, storage_writer=dcp.FileSystemWriter(directory, thread_count=2), no_dist=True
        )
    return directory


def deepspeed(directory, ranks=range(4), step=1):
    save(
        {"module": weights(step), "dp_world_size": 4, "mp_world_size": 1, "global_steps": step},
        directory / "mp_rank_00_model_states.pt",
    )
    for rank in ranks:
        state = {"optimizer_state_dict": {"base_optimizer_state": adam(rank, step)}}
        save(state, directory / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return directory


def megatron(directory, step=100):
    arguments = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    for rank in ("00_000", "00_001", "01_000", "01_001"):
        state = {"args": arguments, "iteration": step, "model": weights(int(rank[-1]))}
        save(state, directory / f"mp_rank_{rank}/model_optim_rng.pt", device="cuda:1")
    return directory


def per_rank(directory, ranks=range(3), step=5, **more):
    for rank in ranks:
        save({"model": weights(rank + step), "step": step, **more}, directory / f"rank_{rank}.pt")
    return directory


def age(path, seconds):
    """Make a file, or every file in a directory, that much older."""
    for file in [path] if path.is_file() else path.rglob("*"):
        os.utime(file, (0, file.stat().st_mtime - seconds))
    return path


def contents(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


def sliced(directory, state, axis):
    """As two ranks of DCP's safetensors writer save it, each with its half of every tensor."""
    directory.mkdir(parents=True)
    for rank in range(2):
        halves, places = {}, {}
        for key, tensor in state.items():
            offsets = [0] * tensor.ndim
            if tensor.ndim:
                offsets[axis] = rank * ((tensor.shape[axis] + 1) // 2)
            if tensor.ndim or not rank:
                half = tensor.chunk(2, axis)[rank] if tensor.ndim else tensor
                halves[key] = half.clone(memory_format=torch.contiguous_format)
                places[key] = {"saved_offsets": offsets}
        path = directory / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        safetensors.torch.save_file(halves, path, {"DCP_SHARDING_INFO": json.dumps(places)})
    return directory


def by_hand(directory, seed=0, parts=("model.pt", "optim.pt")):
    """A step directory of no known layout, with just these of its parts."""
    for part in parts:
        if part.endswith((".json", "DONE")):
            write_json(directory / part, {"step": seed})
        elif "data" in part:
            save({"position": seed}, directory / part)
        else:
            save(adam(seed, seed) if "optim" in part else weights(seed), directory / part)
    return directory
