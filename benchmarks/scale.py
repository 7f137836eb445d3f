"""How time and memory grow with bytes, tensors, checkpoints, saves and nodes."""

import argparse
import contextlib
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import baselines
import large_saves
import psutil
import torch
from harness import (
    CKPTD,
    MIB,
    Daemon,
    bf16_state,
    cpu_timed,
    evict,
    in_turns,
    metric,
    peak_mib,
    save_as_cuda,
    scratch,
    timed,
    until,
)

import ckptd

LOAD = """
import sys, ckptd, torch
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
before = peak()
state = ckptd.Client(sys.argv[1], local=sys.argv[2] == "local").load("runs", select="model")
print(peak() - before)
"""


# Prints the CPU time of a statement and the peak of memory, less that of the imports if asked.
COST = """
import pickle, sys, time, {imports}
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
before, started = peak(), time.process_time()
{statement}
print(time.process_time() - started, peak(), peak() - before)
"""


EACH_SLICE = """
for shard in pathlib.Path(sys.argv[1]).glob("*.distcp"):
    size = len(data := shard.read_bytes()) // 30
    for at in range(0, len(data), size):
        torch.load(io.BytesIO(data[at : at + size]))
"""


def cost(imports, statement, *arguments):
    script = COST.format(imports=imports, statement=statement)
    output = subprocess.check_output([sys.executable, "-c", script, *arguments])
    return [float(word) for word in output.split()]


def cpu_seconds(*command):
    """Of a command and all its children."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def tiny(step):
    return {"weight": torch.full((64,), float(step))}


def bench_bytes(top):
    for gib in (1, 10):
        yield measure_bytes(top / "case", gib)
        shutil.rmtree(top / "case")


def measure_bytes(top, gib):
    """With baselines, since a disk is often slower over 10 GiB than in a burst of one."""
    layer, copy = torch.randn(2048, 4096).bfloat16(), top / "copy"
    source = save_as_cuda({f"layers.{n}": layer.clone() for n in range(64 * gib)}, top / "new.pt")

    def clear():
        copy.unlink(missing_ok=True)
        os.sync()

    (check,) = in_turns([timed(lambda: ckptd.check(source), clear)], 3)
    copied = timed(lambda: baselines.copy_and_sync(source, copy))()
    with Daemon(top) as daemon:
        watched = top / "runs/a.pt"
        served = timed(lambda: daemon.client.wait(source.rename(watched)), clear)()
        evict(watched)
        cold = timed(lambda: shutil.copyfile(watched, copy))()
        watched.unlink()
        fetch = timed(lambda: daemon.client.fetch("runs", copy, progress=False), clear)()
        worker = next(w for w in daemon.process.children() if "jobs" in " ".join(w.cmdline()))
        return (
            f"{gib} GiB: check {check:.2f} s; served {served:.1f} s, cp and fsync {copied:.1f} s; "
            f"first fetch {fetch:.1f} s, cold cp {cold:.1f} s; "
            f"peak {peak_mib(daemon.process.pid)} MiB in the daemon, "
            f"{peak_mib(worker.pid)} in its worker"
        )


def bench_tensors(top):
    for count in (100_000, 1_000_000):
        path = save_as_cuda({f"experts.{n}": torch.ones(16) for n in range(count)}, top / "a.pt")
        yield f"{count:,} tensors: check {timed(lambda path=path: ckptd.check(path))():.1f} s"


def bench_slices(top):
    save = large_saves.write(top / "step-1", 4096, 855, with_shards=False)
    ours, _, ours_mib = cost("ckptd.verify.offline", "ckptd.check(sys.argv[1])", save)
    stock, _, stock_mib = cost(
        "torch.distributed.checkpoint",
        "held = pickle.load(open(sys.argv[1], 'rb'))",
        save / ".metadata",
    )
    yield (
        f"a .metadata of 3.5 million slices: check {ours:.1f} s of CPU time and {ours_mib:,.0f} "
        f"MiB; pickle.load {stock:.1f} s and {stock_mib:,.0f} MiB; that is {ours / stock:.2f} of "
        f"its time and {ours_mib / stock_mib:.2f} of its memory"
    )


def bench_ranks(top):
    for ranks in (1024, 4096):
        run = top / str(ranks)
        first, _ = (large_saves.write(run / f"step-{n}", ranks, 30, seed=n) for n in (1, 2))
        statement = "assert ckptd.check(sys.argv[1]).status == 'valid'"
        seconds, mib, _ = cost("ckptd", statement, first)
        stock, _, _ = cost("io, pathlib, torch", EACH_SLICE, first)
        both = cpu_seconds(*CKPTD, "check", run)
        loaded = cpu_seconds(*CKPTD, "check", "--load", first)
        yield (
            f"DCP, {ranks:,} ranks and 30 tensors: check {seconds:.1f} s of CPU time and {mib:.0f} "
            f"MiB, {seconds / stock:.2f} of the time of torch.load on each slice; two saves, "
            f"compared, {both:.1f} s; one with the load test {loaded:.1f} s"
        )


def bench_large_job(top, sizes=(512, 2048)):
    """What a daemon spends on each step, by the number of slices."""
    for ranks in sizes:
        with Daemon(top / "case") as daemon:
            for line in measure_large_job(top / "case", daemon, ranks):
                yield f"{500 * ranks:,} slices, {line}"
        shutil.rmtree(top / "case")


def measure_large_job(top, daemon, ranks):
    def judge(step):
        new = large_saves.write(top / "new", ranks, 500, seed=step)
        report = daemon.client.wait(new.rename(top / f"runs/step-{step}"))
        assert report.status == "valid" and "load" in report.checks

    for name, work in {
        "first save": lambda: judge(1),
        "second save": lambda: judge(2),
        "its page": lambda: urlopen(f"http://{daemon.http}/save?name=runs/step-2").read(),
        "fetch --select": lambda: daemon.client.fetch(
            "runs", top / "one.pt", select="model.layers.3.weight", progress=False
        ),
    }.items():
        for process in daemon.processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets its peak
        seconds = cpu_timed(work, daemon.processes)()
        own, *workers = (peak_mib(process.pid) for process in daemon.processes())
        yield f"{name}: {seconds:.1f} s of CPU time; {own:,} MiB, and {max(workers):,} in a worker"


def bench_node_local(top):
    if not shutil.which("etcd"):
        yield "etcd is not installed"
        return
    for ranks in (64, 512):
        with etcd(top / "case") as address, contextlib.ExitStack() as stack:
            flags = "--etcd", address, "--node-local"
            pair = [stack.enter_context(Daemon(top / "case" / name, *flags)) for name in "ab"]
            until(lambda pair=pair: len(pair[0].client.nodes()) == 2)
            for step in (1, 2):
                yield measure_node_local(top / "case", pair, ranks, step)
        shutil.rmtree(top / "case")


def measure_node_local(top, pair, ranks, step):
    """The first node has the first half of the ranks, and the metadata."""

    def total(name):
        return sum(daemon.metric(name) for daemon in pair)

    def judge():
        for node in "ab":
            (top / node / "new").rename(top / node / f"runs/step-{step}")
        until(lambda: total('checkpoints_total{run="runs",status="valid"}') == step)

    first = large_saves.write(top / "a/new", ranks, 30, seed=step)
    alone, _, _ = cost("ckptd.verify.offline", "ckptd.check(sys.argv[1])", first)
    (top / "b/new").mkdir()
    for name in (f"__{rank}_0.distcp" for rank in range(ranks // 2, ranks)):
        (first / name).rename(top / "b/new" / name)
    before = total("grpc_requests_total")
    seconds = cpu_timed(judge, lambda: [p for daemon in pair for p in daemon.processes()])()
    return (
        f"node-local DCP, {ranks} ranks and 30 tensors on two nodes, save {step}: "
        f"{(total('grpc_requests_total') - before) / 2:.1f} calls for each node; {seconds:.1f} s "
        f"of CPU time in all, and {alone:.1f} s for a check on one disk"
    )


def bench_other_files(top):
    for folder in range(200):
        (top / f"full/samples/{folder}").mkdir(parents=True)
        for number in range(1000):
            (top / f"full/samples/{folder}/{number}.png").write_bytes(b"\x89PNG")
    (top / "empty").mkdir()
    started = time.process_time()
    for folder, _, files in os.walk(top / "full"):
        for name in files:
            os.stat(os.path.join(folder, name))
    walk = time.process_time() - started
    empty, full = (cpu_seconds(*CKPTD, "run", top / d, "--", "true") for d in ("empty", "full"))
    yield (
        f"ckptd run beside 200,000 files: {full:.1f} s of CPU time, and {empty:.1f} s beside none; "
        f"the difference is {(full - empty) / walk:.1f} walks with a stat of each file"
    )


def bench_load(top):
    path = save_as_cuda({"model": bf16_state(), "optimizer": bf16_state(16)}, top / "runs/a.pt")
    with Daemon(top) as daemon:
        daemon.client.wait(path)
        for way in ("network", "local"):
            peak = int(subprocess.check_output([sys.executable, "-c", LOAD, daemon.grpc, way]))
            yield f"load of 1,024 MiB, {way}: peak {peak:,} MiB above an interpreter with torch"


def bench_checkpoints(top):
    with Daemon(top, "--settle", 0.1) as daemon:
        for step in range(10):
            for run in range(1000):
                save_as_cuda(tiny(1000 * step + run), top / f"runs/{run}/step-{step}.pt")
            until(lambda step=step: daemon.metric("checkpoints_total") == 1000 * (step + 1))
    with Daemon(top) as daemon:
        time.sleep(5)
        used = sum(daemon.process.cpu_times()[:2])
        time.sleep(40)
        share = (sum(daemon.process.cpu_times()[:2]) - used) / 40
        assert len(daemon.client.ls()) == 10_000 and not daemon.metric(
            "check_duration_seconds_count"
        )
        yield (
            f"10,000 checkpoints in 1,000 runs: ready in {daemon.ready_seconds:.1f} s with none "
            f"read again, idle at {share:.1%} of a core, {peak_mib(daemon.process.pid)} MiB"
        )


def bench_saves(top):
    with Daemon(top) as daemon:
        for step in range(1, 5001):
            daemon.client.wait(save_as_cuda(tiny(step), top / f"runs/a/step-{step}.pt"))
            (top / f"runs/a/step-{step - 2}.pt").unlink(missing_ok=True)
            if step in (500, 5000):
                everyone = [daemon.process, *daemon.process.children()]
                sizes = " + ".join(str(p.memory_info().rss // MIB) for p in everyone)
                files = sum(process.num_fds() for process in everyone)
                yield f"after {step:,} saves: {sizes} MiB in daemon and workers, {files} open files"


@contextlib.contextmanager
def etcd(top):
    """Yields the address of a new server."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        address, peer = (f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    command = ["etcd", "--data-dir", top / "etcd", "--listen-peer-urls", f"http://{peer}"]
    command += [f"--{kind}-client-urls=http://{address}" for kind in ("listen", "advertise")]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield address
        finally:
            server.kill()


def bench_etcd(top):
    if not shutil.which("etcd"):
        yield "etcd is not installed"
        return

    def counts():
        names = "debugging_mvcc_events_total", "network_client_grpc_sent_bytes_total"
        time.sleep(1)
        return [metric(address, f"etcd_{name}") for name in names]

    with etcd(top) as address, contextlib.ExitStack() as stack:
        flags = "--etcd", address, "--replicas", 2
        daemons = [stack.enter_context(Daemon(top / name, *flags)) for name in "abc"]
        until(lambda: len(daemons[0].client.nodes()) == 3)
        for step in range(30):
            if step == 10:
                before = counts()
            daemons[0].client.wait(save_as_cuda(tiny(step), top / f"a/runs/a/step-{step}.pt"))
            (top / f"a/runs/a/step-{step - 2}.pt").unlink(missing_ok=True)
            until(lambda: not daemons[0].metric("under_replicated"))
        events, size = ((after - was) / 20 / 3 for after, was in zip(counts(), before, strict=True))
        yield f"etcd: a save with 2 replicas sends a node {events:.0f} events, {size:,.0f} bytes"


def main():
    benches = {n.removeprefix("bench_"): f for n, f in globals().items() if n.startswith("bench_")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=list(benches), help=", ".join(benches))
    for name in parser.parse_args().only:
        with scratch() as top:
            for line in benches[name](top):
                print(line, flush=True)


if __name__ == "__main__":
    main()
