"""Each figure is a median, taken in turns with its baseline, on a warm page cache."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import ckptd


def save_as_cuda(state, path):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(state, path)


def usual_script(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    state = torch.load(path, map_location="cpu")
    assert all(torch.isfinite(tensor).all() for tensor in state.values())


def check(path):
    assert ckptd.check(path).status == "valid"


def copy_and_sync(source, target):
    shutil.copyfile(source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(title, ours, against, baseline, rounds):
    """`ours` and `baseline` each return the seconds that they took. The first round warms up."""
    times = [(ours(), baseline()) for _ in range(rounds + 1)][1:]
    mine, theirs = (statistics.median(side) for side in zip(*times, strict=True))
    ratio = (
        f"{theirs / mine:.1f} times faster"
        if mine < theirs
        else f"{mine / theirs:.1f} times its time"
    )
    print(f"| {title} | {mine:.3f} s | {against} | {theirs:.3f} s | {ratio} |", flush=True)
    return theirs / mine


@contextmanager
def daemon(top):
    command = [sys.executable, "-m", "ckptd", "serve", top / "runs", "--store", top / "store"]
    command += [
        "--grpc",
        "127.0.0.1:0",
        "--http",
        "127.0.0.1:0",
        "--keep-last",
        "1",
        "--log-format",
        "json",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            events = map(json.loads, process.stderr)
            address = next(event["grpc"] for event in events if "grpc" in event)
            next(event for event in events if event.get("event") == "ready")
            with ckptd.Client(address) as client:
                yield client
        finally:
            process.terminate()


def with_daemon(top, title, state, rounds):
    """Times a save from its close to its report on a watch. Nothing tells the daemon to look."""
    (run := top / "runs/a").mkdir(parents=True, exist_ok=True)
    save_as_cuda(state, top / "source.pt")
    with daemon(top) as client:
        reports, steps = client.watch("runs/a"), iter(range(1000))

        def close_to_served():
            save_as_cuda(state, path := top / f"step-{next(steps)}.pt")
            os.sync()
            started = time.perf_counter()
            path.replace(run / path.name)
            assert next(reports).name.endswith(path.name)
            seconds = time.perf_counter() - started
            (run / path.name).unlink()
            return seconds

        def baseline():
            (top / "copy.pt").unlink(missing_ok=True)
            os.sync()
            return timed(lambda: copy_and_sync(top / "source.pt", top / "copy.pt"))

        compare(title, close_to_served, "copy and fsync", baseline, rounds)
    shutil.rmtree(top / "store")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    state = {f"layers.{i}.weight": torch.randn(2048, 4096).bfloat16() for i in range(64)}
    print("| Work | Time | Against | Time | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="ckptd-bench-") as scratch:
        top = Path(scratch)
        save_as_cuda(state, path := top / "bf16.pt")
        os.sync()
        speedup = compare(
            "`ckptd.check`, 1 GiB of bf16",
            lambda: timed(lambda: check(path)),
            "`testzip` + `torch.load` + `isfinite`",
            lambda: timed(lambda: usual_script(path)),
            rounds,
        )
        path.unlink()
        with_daemon(top, "from saved to served, 1 GiB of bf16", state, rounds)
        with_daemon(top, "from saved to served, 256 KiB", {"w": torch.randn(256, 256)}, rounds)
    if speedup < 5:
        sys.exit("ckptd.check missed its target of 5 times faster.")


if __name__ == "__main__":
    main()
