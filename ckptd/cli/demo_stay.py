"""`ckptd demo --stay`: more runs to explore, of which one goes on training."""

import json
import os
import time
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from ckptd.client.client import Client

_WIDTH, _BLOCKS = 48, 6
_STEPS_A_SAVE = 10
_KEPT = 5  # as a trainer rotates its saves
_PAUSE_SECONDS = 5


def _new_model() -> nn.ModuleDict:
    linear = partial(nn.Linear, bias=False)
    blocks = nn.ModuleList(
        nn.ModuleDict({"up": linear(_WIDTH, 2 * _WIDTH), "down": linear(2 * _WIDTH, _WIDTH)})
        for _ in range(_BLOCKS)
    )
    ends = {"embed": linear(16, _WIDTH), "head": linear(_WIDTH, 16)}
    return nn.ModuleDict({"blocks": blocks, **ends})


def _forward(model: nn.ModuleDict, inputs: torch.Tensor) -> torch.Tensor:
    hidden = model.embed(inputs)
    for block in model.blocks:
        hidden = hidden + block.down(block.up(hidden).tanh())
    return model.head(hidden)


class Run:
    """A small training run. Each block has its own learning rate, so one can go wrong alone."""

    def __init__(self, client: Client, folder: Path) -> None:
        folder.mkdir()
        self._client, self._folder, self._step = client, folder, 0
        self.model = model = _new_model()
        groups = [{"params": m.parameters()} for m in (*model.blocks, model.embed, model.head)]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-3)

    def train(self) -> None:
        for _ in range(_STEPS_A_SAVE):
            inputs = torch.randn(32, 16)
            self.optimizer.zero_grad()
            (loss := (_forward(self.model, inputs) - inputs.sin()).square().mean()).backward()
            self.optimizer.step()
        self._step, self._loss = self._step + _STEPS_A_SAVE, loss.item()

    def train_and_save(self) -> str:
        self.train()
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        path = self._folder / f"step-{self._step}.pt"
        torch.save(state | {"step": self._step, "loss": self._loss}, path)
        report = self._client.wait(path)
        (self._folder / f"step-{self._step - _KEPT * _STEPS_A_SAVE}.pt").unlink(missing_ok=True)
        return report.name or ""

    def train_and_shard(self, *, is_cut: bool) -> None:
        self.train()
        state, folder = self.model.state_dict(), self._folder / f"checkpoint-{self._step}"
        (staging := self._folder.parent.parent / folder.name).mkdir()
        shards = [f"model-{n:05}-of-00003.safetensors" for n in (1, 2, 3)]
        places = {key: shards[3 * index // len(state)] for index, key in enumerate(state)}
        for shard in shards:
            held = {key: tensor for key, tensor in state.items() if places[key] == shard}
            safetensors.torch.save_file(held, staging / shard)
        (staging / "config.json").write_text(json.dumps({"model_type": "demo"}))
        (staging / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        if is_cut:
            os.truncate(staging / shards[1], (staging / shards[1]).stat().st_size // 2)
        self._client.wait(staging.rename(folder))


def fill(client: Client, runs: Path) -> Run:
    """Train a sharded, an unstable and a healthy run. Returns the healthy one."""
    sharded = Run(client, runs / "sharded")
    for number in range(5):
        sharded.train_and_shard(is_cut=number == 4)

    unstable = Run(client, runs / "unstable")
    for number in range(24):
        if 12 <= number < 18:
            unstable.optimizer.param_groups[3]["lr"] *= 2.2
        if number == 18:  # as after an overflow
            unstable.model.blocks[3].down.weight.data[0, 0] = torch.nan
        name = unstable.train_and_save()
        if number == 9:
            client.tag(name, "warmed-up")

    healthy = Run(client, runs / "pretrain")
    names = [healthy.train_and_save() for _ in range(12)]
    client.tag(names[-3], "prod")
    client.reject(names[-2])
    return healthy


def keep_training(run: Run) -> None:
    while True:
        time.sleep(_PAUSE_SECONDS)
        run.train_and_save()
