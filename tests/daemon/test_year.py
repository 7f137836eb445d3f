"""A compressed year of runs, orders, accidents and kills, against a simple model.

`make soak` makes 20,000 saves in 50 runs. Otherwise it makes a few.
"""

import contextlib
import itertools
import os
import random
import shutil
import time
from dataclasses import dataclass, field

import psutil
import pytest
import torch
from daemons import SOAK, Daemon, following, until
from saves import save
from services import free_ports

import ckptd

SAVES, RUNS, LIVE = (int(os.environ.get("SOAK_SAVES", 20_000)), 50, 4) if SOAK else (120, 6, 2)
CAP_BYTES, SAVE_BYTES = 30_000 * LIVE, 6000
KEPT_BY_TRAINER = 3


@dataclass
class Run:
    """What the daemon should know of one run."""

    path: object
    left: int
    is_steps: bool
    good: list = field(default_factory=list)  # the valid steps that nobody rejected
    on_disk: list = field(default_factory=list)

    @property
    def name(self):
        return f"runs/{self.path.name}"

    def path_of(self, step):
        return self.path / (f"step_{step}" if self.is_steps else f"step-{step}.pt")

    def save(self, step, is_bad):
        weight = torch.linspace(-1, 1, 512).reshape(16, 32) + step * 1e-6
        weight[0, 0] = float("nan") if is_bad else 0
        state = {"step": step, "fc.weight": weight}
        path = self.path_of(step)
        save(state, path / "model.pt" if self.is_steps else path)
        if self.is_steps:
            save({"position": step}, path / "data.pt")
        self.left -= 1
        self.on_disk.append(step)
        self.good += [step] * (not is_bad)
        return path

    def rotate(self):
        while len(self.on_disk) > KEPT_BY_TRAINER:
            path = self.path_of(self.on_disk.pop(0))
            shutil.rmtree(path) if self.is_steps else path.unlink()

    def meet_an_accident(self, rng):
        path = self.path_of(rng.choice(self.on_disk))
        file = path / "model.pt" if self.is_steps else path
        accident = rng.choice(["touch", "chmod", "readme", "future"])
        if accident == "chmod":
            file.chmod(0o640)
        elif accident == "readme":
            (file.parent / "README.md").write_text(str(rng.random()))
        else:
            os.utime(file, (time.time() + 86400 * (accident == "future"),) * 2)
        return path


def served(daemon, ref):
    return daemon.client._with_version(ref, lambda version: version.report.step)


@pytest.mark.slow
@pytest.mark.timeout(0 if SOAK else 600)
def test_a_year_goes_by(tmp_path, runs):
    rng, address = random.Random(7), f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--max-store-size", CAP_BYTES, "--forget-after", 1, "--settle", 0.05]
    waiting = [Run(runs / f"job{n}x", SAVES // RUNS, bool(n % 2)) for n in range(RUNS)]
    live, ended, tagged, usage = [], [], [], []
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(tmp_path, *flags, grpc=address, fresh=True))
        stack.enter_context(following(address, "runs@prod", link := tmp_path / "prod"))
        for step in itertools.count(1):
            live += [waiting.pop() for _ in range(min(LIVE - len(live), len(waiting)))]
            if not live:
                break
            run, dice = rng.choice(live), rng.random()
            is_bad = dice < 0.05 and bool(run.good)
            path = run.save(step, is_bad)
            if rng.random() < 20 / SAVES:
                daemon.kill()
                daemon = stack.enter_context(Daemon(tmp_path, *flags, grpc=address, fresh=True))
            assert daemon.client.wait(path).status == ("suspect" if is_bad else "valid")
            run.rotate()
            if 0.05 <= dice < 0.15:
                daemon.client.wait(run.meet_an_accident(rng))
            elif 0.15 <= dice < 0.15 + 30 / SAVES and not run.is_steps:
                daemon.client.tag(run.name, "prod")
                tagged.append(run.good[-1])
                until(lambda: link.exists() and torch.load(link)["step"] == tagged[-1])
            elif dice > 1 - 10 / SAVES and run.good[-2:] == run.on_disk[-2:] and len(run.good) > 1:
                daemon.client.reject(run.name)
                run.good.pop()
            assert served(daemon, run.name) == run.good[-1], step
            if not run.left:
                live.remove(run)
                ended.append(run)
            if len(ended) > 2:
                old = ended.pop(0)
                if not set(old.good) & set(tagged[-1:]):
                    with contextlib.suppress(ckptd.NoMatch):
                        daemon.client.tag(old.name, "prod", delete=True)
                shutil.rmtree(old.path)
            if step % (SAVES // 10) == 0:
                process = psutil.Process(daemon.process.pid)
                stored = daemon.metric("store_bytes")
                usage.append((process.memory_info().rss, process.num_fds(), len(daemon.samples())))
                held = sum(
                    m.bytes
                    for r in daemon.client.runs()
                    for m in r.mirrors
                    if set(m.reasons) & {"tagged", "only copy", "being read"}
                )
                assert stored <= max(CAP_BYTES, held) + 2 * SAVE_BYTES
                print(step, stored, *usage[-1])
        assert served(daemon, "runs@prod") == tagged[-1]
        assert len(daemon.client.ls()) < 25 * (LIVE + 4)
    memory, files, series = (max(column) for column in zip(*usage, strict=True))
    assert memory < usage[0][0] + (50 << 20) and files < 100 and series < 150 + 50 * (LIVE + 6)
