"""What a daemon says of directories that it cannot see."""

import asyncio
import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

from ckptd.judge import lookout
from ckptd.layouts.candidates import Candidates
from ckptd.watch import blocking
from ckptd.watch.root import Root

SETTINGS = SimpleNamespace(candidates=Candidates(), scan_seconds=1, read_seconds=0, poll=True)


def test_a_mount_on_which_even_stat_hangs_is_reported_each_time(tmp_path, monkeypatch, caplog):
    def hanging(real):
        def call(path, *more, **options):
            if str(path).startswith(str(tmp_path)):
                answers.wait(30)
            return real(path, *more, **options)

        return call

    async def scan():
        watching = lookout.Lookout(Root("runs", str(tmp_path)), SETTINGS, Mock(), print, list, dict)
        for _ in range(2):
            answers.set()
            await watching.scan()
            while watching.blind_spots:
                await watching.scan()
            answers.clear()
            while not watching.blind_spots:  # a late answer to an earlier call may come first
                await watching.scan()
            assert watching.blind_spots == ["runs (The file system does not answer)"]
        answers.set()

    answers = threading.Event()
    monkeypatch.setattr(lookout, "_STAT_SECONDS", 0.05)
    monkeypatch.setattr(blocking, "_PATIENCE_SECONDS", 0.2)
    for name in ("stat", "open"):
        monkeypatch.setattr(os, name, hanging(getattr(os, name)))
    asyncio.run(asyncio.wait_for(scan(), 20))
    assert caplog.text.count("Cannot list") >= 2
