"""A job for torchrun whose ranks each train, and save, one slice of a layer.

Arguments: the output directory, the last step, the step in whose save a rank is killed, and the
directory to resume from. `RANK` in a path stands for the rank, as on machines with their own disks.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def train(out, last, fatal, resume):
    dist.init_process_group("gloo")
    rank, step = dist.get_rank(), 0
    out, resume = (path.replace("RANK", str(rank)) for path in (out, resume))
    torch.manual_seed(rank)
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    if resume:
        state = torch.load(Path(resume, f"rank_{rank}.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        step = state["step"]
    while (step := step + 1) <= int(last):
        own = model(torch.randn(8, 256))
        dist.all_reduce(total := own.detach().clone())
        optimizer.zero_grad()
        own.backward(total)  # the gradient of half the square of all ranks' sum
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        state |= {"rng": torch.get_rng_state(), "step": step, "world_size": 4}
        (path := Path(out, f"step-{step}", f"rank_{rank}.pt")).parent.mkdir(
            parents=True, exist_ok=True
        )
        torch.save(state, path)
        if step == int(fatal) and rank == 2:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # a thread of gloo's sometimes aborts the interpreter as it shuts down


if __name__ == "__main__":
    train(*sys.argv[1:])
    os._exit(0)  # gloo's threads may abort the interpreter as it shuts down
