"""A daemon in a child process, since `serve` takes the signals and ends its process."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from ckptd.types.errors import CkptdError


@contextlib.contextmanager
def child_daemon(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields its gRPC and HTTP addresses. It takes free ports, and none of the user's settings."""
    command = [sys.executable, "-P", "-m", "ckptd", "serve", *arguments]
    command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", "--log-format", "json"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("CKPTD_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if '"event": "listening"' in line:
                    event = json.loads(line)
                    yield event["grpc"], event["http"]
                    return
            raise CkptdError(f"The daemon did not start: {line.strip()}")
        finally:
            process.terminate()
