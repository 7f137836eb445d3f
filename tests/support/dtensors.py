"""Per-rank files of real DTensors, written by one process that plays each rank in turn."""

import math

import torch
import torch.distributed as dist
from saves import save
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


def model(seed=0):
    """No mesh divides these evenly, and a large one leaves some ranks with nothing."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"fc.weight": (7, 5), "head.weight": (2, 9), "conv.weight": (5, 3, 2)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save_ranks(directory, mesh_shape, placements, files):
    """`files(share, rank)` gives a rank's objects by file name; `share` makes a DTensor."""
    size = math.prod(mesh_shape)
    for rank in range(size):
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", mesh_shape)

            def share(whole, mesh=mesh):
                return distribute_tensor(whole, mesh, placements, src_data_rank=None)

            for name, value in files(share, rank).items():
                save(value, directory / name, device="cuda:0")
        finally:
            dist.destroy_process_group()
    return directory


def actor(directory, mesh_shape, placements, state):
    """As verl's FSDP workers save it."""

    def files(share, rank):
        shares = {name: share(tensor) for name, tensor in state.items()}
        moments = {
            index: {"step": torch.tensor(3.0), "exp_avg": share(tensor / 2)}
            for index, tensor in enumerate(state.values())
        }
        parts = {
            "model": shares,
            "optim": {"state": moments, "param_groups": [{"lr": 0.1, "params": list(moments)}]},
            "extra_state": {"rng": torch.full((4,), rank)},
        }
        size = math.prod(mesh_shape)
        return {f"{part}_world_size_{size}_rank_{rank}.pt": parts[part] for part in parts}

    return save_ranks(directory, mesh_shape, placements, files)
