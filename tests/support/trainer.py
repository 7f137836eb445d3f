"""A training loop in a process of its own. Each argument after the first says how a save goes."""

import os
import signal
import sys
from pathlib import Path

import torch


class Faulty:
    """A file that has something happen to its process once 100 kB have been written."""

    def __init__(self, file, mishap):
        self.file, self.mishap, self.flush = file, mishap, file.flush

    def write(self, data):
        count = self.file.write(data)
        if self.mishap and self.file.tell() > 100_000:
            mishap, self.mishap = self.mishap, None
            self.file.flush()
            mishap()
        return count


def pause():
    print("paused", flush=True)
    input()


def interrupt_after_two_storages(frame, event, argument):
    """Ctrl-C, delivered between two of torch.save's records."""
    if frame.f_code.co_name != "_save":
        return None
    if frame.f_locals.get("name") == "data/2":
        signal.raise_signal(signal.SIGINT)
    return interrupt_after_two_storages


def save(state, path, how):
    if how == "interrupted":
        sys.settrace(interrupt_after_two_storages)
        try:
            torch.save(state, path)
        except KeyboardInterrupt:
            sys.settrace(None)
    elif how in ("slow", "killed"):
        mishap = pause if how == "slow" else lambda: os.kill(os.getpid(), signal.SIGKILL)
        with open(path, "wb") as file:
            torch.save(state, Faulty(file, mishap))
    elif how == "flipped":
        torch.save(state, temporary := path.with_suffix(".tmp"))
        data = bytearray(temporary.read_bytes())
        data[50_000] ^= 1
        temporary.write_bytes(data)
        temporary.rename(path)
    else:
        torch.save(state, path)


def main(directory, *plan):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, how in enumerate(plan, 1):
        inputs = torch.randn(16, 256)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        (loss / 0 if how == "diverged" else loss).backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        save(state, Path(directory, f"step-{step}.pt"), how)
        if how == "rotated":
            Path(directory, f"step-{step - 1}.pt").unlink()
        pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
