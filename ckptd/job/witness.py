"""A process in the command's group that tells which signals the group got from others.

`ckptd run` is in another group, so it would not learn of a Ctrl-C once the command has the
terminal, nor that a scheduler has already signalled every process of the job.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from typing import NamedTuple

# It starts with the signals blocked, so none ends it. It ends when its input closes.
_SCRIPT = """
import os, select, signal, sys
parent, *numbers = map(int, sys.argv[1:])
ending = False
while True:
    info = signal.sigtimedwait(numbers, 0 if ending else 0.1)
    if info is None:
        if ending:
            break
        ending = bool(select.select([0], [], [], 0)[0])
    elif info.si_pid != parent:
        os.write(1, bytes([info.si_signo, info.si_pid == 0]))
"""
_END_SECONDS = 2


class Heard(NamedTuple):
    number: int
    is_from_terminal: bool


class Witness:
    """Owns that process. Main thread only."""

    def __init__(self, group: int, numbers: Collection[int]) -> None:
        # Its command line does not name ckptd, or `pkill -f ckptd` would seem to reach the group.
        command = [os.path.realpath(sys.executable), "-ISc", _SCRIPT, str(os.getpid())]
        self._output, theirs = os.pipe()
        os.set_blocking(self._output, False)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            self._process = subprocess.Popen(
                [*command, *(str(int(number)) for number in numbers)],
                stdin=subprocess.PIPE,
                stdout=theirs,
                stderr=subprocess.DEVNULL,
                process_group=group,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)

    def heard(self) -> list[Heard]:
        """Since the last call."""
        try:
            data = os.read(self._output, 4096)
        except BlockingIOError:
            return []
        return [Heard(data[at], bool(data[at + 1])) for at in range(0, len(data), 2)]

    def end(self) -> list[Heard]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_END_SECONDS)
        self._process.kill()
        self._process.wait()
        last = self.heard()
        os.close(self._output)
        return last
