"""How much memory this process may still take."""

import contextlib
from pathlib import Path

import psutil

from ckptd.system.cores import CGROUPS, own_cgroup


def memory_bytes() -> tuple[int, int]:
    """Return the total and the free memory, of the host or of the tightest cgroup."""
    host = psutil.virtual_memory()
    found = [(host.total, host.available), *memory_limits(CGROUPS, own_cgroup())]
    found += memory_limits(CGROUPS / "memory", own_cgroup(":memory"))
    return min(total for total, _ in found), min(free for _, free in found)


def memory_limits(top: Path, own: str) -> list[tuple[int, int]]:
    """Return the limit and the room of a cgroup, and of each above it. Cached files are room."""
    found = []
    for group in (top / each for each in (Path(own), *Path(own).parents)):
        for files in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):  # version 2, and 1
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((group / f"memory.{name}").read_text()) for name in files)
                figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                keys = (f"{state}active_file" for state in ("", "in"))
                cached = sum(
                    int(figures.get(f"total_{key}") or figures.get(key, "0")) for key in keys
                )
                found.append((limit, limit - used + cached))
    return found
