"""Past the 4 GiB limit of a plain zip. Needs 20 GiB of disk and 5 GiB of memory."""

import os
import shutil

import psutil
import pytest
import torch
from saves import save

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]


def test_a_file_over_4_gib_is_mirrored_and_fetched_in_constant_memory(serve, runs, tmp_path):
    def state():
        big = torch.arange(1 << 20, dtype=torch.int32).repeat(1100)
        return {"before": torch.ones(3), "big": big, "after": torch.arange(5.0)}

    try:
        daemon = serve(fresh=True)
        report = daemon.client.wait(save(state(), runs / "a/big.pt", device="cuda:0"))
        assert report.status == "valid" and report.bytes > 1 << 32 and "load" in report.checks
        fetched = daemon.client.fetch("runs/a", tmp_path / "got.pt")

        with open(f"/proc/{daemon.process.pid}/status") as status:
            peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        workers = [
            child.memory_info().rss >> 20 for child in psutil.Process(daemon.process.pid).children()
        ]
        print(f"daemon peak: {peak_kib >> 10} MiB; workers now: {workers} MiB")
        assert peak_kib * 1024 < 300e6

        with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
            loaded = torch.load(fetched, mmap=True)
        assert all(torch.equal(loaded[key], value) for key, value in state().items())

        os.truncate(runs / "a/big.pt", report.bytes - 98)
        assert daemon.client.wait(runs / "a/big.pt").findings[0].code == "truncated"
        daemon.stop()
    finally:
        for name in ("runs", "store"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
        (tmp_path / "got.pt").unlink(missing_ok=True)
