"""Prometheus's HTTP discovery of the jobs that are running.

It is worked out at each request. A file of targets would not do: a job that is killed cannot take
itself out, and would be down for good.
"""

import asyncio
import functools
import glob
import re
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from ckptd.job import listed
from ckptd.server import listen
from ckptd.server.access import Access
from ckptd.store import holder, location
from ckptd.system import users
from ckptd.types.errors import reason
from ckptd.types.text import printable

_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\]):\d{1,5}", re.ASCII)


def targets(state_homes: Sequence[str], note: Callable[[str], None]) -> list[dict[str, Any]]:
    """One for each daemon of a living job. `state_homes` are globs; with none, this user's."""
    homes = [Path(home) for pattern in state_homes for home in sorted(glob.glob(pattern))]
    if state_homes and not homes:
        note(f"No directory that this user may see matches {', '.join(state_homes)}.")
    found: list[listed.Listed] = []
    for folder in map(location.job_list, homes) if state_homes else [location.job_list()]:
        try:
            found += listed.read(folder, with_ended=False)
        except OSError as error:
            note(f"Cannot read the jobs in {folder}: {reason(error)}.")
    groups = {}  # by address. A port that is free again may have gone to a later job
    for each in sorted(found, key=lambda each: each.entry.began):
        entry = each.entry
        if each.state not in listed.ALIVE or not entry.http:
            continue
        if not holder.Daemon(entry.host, entry.http).server:
            note(f"Job {entry.job} is left out, since it listens only on {entry.host}'s loopback.")
        elif _ADDRESS.fullmatch(address := listed.named(entry.http, entry.host)):
            labels = {"job_id": entry.job, "user": users.name_of(each.owner), "host": entry.host}
            labels |= {"directory": entry.directory}
            labels |= {"__scheme__": "https" if entry.has_tls else "http"}
            groups[address] = {key: printable(value) for key, value in labels.items()}
    return [{"targets": [address], "labels": labels} for address, labels in groups.items()]


async def serve(
    address: listen.Address, state_homes: Sequence[str], note: Callable[[str], None]
) -> None:
    """Answer until SIGINT or SIGTERM."""
    note_once, stop = functools.lru_cache(10_000)(note), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def discover(request: web.Request) -> web.Response:
        # Prometheus keeps the last answer for good, so this process is a target too: its
        # CkptdDown says that no new job is being found.
        own = {"targets": [request.host], "labels": {"__scheme__": "http"}}
        return web.json_response([own, *await asyncio.to_thread(targets, state_homes, note_once)])

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(text="")

    app = web.Application()
    app.add_routes([web.get("/", discover), web.get("/metrics", scrape)])
    async with listen.http_server(address, Access(), app) as at:
        note(f"Prometheus finds the running jobs at http://{at}/.")
        await stop.wait()
