"""What a real etcd sends for one save, as the members grow. It counts, so load does not matter.

PYTHONPATH=tests/support python benchmarks/etcd_traffic.py
"""

import argparse
import asyncio
import contextlib
import resource
import shutil
import time
from functools import partial

import members
import torch
from daemons import Daemon, until
from harness import scratch
from services import Etcd

from ckptd.cluster import etcd as client
from ckptd.cluster import etcd_member


async def without_workers(top, etcd, count, mode):
    # One event loop does the work of them all, so it must not take its own delays for etcd's.
    client._CALL_SECONDS, client._PROGRESS_SECONDS, client._SILENCE_SECONDS = 120, 120, 360
    etcd_member.LEASE_SECONDS = 600
    options = [{"is_node_local": True}] * count
    save = partial(members.save_in_shares, spread_seconds=1.1)  # so that all must confirm
    if mode == "--pull":
        options, save = [{}] + [{"pull": ["runs/a"]}] * (count - 1), members.save_and_pull
    async with members.joined(top, etcd.address, options) as everyone:
        return await members.cost_of(etcd.address, everyone, save)


def with_daemons(top, etcd, count, mode):
    def start(number):
        is_puller = mode == "--pull" and number
        flags = ["--pull", "runs/a"] if is_puller else ["--node-local"] * (mode != "--pull")
        flags += [*etcd.flags, "--keep-last", 1, "--grace", 0.5, "--scan-interval", 10]
        (top / f"{number}/runs").mkdir(parents=True)
        daemon = Daemon(top / str(number), *flags, watch=[] if is_puller else None)
        stack.callback(daemon.kill)
        return daemon

    def save(step):
        writers = daemons[:1] if mode == "--pull" else daemons
        for rank, daemon in enumerate(writers):
            state = {"weight": torch.rand(64), "step": step, "world_size": len(writers)}
            (directory := daemon.runs / f"a/step-{step}").mkdir(parents=True)
            torch.save(state, directory / f"rank_{rank}.pt")
        report = daemons[0].run("a").becomes(f"step-{step}", "valid")
        for daemon in writers:
            shutil.rmtree(daemon.runs / f"a/step-{step - 1}", ignore_errors=True)
        if mode == "--pull":
            until(lambda: all((d.store / "mirrors" / report.version).exists() for d in daemons))
        time.sleep(10)  # a mirror that a peer has read stays for a few seconds
        return members.traffic(etcd.address)

    with contextlib.ExitStack() as stack:
        daemons = list(map(start, range(count)))
        return [after - was for was, after in zip(save(1), save(2), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--daemons", nargs="*", type=int, default=[3, 12])
    parser.add_argument("--members", nargs="*", type=int, default=[3, 12, 200])
    parser.add_argument("--modes", nargs="*", default=["node-local", "pull"])
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ways = [("daemons", count, with_daemons) for count in arguments.daemons]
    ways += [
        ("without workers", count, lambda *given: asyncio.run(without_workers(*given)))
        for count in arguments.members
    ]
    print(
        "| Mode | Members | Events | For each member | kB for each member |\n|---|---|---|---|---|"
    )
    for mode in (f"--{name}" for name in arguments.modes):
        for kind, count, measure in ways:
            with scratch() as top, Etcd(top / "etcd") as etcd:
                events, size = measure(top, etcd, count, mode)
            figures = f"{events:,.0f} | {events / count:.1f} | {size / count / 1000:.1f}"
            print(f"| `{mode}` | {count} {kind} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
