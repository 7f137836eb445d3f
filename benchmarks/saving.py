"""`ckptd.save` against a plain copy, `torch.save` and DCP's async save.

Run as a program, it is the trainer of the last rows.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from harness import CKPTD, Row, bf16_state, in_turns, warm_memory
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ckptd

TUNED = "`dcp.async_save`, tuned"
BLOCKS, DURABLE = 0, 1


def savers(top, state):
    """Each starts a save, and returns how to wait until that is durable."""
    numbers = itertools.count()
    # Its staging memory is shared and kept, and it writes with a thread for each core.
    options = StagingOptions(False, True, False, False)
    stager, copies = DefaultStager(options), {key: t.clone() for key, t in state.items()}

    def with_dcp():
        writer = dcp.FileSystemWriter(top / f"dcp-{next(numbers)}", thread_count=os.cpu_count())
        done = dcp.async_save(state, storage_writer=writer, async_stager=stager, no_dist=True)
        return getattr(done, "upload_completion", done).result

    def with_torch():
        with open(top / f"torch-{next(numbers)}.pt", "wb") as file:
            torch.save(state, file.name)
            os.fsync(file.fileno())

    def copy():
        for key, tensor in state.items():
            copies[key].copy_(tensor)

    def with_ckptd():
        return ckptd.save(state, top / f"ckptd-{next(numbers)}.pt").result

    return with_ckptd, with_dcp, with_torch, copy


def both_times(top, start):
    for path in top.iterdir():
        subprocess.run(["rm", "-r", path], check=True)
    os.sync()
    warm_memory()
    began = time.perf_counter()
    wait = start()
    blocked = time.perf_counter() - began
    if wait:
        wait()
    return blocked, time.perf_counter() - began


def medians(top, starts, rounds):
    """For each side, its times in the first round and the medians of the others."""
    times = [[] for _ in starts]

    def measure(start, into):
        return lambda: into.append(both_times(top, start)) or 0

    in_turns(list(map(measure, starts, times)), rounds)
    later = [list(map(statistics.median, zip(*each[1:], strict=True))) for each in times]
    return [each[0] for each in times], later


def calls(top, rounds):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    first, (ours, theirs, plain, copy) = medians(top, savers(top, bf16_state()), rounds)
    blocks, durable = "`ckptd.save` blocks", "`ckptd.save`, until durable"
    yield Row(blocks, ours[BLOCKS], "one copy into memory", copy[BLOCKS], "its time", 1.3, 1.1)
    yield Row(
        f"{blocks}, at first", first[0][BLOCKS], "`torch.save` and fsync", plain[BLOCKS], "its time"
    )
    yield Row(durable, ours[DURABLE], "`torch.save` and fsync", plain[DURABLE], "its time", 1, 0.7)
    yield Row(durable, ours[DURABLE], TUNED, theirs[DURABLE], "its time", 0.6, 0.4)
    total = sum(tensor.numel() for tensor in bf16_state(1).values()) * len(bf16_state())
    for size, words in ((total // 10_000, "10,000 tensors"), (512, "10,000 tensors of 1 KiB")):
        small = {
            f"layers.{n}.weight": torch.ones(size, dtype=torch.bfloat16) for n in range(10_000)
        }
        _, (ours, theirs) = medians(top, savers(top, small)[:2], min(rounds, 3))
        yield Row(f"{blocks}, {words}", ours[BLOCKS], TUNED, theirs[BLOCKS], "its time", 1, 0.5)


def loops(top, rounds):
    """On every core a check may outlast its 10 s, so there a round has several saves."""
    cores = len(os.sched_getaffinity(0))
    yield loop(top, rounds, max(1, cores - 1), 1, "one core idle", (0.95, 0.92))
    yield loop(top, rounds, cores, 4, "every core", (1.02, 0.97))


def loop(top, rounds, threads, saves, words, goals):
    with contextlib.ExitStack() as stack:
        ours = start_trainer(stack, top / f"ours-{threads}", "ckptd", threads)
        theirs = start_trainer(stack, top / f"theirs-{threads}", "torch", threads)
        ours(1, 1), theirs(1, 1)
        steps = round(10 / (theirs(0, 60) / 60))
        times = in_turns([partial(side, saves, steps) for side in (ours, theirs)], rounds, 0)
    work = f"training with `ckptd.save` under `ckptd run`, {words}"
    return Row(work, times[0], "`torch.save`, and no ckptd", times[1], "its time", *goals)


def start_trainer(stack, out, how, threads):
    """Returns a function that has it make saves, each with steps after it, and gives the time."""
    command = [sys.executable, __file__, out, how, str(threads)]
    if how == "ckptd":
        command = [*CKPTD, "run", out, "--keep-last", "1", "--", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    trainer = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    def ask(saves, steps):
        print(saves, steps, file=trainer.stdin, flush=True)
        seconds, late = trainer.stdout.readline().split()
        if steps > 1 and int(late):
            print(f"{late} of {saves} checks were not done within the round.", file=sys.stderr)
        return float(seconds)

    return ask


def train(out, how, threads):
    """Each line of stdin has a number of saves, and of the steps after each."""
    torch.set_num_threads(threads)
    out.mkdir(exist_ok=True)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-9), torch.randn(256, 1024)
    state = bf16_state()
    numbers = itertools.count()
    for saves, steps in (map(int, line.split()) for line in sys.stdin):
        paths, late = [out / f"step-{next(numbers)}.pt" for _ in range(saves)], 0
        os.sync()
        warm_memory()
        began = time.perf_counter()
        for path in paths or [None]:
            for tensor in state.values():
                tensor[0, :8] = torch.randn(8)
            landing = path and (ckptd if how == "ckptd" else torch).save(state, path)
            for _ in range(steps):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        seconds = time.perf_counter() - began
        if landing:
            with ckptd.Client() as client:
                judged = {Path(r.name).name for r in client.ls() if r.status == "valid"}
                late = sum(path.name not in judged for path in paths)
                landing.result()
                assert all(client.wait(path).status == "valid" for path in paths)
        for path in paths:
            path.unlink()
        print(seconds, late, flush=True)


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
