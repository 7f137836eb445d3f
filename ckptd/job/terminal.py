"""Job control for a command in a process group of its own.

The command gets the terminal when it first uses it, as a debugger does. Until then the terminal
stays with the rest of the user's pipeline or script.
"""

import contextlib
import os
import signal

WANTS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


def exists() -> bool:
    return _foreground() is not None


def lend(group: int) -> bool:
    """False if this job is in the background, and has no terminal to lend."""
    return _move(os.getpgrp(), group)


def take_back(group: int) -> None:
    _move(group, os.getpgrp())


def suspend(*, whole_group: bool) -> None:
    """Stop as Ctrl-Z would, so that the shell prompts. Returns after `fg` or `bg`."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(0 if whole_group else os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def _foreground() -> int | None:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


def _move(holder: int, group: int) -> bool:
    if (foreground := _foreground()) != holder:
        return foreground == group
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        os.tcsetpgrp(terminal.fileno(), group)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True
