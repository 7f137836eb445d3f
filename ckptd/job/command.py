"""One run of the user's command."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from ckptd.job import terminal
from ckptd.job.family import STOP_SECONDS, Family, signal_group
from ckptd.job.signals import PASSED_ON, STOPS, Signals
from ckptd.job.witness import Heard, Witness

_TICK_SECONDS = 0.05
# A scheduler signals a job's processes one by one. Within this time, that is one signal.
_SAME_SIGNAL_SECONDS = 0.2


class Command:
    """Owns the command's process group, in which it is the leader. Main thread only."""

    def __init__(
        self, arguments: Sequence[str], variables: Mapping[str, str], signals: Signals
    ) -> None:
        """Raises OSError if it cannot be started. It inherits every stream, such as MPI's."""
        self.was_ended = False  # because `must_end` said so
        self._signals = signals
        self._heard_at: dict[int, float] = {}
        self._passed_on: set[int] = set()
        with signals.as_inherited():
            self._process = subprocess.Popen(
                arguments, env=variables, close_fds=False, process_group=0
            )
        self.group = self._process.pid
        self._witness: Witness | None = None
        with contextlib.suppress(OSError):  # the command is running, and must not be abandoned
            self._witness = Witness(self.group, (*PASSED_ON, *terminal.WANTS_TERMINAL))
        if terminal.exists():  # if it has asked for the terminal already, it now asks again
            self._send(signal.SIGCONT)

    def wait(self, must_end: Callable[[], bool], family: Family) -> int:
        """Its exit status, as a shell gives it."""
        kill_at = None
        while (code := self._process.poll()) is None:
            time.sleep(_TICK_SECONDS)
            family.reap(but=self.group)
            for heard in self._witness.heard() if self._witness else ():
                self._note(heard)
                self._control(heard.number)
            self._pass_on(time.monotonic() - _SAME_SIGNAL_SECONDS)
            if kill_at is None and not self._signals.stop and must_end():
                self._send(signal.SIGTERM)
                self.was_ended, kill_at = True, time.monotonic() + STOP_SECONDS
            elif kill_at and time.monotonic() > kill_at:
                self._send(signal.SIGKILL)
        terminal.take_back(self.group)
        for heard in self._witness.end() if self._witness else ():
            self._note(heard)
        self._pass_on(time.monotonic())
        if -code in self._passed_on:  # whoever sent it does not want a restart
            self._signals.stop = self._signals.stop or -code
        return code if code >= 0 else 128 - code

    def _send(self, number: int) -> None:
        signal_group(self.group, number)

    def _note(self, heard: Heard) -> None:
        self._heard_at[heard.number] = time.monotonic()
        if heard.is_from_terminal and heard.number in STOPS:
            self._signals.stop = self._signals.stop or heard.number

    def _control(self, number: int) -> None:
        """The command's group has been stopped, and the user's shell does not know."""
        if number in (*terminal.WANTS_TERMINAL, signal.SIGTSTP) and terminal.exists():
            if number == signal.SIGTSTP or not terminal.lend(self.group):
                terminal.take_back(self.group)
                terminal.suspend(whole_group=True)
            self._send(signal.SIGCONT)

    def _pass_on(self, came_before: float) -> None:
        waiting = self._signals.waiting
        while waiting and waiting[0][1] <= came_before:
            number, came_at = waiting.popleft()
            self._passed_on.add(number)
            if self._heard_at.pop(number, -1) >= came_at - _SAME_SIGNAL_SECONDS:
                continue
            self._send(number)
            if number == signal.SIGTSTP:
                terminal.suspend(whole_group=False)
                self._send(signal.SIGCONT)
