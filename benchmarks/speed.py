"""Each figure is a median, taken in turns with its baseline."""

import argparse
import functools
import gc
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import baselines
import peers
import plot
import psutil
import safetensors.torch
import saving
import torch
from harness import (
    CKPTD,
    HEADING,
    LAYERS,
    MIB,
    Daemon,
    Row,
    bf16_state,
    cpu_timed,
    evict,
    files_of,
    in_turns,
    save_as_cuda,
    scratch,
    timed,
)

import ckptd
from ckptd.client import earlier, transfer

USUAL = "`testzip` + `torch.load` + `isfinite`"

weights = functools.cache(bf16_state)


def stepped():
    """Every tensor differs from the last save's, or the two mirrors would be one file."""
    for tensor in weights().values():
        tensor[0, :8] = torch.randn(8)
    return weights()


def warm_cache(top):
    """Some kernels drop pages that have been idle for seconds, as a side's are between turns."""
    baselines.cat(f for f in files_of(top) if f.suffix in (".pt", ".safetensors", ".tensors"))


def check(path):
    assert ckptd.check(path).status == "valid"


def checking(title, path, rounds, goals=((), ()), before=lambda: None, usual=USUAL):
    files = files_of(path)
    works = [
        lambda: check(path),
        lambda: baselines.usual_script(files),
        lambda: baselines.cat(files),
    ]
    os.sync()
    ours, script, cat = in_turns([timed(work, before) for work in works], rounds)
    yield Row(f"`check`{title}", ours, usual, script, "faster", *goals[0])
    yield Row(f"`check`{title}", ours, "`cat`", cat, "its time", *goals[1])


def bench_check(top, rounds):
    path = save_as_cuda(weights(), top / "a.pt")
    yield from checking("", path, rounds, [(8, 15), (1.7, 1.3)])


def bench_variants(top, rounds):
    path = save_as_cuda(state := weights(), top / "a.pt")
    yield from checking(", cold cache", path, rounds, before=lambda: evict(path))
    safetensors.torch.save_file(state, path := top / "a.safetensors")
    yield from checking(", safetensors", path, rounds, usual="`load_file` + `isfinite`")
    (path := top / "sharded").mkdir()
    weight_map = {key: f"model-{n // 8 + 1:05}-of-00008.safetensors" for n, key in enumerate(state)}
    for file in set(weight_map.values()):
        safetensors.torch.save_file(
            {k: state[k] for k in state if weight_map[k] == file}, path / file
        )
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    yield from checking(", 8 shards", path, rounds, usual="`load_file` + `isfinite`")
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(21)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 2048)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    yield from checking(", fp32 with Adam", save_as_cuda(state, top / "a.pt"), rounds)


def bench_served(top, rounds):
    """From a save's rename into place to its report on a watch. Nothing tells the daemon."""
    (run := top / "runs/a").mkdir(parents=True)
    source, steps = save_as_cuda(weights(), top / "source.pt"), itertools.count()
    with Daemon(top, "--keep-last", 1) as daemon:
        reports = daemon.client.watch("runs/a")

        def settle():
            while len(os.listdir(top / "store/mirrors")) > 1 or os.listdir(top / "store/staging"):
                time.sleep(0.05)

        def prepare():
            for path in (*run.iterdir(), top / "copy.pt"):
                path.unlink(missing_ok=True)
            settle()
            os.sync()

        def save():
            save_as_cuda(stepped(), top / "new.pt")
            prepare()

        def served():
            (top / "new.pt").replace(run / f"step-{next(steps)}.pt")
            report = next(reports)
            assert "load" in report.checks and report.mirrored

        def copy():
            baselines.copy_and_sync(source, top / "copy.pt")

        def copy_and_hash():
            copy()
            baselines.hash_file(source)

        ours, theirs = in_turns([timed(served, save), timed(copy, prepare)], rounds)
        yield Row("from saved to served", ours, "`cp` and fsync", theirs, "its time", 1.3, 1.05)
        measures = [
            cpu_timed(lambda: (served(), settle()), daemon.processes, save),
            cpu_timed(copy_and_hash, lambda: [psutil.Process()], prepare),
        ]
        ours, theirs = in_turns(measures, rounds, warm_ups=0)
    yield Row("CPU time for one save", ours, "`cp`, fsync and BLAKE3", theirs, "its time", 1, 0.7)


def bench_fetch(top, rounds):
    source, got = save_as_cuda(weights(), top / "runs/a.pt"), top / "got.pt"

    def clear():
        got.unlink(missing_ok=True)
        os.sync()
        warm_cache(top)

    with Daemon(top) as daemon, baselines.Servers(source) as servers:
        name = daemon.client.wait(source).name
        works = [
            lambda: daemon.client.fetch(name, got, progress=False),
            lambda: servers.by_socket(got),
            lambda: servers.by_protobuf(got),
        ]
        ours, raw, protobuf = in_turns([timed(work, clear) for work in works], rounds)
    work = "`fetch --no-local`"
    yield Row(work, ours, "`sendfile` to a socket client", raw, "of its speed", 0.9, 0.95)
    yield Row(work, ours, "a plain protobuf stream", protobuf, "of its speed", 1, 1.5)


def touched(load):
    def work():
        state = load()
        assert len(state) == len(weights())
        return state, [tensor.view(torch.int64).sum() for tensor in state.values()]

    return work


def bench_load(top, rounds):
    source, got = save_as_cuda(weights(), top / "runs/a.pt"), top / "got.pt"
    (others := top / "others").mkdir()
    twin, own = peers.save(weights(), others)
    os.link(source, served := others / source.name)

    def clear():
        got.unlink(missing_ok=True)
        warm_cache(top)

    def medians(*loads):
        os.sync()
        return in_turns([timed(touched(load), clear) for load in loads], rounds)

    def download_and_load():
        servers.by_http(got)
        return torch.load(got, map_location="cpu")

    def bare_tls():
        data = torch.from_numpy(servers.by_tls(transfer.streams(holders=1)))
        return dict(enumerate(data[: LAYERS * 16 * MIB].chunk(LAYERS)))

    with (
        Daemon(top) as daemon,
        Daemon(top, store="tls-store", tls=True) as locked,
        ckptd.Client(daemon.grpc) as local,
        baselines.Servers(served, (top / "tls.crt", top / "tls.key")) as servers,
    ):
        name = daemon.client.wait(source).name
        locked.client.wait(source)
        ours, with_tls, bare, tensorizer, stock = medians(
            lambda: daemon.client.load(name),
            lambda: locked.client.load(name),
            bare_tls,
            lambda: peers.by_tensorizer(servers.url(own.name)),
            download_and_load,
        )
        yield Row(
            "`load`, network, TLS", with_tls, "a bare TLS stream", bare, "its time", 1.15, 1.05
        )
        yield Row("`load`, network", ours, "tensorizer over HTTP", tensorizer, "faster", 2.5, 3)
        yield Row("`load`, network", ours, "HTTP, then `torch.load`", stock, "faster", 1, 2)
        loaders = peers.on_this_host(twin, own)
        ours, mapped, *theirs = medians(
            lambda: local.load(name), lambda: safetensors.torch.load_file(twin), *loaders.values()
        )
    for seconds, loader in sorted(zip(theirs, loaders, strict=True)):
        goals = (2, 3) if seconds == min(theirs) else ()
        yield Row("`load`, same host", ours, loader, seconds, "faster", *goals)
    yield Row("`load`, same host", ours, "`load_file`", mapped, "its time")


def bench_delta(top, rounds):
    """A save moves 1% of the elements, and followers that hold the one before all ask at once.

    Each makes the calls of a fetch and checks every chunk, but writes none.
    """
    state, steps = {key: tensor.clone() for key, tensor in weights().items()}, itertools.count()
    held = top / "held.pt"

    def publish():
        path = save_as_cuda(state, top / f"runs/a/step-{next(steps)}.pt")
        assert daemon.client.wait(path).mirrored
        path.unlink()

    def step():
        daemon.client.fetch("runs/a", held, progress=False)
        for tensor in state.values():
            words = tensor.view(torch.int16).view(-1)
            words[torch.randint(len(words), (len(words) // 100,))] ^= 1
        publish()
        manifest = daemon.client._with_version("runs/a", lambda v: v.manifest, chunks=True)
        bases.clear()
        bases.update(earlier.match(manifest, [str(held)]))
        os.sync()

    def follow(_):
        def update(version):
            transfer.from_network(version, version.manifest.chunks, lambda *_: None, bases)

        with ckptd.Client(daemon.grpc, local=False) as client:
            client._with_version("runs/a", update, chunks=True)

    def serving(followers):
        def work():
            before = daemon.metric("served_bytes_total")
            with ThreadPoolExecutor(followers) as pool:
                list(pool.map(follow, range(followers)))
            assert daemon.metric("served_bytes_total") - before < followers * LAYERS * MIB

        return cpu_timed(work, lambda: [daemon.process], step)

    with Daemon(top, "--keep-last", 2) as daemon:
        bases = {}
        publish()
        many, one = in_turns([serving(20), serving(1)], min(rounds, 3), warm_ups=0)
    work = "the daemon's CPU time, a delta to 20 followers"
    yield Row(work, many, "one follower", one, "its time", 3, 1.5)


def bench_small(top, rounds):
    path = save_as_cuda(
        {f"experts.{n}.weight": torch.randn(16) for n in range(100_000)}, top / "a.pt"
    )
    works = [lambda: check(path), lambda: torch.load(path, "cpu")]
    ours, theirs = in_turns([timed(work, gc.collect) for work in works], min(rounds, 3), 0)
    yield Row("`check`, 100,000 tensors", ours, "`torch.load`", theirs, "faster", 4, 8)
    path = save_as_cuda({"weight": torch.randn(64, 64)}, top / "small.pt")
    commands = [*CKPTD, "check", path], [sys.executable, "-c", "import torch"]
    runs = [timed(lambda c=c: subprocess.run(c, check=True, capture_output=True)) for c in commands]
    ours, theirs = in_turns(runs, rounds)
    yield Row("`ckptd check`, small file", ours, "`import torch`", theirs, "faster", 4, 8)


def bench_training(top, rounds):
    """Seconds for a fixed number of steps, with a save of 1 GiB about every 10 s."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-9), torch.randn(256, 1024)
    saves = itertools.count(1)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    train(10)
    steps = round(10 / timed(lambda: train(60))() * 60)

    def loop(run):
        save_as_cuda(stepped(), run / f"step-{next(saves)}.pt")
        train(steps)

    def clear():
        """Only after its verdict, so that no save is spared its check."""
        for path in top.glob("runs/a/*.pt"):
            daemon.client.wait(path)
        for path in (*top.glob("runs/a/*.pt"), *top.glob("unwatched/*.pt")):
            path.unlink()
        os.sync()

    def watched():
        before = daemon.metric("checkpoints_total")
        seconds = timed(lambda: loop(top / "runs/a"), clear)()
        if daemon.metric("checkpoints_total") == before:
            print("A check outlasted its round, so the next row is too good.", file=sys.stderr)
        return seconds

    with Daemon(top, "--keep-last", 1) as daemon:
        daemon.client.wait(save_as_cuda(weights(), top / "runs/a/step-0.pt"))
        alone = timed(lambda: loop(top / "unwatched"), clear)
        ours, theirs = in_turns([watched, alone], rounds, warm_ups=0)
    yield Row("training, daemon beside it", ours, "the loop alone", theirs, "its time", 1.04, 1.01)


def bench_save(top, rounds):
    yield from saving.calls(top, rounds)


def bench_save_loop(top, rounds):
    yield from saving.loops(top, rounds)


def main():
    benches = {n.removeprefix("bench_"): f for n, f in globals().items() if n.startswith("bench_")}
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in benches if name != "variants"]
    parser.add_argument("only", nargs="*", default=usual, help=", ".join(benches))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="write an SVG file")
    options, rows = parser.parse_args(), []
    if unknown := set(options.only) - set(benches):
        parser.error(f"there is no part '{min(unknown)}': choose from {', '.join(benches)}")
    torch.manual_seed(0)
    print(HEADING)
    for name in options.only:
        with scratch() as top:
            for row in benches[name](top, options.rounds):
                print(row, flush=True)
                rows.append(row)
    if options.plot:
        options.plot.write_text(plot.draw([row for row in rows if row.must]))


if __name__ == "__main__":
    main()
