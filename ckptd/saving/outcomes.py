"""What became of each save, and the failures that nobody has asked about."""

import contextlib
import logging
import multiprocessing.util
import os
import sys
from collections import deque
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_T = TypeVar("_T")

_open: deque["Outcome[Any]"] = deque()  # under way, or failed and not yet raised
_exits: set[int] = set()  # the processes whose exit waits for them


class Outcome(Future[_T]):
    """A future that cannot be cancelled, and whose failure cannot go unseen."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._was_asked, self._pid = False, os.getpid()
        if self._pid not in _exits:  # a child of multiprocessing runs no `atexit`, but this
            _exits.add(self._pid)
            multiprocessing.util.Finalize(None, _before_exit, exitpriority=0)
        _open.append(self)

    def result(self, timeout: float | None = None) -> _T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._was_asked = True
        return error

    def hand_over(self) -> None:
        """Another outcome will pass on this one's failure."""
        self._was_asked = True

    def unasked_failure(self) -> BaseException | None:
        return None if self._was_asked else self.exception()

    def has_failed(self) -> bool:
        """Waits, and leaves the failure to be raised elsewhere."""
        return super().exception() is not None


def _own() -> list[Outcome[Any]]:
    return [each for each in list(_open) if each._pid == os.getpid()]  # not a parent's


def raise_unasked(but: Future[Any] | None = None) -> None:
    for each in (each for each in _own() if each.done() and each is not but):
        with contextlib.suppress(ValueError):  # another thread was quicker
            _open.remove(each)
        if error := each.unasked_failure():
            raise error


def wait_for_all() -> None:
    wait(_own())


def _before_exit() -> None:
    """Nothing but `os._exit` can still change the exit status."""
    wait_for_all()
    if errors := list(filter(None, (each.unasked_failure() for each in _own()))):
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            print(*(f"ckptd: {error}" for error in errors), sep="\n", file=sys.stderr, flush=True)
            logging.shutdown()
        os._exit(1)
