"""A daemon in a child process, which only its parent can stop.

A line on its input has it stop as at SIGTERM. The end of its input, as at `kill -9` of the parent,
ends it at once. It is deaf to the signals that a scheduler sends to every process of a job, since
the trainer's last save comes after them.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from ckptd.cli import main
from ckptd.job import daemon, signals
from ckptd.types.errors import CkptdError


@contextlib.contextmanager
def child_daemon(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields its gRPC and HTTP addresses. It takes free ports, and none of the user's settings."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("CKPTD_")}
    ports = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with daemon.spawn([*arguments, *ports], variables) as process:
        line = ""
        for line in process.stderr or ():
            if (event := daemon.event_in(line)) and event.get("event") == "listening":
                # A pipe that nobody reads would fill up, and stop the daemon.
                threading.Thread(target=all, args=[process.stderr], daemon=True).start()
                assert process.stdin
                with process.stdin:  # closing it ends the daemon, and so frees the log's pipe
                    yield event["grpc"], event["http"]
                return
        raise CkptdError(f"The daemon did not start: {line.strip()}")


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
