"""What became of each save, and the failures that nobody has asked about."""

import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

_T = TypeVar("_T")

_open: deque["Outcome[Any]"] = deque()  # under way, or failed and not yet raised
_exits: set[int] = set()  # the processes whose exit waits for them


class Outcome(Future[_T]):
    """A future that cannot be cancelled, and knows whether its failure has been seen."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._was_asked, self._pid = False, os.getpid()

    def add_done_callback(self, fn: Callable[[Future[_T]], object]) -> None:
        """It runs in a thread that the exit waits for, where it may be slow, or save."""
        if not self.done():
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _callbacks(os.getpid()).submit(self._call_when_done, fn)
                return
        self._call_when_done(fn)

    def _call_when_done(self, fn: Callable[[Future[_T]], object]) -> None:
        wait([self])
        super().add_done_callback(fn)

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


@cache
def _callbacks(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "ckptd-callbacks")


def watch(outcome: Outcome[Any]) -> None:
    """Have the exit wait for it, and see to it that its failure is told."""
    if multiprocessing.util.is_exiting():  # too late for that
        outcome.result()
    if os.getpid() not in _exits:  # a child of multiprocessing runs no `atexit`, but this
        _exits.add(os.getpid())
        multiprocessing.util.Finalize(None, _before_exit, exitpriority=0)
    _open.append(outcome)


def _own() -> list[Outcome[Any]]:
    return [each for each in list(_open) if each._pid == os.getpid()]  # not a parent's


def raise_unasked(but: Future[Any] | None = None) -> None:
    # Not `is_alive`, which marks a thread as ended if Ctrl-C interrupts it.
    is_ending = getattr(threading, "_SHUTTING_DOWN", False)
    if is_ending and threading.current_thread() is threading.main_thread():
        return  # an exit handler's error would change no exit status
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
