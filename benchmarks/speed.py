"""Each figure is a median, taken in turns with its baseline."""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import baselines
import plot
import safetensors.torch
import torch
from harness import (
    CKPTD,
    HEADING,
    Daemon,
    Row,
    bf16_state,
    evict,
    files_of,
    in_turns,
    save_as_cuda,
    scratch,
    timed,
)

import ckptd

USUAL = "`testzip` + `torch.load` + `isfinite`"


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
    path = save_as_cuda(bf16_state(), top / "a.pt")
    yield from checking("", path, rounds, [(8, 15), (2.5, 1.3)])


def bench_variants(top, rounds):
    path = save_as_cuda(state := bf16_state(), top / "a.pt")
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
    source, steps = save_as_cuda(bf16_state(), top / "source.pt"), itertools.count()
    with Daemon(top, "--keep-last", 1) as daemon:
        reports = daemon.client.watch("runs/a")

        def prepare():
            for path in (*run.iterdir(), top / "copy.pt"):
                path.unlink(missing_ok=True)
            while len(os.listdir(top / "store/mirrors")) > 1 or os.listdir(top / "store/staging"):
                time.sleep(0.05)
            os.sync()

        def save():
            shutil.copyfile(source, top / "new.pt")
            prepare()

        def served():
            (top / "new.pt").replace(run / f"step-{next(steps)}.pt")
            report = next(reports)
            assert "load" in report.checks and report.mirrored

        copy = timed(lambda: baselines.copy_and_sync(source, top / "copy.pt"), prepare)
        ours, theirs = in_turns([timed(served, save), copy], rounds)
    yield Row("from saved to served", ours, "`cp` and fsync", theirs, "its time", 1.3, 1.05)


def touch(state):
    assert all(tensor.view(torch.int64).sum() is not None for tensor in state.values())
    return state


def bench_serving(top, rounds):
    source, got = save_as_cuda(state := bf16_state(), top / "runs/a.pt"), top / "got.pt"
    safetensors.torch.save_file(state, twin := top / "a.safetensors")
    del state

    def clear():
        got.unlink(missing_ok=True)
        os.sync()

    def download_and_load():
        servers.by_http(got)
        return torch.load(got, map_location="cpu")

    with Daemon(top) as daemon, baselines.Servers(source) as servers:
        name, local = daemon.client.wait(source).name, ckptd.Client(daemon.grpc)
        works = [lambda: daemon.client.fetch(name, got, progress=False)]
        for way, sync in itertools.product((servers.by_socket, servers.by_protobuf), (False, True)):
            works.append(lambda way=way, sync=sync: way(got, sync=sync))
        ours, *theirs = in_turns([timed(work, clear) for work in works], rounds)
        for seconds, (against, kind, *goals) in zip(
            theirs,
            [
                ("`sendfile` to a socket client", "of its speed", 0.6, 0.9),
                ("the same, with fsync", "of its speed"),
                ("a plain protobuf stream", "of its speed", 1, 1.5),
                ("the same, with fsync", "of its speed"),
            ],
            strict=True,
        ):
            yield Row("`fetch --no-local`", ours, against, seconds, kind, *goals)

        works = [lambda: daemon.client.load(name), download_and_load]
        ours, theirs = in_turns([timed(work, clear) for work in works], rounds)
        yield Row("`load`, network", ours, "HTTP, then `torch.load`", theirs, "faster", 1, 2)
        works = [lambda: touch(local.load(name)), lambda: touch(safetensors.torch.load_file(twin))]
        ours, theirs = in_turns([timed(work, clear) for work in works], rounds)
        yield Row("`load`, same host", ours, "`load_file`", theirs, "its time", 2.5, 1.3)


def bench_small(top, rounds):
    path = save_as_cuda(
        {f"experts.{n}.weight": torch.randn(16) for n in range(100_000)}, top / "a.pt"
    )
    ours, theirs = in_turns(
        [timed(lambda: check(path)), timed(lambda: torch.load(path, "cpu"))], rounds
    )
    yield Row("`check`, 100,000 tensors", ours, "`torch.load`", theirs, "faster", 1.5, 4)
    path = save_as_cuda({"weight": torch.randn(64, 64)}, top / "small.pt")
    commands = [*CKPTD, "check", path], [sys.executable, "-c", "import torch"]
    runs = [timed(lambda c=c: subprocess.run(c, check=True, capture_output=True)) for c in commands]
    ours, theirs = in_turns(runs, 2 * rounds)
    yield Row("`ckptd check`, small file", ours, "`import torch`", theirs, "faster", 4, 8)


def bench_training(top, rounds):
    """Seconds for a fixed number of steps, with a save of 1 GiB about every 10 s."""
    state, model = (
        bf16_state(),
        torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))),
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-9), torch.randn(256, 1024)
    saves = itertools.count()

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    train(10)
    steps = round(10 / timed(lambda: train(20))() * 20)

    def loop(run):
        for _ in range(2):
            state["layers.0.weight"][0, 0] = (n := next(saves))
            save_as_cuda(state, run / f"step-{n}.pt")
            train(steps)
            (run / f"step-{n}.pt").unlink()

    with Daemon(top, "--keep-last", 1) as daemon:
        works = [lambda: loop(top / "runs/a"), lambda: loop(top / "unwatched")]
        ours, theirs = in_turns([timed(work, os.sync) for work in works], rounds)
        assert daemon.metric("checkpoints_total") == 2 * (rounds + 1)
    yield Row("training, daemon beside it", ours, "the loop alone", theirs, "its time", 1.05, 1.01)


def main():
    benches = {n.removeprefix("bench_"): f for n, f in globals().items() if n.startswith("bench_")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=list(benches), help=", ".join(benches))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="write an SVG file")
    options, rows = parser.parse_args(), []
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
