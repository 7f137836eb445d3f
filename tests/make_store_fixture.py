"""Writes tests/stores/format-N, once for each store format. A released one is never changed."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from daemons import Daemon, until
from directories import pretrained
from saves import cut, save

from ckptd.store.disk import FORMAT


def state(step):
    return {"weight": torch.full((4, 4), float(step))}


if __name__ == "__main__":
    target = Path(__file__).with_name("stores") / f"format-{FORMAT}"
    if target.exists():
        sys.exit(f"{target} exists.")
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        (top / "runs").mkdir()
        with Daemon(top, "--remote", f"file://{top}/remote", "--keep-best", "1:weight") as daemon:
            for step in (1, 2, 3, 4):
                path = save(state(step), daemon.runs / f"a/step-{step}.pt", device="cuda:0")
                daemon.client.wait(cut(path) if step == 4 else path)
                until(lambda: not daemon.metric("upload_lag_seconds"))
            daemon.client.wait(pretrained(daemon.runs / "b/checkpoint-5", state=state(5)))
            daemon.client.tag("runs/a/step-1.pt", "prod")
            daemon.client.reject("runs/a")
        for watched in (top / "store/watched").iterdir():
            watched.write_text(watched.read_text().replace(scratch, "/data"))
        for part in ("store", "remote"):
            shutil.copytree(top / part, target / part)
