"""How many cores this process may use."""

import contextlib
import functools
import math
import os
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


@functools.cache
def usable_cores() -> int:
    """Count the cores that this process's affinity and its container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *quotas(CGROUPS, own_cgroup())]))


def own_cgroup(hierarchy: str = "0:") -> str:
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text()
        return lines.partition(f"{hierarchy}:/")[2].partition("\n")[0]
    return ""


def quotas(top: Path, own: str) -> list[int]:
    """Return the CPU quotas, in cores, of a cgroup, of each above it, and of version 1."""
    sources = [[top / group / "cpu.max"] for group in (Path(own), *Path(own).parents)]
    sources.append([top / "cpu/cpu.cfs_quota_us", top / "cpu/cpu.cfs_period_us"])
    found = []
    for files in sources:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                found.append(math.ceil(quota / period))
    return found
