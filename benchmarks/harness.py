"""What the benchmarks share: test data, a daemon, and timing in turns with a baseline."""

import contextlib
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
import torch

import ckptd

CKPTD = [sys.executable, "-m", "ckptd"]
MIB = 1 << 20
LAYERS = int(os.environ.get("BENCH_MIB", 1024)) // 16


def bf16_state(layers=LAYERS):
    """16 MiB a layer."""
    return {f"layers.{i}.weight": torch.randn(2048, 4096).bfloat16() for i in range(layers)}


def save_as_cuda(state, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(state, path)
    return path


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="ckptd-bench-") as directory:
        yield Path(directory)


def files_of(path):
    return sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]


def evict(path):
    for file in files_of(path):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_memory():
    """A virtual machine hands free pages back, and whichever side next uses them would pay."""
    np.ones(2 * LAYERS * 16 * MIB, np.uint8)


def timed(work, before=lambda: None):
    """Gives a function that returns the seconds that the work took."""

    def measure():
        before()
        warm_memory()
        started = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - started
        del result  # freeing it is not a part of the work
        return seconds

    return measure


def cpu_timed(work, processes, before=lambda: None):
    """The same for the CPU time of `processes()`, with that of their children that have ended."""

    def used():
        return sum(sum(process.cpu_times()[:4]) for process in processes())

    def measure():
        before()
        warm_memory()
        started = used()
        work()
        return used() - started

    return measure


def in_turns(measures, rounds, warm_ups=1):
    """The median of each. The order changes, since a side may pay for the one before it."""
    times, chance = {measure: [] for measure in measures}, random.Random(0)
    for _ in range(warm_ups + rounds):
        for measure in chance.sample(measures, len(measures)):
            times[measure].append(measure())
    return [statistics.median(side[warm_ups:]) for side in times.values()]


class Row(NamedTuple):
    work: str
    seconds: float
    against: str
    baseline_seconds: float
    kind: str  # "faster", "its time" or "of its speed"
    must: float | None = None
    aim: float | None = None

    def as_speedup(self, figure):
        return 1 / figure if self.kind == "its time" else figure

    @property
    def speedup(self):
        return self.baseline_seconds / self.seconds

    def __str__(self):
        figure, must = self.as_speedup(self.speedup), self.must
        ratio = f"{figure:.2f} {'' if self.kind == 'of its speed' else 'times '}{self.kind}"
        verdict = (
            "" if must is None else "met" if self.speedup >= self.as_speedup(must) else "missed"
        )
        verdict = "aim met" if self.aim and self.speedup >= self.as_speedup(self.aim) else verdict
        goals = "" if must is None else f"{must:g}, aim {self.aim:g}: {verdict}"
        times = f"{self.seconds:.3f} s | {self.against} | {self.baseline_seconds:.3f} s"
        return f"| {self.work} | {times} | {ratio} | {goals} |"


HEADING = "| Work | Time | Against | Time | Ratio | Target |\n|---|---|---|---|---|---|"


class Daemon:
    """Watches `top/runs`."""

    def __init__(self, top, *flags, store="store", tls=False):
        (top / "runs").mkdir(parents=True, exist_ok=True)
        command = [*CKPTD, "serve", top / "runs", "--store", top / store, "--log-format", "json"]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", *map(str, flags)]
        cert, key = certificate(top) if tls else (None, None)
        command += ["--tls-cert", cert, "--tls-key", key] if tls else []
        started = time.perf_counter()
        self.process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        events = map(json.loads, self.process.stderr)
        listening = next(event for event in events if "grpc" in event)
        next(event for event in events if event.get("event") == "ready")
        self.ready_seconds = time.perf_counter() - started
        self.grpc, self.http = listening["grpc"], listening["http"]
        self.client = ckptd.Client(self.grpc, local=False, tls_ca=cert)
        threading.Thread(target=lambda: all(self.process.stderr), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        self.process.wait()

    def processes(self):
        return [self.process, *self.process.children()]

    def metric(self, name):
        return metric(self.http, f"ckptd_{name}")


def certificate(top):
    cert, key = top / "tls.crt", top / "tls.key"
    command = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=ckptd", "-newkey", "rsa:2048"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def metric(address, name):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    named = (line for line in lines if line.startswith((f"{name} ", f"{name}{{")))
    return sum(float(line.rpartition(" ")[2]) for line in named)


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def until(condition):
    while not condition():
        time.sleep(0.2)
