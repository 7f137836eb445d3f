"""Runs whose weights move as a test says, saved as if there had been time to train."""

import os
import time

import torch
from saves import save

from ckptd.resume.latest import latest
from ckptd.tools.history import rows_in
from ckptd.verify.offline import Checker


def state(step, seed=0, scale=1.0, count=None):
    """The run of this seed at this step. `scale` multiplies one matrix."""
    generator = torch.Generator().manual_seed(seed)
    start, direction = torch.randn(2, 3, 48, 48, generator=generator) * 0.02
    model = {f"layers.{n}.weight": w.clone() for n, w in enumerate(start + direction * step / 1000)}
    model["layers.1.weight"] *= scale
    slot = {
        "step": torch.tensor(float(step if count is None else count)),
        "exp_avg": start[0] / step,
    }
    return {"step": step, "model": model, "optimizer": {"state": {0: slot}, "param_groups": [{}]}}


def write(folder, states, gap_seconds=60):
    """Returns the paths."""
    paths, now = [], time.time()
    for index, each in enumerate(states):
        paths.append(save(each, folder / f"step-{each['step']}.pt"))
        os.utime(paths[-1], (now - (len(states) - index) * gap_seconds,) * 2)
    return paths


def verdicts(folder, **options):
    """What `check` finds in each save, other than notes. `latest` must agree with it."""
    rows = rows_in(str(folder), Checker(**options), print)
    good = [row.name for row in rows if row.is_good]
    assert latest(str(folder), None, Checker(**options), print) == good[-1]
    return [" ".join(row.codes) for row in rows]
