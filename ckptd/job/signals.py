"""The signals that `ckptd run` gets."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Iterator
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH

STOPS = (SIGINT, SIGTERM, SIGHUP, SIGQUIT)
PASSED_ON = (*STOPS, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, signal.SIGALRM, signal.SIGXCPU)


class Interrupted(BaseException):
    """A stop signal came while no command was running."""


class Signals:
    """Owns the process's handlers. Main thread only."""

    def __init__(self) -> None:
        self.stop: int | None = None  # once it is set, no command is started
        self.waiting: deque[tuple[int, float]] = deque()  # to be passed on, each with its time
        self._interrupts = False
        self._ignored = [n for n in PASSED_ON if signal.getsignal(n) is signal.SIG_IGN]
        for number in PASSED_ON:
            if not (number == SIGHUP and number in self._ignored):  # as under nohup
                signal.signal(number, self._take)

    def _take(self, number: int, _: object) -> None:
        if number in STOPS and number not in self._ignored:
            self.stop = self.stop or number
            if self._interrupts:
                self._interrupts = False
                raise Interrupted
        self.waiting.append((number, time.monotonic()))

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stop signal ends the block, which must be safe to leave at any point."""
        with contextlib.suppress(Interrupted):
            self._interrupts = True
            try:
                yield
            finally:
                self._interrupts = False

    @contextlib.contextmanager
    def as_inherited(self) -> Iterator[None]:
        """A process that is started in the block ignores what it would ignore without ckptd."""
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in self._ignored}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
