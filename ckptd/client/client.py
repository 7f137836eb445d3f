"""`ckptd.Client`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path

from ckptd.client import fetch
from ckptd.client.connection import Connection
from ckptd.types.errors import Timeout, Unavailable
from ckptd.types.report import Report
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_RECONNECT_SECONDS = 0.5
_SHORTEST_WAIT_SECONDS = 0.25  # enough to ask for a verdict that is already there


class Client:
    """A connection to a daemon, made on first use. Several threads may share one.

    `server` is HOST:PORT, by default $CKPTD_SERVER or 127.0.0.1:7420. With `local=False`, mirrors
    come over the network even when the store is on this host.
    """

    def __init__(self, server: str | None = None, *, local: bool = True) -> None:
        self._connection = Connection(server or os.environ.get("CKPTD_SERVER") or "127.0.0.1:7420")
        self._local = local

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the calls under way. A `watch` then stops without an error."""
        self._connection.close()

    def ls(self, ref: str = "") -> list[Report]:
        """Every version that the daemon knows, and every save under way, newest first."""
        with self._connection.calling() as daemon:
            responses = daemon.List(pb.ListRequest(ref=wire.escape(ref)))
            return [wire.decode_report(response.report) for response in responses]

    def wait(self, name: str | os.PathLike[str], timeout: float | None = None) -> Report:
        """Say that a save is done, and get its verdict. Takes the save's name or its path."""
        name = os.fsdecode(name)
        request = pb.WaitRequest(name=wire.escape(name), path=wire.escape(os.path.abspath(name)))
        seconds = None if timeout is None else min(max(timeout, _SHORTEST_WAIT_SECONDS), 1e7)
        try:
            with self._connection.calling() as daemon:
                return wire.decode_report(daemon.Wait(request, timeout=seconds).report)
        except Timeout:
            raise Timeout(f"There is no verdict on {name} after {timeout:g} seconds.") from None

    def fetch(self, ref: str, dest: str | os.PathLike[str], *, progress: bool = True) -> Path:
        """Put the ref's mirror at `dest`, verified, or leave `dest` as it was. Returns its path.

        A fetch that was interrupted goes on from where it stopped. The progress bar shows only
        on a terminal.
        """
        return fetch.fetch(
            self._connection, ref, os.fsdecode(dest), local=self._local, progress=progress
        )

    def watch(self, ref: str) -> Iterator[Report]:
        """Yield the ref's current version, then newer ones. It may skip to the newest.

        It waits while there is none, and outlasts restarts of a daemon that it has once reached.
        """
        cursor, reached = "", False
        while not self._connection.closed:
            try:
                with self._connection.calling() as daemon:
                    responses = daemon.Watch(pb.WatchRequest(ref=wire.escape(ref), cursor=cursor))
                    try:
                        responses.initial_metadata()
                        reached = reached or not responses.done()
                        for response in responses:
                            cursor, reached = response.cursor, True
                            yield wire.decode_report(response.report)
                    finally:
                        responses.cancel()
            except Unavailable:
                if not (reached or self._connection.closed):
                    raise
                time.sleep(_RECONNECT_SECONDS)
