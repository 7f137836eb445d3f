"""Noticing that a command has stopped saving, for --hang-after.

A save that is being written counts, under any name and in any format, since ending a healthy
command is the worst mistake. So each write counts, but for those that a hung trainer's other
threads go on making: text, such as logs, and the files of TensorBoard and the like.

The time does not run while the job is suspended, or while its directory cannot be read. A hang is
noticed up to a fifth of the time late.
"""

import contextlib
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ckptd.client.client import Client
from ckptd.formats import foreign
from ckptd.job import links
from ckptd.job.plan import Plan
from ckptd.layouts.candidates import is_store_name
from ckptd.types.errors import CkptdError, NoMatch

_LOOKS = 10  # in the time of --hang-after
_LATE_SECONDS = 1  # a pause that ends so late has met Ctrl-Z or `scontrol suspend`
_HEAD_BYTES = 1024
_NO_SAVE = re.compile(
    r"tfevents[^/]*\Z|/\.(aim|neptune)/"
    r"|\.(log|out|err|txt|csv|jsonl|wandb|swanlab|png|jpe?g|gif|mp4|wav)\Z|mlflow\.db[^/]*\Z",
    re.IGNORECASE,
)
_NOT_THE_COMMANDS = (FileNotFoundError, NotADirectoryError, PermissionError)


@dataclass(eq=False)
class Hang:
    """A thread of its own looks at the files, and writes `is_hung`.

    No file's time is compared with the clock, since a file server's may differ.
    """

    _plan: Plan
    _new_client: Callable[[], Client | None]

    def __post_init__(self) -> None:
        self._hung = threading.Event()  # a new one for each start, since a look may come back late

    @property
    def is_hung(self) -> bool:
        return self._hung.is_set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Count from now, while one start of the command lasts."""
        self._hung, ended = threading.Event(), threading.Event()
        if self._plan.hang_seconds:
            events = self._hung, ended
            threading.Thread(target=self._watch, args=events, name="hang", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, hung: threading.Event, ended: threading.Event) -> None:
        pause, quiet_pauses = self._plan.hang_seconds / _LOOKS, 0
        seen: set[int] | None = None
        while True:
            try:
                seen, has_saved = self._look(seen)
            except (OSError, CkptdError):  # what cannot be seen is not held against the command
                has_saved = True
            if has_saved:
                quiet_pauses = 0
            elif quiet_pauses == _LOOKS:
                return hung.set()
            due_at = time.monotonic() + pause
            if ended.wait(pause):
                return None
            quiet_pauses += time.monotonic() < due_at + _LATE_SECONDS

    def _look(self, before: set[int] | None) -> tuple[set[int], bool]:
        """The state of each file and of the other nodes' saves, and whether one is a new save's."""
        seen = self._saves_of_all_nodes() if self._plan.is_node_local else set()
        has_saved = before is None or not seen <= before
        for path, status in self._files():
            seen.add(state := hash((path, status.st_ctime_ns, status.st_size, status.st_blocks)))
            if not has_saved and state not in (before or ()):
                has_saved = _may_be_of_a_save(path)
        return seen, has_saved

    def _saves_of_all_nodes(self) -> set[int]:
        """A node whose ranks write nothing is not hung while the others save."""
        if (client := self._new_client()) is None:
            raise CkptdError("This job's daemon is not running.")
        with client, contextlib.suppress(NoMatch):
            runs = (run for name in self._plan.roots for run in client.runs(name))
            return {hash((run.newest.name, run.newest.saved_at)) for run in runs if run.newest}
        return set()

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Those of the directory, and behind each link in it that is not named as an input."""
        pending, entered = [self._plan.directory], set[tuple[int, int]]()
        while pending:
            folder, names = pending.pop(), []
            with contextlib.suppress(*_NOT_THE_COMMANDS):
                status = os.stat(folder)
                names = [] if (status.st_dev, status.st_ino) in entered else os.listdir(folder)
                entered.add((status.st_dev, status.st_ino))
            for name in names:
                with contextlib.suppress(*_NOT_THE_COMMANDS):
                    status = os.lstat(path := os.path.join(folder, name))
                    if stat.S_ISREG(status.st_mode):
                        yield path, status
                    elif stat.S_ISLNK(status.st_mode):
                        pending += links.leading_out(self._plan.directory, [path])
                    elif stat.S_ISDIR(status.st_mode) and not is_store_name(name):
                        pending.append(path)


def _may_be_of_a_save(path: str) -> bool:
    if foreign.is_checkpoint_name(path):
        return True
    if _NO_SAVE.search(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except _NOT_THE_COMMANDS:  # as a temporary file that has been renamed since
        return True
    return re.search(rb"[\0-\6\x0e-\x1a]", head) is not None  # no text has these
