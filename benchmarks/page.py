"""The status page with 1,000 runs and 10,000 saves: each view's time, and its cost to a verdict.

One run is really judged, and its verdicts are written into the store under the others' names.
"""

import asyncio
import contextlib
import os
import shutil
import statistics
import time
from dataclasses import replace
from unittest import mock

import aiohttp
import safetensors.torch
import torch
from harness import Daemon, scratch

from ckptd.store.disk import Disk
from ckptd.store.history_table import HistoryTable, StoredRow
from ckptd.types.history import Figures, HistoryRow, Layer
from ckptd.types.stamp import Stamp

RUNS, SAVES_A_RUN, LONG_RUN, LAYERS, TENSORS = 1000, 10, 1000, 128, 20_000
POLL_SECONDS = 0.7  # as in page.js
VERDICTS = 20
VIEWS = {
    "overview": "",
    "its last page": "?page=999",
    "a filter": "?q=run99",
    f"a run of {LONG_RUN:,} saves and {LAYERS} layers": "?run=runs/long",
    f"a save of {TENSORS:,} tensors": "save?name=runs/wide/step-1.safetensors",
    "a search in it": "save?name=runs/wide/step-1.safetensors&q=1999",
}


def save(path, step, tensors=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {f"layers.{n}.weight": torch.full((8, 8), 1 + step / 1e4) for n in range(tensors)}
    safetensors.torch.save_file(state, path)
    return path


def fill(top):
    with Daemon(top) as daemon:
        for step in range(SAVES_A_RUN):
            daemon.client.wait(save(top / f"runs/run0/step-{step}.safetensors", step))
        for step in range(2):
            daemon.client.wait(save(top / f"runs/wide/step-{step}.safetensors", step, TENSORS))
    with contextlib.closing(Disk(top / "store")) as disk, mock.patch("os.fsync"):
        judged, history = (
            disk.load()[0].by_run["runs/run0"][::-1],
            HistoryTable(disk.path / "figures"),
        )
        history._db.execute("PRAGMA synchronous = OFF")
        for run, count in [*((f"run{n}", SAVES_A_RUN) for n in range(1, RUNS)), ("long", LONG_RUN)]:
            (top / "runs" / run).mkdir()
            for step in range(count):
                model, name = (
                    judged[min(step, SAVES_A_RUN - 1)],
                    f"runs/{run}/step-{step}.safetensors",
                )
                stamp = Stamp.of(shutil.copyfile(top / model.name, top / name).stat())
                report = replace(model.report, name=name, step=step, saved_at=time.time())
                rank = model.rank._replace(moment_ns=time.time_ns(), progress=(step,), name=name)
                disk.write(
                    record := replace(model, report=report, rank=rank, stamp=stamp, series="")
                )
                layers = [
                    Layer(f"layers.{n}.weight", 1, 2, 0, (1 + (n * step) % 97) / 1e3)
                    for n in range(LAYERS if run == "long" else 1)
                ]
                figures = Figures(weight_rms=1 + step / 1e3, update_ratio=0.01, layers=layers)
                row = HistoryRow.of(report, record.series, figures, {})
                history.add(record.run, StoredRow(row, rank, stamp))


async def view(session, route, etag=""):
    started = time.perf_counter()
    async with session.get(f"/{route}", headers={"If-None-Match": etag}) as response:
        assert response.status in (200, 304), await response.text()
        body = await response.read()
    return time.perf_counter() - started, len(body), response.headers["ETag"]


async def tab(session, route, renders):
    etag = ""
    while True:
        _, size_bytes, etag = await view(session, route, etag)
        renders.append(size_bytes > 0)
        await asyncio.sleep(POLL_SECONDS)


def verdict_seconds(daemon, top, step):
    """Of the long run, so that every tab has something new to show."""
    path = save(top / f"runs/long/step-{step}.safetensors", step, LAYERS)
    started = time.perf_counter()
    assert daemon.client.wait(path).status == "valid"
    return time.perf_counter() - started


async def measure(daemon, top):
    async with aiohttp.ClientSession(f"http://{daemon.http}") as session:
        print(
            "| View | First | Its CPU time | Again | Unchanged | Size |\n|---|---|---|---|---|---|"
        )
        for title, route in VIEWS.items():
            cpu = sum(daemon.process.cpu_times()[:2])
            first, size_bytes, etag = await view(session, route)
            cpu = sum(daemon.process.cpu_times()[:2]) - cpu
            again = statistics.median([(await view(session, route))[0] for _ in range(5)])
            same = statistics.median([(await view(session, route, etag))[0] for _ in range(5)])
            times = " | ".join(f"{1000 * seconds:.0f} ms" for seconds in (first, cpu, again, same))
            print(f"| {title} | {times} | {size_bytes // 1024} KiB |")

        routes = [""] * 4 + [f"?run=runs/{run}" for run in ("long", "long", "long", "run1")]
        routes += list(VIEWS.values())[-2:]
        steps, seconds, renders = iter(range(LONG_RUN, 10**6)), {0: [], len(routes): []}, []
        for count in [*seconds] * 2:
            tabs = [asyncio.create_task(tab(session, route, renders)) for route in routes[:count]]
            for _ in range(VERDICTS // 2):
                await asyncio.sleep(1)
                took = await asyncio.to_thread(verdict_seconds, daemon, top, next(steps))
                seconds[count].append(1000 * took)
            for each in tabs:
                assert each.cancel()
        for count, times in seconds.items():
            middle, worst = statistics.median(times), max(times)
            print(f"A verdict with {count} tabs: median {middle:.0f} ms, at worst {worst:.0f} ms")
        print(f"The tabs asked {len(renders)} times, and got {sum(renders)} new views.")


if __name__ == "__main__":
    with scratch() as top:
        fill(top)
        with Daemon(top) as daemon:
            daemon.client.wait(save(top / "runs/run0/step-99.safetensors", 99))
            print(
                f"{len(daemon.client.ls()):,} saves, at a load average of {os.getloadavg()[0]:.1f}"
            )
            asyncio.run(measure(daemon, top))
