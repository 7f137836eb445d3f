"""The program of a child daemon, which only its parent can stop. `job.daemon.spawn` runs it.

A line on its input has it stop as at SIGTERM. The end of its input, as at `kill -9` of the parent,
ends it at once. It is deaf to the signals that a scheduler sends to every process of a job, since
the trainer's last save comes after them.
"""

import logging
import os
import signal
import sys
import threading

from ckptd.cli import main
from ckptd.job import daemon, signals


def _obey_parent() -> None:
    if os.read(0, 1):
        os.kill(os.getpid(), signal.SIGTERM)  # one that is waiting already merges with it
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.read(0, 1)
    os._exit(1)  # the store is safe at any moment


def _serve() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.PASSED_ON)  # threads and workers inherit this
    threading.Thread(target=_obey_parent, daemon=True).start()
    try:
        main()
    except SystemExit:
        if not logging.root.handlers:  # `serve` starts its log once it has accepted its settings
            sys.exit(daemon.WRONG_SETTING)
        raise


if __name__ == "__main__":
    _serve()
