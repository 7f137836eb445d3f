"""`Client.load` to a GPU, against other loaders and a bare copy from pinned memory."""

import sys

import peers
import safetensors.torch
import torch
from harness import HEADING, Daemon, Row, bf16_state, in_turns, save_as_cuda, scratch, timed

import ckptd


def main():
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    with scratch() as top:
        path = save_as_cuda(state := bf16_state(), top / "runs/a.pt")
        twin, own = peers.save(state, top)
        pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
        with Daemon(top) as daemon, ckptd.Client(daemon.grpc) as local:
            name = local.wait(path).name
            works = {
                "`load`, same host": lambda: local.load(name, device="cuda"),
                "`load`, network": lambda: daemon.client.load(name, device="cuda"),
                "`torch.load`": lambda: torch.load(path, "cuda"),
                "`load_file`": lambda: safetensors.torch.load_file(twin, "cuda"),
                **peers.on_this_host(twin, own, "cuda:0"),
                "a pinned copy": lambda: pinned.cuda(non_blocking=True),
            }
            measures = [timed(lambda w=w: (w(), torch.cuda.synchronize())) for w in works.values()]
            times = list(zip(works, in_turns(measures, 5), strict=True))
    print(torch.cuda.get_device_name(), HEADING, sep="\n")
    for ours in times[:2]:
        for theirs in times[2:]:
            print(Row(*ours, *theirs, "of its speed"))


if __name__ == "__main__":
    main()
