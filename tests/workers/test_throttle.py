"""The daemon spares the trainer's machine and its file system."""

import os
import shutil
import subprocess
import time

import pytest
import torch
from saves import save

from ckptd.system.cores import quotas
from ckptd.workers.throttle import ReadRate


def cached_share(path):
    output = subprocess.check_output(
        ["fincore", "--bytes", "--noheadings", "--output", "RES", path]
    )
    return int(output) / path.stat().st_size


@pytest.mark.skipif(not shutil.which("fincore"), reason="fincore is not installed")
@pytest.mark.parametrize("is_cold", [False, True])
def test_mirroring_leaves_the_page_cache_as_it_was(run, tmp_path, is_cold):
    path = save({"weight": torch.ones(64 << 20), "is_cold": is_cold}, tmp_path / "a.pt")
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_share(path) > 0.5:
            pytest.skip("this file system lives in memory")
        if not is_cold:
            file.read()
    report = run.client.wait(path := path.rename(run / "a.pt"))
    assert cached_share(run.daemon.store / "mirrors" / report.version / "files/a.pt") < 0.25
    assert (cached_share(path) < 0.5) == is_cold


def test_workers_share_one_read_rate(tmp_path, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))
    one, other = (ReadRate(tmp_path / "pace", 1000) for _ in range(2))
    one.reset()
    for pace in [one, other] * 5:
        pace.spend(1000)
    assert clock[0] == pytest.approx(1010, abs=0.25)


def test_a_save_is_read_at_the_rate_and_not_taken_to_hang(serve, runs):
    daemon = serve("--max-read-rate", "1MB", "--read-timeout", 0.8)
    started = time.monotonic()
    assert daemon.client.wait(save(torch.ones(1 << 19), runs / "a.pt")).status == "valid"
    assert time.monotonic() > started + 1.5  # a floor that a slow machine cannot break


def test_threads_follow_the_containers_quota(tmp_path):
    for group, limit in {
        "": "max 100000",
        "pod": "250000 100000",
        "pod/c": "800000 100000",
    }.items():
        (tmp_path / group).mkdir(exist_ok=True)
        (tmp_path / group / "cpu.max").write_text(limit)
    assert min(quotas(tmp_path, "pod/c")) == 3
